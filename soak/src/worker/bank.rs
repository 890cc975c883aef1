//! What the callers ask of a backend.

use std::time::Duration;

use millpond_core::{Error, Stats};

use crate::protocol::ACCOUNTS;

/// Creates money, so it must never be committed.
pub(super) const FORGERY: &str = "UPDATE accounts SET balance = balance + 1000000 WHERE id = 0";

/// A statement with `$n` placeholders, in order, and its parameters.
pub(super) type Statement = (&'static str, Vec<i64>);

#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub(super) id: i64,
    payer: i64,
    payee: i64,
    amount: i64,
}

impl Transfer {
    pub(super) fn random(id: i64) -> Self {
        Self {
            id,
            payer: fastrand::i64(0..ACCOUNTS),
            payee: fastrand::i64(0..ACCOUNTS),
            amount: fastrand::i64(1..100),
        }
    }

    /// In no order of accounts, so that transactions sometimes deadlock.
    pub(super) fn statements(self) -> [Statement; 3] {
        let add = "UPDATE accounts SET balance = balance + $1 WHERE id = $2";
        [
            (add, vec![-self.amount, self.payer]),
            self.record(),
            (add, vec![self.amount, self.payee]),
        ]
    }

    /// A transfer of nothing, which is complete in one statement.
    pub(super) fn of_nothing(self) -> Statement {
        Self { amount: 0, ..self }.record()
    }

    fn record(self) -> Statement {
        (
            "INSERT INTO transfers VALUES ($1, $2, $3, $4)",
            vec![self.id, self.payer, self.payee, self.amount],
        )
    }
}

/// The driver's error type is kept up to the caller, so that `?` works on raw calls too.
pub(super) type Result<T, B> = std::result::Result<T, Error<<B as Bank>::DriverError>>;

pub(super) trait Bank: Clone + Send + Sync + 'static {
    type DriverError: 'static;
    /// The connections that the pool may have open beyond the `max_size` in its statistics.
    const BEYOND_MAX_SIZE: usize;

    /// Opens a pool with the default settings.
    async fn open(url: &str) -> Result<Self, Self>;
    /// Runs one statement on the pool itself.
    fn execute(&self, statement: Statement) -> impl Future<Output = Result<(), Self>> + Send;
    /// Makes a transfer in the closure form of a transaction.
    fn transfer(&self, transfer: Transfer) -> impl Future<Output = Result<(), Self>> + Send;
    /// Makes a transfer with the driver's own transaction, on a lease.
    fn transfer_raw(&self, transfer: Transfer) -> impl Future<Output = Result<(), Self>> + Send;
    /// Selects `token` and the sum of all balances, through `read`.
    fn total(&self, token: i64) -> impl Future<Output = Result<(i64, i64), Self>> + Send;
    /// Runs [`FORGERY`] in one of the pool's transactions, and gives that up.
    fn abandon(&self) -> impl Future<Output = Result<(), Self>> + Send;
    /// Leaves session state and an open [`FORGERY`] on a lease. Says whether it found such state.
    fn litter(&self) -> impl Future<Output = Result<bool, Self>> + Send;

    // `pool_methods!` writes the rest.
    fn stats(&self) -> Stats;
    fn retire_all(&self);
    async fn close(&self, limit: Duration) -> Result<(), Self>;
}

macro_rules! pool_methods {
    () => {
        fn stats(&self) -> millpond_core::Stats {
            self.stats()
        }

        fn retire_all(&self) {
            self.retire_all();
        }

        async fn close(&self, limit: std::time::Duration) -> Result<(), Self> {
            self.close(limit).await
        }
    };
}
pub(super) use pool_methods;
