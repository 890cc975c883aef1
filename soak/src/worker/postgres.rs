//! The bank on PostgreSQL.

use millpond_postgres::Pool;
use millpond_postgres::tokio_postgres::{self, types::ToSql};

use super::bank::{Bank, FORGERY, Result, Statement, Transfer, pool_methods};

fn params(values: &[i64]) -> Vec<&(dyn ToSql + Sync)> {
    values.iter().map(|value| value as _).collect()
}

impl Bank for Pool {
    type DriverError = tokio_postgres::Error;
    /// The spare, for cancels and inquiries.
    const BEYOND_MAX_SIZE: usize = 1;

    async fn open(url: &str) -> Result<Self, Self> {
        Self::connect(url).await
    }

    async fn execute(&self, (sql, values): Statement) -> Result<(), Self> {
        self.execute(sql, &params(&values)).await.map(drop)
    }

    async fn transfer(&self, transfer: Transfer) -> Result<(), Self> {
        self.transaction(async move |tx| {
            for (sql, values) in transfer.statements() {
                tx.execute(sql, &params(&values)).await?;
            }
            Ok(())
        })
        .await
    }

    async fn transfer_raw(&self, transfer: Transfer) -> Result<(), Self> {
        let mut lease = self.acquire().await?;
        let tx = lease.raw().transaction().await?;
        for (sql, values) in transfer.statements() {
            tx.execute(sql, &params(&values)).await?;
        }
        Ok(tx.commit().await?)
    }

    async fn total(&self, token: i64) -> Result<(i64, i64), Self> {
        let sql = "SELECT $1::bigint, sum(balance)::bigint FROM accounts";
        let row = self.read().query_one(sql, &[&token]).await?;
        Ok((row.get(0), row.get(1)))
    }

    async fn abandon(&self) -> Result<(), Self> {
        self.begin().await?.execute(FORGERY, &[]).await.map(drop)
    }

    async fn litter(&self) -> Result<bool, Self> {
        let mut lease = self.acquire().await?;
        let client = lease.raw();
        let look = "SELECT current_setting('soak.litter', true) IS NOT DISTINCT FROM 'left'";
        let found = client.query_one(look, &[]).await?.get(0);
        client.batch_execute("SET soak.litter = 'left'").await?;
        client.batch_execute(&format!("BEGIN; {FORGERY}")).await?;
        Ok(found)
    }

    pool_methods!();
}
