//! Credentials that are fetched for each dial.

use std::fmt;
use std::future::Future;
use std::sync::Arc;

use futures_util::future::{BoxFuture, FutureExt, TryFutureExt};

use crate::{BoxError, Error, ErrorKind};

/// What one dial logs in with. Its `Debug` form leaves out the password.
#[derive(Clone)]
pub struct Credentials {
    user: Option<String>,
    password: String,
}

impl Credentials {
    /// A user and its password.
    pub fn new(user: impl Into<String>, password: impl Into<String>) -> Self {
        Self {
            user: Some(user.into()),
            password: password.into(),
        }
    }

    /// A password or token for the user that the URL names.
    pub fn from_password(password: impl Into<String>) -> Self {
        Self {
            user: None,
            password: password.into(),
        }
    }

    /// The user, if it replaces the URL's.
    pub fn user(&self) -> Option<&str> {
        self.user.as_deref()
    }

    /// The password.
    pub fn password(&self) -> &str {
        &self.password
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials")
            .field("user", &self.user)
            .finish_non_exhaustive()
    }
}

type Fetch = dyn Fn() -> BoxFuture<'static, Result<Credentials, BoxError>> + Send + Sync;

/// The user's source of [`Credentials`].
#[derive(Clone)]
pub struct Provider(Arc<Fetch>);

impl Provider {
    /// Wraps an async function.
    pub fn new<F, Fut, E>(fetch: F) -> Self
    where
        F: Fn() -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Credentials, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        Self(Arc::new(move || {
            fetch().map_err(|error| error.into()).boxed()
        }))
    }

    /// A secret store has outages as a server does, so its errors are not permanent.
    pub(super) async fn fetch(&self) -> Result<Credentials, Error> {
        (self.0)()
            .await
            .map_err(|cause| Error::new(ErrorKind::Unavailable, "").with_cause(cause))
    }
}

impl fmt::Debug for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Provider")
    }
}
