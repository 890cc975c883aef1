//! Writes that share a commit, with the outcome of running them one by one.
//!
//! Each runs under a savepoint, and is answered after the commit, even if it failed: it may have
//! failed on a neighbour's row. What a savepoint cannot undo *spoils* the batch. The batch is then
//! rolled back, its earlier writes are *replayed* and committed, and the spoiler runs on its own.
//! If a replay is spoiled too, its writes run one by one, so no closure runs more than three times.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use parking_lot::RwLockWriteGuard;
use rusqlite::{Connection, ErrorCode, ffi};
use tokio::sync::oneshot;

use crate::connect::Opened;
use crate::database::Database;
use crate::guard::{Actor, Terms};
use crate::native::{Control, failure};
use crate::session::{Session, judge, run_closure};
use crate::ticket::Ticket;
use crate::{Error, ErrorKind, Result};

const MOST_WRITES: usize = 1024;
/// A batch of this age takes no more writes.
const LONGEST_BATCH: Duration = Duration::from_millis(10);
/// A write that keeps its earlier neighbours waiting this long is stopped, and runs after them.
const LONGEST_DELAY: Duration = Duration::from_millis(250);

/// One call of `write`.
pub(crate) struct Write {
    call: Box<dyn Call>,
    ticket: Arc<Ticket>,
}

trait Call: Send {
    /// Keeps the closure's result, and says whether it was `Ok`.
    fn run(&mut self, connection: &Connection) -> Result<(), ()>;
    fn answer(self: Box<Self>, instead: Option<Error>);
}

struct Closure<F, T, E> {
    closure: F,
    result: Option<Result<T, E>>,
    reply: oneshot::Sender<Result<T, E>>,
}

impl<F, T, E> Call for Closure<F, T, E>
where
    F: FnOnce(&Connection) -> Result<T, E> + Clone + Send,
    T: Send,
    E: From<Error> + Send,
{
    fn run(&mut self, connection: &Connection) -> Result<(), ()> {
        let result = self.result.insert(self.closure.clone()(connection));
        result.as_ref().map(drop).map_err(drop)
    }

    fn answer(self: Box<Self>, instead: Option<Error>) {
        // By the time the caller wakes, it expects to have its captures back.
        let closure = self.closure;
        contain(|| drop(closure));
        if let Some(result) = instead.map(|error| Err(error.into())).or(self.result) {
            let _ = self.reply.send(result);
        }
    }
}

impl Write {
    pub(crate) fn new<T, E>(
        closure: impl FnOnce(&Connection) -> Result<T, E> + Clone + Send + 'static,
        reply: oneshot::Sender<Result<T, E>>,
        ticket: Arc<Ticket>,
    ) -> Self
    where
        T: Send + 'static,
        E: From<Error> + Send + 'static,
    {
        let call = Closure {
            closure,
            result: None,
            reply,
        };
        Self {
            call: Box::new(call),
            ticket,
        }
    }

    /// Sends the closure's last result, or `instead`.
    pub(crate) fn answer(self, instead: Option<Error>) {
        contain(|| self.call.answer(instead));
    }
}

/// A panic in one caller's destructor must not cost its neighbours their answers.
fn contain(work: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(work));
}

enum Verdict {
    /// Its changes are in the transaction.
    Applied,
    /// It failed with its closure's error, or with this one.
    Failed(Option<Error>),
}

struct Spoiled;

struct Transaction<'a> {
    began: Instant,
    _turn: Option<RwLockWriteGuard<'a, ()>>,
}

pub(crate) struct Batch<'a> {
    database: &'a Database,
    session: &'a mut Session,
    transaction: Option<Transaction<'a>>,
    unanswered: Vec<(Write, Verdict)>,
    replaying: bool,
}

impl<'a> Batch<'a> {
    pub(crate) fn new(database: &'a Database, session: &'a mut Session) -> Self {
        Self {
            database,
            session,
            transaction: None,
            unanswered: Vec::new(),
            replaying: false,
        }
    }

    /// Runs one more write, and commits if that fills the batch.
    pub(crate) fn add(&mut self, mut write: Write) {
        if write.ticket.is_cancelled() {
            return write.answer(None);
        }
        let began = match self.begin(&write) {
            Ok(began) => began,
            Err(error) => return write.answer(Some(error)),
        };
        let verdict = if self.unanswered.is_empty() {
            // With nothing to protect it needs no savepoint, which would copy every page it changes.
            match self.run_first(&mut write) {
                Ok(Verdict::Applied) => Verdict::Applied,
                Ok(Verdict::Failed(error)) => return self.roll_back_and_answer(write, error),
                Err(error) => return self.roll_back_and_answer(write, Some(error)),
            }
        } else if let Ok(verdict) = self.run_under_savepoint(&mut write) {
            verdict
        } else {
            self.replay();
            self.add(write);
            return self.commit();
        };
        self.unanswered.push((write, verdict));
        let full = self.unanswered.len() >= MOST_WRITES || began.elapsed() >= LONGEST_BATCH;
        if full || !self.session.is_clean() {
            self.commit();
        }
    }

