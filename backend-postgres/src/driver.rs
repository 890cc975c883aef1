//! tokio-postgres, as the core's managed calls see it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join;
use millpond_core::classing::Dialect;
use millpond_core::net::Dial;
use millpond_core::sql::{
    Activity, Command, Dialed, Driver, Errand, Fault, Notices, Status, Survey,
};
use millpond_core::{Config, Context, ErrorKind};
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use crate::Error;
use crate::connect::Dialer;
use crate::fault::{self, Failure, failure};
use crate::identity::{self, Identity};
use crate::link::{Link, Owner};
use crate::pooler::{self, Pooler};
use crate::setup::{Baseline, Setup};
use crate::statements;
use crate::transaction::Marks;

pub(crate) struct Postgres {
    dialer: Dialer,
    setup: Setup,
}

pub(crate) struct Connection {
    pub(crate) link: Link,
    pub(crate) pooler: Option<Pooler>,
    baseline: Baseline,
    marks: Marks,
}

#[derive(Clone)]
pub(crate) enum Statement {
    Named(tokio_postgres::Statement),
    /// Parsed anew for each call, with the parameter types that the server has inferred.
    Unnamed(Arc<[Type]>),
    /// The driver knows the result's types, given the caller's own types for the parameters.
    Described(Arc<[Type]>),
}

impl Statement {
    pub(crate) fn params(&self) -> &[Type] {
        match self {
            Self::Named(statement) => statement.params(),
            Self::Unnamed(types) | Self::Described(types) => types,
        }
    }
}

impl Postgres {
    pub(crate) fn new(dialer: Dialer, config: &Config) -> Self {
        Error::convert_with(fault::convert);
        let setup = Setup::new(&config.name);
        Self { dialer, setup }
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
        let owner = Owner {
            context: context.clone(),
            notices: Arc::clone(&self.setup.notices),
        };
        let link = Link::start(dialed.connection, Some(owner));
        let token = link.client.cancel_token();
        let (announced, declared) = (pooler::announced_pid(&token), self.dialer.behind_pooler());
        let learn = async { Ok(self.setup.learn(&link, announced, declared).await) };
        let learned = match millpond_core::net::within(limit, learn).await {
            Ok(learned) => learned.map_err(|failure| failure.error)?,
            Err(silence) if declared == Some(true) || announced.is_some_and(pooler::is_made_up) => {
                let context = "the pooler took the login, but is paused or has no free session";
                return Err(silence.reframe(ErrorKind::Busy, context).cast());
            }
            Err(silence) => return Err(silence.cast()),
        };
        let behind_pooler = learned.baseline.behind_pooler;
        Ok(Dialed {
            connection: Connection {
                link,
                pooler: behind_pooler.then(Pooler::default),
                baseline: learned.baseline,
                marks: Marks::new(learned.can_mark),
            },
            identity: Identity {
                endpoint: dialed.endpoint,
                token,
                process: learned.process,
            },
            survey: learned.survey,
            round_trip: learned.round_trip,
            behind_pooler,
            can_forget: learned.can_forget,
            seeks_writable: dialed.seeks_writable,
        })
    }

    fn notices(&self) -> &Notices {
        &self.setup.notices
    }

    fn dial_rounds(&self) -> u32 {
        self.dialer.route.rounds() + 1
    }

    fn is_closed(connection: &Connection) -> bool {
        connection.link.is_closed()
    }

    fn last_words(connection: &Connection) -> Option<Error> {
        connection.link.last_words()
    }

    fn sever(connection: &Connection) {
        connection.link.sever();
    }

    fn traffic(connection: &Connection) -> u64 {
        connection.link.meter.traffic()
    }

    fn bytes_sent(connection: &Connection) -> u64 {
        connection.link.meter.sent()
    }

    fn take_oversized(connection: &mut Connection) -> bool {
        connection.link.meter.take_large()
    }

    fn take_refusal(connection: &Connection) -> bool {
        connection.link.meter.take_read_only()
    }

    fn set_shared(connection: &Connection, shared: bool) {
        connection.link.set_shared(shared);
    }

    async fn ping(connection: &Connection) -> Result<(), Failure> {
        let client = &connection.link.client;
        client.check_connection().await.map_err(failure)
    }

    async fn survey(connection: &mut Connection) -> Result<Survey, Failure> {
        let Connection {
            link,
            baseline,
            marks,
            ..
        } = connection;
        let (survey, status) = join(baseline.survey(link), marks.status(link, false)).await;
        if status? != Status::Ended {
            let message = "a hook left a transaction open, so writes that were acknowledged could \
                           be rolled back; use `transaction` instead";
            return Err(Fault::Refused.with(Error::new(ErrorKind::Config, message)));
        }
        survey
    }

    async fn reset(&self, connection: &mut Connection) -> Result<Survey, Failure> {
        connection.link.set_quiet(true);
        let survey = connection.baseline.restore(&connection.link).await;
        connection.link.set_quiet(false);
        survey
    }

    async fn pooler_shares_sessions(
        &self,
        connection: &Connection,
        session: &Identity,
        timeout: Duration,
    ) -> Option<bool> {
        let open_another = async {
            let dialed = self.dialer.dial_again(&session.endpoint, timeout).await;
            dialed.ok().map(|it| Link::start(it.connection, None))
        };
        pooler::shares_sessions(&connection.link, connection.baseline.pid?, open_another).await
    }

    async fn reset_behind_pooler(connection: &mut Connection) -> Result<(), Failure> {
        connection.baseline.restore_the_rest(&connection.link).await
    }

    async fn command(connection: &Connection, command: Command) -> Result<(), Failure> {
        let (link, sql) = (&connection.link, statements::command(command));
        match command {
            Command::Mark { lasting } => connection.marks.mark(link, lasting).await,
            Command::Begin { .. } => connection.baseline.begin(link, &sql).await,
            _ => link.run(&sql).await,
        }
    }

    async fn transaction_status(connection: &Connection, own: bool) -> Result<Status, Failure> {
        connection.marks.status(&connection.link, own).await
    }

    async fn is_same_transaction(connection: &Connection) -> Result<bool, Failure> {
        connection.marks.is_same_transaction(&connection.link).await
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
        let own_role = link.run(statements::BEFORE_VISIT);
        let (_, activities) = join(own_role, identity::visit(&link, errands)).await;
        link.close().await;
        activities.map_err(|failure| failure.error)
    }

    async fn visit_over(
        connection: &mut Connection,
        errands: &[(Errand, Identity)],
    ) -> Result<Vec<Activity>, Failure> {
        identity::visit(&connection.link, errands).await
    }

    async fn close(connection: Connection) {
        connection.link.close().await;
    }
}
