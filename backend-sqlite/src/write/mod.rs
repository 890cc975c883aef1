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

use std::sync::Arc;
use std::{iter, mem};

use millpond_core::Lease;

pub(crate) use self::backend::{Slot, Writer};
use self::batch::Batch;
pub(crate) use self::call::{Write, refuse_nested};
use crate::workers::chores;

#[derive(Default)]
struct Inbox {
    /// A connection has one lease, so one write at most can be next.
    next: Option<(Write, Lease<Writer>)>,
    draining: bool,
}

/// The duty to run what is in the inbox.
#[must_use]
pub(crate) struct Drain(Arc<Slot>);

/// Returns a duty, unless a thread is at it already.
pub(crate) fn submit(write: Write, lease: Lease<Writer>) -> Option<Drain> {
    let slot = Arc::clone(&lease.slot);
    let mut inbox = slot.inbox.lock();
    inbox.next = Some((write, lease));
    let was_draining = mem::replace(&mut inbox.draining, true);
    drop(inbox);
    (!was_draining).then(|| Drain(slot))
}

impl Drain {
    pub(crate) fn spawn(self) {
        chores().push(move || while self.run(usize::MAX) {});
    }

    /// For a caller that would only wait: it runs its own write, and spares two thread switches.
    pub(crate) fn run_first(self) {
        if self.run(1) {
            self.spawn();
        }
    }

    /// Runs and commits at most `most` writes. Returns whether another has come since.
    fn run(&self, most: usize) -> bool {
        let slot = &self.0;
        let mut session = slot.session.lock();
        let mut batch = Batch::new(&slot.database, &mut session);
        for (write, lease) in iter::from_fn(|| slot.inbox.lock().next.take()).take(most) {
            slot.database.note_use();
            batch.add(write);
            drop(lease);
        }
        batch.commit();
        drop(batch);
        // If this fails, the next caller tries again and gets the error.
        let _ = session.make_clean();
        let mut inbox = slot.inbox.lock();
        inbox.draining = inbox.next.is_some();
        inbox.draining
    }
}
