//! How a caller that gives up stops its own work, and nobody else's.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rusqlite::InterruptHandle;

/// Shared by one call's future and the thread that works for it.
pub(crate) struct Ticket {
    /// When the call was made.
    pub(crate) issued: Instant,
    cancelled: AtomicBool,
    /// Microseconds that its closure has waited for the caller, which `call_timeout` leaves out.
    excused: AtomicU64,
    /// Set only while this call's closure runs. Interrupting under the lock keeps a late cancel
    /// from hitting the next closure.
    running_on: Mutex<Option<Arc<InterruptHandle>>>,
}

impl Default for Ticket {
    fn default() -> Self {
        Self {
            issued: Instant::now(),
            cancelled: AtomicBool::new(false),
            excused: AtomicU64::new(0),
            running_on: Mutex::default(),
        }
    }
}

impl Ticket {
    pub(crate) fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::Acquire)
    }

    pub(crate) fn excuse(&self, wait: Duration) {
        (self.excused).fetch_add(wait.as_micros() as u64, Ordering::Relaxed);
    }

    pub(crate) fn excused(&self) -> Duration {
        Duration::from_micros(self.excused.load(Ordering::Relaxed))
    }

    pub(crate) fn set_running_on(&self, connection: Option<Arc<InterruptHandle>>) {
        *self.running_on.lock() = connection;
    }
}

/// The caller's end of a ticket.
#[derive(Default)]
pub(crate) struct CancelOnDrop(Arc<Ticket>);

impl CancelOnDrop {
    pub(crate) fn ticket(&self) -> Arc<Ticket> {
        Arc::clone(&self.0)
    }
}

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        // SQLite forgets an interrupt that falls between two statements, so the hooks poll the
        // flag. Only an interrupt reaches inside one long instruction, such as `count(*)`.
        self.0.cancelled.store(true, Ordering::Release);
        if let Some(connection) = &*self.0.running_on.lock() {
            connection.interrupt();
        }
    }
}
