//! How a call gets from its caller, through the core's queue, to a thread.

use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use async_task::{Runnable, Task};
use millpond_core::{Backend, Lease, Pool, block_on};
use rusqlite::{Connection, ffi};
use tokio::sync::oneshot;
use tokio::task::coop::unconstrained;

use crate::database::Database;
use crate::read::{self, Readers};
use crate::ticket::{CancelOnDrop, Ticket};
use crate::workers::answered;
use crate::write::{self, Write, Writer, refuse_nested};
use crate::{Error, ErrorKind, Result};

type Site = &'static Location<'static>;

pub(crate) async fn read<T, E>(
    readers: Pool<Readers>,
    site: Site,
    caller: &CancelOnDrop,
    closure: impl FnOnce(&Connection) -> Result<T, E> + Send + 'static,
) -> Result<T, E>
where
    T: Send + 'static,
    E: From<Error> + Send + 'static,
{
    refuse_nested(&readers.backend().0)?;
    let (ticket, (reply, answer)) = (caller.ticket(), oneshot::channel());
    let _queued = when_lent(readers, site, move |lease| match lease {
        Ok(lease) => read::submit(lease, ticket, closure, reply),
        Err(error) => drop(reply.send(Err(error.into()))),
    });
    answered(answer).await
}

#[track_caller]
pub(crate) fn write<T, E, W>(writer: Pool<Writer>, write: W) -> impl Future<Output = Result<T, E>>
where
    W: FnOnce(oneshot::Sender<Result<T, E>>, Arc<Ticket>) -> Write,
    E: From<Error>,
{
    let site = Location::caller();
    async move {
        let database = Arc::clone(&writer.backend().0);
        refuse_nested(&database)?;
        let (caller, (reply, answer)) = (CancelOnDrop::default(), oneshot::channel());
        let write = write(reply, caller.ticket());
        let _queued = when_lent(writer, site, move |lease| match lease {
            Ok(lease) => write::submit(write, lease),
            Err(error) => write.answer(Some(explain_wait(&database, error))),
        });
        answered(answer).await
    }
}

/// Blocks on a call, unless this is an async thread.
pub(crate) fn wait<T, E: From<Error>>(
    method: &str,
    call: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    block_on(method, call).map_err(millpond_core::Error::cast)?
}

/// Joins the pool's queue now, and calls `then` on whichever thread frees a connection. Dropping
/// the task leaves the queue. `then` must not block.
///
/// Waking the caller's task only for it to send its closure back to that same thread would cost two
/// thread switches, and would end each batch of writes after its first.
fn when_lent<B: Backend<Error = rusqlite::Error>>(
    pool: Pool<B>,
    site: Site,
    then: impl FnOnce(Result<Lease<B>>) + Send + 'static,
) -> Task<()> {
    // The task that happens to be polling must not lend this its budget, nor defer its wake-up.
    let wait = unconstrained(async move { then(pool.acquire().at(site).await) });
    let (runnable, task) = async_task::spawn(wait, |runnable: Runnable| {
        runnable.run();
    });
    runnable.run();
    task
}

/// The core can only say that the writer is taken, not that it is stuck behind another process.
pub(crate) fn explain_wait(database: &Database, error: Error) -> Error {
    if error.kind() == ErrorKind::Busy && database.contended.load(Ordering::Relaxed) {
        error.with_cause(database.locked())
    } else {
        error
    }
}

pub(crate) fn explain_read(error: rusqlite::Error) -> Error {
    match error
        .sqlite_error()
        .map(|error| i32::from(error.extended_code))
    {
        Some(ffi::SQLITE_READONLY) => {
            Error::from(error).reframe(ErrorKind::Misuse, "`read` cannot write; use `write`")
        }
        _ => error.into(),
    }
}
