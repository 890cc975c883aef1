//! The contenders, each used as its manual shows. Only the size is set.

use std::any::Any;

use async_trait::async_trait;
use futures_util::future::LocalBoxFuture;
use millpond_mysql::mysql_async::{self, prelude::Queryable};
use millpond_postgres::tokio_postgres::NoTls;
use sqlx::AssertSqlSafe;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
type Opening = LocalBoxFuture<'static, Result<Box<dyn Pool>>>;
type Bb8 = bb8::Pool<bb8_postgres::PostgresConnectionManager<NoTls>>;

#[async_trait(?Send)]
pub trait Pool {
    /// Runs one prepared statement.
    async fn execute(&self, sql: &str) -> Result<()>;
    /// Runs one in the library's own kind of transaction.
    async fn transaction(&self, sql: &str) -> Result<()>;
    /// Takes a connection and runs these as text, straight on the driver. Dropping gives it back.
    async fn hold(&self, statements: &[&str]) -> Result<Box<dyn Any>>;
}

#[derive(Clone, Copy)]
pub struct Contender {
    pub name: &'static str,
    /// Takes a URL and a size.
    pub open: fn(String, u32) -> Opening,
}

macro_rules! contender {
    ($name:literal, |$url:ident, $size:ident| $open:expr) => {
        Contender {
            name: $name,
            open: |$url, $size| Box::pin(async move { Ok(Box::new($open) as Box<dyn Pool>) }),
        }
    };
}

pub const POSTGRES: &[Contender] = &[
    contender!("Millpond, PostgreSQL", |url, size| {
        let builder = millpond_postgres::Pool::builder(url);
        builder.max_size(size as usize).connect().await?
    }),
    contender!("deadpool", |url, size| {
        let manager = deadpool_postgres::Manager::new(url.parse()?, NoTls);
        let builder = deadpool_postgres::Pool::builder(manager);
        builder.max_size(size as usize).build()?
    }),
    contender!("bb8", |url, size| {
        let manager = bb8_postgres::PostgresConnectionManager::new(url.parse()?, NoTls);
        Bb8::builder().max_size(size).build(manager).await?
    }),
    contender!("sqlx, PostgreSQL", |url, size| {
        let options = sqlx::postgres::PgPoolOptions::new();
        options.max_connections(size).connect(&url).await?
    }),
];

pub const MYSQL: &[Contender] = &[
    contender!("Millpond, MySQL", |url, size| {
        let builder = millpond_mysql::Pool::builder(url);
        builder.max_size(size as usize).connect().await?
    }),
    contender!("mysql_async", |url, size| {
        // On loopback it would move to the unix socket, and so escape the relay.
        let url = format!("{url}?prefer_socket=false&pool_min={size}&pool_max={size}");
        mysql_async::Pool::from_url(url)?
    }),
    contender!("sqlx, MySQL", |url, size| {
        let options = sqlx::mysql::MySqlPoolOptions::new();
        options.max_connections(size).connect(&url).await?
    }),
];

/// Implements [`Pool`], given the steps that differ.
macro_rules! pool {
    (
        $type:ty, |$pool:ident, $connection:ident, $tx:ident, $sql:ident|
        execute: $execute:expr,
        acquire: $acquire:expr,
        text: $text:expr,
        begin: $begin:expr,
        inside: $inside:expr $(,)?
    ) => {
        #[async_trait(?Send)]
        #[allow(unused_mut, reason = "only some drivers need `&mut`")]
        impl Pool for $type {
            async fn execute(&self, $sql: &str) -> Result<()> {
                let $pool = self;
                $execute.await?;
                Ok(())
            }

            async fn transaction(&self, $sql: &str) -> Result<()> {
                let $pool = self;
                let mut $connection = $acquire.await?;
                let mut $tx = $begin.await?;
                $inside.await?;
                Ok($tx.commit().await?)
            }

            async fn hold(&self, statements: &[&str]) -> Result<Box<dyn Any>> {
                let $pool = self;
                let mut $connection = $acquire.await?;
                for &$sql in statements {
                    $text.await?;
                }
                Ok(Box::new($connection))
            }
        }
    };
}

pool!(millpond_postgres::Pool, |pool, lease, tx, sql|
    execute: pool.execute(sql, &[]),
    acquire: pool.acquire(),
    text: lease.raw().batch_execute(sql),
    begin: lease.begin(),
    inside: tx.execute(sql, &[]),
);

pool!(deadpool_postgres::Pool, |pool, client, tx, sql|
    execute: pool.get().await?.execute(sql, &[]),
    acquire: pool.get(),
    text: client.batch_execute(sql),
    begin: client.transaction(),
    inside: tx.execute(sql, &[]),
);

pool!(Bb8, |pool, client, tx, sql|
    execute: pool.get().await?.execute(sql, &[]),
    acquire: pool.get_owned(),
    text: client.batch_execute(sql),
    begin: client.transaction(),
    inside: tx.execute(sql, &[]),
);

pool!(millpond_mysql::Pool, |pool, lease, tx, sql|
    execute: pool.exec_drop(sql, ()),
    acquire: pool.acquire(),
    text: lease.raw().query_drop(sql),
    begin: lease.begin(),
    inside: tx.exec_drop(sql, ()),
);

pool!(mysql_async::Pool, |pool, conn, tx, sql|
    execute: pool.get_conn().await?.exec_drop(sql, ()),
    acquire: pool.get_conn(),
    text: conn.query_drop(sql),
    begin: conn.start_transaction(mysql_async::TxOpts::new()),
    inside: tx.exec_drop(sql, ()),
);

macro_rules! sqlx_pool {
    ($type:ty) => {
        pool!($type, |pool, connection, tx, sql|
            execute: sqlx::query(AssertSqlSafe(sql)).execute(pool),
            acquire: pool.acquire(),
            text: sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut *connection),
            begin: sqlx::Connection::begin(&mut *connection),
            inside: sqlx::query(AssertSqlSafe(sql)).execute(&mut *tx),
        );
    };
}

sqlx_pool!(sqlx::PgPool);
sqlx_pool!(sqlx::MySqlPool);
