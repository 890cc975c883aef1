#![doc = include_str!("../README.md")]

#[cfg(feature = "classing")]
pub mod classing;
#[cfg(feature = "net")]
pub mod net;
#[cfg(feature = "sql")]
pub mod sql;

mod backend;
mod error;
#[cfg(feature = "metrics")]
mod export;
mod fn_backend;
mod forward;
mod machine;
mod settings;
mod shell;
pub mod stats;

pub use backend::{Backend, Condition, Context, Inspection, ServerLimits, Setup, Spare};
pub use error::{BoxError, Error, ErrorKind};
pub use fn_backend::FnBackend;
pub use settings::{Config, Limit, Names, Reset, Settings, Validation};
pub use shell::acquire::Acquire;
pub use shell::blocking::{block_on, refuse_async_thread};
pub use shell::builder::Builder;
pub use shell::health::Health;
pub use shell::holders::Holder;
pub use shell::hooks::BoxFuture;
pub use shell::lease::Lease;
pub use shell::pool::Pool;
pub use stats::Stats;