    pub(crate) fn commit(&mut self) {
        if self.transaction.is_none() {
            return;
        }
        let withdrawn = |(write, verdict): &(Write, Verdict)| {
            matches!(verdict, Verdict::Applied) && write.ticket.is_cancelled()
        };
        if self.unanswered.iter().any(withdrawn) {
            return self.replay();
        }
        let lock_wait = self.session.opened().map(|opened| opened.lock_wait);
        let committed =
            lock_wait.and_then(|wait| self.session.run_waiting(Control::Commit, wait, None));
        let error = match committed {
            Ok(()) => {
                self.transaction = None;
                self.answer_all(None);
                return self.session.after_commit();
            }
            Err(error) => error,
        };
        let error = match error.driver().and_then(rusqlite::Error::sqlite_error_code) {
            // The commit may have reached the disk, to be found after a crash.
            Some(ErrorCode::SystemIoFailure) => {
                self.session.mark_dirty();
                let context = format!("the commit to {} may not have been stored", self.database);
                error.reframe(ErrorKind::OutcomeUnknown, context)
            }
            Some(ErrorCode::DatabaseBusy) if error.kind() == ErrorKind::Busy => error,
            // On a full disk, some of them may still fit.
            _ if self.unanswered.len() > 1 => return self.replay(),
            _ => error,
        };
        self.roll_back();
        self.answer_all(Some(&error));
    }

    /// Returns when the transaction began.
    fn begin(&mut self, write: &Write) -> Result<Instant> {
        if let Some(transaction) = &self.transaction {
            return Ok(transaction.began);
        }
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
            let ticket = Some(Arc::clone(&write.ticket));
            self.session.run_waiting(Control::BeginWrite, wait, ticket)
        };
        let is_locked =
            |outcome: &Result<()>| matches!(outcome, Err(e) if e.kind() == ErrorKind::Busy);
        let mut outcome = begin(Duration::ZERO);
        if is_locked(&outcome) {
            database.contended.store(true, Ordering::Relaxed);
            outcome = begin(wait);
        }
        if let Err(error) = outcome {
            self.session.roll_back();
            return Err(error);
        }
        database.contended.store(false, Ordering::Relaxed);
        let Opened { native, keys, .. } = self.session.opened()?;
        if keys.have_become_deferred(native.connection()) != Ok(false) {
            // This write then commits alone, and the next gets a new connection.
            self.session.mark_dirty();
        }
        let began = Instant::now();
        self.transaction = Some(Transaction { began, _turn: turn });
        Ok(began)
    }

    fn run_first(&mut self, write: &mut Write) -> Result<Verdict> {
        let limit = self.database.config.call_timeout;
        Ok(self.run(write, limit)?.0)
    }

    fn run_under_savepoint(&mut self, write: &mut Write) -> Result<Verdict, Spoiled> {
        let limit = self.database.config.call_timeout.unwrap_or(LONGEST_DELAY);
        self.control(Control::Savepoint)?;
        let Ok((verdict, Ok(()))) = self.run(write, Some(limit.min(LONGEST_DELAY))) else {
            return Err(Spoiled);
        };
        if let Verdict::Failed(_) = verdict {
            self.control(Control::RollbackToSavepoint)?;
        }
        self.control(Control::Release)?;
        // Undoing a change of schema looks like a change of options, and would spoil the next.
        if self
            .session
            .opened()
            .is_ok_and(|opened| opened.native.was_reconfigured())
        {
            self.session.mark_dirty();
        }
        Ok(verdict)
    }

    /// Also says whether the closure has done what would spoil a batch.
    fn run(
        &mut self,
        write: &mut Write,
        limit: Option<Duration>,
    ) -> Result<(Verdict, Result<(), Spoiled>)> {
        let Opened {
            native,
            lock_wait,
            keys,
            ..
        } = self.session.opened()?;
        let terms = Terms {
            actor: Actor::Closure,
            ticket: Some(Arc::clone(&write.ticket)),
            deadline: limit.map(|limit| Instant::now() + limit),
            lock_wait: *lock_wait,
        };
        let (outcome, mut findings) = run_closure(native, terms, |c| write.call.run(c));
        findings.rolled_back |= native.connection().is_autocommit();
        let mut commits_alone = findings.left_state;
        let mut spoils = findings.rolled_back || findings.overran;
        let verdict = match judge(self.database, outcome, findings) {
            Err(error) => Verdict::Failed(Some(error)),
            Ok(Err(())) => Verdict::Failed(None),
            Ok(Ok(())) if write.ticket.is_cancelled() => Verdict::Failed(None),
            // It commits on its own, so SQLite will check its keys.
            Ok(Ok(())) if commits_alone => Verdict::Applied,
            // Left to the commit, this would fail the neighbours, or be mended by one of them.
            Ok(Ok(())) => match keys.are_balanced(native) {
                Ok(balanced) => {
                    commits_alone = !balanced;
                    Verdict::Applied
                }
                Err(error) => Verdict::Failed(Some(error.into())),
            },
        };
        if commits_alone {
            spoils = true;
            self.session.mark_dirty();
        }
        Ok((verdict, if spoils { Err(Spoiled) } else { Ok(()) }))
    }

    fn control(&mut self, control: Control) -> Result<(), Spoiled> {
        let opened = self.session.opened().map_err(|_| Spoiled)?;
        opened.native.run(control).map_err(|_| Spoiled)
    }

    fn replay(&mut self) {
        self.roll_back();
        let one_by_one = mem::replace(&mut self.replaying, true);
        for (write, _) in mem::take(&mut self.unanswered) {
            self.add(write);
            if one_by_one {
                self.commit();
            }
        }
        self.commit();
        self.replaying = one_by_one;
    }

    fn roll_back(&mut self) {
        self.session.roll_back();
        self.transaction = None;
    }

    fn roll_back_and_answer(&mut self, write: Write, instead: Option<Error>) {
        self.roll_back();
        write.answer(instead);
    }

    fn answer_all(&mut self, commit_error: Option<&Error>) {
        for (write, verdict) in self.unanswered.drain(..) {
            write.answer(match verdict {
                Verdict::Applied => commit_error.cloned(),
                Verdict::Failed(error) => error,
            });
        }
    }
}
