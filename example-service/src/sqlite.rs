//! The bank on SQLite.

mod service;

use millpond_sqlite as millpond;
use millpond_sqlite::rusqlite::OptionalExtension;
use millpond_sqlite::{Error, Pool, Settings};

use crate::service::Transfer;

const TABLE: &str =
    "CREATE TABLE IF NOT EXISTS accounts (id int PRIMARY KEY, balance bigint NOT NULL)";
const BALANCE: &str = "SELECT balance FROM accounts WHERE id = ?";
const ADD: &str = "UPDATE accounts SET balance = balance + ? WHERE id = ?";

fn main() -> anyhow::Result<()> {
    service::run()
}

async fn connect(url: &str, settings: Settings) -> Result<Pool, Error> {
    Pool::builder(url).settings(settings).open().await // pool
}

async fn create_accounts(db: &Pool) -> Result<(), Error> {
    let rows = "INSERT OR IGNORE INTO accounts VALUES (1, 1000), (2, 1000), (3, 1000)";
    db.write(move |tx| {
        tx.execute(TABLE, [])?;
        tx.execute(rows, []).map(drop)
    })
    .await
}

async fn balance(db: &Pool, id: i32) -> Result<Option<i64>, Error> {
    db.read(move |c| c.query_row(BALANCE, [id], |row| row.get(0)).optional())
        .await
}

/// Writes take turns, and those that are queued together share one commit.
async fn transfer(db: &Pool, transfer: Transfer) -> Result<bool, Error> {
    db.write(move |tx| {
        let balance = |id| tx.query_row(BALANCE, [id], |row| row.get(0)).optional();
        let changes = transfer.changes(balance(transfer.from)?, balance(transfer.to)?);
        for (id, change) in changes.into_iter().flatten() {
            tx.execute(ADD, (change, id))?;
        }
        Ok(changes.is_some())
    })
    .await
}
