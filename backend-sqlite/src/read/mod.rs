//! Runs reads, and lets those that queued together share a snapshot.
//!
//! Taking and dropping a snapshot costs system calls, and more than a point read does. One that
//! began after a read was called holds every commit that the read must see. So a connection keeps
//! its snapshot while other reads of the pool wait for a thread.

mod backend;
mod connections;

use std::sync::Arc;
use std::time::{Duration, Instant};

use millpond_core::{Condition, Inspection, Lease, Reset};
use rusqlite::{Connection, ErrorCode};
use tokio::sync::oneshot;

pub(crate) use self::backend::{Permit, Readers};
pub(crate) use self::connections::Connections;
use self::connections::Reader;
use crate::closure::{self, judge, run_waiting};
use crate::database::Database;
use crate::guard::{Actor, Terms};
use crate::native::{Control, Native};
use crate::ticket::Ticket;
use crate::{Error, Result, workers};

/// An older snapshot takes no more reads, because it holds back checkpoints.
const LONGEST_SHARING: Duration = Duration::from_millis(5);

pub(crate) fn submit<T, E>(
    mut lease: Lease<Readers>,
    ticket: Arc<Ticket>,
    closure: impl FnOnce(&Connection) -> Result<T, E> + Send + 'static,
    reply: oneshot::Sender<Result<T, E>>,
) where
    T: Send + 'static,
    E: From<Error> + Send + 'static,
{
    lease.database.readers.enqueue();
    workers::reads().push(move || {
        let database = Arc::clone(&lease.database);
        database.readers.dequeue();
        let result = (!ticket.is_cancelled()).then(|| read(&mut lease, Some(ticket), closure));
        // This may queue the next read.
        drop(lease);
        database.readers.end_unwanted_snapshots(&database);
        if let Some(result) = result {
            let _ = reply.send(result);
        }
    });
}

/// Runs `closure` on one snapshot. Only a read with a ticket shares it, or reads the clock.
#[inline]
pub(crate) fn read<T, E: From<Error>>(
    permit: &mut Permit,
    ticket: Option<Arc<Ticket>>,
    closure: impl FnOnce(&Connection) -> Result<T, E>,
) -> Result<T, E> {
    let database = &permit.database;
    database.note_use();
    let issued = ticket.as_ref().map(|ticket| ticket.issued);
    let mut reader = database.readers.take(database)?;
    let (result, is_clean) = match run(database, &mut reader, ticket, closure) {
        Ok((result, is_clean)) => (result, is_clean),
        Err(error) => (Err(error), false),
    };
    match is_clean && database.config.reset == Reset::WhenNeeded {
        true => database.readers.put(database, reader),
        false => database.readers.close(database, reader),
    }
    let condition = if is_clean {
        Condition::Clean
    } else {
        Condition::Dirty
    };
    permit.inspection = Inspection::new(condition, issued.map(Into::into));
    result?
}

/// Also says whether the connection can serve another read.
#[inline]
fn run<T, E>(
    database: &Database,
    reader: &mut Reader,
    ticket: Option<Arc<Ticket>>,
    closure: impl FnOnce(&Connection) -> Result<T, E>,
) -> Result<(Result<Result<T, E>>, bool)> {
    let lock_wait = reader.opened.lock_wait;
    let _turn = database.turn(lock_wait, ticket.as_deref(), |turns, wait| {
        turns.try_read_for(wait)
    })?;
    let serves = |began: Instant| {
        ticket.as_ref().is_some_and(|ticket| ticket.issued < began)
            && began.elapsed() < LONGEST_SHARING
    };
    if !reader.snapshot.is_some_and(serves) {
        if reader.snapshot.is_some() {
            reader.end_snapshot()?;
        }
        let began = (reader.opened.shares_snapshots && ticket.is_some()).then(Instant::now);
        begin(database, &mut reader.opened.native, lock_wait, &ticket)?;
        reader.snapshot = began;
    }
    let terms = Terms {
        actor: Actor::Closure,
        ticket,
        deadline: database.config.call_timeout.map(|t| Instant::now() + t),
        lock_wait,
        ..Terms::default()
    };
    let native = &mut reader.opened.native;
    let (outcome, findings) = closure::run(native, terms, closure);
    native.interrupt();
    let is_clean = native.restore(&findings);
    // A savepoint may still be open in the transaction.
    let passes_on = reader.snapshot.is_some()
        && matches!(outcome, Ok(Ok(_)))
        && !findings.rolled_back
        && !native.guard().has_seen_savepoint();
    let is_clean = is_clean && (passes_on || reader.end_snapshot().is_ok());
    Ok((judge(database, outcome, findings), is_clean))
}

#[inline]
fn begin(
    database: &Database,
    native: &mut Native,
    lock_wait: Duration,
    ticket: &Option<Arc<Ticket>>,
) -> Result<()> {
    if native.has_other_schemas() {
        // A read may not need these files, so it does not wait for one that is being written.
        let _ = native.refresh(Control::OtherSchemas);
    }
    native.run(Control::BeginRead)?;
    let snapshot = |native: &mut Native| native.refresh(Control::Snapshot).map(drop);
    match snapshot(native) {
        Err(error) if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) => {
            run_waiting(database, native, (lock_wait, ticket.clone()), snapshot).0
        }
        outcome => Ok(outcome?),
    }
}
