//! mysql_async, as the core's managed calls see it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use millpond_core::classing::{Dialect, Verdict};
use millpond_core::net::{Dial, Endpoint, within};
use millpond_core::sql::{
    Activity, Aftermath, Command, Dialed, Driver, Errand, LARGE_MESSAGE, Notices, Status, Survey,
    Warning,
};
use millpond_core::{Config, Context};
use mysql_async::consts::StatusFlags;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Opts, Row};
use tokio::time::Instant;

use crate::connect::Dialer;
use crate::fault::{self, Failure, failure};
use crate::identity::{self, Identity, Thread};
use crate::job::{Job, Prepared};
use crate::link::{Fuse, Link, Proof};
use crate::params::{self, Retyped};
use crate::reach::{self, Working};
use crate::setup::Baseline;
use crate::transaction::{in_transaction, status_flags};
use crate::{Error, statements};

pub(crate) struct MySql {
    dialer: Dialer,
    fuse: Fuse,
    notices: Notices,
}

pub(crate) struct Connection {
    pub(crate) link: Link,
    pub(crate) baseline: Baseline,
    /// Whether the last managed call had a result set.
    pub(crate) had_columns: AtomicBool,
    /// Whether a managed call of this loan had a large message.
    pub(crate) oversized: AtomicBool,
    /// The bytes of every managed call.
    sent: AtomicU64,
}

pub(crate) struct Statement {
    pub(crate) prepared: Prepared,
    /// The names of its `:named` parameters, in order.
    pub(crate) names: Vec<Vec<u8>>,
    pub(crate) retyped: Retyped,
}

impl MySql {
    pub(crate) fn new(mut dialer: Dialer, config: &Config) -> Self {
        Error::convert_with(fault::convert);
        // Every prepare passes through the driver's cache, which closes what it evicts. It stays on
        // for raw access, whose statements would otherwise never be closed.
        let size = config.statement_cache_size + mysql_async::DEFAULT_STMT_CACHE_SIZE;
        dialer.tune(|opts| {
            // The driver runs `setup` last on a new connection, but first after a reset.
            let given = Opts::from(opts.clone());
            let init = [given.setup(), given.init()].concat();
            opts.stmt_cache_size(size)
                .init(init)
                .setup(Vec::<String>::new())
        });
        Self {
            dialer,
            fuse: Fuse::default(),
            notices: Notices::new(&config.name),
        }
    }

    async fn set_up(
        &self,
        mut link: Link,
        endpoint: Endpoint,
        seeks_writable: bool,
    ) -> Result<Dialed<Self>, Failure> {
        let (conn, began) = (link.conn(), Instant::now());
        let thread = Thread::of(conn).await?;
        let round_trip = began.elapsed();
        let from_url = self.dialer.session_setup();
        let baseline = Baseline::establish(conn, from_url, thread.is_some(), &self.notices).await?;
        if self.fuse.get().is_none()
            && let Ok(statement) = conn.prep(statements::NOTHING).await
        {
            self.fuse.get_or_init(|| statement.clone());
            conn.close(statement).await.map_err(failure)?;
        }
        Ok(Dialed {
            identity: Identity { endpoint, thread },
            survey: baseline.survey,
            round_trip,
            behind_pooler: false,
            can_forget: baseline.abilities.can_forget,
            seeks_writable,
            connection: Connection {
                link,
                baseline,
                had_columns: AtomicBool::new(false),
                oversized: AtomicBool::new(false),
                sent: AtomicU64::new(0),
            },
        })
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

    /// Counts a request of `total` bytes, or refuses it if the server cannot take `at_once`.
    pub(crate) fn count_request(&self, total: usize, at_once: usize) -> Result<(), Failure> {
        params::expect_room(at_once, self.baseline.abilities.max_packet)?;
        self.sent.fetch_add(total as u64, Relaxed);
        if at_once >= LARGE_MESSAGE {
            self.oversized.store(true, Relaxed);
        }
        Ok(())
    }
}

impl Driver for MySql {
    type Connection = Connection;
    type Statement = Arc<Statement>;
    type Identity = Identity;
    type Error = mysql_async::Error;

    const DIALECT: Dialect = Dialect::MySql;
    const HAS_NON_TRANSACTIONAL_TABLES: bool = true;

