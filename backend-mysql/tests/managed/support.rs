use std::ops::Deref;
use std::time::Duration;

pub(crate) use millpond_conformance::assert_fails;
use millpond_conformance::server::Sandbox;
use millpond_mysql::{Builder, Pool, Target};
use millpond_testkit::{Kind, Server};

pub(crate) const INSERT: &str = "INSERT INTO t (n) VALUES (?)";

pub(crate) struct Fixture(Sandbox);

impl Deref for Fixture {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.0
    }
}

impl Fixture {
    pub(crate) async fn new() -> Self {
        Self::on(Server::shared(Kind::Mysql).await).await
    }

    pub(crate) async fn on(server: &Server) -> Self {
        Self(Sandbox::on(server).await)
    }

    pub(crate) fn target(&self) -> Target {
        Target::from(self.url()).option("ssl-mode", "DISABLED")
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
