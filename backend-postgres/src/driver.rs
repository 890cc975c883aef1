//! tokio-postgres, as the core's managed calls see it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join;
use millpond_core::classing::Dialect;
use millpond_core::net::Dial;
use millpond_core::sql::{Activity, Command, Dialed, Driver, Errand, Fault, Survey};
use millpond_core::{Config, Context, ErrorKind, ServerLimits};
use tokio::time::Instant;
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;

use crate::Error;
use crate::connect::Dialer;
use crate::fault::{Failure, failure};
use crate::identity::{self, Identity, Process};
use crate::link::{Link, Text};
use crate::pooler::{self, Pooler};
use crate::statements;

/// Literals that the server turns into a fixed time when it prepares a statement.
const MOMENTS: [&str; 4] = ["now", "today", "tomorrow", "yesterday"];

pub(crate) struct Postgres {
    dialer: Dialer,
}

pub(crate) struct Connection {
    pub(crate) link: Link,
    path: Path,
    most_connections: Option<usize>,
    resets: i64,
}

enum Path {
    Direct {
        after_reset: tokio_postgres::Statement,
    },
    Pooled(Pooler),
}

#[derive(Clone)]
pub(crate) enum Statement {
    Named(tokio_postgres::Statement),
    /// Parsed anew for each call, with these parameter types.
    Unnamed(Arc<[Type]>),
}

impl Postgres {
    pub(crate) fn new(dialer: Dialer, _: &Config) -> Self {
        Self { dialer }
    }
}

impl Connection {
    pub(crate) fn for_hook(&mut self) -> &mut Client {
        &mut self.link.client
    }

    pub(crate) fn for_raw_access(&mut self) -> &mut Client {
        &mut self.link.client
    }

    pub(crate) fn into_driver(self) -> Client {
        self.link.detach()
    }

    fn survey_of(&self, read_only: Option<&str>, idle_limit: Option<&str>) -> Survey {
        let idle = idle_limit.and_then(|limit| humantime::parse_duration(limit).ok());
        let is_direct = matches!(self.path, Path::Direct { .. });
        Survey {
            limits: ServerLimits::new(
                idle.filter(|idle| is_direct && !idle.is_zero()),
                self.most_connections,
            ),
            statements: None,
            read_only: read_only == Some("on"),
        }
    }

    fn survey_in(&self, rows: &[Text]) -> Survey {
        let text = |column| rows.first()?.text(column);
        self.survey_of(text(0), text(1))
    }
}

impl Driver for Postgres {
    type Connection = Connection;
    type Statement = Statement;
    type Identity = Identity;
    type Error = tokio_postgres::Error;

    const DIALECT: Dialect = Dialect::Postgres;

    async fn dial(&self, context: &Context) -> Result<Dialed<Self>, Error> {
        let limit = context.config().connect_timeout;
        let dialed = self.dialer.dial(limit).await?;
        let link = Link::start(dialed.connection, Some(context.clone()));
        let token = link.client.cancel_token();
        let learn = async {
            let began = Instant::now();
            let surveyed = async { (link.rows(statements::SURVEY).await, began.elapsed()) };
            let ((survey, round_trip), identified) =
                join(surveyed, link.rows(statements::IDENTIFY)).await;
            let survey = survey?;
            let pid = survey.first().and_then(|row| row.get(2));
            let detected = || pid != pooler::announced_pid(&token);
            let behind_pooler = self.dialer.behind_pooler().unwrap_or_else(detected);
            // Servers that only speak the protocol may not show their sessions.
            let identified = identified.ok().and_then(|mut rows| rows.pop());
            let identified = pid.zip(identified).filter(|_| !behind_pooler);
            let path = if behind_pooler {
                Path::Pooled(Pooler::default())
            } else {
                let after_reset = link.client.prepare(statements::AFTER_RESET).await?;
                Path::Direct { after_reset }
            };
            Ok::<_, Error>((survey, round_trip, identified, path))
        };
        let learned = millpond_core::net::within(limit, async { learn.await.map_err(Error::cast) });
        let (survey, round_trip, identified, path) =
            learned.await.map_err(millpond_core::Error::cast)?;
        let connection = Connection {
            link,
            path,
            most_connections: identified.as_ref().and_then(|(_, row)| row.get(3)),
            resets: 0,
        };
        Ok(Dialed {
            identity: Identity {
                endpoint: dialed.endpoint,
                token,
                process: identified.and_then(|(pid, row)| Process::from_row(pid, &row)),
            },
            survey: connection.survey_in(&survey),
            round_trip,
            behind_pooler: matches!(connection.path, Path::Pooled(_)),
            seeks_writable: dialed.seeks_writable,
            connection,
        })
    }

    fn dial_rounds(&self) -> u32 {
        self.dialer.route.rounds() + 1
    }

    fn is_closed(connection: &Connection) -> bool {
        connection.link.is_closed()
    }

    fn sever(connection: &Connection) {
        connection.link.sever();
    }

    fn traffic(connection: &Connection) -> u64 {
        connection.link.traffic()
    }

    fn set_shared(connection: &Connection, shared: bool) {
        connection.link.set_shared(shared);
    }

    async fn ping(connection: &Connection) -> Result<(), Failure> {
        let client = &connection.link.client;
        client.check_connection().await.map_err(failure)
    }

