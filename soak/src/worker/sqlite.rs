//! The bank on SQLite.

use std::panic::resume_unwind;

use millpond_sqlite::rusqlite::{self, Connection, TransactionBehavior, params_from_iter};
use millpond_sqlite::{ErrorKind, Pool};

use super::bank::{Bank, FORGERY, Result, Statement, Transfer, pool_methods};

fn run(connection: &Connection, statements: &[Statement]) -> rusqlite::Result<()> {
    statements.iter().try_for_each(|(sql, values)| {
        let mut statement = connection.prepare_cached(sql)?;
        statement.execute(params_from_iter(values)).map(drop)
    })
}

impl Bank for Pool {
    type DriverError = rusqlite::Error;
    const BEYOND_MAX_SIZE: usize = 0;

    async fn open(url: &str) -> Result<Self, Self> {
        Self::open(url).await
    }

    async fn execute(&self, statement: Statement) -> Result<(), Self> {
        self.write(move |tx| run(tx, &[statement])).await
    }

    async fn transfer(&self, transfer: Transfer) -> Result<(), Self> {
        self.write(move |tx| run(tx, &transfer.statements())).await
    }

    async fn transfer_raw(&self, transfer: Transfer) -> Result<(), Self> {
        let mut lease = self.acquire().await?;
        let work = lease.run(move |connection| {
            let tx = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            run(&tx, &transfer.statements())?;
            tx.commit()
        });
        work.await
    }

    async fn total(&self, token: i64) -> Result<(i64, i64), Self> {
        let sql = "SELECT ?, sum(balance) FROM accounts";
        self.read(move |db| db.query_row(sql, [token], |row| row.try_into()))
            .await
    }

    async fn abandon(&self) -> Result<(), Self> {
        let work = self.write(|tx| {
            tx.execute(FORGERY, [])?;
            // Unlike `panic!`, this prints nothing.
            resume_unwind(Box::new("given up"))
        });
        match work.await {
            Err(error) if error.kind() == ErrorKind::Panic => Ok(()),
            outcome => outcome,
        }
    }

    async fn litter(&self) -> Result<bool, Self> {
        let mut lease = self.acquire().await?;
        let work = lease.run(|connection| {
            let found = connection.table_exists(Some("temp"), "litter")?;
            connection.execute_batch("CREATE TEMP TABLE IF NOT EXISTS litter (n)")?;
            connection.execute_batch(&format!("BEGIN IMMEDIATE; {FORGERY}"))?;
            Ok(found)
        });
        work.await
    }

    pool_methods!();
}
