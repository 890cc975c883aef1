//! What the suite asks of every backend.

use std::time::Duration;

use millpond_core::{Error, Health, Settings, Stats};

/// The outcome of a call, whatever the driver.
pub type Result<T> = std::result::Result<T, Error>;

/// A result set, as text.
pub type Rows = Vec<Vec<String>>;

/// A backend's pool.
pub trait Subject: Clone + Send + Sync + 'static {
    /// An exclusive connection.
    type Lease: Lease;
    /// Where the database is.
    type Site: Site;

    /// Makes a fresh database.
    fn site() -> impl Future<Output = Self::Site>;
    /// Opens a pool, and waits for its first connections.
    fn open(url: &str, settings: Settings) -> impl Future<Output = Result<Self>> + Send;
    /// How many leases can be out at once in a pool of this size.
    fn leases(max_size: usize) -> usize {
        max_size
    }
    /// Runs a write on the pool itself.
    fn execute(&self, sql: &str) -> impl Future<Output = Result<()>> + Send;

    // `pool_methods!` writes the rest.
    #[track_caller]
    fn acquire(&self) -> impl Future<Output = Result<Self::Lease>> + Send;
    fn stats(&self) -> Stats;
    fn health(&self) -> impl Future<Output = Health> + Send;
    fn resize(&self, max_size: usize);
    fn retire_all(&self);
    fn close(&self, deadline: Duration) -> impl Future<Output = Result<()>> + Send;
}

/// A backend's lease.
pub trait Lease: Send + 'static {
    /// Runs one statement on the driver's own connection.
    fn raw(&mut self, sql: &str) -> impl Future<Output = Result<Rows>> + Send;
    fn discard(self);
}

/// A database, seen from outside the pool.
pub trait Site {
    fn url(&self) -> String;
    /// Creates and fills tables.
    fn create(&self, sql: &str) -> impl Future<Output = ()>;
    /// The first column of a query.
    fn ints(&self, sql: &str) -> impl Future<Output = Vec<i64>>;
    /// Whether no transaction is open.
    fn is_out_of_transaction(&self) -> impl Future<Output = bool>;
    /// How many sessions the server sees, if there is one.
    fn session_count(&self) -> impl Future<Output = Option<usize>>;
    /// Makes the lease's connection unusable, and gives it back.
    fn ruin(&self, lease: impl Lease) -> impl Future<Output = ()>;
}

/// Writes the methods of [`Subject`] that every backend's pool has under the same name, for a
/// newtype over the pool. The argument wraps a lease.
#[macro_export]
macro_rules! pool_methods {
    ($lease:path) => {
        #[track_caller]
        fn acquire(&self) -> impl Future<Output = $crate::Result<Self::Lease>> + Send {
            let acquire = self.0.acquire();
            async move { acquire.await.map($lease).map_err(|error| error.cast()) }
        }

        fn stats(&self) -> millpond_core::Stats {
            self.0.stats()
        }

        async fn health(&self) -> millpond_core::Health {
            self.0.health().await
        }

        fn resize(&self, max_size: usize) {
            self.0.resize(max_size).unwrap();
        }

        fn retire_all(&self) {
            self.0.retire_all();
        }

        async fn close(&self, deadline: std::time::Duration) -> $crate::Result<()> {
            self.0.close(deadline).await.map_err(|error| error.cast())
        }
    };
}
