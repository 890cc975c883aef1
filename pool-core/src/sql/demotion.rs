//! Notices that the pool's server has stopped taking writes, and looks for one that does.
//!
//! A read-only error proves nothing by itself, and the connection that met it may be in no state to
//! ask. So it only raises a doubt, and each connection answers it in its next check.
//!
//! Their successors may be no better: the address has not moved yet, or no host is writable. Such
//! stand-ins go on serving reads. After one refuses a write, callers that may write first wait for a
//! search, which is one dial over the spare connection. Only if that finds a writable server are the
//! stand-ins replaced.
//!
//! Raw access may hide its errors, so each use of a stand-in counts as a refusal. Raw readers would
//! pay for that for ever, so once searches have failed for a while, a use that shows no sign of a
//! refusal only books a search in the background.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{Mutex, oneshot};
use tokio::time::{Instant, sleep_until, timeout};

use super::backend::Shared;
use super::session::Role;
use super::{Driver, Pool};
use crate::Context;

/// The least time between two searches.
const SEARCH_PACE: Duration = Duration::from_millis(200);
/// How long searches may fail before raw access stops making callers wait for them...
const RAW_GRACE: Duration = Duration::from_secs(5);
/// ...and the least time between two of its searches from then on.
const BACKGROUND_PACE: Duration = Duration::from_secs(1);

/// What a pool knows about its server's role.
#[derive(Default)]
pub(super) struct Demotion {
    /// A pool that neither sought nor had a writable server is taken to be aimed at a replica.
    expects_writes: AtomicBool,
    doubts: AtomicU64,
    /// How often every connection has been retired for a better server.
    generation: AtomicU64,
    /// Writes that stand-ins refused, or may have.
    refusals: AtomicU64,
    /// How many of those came before a search that has ended.
    searched: AtomicU64,
    /// Held through each search. Its queue keeps callers in order.
    turn: Arc<Mutex<()>>,
    /// Held by the one background search that has not begun yet.
    booking: Arc<Mutex<()>>,
    history: parking_lot::Mutex<History>,
}

#[derive(Default)]
struct History {
    last_began: Option<Instant>,
    failing_since: Option<Instant>,
}

impl Demotion {
    pub(super) fn expect_writes(&self) {
        self.expects_writes.store(true, Relaxed);
    }

    /// A session is writable that was not known to be, so any run of failed searches is over.
    pub(super) fn note_writable(&self) {
        self.expect_writes();
        self.history.lock().failing_since = None;
    }

    /// How many doubts have been raised. A connection that has answered fewer needs a check.
    pub(super) fn doubts(&self) -> u64 {
        self.doubts.load(Relaxed)
    }

    pub(super) fn generation(&self) -> u64 {
        self.generation.load(Relaxed)
    }

    /// Retires every connection, unless those of this `generation` already are. `true` if it did.
    pub(super) fn retire(&self, generation: u64, context: &Context) -> bool {
        let next = (self.generation).compare_exchange(generation, generation + 1, Relaxed, Relaxed);
        if next.is_ok() {
            self.history.lock().failing_since = None;
            context.retire_all();
        }
        next.is_ok()
    }

    /// Takes note of a read-only error on a session in this `role`.
    pub(super) fn write_refused(&self, role: &Role, context: &Context) {
        if role.was_writable {
            self.doubts.fetch_add(1, Relaxed);
            context.suspect_all();
        } else if self.is_stand_in(role) {
            self.refusals.fetch_add(1, Relaxed);
        }
    }

    /// Takes note of raw access as its lease ends, before any next caller comes.
    pub(super) fn raw_access_ended(&self, role: &Role) {
        if self.may_have_refused(role) && !self.has_long_failed() {
            self.refusals.fetch_add(1, Relaxed);
        }
    }

    fn is_stand_in(&self, role: &Role) -> bool {
        !role.was_writable
            && self.expects_writes.load(Relaxed)
            && role.generation == self.generation()
    }

