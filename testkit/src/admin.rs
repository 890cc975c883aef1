//! The server's own view, through a superuser's connection.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};

use tokio::sync::Mutex;

use crate::{Account, Kind, Server, eventually};

type Rows = Vec<Vec<Option<String>>>;
type Failure = Box<dyn std::error::Error + Send + Sync>;

/// A superuser's connection to an account's database, over the server's unix socket.
///
/// It connects when first used, and again after a restart.
pub struct Admin {
    account: Account,
    socket: PathBuf,
    connection: Mutex<Option<Connection>>,
}

/// One session of an account, as the server sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Session {
    /// `pg_backend_pid()` or `CONNECTION_ID()`.
    pub id: i64,
    /// The statement that is running now.
    pub running: Option<String>,
}

impl Server {
    /// A superuser's connection to the database of [`account`](Self::account).
    pub fn admin(&self) -> Admin {
        self.admin_of(&self.account())
    }

    /// A superuser's connection to the database of `account`.
    pub fn admin_of(&self, account: &Account) -> Admin {
        Admin {
            account: account.clone(),
            socket: self.socket(),
            connection: Mutex::new(None),
        }
    }

    /// Creates another user with a database of its own.
    pub async fn new_account(&self) -> Account {
        static CREATED: AtomicU32 = AtomicU32::new(0);
        let name = format!("app{}", CREATED.fetch_add(1, Ordering::Relaxed));
        self.add_account(&name).await
    }

    /// Creates the user and the database `name`.
    pub async fn add_account(&self, name: &str) -> Account {
        let admin = self.admin();
        for statement in Account::creation(self.kind(), name) {
            admin.execute(&statement).await;
        }
        Account::new(self.kind(), self.addr(), name)
    }

    /// Turns the server read-only, and keeps its sessions.
    pub async fn demote(&self) {
        let admin = self.admin();
        if self.kind() == Kind::Mysql {
            return admin.execute("SET GLOBAL read_only = 1").await;
        }
        admin
            .execute("ALTER SYSTEM SET default_transaction_read_only = on")
            .await;
        admin.execute("SELECT pg_reload_conf()").await;
        // A new session has the setting only after every older one has been signalled.
        eventually("the server is read-only", async || {
            self.admin().text("SHOW transaction_read_only").await == "on"
        })
        .await;
    }
}

impl Admin {
    /// Runs `sql` and returns its rows as text, or the error.
    pub async fn try_rows(&self, sql: &str) -> Result<Rows, Failure> {
        let mut slot = self.connection.lock().await;
        let mut connection = slot.take();
        if let Some(old) = &mut connection
            && !old.is_alive().await
        {
            connection = None;
        }
        let mut connection = match connection {
            Some(connection) => connection,
            None => Connection::open(self).await?,
        };
        let rows = connection.rows(sql).await;
        *slot = Some(connection);
        rows
    }

    /// Runs `sql` and returns its rows as text.
    pub async fn rows(&self, sql: &str) -> Rows {
        self.try_rows(sql)
            .await
            .unwrap_or_else(|error| panic!("`{sql}` failed: {error:?}"))
    }

    /// Runs `sql`. On PostgreSQL a table made here is the superuser's: see
    /// [`execute_as_owner`](Self::execute_as_owner).
    pub async fn execute(&self, sql: &str) {
        self.rows(sql).await;
    }

    /// Runs `sql` so that the account may use whatever it creates.
    pub async fn execute_as_owner(&self, sql: &str) {
        match self.account.kind {
            Kind::Postgres => {
                self.execute(&format!(
                    "SET ROLE {}; {sql}; RESET ROLE",
                    self.account.user
                ))
                .await
            }
            Kind::Mysql => self.execute(sql).await,
        }
    }

    /// The first column of every row, as integers.
    pub async fn ints(&self, sql: &str) -> Vec<i64> {
        self.rows(sql)
            .await
            .iter()
            .map(|row| integer(&row[0]))
            .collect()
    }

    /// The first value, as an integer.
    pub async fn int(&self, sql: &str) -> i64 {
        self.ints(sql).await[0]
    }

    /// The first value.
    pub async fn text(&self, sql: &str) -> String {
        self.rows(sql).await[0][0]
            .clone()
            .expect("the value is not NULL")
    }

    /// The account's sessions, by id.
    pub async fn sessions(&self) -> Vec<Session> {
        let user = &self.account.user;
        let sql = match self.account.kind {
            Kind::Postgres => format!(
                "SELECT pid, CASE state WHEN 'active' THEN query END FROM pg_stat_activity \
                 WHERE usename = '{user}' AND backend_type = 'client backend' ORDER BY 1"
            ),
            Kind::Mysql => format!(
                "SELECT id, info FROM information_schema.processlist WHERE user = '{user}' ORDER BY 1"
            ),
        };
        let session = |row: &Vec<Option<String>>| Session {
            id: integer(&row[0]),
            running: row[1].clone(),
        };
        self.rows(&sql).await.iter().map(session).collect()
    }

