//! The example, run as its users run it.

mod bank;
mod lifecycle;
mod monitoring;
