//! A Millpond connection pool for MySQL and MariaDB.
