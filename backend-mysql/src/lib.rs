#![doc = include_str!("../README.md")]

mod buffers;
mod connect;
mod driver;
mod fault;
mod identity;
mod job;
mod link;
mod params;
mod pool;
mod reach;
mod report;
mod request;
mod setup;
mod statements;
mod transaction;

#[doc(inline)]
pub use millpond_core::net::Credentials;
#[doc(inline)]
pub use millpond_core::sql::{Isolation, TransactionOptions};
pub use millpond_core::{
    BoxError, BoxFuture, ErrorKind, Health, Holder, Limit, Names, Reset, Settings, Stats,
    Validation, stats,
};
pub use mysql_async::{self, Row};

pub use self::connect::{Target, Tunnel};
pub use self::pool::{Builder, Lease, Pool, Read, Transaction};
pub use self::request::Done;

/// An error from the pool or from its driver.
///
/// [`kind`](millpond_core::Error::kind) gives its [`ErrorKind`], and
/// [`driver`](millpond_core::Error::driver) the driver's own error:
///
/// ```
/// use millpond_mysql::{Error, mysql_async};
///
/// fn is_duplicate(error: &Error) -> bool {
///     matches!(error.driver(), Some(mysql_async::Error::Server(reply)) if reply.code == 1062)
/// }
/// ```
pub type Error = millpond_core::Error<mysql_async::Error>;

/// A result with the pool's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

#[cfg(doctest)]
#[doc = include_str!("../docs/mysql.md")]
struct Manual;
