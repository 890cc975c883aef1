//! The pool's public handle: two of the core's pools, one of readers and one of the writer.

use std::cmp::Reverse;
use std::fmt;
use std::panic::Location;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join;
use millpond_core::{Acquire, Health, Holder, Stats, refuse_async_thread};
use rusqlite::{Connection, Params, Row, Transaction};

use crate::backup::Draft;
use crate::calls::{self, explain_read, explain_wait, wait};
use crate::database::Database;
use crate::read::{self, Readers};
use crate::stream::Buffer;
use crate::ticket::CancelOnDrop;
use crate::workers::off_thread;
use crate::write::{Write, Writer, refuse_nested};
use crate::{Builder, Error, Lease, Result, RowStream};

type CorePool<B> = millpond_core::Pool<B>;

/// One writer and several readers on one SQLite database. A clone is another handle on the same
/// pool.
#[derive(Clone)]
pub struct Pool {
    writer: CorePool<Writer>,
    readers: CorePool<Readers>,
}

impl Pool {
    /// Opens a path, a `sqlite:` or `file:` URL, or `:memory:`, with every setting at its default.
    /// A file that does not exist is created.
    pub fn open<P: AsRef<Path>>(target: P) -> impl Future<Output = Result<Self>> + Send + use<P> {
        Self::builder(target).open()
    }

    /// As [`open`](Self::open), for a plain thread. It needs no runtime.
    pub fn open_blocking(target: impl AsRef<Path>) -> Result<Self> {
        Self::builder(target).open_blocking()
    }

    /// Starts building a pool for any target that [`open`](Self::open) takes.
    pub fn builder(target: impl AsRef<Path>) -> Builder {
        Builder::new(target.as_ref())
    }

    pub(crate) fn new(writer: CorePool<Writer>, readers: CorePool<Readers>) -> Self {
        Self { writer, readers }
    }

    /// Runs `closure` once on a reader, where it sees one snapshot and cannot write. The
    /// snapshot holds every commit from before the future was first polled. Dropping the future
    /// interrupts the closure.
    #[track_caller]
    pub fn read<T, F>(&self, closure: F) -> impl Future<Output = Result<T>> + Send + use<T, F>
    where
        F: FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
        T: Send + 'static,
    {
        self.try_read(|connection| closure(connection).map_err(explain_read))
    }

    /// As [`read`](Self::read), with an error type of your own.
    #[track_caller]
    pub fn try_read<T, E, F>(
        &self,
        closure: F,
    ) -> impl Future<Output = Result<T, E>> + Send + use<T, E, F>
    where
        F: FnOnce(&Connection) -> Result<T, E> + Send + 'static,
        T: Send + 'static,
        E: From<Error> + Send + 'static,
    {
        let (readers, site) = (self.readers.clone(), Location::caller());
        async move { calls::read(readers, site, &CancelOnDrop::default(), closure).await }
    }

