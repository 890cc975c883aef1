//! The upkeep of sessions: what the core's dial, check, reset and close do for a [`Driver`].

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::cache::Caches;
use super::convoy::Station;
use super::demotion::Demotion;
use super::errands::{Errands, Runner};
use super::session::{Line, Marks, State, Traces};
use super::{Command, Driver, Errand, Fault, Outcome, Reply, Session, Survey};
use crate::backend::DEFAULT_TRUST_WINDOW;
use crate::classing::Dialect;
use crate::{Backend, Context, Error, ErrorKind, Inspection, Reset, ServerLimits, Setup};

/// The MySQL driver reads nothing while idle, so it cannot see a close.
const MYSQL_TRUST_WINDOW: Duration = Duration::from_millis(25);
/// How long an abandoned call may go on, besides a few round trips.
pub(super) const GRACE: Duration = Duration::from_millis(150);
/// How long a slot is kept for a session that is being stopped. The stopping goes on after that.
const STOP_WAIT: Duration = Duration::from_secs(1);

/// The [`Backend`] for a [`Driver`].
pub struct SqlBackend<D: Driver>(pub(super) Arc<Shared<D>>);

/// What a pool's sessions have in common.
pub(super) struct Shared<D: Driver> {
    pub(super) driver: D,
    pub(super) caches: Caches,
    pub(super) errands: Errands<D::Identity>,
    pub(super) demotion: Demotion,
    pub(super) station: Station<D>,
    /// Whether a pooler lends one session to several clients, once that is known.
    shares_sessions: OnceLock<bool>,
    jitter: Mutex<Option<fastrand::Rng>>,
    /// A running mean, in microseconds.
    round_trip: AtomicU64,
}

impl<D: Driver> Shared<D> {
    pub(super) fn grace(&self) -> Duration {
        GRACE + 4 * self.round_trip()
    }

    pub(super) fn shares_sessions(&self) -> bool {
        self.shares_sessions.get() == Some(&true)
    }

    pub(super) fn round_trip(&self) -> Duration {
        Duration::from_micros(self.round_trip.load(Relaxed))
    }

    /// A random pause before try number `tries + 1`, which tends to double from one to the next.
    pub(super) fn pause(&self, context: &Context, tries: usize) -> Duration {
        let longest = 2_000 << tries.min(7);
        let mut jitter = self.jitter.lock();
        let seeded = || fastrand::Rng::with_seed(context.config().jitter_seed);
        Duration::from_micros(jitter.get_or_insert_with(seeded).u64(longest / 4..=longest))
    }

    fn note_round_trip(&self, took: Duration) {
        let took = u64::try_from(took.as_micros()).unwrap_or(u64::MAX);
        let mean = match self.round_trip.load(Relaxed) {
            0 => took,
            mean => mean / 4 * 3 + took / 4,
        };
        self.round_trip.store(mean, Relaxed);
    }
}

impl<D: Driver> SqlBackend<D> {
    /// The backend for `driver`.
    pub fn new(driver: D) -> Self {
        Self(Arc::new(Shared {
            driver,
            caches: Caches::default(),
            errands: Errands::default(),
            demotion: Demotion::default(),
            station: Station::default(),
            shares_sessions: OnceLock::new(),
            jitter: Mutex::default(),
            round_trip: AtomicU64::new(0),
        }))
    }

    /// Retires the whole pool, unless another connection of the same age already has.
    fn demoted(&self, session: &mut Session<D>) -> Error<D::Error> {
        let generation = session.state.get_mut().role.generation;
        if self.0.demotion.retire(generation, &session.context) {
            tracing::warn!(
                target: "millpond",
                pool = session.context.config().name,
                "the server refuses writes, so every connection is replaced"
            );
        }
        Error::new(ErrorKind::Unavailable, "the server has turned read-only")
    }

    async fn timed<T>(&self, exchange: impl Future<Output = Reply<T, D>>) -> Outcome<T, D> {
        let began = Instant::now();
        let output = exchange.await.map_err(|failure| failure.error)?;
        self.0.note_round_trip(began.elapsed());
        Ok(output)
    }

