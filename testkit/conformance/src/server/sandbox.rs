//! Where the backends' own tests run.

use millpond_core::Stats;
use millpond_testkit::{Account, Admin, Kind, Relay, Server, eventually};

/// A database of one test's own, with a table `t`, reached through a relay.
pub struct Sandbox {
    pub account: Account,
    pub admin: Admin,
    pub relay: Relay,
}

impl Sandbox {
    pub async fn on(server: &Server) -> Self {
        let account = server.new_account().await;
        let admin = server.admin_of(&account);
        let id = match account.kind {
            Kind::Postgres => "serial",
            Kind::Mysql => "int AUTO_INCREMENT",
        };
        let table = format!("CREATE TABLE t (id {id} PRIMARY KEY, n int UNIQUE)");
        admin.execute_as_owner(&table).await;
        Self {
            relay: Relay::to(account.addr),
            account,
            admin,
        }
    }

    pub fn url(&self) -> String {
        self.account.url_via(self.relay.addr())
    }

    pub async fn stored(&self) -> Vec<i64> {
        self.admin.ints("SELECT n FROM t ORDER BY n").await
    }

    pub async fn is_running(&self, part: &str) -> bool {
        let sessions = self.admin.sessions().await;
        let mut running = sessions.iter().filter_map(|it| it.running.as_deref());
        running.any(|sql| sql.contains(part))
    }

    pub async fn until_running(&self, part: &str) {
        eventually("the statement runs", async || self.is_running(part).await).await;
    }

    pub async fn until_stopped(&self, part: &str) {
        eventually("the statement stops", async || !self.is_running(part).await).await;
    }

    /// The round trips of `work` on a pool of one, once it is warm, and of the clean-up after it.
    pub async fn warm_cost(&self, stats: impl Fn() -> Stats, work: impl AsyncFn()) -> usize {
        let mut cost = 0;
        for _ in 0..2 {
            let before = self.relay.round_trips();
            work().await;
            eventually("it is idle", async || stats().connections.idle == 1).await;
            cost = self.relay.round_trips() - before;
        }
        cost
    }

    /// Drops `call` once the server is running a statement that contains `part`.
    pub async fn abandon<T>(&self, call: impl Future<Output = T>, part: &str) {
        tokio::select! {
            _ = call => panic!("the call ended by itself"),
            () = self.until_running(part) => {}
        }
    }
}
