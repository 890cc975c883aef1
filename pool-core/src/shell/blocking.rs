//! Waiting on a plain thread.

use std::future::Future;
use std::panic::Location;
use std::sync::Arc;
use std::task::{self, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Instant;

use tokio::runtime::Handle;
use tokio::task::coop;

use super::acquire::Attempt;
use super::{Shared, runtime};
use crate::{Backend, Error, ErrorKind, Lease};

/// Runs `future` to its end on this thread, with timers and I/O from the pool's own runtime.
/// `method` names the blocking call in the error that an async thread gets.
pub fn block_on<F: Future>(method: &str, future: F) -> Result<F::Output, Error> {
    refuse_async_thread(method)?;
    Ok(runtime::own()?.block_on(future))
}

/// Fails on a thread that is running async tasks, naming `method` as the call that would block it.
#[inline]
pub fn refuse_async_thread(method: &str) -> Result<(), Error> {
    if Handle::try_current().is_ok() && has_task_budget() {
        return Err(Error::new(
            ErrorKind::Misuse,
            format!(
                "`{method}` would block an async thread; await the async form, or call it inside \
                 `spawn_blocking`"
            ),
        ));
    }
    Ok(())
}

/// `spawn_blocking` threads have a runtime too. Short of a panic, what tells them apart is that
/// tokio gives a finite budget only to async code.
fn has_task_budget() -> bool {
    let mut cx = task::Context::from_waker(Waker::noop());
    // Dropped without progress, this puts back all that the loop spends.
    let _refund = coop::poll_proceed(&mut cx);
    for _ in 0..=u8::MAX {
        match coop::poll_proceed(&mut cx) {
            Poll::Ready(unit) => unit.made_progress(),
            Poll::Pending => return true,
        }
    }
    false
}

#[inline]
pub(super) fn acquire<B: Backend>(
    shared: &Arc<Shared<B>>,
    site: &'static Location<'static>,
) -> Result<Lease<B>, Error<B::Error>> {
    refuse_async_thread("acquire_blocking").map_err(Error::cast)?;
    let mut attempt = Attempt::new(shared, site);
    match attempt.poll(None, runtime::ensure_upkeep_apart) {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => wait(attempt, Instant::now() + shared.config().acquire_timeout),
    }
}

/// The thread keeps the deadline too, since it may be what blocks the pool's runtime.
#[cold]
fn wait<B: Backend>(
    mut attempt: Attempt<'_, B>,
    deadline: Instant,
) -> Result<Lease<B>, Error<B::Error>> {
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    loop {
        if let Poll::Ready(outcome) = attempt.poll(Some(&waker), runtime::ensure_upkeep_apart) {
            return outcome;
        }
        match deadline.checked_duration_since(Instant::now()) {
            Some(left) => thread::park_timeout(left),
            None => {
                attempt.own_limit();
                attempt.expire();
            }
        }
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
