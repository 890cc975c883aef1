//! A Millpond connection pool for SQLite.
