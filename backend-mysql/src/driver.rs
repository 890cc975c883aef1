//! mysql_async, as the core's managed calls see it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use millpond_core::classing::{Dialect, Verdict};
use millpond_core::net::{Dial, within};
use millpond_core::sql::{Activity, Aftermath, Command, Dialed, Driver, Errand, Survey};
use millpond_core::{Config, Context};
use mysql_async::consts::StatusFlags;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, DriverError};
use mysql_common::named_params::ParsedNamedParams;
use tokio::time::Instant;

use crate::connect::Dialer;
use crate::fault::{Failure, failure, local};
use crate::identity::{self, Identity, Thread};
use crate::job::{Job, Prepared};
use crate::link::{Fuse, Link};
use crate::setup::{self, Baseline};
use crate::{Error, statements};

pub(crate) struct MySql {
    dialer: Dialer,
    fuse: Fuse,
}

pub(crate) struct Connection {
    pub(crate) link: Link,
    baseline: Baseline,
    /// Whether the last managed call had a result set.
    pub(crate) had_columns: AtomicBool,
}

pub(crate) struct Statement {
    pub(crate) prepared: Prepared,
    /// The names of its `:named` parameters, in order.
    pub(crate) names: Vec<Vec<u8>>,
}

impl MySql {
    pub(crate) fn new(mut dialer: Dialer, config: &Config) -> Self {
        // Every prepare passes through the driver's cache, which closes what it evicts. It stays on
        // for raw access, whose statements would otherwise never be closed.
        let size = config.statement_cache_size + mysql_async::DEFAULT_STMT_CACHE_SIZE;
        dialer.tune(|opts| opts.stmt_cache_size(size));
        let fuse = Fuse::default();
        Self { dialer, fuse }
    }

    async fn set_up(&self, conn: &mut Conn) -> Result<(Baseline, Duration, Option<Thread>), Error> {
        let began = Instant::now();
        let established = Baseline::establish(conn, self.dialer.session_setup()).await;
        let baseline = established.map_err(setup_error)?;
        let round_trip = began.elapsed();
        let thread = Thread::of(conn).await?;
        if self.fuse.get().is_none()
            && let Ok(statement) = conn.prep(statements::FUSE).await
        {
            self.fuse.get_or_init(|| statement.clone());
            conn.close(statement).await?;
        }
        Ok((baseline, round_trip, thread))
    }
}

/// A refusal of what the URL asks for, such as an unknown time zone, will not pass by itself.
fn setup_error(failure: Failure) -> Error {
    const UNKNOWN_CHARSET_COLLATION_OR_ZONE: [u16; 4] = [1115, 1253, 1273, 1298];
    match failure.error.driver() {
        Some(mysql_async::Error::Server(reply))
            if UNKNOWN_CHARSET_COLLATION_OR_ZONE.contains(&reply.code) =>
        {
            let context = "the server refused an option in the URL";
            failure
                .error
                .reframe(millpond_core::ErrorKind::Config, context)
        }
        _ => failure.error,
    }
}

impl Connection {
    pub(crate) fn for_hook(&mut self) -> &mut Conn {
        self.link.conn()
    }

    pub(crate) fn for_raw_access(&mut self) -> &mut Conn {
        self.link.conn_for_borrower()
    }

    pub(crate) fn into_driver(self) -> Conn {
        self.link.into_conn()
    }
}

fn in_transaction(conn: &Conn) -> Option<bool> {
    let flags = conn.last_ok_packet()?.status_flags();
    Some(flags.contains(StatusFlags::SERVER_STATUS_IN_TRANS))
}

impl Driver for MySql {
    type Connection = Connection;
    type Statement = Arc<Statement>;
    type Identity = Identity;
    type Error = mysql_async::Error;

    const DIALECT: Dialect = Dialect::MySql;

