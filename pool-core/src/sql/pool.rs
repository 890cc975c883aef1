//! Managed calls on a pool and on a lease.

use std::fmt;
use std::ops::Deref;
use std::panic::Location;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::rules::Place;
use super::session::Traces;
use super::{Command, Driver, Outcome, Request, SqlBackend};
use crate::{Acquire, Error, ErrorKind, block_on};

/// How many connections a call may try, when trying again is safe.
const MOST_TRIES: usize = 6;

type Site = &'static Location<'static>;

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
        self.run(request, Place::Pool, Location::caller())
    }

    /// As [`call`](Self::call), on the caller's word that it has no effects.
    #[track_caller]
    pub fn read<R: Request<D>>(
        &self,
        request: R,
    ) -> impl Future<Output = Outcome<R::Output, D>> + Send {
        self.run(request, Place::Read, Location::caller())
    }

    /// A lease for nothing but transactions, whose `BEGIN` clears other borrowers' traces for free.
    #[track_caller]
    pub fn acquire_for_transaction(&self) -> impl Future<Output = Outcome<Lease<D>, D>> + Send {
        let acquire = self.0.acquire();
        async move { acquire.await.map(Lease) }
    }

    /// See [`crate::Pool::acquire`].
    #[track_caller]
    pub fn acquire(&self) -> impl Future<Output = Outcome<Lease<D>, D>> + Send {
        self.hold(self.0.acquire(), None, Location::caller())
    }

    /// See [`crate::Pool::acquire_within`].
    #[track_caller]
    pub fn acquire_within(
        &self,
        limit: Duration,
    ) -> impl Future<Output = Outcome<Lease<D>, D>> + Send {
        let acquire = self.0.acquire_within(limit);
        self.hold(acquire, Some(limit), Location::caller())
    }

    /// See [`crate::Pool::try_acquire`].
    #[track_caller]
    pub fn try_acquire(&self) -> impl Future<Output = Outcome<Lease<D>, D>> + Send {
        let limit = self.context().config().connect_timeout;
        self.hold(self.0.try_acquire(), Some(limit), Location::caller())
    }

    /// See [`crate::Pool::acquire_many`].
    #[track_caller]
    pub fn acquire_many(
        &self,
        count: usize,
    ) -> impl Future<Output = Outcome<Vec<Lease<D>>, D>> + Send {
        let (acquire, site) = (self.0.acquire_many(count), Location::caller());
        async move {
            let mut leases = Vec::new();
            for lease in acquire.await? {
                leases.push(self.without_traces(lease, None, site).await?);
            }
            Ok(leases)
        }
    }

    /// See [`crate::Pool::acquire_blocking`].
    #[track_caller]
    pub fn acquire_blocking(&self) -> Outcome<Lease<D>, D> {
        let mut lease = self.0.acquire_blocking()?;
        if lease.forget_at_once() {
            return Ok(Lease(lease));
        }
        let clear = self.without_traces(lease, None, Location::caller());
        block_on("acquire_blocking", clear).map_err(Error::cast)?
    }

    async fn run<R: Request<D>>(
        &self,
        request: R,
        place: Place,
        site: Site,
    ) -> Outcome<R::Output, D> {
        let mut tries = 1;
        loop {
            let lease = Lease(self.0.acquire().at(site).await?);
            match lease.0.call(&request, place).await {
                Ok(output) => return Ok(output),
                Err(refusal) if refusal.repeatable && tries < MOST_TRIES => {}
                Err(refusal) => return Err(lease.explain(refusal.error)),
            }
            let pause = lease.0.shared.pause(self.context(), tries);
            drop(lease);
            self.context().count_retry();
            // A server that is going down takes a moment to end every session.
            if tries > 1 {
                Box::pin(sleep(pause)).await;
            }
            tries += 1;
        }
    }

    async fn hold(
        &self,
        acquire: Acquire<'_, SqlBackend<D>>,
        limit: Option<Duration>,
        site: Site,
    ) -> Outcome<Lease<D>, D> {
        let deadline = limit.and_then(|limit| Instant::now().checked_add(limit));
        let mut lease = acquire.await?;
        if lease.forget_at_once() {
            return Ok(Lease(lease));
        }
        Box::pin(self.without_traces(lease, deadline, site)).await
    }

    /// Clears the ids that other borrowers generated. It cannot wait until they are asked for,
    /// since raw access may ask, and by then this borrower's own may be among them.
    async fn without_traces(
        &self,
        mut lease: crate::Lease<SqlBackend<D>>,
        deadline: Option<Instant>,
        site: Site,
    ) -> Outcome<Lease<D>, D> {
        let config = self.context().config();
        let deadline = deadline.unwrap_or_else(|| Instant::now() + config.acquire_timeout);
        let left = || deadline.saturating_duration_since(Instant::now());
        for _ in 0..MOST_TRIES {
            if lease.forget_at_once() {
                return Ok(Lease(lease));
            }
            let mut state = lease.state.lock().await;
            let forget = lease.command(&mut state, Command::Forget);
            let limit = left().max(lease.shared.grace());
            if let Ok(Ok(())) = timeout(limit, forget).await {
                state.traces = Traces::None;
                drop(state);
                return Ok(Lease(lease));
            }
            drop(state);
            lease.discard();
            lease = self.0.acquire_within(left()).at(site).await?;
        }
        let message = "one connection after another failed as it was made ready";
        Err(Error::new(ErrorKind::Unavailable, message))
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

    pub(super) fn explain(&self, error: Error<D::Error>) -> Error<D::Error> {
        match error.kind() {
            ErrorKind::Disconnected | ErrorKind::OutcomeUnknown => {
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
