//! Building a pool.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use millpond_core::{Settings, block_on};
use rusqlite::Connection;

use crate::connect::{Hook, Location};
use crate::database::Database;
use crate::read::Readers;
use crate::write::Writer;
use crate::{Pool, Result};

/// Settings and hooks for a [`Pool`] that is yet to be opened.
///
/// `min_size` and `max_size` count the readers; the writer is one more. `own_runtime` is on unless
/// you turn it off, since SQLite needs nothing from your runtime.
#[must_use]
pub struct Builder {
    location: Result<Location>,
    settings: Settings,
    after_connect: Vec<Hook>,
}

impl Builder {
    pub(crate) fn new(target: &Path) -> Self {
        let (location, settings) = match Location::parse(target) {
            Ok((location, settings)) => (Ok(location), settings),
            Err(error) => (Err(error), Settings::default()),
        };
        Self {
            location,
            settings,
            after_connect: Vec::new(),
        }
    }

    millpond_core::settings_methods!(settings);

    /// Adds functions, collations and pragmas to every connection, the writer first. Hooks run in
    /// the order in which they were added, and a pragma that one sets overrides the pool's default.
    ///
    /// It runs each time a connection is opened or reset, so a migration belongs on a lease. It
    /// must not set the authorizer, the commit or rollback hook, or the progress handler.
    pub fn after_connect(
        mut self,
        hook: impl Fn(&mut Connection) -> rusqlite::Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.after_connect.push(Box::new(hook));
        self
    }

    /// Opens the writer and `min_size` readers, and creates the file if there is none.
    pub async fn open(self) -> Result<Pool> {
        let (writer, readers) = self.split()?;
        Ok(Pool::new(writer.connect().await?, readers.connect().await?))
    }

    /// As [`open`](Self::open), for a plain thread. It needs no runtime.
    pub fn open_blocking(self) -> Result<Pool> {
        block_on("open_blocking", self.open()).map_err(millpond_core::Error::cast)?
    }

    /// Builds the pool without waiting for the file. Only a bad URL or bad settings fail.
    pub fn lazy(self) -> Result<Pool> {
        let (writer, readers) = self.split()?;
        Ok(Pool::new(writer.lazy()?, readers.lazy()?))
    }

    fn split(
        self,
    ) -> Result<(
        millpond_core::Builder<Writer>,
        millpond_core::Builder<Readers>,
    )> {
        let mut settings = self.settings;
        settings.own_runtime.get_or_insert(true);
        let config = settings.resolve(Duration::MAX);
        let config = config.map_err(millpond_core::Error::cast)?;
        let for_writer = (settings.clone())
            .name(format!("{}.writer", config.name))
            .min_size(config.min_size.min(1))
            .max_size(1);
        let database = Database::new(self.location?, config, self.after_connect);
        Ok((
            millpond_core::Pool::builder(Writer(Arc::clone(&database))).settings(for_writer),
            millpond_core::Pool::builder(Readers(database)).settings(settings),
        ))
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("location", &self.location)
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}
