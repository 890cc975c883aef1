//! One loan that the members of a convoy share. Each sends its own read, and the last to leave
//! gives the connection back, so nothing is cancelled while another member depends on it.

use std::future::{Future, poll_fn};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::convoy::Cost;
use super::rules::Place;
use super::session::Line;
use super::watch::{Interruption, watch};
use super::{Driver, Fault, Outcome, Reply, Request, SqlBackend};
use crate::Lease;

/// How long a read waits behind its neighbours, besides two round trips, before it runs alone.
const PATIENCE: Duration = Duration::from_millis(25);

pub(super) struct Trip<D: Driver> {
    session: Lease<SqlBackend<D>>,
    wire: Mutex<Wire>,
    sent_before: u64,
}

/// The server answers in the order of sending.
#[derive(Default)]
struct Wire {
    sent: u32,
    /// All before this place are known to have their answers.
    answered: u32,
    replied_at: Option<Instant>,
    broken: Option<Line>,
}

impl Wire {
    fn is_unused(&self) -> bool {
        self.sent == 0 && self.broken.is_none()
    }
}

impl<D: Driver> Trip<D> {
    pub(super) fn start(mut session: Lease<SqlBackend<D>>) -> Option<Self> {
        let (parts, backend, _) = Lease::parts(&mut session);
        parts.state.get_mut().cache.catch_up(&backend.0.caches);
        (!session.behind_pooler).then(|| Self {
            wire: Mutex::default(),
            sent_before: D::bytes_sent(&session.connection),
            session,
        })
    }

    /// Sends one read. `None` if it has to run alone instead.
    pub(super) async fn ride<R: Request<D>>(
        self: Arc<Self>,
        request: &R,
        cost: &Cost,
        departed: Instant,
    ) -> Option<Outcome<R::Output, D>> {
        let cached = {
            let _turn = self.wire.lock();
            let mut state = self.session.state.try_lock().ok()?;
            state.cache.get(request.sql())
        };
        let Some((statement, verdict)) = cached else {
            return Box::pin(self.run_alone(request)).await;
        };
        let mut send = pin!(request.send(&self.session.connection, verdict, Some(&statement)));
        let (place, at_once) = poll_fn(|cx| {
            // The first poll queues the request, so under this lock the places are the wire's.
            let mut wire = self.wire.lock();
            let place = wire.sent;
            D::set_shared(&self.session.connection, Arc::strong_count(&self) > 1);
            let at_once = send.as_mut().poll(cx);
            let is_unsent = matches!(&at_once, Poll::Ready(Err(it)) if !it.fault.is_reply());
            wire.sent += u32::from(!is_unsent);
            Poll::Ready((place, at_once))
        })
        .await;

        let round_trip = self.session.shared.round_trip();
        let limit = self.session.context.config().call_timeout;
        let patience = (PATIENCE + 2 * round_trip).min(limit.unwrap_or(Duration::MAX));
        let in_time = match at_once {
            Poll::Ready(reply) => Ok(reply),
            Poll::Pending => timeout_at(departed + patience, send.as_mut()).await,
        };
        let reply = match in_time {
            Ok(reply) => reply,
            // It leaves for good. If it waited on both, it could keep a small pool's last
            // connection from being freed.
            Err(_) if place > self.wire.lock().answered => return None,
            // This is the slow one, and another connection would be no faster.
            Err(_) => match Box::pin(self.watch(send, departed, limit)).await {
                Ok(reply) => reply,
                Err(deadline @ Interruption::Deadline(_)) => {
                    return Some(Err(deadline.into_error()));
                }
                Err(_) => {
                    self.wire.lock().broken = Some(Line::Stalled);
                    return None;
                }
            },
        };
        let now = Instant::now();
        cost.note((now - departed).saturating_sub(round_trip) / (place + 1));
        self.land(place, reply, now)
    }

    /// On a connection that lacks its statement, the last member keeps its turn and prepares that.
    async fn run_alone<R: Request<D>>(
        self: Arc<Self>,
        request: &R,
    ) -> Option<Outcome<R::Output, D>> {
        let trip = Arc::into_inner(self).filter(|trip| trip.wire.lock().is_unused())?;
        match trip.session.call(request, Place::Read).await {
            Err(refusal) if refusal.repeatable => None,
            outcome => Some(outcome.map_err(|refusal| refusal.error)),
        }
    }

    /// As [`watch`], with `call_timeout` counted from the departure.
    async fn watch<F: Future>(
        &self,
        send: Pin<&mut F>,
        departed: Instant,
        limit: Option<Duration>,
    ) -> Result<F::Output, Interruption> {
        let watched = watch(&self.session, send, self.sent_before);
        let Some(limit) = limit else {
            return watched.await;
        };
        let ended = timeout_at(departed + limit, watched).await;
        ended.unwrap_or(Err(Interruption::Deadline(limit)))
    }

    /// Only a plain refusal is final. Running alone mends the cache, or finds a live connection.
    fn land<T>(&self, place: u32, reply: Reply<T, D>, now: Instant) -> Option<Outcome<T, D>> {
        let fault = reply.as_ref().err().map(|failure| failure.fault);
        let mut wire = self.wire.lock();
        if fault.is_none_or(Fault::is_reply) {
            wire.answered = wire.answered.max(place + 1);
            wire.replied_at = Some(now);
        } else if fault == Some(Fault::Lost) {
            wire.broken = Some(Line::Lost);
            drop(wire);
            Lease::report_dead(&self.session);
        }
        let is_final = matches!(fault, None | Some(Fault::Refused | Fault::Ambiguous));
        is_final.then(|| reply.map_err(|failure| failure.error))
    }
}

impl<D: Driver> Drop for Trip<D> {
    fn drop(&mut self) {
        let wire = self.wire.get_mut();
        let abandoned = wire.answered < wire.sent;
        D::set_shared(&self.session.connection, false);
        if wire.is_unused() {
            return;
        }
        if abandoned {
            self.session.context.suspect_all();
        }
        let state = self.session.state.get_mut();
        state.replied_at = wire.replied_at;
        state.line = wire
            .broken
            .unwrap_or(if abandoned { Line::Busy } else { Line::Quiet });
    }
}
