//! The driver-agnostic core of the Millpond connection pool.
