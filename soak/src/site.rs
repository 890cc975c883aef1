//! The database, reached without the pool.

use millpond_sqlite::rusqlite::Connection;
use millpond_testkit::{Kind, Relay, Server};
use tempfile::TempDir;

use crate::ledger::Books;
use crate::protocol::{ACCOUNTS, Backend, OPENING_BALANCE};

pub(crate) enum Site {
    File(TempDir),
    Server(Box<Server>, Relay),
}

impl Site {
    pub(crate) async fn create(backend: Backend) -> Self {
        let accounts: Vec<_> = (0..ACCOUNTS)
            .map(|id| format!("({id}, {OPENING_BALANCE})"))
            .collect();
        // Transfers have no key, so that one made twice would show.
        let schema = format!(
            "CREATE TABLE accounts (id bigint PRIMARY KEY, balance bigint);
             CREATE TABLE transfers (id bigint, payer bigint, payee bigint, amount bigint);
             INSERT INTO accounts VALUES {}",
            accounts.join(", ")
        );
        let kind = match backend {
            Backend::Postgres => Kind::Postgres,
            Backend::Mysql => Kind::Mysql,
            Backend::Sqlite => {
                let site = Self::File(TempDir::new().expect("create a temporary folder"));
                site.open_file().execute_batch(&schema).expect("a schema");
                return site;
            }
        };
        let server = Server::start(kind).await;
        server.admin().execute_as_owner(&schema).await;
        let relay = Relay::to(server.addr());
        Self::Server(Box::new(server), relay)
    }

    pub(crate) fn url(&self) -> String {
        match self {
            Self::File(folder) => folder.path().join("bank.db").display().to_string(),
            Self::Server(server, relay) => server.account().url_via(relay.addr()),
        }
    }

    pub(crate) fn version(&self) -> String {
        match self {
            Self::File(_) => format!("SQLite {}", millpond_sqlite::rusqlite::version()),
            Self::Server(server, _) => server.version().to_owned(),
        }
    }

    pub(crate) fn open_file(&self) -> Connection {
        Connection::open(self.url()).expect("open the database")
    }

    pub(crate) async fn books(&self) -> Books {
        let sum = |side| {
            format!("SELECT {side} AS id, sum(amount) AS amount FROM transfers GROUP BY {side}")
        };
        let unexplained = format!(
            "SELECT balance - {OPENING_BALANCE} + coalesce(paid.amount, 0) - coalesce(got.amount, 0)
             FROM accounts LEFT JOIN ({}) paid USING (id) LEFT JOIN ({}) got USING (id)",
            sum("payer"),
            sum("payee")
        );
        Books {
            money: self.ints("SELECT sum(balance) FROM accounts").await[0],
            unexplained: self.ints(&unexplained).await,
            transfers: self.ints("SELECT id FROM transfers").await,
        }
    }

    async fn ints(&self, sql: &str) -> Vec<i64> {
        if let Self::Server(server, _) = self {
            return server.admin().ints(sql).await;
        }
        let connection = self.open_file();
        let mut statement = connection.prepare(sql).expect("a valid query");
        let rows = statement.query_map([], |row| row.get(0));
        rows.and_then(Iterator::collect).expect("read the books")
    }
}