    /// How many of the account's sessions are inside a transaction.
    ///
    /// MySQL counts only those that have touched a table.
    pub async fn open_transactions(&self) -> i64 {
        let user = &self.account.user;
        match self.account.kind {
            Kind::Postgres => {
                self.int(&format!(
                    "SELECT count(*) FROM pg_stat_activity WHERE usename = '{user}' \
                     AND (xact_start IS NOT NULL OR state LIKE 'idle in%')"
                ))
                .await
            }
            // `innodb_trx` is a cache that is never refreshed while anyone keeps reading it.
            Kind::Mysql => {
                let sessions = self.sessions().await;
                let status = self
                    .rows("SHOW ENGINE INNODB STATUS")
                    .await
                    .remove(0)
                    .remove(2)
                    .unwrap_or_default();
                let active: Vec<_> = status
                    .split("\n---TRANSACTION ")
                    .skip(1)
                    .filter(|entry| {
                        entry
                            .lines()
                            .next()
                            .is_some_and(|line| line.contains("ACTIVE"))
                    })
                    .collect();
                let is_active = |session: &&Session| {
                    active
                        .iter()
                        .any(|entry| entry.contains(&format!(" thread id {},", session.id)))
                };
                sessions.iter().filter(is_active).count() as i64
            }
        }
    }

    /// Ends one session, and waits until it is gone.
    pub async fn kill_session(&self, id: i64) {
        self.kill(&[id]).await;
    }

    /// Ends all the account's sessions, and waits until they are gone.
    pub async fn kill_sessions(&self) {
        let ids: Vec<_> = self
            .sessions()
            .await
            .iter()
            .map(|session| session.id)
            .collect();
        self.kill(&ids).await;
    }

    async fn kill(&self, ids: &[i64]) {
        for id in ids {
            let sql = match self.account.kind {
                Kind::Postgres => format!("SELECT pg_terminate_backend({id})"),
                Kind::Mysql => format!("KILL {id}"),
            };
            // It may have ended meanwhile; the wait below catches any other failure.
            let _ = self.try_rows(&sql).await;
        }
        eventually("the killed sessions are gone", async || {
            !self
                .sessions()
                .await
                .iter()
                .any(|session| ids.contains(&session.id))
        })
        .await;
    }
}

fn integer(value: &Option<String>) -> i64 {
    let parsed = value.as_ref().and_then(|text| text.parse().ok());
    parsed.unwrap_or_else(|| panic!("{value:?} is not an integer"))
}

enum Connection {
    #[cfg(feature = "postgres")]
    Postgres(Box<tokio_postgres::Client>),
    #[cfg(feature = "mysql")]
    Mysql(mysql_async::Conn),
}

impl Connection {
    async fn open(
        Admin {
            account, socket, ..
        }: &Admin,
    ) -> Result<Self, Failure> {
        match account.kind {
            #[cfg(feature = "postgres")]
            Kind::Postgres => {
                let stream = tokio::net::UnixStream::connect(socket).await?;
                let mut config = tokio_postgres::Config::new();
                config.user("root").dbname(&account.database);
                let (client, connection) =
                    config.connect_raw(stream, tokio_postgres::NoTls).await?;
                tokio::spawn(connection);
                Ok(Self::Postgres(Box::new(client)))
            }
            #[cfg(feature = "mysql")]
            Kind::Mysql => {
                let options = mysql_async::OptsBuilder::default()
                    .socket(socket.to_str())
                    .user(Some("root"))
                    .db_name(Some(&account.database));
                Ok(Self::Mysql(mysql_async::Conn::new(options).await?))
            }
            #[cfg(not(all(feature = "postgres", feature = "mysql")))]
            kind => panic!("turn on the testkit's feature for {kind:?}"),
        }
    }

    async fn is_alive(&mut self) -> bool {
        match self {
            #[cfg(feature = "postgres")]
            Self::Postgres(client) => client.check_connection().await.is_ok(),
            #[cfg(feature = "mysql")]
            Self::Mysql(conn) => mysql_async::prelude::Queryable::ping(conn).await.is_ok(),
        }
    }

    async fn rows(&mut self, sql: &str) -> Result<Rows, Failure> {
        match self {
            #[cfg(feature = "postgres")]
            Self::Postgres(client) => {
                let texts = |message| match message {
                    tokio_postgres::SimpleQueryMessage::Row(row) => Some(
                        (0..row.len())
                            .map(|column| row.get(column).map(str::to_owned))
                            .collect(),
                    ),
                    _ => None,
                };
                Ok(client
                    .simple_query(sql)
                    .await?
                    .into_iter()
                    .filter_map(texts)
                    .collect())
            }
            #[cfg(feature = "mysql")]
            Self::Mysql(conn) => {
                let texts = |row: mysql_async::Row| {
                    row.unwrap()
                        .into_iter()
                        .map(mysql_async::from_value)
                        .collect()
                };
                let mut result = mysql_async::prelude::Queryable::query_iter(conn, sql).await?;
                let rows = result.map(texts).await?;
                result.drop_result().await?;
                Ok(rows)
            }
        }
    }
}
