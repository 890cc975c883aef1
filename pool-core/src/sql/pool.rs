//! Managed calls on a pool and on a lease.

use std::fmt;
use std::ops::ControlFlow::{Break, Continue};
use std::ops::Deref;
use std::panic::Location;
use std::pin::Pin;
use std::time::Duration;

use tokio::time::Instant;

use super::backend::GRACE;
use super::rules::Place;
use super::session::{Line, Traces};
use super::{Command, Driver, Outcome, Request, Session, SqlBackend};
use crate::classing::{Access, classify};
use crate::stats::Brief;
use crate::{Acquire, Error, ErrorKind, block_on};

/// How many connections a call may try, when trying again is safe.
const MOST_TRIES: usize = 6;

pub(super) type Site = &'static Location<'static>;

/// A pool that runs managed calls. What it does not have itself comes from the core's pool.
pub struct Pool<D: Driver>(crate::Pool<SqlBackend<D>>);

/// A held session.
pub struct Lease<D: Driver>(pub(super) crate::Lease<SqlBackend<D>>);

impl<D: Driver> Pool<D> {
    /// Runs a managed call on whichever connection is free.
    #[track_caller]
    pub fn call<R: Request<D>>(
        &self,
        request: R,
    ) -> impl Future<Output = Outcome<R::Output, D>> + Send {
        let site = Location::caller();
        async move {
            let mut acquire = self.0.acquire().at(site);
            if self.must_search() && self.may_write(request.sql()) {
                Box::pin(acquire.after(self.search())).await;
            }
            let lease = (&mut acquire).await?;
            self.run(lease, &request, Place::Pool, site).await
        }
    }

    /// As [`call`](Self::call), on the caller's word that it has no effects.
    #[track_caller]
    pub fn read<R: Request<D>>(
        &self,
        request: R,
    ) -> impl Future<Output = Outcome<R::Output, D>> + Send {
        let site = Location::caller();
        async move {
            let acquire = match self.join_convoy(&request, site) {
                None => self.0.acquire(),
                Some(ref mut seat) => match self.travel(seat, &request).await {
                    Break(outcome) => return outcome,
                    Continue(waited) => self.acquire_after(waited),
                },
            };
            let lease = acquire.at(site).await?;
            self.run(lease, &request, Place::Read, site).await
        }
    }

    /// A lease for nothing but transactions, whose `BEGIN` clears other borrowers' traces for free.
    #[track_caller]
    pub fn acquire_for_transaction(&self) -> impl Future<Output = Outcome<Lease<D>, D>> + Send {
        let mut acquire = self.0.acquire();
        async move {
            if self.must_search() {
                Box::pin(acquire.after(self.search())).await;
            }
            acquire.await.map(Lease)
        }
    }

    /// See [`crate::Pool::acquire`].
    #[track_caller]
    pub fn acquire(&self) -> impl Future<Output = Outcome<Lease<D>, D>> + Send {
        self.hold(self.0.acquire())
    }

    /// See [`crate::Pool::acquire_within`].
    #[track_caller]
    pub fn acquire_within(
        &self,
        limit: Duration,
    ) -> impl Future<Output = Outcome<Lease<D>, D>> + Send {
        self.hold(self.0.acquire_within(limit))
    }

    /// See [`crate::Pool::try_acquire`].
    #[track_caller]
    pub fn try_acquire(&self) -> impl Future<Output = Outcome<Lease<D>, D>> + Send {
        self.hold(self.0.try_acquire())
    }

    /// See [`crate::Pool::acquire_many`].
    #[track_caller]
    pub fn acquire_many(
        &self,
        count: usize,
    ) -> impl Future<Output = Outcome<Vec<Lease<D>>, D>> + Send {
        let site = Location::caller();
        async move {
            let (began, limit) = (self.start_clock(), self.context().config().acquire_timeout);
            let search = async {
                if self.must_search() {
                    self.search().await;
                }
            };
            let mut leases = self.acquire_many_after(search, count, site).await?;
            for lease in &mut leases {
                if !lease.forget_at_once() {
                    lease.forget(began, limit).await?;
                }
            }
            Ok(leases.into_iter().map(Lease).collect())
        }
    }

    /// See [`crate::Pool::acquire_blocking`].
    #[track_caller]
    pub fn acquire_blocking(&self) -> Outcome<Lease<D>, D> {
        if self.must_search() {
            return block_on("acquire_blocking", self.acquire()).map_err(Error::cast)?;
        }
        let (began, limit) = (self.start_clock(), self.context().config().acquire_timeout);
        let mut lease = self.0.acquire_blocking()?;
        if !lease.forget_at_once() {
            block_on("acquire_blocking", lease.forget(began, limit)).map_err(Error::cast)??;
        }
        Ok(Lease(lease))
    }

