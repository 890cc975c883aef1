//! The shapes of a managed call.

use std::pin::pin;

use futures_util::TryStreamExt;
use millpond_core::ErrorKind;
use millpond_core::sql::{Fault, Request};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Row, RowStream};

use crate::Error;
use crate::driver::{Connection, Postgres, Statement};
use crate::fault::{Failure, failure, failure_to_bind};

/// One statement with its parameters.
pub(crate) struct Query<'a> {
    sql: &'a str,
    params: &'a [&'a (dyn ToSql + Sync)],
    /// How many rows to keep. The rest are read too, since an error may follow them.
    keep: usize,
}

pub(crate) struct Answer {
    pub(crate) rows: Vec<Row>,
    /// How many rows were returned or changed.
    pub(crate) count: u64,
}

/// One statement whose parameters come with their types, so that nothing is prepared.
pub(crate) struct Typed<'a> {
    pub(crate) sql: &'a str,
    pub(crate) params: &'a [(&'a (dyn ToSql + Sync), Type)],
}

/// Statements separated by semicolons.
pub(crate) struct Script<'a>(pub(crate) &'a str);

impl Request<Postgres> for Query<'_> {
    type Output = Answer;

    fn sql(&self) -> &str {
        self.sql
    }

    fn is_prepared(&self) -> bool {
        true
    }

    async fn send(
        &self,
        connection: &Connection,
        statement: Option<&Statement>,
    ) -> Result<Answer, Failure> {
        let client = &connection.link.client;
        let stream = match statement.expect("a query is prepared") {
            Statement::Named(statement) => {
                let bound = client.query_raw(statement, self.params.iter().copied());
                bound.await.map_err(failure_to_bind)?
            }
            Statement::Unnamed(types) => Box::pin(self.start_unnamed(client, types)).await?,
        };
        Answer::read(stream, self.keep).await
    }
}

impl<'a> Query<'a> {
    pub(crate) fn new(sql: &'a str, params: &'a [&'a (dyn ToSql + Sync)], keep: usize) -> Self {
        Self { sql, params, keep }
    }

    async fn start_unnamed(&self, client: &Client, types: &[Type]) -> Result<RowStream, Failure> {
        let (expected, given) = (types.len(), self.params.len());
        if expected != given {
            let message = format!("expected {expected} parameters but got {given}");
            return Err(Fault::Local.because(Error::new(ErrorKind::Database, message)));
        }
        let params = std::iter::zip(self.params.to_vec(), types.to_vec());
        let started = client.query_typed_raw(self.sql, params).await;
        started.map_err(unnamed_failure)
    }
}

fn unnamed_failure(error: tokio_postgres::Error) -> Failure {
    match error.code() {
        // The statement has run, and the driver then failed to look up a new result type.
        Some(&SqlState::INVALID_SQL_STATEMENT_NAME) => Fault::Lost.because(error),
        _ => failure_to_bind(error),
    }
}

impl Request<Postgres> for Typed<'_> {
    type Output = Vec<Row>;

    fn sql(&self) -> &str {
        self.sql
    }

    fn is_prepared(&self) -> bool {
        false
    }

    async fn send(
        &self,
        connection: &Connection,
        _: Option<&Statement>,
    ) -> Result<Vec<Row>, Failure> {
        let client = &connection.link.client;
        let started = client.query_typed_raw(self.sql, self.params.to_vec()).await;
        let answer = Answer::read(started.map_err(unnamed_failure)?, usize::MAX).await?;
        Ok(answer.rows)
    }
}

impl Request<Postgres> for Script<'_> {
    type Output = ();

    fn sql(&self) -> &str {
        self.0
    }

    fn is_prepared(&self) -> bool {
        false
    }

    async fn send(&self, connection: &Connection, _: Option<&Statement>) -> Result<(), Failure> {
        let client = &connection.link.client;
        client.batch_execute(self.0).await.map_err(failure)
    }
}

impl Answer {
    async fn read(stream: RowStream, keep: usize) -> Result<Self, Failure> {
        let mut stream = pin!(stream);
        let mut rows = Vec::new();
        while let Some(row) = stream.try_next().await.map_err(failure)? {
            if rows.len() < keep {
                rows.push(row);
            }
        }
        let count = stream.rows_affected().unwrap_or(0);
        Ok(Self { rows, count })
    }

    pub(crate) fn at_most_one(mut self) -> Result<Option<Row>, Error> {
        match self.rows.len() {
            0 | 1 => Ok(self.rows.pop()),
            _ => Err(wrong_count("more than one")),
        }
    }

    pub(crate) fn exactly_one(self) -> Result<Row, Error> {
        self.at_most_one()?.ok_or_else(|| wrong_count("none"))
    }
}

fn wrong_count(found: &str) -> Error {
    let message = format!("the statement ran and was to return one row, but returned {found}");
    Error::new(ErrorKind::Database, message)
}
