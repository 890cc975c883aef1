//! Counts what passes over a connection's socket.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use memchr::memmem::Finder;
use millpond_core::sql::LARGE_MESSAGE;

/// The field of an error message that says `read_only_sql_transaction`.
static READ_ONLY: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(b"\0C25006\0"));

/// Only the connection's own task counts, and anyone may read.
#[derive(Default)]
pub(crate) struct Meter {
    sent: Flow,
    received: Flow,
    requests: AtomicU64,
    saw_read_only: AtomicBool,
}

/// One direction.
#[derive(Default)]
struct Flow {
    total: AtomicU64,
    /// The bytes since any went the other way.
    run: AtomicU64,
    /// Whether a run may have held a large message.
    was_large: AtomicBool,
}

impl Flow {
    fn count(&self, bytes: usize, other: &Self) {
        add(&self.total, bytes);
        if add(&self.run, bytes) >= LARGE_MESSAGE as u64 {
            self.was_large.store(true, Relaxed);
        }
        other.run.store(0, Relaxed);
    }

    fn take_large(&self) -> bool {
        self.was_large.load(Relaxed) && self.was_large.swap(false, Relaxed)
    }
}

impl Meter {
    pub(crate) fn count_sent(&self, bytes: usize) {
        add(
            &self.requests,
            usize::from(self.sent.run.load(Relaxed) == 0),
        );
        self.sent.count(bytes, &self.received);
    }

    pub(crate) fn count_received(&self, bytes: usize) {
        self.received.count(bytes, &self.sent);
    }

    /// The driver shows a raw call's error only to its caller. A row with the same bytes costs a check.
    pub(crate) fn scan_received(&self, plaintext: &[u8]) {
        if READ_ONLY.find(plaintext).is_some() {
            self.saw_read_only.store(true, Relaxed);
        }
    }

    /// Whether the server has refused a write since this was last asked.
    pub(crate) fn take_read_only(&self) -> bool {
        self.saw_read_only.swap(false, Relaxed)
    }

    pub(crate) fn sent(&self) -> u64 {
        self.sent.total.load(Relaxed)
    }

    /// The bytes in both directions.
    pub(crate) fn traffic(&self) -> u64 {
        self.sent() + self.received.total.load(Relaxed)
    }

    /// How often sending has followed receiving.
    pub(crate) fn requests(&self) -> u64 {
        self.requests.load(Relaxed)
    }

    /// Whether a message may have been large since this was last asked.
    pub(crate) fn take_large(&self) -> bool {
        self.sent.take_large() | self.received.take_large()
    }

    pub(crate) fn has_received_large(&self) -> bool {
        self.received.was_large.load(Relaxed)
    }

    /// Whoever has read a long reply knows better whether any of its messages was large.
    pub(crate) fn set_received_large(&self, was_large: bool) {
        self.received.was_large.store(was_large, Relaxed);
    }
}

fn add(counter: &AtomicU64, count: usize) -> u64 {
    let sum = counter.load(Relaxed) + count as u64;
    counter.store(sum, Relaxed);
    sum
}
