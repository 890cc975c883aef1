//! The driver-agnostic core of the Millpond connection pool.

#[cfg(feature = "classing")]
pub mod classing;
