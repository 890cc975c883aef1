//! The callers' requests on the PostgreSQL backend.

use millpond_postgres::tokio_postgres::error::SqlState;
use millpond_postgres::tokio_postgres::types::ToSql;
use millpond_postgres::tokio_postgres::{self, Client};
use millpond_postgres::{Error, Lease, Pool};

use super::{Answer, Database, Failure, Query, Row, forward_pool_methods};
use crate::records::RequestId;

pub(crate) const SELECT: &str = "SELECT $1::int8, nullif(current_setting('sim.tenant', true), '')::int8 \
                                 FROM pg_sleep($2::int8 / 1000.0)";
pub(crate) const INSERT: &str = "INSERT INTO sim_rows (request) VALUES ($1)";
pub(crate) const SET_TENANT: &str = "SELECT FROM set_config('sim.tenant', $1::int8::text, false)";

/// Runs a [`Query`] on anything that has the managed `query` method.
macro_rules! run {
    ($target:expr, $query:expr) => {{
        let request = $query.request() as i64;
        let (sql, numbers) = match $query {
            Query::Select { takes, .. } => (SELECT, vec![request, takes.as_millis() as i64]),
            Query::Insert { .. } => (INSERT, vec![request]),
            Query::SetTenant { .. } => (SET_TENANT, vec![request]),
        };
        let parameters: Vec<_> = numbers.iter().map(|n| n as &(dyn ToSql + Sync)).collect();
        $target.query(sql, &parameters).await.map(row)
    }};
}

fn row(rows: Vec<tokio_postgres::Row>) -> Option<Row> {
    let row = rows.first().filter(|row| !row.is_empty())?;
    Some(Row {
        request: row.get::<_, i64>(0) as RequestId,
        tenant: row
            .get::<_, Option<i64>>(1)
            .map(|tenant| tenant as RequestId),
    })
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let code = error.driver().and_then(tokio_postgres::Error::code);
        Self::new(&error, code == Some(&SqlState::READ_ONLY_SQL_TRANSACTION))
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
            client.execute(INSERT, &[&(request as i64)]).await
        };
        let failure = |error| Failure::from(Error::from(error)).of_raw_call();
        begun.await.map(drop).map_err(failure)
    }

    forward_pool_methods!(Pool);
}
