//! Each pool behind one interface: the same SQLite build, WAL, `synchronous=FULL` and cached
//! statements.

use std::borrow::Cow;
use std::path::Path;

use deadpool_sqlite::{Hook, Runtime};
use futures_util::{StreamExt, stream};
use millpond_sqlite::rusqlite::{self, Connection};
use r2d2_sqlite::SqliteConnectionManager;
use sqlx::sqlite::{SqliteConnectOptions, SqlitePoolOptions, SqliteSynchronous};
use tokio::task::spawn_blocking;

const DURABLE: &str = "PRAGMA synchronous = FULL";
const ALL: &str = "SELECT n FROM history";
const INSERT: &str = "INSERT INTO events (n) VALUES (?)";

pub trait Pool: Send + Sync + 'static {
    async fn open(path: &Path, size: usize) -> Self;
    /// Runs a query that takes one integer and gives one.
    fn select(&self, sql: Cow<'static, str>, n: i64) -> impl Future<Output = i64> + Send;
    fn select_all(&self) -> impl Future<Output = Vec<i64>> + Send;
    fn insert(&self, n: i64) -> impl Future<Output = ()> + Send;

    /// As `select`, but it prepares the statement each time, as `Connection::query_row` does.
    fn select_unprepared(&self, sql: &'static str, n: i64) -> impl Future<Output = i64> + Send;

    /// Counts the rows of the long table as they arrive, with a bounded number in memory.
    fn stream_all(&self) -> impl Future<Output = usize> + Send;

    /// For the peers, every write is one that never runs again, on a connection that is leased.
    fn insert_once(&self, n: i64) -> impl Future<Output = ()> + Send {
        self.insert(n)
    }

    fn insert_on_lease(&self, n: i64) -> impl Future<Output = ()> + Send {
        self.insert(n)
    }
}

pub fn select(connection: &Connection, sql: &str, n: i64) -> rusqlite::Result<i64> {
    connection
        .prepare_cached(sql)?
        .query_row([n], |row| row.get(0))
}

fn select_all(connection: &Connection) -> rusqlite::Result<Vec<i64>> {
    let mut select = connection.prepare_cached(ALL)?;
    select.query_map([], |row| row.get(0))?.collect()
}

pub fn insert(connection: &Connection, n: i64) -> rusqlite::Result<()> {
    connection.prepare_cached(INSERT)?.execute([n]).map(drop)
}

fn select_unprepared(connection: &Connection, sql: &str, n: i64) -> rusqlite::Result<i64> {
    connection.query_row(sql, [n], |row| row.get(0))
}

/// What a stream takes on a pool that has none: a channel, here of chunks, which is the fastest way.
fn channel() -> (
    impl FnOnce(&Connection) + Send,
    impl Future<Output = usize> + Send,
) {
    let (sender, mut chunks) = tokio::sync::mpsc::channel::<Vec<i64>>(16);
    let produce = move |connection: &Connection| {
        let mut select = connection.prepare_cached(ALL).unwrap();
        let mut rows = select.query_map([], |row| row.get(0)).unwrap().peekable();
        while rows.peek().is_some() {
            let chunk = rows.by_ref().take(1024).map(Result::unwrap).collect();
            sender.blocking_send(chunk).unwrap();
        }
    };
    let chunks = stream::poll_fn(move |cx| chunks.poll_recv(cx));
    (produce, chunks.flat_map(stream::iter).count())
}

pub type Millpond = millpond_sqlite::Pool;

impl Pool for Millpond {
    async fn open(path: &Path, size: usize) -> Self {
        Self::builder(path).max_size(size).open().await.unwrap()
    }

    async fn select(&self, sql: Cow<'static, str>, n: i64) -> i64 {
        self.read(move |c| select(c, &sql, n)).await.unwrap()
    }

    async fn select_all(&self) -> Vec<i64> {
        self.read(select_all).await.unwrap()
    }

    async fn insert(&self, n: i64) {
        self.write(move |tx| insert(tx, n)).await.unwrap();
    }

    async fn select_unprepared(&self, sql: &'static str, n: i64) -> i64 {
        self.read(move |c| select_unprepared(c, sql, n))
            .await
            .unwrap()
    }

    async fn stream_all(&self) -> usize {
        let rows = self.query_stream(ALL, (), |row| row.get::<_, i64>(0));
        rows.await.unwrap().map(Result::unwrap).count().await
    }

    async fn insert_once(&self, n: i64) {
        self.write_once(move |tx| insert(tx, n)).await.unwrap();
    }

    async fn insert_on_lease(&self, n: i64) {
        let mut lease = self.acquire().await.unwrap();
        lease.run(move |c| insert(c, n)).await.unwrap();
    }
}

pub type Deadpool = deadpool_sqlite::Pool;

impl Pool for Deadpool {
    async fn open(path: &Path, size: usize) -> Self {
        let durable = Hook::sync_fn(|connection, _| {
            connection.lock().unwrap().execute_batch(DURABLE).unwrap();
            Ok(())
        });
        let builder = deadpool_sqlite::Config::new(path).builder(Runtime::Tokio1);
        let builder = builder.unwrap().max_size(size).post_create(durable);
        builder.build().unwrap()
    }

    async fn select(&self, sql: Cow<'static, str>, n: i64) -> i64 {
        let connection = self.get().await.unwrap();
        let result = connection.interact(move |c| select(c, &sql, n)).await;
        result.unwrap().unwrap()
    }

    async fn select_all(&self) -> Vec<i64> {
        let connection = self.get().await.unwrap();
        connection
            .interact(|c| select_all(c))
            .await
            .unwrap()
            .unwrap()
    }

    async fn insert(&self, n: i64) {
        let connection = self.get().await.unwrap();
        let result = connection.interact(move |c| insert(c, n)).await;
        result.unwrap().unwrap();
    }

    async fn select_unprepared(&self, sql: &'static str, n: i64) -> i64 {
        let connection = self.get().await.unwrap();
        let result = connection
            .interact(move |c| select_unprepared(c, sql, n))
            .await;
        result.unwrap().unwrap()
    }

    async fn stream_all(&self) -> usize {
        let (connection, (produce, count)) = (self.get().await.unwrap(), channel());
        tokio::join!(connection.interact(|c| produce(c)), count).1
    }
}

pub type Sqlx = sqlx::SqlitePool;

impl Pool for Sqlx {
    async fn open(path: &Path, size: usize) -> Self {
        let options = SqliteConnectOptions::new().filename(path);
        let options = options.synchronous(SqliteSynchronous::Full);
        let pool = SqlitePoolOptions::new().max_connections(size as u32);
        pool.connect_with(options).await.unwrap()
    }

    async fn select(&self, sql: Cow<'static, str>, n: i64) -> i64 {
        sqlx::query_scalar(sqlx::AssertSqlSafe(sql))
            .bind(n)
            .fetch_one(self)
            .await
            .unwrap()
    }

    async fn select_all(&self) -> Vec<i64> {
        sqlx::query_scalar(ALL).fetch_all(self).await.unwrap()
    }

    async fn insert(&self, n: i64) {
        sqlx::query(INSERT).bind(n).execute(self).await.unwrap();
    }

    async fn select_unprepared(&self, sql: &'static str, n: i64) -> i64 {
        let query = sqlx::query_scalar(sql).persistent(false).bind(n);
        query.fetch_one(self).await.unwrap()
    }

    async fn stream_all(&self) -> usize {
        let rows = sqlx::query_scalar::<_, i64>(ALL).fetch(self);
        rows.map(Result::unwrap).count().await
    }
}

pub type R2d2 = r2d2::Pool<SqliteConnectionManager>;

impl Pool for R2d2 {
    async fn open(path: &Path, size: usize) -> Self {
        let manager = SqliteConnectionManager::file(path).with_init(|c| c.execute_batch(DURABLE));
        Self::builder()
            .max_size(size as u32)
            .build(manager)
            .unwrap()
    }

    async fn select(&self, sql: Cow<'static, str>, n: i64) -> i64 {
        let pool = self.clone();
        let result = spawn_blocking(move || select(&pool.get().unwrap(), &sql, n));
        result.await.unwrap().unwrap()
    }

    async fn select_all(&self) -> Vec<i64> {
        let pool = self.clone();
        let result = spawn_blocking(move || select_all(&pool.get().unwrap()));
        result.await.unwrap().unwrap()
    }

    async fn insert(&self, n: i64) {
        let pool = self.clone();
        let result = spawn_blocking(move || insert(&pool.get().unwrap(), n));
        result.await.unwrap().unwrap();
    }

    async fn select_unprepared(&self, sql: &'static str, n: i64) -> i64 {
        let pool = self.clone();
        let result = spawn_blocking(move || select_unprepared(&pool.get().unwrap(), sql, n));
        result.await.unwrap().unwrap()
    }

    async fn stream_all(&self) -> usize {
        let (pool, (produce, count)) = (self.clone(), channel());
        spawn_blocking(move || produce(&pool.get().unwrap()));
        count.await
    }
}
