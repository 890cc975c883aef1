//! Gathers queued writes into batches.
//!
//! The queue is the core's. Each write takes the writer's lease in turn, and gives it back as soon
//! as its closure has run. If that hands the lease to another write, the batch goes on. Otherwise
//! it commits, so no timer ever delays a write.

use std::cell::Cell;
use std::sync::Arc;
use std::{mem, ptr};

use crate::backend::{CoreLease, Slot};
use crate::batch::{Batch, Write};
use crate::database::Database;

thread_local! {
    /// The database whose writes this thread is running.
    static WRITING: Cell<*const Database> = const { Cell::new(ptr::null()) };
}

#[derive(Default)]
pub(crate) struct Inbox {
    /// A connection has one lease, so one write at most can be next.
    next: Option<(Write, CoreLease)>,
    draining: bool,
}

pub(crate) fn submit(write: Write, lease: CoreLease) {
    let slot = Arc::clone(&lease.slot);
    let mut inbox = slot.inbox.lock();
    inbox.next = Some((write, lease));
    let was_draining = mem::replace(&mut inbox.draining, true);
    drop(inbox);
    if !was_draining {
        let database = Arc::clone(&slot.database);
        database.chores.push(move || drain(&slot));
    }
}

/// Whether this thread is inside a `write` closure of this database.
pub(crate) fn is_writing(database: &Database) -> bool {
    ptr::eq(WRITING.get(), database)
}

fn drain(slot: &Slot) {
    let mut session = slot.session.lock();
    WRITING.set(&*slot.database);
    let next = || slot.inbox.lock().next.take();
    loop {
        let mut batch = Batch::new(&slot.database, &mut session);
        while let Some((write, lease)) = next() {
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
    WRITING.set(ptr::null());
}
