//! Callers that loop, and calls that are dropped half-way.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::task::Poll;
use std::time::{Duration, Instant};

use millpond_core::Error;
use millpond_testkit::eventually;
use parking_lot::Mutex;
use tokio::task::JoinSet;

use crate::Result;

/// One finished request.
#[derive(Clone, Debug)]
pub(super) struct Call {
    pub(super) caller: usize,
    /// No other request of the load has this number.
    pub(super) serial: i64,
    pub(super) began: Instant,
    pub(super) ended: Instant,
    pub(super) error: Option<Error>,
}

/// Callers that each make one request after another, with a pause between.
pub(super) struct Load {
    shared: Arc<Shared>,
    callers: JoinSet<()>,
}

#[derive(Default)]
struct Shared {
    stopping: AtomicBool,
    serials: AtomicI64,
    calls: Mutex<Vec<Call>>,
}

impl Load {
    /// `request` is given the pool, the caller's number and the request's serial.
    pub(super) fn start<S, F, T>(
        pool: &S,
        callers: usize,
        pause: Duration,
        request: impl Fn(S, usize, i64) -> F + Clone + Send + 'static,
    ) -> Self
    where
        S: Clone + Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        let shared = Arc::<Shared>::default();
        let caller = |caller| {
            let (pool, shared, request) = (pool.clone(), Arc::clone(&shared), request.clone());
            async move {
                while !shared.stopping.load(Ordering::Relaxed) {
                    let (serial, began) = (
                        shared.serials.fetch_add(1, Ordering::Relaxed),
                        Instant::now(),
                    );
                    let error = request(pool.clone(), caller, serial).await.err();
                    shared.calls.lock().push(Call {
                        caller,
                        serial,
                        began,
                        ended: Instant::now(),
                        error,
                    });
                    tokio::time::sleep(pause).await;
                }
            }
        };
        Self {
            callers: (0..callers).map(caller).collect(),
            shared,
        }
    }

    /// Waits until every caller has succeeded with a request begun from now on.
    pub(super) async fn all_succeed(&self) {
        let now = Instant::now();
        eventually("every caller has succeeded", async || {
            let calls = self.shared.calls.lock();
            let mut done = vec![false; self.callers.len()];
            for call in calls
                .iter()
                .filter(|call| call.began >= now && call.error.is_none())
            {
                done[call.caller] = true;
            }
            !done.contains(&false)
        })
        .await;
    }

    /// Lets the requests under way finish, and returns them all in the order that they ended.
    pub(super) async fn stop(self) -> Vec<Call> {
        self.shared.stopping.store(true, Ordering::Relaxed);
        self.callers.join_all().await;
        std::mem::take(&mut self.shared.calls.lock())
    }

    /// Stops, and demands that no request has failed.
    pub(super) async fn stop_without_failures(self) {
        let calls = self.stop().await;
        let failures = failures(&calls);
        assert!(!calls.is_empty());
        assert!(
            failures.is_empty(),
            "{} requests failed, first {:?}",
            failures.len(),
            failures[0]
        );
    }
}

pub(super) fn failures(calls: &[Call]) -> Vec<(&Call, &Error)> {
    calls
        .iter()
        .filter_map(|call| Some((call, call.error.as_ref()?)))
        .collect()
}

/// Drops `future` at its `point`th chance, unless it finishes first. There are two chances for
/// each poll: just before it, when the future has been woken, and just after.
pub(super) async fn drop_at<T>(point: usize, future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    let mut chances = 0..point;
    poll_fn(|context| {
        if chances.next().is_none() {
            return Poll::Ready(None);
        }
        match future.as_mut().poll(context) {
            Poll::Pending if chances.next().is_none() => Poll::Ready(None),
            poll => poll.map(Some),
        }
    })
    .await
}
