//! The bank on MySQL and MariaDB.

use millpond_mysql::Pool;
use millpond_mysql::mysql_async::{self, TxOpts, prelude::Queryable};

use super::bank::{Bank, FORGERY, Result, Statement, Transfer, pool_methods};

fn with_question_marks(sql: &str) -> String {
    (1..=4).fold(sql.to_owned(), |sql, n| sql.replace(&format!("${n}"), "?"))
}

impl Bank for Pool {
    type DriverError = mysql_async::Error;
    /// The spare, for cancels and inquiries.
    const BEYOND_MAX_SIZE: usize = 1;

    async fn open(url: &str) -> Result<Self, Self> {
        Self::connect(url).await
    }

    async fn execute(&self, (sql, values): Statement) -> Result<(), Self> {
        let done = self.exec_drop(with_question_marks(sql), values).await;
        done.map(drop)
    }

    async fn transfer(&self, transfer: Transfer) -> Result<(), Self> {
        self.transaction(async move |tx| {
            for (sql, values) in transfer.statements() {
                tx.exec_drop(with_question_marks(sql), values).await?;
            }
            Ok(())
        })
        .await
    }

    async fn transfer_raw(&self, transfer: Transfer) -> Result<(), Self> {
        let mut lease = self.acquire().await?;
        let mut tx = lease.raw().start_transaction(TxOpts::new()).await?;
        for (sql, values) in transfer.statements() {
            tx.exec_drop(with_question_marks(sql), values).await?;
        }
        Ok(tx.commit().await?)
    }

    async fn total(&self, token: i64) -> Result<(i64, i64), Self> {
        let sql = "SELECT ?, sum(balance) FROM accounts";
        let row = self.read().exec_first(sql, (token,)).await?;
        Ok(row.expect("a sum gives a row"))
    }

    async fn abandon(&self) -> Result<(), Self> {
        self.begin().await?.exec_drop(FORGERY, ()).await.map(drop)
    }

    async fn litter(&self) -> Result<bool, Self> {
        let mut lease = self.acquire().await?;
        let conn = lease.raw();
        let found = conn.query_first("SELECT @litter IS NOT NULL").await?;
        for sql in ["SET @litter = 1", "BEGIN", FORGERY] {
            conn.query_drop(sql).await?;
        }
        Ok(found != Some(false))
    }

    pool_methods!();
}
