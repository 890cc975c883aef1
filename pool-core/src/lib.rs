//! The driver-agnostic core of the Millpond connection pool.

#[cfg(feature = "classing")]
pub mod classing;

mod backend;
mod error;
mod settings;

pub use backend::{Backend, Condition, Context, Inspection, ServerLimits, Spare};
pub use error::{BoxError, Error, ErrorKind};
pub use settings::{Config, Limit, Names, Reset, Settings, Validation};
