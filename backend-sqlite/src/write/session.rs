//! The writer's connection, between one batch or lease and the next. Everything here blocks.

use std::any::TypeId;
use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use rusqlite::{Connection, ErrorCode};

use super::checkpoint::Checkpoints;
use super::commit::{Evidence, Outcome, is_shortage};
use crate::closure::{judge, run_waiting};
use crate::connect::{Opened, Role};
use crate::database::Database;
use crate::guard::{Actor, Guard, Terms};
use crate::native::{Control, Native, failure, last_failure};
use crate::ticket::Ticket;
use crate::{Error, ErrorKind, Result};

pub(crate) struct Session {
    database: Arc<Database>,
    /// `None` once it is closed, or could not be opened again.
    opened: Option<Opened>,
    /// A closure has left something on the connection.
    dirty: bool,
    /// A lease's transaction was rolled back under it.
    lost_transaction: bool,
    checkpoints: Checkpoints,
    /// The kinds of closure that were quick when they last ran.
    pub(super) quick: HashSet<TypeId>,
}

impl Session {
    pub(super) fn open(database: Arc<Database>) -> Result<Self> {
        Ok(Self {
            opened: Some(database.open(Role::Writer)?),
            database,
            dirty: false,
            lost_transaction: false,
            checkpoints: Checkpoints::default(),
            quick: HashSet::new(),
        })
    }

    pub(super) fn is_clean(&self) -> bool {
        !self.dirty && self.opened.is_some()
    }

    pub(super) fn is_closed(&self) -> bool {
        self.opened.is_none()
    }

    pub(super) fn mark_dirty(&mut self) {
        self.dirty = true;
    }

    /// Replaces the connection. SQLite has no other way to undo every change, and opening is cheap.
    pub(super) fn reset(&mut self) -> Result<()> {
        self.close();
        self.opened = Some((self.database).open(Role::Writer)?);
        (self.dirty, self.lost_transaction) = (false, false);
        Ok(())
    }

    pub(super) fn make_clean(&mut self) -> Result<()> {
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

    pub(super) fn check(&mut self) -> Result<()> {
        self.database.check_files()?;
        self.make_clean()
    }

    pub(crate) fn shrink(&self) {
        if let Some(opened) = &self.opened {
            opened.native.release_memory();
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
        self.database.check_files_and_logs()?;
        // `dirty` is this lease's own doing: the batch before it left the connection clean.
        if self.opened.is_none() {
            self.reset()?;
        }
        self.dirty = true;
        self.database.contended.store(false, Ordering::Relaxed);
        let opened = self.opened.as_mut().ok_or_else(closed)?;
        if opened.native.is_wired() {
            // If a file is locked, the closure waits for it, and may not need it.
            let _ = opened.native.refresh(Control::Snapshot);
        }
        let guard = Arc::clone(opened.native.guard());
        let connection = opened.native.unwire(opened.lock_wait);
        let spans_closures = !connection.is_autocommit();
        let terms = Terms {
            actor: Actor::Lease,
            ticket: ticket.clone(),
            ..Terms::default()
        };
        let (outcome, findings) = guard.watch(terms, || closure(connection));
        let failure = last_failure(connection).filter(|_| matches!(outcome, Ok(Err(_))));
        if outcome.is_err() || is_cancelled() {
            // An interrupt may have ended the transaction, and what follows would commit alone.
            let stuck =
                !connection.is_autocommit() && connection.execute_batch("ROLLBACK").is_err();
            self.lost_transaction = spans_closures || stuck;
        }
        self.database.files.lock().note_logs_after_lease();
        opened.writes_one_file &= !findings.used_other_file;
        let leaves_doubt =
            |code| is_shortage(code) && !(code == ErrorCode::DiskFull && opened.writes_one_file);
        if let Some(failure) = failure.filter(|_| findings.began_commit)
            && failure.sqlite_error_code().is_some_and(leaves_doubt)
        {
            return Err(self.unknown(failure.into()).into());
        }
        judge(&self.database, outcome, findings)?
    }

    /// Gives the connection away, without the pool's hooks.
    pub(crate) fn detach(&mut self) -> Result<Connection> {
        let opened = self.opened()?;
        let connection = opened.native.unwire(opened.lock_wait);
        Guard::remove(connection)?;
        let connection = std::mem::replace(connection, Connection::open_in_memory()?);
        self.close();
        Ok(connection)
    }

    pub(super) fn opened(&mut self) -> Result<&mut Opened> {
        self.opened.as_mut().ok_or_else(closed)
    }

    /// Brings the connection up to date with the schema, inside the transaction.
    pub(super) fn refresh(&mut self) -> Result<()> {
        let Opened { native, keys, .. } = self.opened()?;
        if native.refresh(Control::Snapshot)?
            && keys.have_become_deferred(native.connection()) != Ok(false)
        {
            // The next write then ends the batch, and the one after it gets a new connection.
            self.dirty = true;
        }
        Ok(())
    }

    pub(super) fn commit(&mut self) -> Result<(), (Error, Outcome)> {
        let database = &self.database;
        let opened = self
            .opened
            .as_mut()
            .ok_or_else(|| (closed(), Outcome::RolledBack))?;
        let native = &mut opened.native;
        if native.connection().is_autocommit() {
            let error = failure(
                rusqlite::ffi::SQLITE_ABORT_ROLLBACK,
                "the transaction was rolled back",
            );
            return Err((error.into(), Outcome::RolledBack));
        }
        if let Err(lost) = database.check_files_and_logs() {
            self.dirty = true;
            return Err((lost, Outcome::Refused));
        }
        let commit = |native: &mut Native| native.run(Control::Commit);
        let (Err(error), rolled_back) =
            run_waiting(database, native, (opened.lock_wait, None), commit)
        else {
            return Ok(());
        };
        let evidence = Evidence {
            code: error.driver().and_then(rusqlite::Error::sqlite_error_code),
            is_open: !native.connection().is_autocommit(),
            rolled_back,
            writes_one_file: opened.writes_one_file,
        };
        match evidence.outcome() {
            Outcome::Unknown => {
                self.dirty = true;
                Err((self.unknown(error), Outcome::Unknown))
            }
            outcome => Err((error, outcome)),
        }
    }

    pub(super) fn roll_back(&mut self) {
        if let Some(Opened { native, .. }) = &mut self.opened {
            let failed =
                !native.connection().is_autocommit() && native.run(Control::Rollback).is_err();
            self.dirty |= failed || native.is_engaged();
            // Pages that did not fit in the cache have reached the log.
            self.database.files.lock().note_logs();
        }
        if self.dirty {
            // Closing frees the write lock, even if the rollback could not.
            self.close();
        }
    }

    pub(super) fn after_commit(&mut self) {
        self.dirty |= (self.opened.as_ref()).is_some_and(|opened| opened.native.is_engaged());
        self.tend_log(self.database.config.acquire_timeout);
    }

    /// Takes at most half of `deadline`, so that those who wait behind it still meet theirs.
    pub(super) fn tend_log(&mut self, deadline: Duration) {
        let note_logs = || self.database.files.lock().note_logs();
        let size = note_logs();
        if let Some(opened) = &self.opened
            && opened.has_log
            && opened.checkpoints
            && (self.checkpoints).tend(
                &self.database,
                opened.native.connection(),
                size,
                deadline / 2,
            )
        {
            note_logs();
        }
    }

    fn unknown(&self, cause: Error) -> Error {
        let context = format!(
            "the commit to {} may have been stored, whole or in part",
            self.database
        );
        cause.reframe(ErrorKind::OutcomeUnknown, context)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.close();
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the connection has been closed")
}
