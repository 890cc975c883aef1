//! A Millpond connection pool for PostgreSQL.
