//! The SQLite pool, on real files.

#[cfg(target_os = "linux")]
mod backups;
mod batches;
mod cancelling;
#[cfg(target_os = "linux")]
mod commits;
#[cfg(target_os = "linux")]
mod disk;
mod durability;
#[cfg(unix)]
mod files;
mod forking;
mod hand_over;
mod memory;
#[cfg(target_os = "linux")]
mod model;
mod observing;
mod opening;
mod paused_clock;
mod processes;
mod reading;
mod reruns;
mod snapshots;
mod streams;
mod support;
#[cfg(target_os = "linux")]
mod threads;