    /// A session that only the user's setup made read-only would be no better elsewhere.
    fn may_have_refused(&self, role: &Role) -> bool {
        role.bare.read_only && self.is_stand_in(role)
    }

    fn has_long_failed(&self) -> bool {
        let since = self.history.lock().failing_since;
        since.is_some_and(|since| since.elapsed() >= RAW_GRACE)
    }

    async fn keep_pace(&self, pace: Duration) {
        let last_began = self.history.lock().last_began;
        if let Some(last_began) = last_began {
            sleep_until(last_began + pace).await;
        }
    }
}

impl<D: Driver> Pool<D> {
    /// Whether a caller that may write has to await [`search`](Self::search) before it gets in line.
    #[inline]
    pub(super) fn must_search(&self) -> bool {
        let demotion = &self.backend().0.demotion;
        demotion.searched.load(Relaxed) < demotion.refusals.load(Relaxed)
    }

    /// Waits for the end of a search that began after every refusal so far.
    pub(super) async fn search(&self) {
        let (shared, context) = (Arc::clone(&self.backend().0), self.context().clone());
        let refusals = shared.demotion.refusals.load(Relaxed);
        let turn = Arc::clone(&shared.demotion.turn).lock_owned().await;
        if shared.demotion.searched.load(Relaxed) >= refusals || self.is_closed() {
            return;
        }
        // On a task of its own, so that no caller cuts a handshake short. The turn comes back, or the
        // next caller would be in line first.
        let (give_back, given_back) = oneshot::channel();
        self.context().spawn_errand(async move {
            shared.search(&context).await;
            give_back.send(turn)
        });
        let _ = given_back.await;
    }
}

impl<D: Driver> Shared<D> {
    /// Books a search that nobody waits for, if raw access in this `role` calls for one.
    pub(super) fn search_in_background(self: &Arc<Self>, role: &Role, context: &Context) {
        let demotion = &self.demotion;
        if demotion.may_have_refused(role)
            && demotion.has_long_failed()
            && let Ok(booking) = Arc::clone(&demotion.booking).try_lock_owned()
        {
            let (shared, own_context) = (Arc::clone(self), context.clone());
            context.spawn_errand(async move {
                shared.demotion.keep_pace(BACKGROUND_PACE).await;
                let _turn = shared.demotion.turn.lock().await;
                drop(booking);
                if shared.demotion.has_long_failed() {
                    shared.search(&own_context).await;
                }
            });
        }
    }

    /// Its caller holds the turn.
    async fn search(&self, context: &Context) {
        let demotion = &self.demotion;
        demotion.keep_pace(SEARCH_PACE).await;
        let began = Instant::now();
        demotion.history.lock().last_began = Some(began);
        let (mut refusals, generation) = (demotion.refusals.load(Relaxed), demotion.generation());
        // One more round to wait for the spare connection, and one to close it.
        let limit = context.config().connect_timeout * (self.driver.dial_rounds() + 2);
        let failed = timeout(limit, self.reaches_writable(context)).await != Ok(true);
        let pool = &context.config().name;
        if !failed && demotion.retire(generation, context) {
            // Those that came meanwhile are answered too.
            refusals = demotion.refusals.load(Relaxed);
            tracing::info!(target: "millpond", pool, "found a writable server");
        } else if failed && demotion.history.lock().failing_since.is_none() {
            demotion.history.lock().failing_since = Some(began);
            tracing::warn!(target: "millpond", pool, "no server is writable");
        }
        demotion.searched.store(refusals, Relaxed);
    }

    async fn reaches_writable(&self, context: &Context) -> bool {
        let _spare = context.spare().await;
        let Ok(dialed) = self.driver.dial(context).boxed().await else {
            return false;
        };
        D::close(dialed.connection).await;
        !dialed.survey.read_only
    }
}