    async fn dial(&self, context: &Context) -> Result<Dialed<Self>, Error> {
        let limit = context.config().connect_timeout;
        let dialed = self.dialer.dial(limit).await?;
        let mut link = Link::new(dialed.connection, Arc::clone(&self.fuse));
        let set_up = within(limit, async {
            self.set_up(link.conn()).await.map_err(Error::cast)
        });
        let (baseline, round_trip, thread) = set_up.await.map_err(millpond_core::Error::cast)?;
        let (endpoint, survey) = (dialed.endpoint, baseline.survey);
        Ok(Dialed {
            connection: Connection {
                link,
                baseline,
                had_columns: AtomicBool::new(false),
            },
            identity: Identity { endpoint, thread },
            survey,
            round_trip,
            behind_pooler: false,
            seeks_writable: dialed.seeks_writable,
        })
    }

    fn dial_rounds(&self) -> u32 {
        self.dialer.route.rounds() + 1
    }

    fn is_closed(connection: &Connection) -> bool {
        connection.link.is_closed()
    }

    /// The driver has one flag for a dead connection and for a dropped call.
    fn is_out_of_step(connection: &Connection) -> bool {
        connection.link.is_closed()
    }

    fn sever(connection: &Connection) {
        connection.link.sever();
    }

    fn end_peek(connection: &mut Connection) {
        connection.link.end_peek();
    }

    async fn ping(connection: &Connection) -> Result<(), Failure> {
        connection.link.run(Job::Ping).await.map(drop)
    }

    async fn survey(connection: &mut Connection) -> Result<Survey, Failure> {
        setup::survey(connection.link.conn()).await
    }

    async fn reset(&self, connection: &mut Connection) -> Result<Survey, Failure> {
        let survey = connection.baseline.restore(connection.link.conn()).await?;
        connection.link.start_afresh();
        Ok(survey)
    }

    async fn prepare(
        connection: &Connection,
        sql: &str,
        _: bool,
    ) -> Result<Arc<Statement>, Failure> {
        let parsed = ParsedNamedParams::parse(sql.as_bytes());
        let parsed = parsed.map_err(|_| local(DriverError::MixedParams))?;
        let names: Vec<_> = parsed.params().iter().map(|name| name.to_vec()).collect();
        let job = Job::Prepare {
            sql: statements::distinct(parsed.query(), &names),
            unused: connection.link.unused(),
        };
        let prepared = connection.link.run(job).await?.prepared;
        let prepared = prepared.expect("a prepare gives a statement");
        Ok(Arc::new(Statement { prepared, names }))
    }

    async fn command(connection: &Connection, command: Command) -> Result<(), Failure> {
        let sql = statements::command(command);
        connection
            .link
            .run(Job::Text { sql, keep: 0 })
            .await
            .map(drop)
    }

    async fn transaction_stands(connection: &Connection) -> Result<bool, Failure> {
        // An error carries no status, but the reply to a ping does.
        Self::ping(connection).await?;
        Ok(connection.link.view(in_transaction).flatten() == Some(true))
    }

    fn aftermath(connection: &Connection, verdict: Verdict) -> Aftermath {
        let hides_id = verdict.may_generate_id() && connection.had_columns.load(Relaxed);
        let aftermath = connection.link.view(|conn| Aftermath {
            left_traces: hides_id || conn.last_insert_id().is_some() || conn.get_warnings() > 0,
            left_transaction: in_transaction(conn) == Some(false),
        });
        aftermath.expect("the call has ended")
    }

    fn same_server(a: &Identity, b: &Identity) -> bool {
        a.endpoint == b.endpoint
    }

    async fn visit(
        &self,
        errands: &[(Errand, Identity)],
        timeout: Duration,
    ) -> Result<Vec<Activity>, Error> {
        let Some((_, session)) = errands.iter().find(|(_, it)| it.thread.is_some()) else {
            return Ok(vec![Activity::Unknown; errands.len()]);
        };
        let dialed = self.dialer.dial_again(&session.endpoint, timeout).await?;
        let mut link = Link::new(dialed.connection, Fuse::default());
        let activities = identity::visit(link.conn(), errands).await;
        let _ = link.into_conn().disconnect().await;
        Ok(activities?)
    }

    async fn visit_over(
        connection: &mut Connection,
        errands: &[(Errand, Identity)],
    ) -> Result<Vec<Activity>, Failure> {
        identity::visit(connection.link.conn(), errands)
            .await
            .map_err(failure)
    }

    async fn close(connection: Connection) {
        // The socket closes either way.
        let _ = connection.link.into_conn().disconnect().await;
    }
}
