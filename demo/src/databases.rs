//! The demo's queries, as a user of each backend would write them.

use std::time::Duration;

use millpond_core::{Error, Stats};

pub(crate) type Result<T> = std::result::Result<T, Error>;

pub(crate) trait Database: Clone + Send + Sync + 'static {
    async fn open(url: &str) -> Result<Self>;
    async fn create_orders(&self) -> Result<()>;
    fn place_order(&self, id: i64) -> impl Future<Output = Result<()>> + Send;
    /// Runs a read that gives one number.
    fn number(&self, sql: &'static str) -> impl Future<Output = Result<i64>> + Send;
    fn stats(&self) -> Stats;
    async fn close(&self, limit: Duration) -> Result<()>;
}

/// No unique key, so that a write made twice would show.
const CREATE_ORDERS: &str =
    "CREATE TABLE orders (id bigint NOT NULL); CREATE INDEX by_id ON orders (id)";

/// The methods that are the same on every pool.
macro_rules! shared_methods {
    () => {
        fn stats(&self) -> Stats {
            self.stats()
        }

        async fn close(&self, limit: Duration) -> Result<()> {
            self.close(limit).await.map_err(Error::cast)
        }
    };
}

#[cfg(feature = "sqlite")]
impl Database for millpond_sqlite::Pool {
    async fn open(url: &str) -> Result<Self> {
        Self::open(url).await.map_err(Error::cast)
    }

    async fn create_orders(&self) -> Result<()> {
        self.write(|tx| tx.execute_batch(CREATE_ORDERS))
            .await
            .map_err(Error::cast)
    }

    async fn place_order(&self, id: i64) -> Result<()> {
        let written = self
            .write(move |tx| tx.execute("INSERT INTO orders VALUES (?)", [id]))
            .await;
        written.map(drop).map_err(Error::cast)
    }

    async fn number(&self, sql: &'static str) -> Result<i64> {
        self.read(move |db| db.query_row(sql, [], |row| row.get(0)))
            .await
            .map_err(Error::cast)
    }

    shared_methods!();
}

/// A URL that opens the user's SQLite file without creating it or changing its journal mode.
#[cfg(feature = "sqlite")]
pub(crate) fn read_only(target: &str) -> std::result::Result<String, &'static str> {
    let url = if std::path::Path::new(target).is_file() {
        format!(
            "file:{}",
            percent_encoding::utf8_percent_encode(target, percent_encoding::NON_ALPHANUMERIC)
        )
    } else if target.contains(':') {
        target.to_owned()
    } else {
        return Err("that is not `postgres`, `mysql`, a URL or an SQLite file");
    };
    let separator = if url.contains('?') { '&' } else { '?' };
    Ok(format!("{url}{separator}mode=ro"))
}

#[cfg(feature = "postgres")]
impl Database for millpond_postgres::Pool {
    async fn open(url: &str) -> Result<Self> {
        Self::connect(url).await.map_err(Error::cast)
    }

    async fn create_orders(&self) -> Result<()> {
        self.batch_execute(CREATE_ORDERS).await.map_err(Error::cast)
    }

    async fn place_order(&self, id: i64) -> Result<()> {
        self.execute("INSERT INTO orders VALUES ($1)", &[&id])
            .await
            .map(drop)
            .map_err(Error::cast)
    }

    async fn number(&self, sql: &'static str) -> Result<i64> {
        Ok(self
            .read()
            .query_one(sql, &[])
            .await
            .map_err(Error::cast)?
            .get(0))
    }

    shared_methods!();
}

#[cfg(feature = "mysql")]
impl Database for millpond_mysql::Pool {
    async fn open(url: &str) -> Result<Self> {
        Self::connect(url).await.map_err(Error::cast)
    }

    async fn create_orders(&self) -> Result<()> {
        self.query_drop(CREATE_ORDERS)
            .await
            .map(drop)
            .map_err(Error::cast)
    }

    async fn place_order(&self, id: i64) -> Result<()> {
        self.exec_drop("INSERT INTO orders VALUES (?)", (id,))
            .await
            .map(drop)
            .map_err(Error::cast)
    }

    async fn number(&self, sql: &'static str) -> Result<i64> {
        let number = self.read().exec_first(sql, ()).await.map_err(Error::cast)?;
        Ok(number.expect("every query of the demo gives a row"))
    }

    shared_methods!();
}
