use std::time::Duration;

use millpond_postgres::{Builder, Error, ErrorKind, Pool};
use millpond_testkit::{Account, Admin, Kind, Relay, Server, eventually};

/// A database of one test's own, with a table `t`, reached through a relay.
pub(crate) struct Fixture {
    pub(crate) server: &'static Server,
    pub(crate) account: Account,
    pub(crate) admin: Admin,
    pub(crate) relay: Relay,
}

impl Fixture {
    pub(crate) async fn new() -> Self {
        let server = Server::shared(Kind::Postgres).await;
        let account = server.new_account().await;
        let admin = server.admin_of(&account);
        let table = "CREATE TABLE t (id serial PRIMARY KEY, n int4 UNIQUE)";
        admin.execute_as_owner(table).await;
        let relay = Relay::to(account.addr);
        Self {
            server,
            account,
            admin,
            relay,
        }
    }

    /// One connection, which is checked only when it is suspect.
    pub(crate) fn builder(&self) -> Builder {
        Pool::builder(self.account.url_via(self.relay.addr()))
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

    pub(crate) async fn until_running(&self, part: &str) {
        eventually("the statement runs", async || self.is_running(part).await).await;
    }

    /// Drops `call` once the server is running a statement that contains `part`.
    pub(crate) async fn abandon<T>(&self, call: impl Future<Output = T>, part: &str) {
        tokio::select! {
            _ = call => panic!("the call ended by itself"),
            () = self.until_running(part) => {}
        }
    }
}

pub(crate) const INSERT: &str = "INSERT INTO t (n) VALUES ($1)";

pub(crate) async fn int(db: &Pool, sql: &str) -> i32 {
    db.query_one(sql, &[]).await.unwrap().get(0)
}

pub(crate) async fn pid(db: &Pool) -> i32 {
    int(db, "SELECT pg_backend_pid()").await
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
