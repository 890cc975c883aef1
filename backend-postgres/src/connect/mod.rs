//! From a URL to an authenticated connection.

mod environment;
mod failure;
mod login;
mod passfile;
mod plaintext;
mod startup;
mod target;
#[cfg(test)]
mod tests;
mod tls;
mod transport;
#[cfg(target_os = "linux")]
mod user_timeout;

use std::future::poll_fn;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fmt, io};

use millpond_core::net::{Credentials, Dial, Endpoint, Opener, Role, Route, join_errors, within};
use millpond_core::{Error, ErrorKind, Settings};
use tokio_postgres::config::SslMode;
use tokio_postgres::{CancelToken, Client, Config, SimpleQueryMessage};

use self::failure::{dial_error, may_depend_on_tls, refuses_options};
use self::login::Login;
use self::plaintext::Plaintext;
pub use self::target::Target;
use self::tls::Tls;
pub use self::transport::{Stream, Transport};
use self::transport::{Tcp, Wire};
use crate::meter::Meter;

/// The half of a connection that does its I/O, for as long as it is polled.
pub(crate) type Connection = tokio_postgres::Connection<Plaintext<Wire>, tls::Encrypted>;

pub(crate) type Opened = (Client, Connection, Arc<Meter>);

const ROLE_QUERY: &str = "SELECT pg_catalog.current_setting('transaction_read_only') = 'off', \
                          pg_catalog.pg_is_in_recovery()";

/// Opens connections to one [`Target`].
pub(crate) struct Dialer {
    pub(crate) route: Route,
    login: Login,
    tls: Tls,
    transport: Box<dyn Transport>,
    behind_pooler: Option<bool>,
}

impl Dialer {
    /// Also returns the pool settings that the target holds.
    pub(crate) fn new(target: Target) -> Result<(Self, Settings), crate::Error> {
        Self::with_environment(target, &environment::of_process).map_err(Error::cast)
    }

    fn with_environment(
        target: Target,
        variable: environment::Lookup<'_>,
    ) -> Result<(Self, Settings), Error> {
        let (mut options, files) = target.into_options(variable)?;
        let settings = options.take_settings()?;
        let behind_pooler = options.flag(&["pgbouncer"])?;
        let dialer = Self {
            route: target::take_route(&mut options)?,
            login: Login::take(&mut options, &files, behind_pooler == Some(true))?,
            tls: Tls::take(&mut options, &files)?,
            transport: Box::new(Tcp::take(&mut options)?),
            behind_pooler,
        };
        target::finish(options)?;
        Ok((dialer, settings))
    }

    pub(crate) fn set_transport(&mut self, transport: impl Transport) {
        self.transport = Box::new(transport);
    }

    /// What the URL's `pgbouncer` option says, if it has one.
    pub(crate) fn behind_pooler(&self) -> Option<bool> {
        self.behind_pooler
    }

    /// Sends a cancel request, and waits until the server has acted on it.
    pub(crate) async fn cancel(
        &self,
        endpoint: &Endpoint,
        token: CancelToken,
        timeout: Duration,
    ) -> Result<(), crate::Error> {
        let cancel = async {
            let handshook = Arc::<AtomicBool>::default();
            let connector = self.tls.connector(endpoint, &handshook).await?;
            let stream = Plaintext::new(
                self.stream(endpoint).await?.awaiting_close(),
                Vec::new(),
                Arc::default(),
            );
            (token.cancel_query_raw(stream, connector).await).map_err(dial_error)
        };
        within(timeout, cancel).await.map_err(Error::cast)
    }

    async fn stream(&self, endpoint: &Endpoint) -> Result<Wire, Error> {
        let stream = match endpoint {
            Endpoint::Tcp { address, .. } => self.transport.connect(*address).await,
            Endpoint::Socket(path) => transport::connect_socket(path).await,
        };
        stream
            .map(Wire::new)
            .map_err(|cause| Error::new(ErrorKind::Unavailable, "").with_cause(cause))
    }

