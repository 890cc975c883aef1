//! The callers' requests on the PostgreSQL backend.

use millpond_postgres::tokio_postgres::error::SqlState;
use millpond_postgres::tokio_postgres::types::ToSql;
use millpond_postgres::tokio_postgres::{self, Client};
use millpond_postgres::{Builder, Error, Lease, Pool};

use super::hooks::build_pool;
use super::{Answer, Database, Failure, Host, Query, Row, forward_pool_methods};
use crate::records::{Outcome, RequestId};

/// What a real server needs for the statements below.
#[cfg(feature = "real")]
pub(crate) const SCHEMA: &[&str] = &[
    "CREATE TABLE sim_rows (request bigint NOT NULL, padding text)",
    "CREATE TABLE sim_locks AS SELECT id::int8, 0::int8 AS request FROM generate_series(0, 1) AS id",
    "CREATE TABLE sim_shape AS SELECT NULL::int8 AS first",
];

pub(crate) const SELECT: &str = "SELECT $1::int8, nullif(current_setting('sim.tenant', true), '')::int8, \
     repeat('x', $3::int8::int4), sim_shape.* FROM pg_sleep($2::int8 / 1000.0), sim_shape";
pub(crate) const INSERT: &str = "INSERT INTO sim_rows (request, padding) VALUES ($1, $2)";
pub(crate) const SET_TENANT: &str = "SELECT FROM set_config('sim.tenant', $1::int8::text, false)";
pub(crate) const LOCK: &str = "UPDATE sim_locks SET request = $1 WHERE id = $2";

pub(crate) fn pool(builder: Builder, host: &Host) -> Result<Pool, Error> {
    build_pool!(builder, host)
}

fn statement(query: Query) -> (&'static str, Vec<Box<dyn ToSql + Sync>>) {
    let number = |number: usize| Box::new(number as i64) as Box<dyn ToSql + Sync>;
    match query {
        Query::Select {
            request,
            takes,
            bytes,
        } => (
            SELECT,
            [request, takes.as_millis() as usize, bytes]
                .map(number)
                .into(),
        ),
        Query::Insert { request, bytes } => {
            (INSERT, vec![number(request), Box::new("x".repeat(bytes))])
        }
        Query::SetTenant { request } => (SET_TENANT, vec![number(request)]),
        Query::Lock { request, row } => (LOCK, vec![number(request), number(row)]),
        Query::Call { .. } => unreachable!("procedures are only for MySQL"),
    }
}

/// Runs a [`Query`] on anything that has a `query` method.
macro_rules! run {
    ($target:expr, $query:expr) => {{
        let (sql, arguments) = statement($query);
        let arguments: Vec<_> = arguments.iter().map(|argument| &**argument).collect();
        $target.query(sql, &arguments).await.map(row)
    }};
}

fn row(rows: Vec<tokio_postgres::Row>) -> Option<Row> {
    let row = rows.first().filter(|row| !row.is_empty())?;
    Some(Row {
        request: row.get::<_, i64>(0) as RequestId,
        tenant: (row.get::<_, Option<i64>>(1)).map(|tenant| tenant as RequestId),
        bytes: row.get::<_, &str>(2).len(),
        shape: row.len() - 3,
    })
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let code = error.driver().and_then(tokio_postgres::Error::code);
        let by_code = code.and_then(|code| match *code {
            SqlState::READ_ONLY_SQL_TRANSACTION => Some(Outcome::ReadOnly),
            SqlState::T_R_DEADLOCK_DETECTED | SqlState::LOCK_NOT_AVAILABLE => {
                Some(Outcome::Conflict)
            }
            SqlState::FEATURE_NOT_SUPPORTED => Some(Outcome::Stale),
            _ => None,
        });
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
        let transaction = self.begin().await?;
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
        let client: &Client = lease;
        let begun = async {
            client.batch_execute("BEGIN").await?;
            run!(client, Query::Insert { request, bytes: 0 })
        };
        Ok(begun.await.map(drop).map_err(Error::from)?)
    }

    forward_pool_methods!(Pool);
}
