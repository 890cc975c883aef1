//! From a URL to an authenticated connection.

mod failure;
mod session;
mod target;
#[cfg(test)]
mod tests;
mod tls;
mod tunnel;

use std::net::SocketAddr;
use std::{fmt, io};

use millpond_core::net::{Credentials, Dial, Endpoint, Opener, Role, Route};
use millpond_core::{Error, Settings};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Opts, OptsBuilder};
use tokio::net::TcpStream;

use self::failure::dial_error;
pub use self::target::Target;
use self::tls::Tls;
pub use self::tunnel::Tunnel;

/// Aurora's replicas set only the second.
const ROLE_QUERY: &str = "SELECT @@global.read_only, @@global.innodb_read_only";

/// Opens connections to one [`Target`].
pub(crate) struct Dialer {
    pub(crate) route: Route,
    /// Each attempt adds its address and its TLS.
    opts: Opts,
    tls: Tls,
    session_setup: String,
    pub(crate) tunnel: Option<Box<dyn Tunnel>>,
}

impl Dialer {
    /// Also returns the pool settings that the target holds.
    pub(crate) fn new(target: Target) -> Result<(Self, Settings), crate::Error> {
        Self::parse(target).map_err(Error::cast)
    }

    fn parse(target: Target) -> Result<(Self, Settings), Error> {
        let (mut options, base) = target.into_options()?;
        let settings = target::take_settings(&mut options)?;
        let route = target::take_route(&mut options, base.as_ref())?;
        let opts = target::take_opts(&mut options, base.as_ref())?;
        let tls = Tls::take(&mut options, base.as_ref(), route.hosts())?;
        let session_setup = session::take_setup(&mut options)?;
        target::finish(options)?;
        let dialer = Self {
            route,
            opts,
            tls,
            session_setup,
            tunnel: None,
        };
        Ok((dialer, settings))
    }

    /// Changes the driver's options for later dials.
    pub(crate) fn tune(&mut self, change: impl FnOnce(OptsBuilder) -> OptsBuilder) {
        self.opts = change(OptsBuilder::from_opts(self.opts.clone())).into();
    }

    /// What the URL asks of a session, as the arguments of a `SET`. A dial does not run it, and a
    /// reset undoes it.
    pub(crate) fn session_setup(&self) -> &str {
        &self.session_setup
    }

    /// Connects, and hangs up at once.
    pub(crate) async fn knock(&self, address: SocketAddr) -> io::Result<()> {
        match &self.tunnel {
            Some(tunnel) => tunnel.connect(address).await.map(drop),
            None => TcpStream::connect(address).await.map(drop),
        }
    }

    async fn log_in(&self, endpoint: &Endpoint, opts: OptsBuilder) -> mysql_async::Result<Conn> {
        let (Some(tunnel), Endpoint::Tcp { address, .. }) = (&self.tunnel, endpoint) else {
            return Conn::new(opts).await;
        };
        let socket = tunnel.connect(*address).await?;
        let opts = opts.socket(Some((*socket).as_ref().to_string_lossy()));
        Conn::new(opts).await
    }

    fn opts_for(&self, endpoint: &Endpoint, credentials: Option<&Credentials>) -> OptsBuilder {
        let mut opts = OptsBuilder::from_opts(self.opts.clone());
        if let Some(credentials) = credentials {
            let user = credentials.user().or(self.opts.user());
            opts = opts.user(user).pass(Some(credentials.password()));
        }
        match endpoint {
            Endpoint::Tcp { name, address } => opts
                .socket(None::<String>)
                .ip_or_hostname(name)
                .tcp_port(address.port())
                .resolved_ips(Some([address.ip()])),
            Endpoint::Socket(path) => opts.socket(Some(path.to_string_lossy())),
        }
    }
}

impl Dial for Dialer {
    type Error = mysql_async::Error;

    fn route(&self) -> &Route {
        &self.route
    }
}

impl Opener for Dialer {
    type Connection = Conn;

    async fn open(
        &self,
        endpoint: &Endpoint,
        credentials: Option<&Credentials>,
    ) -> Result<Conn, Error> {
        let opts = self.opts_for(endpoint, credentials);
        if let Some(earlier_id) = self.tls.was_lacking(endpoint) {
            // A server that has restarted or been replaced counts its sessions anew, and may have TLS.
            match self.log_in(endpoint, opts.clone()).await {
                Ok(conn) if conn.id() > earlier_id => return Ok(conn),
                Ok(conn) => self.close(conn).await,
                Err(error) if failure::may_depend_on_tls(&error) => {}
                Err(error) => return Err(dial_error(error)),
            }
            self.tls.forget(endpoint);
        }
        let ssl = self.tls.ssl_opts(endpoint).await?;
        let opened = match self.log_in(endpoint, opts.clone().ssl_opts(ssl)).await {
            Err(refusal) if self.tls.may_go_without(&refusal) => {
                let opened = self.log_in(endpoint, opts).await;
                opened.inspect(|conn| self.tls.note_lacking(endpoint, conn.id()))
            }
            opened => opened,
        };
        opened.map_err(dial_error)
    }

    async fn role(&self, conn: &mut Conn) -> Result<Role, Error> {
        let flags = conn.query_first::<(String, String), _>(ROLE_QUERY).await;
        // MariaDB 12 answers with words.
        let is_off = |flag: &str| matches!(flag, "0" | "OFF");
        let flags = flags.map_err(dial_error)?;
        let writable = flags.is_some_and(|(server, engine)| is_off(&server) && is_off(&engine));
        Ok(Role {
            writable,
            standby: !writable,
        })
    }

    async fn close(&self, conn: Conn) {
        // The socket closes either way.
        let _ = conn.disconnect().await;
    }
}

impl fmt::Debug for Dialer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dialer")
            .field("hosts", &self.route.hosts())
            .field("tls", &self.tls.mode)
            .finish_non_exhaustive()
    }
}
