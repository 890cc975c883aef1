use std::ops::Deref;
use std::time::Duration;

pub(crate) use millpond_conformance::assert_fails;
use millpond_conformance::server::Sandbox;
use millpond_postgres::{Builder, Pool};
use millpond_testkit::{Kind, Server};

pub(crate) struct Fixture {
    pub(crate) server: &'static Server,
    sandbox: Sandbox,
}

impl Deref for Fixture {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Fixture {
    pub(crate) async fn new() -> Self {
        let server = Server::shared(Kind::Postgres).await;
        let sandbox = Sandbox::on(server).await;
        Self { server, sandbox }
    }

    /// One connection, which is checked only when it is suspect.
    pub(crate) fn builder(&self) -> Builder {
        Pool::builder(self.url())
            .max_size(1)
            .trust_window(Duration::from_secs(600))
    }

    pub(crate) async fn pool(&self) -> Pool {
        self.builder().connect().await.unwrap()
    }
}

pub(crate) const INSERT: &str = "INSERT INTO t (n) VALUES ($1)";

pub(crate) async fn int(db: &Pool, sql: &str) -> i32 {
    db.query_one(sql, &[]).await.unwrap().get(0)
}

pub(crate) async fn pid(db: &Pool) -> i32 {
    int(db, "SELECT pg_backend_pid()").await
}
