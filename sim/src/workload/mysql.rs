//! The callers' requests on the MySQL backend.

use millpond_mysql::mysql_async::prelude::Queryable;
use millpond_mysql::mysql_async::{self, Conn, Params};
use millpond_mysql::{Builder, Error, Lease, Pool};

use super::hooks::build_pool;
use super::{Answer, Database, Failure, Host, Procedure, Query, Row, forward_pool_methods};
use crate::records::{Outcome, RequestId};

/// What a real server needs for the statements below.
#[cfg(feature = "real")]
pub(crate) const SCHEMA: &[&str] = &[
    "CREATE TABLE sim_rows (request bigint NOT NULL, padding longtext)",
    "CREATE TABLE sim_locks (id bigint PRIMARY KEY, request bigint)",
    "INSERT INTO sim_locks (id) VALUES (0), (1)",
    "CREATE TABLE sim_shape (first bigint)",
    "INSERT INTO sim_shape VALUES (NULL)",
    "CREATE PROCEDURE sim_begins(id bigint, takes double) \
     BEGIN START TRANSACTION; INSERT INTO sim_rows (request) VALUES (id); DO SLEEP(takes); END",
    "CREATE PROCEDURE sim_commits(id bigint, takes double) \
     BEGIN COMMIT; START TRANSACTION; DO SLEEP(takes); END",
];

pub(crate) const SELECT: &str =
    "SELECT ?, @tenant, SLEEP(?), REPEAT('x', ?), sim_shape.* FROM sim_shape";
pub(crate) const INSERT: &str = "INSERT INTO sim_rows (request, padding) VALUES (?, ?)";
pub(crate) const SET_TENANT: &str = "SET @tenant = ?";
pub(crate) const LOCK: &str = "UPDATE sim_locks SET request = ? WHERE id = ?";
pub(crate) const CALL_BEGINS: &str = "CALL sim_begins(?, ?)";
pub(crate) const CALL_COMMITS: &str = "CALL sim_commits(?, ?)";

pub(crate) fn pool(builder: Builder, host: &Host) -> Result<Pool, Error> {
    build_pool!(builder, host)
}

fn statement(query: Query) -> (&'static str, Params) {
    match query {
        Query::Select {
            request,
            takes,
            bytes,
        } => (SELECT, (request, takes.as_secs_f64(), bytes).into()),
        Query::Insert { request, bytes } => (INSERT, (request, "x".repeat(bytes)).into()),
        Query::SetTenant { request } => (SET_TENANT, (request,).into()),
        Query::Lock { request, row } => (LOCK, (request, row).into()),
        Query::Call {
            request,
            procedure,
            takes,
        } => {
            let sql = match procedure {
                Procedure::Begins => CALL_BEGINS,
                Procedure::Commits => CALL_COMMITS,
            };
            (sql, (request, takes.as_secs_f64()).into())
        }
    }
}

/// Runs a [`Query`] on anything that has an `exec_first` method.
macro_rules! run {
    ($target:expr, $query:expr) => {{
        let (sql, arguments) = statement($query);
        $target.exec_first(sql, arguments).await.map(row)
    }};
}

fn row(row: Option<mysql_async::Row>) -> Option<Row> {
    let row = row?;
    Some(Row {
        request: row.get(0)?,
        tenant: row.get(1)?,
        bytes: row.get::<Vec<u8>, _>(3)?.len(),
        shape: row.len() - 4,
    })
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let by_code = match error.driver() {
            Some(mysql_async::Error::Server(reply)) => match reply.code {
                1290 => Some(Outcome::ReadOnly),
                1205 | 1213 => Some(Outcome::Conflict),
                _ => None,
            },
            _ => None,
        };
        Self::new(&error, by_code)
    }
}

impl Database for Pool {
    type Lease = Lease;

    async fn call(&self, query: Query) -> Answer {
        Ok(run!(self, query)?)
    }

    async fn read(&self, query: Query) -> Answer {
        Ok(run!(Pool::read(self), query)?)
    }

    async fn transact(&self, queries: &[Query], before_commit: fn()) -> Answer {
        let done = self.transaction(async move |transaction| {
            let mut row = None;
            for &query in queries {
                row = run!(transaction, query)?.or(row);
            }
            before_commit();
            Ok(row)
        });
        Ok(done.await?)
    }

    async fn abandon(&self, query: Query, then: impl Future) -> Answer {
        let mut transaction = self.begin().await?;
        let row = run!(transaction, query)?;
        then.await;
        Ok(row)
    }

    async fn acquire(&self) -> Result<Lease, Failure> {
        Ok(Pool::acquire(self).await?)
    }

    async fn call_on(lease: &mut Lease, query: Query) -> Answer {
        Ok(run!(lease, query)?)
    }

    async fn begin_raw(lease: &mut Lease, request: RequestId) -> Result<(), Failure> {
        let connection: &mut Conn = lease;
        let begun = async {
            connection.query_drop("BEGIN").await?;
            run!(connection, Query::Insert { request, bytes: 0 })
        };
        Ok(begun.await.map(drop).map_err(Error::from)?)
    }

    forward_pool_methods!(Pool);
}
