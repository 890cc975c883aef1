//! The writer as the core sees it. Whatever blocks is sent to a worker.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use millpond_core::{Backend, Condition, Context, Inspection, Setup};
use parking_lot::Mutex;

use super::Inbox;
use super::session::Session;
use crate::Result;
use crate::database::Database;
use crate::workers::{chores, off_thread};

pub(crate) struct Writer(pub(crate) Arc<Database>);

/// What the core lends.
pub(crate) struct Handle {
    pub(crate) slot: Arc<Slot>,
}

pub(crate) struct Slot {
    pub(crate) database: Arc<Database>,
    /// Never locked on an async thread. A batch keeps it after its lease has gone back, until it is
    /// committed, so the next borrower waits here for that.
    pub(crate) session: Mutex<Session>,
    pub(super) inbox: Mutex<Inbox>,
    /// The lease that is out has run a closure. Its return must tell without the session's lock.
    pub(crate) needs_reset: AtomicBool,
}

impl Handle {
    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Session) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let slot = Arc::clone(&self.slot);
        off_thread(move || work(&mut slot.session.lock())).await
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // The core may drop a connection on an async thread, and the last close checkpoints.
        if !self.slot.session.try_lock().is_some_and(|s| s.is_closed()) {
            let slot = Arc::clone(&self.slot);
            chores().push(move || slot.session.lock().close());
        }
    }
}

impl Backend for Writer {
    type Connection = Handle;
    type Error = rusqlite::Error;

    async fn dial(&self, _: &Context) -> Result<Handle> {
        let database = Arc::clone(&self.0);
        off_thread(move || {
            let slot = Arc::new(Slot {
                session: Mutex::new(Session::open(Arc::clone(&database))?),
                inbox: Mutex::default(),
                needs_reset: AtomicBool::new(false),
                database,
            });
            slot.database.add_writer(&slot);
            Ok(Handle { slot })
        })
        .await
    }

    async fn check(&self, handle: &mut Handle) -> Result<()> {
        handle.run(Session::check).await
    }

    async fn reset(&self, handle: &mut Handle, context: &Context) -> Result<Setup> {
        let deadline = context.config().connect_timeout;
        let reset = move |session: &mut Session| {
            session.reset()?;
            // A lease's commits do not pass through a batch.
            session.tend_log(deadline);
            Ok(Setup::Wiped)
        };
        handle.run(reset).await
    }

    async fn close(&self, handle: Handle, _: &Context) {
        let close = |session: &mut Session| {
            session.close();
            Ok(())
        };
        let _ = handle.run(close).await;
    }

    #[inline]
    fn inspect(&self, handle: &mut Handle) -> Inspection {
        // A batch cleans up after itself.
        let condition = match handle.slot.needs_reset.swap(false, Ordering::Relaxed) {
            true => Condition::Dirty,
            false => Condition::Clean,
        };
        Inspection::new(condition, Some(Instant::now().into()))
    }

    fn reports_deaths(&self) -> bool {
        true
    }

    fn trust_window(&self) -> Duration {
        Duration::MAX
    }
}

#[cfg(test)]
mod tests {
    use crate::Pool;

    /// The sweep for idle pools locks the session too.
    #[test]
    fn a_lease_is_reset_even_if_its_session_is_locked_as_it_returns() {
        let db = Pool::open_blocking(":memory:").unwrap();
        let mut lease = db.acquire_blocking().unwrap();
        lease.run_blocking(|c| c.execute_batch("BEGIN")).unwrap();
        let writers = db.database().writers();
        let session = writers[0].session.lock();
        drop(lease);
        drop(session);
        let mut next = db.acquire_blocking().unwrap();
        assert!(next.run_blocking(|c| Ok(c.is_autocommit())).unwrap());
    }
}
