#![doc = include_str!("../README.md")]

// What is hidden serves the project's own backends, which pin this crate's exact version.
#[cfg(feature = "classing")]
#[doc(hidden)]
pub mod classing;
#[cfg(feature = "net")]
#[doc(hidden)]
pub mod net;
#[cfg(feature = "sql")]
#[doc(hidden)]
pub mod sql;

mod backend;
mod context;
mod error;
#[cfg(feature = "metrics")]
mod export;
mod fn_backend;
mod forward;
mod machine;
mod settings;
mod shell;
pub mod stats;

pub use backend::{Backend, Condition, Inspection, ServerLimits, Setup};
pub use context::Context;
pub use error::{BoxError, Error, ErrorKind};
pub use fn_backend::FnBackend;
#[doc(hidden)]
pub use futures_util::TryFutureExt;
pub use settings::{Config, Limit, Names, Reset, Settings, Validation};
pub use shell::acquire::Acquire;
#[doc(hidden)]
pub use shell::blocking::{block_on, refuse_async_thread};
pub use shell::builder::Builder;
#[doc(hidden)]
pub use shell::fork::PerProcess;
pub use shell::health::Health;
pub use shell::holders::Holder;
pub use shell::hooks::BoxFuture;
pub use shell::lease::Lease;
pub use shell::pool::Pool;
pub use stats::Stats;
