//! What a backend may ask of its pool.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::{Mutex, MutexGuard, Notify};

use crate::Config;

/// A backend's handle on the pool that it serves. It is cheap to clone, and keeps no connection
/// open.
#[derive(Clone)]
pub struct Context(Arc<ContextInner>);

struct ContextInner {
    config: Config,
    spare: Mutex<()>,
    errands_end: Arc<Notify>,
    retries: AtomicU64,
    pool: Box<dyn Fn(Notice) + Send + Sync>,
}

pub(crate) enum Notice {
    SuspectAll,
    RetireAll,
}

impl Context {
    pub(crate) fn new(config: Config, pool: impl Fn(Notice) + Send + Sync + 'static) -> Self {
        Self(Arc::new(ContextInner {
            config,
            spare: Mutex::default(),
            errands_end: Arc::default(),
            retries: AtomicU64::new(0),
            pool: Box::new(pool),
        }))
    }

    /// The settings that the pool was built with.
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    /// Waits for the right to open the pool's one connection beyond `max_size`. Hold it under a
    /// deadline.
    pub(crate) async fn spare(&self) -> MutexGuard<'_, ()> {
        self.0.spare.lock().await
    }

    /// Spawns work for the spare connection, as a task that does not outlive the pool's `close`.
    #[cfg(feature = "sql")]
    pub(crate) fn spawn_errand(
        &self,
        errand: impl Future + Send + 'static,
    ) -> tokio::task::JoinHandle<()> {
        let ended = Arc::clone(&self.0.errands_end).notified_owned();
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = ended => {}
                _ = errand => {}
            }
        })
    }

    pub(crate) fn end_errands(&self) {
        self.0.errands_end.notify_waiters();
    }

    /// Puts every connection under a check before its next loan. Call it when a call is overdue or
    /// abandoned, or when the server closes a connection unasked.
    pub fn suspect_all(&self) {
        (self.0.pool)(Notice::SuspectAll);
    }

    /// Replaces every connection, as when their server has stopped taking writes.
    pub fn retire_all(&self) {
        (self.0.pool)(Notice::RetireAll);
    }

    /// Counts a read or a transaction that is run again, for the statistics.
    #[cfg(feature = "sql")]
    pub(crate) fn count_retry(&self) {
        self.0.retries.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn retries(&self) -> u64 {
        self.0.retries.load(Ordering::Relaxed)
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("config", self.config())
            .finish_non_exhaustive()
    }
}
