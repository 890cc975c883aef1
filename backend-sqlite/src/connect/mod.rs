//! From a path or a URL to a connection that is ready for use.

mod failure;
mod location;

use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use rusqlite::{Connection, ErrorCode, MAIN_DB, OpenFlags, Row};

use self::location::Access;
pub(crate) use self::location::Location;
use crate::checkpoint;
use crate::database::Database;
use crate::guard::{Actor, Guard, LOCK_POLL, Terms};
use crate::keys::Keys;
use crate::native::{Control, Native};
use crate::{Error, ErrorKind, Result};

pub(crate) type Hook = Box<dyn Fn(&mut Connection) -> rusqlite::Result<()> + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Reader,
    Writer,
}

#[derive(Default)]
pub(crate) struct Files {
    opened: bool,
    /// Keeps a database in memory alive while the pool's connections come and go.
    anchor: Option<Connection>,
}

/// A connection that is ready for use.
pub(crate) struct Opened {
    pub(crate) native: Native,
    pub(crate) lock_wait: Duration,
    pub(crate) read_only: bool,
    pub(crate) keys: Keys,
    /// The log, if this connection should keep it short.
    pub(crate) log: Option<PathBuf>,
    /// Whether it is a reader whose snapshots keep no writer out, so that reads may share them.
    pub(crate) shares_snapshots: bool,
    /// When the read transaction began, if it is open and may be shared.
    pub(crate) snapshot: Option<Instant>,
}

impl Opened {
    /// Returns whether that has freed every lock.
    #[inline]
    pub(crate) fn end_read(&mut self) -> bool {
        self.snapshot = None;
        self.native.run(Control::Commit).is_ok() && !self.native.is_engaged()
    }
}

impl Database {
    pub(crate) fn open(&self, role: Role) -> Result<Opened> {
        // Short of the pool's own deadline, so that the caller hears the cause.
        let patience = self.config.connect_timeout.mul_f32(0.8);
        let deadline = Instant::now() + patience;
        let _turn = self.turn(patience, None, RwLock::try_read_for)?;
        let mut files = self.files.lock();
        let first = !files.opened;
        let explain = |error| self.cannot_open(error);
        let mut connection = self.connect(first).map_err(explain)?;
        if self.location.path.is_none() && files.anchor.is_none() {
            files.anchor = Some(self.connect(first).map_err(explain)?);
        }
        let guard = Guard::install(&mut connection, self.location.path.is_none())?;
        let set = self.run_setup(&mut connection, &guard, deadline)?;
        let sets = |pragma: &str| set.iter().any(|name| name == pragma);

        let lock_wait = match sets("busy_timeout") {
            true => Duration::from_millis(pragma::<u32>(&connection, "busy_timeout")?.into()),
            false => self.config.acquire_timeout,
        };
        wait_until(&connection, deadline)?;
        // The defaults come last, because `key` and `page_size` work only on an untouched file.
        let mut read_only = connection.is_readonly(MAIN_DB)?;
        if !read_only && !sets("journal_mode") && (first || role == Role::Writer) {
            match set_patiently(&connection, "journal_mode", "wal", deadline) {
                // The file may be written, but its folder may not, so it can have no journal.
                Err(error) if error.sqlite_error_code() == Some(ErrorCode::ReadOnly) => {
                    read_only = true
                }
                outcome => outcome.map_err(explain)?,
            }
        }
        for (name, value) in [
            ("synchronous", "full".to_owned()),
            ("journal_size_limit", checkpoint::KEPT.to_string()),
        ] {
            if !sets(name) {
                set_patiently(&connection, name, &value, deadline).map_err(explain)?;
            }
        }
        // Shows up a file that is no database, and spares the first caller the schema.
        let schema = connection.execute_batch("SELECT 1 FROM sqlite_schema");
        schema.map_err(explain)?;
        let has_log = pragma::<String>(&connection, "journal_mode")? == "wal";
        let log = match role {
            Role::Reader => {
                connection.pragma_update(None, "query_only", true)?;
                None
            }
            Role::Writer if has_log => log_to_tend(&connection)?,
            Role::Writer => None,
        };
        let keys = match role == Role::Writer && !read_only {
            true => Keys::prepare(&connection).map_err(explain)?,
            false => Keys::Unenforced,
        };
        let shares_snapshots =
            role == Role::Reader && has_log && every_file_has_log(&connection).map_err(explain)?;
        files.opened = true;
        Ok(Opened {
            native: Native::new(connection, guard)?,
            lock_wait,
            read_only,
            keys,
            log,
            shares_snapshots,
            snapshot: None,
        })
    }

    pub(crate) fn close(&self, opened: Opened) {
        let _one_at_a_time = self.files.lock();
        drop(opened);
    }

    /// Frees a database in memory, once no connection will be opened again.
    pub(crate) fn release(&self) {
        self.files.lock().anchor = None;
    }

