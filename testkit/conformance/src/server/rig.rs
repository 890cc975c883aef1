//! A database with a relay in front of it and an administrator beside it.

use std::net::SocketAddr;
use std::sync::Arc;

use millpond_core::Settings;
use millpond_testkit::{Account, Admin, Kind, Relay, Server, ServerBuilder, eventually};
use tokio::sync::OnceCell;

use super::{Queries, ServerSubject};
use crate::pool::at_rest;
use crate::timing::busy;
use crate::{Lease, Result, Rows, Site};

pub struct Rig {
    pub(super) account: Account,
    pub(super) admin: Admin,
    pub(super) relay: Relay,
    pub(super) server: Arc<Server>,
}

impl Rig {
    /// A fresh account on the server that the cases share.
    pub async fn shared(kind: Kind) -> Self {
        static SHARED: OnceCell<Arc<Server>> = OnceCell::const_new();
        let _busy = busy().await;
        let start = async || {
            let builder = Server::builder(kind).option("max_connections", 600);
            // A reset puts Oracle's MySQL back to this default, which must never show.
            let builder = match kind {
                Kind::Postgres => builder,
                Kind::Mysql => builder.option("character-set-server", "latin1"),
            };
            Arc::new(builder.start().await)
        };
        let server = Arc::clone(SHARED.get_or_init(start).await);
        Self::new(server.new_account().await, server)
    }

    /// A server that the case may stop or change.
    pub(super) async fn private(builder: ServerBuilder) -> Self {
        let _busy = busy().await;
        let server = builder.start().await;
        Self::new(server.account(), Arc::new(server))
    }

    fn new(account: Account, server: Arc<Server>) -> Self {
        Self {
            admin: server.admin_of(&account),
            relay: Relay::to(server.addr()),
            account,
            server,
        }
    }

    /// Chooses by the kind of server.
    pub(super) fn pick<T>(&self, postgres: T, mysql: T) -> T {
        match self.account.kind {
            Kind::Postgres => postgres,
            Kind::Mysql => mysql,
        }
    }

    /// A URL without TLS, so that a relay sees one readable connection for each dial.
    pub(super) fn plain_url(&self, addr: SocketAddr) -> String {
        self.account.url_via(addr) + self.pick("?sslmode=disable", "?ssl-mode=DISABLED")
    }

    pub(super) fn relayed_url(&self) -> String {
        self.plain_url(self.relay.addr())
    }

    /// A pool at rest, connected directly by a URL without options.
    pub(super) async fn direct<S: ServerSubject>(&self, settings: Settings) -> S {
        open(&self.url(), settings).await
    }

    /// A pool at rest, connected through the relay.
    pub(super) async fn relayed<S: ServerSubject>(&self, settings: Settings) -> S {
        open(&self.relayed_url(), settings).await
    }

    /// A query that gives 0 after this many seconds. If it is cut short it fails or gives 1.
    pub(super) fn sleep(&self, seconds: f64) -> String {
        self.pick(
            format!("SELECT 0 FROM pg_sleep({seconds})"),
            format!("SELECT SLEEP({seconds})"),
        )
    }

    pub(super) fn own_id(&self) -> &'static str {
        self.pick("SELECT pg_backend_pid()", "SELECT CONNECTION_ID()")
    }

    pub(super) async fn session_ids(&self) -> Vec<i64> {
        self.admin
            .sessions()
            .await
            .iter()
            .map(|session| session.id)
            .collect()
    }

    /// The sessions that are running `sql`.
    pub(super) async fn running(&self, sql: &str) -> Vec<i64> {
        let sessions = self.admin.sessions().await;
        sessions
            .iter()
            .filter(|session| session.running.as_deref() == Some(sql))
            .map(|session| session.id)
            .collect()
    }

    /// Drives `call` until the server is running `sql`, and returns that session's id.
    pub(super) async fn until_running(
        &self,
        sql: &str,
        call: impl Future<Output = Result<Rows>>,
    ) -> i64 {
        let mut ids = Vec::new();
        let started = eventually("the query runs", async || {
            ids = self.running(sql).await;
            !ids.is_empty()
        });
        tokio::select! {
            outcome = call => panic!("`{sql}` ended early: {outcome:?}"),
            () = started => {}
        }
        ids[0]
    }

    pub(super) async fn until_out_of_transaction(&self) {
        eventually("no transaction is open", async || {
            self.is_out_of_transaction().await
        })
        .await;
    }

    /// The numbers in the table `t`, in order.
    pub(super) async fn stored(&self) -> Vec<i64> {
        self.admin.ints("SELECT n FROM t ORDER BY n").await
    }
}

impl Site for Rig {
    fn url(&self) -> String {
        self.account.url()
    }

    async fn create(&self, sql: &str) {
        self.admin.execute_as_owner(sql).await;
    }

    async fn ints(&self, sql: &str) -> Vec<i64> {
        self.admin.ints(sql).await
    }

    async fn is_out_of_transaction(&self) -> bool {
        self.admin.open_transactions().await == 0
    }

    async fn session_count(&self) -> Option<usize> {
        Some(self.admin.sessions().await.len())
    }

    async fn ruin(&self, mut lease: impl Lease) {
        let suicide = self.pick(
            "SELECT pg_terminate_backend(pg_backend_pid())",
            "KILL CONNECTION_ID()",
        );
        lease.raw(suicide).await.unwrap_err();
    }
}

/// A pool at rest.
pub(super) async fn open<S: ServerSubject>(url: &str, settings: Settings) -> S {
    let _busy = busy().await;
    let pool = S::open(url, settings).await.unwrap();
    at_rest(&pool).await;
    pool
}

/// How a statement reaches the server from a lease.
#[derive(Clone, Copy, Debug)]
pub(super) enum Path {
    Managed,
    Raw,
}

impl Path {
    pub(super) const BOTH: [Self; 2] = [Self::Managed, Self::Raw];

    pub(super) async fn run(self, lease: &mut (impl Lease + Queries), sql: &str) -> Result<Rows> {
        match self {
            Self::Managed => lease.query(sql).await,
            Self::Raw => lease.raw(sql).await,
        }
    }
}

pub(super) fn insert(n: i64) -> String {
    format!("INSERT INTO t VALUES ({n})")
}

/// The one value of a successful query.
#[track_caller]
pub(super) fn value(outcome: Result<Rows>) -> String {
    let mut rows = outcome.unwrap();
    assert!(
        rows.len() == 1 && rows[0].len() == 1,
        "not one value: {:?}",
        &rows[..rows.len().min(5)]
    );
    rows.remove(0).remove(0)
}
