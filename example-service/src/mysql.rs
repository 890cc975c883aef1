//! The bank on MySQL or MariaDB.

mod service;

use millpond_mysql as millpond;
use millpond_mysql::{Error, Isolation, Pool, Settings};

use crate::service::Transfer;

const TABLE: &str =
    "CREATE TABLE IF NOT EXISTS accounts (id int PRIMARY KEY, balance bigint NOT NULL)";
const BALANCE: &str = "SELECT balance FROM accounts WHERE id = ?";
const ADD: &str = "UPDATE accounts SET balance = balance + ? WHERE id = ?";

fn main() -> anyhow::Result<()> {
    service::run()
}

async fn connect(url: &str, settings: Settings) -> Result<Pool, Error> {
    Pool::builder(url).settings(settings).connect().await // pool
}

async fn create_accounts(db: &Pool) -> Result<(), Error> {
    let rows = "INSERT IGNORE INTO accounts VALUES (1, 1000), (2, 1000), (3, 1000)";
    db.query_drop(TABLE).await?;
    db.query_drop(rows).await.map(drop)
}

async fn balance(db: &Pool, id: i32) -> Result<Option<i64>, Error> {
    db.read().exec_first(BALANCE, (id,)).await
}

/// Transfers that touch the same account conflict, and the pool runs the loser again.
async fn transfer(db: &Pool, transfer: Transfer) -> Result<bool, Error> {
    db.transaction_with(Isolation::Serializable, async move |tx| {
        let from = tx.exec_first(BALANCE, (transfer.from,)).await?;
        let to = tx.exec_first(BALANCE, (transfer.to,)).await?;
        let changes = transfer.changes(from, to);
        for (id, change) in changes.into_iter().flatten() {
            tx.exec_drop(ADD, (change, id)).await?;
        }
        Ok(changes.is_some())
    })
    .await
}
