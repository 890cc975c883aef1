#![doc = include_str!("../README.md")]

mod backup;
mod builder;
mod calls;
mod closure;
mod connect;
mod database;
mod guard;
mod idle;
mod lease;
mod native;
mod pool;
mod read;
mod stream;
mod ticket;
mod workers;
mod write;

pub use builder::Builder;
pub use lease::Lease;
pub use millpond_core::{
    ErrorKind, Health, Holder, Limit, Names, Reset, Settings, Stats, Validation, stats,
};
pub use pool::Pool;
pub use rusqlite;
pub use stream::RowStream;

/// An error from the pool or from its driver.
///
/// [`kind`](millpond_core::Error::kind) gives its [`ErrorKind`], and
/// [`driver`](millpond_core::Error::driver) the driver's own error:
///
/// ```
/// use millpond_sqlite::Error;
/// use millpond_sqlite::rusqlite::ErrorCode;
///
/// fn breaks_a_constraint(error: &Error) -> bool {
///     let code = error.driver().and_then(|error| error.sqlite_error_code());
///     code == Some(ErrorCode::ConstraintViolation)
/// }
/// ```
pub type Error = millpond_core::Error<rusqlite::Error>;

/// A result with the pool's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

#[cfg(doctest)]
#[doc = include_str!("../docs/sqlite.md")]
struct Manual;
