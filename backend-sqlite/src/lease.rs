//! Sole use of the writer.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use millpond_core::refuse_async_thread;
use rusqlite::Connection;

use crate::ticket::CancelOnDrop;
use crate::workers::off_thread;
use crate::write::Writer;
use crate::{Error, Result};

type CoreLease = millpond_core::Lease<Writer>;

/// The writer, outside any transaction, for migrations, `VACUUM` and transactions that span an
/// `await`. Writes wait until it is dropped; reads go on.
///
/// What one closure leaves on the connection, an open transaction included, is there for the next
/// closure of this lease. Dropping the lease rolls back and undoes all of it.
#[must_use = "the writer goes straight back if the lease is dropped"]
pub struct Lease(
    /// Shared with a running closure, so that the writer is not lent again under it.
    Arc<CoreLease>,
);

impl Lease {
    pub(crate) fn new(lease: CoreLease) -> Self {
        Self(Arc::new(lease))
    }

    fn check_process(&self) -> Result<()> {
        CoreLease::context(&self.0).check_process()
    }

    fn before_closure(&self) -> Result<()> {
        self.check_process()?;
        self.0.slot.needs_reset.store(true, Ordering::Relaxed);
        self.0.slot.database.note_use();
        Ok(())
    }

    /// Runs `closure` once, on a worker thread.
    ///
    /// Dropping the future interrupts it. That, or a panic, rolls back any open transaction. If the
    /// transaction was begun by an earlier closure, later ones fail rather than run outside it.
    pub async fn run<T: Send + 'static>(
        &mut self,
        closure: impl FnOnce(&mut Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.try_run(|connection| Ok(closure(connection)?)).await
    }

    /// As [`run`](Self::run), with an error type of your own.
    pub async fn try_run<T, E>(
        &mut self,
        closure: impl FnOnce(&mut Connection) -> Result<T, E> + Send + 'static,
    ) -> Result<T, E>
    where
        T: Send + 'static,
        E: From<Error> + Send + 'static,
    {
        self.before_closure()?;
        let caller = CancelOnDrop::default();
        let ticket = caller.ticket();
        let lease = Arc::clone(&self.0);
        let work = move || lease.slot.session.lock().lend(Some(ticket), closure);
        off_thread(work).await
    }

    /// As [`run`](Self::run), on this thread. On an async thread it is an error.
    pub fn run_blocking<T>(
        &mut self,
        closure: impl FnOnce(&mut Connection) -> rusqlite::Result<T>,
    ) -> Result<T> {
        self.try_run_blocking(|connection| Ok(closure(connection)?))
    }

    /// As [`run_blocking`](Self::run_blocking), with an error type of your own.
    pub fn try_run_blocking<T, E: From<Error>>(
        &mut self,
        closure: impl FnOnce(&mut Connection) -> Result<T, E>,
    ) -> Result<T, E> {
        refuse_async_thread("run_blocking").map_err(millpond_core::Error::cast)?;
        self.before_closure()?;
        self.0.slot.session.lock().lend(None, closure)
    }

    /// Closes the writer's connection. The pool opens another.
    pub fn discard(self) {
        // A cancelled closure that is still ending holds the lease too, and has earned a reset.
        if let Some(lease) = Arc::into_inner(self.0) {
            lease.discard();
        }
    }

    /// Takes the connection out of the pool for good, without the pool's hooks. The pool opens
    /// another writer, which has to wait for this one's transactions like any outsider's.
    pub async fn detach(self) -> Result<Connection> {
        self.check_process()?;
        let slot = Arc::clone(&self.0.slot);
        off_thread(move || {
            let connection = slot.session.lock().detach();
            drop(Arc::into_inner(self.0).map(CoreLease::detach));
            connection
        })
        .await
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
