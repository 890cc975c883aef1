//! Waiting for a connection.

use std::fmt;
use std::future::Future;
use std::panic::Location;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, Waker, ready};
use std::time::Duration;

use tokio::task::coop;
use tokio::time::{Instant, Sleep};

use super::{Shared, explain, holders, runtime};
use crate::machine::{Answer, Caller, Owner, Patience, Refusal, Request, WaiterId};
use crate::{Backend, Error, ErrorKind, Lease};

type Outcome<B> = Result<Lease<B>, Error<<B as Backend>::Error>>;

/// One caller's dealings with the machine, whether it waits as a task or as a thread. Dropping it
/// leaves the queue.
pub(super) struct Attempt<'a, B: Backend> {
    shared: &'a Arc<Shared<B>>,
    site: &'static Location<'static>,
    owner: Option<Owner>,
    /// The caller's own deadline, in place of `acquire_timeout`.
    limit: Option<Duration>,
    queues: bool,
    /// Whether the caller keeps the time itself, because the pool's runtime may not be running.
    distrusts_upkeep: bool,
    waiter: Option<WaiterId>,
}

impl<'a, B: Backend> Attempt<'a, B> {
    #[inline]
    pub(super) fn new(shared: &'a Arc<Shared<B>>, site: &'static Location<'static>) -> Self {
        Self {
            shared,
            site,
            owner: None,
            limit: None,
            queues: true,
            distrusts_upkeep: false,
            waiter: None,
        }
    }

    /// Takes an answer if there is one. Otherwise it joins the queue and, given a waker, leaves it
    /// there. `attend` starts the upkeep task if the pool has none.
    #[inline(always)]
    pub(super) fn poll(
        &mut self,
        waker: Option<&Waker>,
        attend: fn(&Arc<Shared<B>>),
    ) -> Poll<Outcome<B>> {
        let shared = self.shared;
        // Most polls end in a loan, so the waker is cloned only once it is known to be needed.
        let mut answer = match self.waiter.take() {
            None => {
                let request = self.request();
                shared.step_now(|machine| machine.acquire(request))
            }
            Some(id) => shared.step_now(|machine| machine.claim(id)),
        };
        loop {
            answer = match answer {
                Answer::Lent(loan) if !shared.is_closed(&loan.connection) => {
                    return Poll::Ready(Ok(Lease::new(shared, loan)));
                }
                Answer::Lent(loan) => {
                    let request = self.request();
                    shared.step(|machine| machine.found_closed(loan, request))
                }
                Answer::Refused(refusal) => return Poll::Ready(Err(self.explain(refusal))),
                Answer::Unattended(id) => {
                    self.waiter = Some(id);
                    attend(shared);
                    self.waiter = None;
                    Answer::Queued(id)
                }
                Answer::Queued(id) => {
                    let mut waker = waker.cloned();
                    if waker.is_none() || shared.step(|machine| machine.listen(id, &mut waker)) {
                        self.waiter = Some(id);
                        return Poll::Pending;
                    }
                    shared.step_now(|machine| machine.claim(id))
                }
            };
        }
    }

    /// The caller's own timer has run out. The next poll has the answer.
    pub(super) fn expire(&mut self) {
        if let Some(id) = self.waiter {
            self.shared.step_now(|machine| machine.expire(id));
        }
    }

    /// The deadline that the caller has to keep itself, if any.
    #[inline]
    pub(super) fn own_limit(&mut self) -> Option<Duration> {
        self.distrusts_upkeep = self.shared.home.may_be_stalled();
        (self.limit.is_some() || self.distrusts_upkeep).then(|| self.limit())
    }

    fn limit(&self) -> Duration {
        self.limit
            .unwrap_or_else(|| self.shared.config().acquire_timeout)
    }

    #[inline]
    fn request(&self) -> Request {
        Request {
            caller: Caller {
                site: self.site,
                owner: self.owner.unwrap_or_else(holders::current_owner),
            },
            patience: match self.limit {
                Some(_) => Patience::OwnTimer,
                None if self.queues => Patience::Default,
                None => Patience::NoQueueing,
            },
        }
    }