    /// Makes a call on `lease`, and on other connections where that is safe. Boxed, so that the
    /// many callers in line do not each hold room for a running call.
    fn run<R: Request<D>>(
        &self,
        lease: crate::Lease<SqlBackend<D>>,
        request: &R,
        place: Place,
        site: Site,
    ) -> Pin<Box<impl Future<Output = Outcome<R::Output, D>> + Send>> {
        let mut lease = Lease(lease);
        Box::pin(async move {
            let mut tries = 1;
            loop {
                let is_timed = place == Place::Read && self.could_pipeline(request);
                let began = is_timed.then(|| self.context().now());
                let outcome = lease.0.call(request, place).await;
                if let Some(began) = began {
                    lease
                        .0
                        .note_read(request.sql(), self.context().now() - began);
                }
                match outcome {
                    Ok(output) => return Ok(output),
                    Err(refusal) if refusal.repeatable && tries < MOST_TRIES => {}
                    Err(refusal) => return Err(lease.explain(refusal.error)),
                }
                let pause = lease.0.shared.pause(self.context(), tries);
                drop(lease);
                self.context().count_retry();
                // A server that is going down takes a moment to end every session.
                if tries > 1 {
                    self.context().sleep(pause).await;
                }
                tries += 1;
                lease = Lease(self.0.acquire().at(site).await?);
            }
        })
    }

    fn may_write(&self, sql: &str) -> bool {
        let harmless = &self.context().config().harmless_functions;
        classify(D::DIALECT, sql, harmless).access() != Access::Read
    }

    async fn hold(&self, mut acquire: Acquire<'_, SqlBackend<D>>) -> Outcome<Lease<D>, D> {
        let (began, limit) = (self.start_clock(), acquire.limit());
        if self.must_search() {
            Box::pin(acquire.after(self.search())).await;
        }
        let mut lease = (&mut acquire).await?;
        if !lease.forget_at_once() {
            Box::pin(lease.forget(began, limit)).await?;
        }
        Ok(Lease(lease))
    }

    /// Only a driver that cannot pipeline ever waits to clear traces.
    fn start_clock(&self) -> Option<Instant> {
        (!Session::<D>::IS_POSTGRES).then(|| self.context().now())
    }
}

impl<D: Driver> Session<D> {
    /// Clears the ids that other borrowers generated, within `limit` of `began`. It cannot wait
    /// until they are asked for: raw access may ask, and by then this borrower may have its own.
    async fn forget(&self, began: Option<Instant>, limit: Duration) -> Outcome<(), D> {
        let waited = began.map_or(Duration::ZERO, |began| self.context.now() - began);
        // A limit of next to nothing must still get an idle connection.
        let allowed = if limit < GRACE {
            self.shared.grace()
        } else {
            limit
        };
        let left = allowed.saturating_sub(waited);
        let mut state = self.state.lock().await;
        let Ok(forgotten) = self
            .context
            .timeout(left, self.command(&mut state, Command::Forget))
            .await
        else {
            let message = format!("no connection was ready within {}", Brief(limit));
            return Err(Error::new(ErrorKind::Busy, message));
        };
        forgotten?;
        state.traces = Traces::None;
        Ok(())
    }
}

impl<D: Driver> From<crate::Pool<SqlBackend<D>>> for Pool<D> {
    fn from(pool: crate::Pool<SqlBackend<D>>) -> Self {
        Self(pool)
    }
}

impl<D: Driver> Deref for Pool<D> {
    type Target = crate::Pool<SqlBackend<D>>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<D: Driver> Clone for Pool<D> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<D: Driver> fmt::Debug for Pool<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<D: Driver> Lease<D> {
    /// Runs a managed call on this session.
    pub async fn call<R: Request<D>>(&self, request: R) -> Outcome<R::Output, D> {
        self.call_at(&request, Place::Lease).await
    }

    /// The driver's connection, for looking at only. The session is not marked.
    pub fn peek(&self) -> &D::Connection {
        &self.0.connection
    }

    /// Must follow a [`peek`](Self::peek) before the next managed call.
    pub fn end_peek(&mut self) {
        D::end_peek(&mut self.0.connection);
    }

    /// The driver's connection. The session will be reset when the lease ends.
    pub fn raw(&self) -> &D::Connection {
        self.0.allow_raw_access();
        &self.0.connection
    }

    /// As [`raw`](Self::raw), for exclusive use.
    pub fn raw_mut(&mut self) -> &mut D::Connection {
        self.0.allow_raw_access();
        &mut self.0.connection
    }

    /// See [`crate::Lease::discard`].
    pub fn discard(self) {
        self.0.discard();
    }

    /// See [`crate::Lease::detach`].
    pub fn detach(self) -> D::Connection {
        self.0.allow_raw_access();
        self.0.detach().connection
    }

    pub(super) async fn call_at<R: Request<D>>(
        &self,
        request: &R,
        place: Place,
    ) -> Outcome<R::Output, D> {
        let outcome = self.0.call(request, place).await;
        outcome.map_err(|refusal| self.explain(refusal.error))
    }

    /// Every error of a call passes here, so the pool hears of a loss before the borrower does.
    pub(super) fn explain(&self, error: Error<D::Error>) -> Error<D::Error> {
        if self
            .0
            .state
            .try_lock()
            .is_ok_and(|state| state.line == Line::Lost)
        {
            crate::Lease::report_dead(&self.0);
        }
        match error.kind() {
            ErrorKind::Disconnected | ErrorKind::OutcomeUnknown | ErrorKind::CallTimeout => {
                crate::Lease::explain_death(&self.0, error)
            }
            _ => error,
        }
    }
}

impl<D: Driver> fmt::Debug for Lease<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
