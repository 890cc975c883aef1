//! Writes that share a commit, with the outcome of running them one by one.
//!
//! Each runs under a savepoint, and is answered after the commit, even if it failed: it may have
//! failed on a neighbour's row. One that leaves what a savepoint cannot undo ends the batch.
//!
//! Closures run again only when SQLite has rolled the whole transaction back. The earlier writes are
//! then *replayed* and committed, and the last runs on its own. If a replay is rolled back too, its
//! writes run one by one, so no closure runs more than three times.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use parking_lot::RwLockWriteGuard;
use rusqlite::{ErrorCode, ffi};

use super::call::{Failed, Write};
use super::commit::{Outcome, is_shortage};
use super::session::Session;
use crate::closure::{self, judge, run_waiting};
use crate::database::Database;
use crate::guard::{Actor, Terms};
use crate::native::{Control, Native, failure};
use crate::{Error, ErrorKind, Result};

const MOST_WRITES: usize = 1024;
/// A batch of this age takes no more writes, and a closure that takes this long is slow.
const LONGEST_BATCH: Duration = Duration::from_millis(10);

enum Verdict {
    /// Its changes are in the transaction.
    Applied,
    /// Its closure returned an error.
    Failed(Failed),
    /// The pool knows better than its closure.
    Refused(Error),
}

struct Transaction<'a> {
    began: Instant,
    /// Whether the last write's savepoint is still open.
    can_undo: bool,
    /// The last write has left what must not reach another.
    must_end: bool,
    _turn: Option<RwLockWriteGuard<'a, ()>>,
}

pub(super) struct Batch<'a> {
    database: &'a Database,
    session: &'a mut Session,
    transaction: Option<Transaction<'a>>,
    unanswered: Vec<(Write, Verdict)>,
    replaying: bool,
}

impl<'a> Batch<'a> {
    pub(super) fn new(database: &'a Database, session: &'a mut Session) -> Self {
        Self {
            database,
            session,
            transaction: None,
            unanswered: Vec::new(),
            replaying: false,
        }
    }

    /// Runs one more write, and commits if that ends the batch.
    pub(super) fn add(&mut self, mut write: Write) {
        if write.ticket.is_cancelled() {
            return write.answer(None);
        }
        // Once it has begun, earlier writes cannot commit without it. So they wait only for a
        // closure that was quick when it last ran.
        let is_quick = self.session.quick.contains(&write.kind);
        if write.commits_alone || !is_quick || self.open_savepoint().is_err() {
            self.commit();
        }
        let is_first = self.transaction.is_none();
        if is_first && let Err(error) = self.begin(&write) {
            self.roll_back();
            return write.answer(Some(error));
        }
        let began = Instant::now();
        let verdict = self.run(&mut write, began).unwrap_or_else(Verdict::Refused);
        let ended = Instant::now();
        match ended - began < LONGEST_BATCH {
            true if is_quick => {}
            true => _ = self.session.quick.insert(write.kind),
            false => _ = self.session.quick.remove(&write.kind),
        }
        if !matches!(verdict, Verdict::Applied) {
            let had_savepoint = self.transaction.as_ref().is_some_and(|open| open.can_undo);
            // A savepoint needs room in the temporary folder, and neighbours take room as well.
            let lacked_room = had_savepoint
                && matches!(verdict, Verdict::Failed(Failed(Some(code))) if is_shortage(code));
            if is_first && !lacked_room {
                self.roll_back();
                return write.answer(verdict.into_error());
            }
            let is_undone = !is_first && self.control(Control::RollbackToSavepoint).is_ok();
            if lacked_room || !is_undone {
                return self.run_alone(write, verdict, is_undone);
            }
        }
        let commits_alone = write.commits_alone;
        self.unanswered.push((write, verdict));
        let goes_on = |open: &Transaction<'_>| !open.must_end && ended - open.began < LONGEST_BATCH;
        if commits_alone
            || self.unanswered.len() >= MOST_WRITES
            || !self.session.is_clean()
            || !self.transaction.as_ref().is_some_and(goes_on)
        {
            self.commit();
        }
    }

    pub(super) fn commit(&mut self) {
        let Some(transaction) = &mut self.transaction else {
            return;
        };
        let can_undo = mem::take(&mut transaction.can_undo);
        let Err((error, outcome)) = self.session.commit() else {
            self.transaction = None;
            for (write, verdict) in self.unanswered.drain(..) {
                write.answer(verdict.into_error());
            }
            return self.session.after_commit();
        };
        // A lock that is held, or a file that is gone, is no write's doing.
        let is_anyones = error.kind() == ErrorKind::Database;
        match outcome {
            Outcome::Refused if is_anyones && can_undo && self.unanswered.len() > 1 => {
                self.refuse_last(error)
            }
            Outcome::Refused | Outcome::RolledBack if is_anyones && self.unanswered.len() > 1 => {
                self.replay();
            }
            _ => self.fail_all(&error),
        }
    }