    #[cold]
    fn explain(&self, refusal: Refusal) -> Error<B::Error> {
        let config = self.shared.config();
        explain::refusal(config, self.limit(), self.distrusts_upkeep, refusal).cast()
    }
}

impl<B: Backend> Drop for Attempt<'_, B> {
    #[inline]
    fn drop(&mut self) {
        if let Some(id) = self.waiter {
            drop(self.shared.step(|machine| machine.cancel(id)));
        }
    }
}

/// The future of [`Pool::acquire`](crate::Pool::acquire) and its siblings.
#[must_use = "futures do nothing unless awaited"]
pub struct Acquire<'a, B: Backend> {
    attempt: Attempt<'a, B>,
    timer: Option<Pin<Box<Sleep>>>,
}

impl<'a, B: Backend> Acquire<'a, B> {
    #[inline]
    pub(super) fn new(shared: &'a Arc<Shared<B>>, site: &'static Location<'static>) -> Self {
        Self {
            attempt: Attempt::new(shared, site),
            timer: None,
        }
    }

    /// Records `site` as the lease's call site, for a backend that acquires on its user's behalf.
    #[inline]
    pub fn at(mut self, site: &'static Location<'static>) -> Self {
        self.attempt.site = site;
        self
    }

    #[inline]
    pub(super) fn within(mut self, limit: Duration) -> Self {
        self.attempt.limit = Some(limit);
        self
    }

    #[inline]
    pub(super) fn without_queueing(mut self) -> Self {
        self.attempt.queues = false;
        self
    }

    #[inline]
    fn poll_own_timer(&mut self, cx: &mut task::Context<'_>) -> Poll<()> {
        if self.timer.is_none() {
            let limit = self.attempt.own_limit();
            // A backend may poll from a plain thread, where the pool's timer has to do.
            let can_sleep = || tokio::runtime::Handle::try_current().is_ok();
            if let Some(limit) = limit.filter(|_| self.attempt.limit.is_some() || can_sleep()) {
                self.timer = Some(Box::pin(tokio::time::sleep(limit)));
            }
        }
        match &mut self.timer {
            Some(timer) => timer.as_mut().poll(cx),
            None => Poll::Pending,
        }
    }
}

impl<B: Backend> Future for Acquire<'_, B> {
    type Output = Outcome<B>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Outcome<B>> {
        // A loop of instant loans must not starve the other tasks on its thread.
        let budget = ready!(coop::poll_proceed(cx));
        loop {
            let outcome = self.attempt.poll(Some(cx.waker()), runtime::ensure_upkeep);
            if outcome.is_ready() {
                budget.made_progress();
                return outcome;
            }
            ready!(self.poll_own_timer(cx));
            self.attempt.expire();
        }
    }
}

impl<B: Backend> fmt::Debug for Acquire<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Acquire")
            .field("site", &self.attempt.site)
            .finish_non_exhaustive()
    }
}

pub(super) async fn many<B: Backend>(
    shared: &Arc<Shared<B>>,
    count: usize,
    site: &'static Location<'static>,
) -> Result<Vec<Lease<B>>, Error<B::Error>> {
    let max_size = shared.step(|machine| machine.max_size());
    if count > max_size {
        let message = format!("`acquire_many({count})` asks for more than `max_size` ({max_size})");
        return Err(Error::new(ErrorKind::Misuse, message));
    }
    let (began, limit) = (Instant::now(), shared.config().acquire_timeout);
    let Ok(_turn) = tokio::time::timeout(limit, shared.gathering.lock()).await else {
        let census = shared.step_now(|machine| machine.count_timeout());
        return Err(explain::timeout(shared.config(), limit, &census).cast());
    };
    let left = limit.saturating_sub(began.elapsed());
    let each = (0..count).map(|_| {
        let mut acquire = Acquire::new(shared, site).within(left);
        // Holding some while it waits for the rest is no deadlock, and must not be called one.
        acquire.attempt.owner = Some(holders::unique_owner());
        acquire
    });
    futures_util::future::try_join_all(each).await
}
