//! Gathers queued writes into batches.
//!
//! The queue is the core's. Each write takes the writer's lease in turn, and gives it back as soon
//! as its closure has run. If that hands the lease to another write, the batch goes on. Otherwise
//! it commits, so no timer ever delays a write.

mod backend;
mod batch;
mod call;
pub(crate) mod checkpoint;
mod commit;
pub(crate) mod keys;
mod session;

use std::cell::Cell;
use std::mem;
use std::sync::Arc;

use millpond_core::Lease;

pub(crate) use self::backend::{Slot, Writer};
use self::batch::Batch;
pub(crate) use self::call::Write;
use crate::database::Database;
use crate::workers::chores;
use crate::{Error, ErrorKind, Result};

thread_local! {
    /// The database whose writes this thread is running.
    static WRITING: Cell<Option<u64>> = const { Cell::new(None) };
}

#[derive(Default)]
struct Inbox {
    /// A connection has one lease, so one write at most can be next.
    next: Option<(Write, Lease<Writer>)>,
    draining: bool,
}

pub(crate) fn submit(write: Write, lease: Lease<Writer>) {
    let slot = Arc::clone(&lease.slot);
    let mut inbox = slot.inbox.lock();
    inbox.next = Some((write, lease));
    let was_draining = mem::replace(&mut inbox.draining, true);
    drop(inbox);
    if !was_draining {
        chores().push(move || drain(&slot));
    }
}

/// Inside a write, another write would wait for ever, and a read would miss the writes before it.
#[inline]
pub(crate) fn refuse_nested(database: &Database) -> Result<()> {
    if WRITING.get() == Some(database.id) {
        let message = "a `write` closure cannot call a pool on its database: a read would miss the \
                       writes before it, and a write would wait for the writer that it runs on; use \
                       the connection that it was given";
        return Err(Error::new(ErrorKind::Misuse, message));
    }
    Ok(())
}

fn drain(slot: &Slot) {
    let mut session = slot.session.lock();
    WRITING.set(Some(slot.database.id));
    let next = || slot.inbox.lock().next.take();
    loop {
        let mut batch = Batch::new(&slot.database, &mut session);
        while let Some((write, lease)) = next() {
            slot.database.note_use();
            batch.add(write);
            drop(lease);
        }
        batch.commit();
        drop(batch);
        // If this fails, the next caller tries again and gets the error.
        let _ = session.make_clean();
        let mut inbox = slot.inbox.lock();
        if inbox.next.is_none() {
            inbox.draining = false;
            break;
        }
    }
    WRITING.set(None);
}
