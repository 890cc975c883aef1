//! The callers' requests on the real MySQL backend.

use millpond_core::sql::Fault;
use millpond_mysql::mysql_async::prelude::Queryable;
use millpond_mysql::mysql_async::{self, Conn, Params};
use millpond_mysql::{Error, Lease, Pool};

use crate::records::RequestId;
use crate::workload::mysql::sql;
use crate::workload::{Answer, Database, Failure, Query, Row, forward_pool_methods};

fn parameters(query: Query) -> Params {
    match query {
        Query::Select { request, takes } => (request, takes.as_secs_f64()).into(),
        Query::Insert { request } | Query::SetTenant { request } => (request,).into(),
    }
}

fn row(columns: Option<(RequestId, Option<RequestId>, i64)>) -> Option<Row> {
    columns.map(|(request, tenant, _slept)| Row { request, tenant })
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let is_read_only = matches!(
            error.driver(),
            Some(mysql_async::Error::Server(e)) if Fault::of_mysql(e.code) == Fault::ReadOnly
        );
        Self::new(&error, is_read_only)
    }
}

impl Database for Pool {
    type Lease = Lease;

    async fn call(&self, query: Query) -> Answer {
        Ok(row(self.exec_first(sql(query), parameters(query)).await?))
    }

    async fn read(&self, query: Query) -> Answer {
        Ok(row(Pool::read(self)
            .exec_first(sql(query), parameters(query))
            .await?))
    }

    async fn transact(&self, queries: &[Query], before_commit: fn()) -> Answer {
        let done = self.transaction(async move |transaction| {
            let mut columns = None;
            for &query in queries {
                columns = transaction
                    .exec_first(sql(query), parameters(query))
                    .await?
                    .or(columns);
            }
            before_commit();
            Ok(columns)
        });
        Ok(row(done.await?))
    }

    async fn acquire(&self) -> Result<Lease, Failure> {
        Ok(Pool::acquire(self).await?)
    }

    async fn call_on(lease: &mut Lease, query: Query) -> Answer {
        Ok(row(lease.exec_first(sql(query), parameters(query)).await?))
    }

    async fn begin_raw(lease: &mut Lease, request: RequestId) -> Result<(), Failure> {
        let (connection, insert): (&mut Conn, _) = (lease, Query::Insert { request });
        let begun = async {
            connection.query_drop("BEGIN").await?;
            connection.exec_drop(sql(insert), parameters(insert)).await
        };
        begun
            .await
            .map_err(|error| Failure::from(Error::from(error)).of_raw_call())
    }

    forward_pool_methods!(Pool);
}