    async fn survey(connection: &mut Connection) -> Result<Survey, Failure> {
        let rows = connection.link.rows(statements::SURVEY).await;
        let rows = rows.map_err(failure)?;
        if rows.first().and_then(|row| row.text(3)) == Some("t") {
            let message = "a hook left a transaction open, so writes that were acknowledged could \
                           be rolled back; use `transaction` instead";
            return Err(Fault::Refused.because(Error::new(ErrorKind::Config, message)));
        }
        Ok(connection.survey_in(&rows))
    }

    async fn reset(&self, connection: &mut Connection) -> Result<Survey, Failure> {
        connection.resets += 1;
        let (link, nonce) = (&connection.link, connection.resets);
        let (survey, echo) = match &connection.path {
            Path::Direct { after_reset } => {
                let attempt = async |sql| {
                    let reset = link.client.batch_execute(sql);
                    let (reset, row) =
                        join(reset, link.client.query_one(after_reset, &[&nonce])).await;
                    reset.and(row)
                };
                let row = match attempt(statements::RESET).await {
                    Err(error) if error.code() == Some(&SqlState::IN_FAILED_SQL_TRANSACTION) => {
                        attempt(statements::RESET_FAILED_TRANSACTION).await
                    }
                    row => row,
                };
                let row = row.map_err(failure)?;
                let left_prepared: Vec<&str> = row.try_get(3).unwrap_or_default();
                if !left_prepared.is_empty() {
                    let each = left_prepared.into_iter().map(statements::deallocate);
                    let sql = each.collect::<Vec<_>>().join("; ");
                    link.client.batch_execute(&sql).await.map_err(failure)?;
                }
                let text = |column| row.try_get(column).ok().flatten();
                (connection.survey_of(text(0), text(1)), row.try_get(2).ok())
            }
            Path::Pooled(_) => {
                let begin = link.client.batch_execute(statements::BEFORE_RESET);
                let (_, rows) = join(begin, link.rows(&statements::pooled::reset(nonce))).await;
                let rows = rows.map_err(failure)?;
                let echo = rows.first().and_then(|row| row.get(2));
                (connection.survey_in(&rows), echo)
            }
        };
        if echo != Some(nonce) {
            let message = "the reset was given the reply to another request";
            return Err(Fault::Local.because(Error::new(ErrorKind::Disconnected, message)));
        }
        Ok(survey)
    }

    async fn prepare(
        connection: &Connection,
        sql: &str,
        maybe_in_transaction: bool,
    ) -> Result<Statement, Failure> {
        let link = &connection.link;
        if let Path::Pooled(pooler) = &connection.path {
            let types = pooler.learn_types(link, sql, maybe_in_transaction).await;
            return types.map(Statement::Unnamed);
        }
        let prepared = link.client.prepare(sql).await;
        prepared.map(Statement::Named).map_err(failure)
    }

    fn keeps_its_meaning(sql: &str) -> bool {
        let is_moment = |word: &str| MOMENTS.iter().any(|name| word.eq_ignore_ascii_case(name));
        let mut after_quotes = sql.split('\'').skip(1);
        !after_quotes.any(|text| text.split_whitespace().next().is_some_and(is_moment))
    }

    async fn command(connection: &Connection, command: Command) -> Result<(), Failure> {
        let sql = statements::command(command);
        let client = &connection.link.client;
        client.batch_execute(&sql).await.map_err(failure)
    }

    async fn transaction_stands(connection: &Connection) -> Result<bool, Failure> {
        match connection
            .link
            .client
            .batch_execute(statements::PROBE)
            .await
        {
            Ok(()) => Ok(true),
            // If the transaction had not failed before, it has now.
            Err(error) => match failure(error) {
                lost if lost.fault == Fault::Lost => Err(lost),
                _ => Ok(false),
            },
        }
    }

    async fn cancel(&self, session: &Identity, timeout: Duration) -> bool {
        let token = session.token.clone();
        let sent = self.dialer.cancel(&session.endpoint, token, timeout).await;
        sent.inspect_err(|error| tracing::debug!(%error, "could not send a cancel"))
            .is_ok()
    }

    fn same_server(a: &Identity, b: &Identity) -> bool {
        a.endpoint == b.endpoint
    }

    async fn visit(
        &self,
        errands: &[(Errand, Identity)],
        timeout: Duration,
    ) -> Result<Vec<Activity>, Error> {
        let Some((_, session)) = errands.iter().find(|(_, it)| it.process.is_some()) else {
            return Ok(vec![Activity::Unknown; errands.len()]);
        };
        let dialed = self.dialer.dial_again(&session.endpoint, timeout).await?;
        let link = Link::start(dialed.connection, None);
        let own_role = link.client.batch_execute(statements::BEFORE_VISIT);
        let (_, activities) = join(own_role, identity::visit(&link, errands)).await;
        link.close().await;
        Ok(activities?)
    }

    async fn visit_over(
        connection: &mut Connection,
        errands: &[(Errand, Identity)],
    ) -> Result<Vec<Activity>, Failure> {
        identity::visit(&connection.link, errands)
            .await
            .map_err(failure)
    }

    async fn close(connection: Connection) {
        connection.link.close().await;
    }
}