    fn begin(&mut self, write: &Write) -> Result<()> {
        self.session.make_clean()?;
        let database = self.database;
        let opened = self.session.opened()?;
        if opened.read_only {
            let error = Error::from(failure(ffi::SQLITE_READONLY, "cannot write"));
            return Err(error.reframe(ErrorKind::Database, format!("{database} is read-only")));
        }
        // Time in the queue counts, or each write behind a stuck lock would wait in full again.
        let allowed = database.config.acquire_timeout.max(opened.lock_wait);
        let wait = (opened.lock_wait).min(allowed.saturating_sub(write.ticket.issued.elapsed()));
        let turn = database.turn(wait, Some(&write.ticket), |turns, wait| {
            turns.try_write_for(wait)
        })?;
        let mut begin = |wait| {
            let terms = (wait, Some(Arc::clone(&write.ticket)));
            let begin = |native: &mut Native| native.run(Control::BeginWrite);
            run_waiting(database, &mut opened.native, terms, begin).0
        };
        let mut outcome = begin(Duration::ZERO);
        if matches!(&outcome, Err(error) if error.kind() == ErrorKind::Busy) {
            database.contended.store(true, Ordering::Relaxed);
            outcome = begin(wait);
        }
        outcome?;
        database.contended.store(false, Ordering::Relaxed);
        self.transaction = Some(Transaction {
            began: Instant::now(),
            can_undo: false,
            must_end: false,
            _turn: turn,
        });
        // The first write has no neighbour to protect, and a savepoint would copy every page that
        // it changes. But only the pool's savepoint can end any that the closure leaves open.
        match opened.native.guard().has_seen_savepoint() && !write.commits_alone {
            true => self.open_savepoint(),
            false => Ok(()),
        }
    }

    /// The last write's savepoint is kept until now, in case that write makes the commit fail.
    fn open_savepoint(&mut self) -> Result<()> {
        let Some(transaction) = &mut self.transaction else {
            return Ok(());
        };
        let native = &mut self.session.opened()?.native;
        if transaction.can_undo {
            native.run(Control::Release)?;
            transaction.can_undo = false;
        }
        native.run(Control::Savepoint)?;
        transaction.can_undo = true;
        Ok(())
    }

    fn run(&mut self, write: &mut Write, began: Instant) -> Result<Verdict> {
        let database = self.database;
        self.session.refresh()?;
        let opened = self.session.opened()?;
        let terms = Terms {
            actor: Actor::Closure,
            ticket: Some(Arc::clone(&write.ticket)),
            deadline: database.config.call_timeout.map(|limit| began + limit),
            lock_wait: opened.lock_wait,
            has_neighbours: !self.unanswered.is_empty(),
            skips_begin: write.is_once,
        };
        let native = &mut opened.native;
        let (outcome, mut findings) = closure::run(native, terms, |c| write.run(c));
        findings.rolled_back |= native.connection().is_autocommit();
        opened.writes_one_file &= !findings.used_other_file;
        if !native.restore(&findings) || native.has_leak() {
            self.session.mark_dirty();
        }
        let (cancelled, attached) = (findings.cancelled, findings.used_other_file);
        match judge(database, outcome, findings)? {
            // That is its own file, and not the savepoint's.
            Err(Failed(Some(ErrorCode::CannotOpen))) if attached => {
                return Ok(Verdict::Failed(Failed(None)));
            }
            Err(failed) => return Ok(Verdict::Failed(failed)),
            Ok(()) if cancelled => return Ok(Verdict::Failed(Failed(None))),
            Ok(()) => {}
        }
        // Left to a later commit, a broken key would fail the neighbours, or be mended by one.
        if self.session.is_clean()
            && let Some(transaction) = &mut self.transaction
        {
            let opened = self.session.opened()?;
            transaction.must_end = !opened.keys.are_balanced(&mut opened.native)?
                || !transaction.can_undo && opened.native.guard().has_seen_savepoint();
        }
        Ok(Verdict::Applied)
    }

    /// Gives a write the outcome that it would have had without its neighbours.
    fn run_alone(&mut self, mut write: Write, verdict: Verdict, is_undone: bool) {
        match &mut self.transaction {
            Some(transaction) if is_undone => {
                transaction.can_undo = false;
                self.commit();
            }
            _ => self.replay(),
        }
        match verdict {
            Verdict::Refused(error) if error.kind() == ErrorKind::CallTimeout => {
                write.answer(Some(error));
            }
            _ => {
                write.commits_alone = true;
                self.add(write);
            }
        }
    }

    /// Each earlier write was fit to commit, so the last is the one that is not.
    fn refuse_last(&mut self, error: Error) {
        if let Some((_, verdict @ Verdict::Applied)) = self.unanswered.last_mut() {
            *verdict = Verdict::Refused(error);
        }
        if let Ok(opened) = self.session.opened() {
            opened.native.reset_leaks();
        }
        match self.control(Control::RollbackToSavepoint) {
            Ok(()) => self.commit(),
            Err(_) => self.replay(),
        }
    }

    fn control(&mut self, control: Control) -> Result<()> {
        Ok(self.session.opened()?.native.run(control)?)
    }

    fn replay(&mut self) {
        self.roll_back();
        let one_by_one = mem::replace(&mut self.replaying, true);
        for (mut write, _) in mem::take(&mut self.unanswered) {
            write.commits_alone = one_by_one;
            self.add(write);
        }
        self.commit();
        self.replaying = one_by_one;
    }

    fn roll_back(&mut self) {
        self.session.roll_back();
        self.transaction = None;
    }

    /// A closure's own error goes too, since it may rest on a neighbour's row that was never stored.
    fn fail_all(&mut self, error: &Error) {
        self.roll_back();
        for (write, _) in self.unanswered.drain(..) {
            write.answer(Some(error.clone()));
        }
    }
}

impl Verdict {
    /// What the caller gets in place of its closure's result.
    fn into_error(self) -> Option<Error> {
        match self {
            Self::Refused(error) => Some(error),
            Self::Applied | Self::Failed(_) => None,
        }
    }
}
