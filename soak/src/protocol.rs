//! What a worker is told, and what it reports: one JSON value a line.

use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

pub(crate) const ACCOUNTS: i64 = 100;
pub(crate) const OPENING_BALANCE: i64 = 1000;
pub(crate) const MONEY: i64 = ACCOUNTS * OPENING_BALANCE;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
pub(crate) enum Backend {
    Sqlite,
    Postgres,
    Mysql,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Job {
    pub(crate) backend: Backend,
    pub(crate) url: String,
    pub(crate) callers: u16,
    pub(crate) pause: Duration,
    /// Keeps the transfers of two workers on one database apart.
    pub(crate) first_id: i64,
}

/// A worker stops when its input ends.
#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    RetireAll,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Event {
    /// The pool said that this transfer is stored.
    Acknowledged(i64),
    /// The pool said that this transfer is not stored.
    Refused(i64),
    /// A call has ended in this way, and with this message if it failed.
    Ended(String, Option<String>),
    Usage(Usage),
    /// The most connections that were open at once, and the pool's bound.
    Peak {
        open: usize,
        bound: usize,
    },
    /// The worker saw a guarantee broken.
    Violation(String),
}

/// What a worker holds at one instant.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Usage {
    pub(crate) heap_kib: usize,
    /// Also sees what SQLite allocates, but includes what the allocator keeps in reserve.
    pub(crate) resident_kib: usize,
    pub(crate) tasks: usize,
    pub(crate) threads: usize,
    pub(crate) descriptors: usize,
}
