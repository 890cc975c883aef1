//! Running a user's code and the pool's under the guard, and saying how it ended.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rusqlite::Connection;

use crate::database::Database;
use crate::guard::{Findings, Terms};
use crate::native::Native;
use crate::ticket::Ticket;
use crate::{Error, ErrorKind, Result};

/// Runs a closure of `read` or `write` inside the transaction that is open.
#[inline]
pub(crate) fn run<T>(
    native: &mut Native,
    terms: Terms,
    closure: impl FnOnce(&Connection) -> T,
) -> (thread::Result<T>, Findings) {
    native.before_closure();
    native.guard().watch(terms, || closure(native.connection()))
}

/// Runs statements of the pool's that may have to wait for a lock. Also says whether SQLite rolled
/// the transaction back.
pub(crate) fn run_waiting<T>(
    database: &Database,
    native: &mut Native,
    (lock_wait, ticket): (Duration, Option<Arc<Ticket>>),
    work: impl FnOnce(&mut Native) -> rusqlite::Result<T>,
) -> (Result<T>, bool) {
    let terms = Terms {
        ticket,
        lock_wait,
        ..Terms::default()
    };
    let guard = Arc::clone(native.guard());
    let (outcome, seen) = guard.watch(terms, || work(native));
    let findings = Findings {
        locked_out: seen.locked_out,
        ..Findings::default()
    };
    let result = judge(database, outcome, findings).and_then(|result| Ok(result?));
    (result, seen.rolled_back)
}

/// Passes on a closure's own result, unless the pool knows better. A closure may have ignored the
/// error of a statement that the pool stopped, and SQLite's words for it would not say why.
#[inline]
pub(crate) fn judge<T, E>(
    database: &Database,
    outcome: thread::Result<Result<T, E>>,
    findings: Findings,
) -> Result<Result<T, E>> {
    let failed = !matches!(outcome, Ok(Ok(_)));
    let objection = if findings.overran {
        let message = "the closure ran past `call_timeout`, and was stopped and rolled back";
        return Err(Error::new(ErrorKind::CallTimeout, message));
    } else if let Some(refusal) = findings.refusal {
        Some(Error::new(ErrorKind::Misuse, refusal))
    } else if findings.rolled_back && (findings.carried_on || !failed) {
        let message = "SQLite rolled the transaction back after an error that the closure ignored, \
                       so none of its work is stored";
        Some(Error::new(ErrorKind::RolledBack, message))
    } else {
        (findings.locked_out && failed).then(|| database.locked())
    };
    match (outcome, objection) {
        (Ok(result), None) => Ok(result),
        (Ok(_), Some(objection)) => Err(objection),
        (Err(panic), None) => Err(Error::from_panic("the closure", &*panic)),
        (Err(panic), Some(cause)) => {
            Err(Error::from_panic("the closure", &*panic).with_cause(cause))
        }
    }
}
