//! One connection, and the ways to run a user's closure on it. Everything here blocks.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use millpond_core::Condition;
use rusqlite::Connection;

use crate::checkpoint::Checkpoints;
use crate::connect::{Opened, Role};
use crate::database::Database;
use crate::guard::{Actor, Findings, Guard, Terms};
use crate::native::{Control, Native};
use crate::ticket::Ticket;
use crate::{Error, ErrorKind, Result};

pub(crate) struct Session {
    database: Arc<Database>,
    role: Role,
    /// `None` once it is closed, or could not be opened again.
    opened: Option<Opened>,
    /// A closure has left something on the connection.
    dirty: bool,
    /// A lease's transaction was rolled back under it.
    lost_transaction: bool,
    checkpoints: Checkpoints,
}

impl Session {
    pub(crate) fn open(database: Arc<Database>, role: Role) -> Result<Self> {
        Ok(Self {
            opened: Some(database.open(role)?),
            database,
            role,
            dirty: false,
            lost_transaction: false,
            checkpoints: Checkpoints::default(),
        })
    }

    #[inline]
    pub(crate) fn is_clean(&self) -> bool {
        !self.dirty && self.opened.is_some()
    }

    #[inline]
    pub(crate) fn condition(&self) -> Condition {
        match self.is_clean() {
            true => Condition::Clean,
            false => Condition::Dirty,
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.opened.is_none()
    }

    pub(crate) fn mark_dirty(&mut self) {
        self.dirty = true;
    }

    /// Replaces the connection. SQLite has no other way to undo every change, and opening is cheap.
    pub(crate) fn reset(&mut self) -> Result<()> {
        self.close();
        self.opened = Some(self.database.open(self.role)?);
        (self.dirty, self.lost_transaction) = (false, false);
        Ok(())
    }

    #[inline]
    pub(crate) fn make_clean(&mut self) -> Result<()> {
        if self.is_clean() {
            Ok(())
        } else {
            self.reset()
        }
    }

    pub(crate) fn close(&mut self) {
        if let Some(opened) = self.opened.take() {
            self.database.close(opened);
        }
    }

    pub(crate) fn check(&mut self) -> Result<()> {
        self.end_snapshot();
        self.make_clean()?;
        self.database.check_file()
    }

    /// When the snapshot began that the last read left for the next.
    #[inline]
    pub(crate) fn snapshot(&self) -> Option<Instant> {
        self.opened.as_ref()?.snapshot
    }

    pub(crate) fn end_snapshot(&mut self) {
        if let Some(opened) = &mut self.opened
            && opened.snapshot.is_some()
            && !opened.end_read()
        {
            // The core has the connection back already, and might leave its lock held for long.
            self.close();
        }
    }

    /// Runs one closure of a lease, with no transaction of the pool's around it.
    pub(crate) fn lend<T, E: From<Error>>(
        &mut self,
        ticket: Option<Arc<Ticket>>,
        closure: impl FnOnce(&mut Connection) -> Result<T, E>,
    ) -> Result<T, E> {
        let is_cancelled = || ticket.as_deref().is_some_and(Ticket::is_cancelled);
        if is_cancelled() {
            // Nobody is listening, and a later closure of the lease may already have run.
            return Err(closed().into());
        }
        if self.lost_transaction {
            let message = "an earlier closure was cancelled or panicked, which ended this lease's \
                           transaction; drop the lease and start again";
            return Err(Error::new(ErrorKind::Misuse, message).into());
        }
        // `dirty` is this lease's own doing: the batch before it left the connection clean.
        if self.opened.is_none() {
            self.reset()?;
        }
        self.dirty = true;
        self.database.contended.store(false, Ordering::Relaxed);
        let opened = self.opened.as_mut().ok_or_else(closed)?;
        let guard = Arc::clone(opened.native.guard());
        let connection = opened.native.unwire(opened.lock_wait);
        let spans_closures = !connection.is_autocommit();
        let terms = Terms {
            actor: Actor::Lease,
            ticket: ticket.clone(),
            ..Terms::default()
        };
        let (outcome, findings) = guard.watch(terms, || closure(connection));
        if outcome.is_err() || is_cancelled() {
            // An interrupt may have ended the transaction, and what follows would commit alone.
            let stuck =
                !connection.is_autocommit() && connection.execute_batch("ROLLBACK").is_err();
            self.lost_transaction = spans_closures || stuck;
        }
        judge(&self.database, outcome, findings)?
    }

    /// Gives the connection away, without the pool's hooks.
    pub(crate) fn detach(&mut self) -> Result<Connection> {
        let mut opened = self.opened.take().ok_or_else(closed)?;
        let connection = opened.native.unwire(opened.lock_wait);
        Guard::remove(connection)?;
        Ok(std::mem::replace(connection, Connection::open_in_memory()?))
    }

    pub(crate) fn opened(&mut self) -> Result<&mut Opened> {
        self.opened.as_mut().ok_or_else(closed)
    }

    #[inline]
    pub(crate) fn parts(&mut self) -> Result<(&Database, &mut Opened)> {
        Ok((&self.database, self.opened.as_mut().ok_or_else(closed)?))
    }

    /// Runs one of the pool's statements that may have to wait for a lock.
    pub(crate) fn run_waiting(
        &mut self,
        control: Control,
        lock_wait: Duration,
        ticket: Option<Arc<Ticket>>,
    ) -> Result<()> {
        let native = &mut self.opened()?.native;
        let terms = Terms {
            ticket,
            lock_wait,
            ..Terms::default()
        };
        native.forget_last_caller();
        let guard = Arc::clone(native.guard());
        let (outcome, findings) = guard.watch(terms, || native.run(control));
        let findings = Findings {
            locked_out: findings.locked_out,
            ..Findings::default()
        };
        Ok(judge(&self.database, outcome, findings)??)
    }

    pub(crate) fn roll_back(&mut self) {
        if let Some(Opened { native, .. }) = &mut self.opened {
            let failed =
                !native.connection().is_autocommit() && native.run(Control::Rollback).is_err();
            self.dirty |= failed;
            self.note_leftovers();
        }
        if self.dirty {
            // Closing frees the write lock, even if the rollback could not.
            self.close();
        }
    }

    pub(crate) fn after_commit(&mut self) {
        self.note_leftovers();
        self.tend_log(self.database.config.acquire_timeout);
    }

    /// Takes at most half of `deadline`, so that those who wait behind it still meet theirs.
    pub(crate) fn tend_log(&mut self, deadline: Duration) {
        if let Some(Opened {
            native,
            log: Some(log),
            ..
        }) = &self.opened
        {
            self.checkpoints
                .tend(native.connection(), log, deadline / 2);
        }
    }

    fn note_leftovers(&mut self) {
        if let Some(Opened { native, .. }) = &mut self.opened {
            self.dirty |= native.is_engaged() || native.was_reconfigured();
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.close();
    }
}

/// Runs a closure of `read` or `write` inside the transaction that is open.
#[inline]
pub(crate) fn run_closure<T>(
    native: &mut Native,
    terms: Terms,
    closure: impl FnOnce(&Connection) -> T,
) -> (thread::Result<T>, Findings) {
    native.forget_last_caller();
    let (outcome, mut findings) = native.guard().watch(terms, || closure(native.connection()));
    findings.left_state |= native.was_reconfigured();
    (outcome, findings)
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

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the connection has been closed")
}