    /// Ends whatever a borrower left. It gives the new survey if it had to reset the session.
    async fn clean(&self, session: &mut Session<D>) -> Reply<Option<Survey>, D> {
        let always = session.context.config().reset == Reset::Always;
        let state = session.state.get_mut();
        if state.line == Line::Busy {
            D::ping(&session.connection).await?;
        }
        if state.marks.dirty || always {
            return self.0.driver.reset(&mut session.connection).await.map(Some);
        }
        if state.transaction.has_begun() {
            D::command(&session.connection, Command::Rollback).await?;
        }
        Ok(None)
    }

    /// Finishes a reset behind a pooler. A session that other clients share must be left alone, and
    /// in doubt the connection is closed, which makes the pooler clean up.
    async fn clean_behind_pooler(&self, session: &mut Session<D>) -> Outcome<(), D> {
        let known = &self.0.shares_sessions;
        if known.get().is_none() {
            let limit = session.context.config().connect_timeout / 2;
            let find_out = async {
                let _spare = session.context.spare().await;
                if known.get().is_none() {
                    let (driver, identity) = (&self.0.driver, &session.identity);
                    let shares =
                        driver.pooler_shares_sessions(&session.connection, identity, limit);
                    if let Some(shares) = shares.await {
                        known.get_or_init(|| shares);
                    }
                }
            };
            let _ = timeout(limit, find_out).await;
        }
        match known.get() {
            Some(true) => Ok(()),
            Some(false) => {
                let reset = D::reset_behind_pooler(&mut session.connection).await;
                reset.map_err(|failure| failure.error)
            }
            None => {
                let message = "could not tell whether the pooler keeps a session for each client";
                Err(Error::new(ErrorKind::Unavailable, message))
            }
        }
    }

    /// Makes sure that the server does no more work for a session that is about to be closed.
    /// `true` if the connection is fit to say goodbye.
    async fn stop(&self, session: &mut Session<D>) -> bool {
        let grace = self.0.grace();
        let out_of_step = D::is_out_of_step(&session.connection);
        let state = session.state_mut();
        let (line, raw, cancelling) = (state.line, state.marks.raw, state.cancelling.take());
        let session = &*session;
        let drained = async || timeout(grace, D::ping(&session.connection)).await;
        let end = async || timeout(STOP_WAIT, Runner::of(session).run(Errand::End)).await;
        match line {
            Line::Lost | Line::Broken => return false,
            Line::Stalled => {
                let _ = end().await;
                return false;
            }
            Line::Quiet if !raw => return true,
            Line::Quiet | Line::Busy if !out_of_step => {
                if let Ok(reply) = drained().await {
                    return reply.is_ok();
                }
            }
            _ => {}
        }
        let cancelling = cancelling.unwrap_or_else(|| Runner::of(session).cancel());
        if timeout(STOP_WAIT, cancelling).await.is_err() {
            return false;
        }
        // A cancel is lost on a statement that has not started, and it ends no transaction.
        match drained().await {
            Ok(reply) => reply.is_ok(),
            Err(_) => {
                let _ = end().await;
                false
            }
        }
    }
}

impl<D: Driver> Backend for SqlBackend<D> {
    type Connection = Session<D>;
    type Error = D::Error;

    async fn dial(&self, context: &Context) -> Outcome<Session<D>, D> {
        let generation = self.0.demotion.generation();
        let doubts_before = self.0.demotion.doubts();
        // Erased, or its depth would count against the recursion limit of the user's crate.
        let dialed = self.0.driver.dial(context).boxed().await?;
        if dialed.seeks_writable {
            self.0.demotion.expect_writes();
        }
        self.0.note_round_trip(dialed.round_trip);
        let mut session = Session::new(dialed, &self.0, context);
        let role = &mut session.state.get_mut().role;
        (role.generation, role.doubts_answered) = (generation, doubts_before);
        Ok(session)
    }

