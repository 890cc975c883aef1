//! A Millpond connection pool for PostgreSQL.

#[expect(dead_code, reason = "the pool that dials is not here yet")]
mod connect;

pub use millpond_core::net::Credentials;

pub use self::connect::{Stream, Target, Transport};

/// An error from the pool or from its driver.
pub type Error = millpond_core::Error<tokio_postgres::Error>;
