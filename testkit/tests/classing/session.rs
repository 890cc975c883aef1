//! A bare connection of either driver.

use millpond_core::classing::{Dialect, Verdict, classify};
use millpond_testkit::{Account, Kind, Server};
use mysql_async::prelude::Queryable;
use tokio_postgres::{NoTls, SimpleQueryMessage};

pub(crate) enum Session {
    Postgres(Box<tokio_postgres::Client>),
    Mysql(mysql_async::Conn),
}

pub(crate) fn verdict(kind: Kind, sql: &str) -> Verdict {
    let dialect = match kind {
        Kind::Postgres => Dialect::Postgres,
        Kind::Mysql => Dialect::MySql,
    };
    classify(dialect, sql, &[])
}

impl Session {
    /// A session in a database of its own, where it may create functions.
    pub(crate) async fn fresh(kind: Kind) -> (&'static Server, Account, Self) {
        let server = Server::shared(kind).await;
        if kind == Kind::Mysql {
            let allow = "SET GLOBAL log_bin_trust_function_creators = 1";
            server.admin().execute(allow).await;
        }
        let account = server.new_account().await;
        let session = Self::open(&account).await;
        (server, account, session)
    }

    pub(crate) async fn open(account: &Account) -> Self {
        match account.kind {
            Kind::Postgres => {
                let connected = tokio_postgres::connect(&account.url(), NoTls).await;
                let (client, connection) = connected.unwrap();
                tokio::spawn(connection);
                Self::Postgres(Box::new(client))
            }
            Kind::Mysql => Self::Mysql(mysql_async::Conn::from_url(account.url()).await.unwrap()),
        }
    }

    /// Every value of every result, as text.
    pub(crate) async fn try_run(&mut self, sql: &str) -> Result<Vec<String>, String> {
        let mut values = Vec::new();
        match self {
            Self::Postgres(client) => {
                let messages = client.simple_query(sql).await;
                for message in messages.map_err(|error| format!("{error:?}"))? {
                    if let SimpleQueryMessage::Row(row) = message {
                        let texts = (0..row.len()).map(|column| row.get(column).unwrap_or("NULL"));
                        values.extend(texts.map(str::to_owned));
                    }
                }
            }
            Self::Mysql(conn) => {
                let text = |value| match value {
                    mysql_async::Value::Bytes(bytes) => String::from_utf8_lossy(&bytes).into(),
                    _ => "NULL".to_owned(),
                };
                let collected = async {
                    let mut result = conn.query_iter(sql).await?;
                    while !result.is_empty() {
                        let rows: Vec<mysql_async::Row> = result.collect().await?;
                        values.extend(rows.into_iter().flat_map(|row| row.unwrap()).map(text));
                    }
                    result.drop_result().await
                };
                collected.await.map_err(|error| error.to_string())?;
            }
        }
        Ok(values)
    }

    pub(crate) async fn run(&mut self, sql: &str) -> Vec<String> {
        let values = self.try_run(sql).await;
        values.unwrap_or_else(|error| panic!("`{sql}` failed: {error}"))
    }

    /// As the server's last reply said. MySQL only.
    pub(crate) fn in_transaction(&self) -> bool {
        let Self::Mysql(conn) = self else {
            return false;
        };
        let flag = mysql_async::consts::StatusFlags::SERVER_STATUS_IN_TRANS;
        conn.last_ok_packet().unwrap().status_flags().contains(flag)
    }
}
