//! One pool's place in a case: its own database, and its own relay to the shared server.

use std::time::Duration;

use futures_util::future::try_join_all;
use millpond_testkit::{Account, Admin, Kind, Relay, Server};
use tokio::sync::Barrier;
use tokio::time::sleep;

use super::pools::{Contender, Pool};

pub const TABLE: &str = "CREATE TABLE t (n bigint)";
/// Longer than any contender's own deadline, where it has one.
pub const PATIENCE: Duration = Duration::from_secs(35);
/// Time for a pool to take a connection back, or to notice a close.
pub const REST: Duration = Duration::from_secs(1);

pub struct Trial<'a> {
    pub contender: Contender,
    pub server: &'a Server,
    pub account: Account,
    pub admin: Admin,
    pub relay: Relay,
    everyone: &'a Barrier,
}

impl<'a> Trial<'a> {
    pub async fn new(contender: Contender, server: &'a Server, everyone: &'a Barrier) -> Self {
        let account = server.new_account().await;
        let admin = server.admin_of(&account);
        admin.execute_as_owner(TABLE).await;
        Self {
            contender,
            server,
            account,
            admin,
            relay: Relay::to(server.addr()),
            everyone,
        }
    }

    /// A pool of this size, with every connection open and idle.
    pub async fn pool(&self, size: u32) -> Box<dyn Pool> {
        let url = self.account.url_via(self.relay.addr());
        let pool = (self.contender.open)(url, size).await.unwrap();
        let all = try_join_all((0..size).map(|_| pool.hold(&[])));
        drop(all.await.unwrap());
        pool
    }

    /// Waits for the other trials, and lets just one of them do this to the server.
    pub async fn together(&self, action: impl Future<Output = ()>) {
        if self.everyone.wait().await.is_leader() {
            action.await;
        }
        self.everyone.wait().await;
    }

    /// Ten idle connections, once every pool has them.
    pub async fn resting_pool(&self) -> Box<dyn Pool> {
        let pool = self.pool(10).await;
        self.together(sleep(REST)).await;
        pool
    }

    pub fn pick<T>(&self, postgres: T, mysql: T) -> T {
        match self.account.kind {
            Kind::Postgres => postgres,
            Kind::Mysql => mysql,
        }
    }
}

pub fn insert(n: i64) -> String {
    format!("INSERT INTO t VALUES ({n})")
}

pub fn seconds(time: Duration) -> String {
    format!("{:.1} s", time.as_secs_f64())
}

/// A cell of the table.
pub fn verdict(flaws: impl IntoIterator<Item = Option<String>>) -> String {
    let flaws: Vec<_> = flaws.into_iter().flatten().collect();
    if flaws.is_empty() {
        "ok".to_owned()
    } else {
        flaws.join(", ")
    }
}
