//! Rows from one read, for a consumer that sets the pace.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Instant;
use std::{fmt, mem};

use futures_util::Stream;
use futures_util::future::BoxFuture;
use parking_lot::{Condvar, Mutex};
use rusqlite::{Connection, Params, Row};
use tokio::task::coop;

use crate::Result;
use crate::ticket::Ticket;

/// The query waits once this many bytes of rows are ready. The consumer may hold as many again.
const BUFFER: usize = 256 << 10;

/// The rows of [`Pool::query_stream`](crate::Pool::query_stream), all from one snapshot.
///
/// It keeps a reader until its last row is fetched. A failure is its last item, so a stream that
/// just ends is complete. Dropping it stops the query.
#[must_use = "the query stops if the stream is dropped"]
pub struct RowStream<T> {
    taken: VecDeque<T>,
    buffer: Arc<Buffer<T>>,
    read: Read,
}

enum Read {
    Running(BoxFuture<'static, Result<()>>),
    Ended(Result<()>),
}

pub(crate) struct Buffer<T> {
    state: Mutex<State<T>>,
    has_room: Condvar,
}

struct State<T> {
    rows: VecDeque<T>,
    bytes: usize,
    consumer: Option<Waker>,
    is_abandoned: bool,
}

impl<T> Buffer<T> {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new(State {
                rows: VecDeque::new(),
                bytes: 0,
                consumer: None,
                is_abandoned: false,
            }),
            has_room: Condvar::new(),
        })
    }

    /// The read's closure.
    pub(crate) fn fill(
        &self,
        connection: &Connection,
        ticket: &Ticket,
        (sql, params): (&str, impl Params),
        mut map: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
    ) -> rusqlite::Result<()> {
        let mut statement = connection.prepare_cached(sql)?;
        let mut rows = statement.query(params)?;
        while let Some(row) = rows.next()? {
            let owned = if mem::needs_drop::<T>() { size(row) } else { 0 };
            let (bytes, row) = (size_of::<T>().max(1) + owned, map(row)?);
            let mut state = self.state.lock();
            if state.bytes >= BUFFER {
                let began = Instant::now();
                (self.has_room).wait_while(&mut state, |s| s.bytes >= BUFFER && !s.is_abandoned);
                ticket.excuse(began.elapsed());
            }
            if state.is_abandoned {
                break;
            }
            state.rows.push_back(row);
            state.bytes += bytes;
            if let Some(consumer) = state.consumer.take() {
                drop(state);
                consumer.wake();
            }
        }
        Ok(())
    }
}

/// What a row's text and blobs take, as a guess at what its value owns.
fn size(row: &Row<'_>) -> usize {
    let values = (0..row.as_ref().column_count()).filter_map(|at| row.get_ref(at).ok());
    values
        .map(|value| value.as_bytes().map_or(0, <[u8]>::len))
        .sum()
}

impl<T> RowStream<T> {
    /// Waits for the first row, so that a query which cannot start fails before any response does.
    pub(crate) async fn start(
        buffer: Arc<Buffer<T>>,
        read: BoxFuture<'static, Result<()>>,
    ) -> Result<Self> {
        let mut stream = Self {
            taken: VecDeque::new(),
            buffer,
            read: Read::Running(read),
        };
        std::future::poll_fn(|cx| stream.poll_rows(cx)).await?;
        Ok(stream)
    }

    /// Takes the rows that are ready. There are none only at the end.
    fn poll_rows(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        // A fast query must not keep other tasks off this thread.
        let budget = ready!(coop::poll_proceed(cx));
        if let Read::Running(read) = &mut self.read
            && let Poll::Ready(result) = read.as_mut().poll(cx)
        {
            self.read = Read::Ended(result);
        }
        let mut state = self.buffer.state.lock();
        mem::swap(&mut state.rows, &mut self.taken);
        if mem::take(&mut state.bytes) >= BUFFER {
            self.buffer.has_room.notify_one();
        }
        let result = match &mut self.read {
            _ if !self.taken.is_empty() => Ok(()),
            Read::Ended(result) => mem::replace(result, Ok(())),
            Read::Running(_) => {
                state.consumer = Some(cx.waker().clone());
                return Poll::Pending;
            }
        };
        budget.made_progress();
        Poll::Ready(result)
    }
}

impl<T> Stream for RowStream<T> {
    type Item = Result<T>;

    #[inline]
    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        if self.taken.is_empty() {
            ready!(self.poll_rows(cx))?;
        }
        Poll::Ready(self.taken.pop_front().map(Ok))
    }
}

impl<T> Unpin for RowStream<T> {}

impl<T> Drop for RowStream<T> {
    fn drop(&mut self) {
        self.buffer.state.lock().is_abandoned = true;
        self.buffer.has_room.notify_one();
    }
}

impl<T> fmt::Debug for RowStream<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RowStream").finish_non_exhaustive()
    }
}