    /// As [`read`](Self::read), on this thread, so the closure may borrow. On an async thread it is
    /// an error.
    #[track_caller]
    pub fn read_blocking<T>(
        &self,
        closure: impl FnOnce(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T> {
        self.try_read_blocking(|connection| closure(connection).map_err(explain_read))
    }

    /// As [`read_blocking`](Self::read_blocking), with an error type of your own.
    #[track_caller]
    pub fn try_read_blocking<T, E: From<Error>>(
        &self,
        closure: impl FnOnce(&Connection) -> Result<T, E>,
    ) -> Result<T, E> {
        refuse_nested(self.database())?;
        let mut lease = self.readers.acquire_blocking().map_err(|error| {
            // The core refuses an async thread too, but under its own method's name.
            refuse_async_thread("read_blocking").map_or_else(millpond_core::Error::cast, |()| error)
        })?;
        read::read(&mut lease, None, closure)
    }

    /// Runs a query on a reader, and gives its rows as `map` makes them. It returns with the first
    /// row, so an error in the SQL comes before any response has begun.
    ///
    /// The query runs only a little ahead of the stream. `call_timeout` leaves out the time that it
    /// waits for the stream's consumer.
    #[track_caller]
    pub fn query_stream<T, S, P, F>(
        &self,
        sql: S,
        params: P,
        map: F,
    ) -> impl Future<Output = Result<RowStream<T>>> + Send + use<T, S, P, F>
    where
        S: Into<String>,
        P: Params + Send + 'static,
        F: FnMut(&Row<'_>) -> rusqlite::Result<T> + Send + 'static,
        T: Send + 'static,
    {
        let (readers, site) = (self.readers.clone(), Location::caller());
        let (sql, buffer) = (sql.into(), Buffer::new());
        let filled = Arc::clone(&buffer);
        let read = async move {
            let caller = CancelOnDrop::default();
            let ticket = caller.ticket();
            let fill = move |connection: &Connection| {
                (filled.fill(connection, &ticket, (&sql, params), map)).map_err(explain_read)
            };
            calls::read(readers, site, &caller, fill).await
        };
        RowStream::start(buffer, Box::pin(read))
    }

    /// Copies one snapshot of the main database to a file, while writes go on. A file of that name
    /// is replaced. `Ok` means that the copy is on disk; after an error, or if the future is dropped,
    /// the path has either what it had before or the whole copy.
    ///
    /// It refuses the database's own files as [`Misuse`](crate::ErrorKind::Misuse).
    #[track_caller]
    pub fn backup<P: AsRef<Path>>(
        &self,
        path: P,
    ) -> impl Future<Output = Result<()>> + Send + use<P> {
        let (readers, site) = (self.readers.clone(), Location::caller());
        let path = path.as_ref().to_owned();
        async move {
            let caller = CancelOnDrop::default();
            let ticket = caller.ticket();
            let copy = move |connection: &Connection| Draft::of(connection, &path, &ticket);
            let draft = calls::read(readers, site, &caller, copy).await?;
            let ticket = caller.ticket();
            off_thread(move || draft.publish(&ticket)).await
        }
    }

    /// As [`backup`](Self::backup), for a thread that may block.
    #[track_caller]
    pub fn backup_blocking(&self, path: impl AsRef<Path>) -> Result<()> {
        wait("backup_blocking", self.backup(path))
    }

    /// Runs `closure` in a transaction on the writer. `Ok` means that its work is on disk. An error
    /// or a panic rolls it back, and so does dropping the future before the closure has returned.
    ///
    /// Writes that queue together share one commit, with the outcome of running them one by one. If
    /// SQLite rolls all of them back, a clone of the closure runs again, so it should have no effect
    /// outside the database. One that has belongs in [`write_once`](Self::write_once).
    #[track_caller]
    pub fn write<T, F>(&self, closure: F) -> impl Future<Output = Result<T>> + Send + use<T, F>
    where
        F: FnOnce(&Connection) -> rusqlite::Result<T> + Clone + Send + 'static,
        T: Send + 'static,
    {
        self.try_write(|connection| Ok(closure(connection)?))
    }

    /// As [`write`](Self::write), with an error type of your own.
    #[track_caller]
    pub fn try_write<T, E, F>(
        &self,
        closure: F,
    ) -> impl Future<Output = Result<T, E>> + Send + use<T, E, F>
    where
        F: FnOnce(&Connection) -> Result<T, E> + Clone + Send + 'static,
        T: Send + 'static,
        E: From<Error> + Send + 'static,
    {
        calls::write(self.writer.clone(), |reply, ticket| {
            Write::repeatable(closure, reply, ticket)
        })
    }

    /// As [`write`](Self::write), for a plain thread or `spawn_blocking`. On an async thread it is
    /// an error.
    #[track_caller]
    pub fn write_blocking<T: Send + 'static>(
        &self,
        closure: impl FnOnce(&Connection) -> rusqlite::Result<T> + Clone + Send + 'static,
    ) -> Result<T> {
        self.try_write_blocking(|connection| Ok(closure(connection)?))
    }

    /// As [`write_blocking`](Self::write_blocking), with an error type of your own.
    #[track_caller]
    pub fn try_write_blocking<T, E>(
        &self,
        closure: impl FnOnce(&Connection) -> Result<T, E> + Clone + Send + 'static,
    ) -> Result<T, E>
    where
        T: Send + 'static,
        E: From<Error> + Send + 'static,
    {
        // Run on this thread, a closure that waits in rayon would take up other callers' jobs.
        wait("write_blocking", self.try_write(closure))
    }

    /// As [`write`](Self::write), but the closure never runs again, and so shares no commit. It gets
    /// rusqlite's `Transaction`, which the pool commits or rolls back.
    #[track_caller]
    pub fn write_once<T, F>(&self, closure: F) -> impl Future<Output = Result<T>> + Send + use<T, F>
    where
        F: FnOnce(&mut Transaction<'_>) -> rusqlite::Result<T> + Send + 'static,
        T: Send + 'static,
    {
        self.try_write_once(|transaction| Ok(closure(transaction)?))
    }

    /// As [`write_once`](Self::write_once), with an error type of your own.
    #[track_caller]
    pub fn try_write_once<T, E, F>(
        &self,
        closure: F,
    ) -> impl Future<Output = Result<T, E>> + Send + use<T, E, F>
    where
        F: FnOnce(&mut Transaction<'_>) -> Result<T, E> + Send + 'static,
        T: Send + 'static,
        E: From<Error> + Send + 'static,
    {
        calls::write(self.writer.clone(), |reply, ticket| {
            Write::once(closure, reply, ticket)
        })
    }

    /// As [`write_once`](Self::write_once), for a thread that may block.
    #[track_caller]
    pub fn write_once_blocking<T: Send + 'static>(
        &self,
        closure: impl FnOnce(&mut Transaction<'_>) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.try_write_once_blocking(|transaction| Ok(closure(transaction)?))
    }

    /// As [`write_once_blocking`](Self::write_once_blocking), with an error type of your own.
    #[track_caller]
    pub fn try_write_once_blocking<T, E>(
        &self,
        closure: impl FnOnce(&mut Transaction<'_>) -> Result<T, E> + Send + 'static,
    ) -> Result<T, E>
    where
        T: Send + 'static,
        E: From<Error> + Send + 'static,
    {
        wait("write_once_blocking", self.try_write_once(closure))
    }

    /// Waits its turn for sole use of the writer, for at most `acquire_timeout`.
    #[track_caller]
    pub fn acquire(&self) -> impl Future<Output = Result<Lease>> + Send + '_ {
        self.lease(self.writer.acquire())
    }

    /// As [`acquire`](Self::acquire), with `limit` in place of `acquire_timeout`.
    #[track_caller]
    pub fn acquire_within(
        &self,
        limit: Duration,
    ) -> impl Future<Output = Result<Lease>> + Send + '_ {
        self.lease(self.writer.acquire_within(limit))
    }

    /// Takes the writer only if nobody has it or waits for it, and otherwise fails at once as
    /// [`Busy`](crate::ErrorKind::Busy).
    #[track_caller]
    pub fn try_acquire(&self) -> impl Future<Output = Result<Lease>> + Send + '_ {
        self.lease(self.writer.try_acquire())
    }

    /// As [`acquire`](Self::acquire), for a plain thread or `spawn_blocking`. On an async thread it
    /// is an error.
    #[track_caller]
    pub fn acquire_blocking(&self) -> Result<Lease> {
        refuse_nested(self.database())?;
        let lease = self.writer.acquire_blocking().map(Lease::new);
        lease.map_err(|error| explain_wait(self.database(), error))
    }

    /// The readers' figures and the writer's, added up. Each read and each write is one loan.
    pub fn stats(&self) -> Stats {
        let mut stats = self.readers.stats();
        stats.merge(&self.writer.stats());
        stats
    }

    /// Asks whether the database can be used now, without queueing behind callers. The pool is
    /// saturated when the writer, or every reader, is taken.
    pub async fn health(&self) -> Health {
        let database = Arc::clone(self.database());
        let files = async {
            self.readers.context().check_process()?;
            off_thread(move || database.check_files()).await
        };
        if let Err(lost) = files.await {
            return Health::Down(lost.cast());
        }
        let writer = async {
            // Probing a lent writer would open a second one, to learn what the readers already tell.
            match self.writer.holders().is_empty() {
                true => self.writer.health().await,
                false => Health::Saturated,
            }
        };
        let (readers, writer) = join(self.readers.health(), writer).await;
        readers.worst(writer)
    }

    /// The reads, the write or the lease that hold a connection, the oldest first.
    pub fn holders(&self) -> Vec<Holder> {
        let mut holders = [self.readers.holders(), self.writer.holders()].concat();
        holders.sort_by_key(|holder| Reverse(holder.held));
        holders
    }

    /// Changes `max_size`, the number of readers.
    pub fn resize(&self, max_size: usize) -> Result<()> {
        self.readers.resize(max_size)
    }

    /// Replaces every connection. Lent ones serve their borrowers to the end.
    pub fn retire_all(&self) {
        self.database().readers.retire();
        self.readers.retire_all();
        self.writer.retire_all();
    }

    /// Fails every waiter and every later caller, and waits at most `limit` for the work in hand.
    /// The log is then folded into the database, unless another process has it open.
    ///
    /// The error names the calls that still hold a connection.
    pub async fn close(&self, limit: Duration) -> Result<()> {
        self.readers.context().check_process()?;
        match join(self.readers.close(limit), self.writer.close(limit)).await {
            (Ok(()), Ok(())) => {
                let database = Arc::clone(self.database());
                let release = move || {
                    database.release();
                    Ok(())
                };
                off_thread(release).await
            }
            (Err(readers), Err(writer)) => Err(readers.with_cause(writer)),
            (Err(error), _) | (_, Err(error)) => Err(error),
        }
    }

    /// As [`close`](Self::close), for a plain thread.
    pub fn close_blocking(&self, limit: Duration) -> Result<()> {
        wait("close_blocking", self.close(limit))
    }

    async fn lease(&self, acquire: Acquire<'_, Writer>) -> Result<Lease> {
        refuse_nested(self.database())?;
        let lease = acquire.await.map(Lease::new);
        lease.map_err(|error| explain_wait(self.database(), error))
    }

    pub(crate) fn database(&self) -> &Arc<Database> {
        &self.writer.backend().0
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("database", &self.database().to_string())
            .field("writer", &self.writer)
            .field("readers", &self.readers)
            .finish()
    }
}
