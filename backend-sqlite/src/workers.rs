//! The threads that keep SQLite off the async threads. Every pool in the process shares them.
//!
//! A thread switch costs several point reads, so a few threads drain the queue while the rest
//! sleep. One more stands by, and steps in when the queue stops moving behind slow jobs. Every job
//! belongs to a connection, so the pools' sizes bound the queue and the threads.

use std::cell::Cell;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::Thread;
use std::time::{Duration, Instant};
use std::{hint, thread};

use millpond_core::PerProcess;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::oneshot;

use crate::{Error, ErrorKind, Result};

/// How often the standby looks at the queue.
const TICK: Duration = Duration::from_micros(250);
/// A queue that starts fewer jobs than this in a tick is stuck behind slow ones.
const JOBS_PER_TICK: u64 = 4;
const TINY: Duration = Duration::from_micros(20);
/// How long a thread looks out for the next job before it sleeps: about a caller's round trip.
const SPIN: Duration = Duration::from_micros(50);
/// How long a thread sleeps before it ends.
const LINGER: Duration = Duration::from_secs(3);

/// A job that has run this long gives way to quicker ones.
const SLOW: Duration = Duration::from_millis(1);
/// How long it runs between two offers of its core.
const TURN: Duration = Duration::from_micros(50);
/// How long after a quick job others are expected: a few of the scheduler's time slices.
const LATELY: Duration = Duration::from_millis(20);

thread_local! {
    /// On a thread for reads, when its job next gives way.
    static GIVES_WAY: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// The threads for reads, which are many and mostly quick.
pub(crate) fn reads() -> &'static Workers {
    static READS: PerProcess<Workers> = PerProcess::new();
    (READS.cell()).get_or_init(|| Workers::new("millpond-read", true))
}

/// The threads for writers, and for opening and closing. Each such job gets one at once.
pub(crate) fn chores() -> &'static Workers {
    static CHORES: PerProcess<Workers> = PerProcess::new();
    (CHORES.cell()).get_or_init(|| Workers::new("millpond-write", false))
}

/// Runs `work` as a chore, to its end even if the future is dropped.
pub(crate) async fn off_thread<T, E>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, E>
where
    T: Send + 'static,
    E: From<Error> + Send + 'static,
{
    let (reply, answer) = oneshot::channel();
    chores().push(move || drop(reply.send(work())));
    answered(answer).await
}

pub(crate) async fn answered<T, E: From<Error>>(
    answer: oneshot::Receiver<Result<T, E>>,
) -> Result<T, E> {
    let lost = |_| {
        Error::new(
            ErrorKind::OutcomeUnknown,
            "a worker panicked before it answered",
        )
    };
    answer.await.map_err(lost)?
}

type Job = Box<dyn FnOnce() + Send>;

pub(crate) struct Workers {
    name: &'static str,
    cores: usize,
    /// Whether jobs may wait for a thread that is busy, rather than get one each.
    queues: bool,
    state: Mutex<State>,
    /// Lets a spinning thread see a new job without taking the lock.
    pushed: AtomicBool,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Job>,
    started: u64,
    /// A moving average of how long a job takes.
    typical: Duration,
    last_quick_job: Option<Instant>,
    running: usize,
    /// Running jobs that began in this epoch. Older ones are slow, and do not count to the width.
    quick: usize,
    epoch: u64,
    threads: usize,
    /// Threads that are about to look at the queue: starting, summoned or spinning.
    searching: usize,
    /// They are parked through std. parking_lot would list them in a table of the whole process,
    /// which a forked child inherits without the threads.
    asleep: Vec<Thread>,
    has_standby: bool,
}

impl Workers {
    fn new(name: &'static str, queues: bool) -> Self {
        Self {
            name,
            cores: thread::available_parallelism().map_or(1, usize::from),
            queues,
            state: Mutex::default(),
            pushed: AtomicBool::new(false),
        }
    }

    pub(crate) fn push(&'static self, job: impl FnOnce() + Send + 'static) {
        let job = Box::new(job);
        let mut state = self.state.lock();
        state.queue.push_back(job);
        self.unlock_and_summon(state);
        self.pushed.store(true, Ordering::Relaxed);
    }

    /// Whether one more job may start. Tiny jobs cost their callers as much as they cost here, so
    /// they leave half of the cores to the callers.
    fn has_room(&self, state: &State) -> bool {
        let width = match state.typical < TINY {
            true => self.cores.div_ceil(2),
            false => self.cores,
        };
        !self.queues || state.quick < width
    }

