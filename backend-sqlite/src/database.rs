//! What all connections to one database share.

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use millpond_core::Config;
use parking_lot::{Mutex, RwLock};
use rusqlite::ffi;

use crate::connect::{Files, Hook, Location, Opening};
use crate::guard::LOCK_POLL;
use crate::idle::Usage;
use crate::native::{self, failure};
use crate::ticket::Ticket;
use crate::workers::chores;
use crate::write::Slot;
use crate::{Error, ErrorKind, Result, read};

pub(crate) struct Database {
    this: Weak<Self>,
    /// Alike for pools on the same path.
    pub(crate) id: u64,
    pub(crate) config: Config,
    pub(crate) location: Location,
    pub(crate) after_connect: Vec<Hook>,
    /// Held while a connection opens, which may wait for one that is about to close.
    pub(crate) opening: Mutex<Opening>,
    /// Also held while a connection closes. Of two that close at once, each would leave the log to
    /// the other.
    pub(crate) files: Mutex<Files>,
    /// Memory has no WAL, so readers and the writer exclude each other. They take turns here,
    /// because polling SQLite's locks would starve one side.
    turns: Option<RwLock<()>>,
    /// Whether the writer is waiting for another process, or gave up on it last time.
    pub(crate) contended: AtomicBool,
    pub(crate) readers: read::Connections,
    /// The writer, and for a moment its successor or a probe.
    writers: Mutex<Vec<Weak<Slot>>>,
    pub(crate) usage: Usage,
    has_stopped: AtomicBool,
}

impl Database {
    pub(crate) fn new(location: Location, config: Config, after_connect: Vec<Hook>) -> Arc<Self> {
        static IN_MEMORY: AtomicU64 = AtomicU64::new(0);
        #[cfg(all(unix, target_pointer_width = "64"))]
        native::fork::prepare();
        let id = match &location.path {
            Some(path) => BuildHasherDefault::<DefaultHasher>::default().hash_one(path),
            None => IN_MEMORY.fetch_add(1, Ordering::Relaxed),
        };
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            id,
            config,
            after_connect,
            opening: Mutex::default(),
            files: Mutex::default(),
            turns: location.path.is_none().then(RwLock::default),
            contended: AtomicBool::new(false),
            readers: read::Connections::default(),
            writers: Mutex::default(),
            usage: Usage::default(),
            has_stopped: AtomicBool::new(false),
            location,
        })
    }

    pub(crate) fn memory_uri(&self) -> String {
        let vfs = native::memory::vfs();
        format!("file:/{vfs}-{}?vfs={vfs}", self.id)
    }

    pub(crate) fn add_writer(&self, slot: &Arc<Slot>) {
        let mut writers = self.writers.lock();
        writers.retain(|writer| writer.strong_count() > 0);
        writers.push(Arc::downgrade(slot));
    }

    pub(crate) fn writers(&self) -> Vec<Arc<Slot>> {
        self.writers
            .lock()
            .iter()
            .filter_map(Weak::upgrade)
            .collect()
    }

    /// Fails once a file has been deleted or replaced.
    pub(crate) fn check_files(&self) -> Result<()> {
        let checked = self.files.lock().check();
        checked.inspect_err(|error| self.stop(error))
    }

    pub(crate) fn check_files_and_logs(&self) -> Result<()> {
        let checked = self.files.lock().check_logs();
        checked.inspect_err(|error| self.stop(error))?;
        self.check_files()
    }

    /// Closes every connection as soon as it is free. They read the old file, and share its index
    /// of the log with whoever opens the new one.
    fn stop(&self, error: &Error) {
        if let Some(database) = self.this.upgrade()
            && !self.has_stopped.swap(true, Ordering::Relaxed)
        {
            tracing::error!(%error, "the SQLite pool has stopped");
            self.readers.retire();
            chores().push(move || {
                database.readers.close_retired(&database);
                for writer in database.writers() {
                    writer.session.lock().close();
                }
            });
        }
    }

    /// Waits for a turn at a database in memory. A file needs none.
    #[inline]
    pub(crate) fn turn<'a, T>(
        &'a self,
        mut wait: Duration,
        ticket: Option<&Ticket>,
        take: impl Fn(&'a RwLock<()>, Duration) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(turns) = &self.turns else {
            return Ok(None);
        };
        // Short tries notice a cancel, and a writer needs a long one to outlast long readers.
        let mut try_for = 10 * LOCK_POLL;
        loop {
            if let Some(turn) = take(turns, try_for.min(wait)) {
                return Ok(Some(turn));
            }
            wait = wait.saturating_sub(try_for);
            if wait.is_zero() || ticket.is_some_and(Ticket::is_cancelled) {
                return Err(self.locked());
            }
            try_for *= 2;
        }
    }

    pub(crate) fn locked(&self) -> Error {
        let holder = match self.location.path {
            Some(_) => "another process, or a connection outside this pool",
            None => "a long `read`, `write` or lease, and in memory they must take turns",
        };
        Error::new(ErrorKind::Busy, format!("{self} is locked by {holder}"))
            .with_cause(failure(ffi::SQLITE_BUSY, "database is locked"))
    }
}

impl fmt::Display for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.location.path {
            Some(path) => path.display().fmt(f),
            None => f.write_str(":memory:"),
        }
    }
}
