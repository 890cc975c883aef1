//! The readers as the core sees them: it lends permits, and [`Connections`](super::Connections)
//! follows what happens to those.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use millpond_core::{Backend, Context, Inspection, Setup};

use crate::database::Database;
use crate::workers::{chores, off_thread};
use crate::{Error, Result};

pub(crate) struct Readers(pub(crate) Arc<Database>);

/// The right to one connection, for one read.
pub(crate) struct Permit {
    pub(super) database: Arc<Database>,
    /// What the last read has found out.
    pub(super) inspection: Inspection,
    closed: bool,
}

impl Permit {
    async fn fill(&self) -> Result<()> {
        let database = Arc::clone(&self.database);
        off_thread(move || {
            database.check_files()?;
            database.readers.fill(&database)
        })
        .await
    }

    /// No connection is this permit's own, so whatever ends it ends them all. Opening is cheap.
    fn close(&mut self) -> impl FnOnce() + use<> {
        self.closed = true;
        let database = Arc::clone(&self.database);
        database.readers.retire();
        move || database.readers.close_retired(&database)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if !self.closed {
            // This may be an async thread, and the last close checkpoints.
            chores().push(self.close());
        }
    }
}

impl Backend for Readers {
    type Connection = Permit;
    type Error = rusqlite::Error;

    async fn dial(&self, _: &Context) -> Result<Permit> {
        let database = Arc::clone(&self.0);
        off_thread(move || {
            database.check_files()?;
            database.readers.fill(&database)?;
            // Made here, so that it closes that connection if the dial has been cancelled.
            Ok(Permit {
                database,
                inspection: Inspection::default(),
                closed: false,
            })
        })
        .await
    }

    async fn check(&self, permit: &mut Permit) -> Result<()> {
        permit.fill().await
    }

    /// The read has closed its connection already.
    async fn reset(&self, permit: &mut Permit, _: &Context) -> Result<Setup> {
        permit.fill().await.map(|()| Setup::Wiped)
    }

    async fn close(&self, mut permit: Permit, _: &Context) {
        let close = permit.close();
        let close = move || {
            close();
            Ok::<_, Error>(())
        };
        let _ = off_thread(close).await;
    }

    #[inline]
    fn inspect(&self, permit: &mut Permit) -> Inspection {
        mem::take(&mut permit.inspection)
    }

    fn reports_deaths(&self) -> bool {
        true
    }

    fn trust_window(&self) -> Duration {
        Duration::MAX
    }
}
