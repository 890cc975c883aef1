//! The bank on PostgreSQL.

mod service;

use millpond_postgres as millpond;
use millpond_postgres::{Error, Isolation, Pool, Settings};

use crate::service::Transfer;

const TABLE: &str =
    "CREATE TABLE IF NOT EXISTS accounts (id int PRIMARY KEY, balance bigint NOT NULL)";
const BALANCE: &str = "SELECT balance FROM accounts WHERE id = $1";
const ADD: &str = "UPDATE accounts SET balance = balance + $1 WHERE id = $2";

fn main() -> anyhow::Result<()> {
    service::run()
}

async fn connect(url: &str, settings: Settings) -> Result<Pool, Error> {
    Pool::builder(url).settings(settings).connect().await // pool
}

async fn create_accounts(db: &Pool) -> Result<(), Error> {
    let rows = "INSERT INTO accounts VALUES (1, 1000), (2, 1000), (3, 1000) ON CONFLICT DO NOTHING";
    db.execute(TABLE, &[]).await?;
    db.execute(rows, &[]).await.map(drop)
}

async fn balance(db: &Pool, id: i32) -> Result<Option<i64>, Error> {
    let row = db.read().query_opt(BALANCE, &[&id]).await?;
    Ok(row.map(|row| row.get(0)))
}

/// Transfers that touch the same account conflict, and the pool runs the loser again.
async fn transfer(db: &Pool, transfer: Transfer) -> Result<bool, Error> {
    db.transaction_with(Isolation::Serializable, async move |tx| {
        let from = tx.query_opt(BALANCE, &[&transfer.from]).await?;
        let to = tx.query_opt(BALANCE, &[&transfer.to]).await?;
        let changes = transfer.changes(from.map(|row| row.get(0)), to.map(|row| row.get(0)));
        for (id, change) in changes.into_iter().flatten() {
            tx.execute(ADD, &[&change, &id]).await?;
        }
        Ok(changes.is_some())
    })
    .await
}
