use std::time::Duration;

use millpond_mysql::{Builder, Error, ErrorKind, Pool, Target};
use millpond_testkit::{Account, Admin, Kind, Relay, Server, eventually};

pub(crate) const INSERT: &str = "INSERT INTO t (n) VALUES (?)";

/// A database of one test's own, with a table `t`, reached through a relay.
pub(crate) struct Fixture {
    pub(crate) account: Account,
    pub(crate) admin: Admin,
    pub(crate) relay: Relay,
}

impl Fixture {
    pub(crate) async fn new() -> Self {
        Self::on(Server::shared(Kind::Mysql).await).await
    }

    pub(crate) async fn on(server: &Server) -> Self {
        let account = server.new_account().await;
        let admin = server.admin_of(&account);
        admin
            .execute("CREATE TABLE t (id INT AUTO_INCREMENT PRIMARY KEY, n INT UNIQUE)")
            .await;
        let relay = Relay::to(account.addr);
        Self {
            account,
            admin,
            relay,
        }
    }

    pub(crate) fn target(&self) -> Target {
        Target::from(self.account.url_via(self.relay.addr())).option("ssl-mode", "DISABLED")
    }

    /// One connection, which is checked only when it is suspect.
    pub(crate) fn builder(&self) -> Builder {
        Pool::builder(self.target())
            .max_size(1)
            .trust_window(Duration::from_secs(600))
    }

    pub(crate) async fn pool(&self) -> Pool {
        self.builder().connect().await.unwrap()
    }

    pub(crate) async fn stored(&self) -> Vec<i64> {
        self.admin.ints("SELECT n FROM t ORDER BY n").await
    }

    pub(crate) async fn is_running(&self, part: &str) -> bool {
        let sessions = self.admin.sessions().await;
        let mut running = sessions.iter().filter_map(|it| it.running.as_deref());
        running.any(|sql| sql.contains(part))
    }

    pub(crate) async fn until_stopped(&self, part: &str) {
        eventually("the statement stops", async || !self.is_running(part).await).await;
    }

    /// Drops `call` once the server is running a statement that contains `part`.
    pub(crate) async fn abandon<T>(&self, call: impl Future<Output = T>, part: &str) {
        tokio::select! {
            _ = call => panic!("the call ended by itself"),
            () = eventually("the statement runs", async || self.is_running(part).await) => {}
        }
    }

    /// Has the administrator take a lock, and gives a statement that waits for it.
    pub(crate) async fn block(&self) -> String {
        let take = format!("GET_LOCK('{}', 600)", self.account.user);
        self.admin.execute(&format!("DO {take}")).await;
        format!("SELECT 'stale' FROM DUAL WHERE {take} AND RELEASE_ALL_LOCKS()")
    }

    pub(crate) async fn unblock(&self) {
        self.admin.execute("DO RELEASE_ALL_LOCKS()").await;
        self.until_stopped("GET_LOCK").await;
    }
}

pub(crate) async fn int(db: &Pool, sql: &str) -> i64 {
    db.query_first(sql).await.unwrap().unwrap()
}

pub(crate) async fn session(db: &Pool) -> i64 {
    int(db, "SELECT CONNECTION_ID()").await
}

#[track_caller]
pub(crate) fn assert_fails<T>(result: Result<T, Error>, kind: ErrorKind, words: &str) {
    let Err(error) = result else {
        panic!("it succeeded");
    };
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "{error:?}"
    );
}
