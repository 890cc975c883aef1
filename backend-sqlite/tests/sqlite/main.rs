//! The SQLite pool, on real files.

mod batches;
mod cancelling;
mod durability;
mod hand_over;
mod memory;
mod model;
mod observing;
mod opening;
mod processes;
mod reading;
mod snapshots;
mod support;
