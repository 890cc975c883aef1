//! A managed call, and what it returns.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use millpond_core::ErrorKind;
use millpond_core::sql::Request;
use mysql_async::prelude::FromRow;
use mysql_async::{DriverError, FromRowError, Params, Row};

use crate::Error;
use crate::driver::{Connection, MySql, Statement};
use crate::fault::{Failure, local};
use crate::job::Job;

/// What a write did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Done {
    /// How many rows it changed.
    pub affected_rows: u64,
    /// The `AUTO_INCREMENT` value of the first row that it inserted.
    pub last_insert_id: Option<u64>,
}

pub(crate) struct Query<S> {
    sql: S,
    /// With none, it is sent as text.
    params: Option<Params>,
    /// How many rows to keep.
    keep: usize,
}

impl<S> Query<S> {
    pub(crate) fn new(sql: S, params: Option<Params>, keep: usize) -> Self {
        Self { sql, params, keep }
    }
}

pub(crate) struct Output {
    rows: Vec<Row>,
    pub(crate) done: Done,
}

impl<S: AsRef<str> + Send + Sync> Request<MySql> for Query<S> {
    type Output = Output;

    fn sql(&self) -> &str {
        self.sql.as_ref()
    }

    fn is_prepared(&self) -> bool {
        self.params.is_some()
    }

    async fn send(
        &self,
        connection: &Connection,
        statement: Option<&Arc<Statement>>,
    ) -> Result<Output, Failure> {
        let keep = self.keep;
        let job = match statement.zip(self.params.as_ref()) {
            Some((statement, params)) => Job::Execute {
                params: fit(params.clone(), statement).map_err(local)?,
                statement: statement.prepared.statement.clone(),
                keep,
            },
            None => Job::Text {
                sql: self.sql().to_owned().into(),
                keep,
            },
        };
        let answer = connection.link.run(job).await?;
        connection.had_columns.store(answer.had_columns, Relaxed);
        let done = connection.link.view(|conn| Done {
            affected_rows: conn.affected_rows(),
            last_insert_id: conn.last_insert_id(),
        });
        Ok(Output {
            rows: answer.rows,
            done: done.expect("the call has ended"),
        })
    }
}

/// Checks the parameters here, because the driver closes the connection over a mistake in them.
fn fit(params: Params, statement: &Statement) -> Result<Params, DriverError> {
    let names = Some(statement.names.as_slice()).filter(|names| !names.is_empty());
    let values = params.into_values(names).map_err(DriverError::Params)?;
    let (required, supplied) = (statement.prepared.statement.num_params(), values.len());
    if usize::from(required) != supplied {
        return Err(DriverError::StmtParamsMismatch { required, supplied });
    }
    Ok(Params::Positional(values))
}

impl Output {
    pub(crate) fn all<T: FromRow>(self) -> Result<Vec<T>, Error> {
        self.rows.into_iter().map(convert).collect()
    }

    pub(crate) fn first<T: FromRow>(self) -> Result<Option<T>, Error> {
        self.rows.into_iter().next().map(convert).transpose()
    }
}

/// The message names the columns and leaves out their values, which may be secret.
fn convert<T: FromRow>(row: Row) -> Result<T, Error> {
    T::from_row_opt(row).map_err(|FromRowError(row)| {
        let describe = |(index, column): (usize, &mysql_async::Column)| {
            let is_null = row.as_ref(index) == Some(&mysql_async::Value::NULL);
            let null = if is_null { ", NULL" } else { "" };
            format!("`{}` ({:?}{null})", column.name_str(), column.column_type())
        };
        let columns: Vec<_> = row.columns_ref().iter().enumerate().map(describe).collect();
        let (columns, wanted) = (columns.join(", "), std::any::type_name::<T>());
        let message = format!("the statement ran, but a row of {columns} is no `{wanted}`");
        Error::new(ErrorKind::Database, message)
    })
}
