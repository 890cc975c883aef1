//! How a call gets from its caller, through the core's queue, to a thread.

use std::panic::Location;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::thread;

use async_task::{Runnable, Task};
use millpond_core::{Backend, Lease, Pool, block_on};
use rusqlite::{Connection, ffi};
use tokio::sync::oneshot;
use tokio::task::coop::unconstrained;

use crate::database::Database;
use crate::read::{self, Readers};
use crate::ticket::{CancelOnDrop, Ticket};
use crate::workers::answered;
use crate::write::{self, Drain, Write, Writer, refuse_nested};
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
        let (caller, (reply, answer)) = (CancelOnDrop::default(), oneshot::channel());
        let _queued = queue_write(writer, site, write(reply, caller.ticket()), Drain::spawn)?;
        answered(answer).await
    }
}

/// Runs the write on this thread if the writer is free.
#[track_caller]
pub(crate) fn write_blocking<T, E: From<Error>>(
    method: &str,
    writer: &Pool<Writer>,
    write: impl FnOnce(oneshot::Sender<Result<T, E>>, Arc<Ticket>) -> Write,
) -> Result<T, E> {
    let (site, this) = (Location::caller(), thread::current().id());
    let ((reply, answer), (keep, kept)) = (oneshot::channel(), mpsc::sync_channel(1));
    let start = move |drain: Drain| match thread::current().id() == this {
        true => drop(keep.send(drain)),
        false => drain.spawn(),
    };
    let write = write(reply, Arc::default());
    let _queued = wait(method, async {
        queue_write(writer.clone(), site, write, start)
    })?;
    // Outside the runtime, so that the closure may block as well.
    kept.try_iter().for_each(Drain::run_first);
    wait(method, answered(answer))
}

/// Blocks on a call, unless this is an async thread.
pub(crate) fn wait<T, E: From<Error>>(
    method: &str,
    call: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    block_on(method, call).map_err(millpond_core::Error::cast)?
}

fn queue_write(
    writer: Pool<Writer>,
    site: Site,
    write: Write,
    start: impl FnOnce(Drain) + Send + 'static,
) -> Result<Task<()>> {
    let database = Arc::clone(&writer.backend().0);
    refuse_nested(&database)?;
    Ok(when_lent(writer, site, move |lease| match lease {
        Ok(lease) => write::submit(write, lease).map_or((), start),
        Err(error) => write.answer(Some(explain_wait(&database, error))),
    }))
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
