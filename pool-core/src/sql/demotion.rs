//! Notices that the pool's server has stopped taking writes.
//!
//! A read-only error proves nothing by itself, and the connection that met it may be in no state to
//! ask. So it only raises a doubt, and each connection answers it in its next check.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// While no writable server can be found, the pool redials to look for one this often...
const SEARCH_PACE: Duration = Duration::from_secs(1);
/// ...after this many tries in a row.
const SEARCH_BURST: u32 = 5;

/// What a pool knows about its server's role.
#[derive(Default)]
pub(super) struct Demotion {
    /// A pool that has never been able to write is taken to be aimed at a replica.
    expects_writes: AtomicBool,
    could_write: AtomicBool,
    doubts: AtomicU64,
    search_booked_until: Mutex<Option<Instant>>,
}

impl Demotion {
    pub(super) fn expect_writes(&self) {
        self.expects_writes.store(true, Relaxed);
    }

    pub(super) fn note_writable(&self) {
        self.could_write.store(true, Relaxed);
        self.expect_writes();
    }

    /// Whether any connection has ever been writable.
    pub(super) fn could_write(&self) -> bool {
        self.could_write.load(Relaxed)
    }

    /// How many doubts have been raised. A connection that has answered fewer needs a check.
    pub(super) fn doubts(&self) -> u64 {
        self.doubts.load(Relaxed)
    }

    /// Takes note of a read-only error. `true` if it raises a doubt.
    ///
    /// A connection that could never write was dialled after a demotion, before the address moved.
    /// It has to go too, but its successor may be no better, hence the pace.
    pub(super) fn write_refused(&self, was_writable: bool) -> bool {
        let doubtful = was_writable || (self.expects_writes.load(Relaxed) && self.may_search());
        if doubtful {
            self.doubts.fetch_add(1, Relaxed);
        }
        doubtful
    }

    fn may_search(&self) -> bool {
        let now = Instant::now();
        let mut booked_until = self.search_booked_until.lock();
        let next = booked_until.map_or(now, |until| until.max(now)) + SEARCH_PACE;
        let allowed = next <= now + SEARCH_BURST * SEARCH_PACE;
        if allowed {
            *booked_until = Some(next);
        }
        allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_search_for_a_writable_server_is_paced() {
        let demotion = Demotion::default();
        let doubts = || (0..100).filter(|_| demotion.write_refused(false)).count();
        assert_eq!(doubts(), 0, "a pool aimed at a replica");
        demotion.expect_writes();
        assert_eq!(doubts(), SEARCH_BURST as usize);
        tokio::time::advance(SEARCH_PACE).await;
        assert_eq!(doubts(), 1);
        assert!(demotion.write_refused(true));
    }
}
