//! Whether a server does any work, and whether its host answers at all.

use std::io::ErrorKind::{HostUnreachable, NetworkDown, NetworkUnreachable, TimedOut};

use millpond_core::net::{Credentials, Endpoint, Opener, Role};
use millpond_core::sql::{Fault, SILENCE_PROBE};
use millpond_core::{Error, ErrorKind};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, IoError};
use tokio::time::timeout;

use crate::connect::Dialer;
use crate::fault::{failure, optional};
use crate::statements;

/// Passes over a node that takes logins but has lost its cluster.
pub(crate) struct Working<'a>(pub(crate) &'a Dialer);

impl Opener for Working<'_> {
    type Connection = Conn;

    async fn open(
        &self,
        endpoint: &Endpoint,
        credentials: Option<&Credentials>,
    ) -> Result<Conn, Error> {
        let mut conn = self.0.open(endpoint, credentials).await?;
        let Err(failure) = optional(conn.query_drop(statements::NOTHING).await.map_err(failure))
        else {
            return Ok(conn);
        };
        self.close(conn).await;
        let context = match failure.fault {
            Fault::NotReady => "the server is not ready for work",
            _ => "the connection was lost",
        };
        Err(failure
            .error
            .reframe(ErrorKind::Unavailable, context)
            .cast())
    }

    async fn role(&self, conn: &mut Conn) -> Result<Role, Error> {
        self.0.role(conn).await
    }

    async fn close(&self, conn: Conn) {
        self.0.close(conn).await;
    }
}

/// The driver cannot bound how long the kernel waits for a host that has gone, so the pool asks
/// whether the host still takes connections. A refusal is an answer.
pub(crate) async fn is_silent(
    dialer: &Dialer,
    endpoint: &Endpoint,
    dial_error: Option<&crate::Error>,
) -> bool {
    let is_unreachable = |error: &std::io::Error| {
        matches!(
            error.kind(),
            HostUnreachable | NetworkUnreachable | NetworkDown | TimedOut
        )
    };
    match (dial_error.and_then(crate::Error::driver), endpoint) {
        (Some(mysql_async::Error::Io(IoError::Io(error))), _) => is_unreachable(error),
        // Only now, since the server counts a connection without a login against this client.
        (None, Endpoint::Tcp { address, .. }) => {
            let connected = timeout(SILENCE_PROBE, dialer.knock(*address)).await;
            connected.map_or(true, |it| it.is_err_and(|error| is_unreachable(&error)))
        }
        _ => false,
    }
}
