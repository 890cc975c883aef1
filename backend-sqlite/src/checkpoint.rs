//! Keeps the write-ahead log short.
//!
//! SQLite's own checkpoints never wait, so the log cannot start over while readers overlap. Once it
//! is overgrown, the writer pauses until the readers of older snapshots are done. No reader waits.

use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use rusqlite::Connection;

use crate::guard::LOCK_POLL;

/// The size in bytes that SQLite trims the log to when it starts over.
pub(crate) const KEPT: u64 = 8 << 20;
const OVERGROWN: u64 = 16 << 20;
const FIRST_PAUSE: Duration = Duration::from_millis(500);

/// When the writer next pauses, and for how long. Both double while a read outlasts the pause, so
/// that one endless read costs a few pauses rather than one for each commit.
pub(crate) struct Checkpoints {
    size: u64,
    pause: Duration,
}

impl Default for Checkpoints {
    fn default() -> Self {
        Self {
            size: OVERGROWN,
            pause: FIRST_PAUSE,
        }
    }
}

impl Checkpoints {
    pub(crate) fn tend(&mut self, connection: &Connection, log: &Path, longest_pause: Duration) {
        let pause = self.pause.min(longest_pause);
        let size = log.metadata().map_or(0, |log| log.len());
        if size < OVERGROWN {
            *self = Self::default();
        } else if size >= self.size && !truncate(connection, Instant::now() + pause) {
            tracing::warn!(
                log = %log.display(),
                bytes = size,
                "the SQLite log is growing, because a long read keeps it from starting over",
            );
            self.size = size * 2;
            self.pause = pause * 2;
        }
    }
}

/// Tries afresh each time. In a busy handler, SQLite would go on waiting for a reader slot that
/// has since passed to newer readers.
fn truncate(connection: &Connection, deadline: Instant) -> bool {
    loop {
        match connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0)) {
            Ok(true) if Instant::now() < deadline => thread::sleep(LOCK_POLL),
            busy => return matches!(busy, Ok(false)),
        }
    }
}

/// The log of the database that SQLite calls `file`.
pub(crate) fn log_of(file: &[u8]) -> PathBuf {
    let name = [file, b"-wal"].concat();
    #[cfg(unix)]
    let name = <std::ffi::OsString as std::os::unix::ffi::OsStringExt>::from_vec(name);
    #[cfg(not(unix))]
    let name = String::from_utf8_lossy(&name).into_owned();
    name.into()
}
