//! Waits for a lease on a caller's behalf.

use std::panic::Location;

use async_task::{Runnable, Task};
use tokio::task::coop::unconstrained;

use crate::Result;
use crate::backend::{CoreLease, CorePool};

/// Joins the pool's queue now, and calls `then` on whichever thread frees a connection. Dropping
/// the task leaves the queue. `then` must not block.
///
/// Waking the caller's task only for it to send its closure back to that same thread would cost two
/// thread switches, and would end each batch of writes after its first.
pub(crate) fn when_lent(
    pool: CorePool,
    site: &'static Location<'static>,
    then: impl FnOnce(Result<CoreLease>) + Send + 'static,
) -> Task<()> {
    // The task that happens to be polling must not lend this its budget, nor defer its wake-up.
    let wait = unconstrained(async move { then(pool.acquire().at(site).await) });
    let (runnable, task) = async_task::spawn(wait, |runnable: Runnable| {
        runnable.run();
    });
    runnable.run();
    task
}
