//! Keeps the write-ahead log short.
//!
//! SQLite's own checkpoints never wait, so the log cannot start over while readers overlap. Once it
//! is overgrown, the writer pauses until the readers of older snapshots are done. No reader waits.
//!
//! A pause is of no use while one long read goes on. So the writer first marks the end of the log,
//! and pauses only once checkpoints have passed the mark: every read of that time has then ended, and
//! it knows how long they took.

use std::thread;
use std::time::{Duration, Instant};

use rusqlite::Connection;

use crate::database::Database;
use crate::guard::LOCK_POLL;

/// The size in bytes that SQLite trims the log to when it starts over.
pub(crate) const KEPT: u64 = 8 << 20;
const OVERGROWN: u64 = 16 << 20;
/// The longest pause that an overgrown log is worth. It grows with the log.
const WORTH: Duration = Duration::from_millis(500);
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);

/// What a checkpoint that waits for nobody reports, and the size of the log's file.
#[derive(Clone, Copy)]
struct Log {
    bytes: u64,
    frames: i64,
    folded: i64,
}

#[derive(Default)]
pub(super) struct Checkpoints {
    mark: Option<Mark>,
    /// The last pause that was too short.
    failed: Duration,
    warned_at: u64,
}

struct Mark {
    frames: i64,
    set: Instant,
    /// How long a read is known to have kept checkpoints from passing it.
    held: Duration,
}

impl Checkpoints {
    /// Runs after a commit. Returns whether it may have changed the log.
    pub(super) fn tend(
        &mut self,
        database: &Database,
        connection: &Connection,
        bytes: u64,
        longest_pause: Duration,
    ) -> bool {
        if bytes <= KEPT {
            *self = Self::default();
            return false;
        }
        let passive = connection.query_row("PRAGMA main.wal_checkpoint(PASSIVE)", [], |row| {
            Ok((row.get(1)?, row.get(2)?))
        });
        // Another process's checkpoint is running if there are no figures.
        let Ok((frames @ 0.., folded)) = passive else {
            return false;
        };
        let log = Log {
            bytes,
            frames,
            folded,
        };
        if let Some(pause) = self.pause(log, Instant::now(), longest_pause) {
            if truncate(connection, Instant::now() + pause) {
                *self = Self::default();
                return true;
            }
            self.failed = self.failed.max(pause);
        }
        if bytes >= 2 * self.warned_at.max(OVERGROWN) {
            self.warned_at = bytes;
            tracing::warn!(
                %database,
                bytes,
                "the SQLite log is growing, because a long read keeps it from starting over",
            );
        }
        false
    }

    /// How long to try to empty the log, if at all.
    fn pause(&mut self, log: Log, now: Instant, longest: Duration) -> Option<Duration> {
        let passed = match &mut self.mark {
            Some(mark) if (log.folded + 1..=log.frames).contains(&mark.frames) => {
                mark.held = now - mark.set;
                return None;
            }
            mark => mark.replace(Mark {
                frames: log.frames,
                set: now,
                held: Duration::ZERO,
            }),
        };
        if log.bytes < OVERGROWN {
            return None;
        }
        // First the older reads must end, and then those that began before the last frame was folded.
        let needed =
            passed.map(|mark| (2 * mark.held + SHORTEST_PAUSE).max(longest.min(2 * self.failed)));
        let worth = WORTH.mul_f64(log.bytes as f64 / OVERGROWN as f64);
        let worth = worth.min(longest.max(SHORTEST_PAUSE));
        let pause = needed.filter(|&needed| needed <= worth);
        Some(pause.unwrap_or_default().min(longest))
    }
}

/// Tries afresh each time. In a busy handler, SQLite would go on waiting for a reader slot that
/// has since passed to newer readers.
fn truncate(connection: &Connection, deadline: Instant) -> bool {
    loop {
        match connection.query_row("PRAGMA main.wal_checkpoint(TRUNCATE)", [], |row| row.get(0)) {
            Ok(true) if Instant::now() < deadline => thread::sleep(LOCK_POLL),
            busy => return matches!(busy, Ok(false)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// The pauses, in milliseconds, for looks at `(millisecond, mebibytes, mebibytes folded)`.
    fn pauses(looks: impl IntoIterator<Item = (u64, u64, u64)>) -> Vec<(u64, u128)> {
        let (mut checkpoints, start) = (Checkpoints::default(), Instant::now());
        let look = |(at, size, folded): (u64, u64, u64)| {
            let log = Log {
                bytes: size * MIB,
                frames: size as i64,
                folded: folded as i64,
            };
            let now = start + Duration::from_millis(at);
            let pause = checkpoints.pause(log, now, Duration::from_secs(15))?;
            checkpoints.failed = checkpoints.failed.max(pause);
            (!pause.is_zero()).then_some((size, pause.as_millis()))
        };
        looks.into_iter().filter_map(look).collect()
    }

    #[test]
    fn there_is_no_pause_behind_one_long_read() {
        assert_eq!(pauses((9..1000).map(|n| (10 * n, n, 3))), []);
    }

    #[test]
    fn there_is_none_when_a_long_read_ends_and_another_goes_on() {
        let folded = |n| if n < 60 { 3 } else { 30 };
        assert_eq!(pauses((9..200).map(|n| (1000 * n, n, folded(n)))), []);
    }

    #[test]
    fn the_pause_outlasts_the_reads_that_were_seen_to_end() {
        assert_eq!(pauses((9..18).map(|n| (10 * n, n, n - 4))), [(17, 310)]);
    }

    #[test]
    fn a_pause_that_failed_is_doubled_once_the_log_is_worth_it() {
        let looks = (9..70).map(|n| (10_000 * n, n, n - 1));
        assert_eq!(
            pauses(looks),
            [(16, 250), (17, 500), (32, 1000), (64, 2000)]
        );
    }
}