    async fn check(&self, session: &mut Session<D>) -> Outcome<(), D> {
        let state = session.state.get_mut();
        state.failures_in_a_row = 0;
        state.cache.catch_up(&self.0.caches);
        let doubts = self.0.demotion.doubts();
        if state.role.doubts_answered == doubts {
            self.timed(D::check(&session.connection)).await?;
        } else if self
            .timed(D::survey(&mut session.connection))
            .await?
            .read_only
        {
            return Err(self.demoted(session));
        }
        state.role.doubts_answered = doubts;
        session.run_stranded_errands().await
    }

    async fn reset(&self, session: &mut Session<D>, _: &Context) -> Outcome<Setup, D> {
        let state = session.state_mut();
        let abandoned = state.line == Line::Busy;
        if abandoned {
            state.note_abandoned_call();
        }
        let cleaned = if abandoned || state.marks.raw {
            timeout(self.0.grace(), self.clean(session)).await.ok()
        } else {
            Some(self.clean(session).await)
        };
        let state = session.state.get_mut();
        let survey = match cleaned {
            Some(Ok(survey)) => survey,
            Some(Err(failure)) => {
                state.line = match failure.fault {
                    fault if fault.is_fatal() => Line::Lost,
                    // The replies were not the reset's own, so anything may be running.
                    Fault::Local => Line::Overran,
                    _ => Line::Quiet,
                };
                return Err(failure.error);
            }
            None => {
                state.line = Line::Overran;
                let message = "a statement that a borrower left behind did not end in time";
                return Err(Error::new(ErrorKind::Unavailable, message));
            }
        };
        if state.marks.raw {
            self.0.search_in_background(&state.role, &session.context);
        }
        state.line = Line::Quiet;
        state.marks = Marks::default();
        state.leave_transaction();
        let Some(survey) = survey else {
            if state.traces == Traces::Own {
                state.traces = Traces::Foreign;
            }
            return Ok(Setup::Kept);
        };
        state.traces = Traces::None;
        if D::DIALECT == Dialect::MySql {
            state.cache.clear();
            state.lost_prepares = 0;
        }
        if std::mem::replace(&mut state.role.bare, survey) != survey {
            state.role.settled = None;
        }
        if session.behind_pooler {
            Box::pin(self.clean_behind_pooler(session)).await?;
        }
        Ok(Setup::Wiped)
    }

    async fn settle(&self, session: &mut Session<D>) -> Outcome<ServerLimits, D> {
        let role = &mut session.state.get_mut().role;
        let survey = match role.settled {
            Some(survey) => survey,
            None if role.set_up => self.timed(D::survey(&mut session.connection)).await?,
            None => role.bare,
        };
        role.settled = Some(survey);
        if !role.was_writable && !survey.read_only {
            role.was_writable = true;
            self.0.demotion.note_writable();
        }
        let in_doubt = role.doubts_answered != self.0.demotion.doubts();
        if role.was_writable && survey.read_only {
            return Err(self.demoted(session));
        }
        if in_doubt {
            self.check(session).await?;
        }
        session.run_stranded_errands().await?;
        Ok(survey.limits)
    }

    async fn close(&self, mut session: Session<D>, _: &Context) {
        if self.stop(&mut session).await {
            D::close(session.connection).await;
        }
    }

    fn is_closed(&self, session: &Session<D>) -> bool {
        D::is_closed(&session.connection)
    }

    fn inspect(&self, session: &mut Session<D>) -> Inspection {
        let inspection = session.inspect();
        let State { marks, role, .. } = session.state.get_mut();
        if marks.raw && D::take_refusal(&session.connection) {
            self.0.demotion.write_refused(role, &session.context);
        } else if marks.raw {
            self.0.demotion.raw_access_ended(role);
        }
        inspection
    }

    fn reports_deaths(&self) -> bool {
        true
    }

    fn trust_window(&self) -> Duration {
        match D::DIALECT {
            Dialect::Postgres => DEFAULT_TRUST_WINDOW,
            Dialect::MySql => MYSQL_TRUST_WINDOW,
        }
    }

    fn dial_rounds(&self) -> u32 {
        self.0.driver.dial_rounds()
    }
}
