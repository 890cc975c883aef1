//! The pool's one background task: it keeps the machine's timer and starts its jobs.

use std::future::{Future, poll_fn};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use futures_util::FutureExt;
use tokio::task::AbortHandle;

use super::{Shared, jobs, log};
use crate::machine::{Order, Time};
use crate::{Backend, Error, ErrorKind};

/// Tells the machine when the task is gone, even if its runtime never polled it.
struct Farewell<B: Backend> {
    shared: Arc<Shared<B>>,
    failure: Option<Error>,
}

impl<B: Backend> Drop for Farewell<B> {
    fn drop(&mut self) {
        let failure = self.failure.as_ref();
        self.shared.step(|machine| machine.upkeep_ended(failure));
    }
}

pub(super) fn task<B: Backend>(shared: Arc<Shared<B>>) -> impl Future<Output = ()> + Send {
    let failure = None;
    let farewell = Farewell { shared, failure };
    async move {
        let mut farewell = farewell;
        let ended = AssertUnwindSafe(run(&farewell.shared)).catch_unwind().await;
        farewell.failure = ended.err().map(|panic| {
            Error::from_panic("its upkeep task", &*panic)
                .reframe(ErrorKind::Runtime, "the runtime cannot run the pool")
        });
    }
}

async fn run<B: Backend>(shared: &Arc<Shared<B>>) {
    let mut orders = Vec::new();
    let mut running: Vec<Option<AbortHandle>> = Vec::new();
    let mut timer = pin!(tokio::time::sleep_until(shared.epoch));
    poll_fn(|cx| {
        loop {
            let mut waker = Some(cx.waker().clone());
            let next = shared.step_now(|machine| machine.upkeep(&mut orders, &mut waker));
            for order in orders.drain(..) {
                match order {
                    Order::Start(slot, job) => {
                        running.resize(running.len().max(slot + 1), None);
                        running[slot] = Some(jobs::spawn(shared, slot, job));
                    }
                    Order::Abort(slot) => {
                        if let Some(Some(job)) = running.get(slot) {
                            job.abort();
                        }
                    }
                    Order::Report(event) => {
                        // A subscriber or a recorder that panics must not cost the other orders.
                        let _ = catch_unwind(AssertUnwindSafe(|| log::event(shared, event)));
                    }
                }
            }
            let deadline = match next {
                None => return Poll::Ready(()),
                Some(Time::NEVER) => return Poll::Pending,
                Some(next) => shared.instant(next),
            };
            if timer.deadline() != deadline {
                timer.as_mut().reset(deadline);
            }
            if timer.as_mut().poll(cx).is_pending() {
                return Poll::Pending;
            }
        }
    })
    .await;
    #[cfg(feature = "metrics")]
    {
        shared.export.publish(|| shared.stats());
        shared.export.withdraw();
    }
}
