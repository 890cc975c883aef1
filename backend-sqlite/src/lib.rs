//! A Millpond connection pool for SQLite.
//!
//! One writer and several readers run your closures over [`rusqlite`], off the async threads.
//! Writes that queue together share a commit.
//!
//! ```
//! # #[tokio::main]
//! # async fn main() -> millpond_sqlite::Result<()> {
//! let db = millpond_sqlite::Pool::open(":memory:").await?;
//! db.write(|tx| tx.execute_batch("CREATE TABLE orders (sku TEXT)")).await?;
//!
//! let sku = String::from("A-113");
//! db.write(move |tx| tx.execute("INSERT INTO orders VALUES (?)", [&sku])).await?;
//! let count: i64 = db.read(|c| c.query_row("SELECT count(*) FROM orders", [], |r| r.get(0))).await?;
//! assert_eq!(count, 1);
//! # Ok(())
//! # }
//! ```
//!
//! The default feature `bundled` compiles SQLite in. Without it, the system's library is linked.

mod backend;
mod batch;
mod builder;
mod checkpoint;
mod database;
mod guard;
mod lease;
mod location;
mod native;
mod pool;
mod relay;
mod session;
mod ticket;
mod workers;
mod writer;

pub use builder::Builder;
pub use lease::Lease;
pub use millpond_core::{
    ErrorKind, Health, Holder, Limit, Names, Reset, Settings, Stats, Validation, stats,
};
pub use pool::Pool;
pub use rusqlite;

/// An error from the pool or from SQLite. [`driver`](millpond_core::Error::driver) gives rusqlite's.
pub type Error = millpond_core::Error<rusqlite::Error>;

/// A result with the pool's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

#[cfg(doctest)]
#[doc = include_str!("../../docs/sqlite.md")]
struct Manual;
