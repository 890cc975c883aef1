//! The hooks through which the pool sees, and limits, what a closure does on a connection.

mod pragmas;
mod statements;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{mem, thread};

use parking_lot::Mutex;
use rusqlite::hooks::{AuthAction, AuthContext, Authorization};
use rusqlite::{Connection, InterruptHandle};

pub(crate) use self::pragmas::Fixed;
use crate::native::Activity;
use crate::ticket::Ticket;
use crate::workers;

/// The savepoint around each write that shares a commit.
pub(crate) const SAVEPOINT: &str = "millpond_write";

/// How long to sleep between tries at a lock. SQLite's own handler backs off to 100 ms, and so
/// hardly ever finds the gap between two commits of a busy process.
pub(crate) const LOCK_POLL: Duration = Duration::from_millis(1);

/// About 10 µs of work.
const INSTRUCTIONS_PER_POLL: i32 = 1000;

/// To interrupt a statement that writes rolls back its neighbours too, so it gets this long to end.
const GRACE: Duration = Duration::from_secs(1);

/// Whose code is running.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Actor {
    #[default]
    Pool,
    Setup,
    /// A closure of `read` or `write`, inside the pool's transaction.
    Closure,
    Lease,
}

/// The terms on which some code runs.
#[derive(Default)]
pub(crate) struct Terms {
    pub(crate) actor: Actor,
    pub(crate) ticket: Option<Arc<Ticket>>,
    pub(crate) deadline: Option<Instant>,
    /// How long to wait for a lock that another connection holds.
    pub(crate) lock_wait: Duration,
    /// Its transaction holds other callers' writes.
    pub(crate) has_neighbours: bool,
    /// It starts with a `BEGIN` of rusqlite's, for which the pool's own stands in.
    pub(crate) skips_begin: bool,
}

/// What the hooks saw while it ran.
#[derive(Default)]
pub(crate) struct Findings {
    /// It changed the connection, not just the database.
    pub(crate) left_state: bool,
    /// It attached a database, or used the temporary one.
    pub(crate) used_other_file: bool,
    /// It dropped a virtual table, or made SQLite load the schema again.
    pub(crate) unloaded_table: bool,
    /// It began a commit of its own.
    pub(crate) began_commit: bool,
    /// It was stopped at its deadline.
    pub(crate) overran: bool,
    /// Its caller gave up, and may have interrupted the connection.
    pub(crate) cancelled: bool,
    /// It gave up waiting for a lock.
    pub(crate) locked_out: bool,
    /// SQLite rolled the transaction back.
    pub(crate) rolled_back: bool,
    /// It tried another statement after that.
    pub(crate) carried_on: bool,
    /// Why a statement was refused.
    pub(crate) refusal: Option<String>,
    /// The pragmas that the setup set.
    pub(crate) pragmas: Vec<String>,
}

#[derive(Default)]
struct Watch {
    terms: Terms,
    findings: Findings,
    waiting_since: Option<Instant>,
    /// When it was first spared an interrupt for its neighbours' sake.
    spared_since: Option<Instant>,
}

/// Watches one connection.
pub(crate) struct Guard {
    /// Only the thread that uses the connection takes this lock.
    watch: Mutex<Watch>,
    interrupt: Arc<InterruptHandle>,
    /// Each hook holds a clone, so a falling count shows that one was replaced.
    hooks: Arc<()>,
    seen_savepoint: AtomicBool,
    /// Known once the connection is set up.
    fixed: OnceLock<Fixed>,
}

impl Guard {
    const HOOKS: usize = 3;

