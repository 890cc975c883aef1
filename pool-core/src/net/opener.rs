//! A driver's part in a dial.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use futures_util::TryFutureExt;

use super::{Credentials, Endpoint, Reached, Role, Route};
use crate::Error;

/// Opens connections at one address. Each future may be dropped at its deadline.
pub trait Opener: Sync {
    /// An authenticated connection.
    type Connection: Send;

    /// Looks up a name.
    fn resolve(&self, name: &str) -> impl Future<Output = io::Result<Vec<IpAddr>>> + Send {
        super::resolve(name)
    }

    /// Connects and logs in, with `credentials` in place of the URL's if there are any.
    fn open(
        &self,
        endpoint: &Endpoint,
        credentials: Option<&Credentials>,
    ) -> impl Future<Output = Result<Self::Connection, Error>> + Send;

    /// Learns the server's role. It is asked only when there is a choice to make.
    fn role(
        &self,
        connection: &mut Self::Connection,
    ) -> impl Future<Output = Result<Role, Error>> + Send;

    /// Says goodbye to a server in the wrong role.
    fn close(&self, connection: Self::Connection) -> impl Future<Output = ()> + Send;
}

/// An [`Opener`] with a [`Route`] of its own.
pub trait Dial: Opener + Sized {
    /// The driver's error.
    type Error;

    /// Where it dials.
    fn route(&self) -> &Route;

    /// See [`Route::dial`].
    fn dial(&self, timeout: Duration) -> impl Future<Output = Dialed<Self>> + Send {
        self.route().dial(self, timeout).map_err(Error::cast)
    }

    /// See [`Route::dial_again`].
    fn dial_again(
        &self,
        endpoint: &Endpoint,
        timeout: Duration,
    ) -> impl Future<Output = Dialed<Self>> + Send {
        (self.route().dial_again(self, endpoint, timeout)).map_err(Error::cast)
    }
}

type Dialed<D> = Result<Reached<<D as Opener>::Connection>, Error<<D as Dial>::Error>>;