    async fn dial(&self, context: &Context) -> Result<Dialed<Self>, Error> {
        let limit = context.config().connect_timeout;
        let reached = self.dialer.route.dial(&Working(&self.dialer), limit).await;
        let reached = reached.map_err(millpond_core::Error::cast)?;
        let link = Link::new(reached.connection, Arc::clone(&self.fuse));
        let set_up = self.set_up(link, reached.endpoint, reached.seeks_writable);
        let set_up = within(limit, async { Ok(set_up.await) }).await;
        set_up
            .map_err(millpond_core::Error::cast)?
            .map_err(setup_error)
    }

    fn notices(&self) -> &Notices {
        &self.notices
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

    fn bytes_sent(connection: &Connection) -> u64 {
        connection.sent.load(Relaxed)
    }

    fn longest_queue(connection: &Connection) -> Duration {
        Duration::from_secs(if connection.baseline.abilities.has_thread_pool {
            30
        } else {
            0
        })
    }

    fn take_oversized(connection: &mut Connection) -> bool {
        std::mem::take(connection.oversized.get_mut())
    }

    async fn ping(connection: &Connection) -> Result<(), Failure> {
        connection
            .link
            .run(Job::Ping, Proof::Before)
            .await
            .map(drop)
    }

    async fn check(connection: &Connection) -> Result<(), Failure> {
        if connection.baseline.abilities.is_galera {
            connection.run(statements::NOTHING).await
        } else {
            Self::ping(connection).await
        }
    }

    async fn survey(connection: &mut Connection) -> Result<Survey, Failure> {
        connection.baseline.survey(connection.link.conn()).await
    }

    async fn reset(&self, connection: &mut Connection) -> Result<Survey, Failure> {
        let survey = connection.baseline.restore(connection.link.conn()).await?;
        connection.link.start_afresh();
        Ok(survey)
    }

    async fn command(connection: &Connection, command: Command) -> Result<(), Failure> {
        connection.command(command).await
    }

    async fn transaction_status(connection: &Connection, _: bool) -> Result<Status, Failure> {
        connection.transaction_status().await
    }

    /// The driver tells only that its last reply was an error, and not which.
    fn take_refusal(connection: &Connection) -> bool {
        connection.link.view(|conn| conn.last_ok_packet().is_none()) == Some(true)
    }

    fn seems_in_transaction(connection: &Connection) -> bool {
        let flags = connection.link.view(status_flags).flatten();
        flags.is_some_and(|flags| flags.contains(StatusFlags::SERVER_STATUS_IN_TRANS))
    }

    async fn is_same_transaction(connection: &Connection) -> Result<bool, Failure> {
        connection.is_same_transaction().await
    }

    async fn warnings(connection: &Connection) -> Result<Vec<Warning>, Failure> {
        match connection.link.view(Conn::get_warnings) {
            Some(0) => Ok(Vec::new()),
            _ => connection.warnings().await,
        }
    }

    fn aftermath(connection: &Connection, verdict: Verdict) -> Aftermath {
        let hides_id = verdict.may_set_id()
            || (verdict.may_generate_id() && connection.had_columns.load(Relaxed));
        let aftermath = connection.link.view(|conn| Aftermath {
            left_traces: hides_id || conn.last_insert_id().is_some() || conn.get_warnings() > 0,
            in_transaction: in_transaction(conn),
            warnings: conn.get_warnings(),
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
        // Even without a session to ask about, the dial shows that the host answers.
        let dialed = self
            .dialer
            .dial_again(&errands[0].1.endpoint, timeout)
            .await?;
        let mut link = Link::new(dialed.connection, Fuse::default());
        let activities = identity::visit(link.conn(), errands).await;
        let _ = link.into_conn().disconnect().await;
        activities.map_err(|failure| failure.error)
    }

    async fn finds_non_transactional_table(
        &self,
        session: &Identity,
        timeout: Duration,
    ) -> Option<bool> {
        let dialed = self
            .dialer
            .dial_again(&session.endpoint, timeout)
            .await
            .ok()?;
        let mut link = Link::new(dialed.connection, Fuse::default());
        let found = link
            .conn()
            .query_first::<Row, _>(statements::NON_TRANSACTIONAL_TABLE)
            .await;
        let _ = link.into_conn().disconnect().await;
        found.ok().map(|row| row.is_some())
    }

    async fn is_host_silent(&self, session: &Identity, error: Option<&Error>) -> bool {
        reach::is_silent(&self.dialer, &session.endpoint, error).await
    }

    async fn visit_over(
        connection: &mut Connection,
        errands: &[(Errand, Identity)],
    ) -> Result<Vec<Activity>, Failure> {
        identity::visit(connection.link.conn(), errands).await
    }

    async fn close(connection: Connection) {
        // The socket closes either way.
        let _ = connection.link.into_conn().disconnect().await;
    }
}