    /// Sees to it that a thread will come for the queue.
    fn unlock_and_summon(&'static self, mut state: MutexGuard<'_, State>) {
        let watched = state.has_standby && !self.has_room(&state);
        if state.queue.is_empty() || state.searching > 0 || watched {
            return;
        }
        state.searching += 1;
        if let Some(sleeper) = state.asleep.pop() {
            drop(state);
            sleeper.unpark();
        } else {
            state.threads += 1;
            drop(state);
            self.spawn();
        }
    }

    fn spawn(&'static self) {
        let builder = thread::Builder::new().name(self.name.into());
        let Err(error) = builder.spawn(move || self.work()) else {
            return;
        };
        tracing::error!(%error, "cannot start a thread for SQLite");
        let mut state = self.state.lock();
        state.threads -= 1;
        state.searching -= 1;
        // With no thread at all, holding this one up is better than never answering.
        while state.threads == 0
            && let Some(job) = state.queue.pop_front()
        {
            MutexGuard::unlocked(&mut state, || run(job));
        }
    }

    fn work(&'static self) {
        let mut state = self.state.lock();
        state.searching -= 1;
        let mut may_spin = false;
        loop {
            let has_room = self.has_room(&state);
            if has_room && let Some(job) = state.queue.pop_front() {
                state.quick += 1;
                state.running += 1;
                state.started += 1;
                let epoch = state.epoch;
                self.unlock_and_summon(state);
                let began = Instant::now();
                GIVES_WAY.set(self.queues.then(|| began + SLOW));
                run(job);
                let took = began.elapsed();
                state = self.state.lock();
                if took < SLOW {
                    state.last_quick_job = Some(began);
                }
                // Capped, because a tiny job that lost its core looks long.
                state.typical = (31 * state.typical + took.min(2 * TINY)) / 32;
                state.running -= 1;
                state.quick -= usize::from(state.epoch == epoch);
                // One core is left for the caller whose next job this thread would wait for.
                may_spin = state.running + 1 < self.cores;
            } else if !has_room && !state.queue.is_empty() && !state.has_standby {
                Self::stand_by(&mut state);
            } else if has_room && may_spin && state.searching == 0 {
                self.spin(&mut state);
                may_spin = !state.queue.is_empty();
            } else if !Self::sleep(&mut state) {
                state.threads -= 1;
                return;
            }
        }
    }

    fn stand_by(state: &mut MutexGuard<'_, State>) {
        let started = state.started;
        state.has_standby = true;
        MutexGuard::unlocked(state, || thread::sleep(TICK));
        state.has_standby = false;
        if state.started - started < JOBS_PER_TICK {
            state.epoch += 1;
            state.quick = 0;
        }
    }

    fn spin(&self, state: &mut MutexGuard<'_, State>) {
        state.searching += 1;
        self.pushed.store(false, Ordering::Relaxed);
        MutexGuard::unlocked(state, || {
            let start = Instant::now();
            while !self.pushed.load(Ordering::Relaxed) && start.elapsed() < SPIN {
                hint::spin_loop();
            }
        });
        state.searching -= 1;
    }

    /// Returns whether this thread was summoned. If not, it should end.
    fn sleep(state: &mut MutexGuard<'_, State>) -> bool {
        let (this, ends) = (thread::current(), Instant::now() + LINGER);
        let id = this.id();
        state.asleep.push(this);
        while let Some(at) = state.asleep.iter().rposition(|other| other.id() == id) {
            let left = ends.saturating_duration_since(Instant::now());
            if left.is_zero() {
                state.asleep.remove(at);
                return false;
            }
            MutexGuard::unlocked(state, || thread::park_timeout(left));
        }
        state.searching -= 1;
        true
    }
}

/// Called often by a running job. A slow one offers its core while quick ones are about, which would
/// otherwise wait out its time slice, and their callers too.
pub(crate) fn give_way() {
    let Some(due) = GIVES_WAY.get() else {
        return;
    };
    let now = Instant::now();
    if now < due {
        return;
    }
    let last_quick_job = reads().state.lock().last_quick_job;
    if last_quick_job.is_some_and(|began| now < began + LATELY) {
        thread::yield_now();
    }
    // The core may have gone to anything, for long, so the job keeps a fifth of its time.
    let away = now.elapsed();
    GIVES_WAY.set(Some(now + away + TURN.max(away / 4)));
}

/// Jobs catch their closure's panic, but a destructor of the user's may panic as well.
fn run(job: Job) {
    let _ = catch_unwind(AssertUnwindSafe(job));
}
