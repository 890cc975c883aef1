//! Runs reads, and lets those that queued together share a snapshot.
//!
//! Taking and dropping a snapshot costs system calls, and more than a point read does. One that
//! began after a read was called holds every commit that the read must see. So a reader that goes
//! straight to another read keeps its snapshot, and any other ends it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rusqlite::Connection;
use tokio::sync::oneshot;

use crate::backend::CoreLease;
use crate::connect::Opened;
use crate::guard::{Actor, Terms};
use crate::native::Control;
use crate::session::{Session, judge, run_closure};
use crate::ticket::Ticket;
use crate::{Error, Result};

/// An older snapshot takes no more reads, because it holds back checkpoints.
const LONGEST_SHARING: Duration = Duration::from_millis(5);

pub(crate) fn submit<T, E>(
    lease: CoreLease,
    ticket: Arc<Ticket>,
    closure: impl FnOnce(&Connection) -> Result<T, E> + Send + 'static,
    reply: oneshot::Sender<Result<T, E>>,
) where
    T: Send + 'static,
    E: From<Error> + Send + 'static,
{
    lease.slot.read_is_queued.store(true, Ordering::Relaxed);
    Arc::clone(&lease.slot.database).readers.push(move || {
        let slot = Arc::clone(&lease.slot);
        slot.read_is_queued.store(false, Ordering::Relaxed);
        let result =
            (!ticket.is_cancelled()).then(|| read(&mut slot.session.lock(), Some(ticket), closure));
        drop(lease);
        // Whoever has the session already will see to the snapshot.
        if !slot.read_is_queued.load(Ordering::Relaxed)
            && let Some(mut session) = slot.session.try_lock()
        {
            session.end_snapshot();
        }
        if let Some(result) = result {
            let _ = reply.send(result);
        }
    });
}

/// Runs `closure` on one snapshot. Only a read with a ticket shares it.
#[inline]
pub(crate) fn read<T, E: From<Error>>(
    session: &mut Session,
    ticket: Option<Arc<Ticket>>,
    closure: impl FnOnce(&Connection) -> Result<T, E>,
) -> Result<T, E> {
    let serves = |began: Instant| {
        ticket.as_ref().is_some_and(|ticket| ticket.issued < began)
            && began.elapsed() < LONGEST_SHARING
    };
    if session.snapshot().is_some_and(|began| !serves(began)) {
        session.end_snapshot();
    }
    session.make_clean()?;
    let (database, opened) = session.parts()?;
    let Opened {
        native, lock_wait, ..
    } = opened;
    let turn = database.turn(*lock_wait, ticket.as_deref(), |turns, wait| {
        turns.try_read_for(wait)
    })?;
    if opened.snapshot.is_none() {
        native.run(Control::BeginRead).map_err(Error::from)?;
        // SQLite takes the snapshot later still.
        opened.snapshot = (opened.shares_snapshots && ticket.is_some()).then(Instant::now);
    }
    let terms = Terms {
        actor: Actor::Closure,
        ticket,
        deadline: database.config.call_timeout.map(|t| Instant::now() + t),
        lock_wait: *lock_wait,
    };
    let (outcome, findings) = run_closure(native, terms, closure);
    // A statement, a savepoint or an interrupt may still be pending in the transaction.
    let passes_on = opened.snapshot.is_some()
        && matches!(outcome, Ok(Ok(_)))
        && !(findings.left_state || findings.rolled_back || findings.cancelled)
        && !native.guard().has_seen_savepoint();
    let ended = passes_on || opened.end_read();
    let left_state = findings.left_state;
    let result = judge(database, outcome, findings);
    drop(turn);
    if !ended {
        session.close();
    } else if left_state {
        session.mark_dirty();
    }
    result?
}
