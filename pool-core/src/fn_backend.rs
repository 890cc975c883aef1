//! A backend made of closures.

use std::fmt;
use std::future::Future;
use std::time::Duration;

use crate::backend::DEFAULT_TRUST_WINDOW;
use crate::{Backend, BoxError, BoxFuture, Context, Error, ErrorKind};

type Open<C, E> = Box<dyn Fn() -> BoxFuture<'static, Result<C, E>> + Send + Sync>;
type Ping<C, E> = Box<dyn for<'a> Fn(&'a mut C) -> BoxFuture<'a, Result<(), E>> + Send + Sync>;
type Close<C> = Box<dyn Fn(C) -> BoxFuture<'static, ()> + Send + Sync>;

/// Pools anything that a closure can open.
///
/// It cannot see what a borrower does. A borrower that finds its connection broken, or leaves it in
/// mid-conversation, should [`discard`](crate::Lease::discard) the lease.
///
/// ```
/// # struct Thing;
/// # impl Thing {
/// #     async fn open() -> std::io::Result<Self> { Ok(Self) }
/// #     async fn ping(&mut self) -> std::io::Result<()> { Ok(()) }
/// #     async fn quit(self) {}
/// # }
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// use millpond_core::{FnBackend, Pool};
///
/// let backend = FnBackend::new(|| async { Thing::open().await })
///     .ping(|thing| Box::pin(thing.ping()))
///     .close(|thing| thing.quit());
/// let pool = Pool::builder(backend).max_size(8).connect().await?;
/// let mut thing = pool.acquire().await?;
/// thing.ping().await?;
/// # Ok(()) }
/// ```
pub struct FnBackend<C, E> {
    open: Open<C, E>,
    ping: Option<Ping<C, E>>,
    close: Option<Close<C>>,
}

impl<C, E> FnBackend<C, E> {
    /// Opens connections with `open`. Its errors count as an outage, unless one is an [`Error`] of a
    /// permanent kind such as [`ErrorKind::Rejected`].
    pub fn new<F>(open: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<C, E>> + Send + 'static,
    {
        Self {
            open: Box::new(move || Box::pin(open())),
            ping: None,
            close: None,
        }
    }

    /// Checks connections with `ping`. Without one, a connection is always taken to be alive.
    #[must_use]
    pub fn ping<F>(mut self, ping: F) -> Self
    where
        F: for<'a> Fn(&'a mut C) -> BoxFuture<'a, Result<(), E>> + Send + Sync + 'static,
    {
        self.ping = Some(Box::new(ping));
        self
    }

    /// Closes connections with `close`, whose result is ignored. Without one, they are dropped.
    #[must_use]
    pub fn close<F>(mut self, close: impl Fn(C) -> F + Send + Sync + 'static) -> Self
    where
        F: Future + Send + 'static,
    {
        self.close = Some(Box::new(move |connection| {
            let closing = close(connection);
            Box::pin(async move { drop(closing.await) })
        }));
        self
    }
}

impl<C: Send + 'static, E: Into<BoxError> + 'static> Backend for FnBackend<C, E> {
    type Connection = C;
    type Error = E;

    async fn dial(&self, _: &Context) -> Result<C, Error<E>> {
        (self.open)()
            .await
            .map_err(|error| match error.into().downcast::<Error>() {
                Ok(error) => error.cast(),
                Err(cause) => {
                    Error::new(ErrorKind::Unavailable, "the dial failed").with_cause(cause)
                }
            })
    }

    async fn check(&self, connection: &mut C) -> Result<(), Error<E>> {
        match &self.ping {
            Some(ping) => Ok(ping(connection).await?),
            None => Ok(()),
        }
    }

    async fn close(&self, connection: C, _: &Context) {
        if let Some(close) = &self.close {
            close(connection).await;
        }
    }

    fn trust_window(&self) -> Duration {
        match self.ping {
            Some(_) => DEFAULT_TRUST_WINDOW,
            None => Duration::MAX,
        }
    }
}

impl<C, E> fmt::Debug for FnBackend<C, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FnBackend").finish_non_exhaustive()
    }
}
