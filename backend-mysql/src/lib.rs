//! A Millpond connection pool for MySQL and MariaDB.

#[expect(dead_code, reason = "the pool that dials is not here yet")]
mod connect;

pub use millpond_core::net::Credentials;

pub use self::connect::Target;

/// An error from the pool or from its driver.
pub type Error = millpond_core::Error<mysql_async::Error>;