    /// One attempt, and a second with TLS switched the other way where the mode allows that.
    async fn attempts(&self, endpoint: &Endpoint, config: &mut Config) -> Result<Opened, Error> {
        let (mode, other_mode) = self.tls.attempts(endpoint);
        let handshook = Arc::<AtomicBool>::default();
        let first = match self.attempt(endpoint, config, mode, &handshook).await {
            Ok(opened) => return Ok(opened),
            Err(error) => error,
        };
        let would_differ = mode == SslMode::Disable || handshook.load(Ordering::Relaxed);
        let Some(mode) = other_mode.filter(|_| would_differ && may_depend_on_tls(&first)) else {
            return Err(first);
        };
        let second = self.attempt(endpoint, config, mode, &handshook).await;
        second.map_err(|second| join_errors(vec![first, second]))
    }

    /// `handshook` is set if the server agrees to TLS.
    async fn attempt(
        &self,
        endpoint: &Endpoint,
        config: &mut Config,
        mode: SslMode,
        handshook: &Arc<AtomicBool>,
    ) -> Result<Opened, Error> {
        self.tls.configure(config, mode);
        let connector = self.tls.connector(endpoint, handshook).await?;
        let parameters = self.login.startup.parameters.clone();
        let stream = self.stream(endpoint).await?;
        let meter = Arc::clone(&stream.meter);
        let opened = config
            .connect_raw(
                Plaintext::new(stream, parameters, Arc::clone(&meter)),
                connector,
            )
            .await;
        let (client, connection) = opened.map_err(|error| self.tls.explain(dial_error(error)))?;
        Ok((client, connection, meter))
    }
}

impl Dial for Dialer {
    type Error = tokio_postgres::Error;

    fn route(&self) -> &Route {
        &self.route
    }
}

impl Opener for Dialer {
    type Connection = Opened;

    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        self.transport.resolve(name).await
    }

    async fn open(
        &self,
        endpoint: &Endpoint,
        credentials: Option<&Credentials>,
    ) -> Result<Self::Connection, Error> {
        let mut config = self.login.config(endpoint, credentials).await?;
        let mut opened = self.attempts(endpoint, &mut config).await;
        if opened.as_ref().is_err_and(refuses_options)
            && config.get_options().is_some()
            && self.login.startup.give_up_arguments()
        {
            config = self.login.config(endpoint, credentials).await?;
            opened = self.attempts(endpoint, &mut config).await;
        }
        opened.map_err(|error| match credentials {
            Some(_) => error,
            None => self.login.explain(error, &config),
        })
    }

    async fn role(&self, (client, connection, _): &mut Self::Connection) -> Result<Role, Error> {
        // Since version 14 the server says this unasked. A pooler repeats what it once heard.
        if let Some(standby) = connection.parameter("in_hot_standby")
            && let Some(read_only) = connection.parameter("default_transaction_read_only")
            && self.behind_pooler != Some(true)
        {
            return Ok(Role {
                writable: standby == "off" && read_only == "off",
                standby: standby == "on",
            });
        }
        let unanswered = || Error::new(ErrorKind::Unavailable, "the server did not tell its role");
        let replies = tokio::select! {
            biased;
            replies = client.simple_query(ROLE_QUERY) => replies.map_err(dial_error)?,
            ended = drive(connection) => return Err(ended.map_or_else(unanswered, dial_error)),
        };
        let role = replies.iter().find_map(|reply| match reply {
            SimpleQueryMessage::Row(row) => Some(Role {
                writable: row.try_get(0).ok()?? == "t",
                standby: row.try_get(1).ok()?? == "t",
            }),
            _ => None,
        });
        role.ok_or_else(unanswered)
    }

    async fn close(&self, (client, mut connection, _): Self::Connection) {
        drop(client);
        drive(&mut connection).await;
    }
}

/// Does a connection's I/O until it ends.
async fn drive(connection: &mut Connection) -> Option<tokio_postgres::Error> {
    loop {
        if let Err(error) = poll_fn(|context| connection.poll_message(context)).await? {
            return Some(error);
        }
    }
}

impl fmt::Debug for Dialer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dialer")
            .field("hosts", &self.route.hosts())
            .field("tls", &self.tls)
            .finish_non_exhaustive()
    }
}