    pub(crate) fn install(
        connection: &mut Connection,
        in_memory: bool,
    ) -> rusqlite::Result<Arc<Self>> {
        let guard = Arc::new(Self {
            watch: Mutex::default(),
            interrupt: Arc::new(connection.get_interrupt_handle()),
            hooks: Arc::default(),
            seen_savepoint: AtomicBool::new(false),
            fixed: OnceLock::new(),
        });
        let share = || Hook {
            guard: Arc::clone(&guard),
            _counted: Arc::clone(&guard.hooks),
        };
        let hook = share();
        connection.authorizer(Some(move |context: AuthContext<'_>| {
            hook.watch(|watch| {
                let is_savepoint = matches!(context.action, AuthAction::Savepoint { .. });
                if is_savepoint && watch.terms.actor != Actor::Pool {
                    hook.guard.seen_savepoint.store(true, Ordering::Relaxed);
                }
                watch.authorize(context, in_memory, hook.guard.fixed.get())
            })
        }))?;
        let hook = share();
        connection.commit_hook(Some(move || hook.watch(Watch::vetoes_commit)))?;
        let (hook, activity) = (share(), Activity::of(connection));
        let interrupts = move || {
            workers::give_way();
            hook.watch(|watch| watch.must_stop() && watch.may_interrupt(&activity))
        };
        connection.progress_handler(INSTRUCTIONS_PER_POLL, Some(interrupts))?;
        Ok(guard)
    }

    pub(crate) fn set_fixed(&self, fixed: Fixed) {
        self.fixed.get_or_init(|| fixed);
    }

    pub(crate) fn remove(connection: &mut Connection) -> rusqlite::Result<()> {
        connection.authorizer(None::<fn(AuthContext<'_>) -> Authorization>)?;
        connection.commit_hook(None::<fn() -> bool>)?;
        connection.progress_handler(0, None::<fn() -> bool>)
    }

    #[inline]
    pub(crate) fn is_intact(&self) -> bool {
        Arc::strong_count(&self.hooks) == 1 + Self::HOOKS
    }

    /// Whether a user's savepoint was ever prepared. From the statement cache, it would run unseen.
    #[inline]
    pub(crate) fn has_seen_savepoint(&self) -> bool {
        self.seen_savepoint.load(Ordering::Relaxed)
    }

    /// Runs `work` on these terms, and catches its panic.
    pub(crate) fn watch<T>(
        &self,
        terms: Terms,
        work: impl FnOnce() -> T,
    ) -> (thread::Result<T>, Findings) {
        if let Some(ticket) = &terms.ticket
            && !terms.has_neighbours
        {
            ticket.set_running_on(Some(Arc::clone(&self.interrupt)));
        }
        *self.watch.lock() = Watch {
            terms,
            ..Watch::default()
        };
        let outcome = catch_unwind(AssertUnwindSafe(work));
        let mut watch = mem::take(&mut *self.watch.lock());
        if let Some(ticket) = watch.terms.ticket {
            ticket.set_running_on(None);
            watch.findings.cancelled = ticket.is_cancelled();
        }
        (outcome, watch.findings)
    }

    /// The rollback hook.
    pub(crate) fn note_rollback(&self) {
        self.watch.lock().findings.rolled_back = true;
    }

    /// The busy handler: sleeps a moment and says whether to try the lock again.
    pub(crate) fn wait_for_lock(&self, first_try: bool) -> bool {
        let again = self.watch.lock().keeps_waiting(first_try);
        if again {
            thread::sleep(LOCK_POLL);
        }
        again
    }
}

struct Hook {
    guard: Arc<Guard>,
    _counted: Arc<()>,
}

impl Hook {
    fn watch<T>(&self, look: impl FnOnce(&mut Watch) -> T) -> T {
        look(&mut self.guard.watch.lock())
    }
}

impl Watch {
    fn must_stop(&mut self) -> bool {
        let Terms {
            ticket, deadline, ..
        } = &self.terms;
        let excused = || ticket.as_deref().map_or(Duration::ZERO, Ticket::excused);
        self.findings.overran |= deadline.is_some_and(|at| Instant::now() >= at + excused());
        self.findings.overran || ticket.as_deref().is_some_and(Ticket::is_cancelled)
    }

    fn may_interrupt(&mut self, activity: &Activity) -> bool {
        !self.terms.has_neighbours
            || !activity.is_writing()
            || self.spared_since.get_or_insert_with(Instant::now).elapsed() >= GRACE
    }

    fn keeps_waiting(&mut self, first_try: bool) -> bool {
        if first_try {
            self.waiting_since = None;
        }
        let waited = self
            .waiting_since
            .get_or_insert_with(Instant::now)
            .elapsed();
        let out_of_time = waited >= self.terms.lock_wait;
        self.findings.locked_out |= out_of_time;
        !out_of_time && !self.must_stop()
    }

    fn vetoes_commit(&mut self) -> bool {
        match self.terms.actor {
            Actor::Pool | Actor::Setup => false,
            Actor::Lease => {
                self.findings.began_commit = true;
                self.must_stop()
            }
            // Only a closure whose transaction has died gets as far as a commit.
            Actor::Closure => {
                self.findings.carried_on = true;
                true
            }
        }
    }
}