    fn connect(&self, first: bool) -> rusqlite::Result<Connection> {
        // Readers may write as far as the file goes, so that whichever connection closes last can
        // fold the log into it. A file that vanishes is not made again, empty.
        let access = match self.location.access {
            Access::ReadOnly => OpenFlags::SQLITE_OPEN_READ_ONLY,
            Access::Create if first => {
                OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE
            }
            Access::Create | Access::Existing => OpenFlags::SQLITE_OPEN_READ_WRITE,
        };
        let flags = access | OpenFlags::SQLITE_OPEN_NO_MUTEX | OpenFlags::SQLITE_OPEN_URI;
        let connection = Connection::open_with_flags(&self.name, flags)?;
        connection.set_prepared_statement_cache_capacity(self.config.statement_cache_size);
        connection.pragma_update(None, "foreign_keys", true)?;
        Ok(connection)
    }

    /// Applies the URL's pragmas and the user's hooks, and returns the pragmas that they set.
    fn run_setup(
        &self,
        connection: &mut Connection,
        guard: &Arc<Guard>,
        deadline: Instant,
    ) -> Result<Vec<String>> {
        let preset = wait_until(connection, deadline)?;
        let terms = Terms {
            actor: Actor::Setup,
            ..Terms::default()
        };
        let (outcome, mut findings) = guard.watch(terms, || {
            for (name, value) in &self.location.pragmas {
                set_patiently(connection, name, value, deadline)
                    .map_err(|error| self.cannot_open(error))?;
            }
            let mut hooks = self.after_connect.iter();
            hooks.try_for_each(|hook| hook(connection).map_err(|error| self.setup_failed(error)))
        });
        if let Some(refusal) = findings.refusal {
            return Err(Error::new(ErrorKind::Misuse, refusal));
        }
        outcome.map_err(|panic| Error::from_panic("`after_connect`", &*panic))??;
        if pragma::<u32>(connection, "busy_timeout")? != preset {
            findings.pragmas.push("busy_timeout".into());
        }
        let sets_journal = findings.pragmas.iter().any(|name| name == "journal_mode");
        let fault = if !guard.is_intact() {
            "replace the authorizer, the commit hook or the progress handler, which the pool needs"
        } else if !connection.is_autocommit() {
            "leave a transaction open"
        } else if sets_journal && pragma::<String>(connection, "journal_mode")? == "off" {
            "turn the journal off, because a failed write could not be rolled back"
        } else {
            return Ok(findings.pragmas);
        };
        let message = format!("`after_connect` must not {fault}");
        Err(Error::new(ErrorKind::Misuse, message))
    }
}

/// `after_connect` may have attached files, each with a journal mode of its own.
fn every_file_has_log(connection: &Connection) -> rusqlite::Result<bool> {
    let mut all = true;
    connection.pragma_query(None, "database_list", |row| {
        let schema = row.get_ref("name")?.as_str()?;
        let is_wal = |row: &Row<'_>| Ok(row.get_ref(0)?.as_str()? == "wal");
        all &= row.get_ref("file")?.as_bytes()?.is_empty()
            || connection.pragma_query_value(Some(schema), "journal_mode", is_wal)?;
        Ok(())
    })?;
    Ok(all)
}

/// A user who turns automatic checkpoints off, as a replicator needs, turns off the pool's too.
fn log_to_tend(connection: &Connection) -> rusqlite::Result<Option<PathBuf>> {
    if pragma::<i64>(connection, "wal_autocheckpoint")? <= 0 {
        return Ok(None);
    }
    // SQLite has followed any symbolic link, and the log lies beside its target.
    connection.pragma_query_value(None, "database_list", |row| {
        let file = row.get_ref("file")?.as_bytes()?;
        Ok(Some(checkpoint::log_of(file)))
    })
}

pub(crate) fn pragma<T: rusqlite::types::FromSql>(
    connection: &Connection,
    name: &str,
) -> rusqlite::Result<T> {
    connection.pragma_query_value(None, name, |row| row.get(0))
}

/// Sets the busy timeout, and returns it in milliseconds.
fn wait_until(connection: &Connection, deadline: Instant) -> rusqlite::Result<u32> {
    let left = deadline.saturating_duration_since(Instant::now());
    connection.busy_timeout(left.min(Duration::from_secs(86_400)))?;
    pragma(connection, "busy_timeout")
}

/// A change of journal mode ignores the busy timeout, and fails when two processes start at once.
fn set_patiently(
    connection: &Connection,
    name: &str,
    value: &str,
    deadline: Instant,
) -> rusqlite::Result<()> {
    loop {
        match connection.pragma_update(None, name, value) {
            Err(error)
                if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy)
                    && Instant::now() < deadline =>
            {
                thread::sleep(LOCK_POLL);
            }
            outcome => return outcome,
        }
    }
}
