//! Watches a call that is under way: its deadline, and whether it is slow or stalled.

use std::future::{Future, pending, poll_fn};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{self, Wake, Waker};
use std::time::Duration;

use futures_util::task::AtomicWaker;
use tokio::time::{sleep, timeout};

use super::errands::Runner;
use super::{Activity, Driver, Errand, Session};
use crate::stats::Brief;
use crate::{Context, Error, ErrorKind};

/// When a call becomes overdue, and the time between two looks that find its session idle.
const OVERDUE: Duration = Duration::from_secs(1);
/// The longest time between two looks.
const RAREST_LOOK: Duration = Duration::from_secs(16);

/// Why the pool stopped waiting for a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Interruption {
    Deadline(Duration),
    Stall,
}

impl Interruption {
    pub(super) fn deadline<E>(limit: Duration) -> Error<E> {
        let message = format!("no reply came within {} (`call_timeout`)", Brief(limit));
        Error::new(ErrorKind::CallTimeout, message)
    }
}

/// Runs `call` to its end, unless it passes `call_timeout` or stalls.
pub(super) async fn watch<D: Driver, F: Future>(
    session: &Session<D>,
    mut call: Pin<&mut F>,
) -> Result<F::Output, Interruption> {
    let deadline = session.context.config().call_timeout;
    let patience = deadline.map_or(OVERDUE, |deadline| deadline.min(OVERDUE));
    let unanswered = Unanswered(&session.context);
    if let Ok(output) = timeout(patience, call.as_mut()).await {
        std::mem::forget(unanswered);
        return Ok(output);
    }
    drop(unanswered);
    Box::pin(watch_overdue(session, call, deadline)).await
}

/// A call that is overdue or dropped may be the first sign that the network has failed.
struct Unanswered<'a>(&'a Context);

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        self.0.suspect_all();
    }
}

async fn watch_overdue<D: Driver, F: Future>(
    session: &Session<D>,
    mut call: Pin<&mut F>,
    deadline: Option<Duration>,
) -> Result<F::Output, Interruption> {
    let expiry = async {
        let Some(deadline) = deadline else {
            return pending().await;
        };
        if deadline > OVERDUE {
            sleep(deadline - OVERDUE).await;
        }
        deadline
    };
    let wakes = Arc::new(Wakes::default());
    let waker = Waker::from(Arc::clone(&wakes));
    let call = poll_fn(|cx| {
        wakes.caller.register(cx.waker());
        call.as_mut().poll(&mut task::Context::from_waker(&waker))
    });
    let traffic = || wakes.count.load(Relaxed) + D::traffic(&session.connection);
    let unanswered = Unanswered(&session.context);
    let output = tokio::select! {
        biased;
        output = call => output,
        deadline = expiry => return Err(Interruption::Deadline(deadline)),
        () = stalled(session, traffic) => return Err(Interruption::Stall),
    };
    std::mem::forget(unanswered);
    Ok(output)
}

/// Returns once the server shows that no reply is coming.
async fn stalled<D: Driver>(session: &Session<D>, traffic: impl Fn() -> u64) {
    let mut seen = traffic();
    let mut pause = OVERDUE;
    let mut was_idle = false;
    loop {
        let mut activity = Activity::Running;
        if traffic() == seen {
            activity = Runner::of(session).run(Errand::Look).await;
        }
        // While bytes move, an idle session only means that the server is ahead of the network.
        if std::mem::replace(&mut seen, traffic()) != seen {
            activity = Activity::Running;
        }
        if activity == Activity::Gone || (activity == Activity::Idle && was_idle) {
            return;
        }
        was_idle = activity == Activity::Idle;
        if was_idle {
            sleep(OVERDUE).await;
        } else {
            sleep(pause).await;
            pause = (2 * pause).min(RAREST_LOOK);
        }
    }
}

/// Counts a call's wake-ups, which is how bytes on its socket show without the driver's help.
#[derive(Default)]
struct Wakes {
    count: AtomicU64,
    caller: AtomicWaker,
}

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.count.fetch_add(1, Relaxed);
        self.caller.wake();
    }
}
