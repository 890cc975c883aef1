//! A throwaway database, and ways to put calls in a known order.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use millpond_sqlite::rusqlite::types::FromSql;
use millpond_sqlite::rusqlite::{self, Connection};
use millpond_sqlite::{Builder, Error, ErrorKind, Pool, Result};
use parking_lot::{Condvar, Mutex};
use tempfile::TempDir;

/// Far longer than anything takes, even on a busy machine.
pub(crate) const AGES: Duration = Duration::from_secs(20);
pub(crate) const TABLE: &str = "CREATE TABLE t (n INTEGER UNIQUE)";
pub(crate) const ENDLESS: &str =
    "WITH RECURSIVE up(n) AS (SELECT 1000 UNION ALL SELECT n + 1 FROM up) SELECT max(n) FROM up";
/// Long enough for the progress handler to be asked many times.
pub(crate) const LONG: &str = "WITH RECURSIVE up(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM up LIMIT 5000) \
     SELECT max(n) FROM up";

pub(crate) struct Db {
    pool: Pool,
    pub(crate) path: PathBuf,
    pub(crate) folder: TempDir,
}

impl Db {
    pub(crate) async fn new() -> Self {
        Self::with(|builder| builder).await
    }

    /// A pool on a new file that holds the table `t`.
    pub(crate) async fn with(configure: impl FnOnce(Builder) -> Builder) -> Self {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("test.db");
        let pool = configure(Pool::builder(&path)).open().await.unwrap();
        pool.write(sql(TABLE)).await.unwrap();
        Self { pool, path, folder }
    }

    /// A write that will join the batch before it, since the pool has seen its kind run quickly.
    pub(crate) async fn joining<T: Send + 'static, F: Closure<T>>(
        &self,
        closure: F,
    ) -> impl Future<Output = Result<T>> + Send + use<T, F> {
        let write = |closure: Option<F>| {
            self.write(move |tx| closure.ok_or(rusqlite::Error::InvalidQuery)?(tx))
        };
        assert!(write(None).await.is_err());
        write(Some(closure))
    }

    /// A connection that is not the pool's.
    pub(crate) fn outsider(&self) -> Connection {
        Connection::open(&self.path).unwrap()
    }

    /// The rows of `t`, as an outsider sees them.
    pub(crate) fn stored(&self) -> Vec<i64> {
        rows(&self.outsider()).unwrap()
    }

    pub(crate) fn files(&self) -> Vec<String> {
        let files = std::fs::read_dir(self.folder.path()).unwrap();
        let name = |file: std::fs::DirEntry| file.file_name().into_string().unwrap();
        files.map(|file| name(file.unwrap())).collect()
    }
}

impl Deref for Db {
    type Target = Pool;

    fn deref(&self) -> &Pool {
        &self.pool
    }
}

pub(crate) trait Closure<T>:
    Fn(&Connection) -> rusqlite::Result<T> + Clone + Send + 'static
{
}
impl<T, F: Fn(&Connection) -> rusqlite::Result<T> + Clone + Send + 'static> Closure<T> for F {}

pub(crate) fn sql(text: &'static str) -> impl Closure<()> {
    move |c: &Connection| c.execute_batch(text)
}

pub(crate) fn value<T: FromSql>(query: &'static str) -> impl Closure<T> {
    move |c: &Connection| c.query_row(query, [], |row| row.get(0))
}

pub(crate) fn insert(n: i64) -> impl Closure<()> {
    move |c: &Connection| c.execute("INSERT INTO t VALUES (?)", [n]).map(drop)
}

pub(crate) fn rows(connection: &Connection) -> rusqlite::Result<Vec<i64>> {
    let mut select = connection.prepare("SELECT n FROM t ORDER BY n")?;
    select.query_map([], |row| row.get(0))?.collect()
}

pub(crate) fn attach(
    file: &Path,
    name: &'static str,
) -> impl Fn(&mut Connection) -> rusqlite::Result<()> + use<> {
    let file = file.to_str().unwrap().to_owned();
    move |c| c.execute("ATTACH ? AS ?", [&file, name]).map(drop)
}

/// Counts the runs of a closure.
#[derive(Default)]
pub(crate) struct Runs(Arc<AtomicUsize>);

impl Runs {
    pub(crate) fn count<T, F: Closure<T>>(&self, closure: F) -> impl Closure<T> + use<T, F> {
        let runs = Arc::clone(&self.0);
        move |c: &Connection| {
            runs.fetch_add(1, Ordering::SeqCst);
            closure(c)
        }
    }

    pub(crate) fn get(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }
}

pub(crate) type Started<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// Polls a call once, which gives it its place in the queue.
pub(crate) fn start<T: Send + 'static>(
    call: impl Future<Output = T> + Send + 'static,
) -> Started<T> {
    let mut call = Box::pin(call);
    match call.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        std::task::Poll::Ready(output) => Box::pin(std::future::ready(output)),
        std::task::Poll::Pending => call,
    }
}

/// Queues calls behind a lease, so that they reach the writer together and in order.
pub(crate) async fn together<T>(pool: &Pool, queue: impl FnOnce() -> T) -> T {
    let _lease = pool.acquire().await.unwrap();
    queue()
}

pub(crate) async fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < AGES, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

/// A flag that closures raise and wait for.
#[derive(Clone, Default)]
pub(crate) struct Signal(Arc<(Mutex<bool>, Condvar)>);

impl Signal {
    pub(crate) fn raise(&self) {
        *self.0.0.lock() = true;
        self.0.1.notify_all();
    }

    pub(crate) fn wait(&self) {
        let (raised, changed) = &*self.0;
        let waited = changed.wait_while_for(&mut raised.lock(), |raised| !*raised, AGES);
        assert!(!waited.timed_out(), "the signal never came");
    }

    pub(crate) async fn raised(&self) {
        until("the signal", || *self.0.0.lock()).await;
    }
}

/// Stops a closure in mid-run until the test lets it go on.
#[derive(Clone, Default)]
pub(crate) struct Pause {
    pub(crate) reached: Signal,
    pub(crate) resume: Signal,
}

impl Pause {
    pub(crate) fn after<T, F: Closure<T>>(&self, closure: F) -> impl Closure<T> + use<T, F> {
        let pause = self.clone();
        move |c: &Connection| {
            let result = closure(c);
            pause.reached.raise();
            pause.resume.wait();
            result
        }
    }
}

#[track_caller]
pub(crate) fn fails<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, words: &str) -> Error {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(words), "{error}");
    error
}
