//! What a `COMMIT` that failed has stored.
//!
//! It can fail after something was committed in these ways:
//!
//! - Each file in WAL mode commits on its own, the main one first. An attached or temporary
//!   database can then fail, even for a full disk.
//! - The log's last frame is written, but its flush fails, or there is no memory or room to index it.
//!   Recovery finds it after a crash.
//! - The journal or the super-journal is deleted, and the flush of its folder fails.
//! - The commit is complete, and giving up a lock fails.
//! - The commit is complete, and a WAL hook returns an error, with any code at all.
//! - The commit is complete, and an allocation fails or an interrupt arrives before the call returns.
//!
//! So only the few errors that are known to come earlier count as a rollback.

use rusqlite::ErrorCode;

/// What can be seen after the failure.
#[derive(Clone, Copy)]
pub(super) struct Evidence {
    pub(super) code: Option<ErrorCode>,
    pub(super) is_open: bool,
    /// SQLite has called the rollback hook.
    pub(super) rolled_back: bool,
    pub(super) writes_one_file: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    /// It did not begin, and the transaction is as it was.
    Refused,
    RolledBack,
    Unknown,
}

impl Evidence {
    pub(super) fn outcome(self) -> Outcome {
        match self.code {
            _ if self.is_open => Outcome::Refused,
            _ if !self.rolled_back => Outcome::Unknown,
            // From a virtual table or the commit hook, before any file.
            Some(ErrorCode::ConstraintViolation) => Outcome::RolledBack,
            Some(ErrorCode::DiskFull) if self.writes_one_file => Outcome::RolledBack,
            _ => Outcome::Unknown,
        }
    }
}

/// Whether the machine failed a statement, rather than the statement itself.
pub(super) fn is_shortage(code: ErrorCode) -> bool {
    use ErrorCode::{CannotOpen, DiskFull, OutOfMemory, SystemIoFailure};
    matches!(code, CannotOpen | DiskFull | OutOfMemory | SystemIoFailure)
}
