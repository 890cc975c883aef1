//! The conformance cases that need no server.

use std::time::Duration;

use millpond_conformance::{Lease, Result, Rows, Site, Subject};
use millpond_sqlite::rusqlite::Connection;
use millpond_sqlite::{Error, Pool, Settings};
use tempfile::TempDir;

millpond_conformance::pool_cases!(Sqlite);

#[derive(Clone)]
struct Sqlite(Pool);
struct Writer(millpond_sqlite::Lease);
struct File(TempDir);

impl Subject for Sqlite {
    type Lease = Writer;
    type Site = File;

    async fn site() -> File {
        File(TempDir::new().unwrap())
    }

    async fn open(url: &str, settings: Settings) -> Result<Self> {
        Pool::builder(url)
            .settings(settings)
            .open()
            .await
            .map(Self)
            .map_err(Error::cast)
    }

    /// A lease is the one writer.
    fn leases(_: usize) -> usize {
        1
    }

    async fn execute(&self, sql: &str) -> Result<()> {
        let sql = sql.to_owned();
        self.0
            .write(move |tx| tx.execute_batch(&sql))
            .await
            .map_err(Error::cast)
    }

    millpond_conformance::pool_methods!(Writer);
}

impl Lease for Writer {
    async fn raw(&mut self, sql: &str) -> Result<Rows> {
        let sql = sql.to_owned();
        let rows = self.0.run(move |connection| {
            let mut statement = connection.prepare(&sql)?;
            statement
                .query_map([], |row| Ok(vec![row.get::<_, i64>(0)?.to_string()]))?
                .collect()
        });
        rows.await.map_err(Error::cast)
    }

    fn discard(self) {
        self.0.discard();
    }
}

impl File {
    fn connect(&self) -> Connection {
        Connection::open(self.url()).unwrap()
    }
}

impl Site for File {
    fn url(&self) -> String {
        self.0.path().join("test.db").display().to_string()
    }

    async fn create(&self, sql: &str) {
        self.connect().execute_batch(sql).unwrap();
    }

    async fn ints(&self, sql: &str) -> Vec<i64> {
        let connection = self.connect();
        let mut statement = connection.prepare(sql).unwrap();
        statement
            .query_map([], |row| row.get(0))
            .unwrap()
            .map(|n| n.unwrap())
            .collect()
    }

    async fn is_out_of_transaction(&self) -> bool {
        let connection = self.connect();
        connection.busy_timeout(Duration::ZERO).unwrap();
        connection
            .execute_batch("BEGIN IMMEDIATE; ROLLBACK")
            .is_ok()
    }

    async fn session_count(&self) -> Option<usize> {
        None
    }

    async fn ruin(&self, lease: impl Lease) {
        lease.discard();
    }
}
