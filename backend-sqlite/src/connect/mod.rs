//! From a path or a URL to a connection that is ready for use.

mod failure;
mod files;
mod location;
mod schema;
mod setup;

use std::time::{Duration, Instant};

use parking_lot::RwLock;
use rusqlite::{Connection, OpenFlags};

pub(crate) use self::files::{Files, is_same_file};
use self::location::Access;
pub(crate) use self::location::Location;
pub(crate) use self::schema::{Schema, beside};
use self::setup::{must_not, set_defaults, wait_until};
use crate::Result;
use crate::database::Database;
use crate::guard::{Fixed, Guard};
use crate::native::{Callbacks, Lookaside, Native, Schemas, Sentinels};
use crate::write::keys::Keys;

pub(crate) type Hook = Box<dyn Fn(&mut Connection) -> rusqlite::Result<()> + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Reader,
    Writer,
}

/// What one opening leaves for the next.
#[derive(Default)]
pub(crate) struct Opening {
    has_opened: bool,
    /// Keeps a database in memory alive while the pool's connections come and go.
    anchor: Option<Connection>,
    writers_callbacks: Callbacks,
    lookaside: Lookaside,
}

/// A connection that is ready for use. It must end in [`Database::close`].
pub(crate) struct Opened {
    pub(crate) native: Native,
    pub(crate) lock_wait: Duration,
    pub(crate) read_only: bool,
    pub(crate) keys: Keys,
    /// Whether the main database is in WAL mode.
    pub(crate) has_log: bool,
    /// Whether no attached or temporary database can be part of a commit.
    pub(crate) writes_one_file: bool,
    /// A user who turns automatic checkpoints off, as a replicator needs, turns off the pool's too.
    pub(crate) checkpoints: bool,
    /// Whether no lock that a read takes keeps a writer out.
    pub(crate) shares_snapshots: bool,
}

impl Database {
    pub(crate) fn open(&self, role: Role) -> Result<Opened> {
        // Short of the pool's own deadline, so that the caller hears the cause.
        let patience = self.config.connect_timeout.mul_f32(0.8);
        let deadline = Instant::now() + patience;
        let _turn = self.turn(patience, None, RwLock::try_read_for)?;
        let mut opening = self.opening.lock();
        loop {
            if let Some(opened) = self.try_open(role, &mut opening, deadline)? {
                return Ok(opened);
            }
        }
    }

    pub(crate) fn close(&self, mut opened: Opened) {
        let mut files = self.files.lock();
        files.closing(opened.native.end_use());
        drop(opened);
    }

    /// Frees a database in memory, once no connection will be opened again.
    pub(crate) fn release(&self) {
        self.readers.settle();
        self.opening.lock().anchor = None;
    }

    /// `None` if it must be tried again, which happens at most once to a pool.
    fn try_open(
        &self,
        role: Role,
        opening: &mut Opening,
        deadline: Instant,
    ) -> Result<Option<Opened>> {
        self.check_files()?;
        let (first, writes) = (!opening.has_opened, role == Role::Writer);
        let explain = |error| self.cannot_open(error);
        let mut connection = self.connect(first).map_err(explain)?;
        let allotment = opening.lookaside.give(&connection);
        connection.set_prepared_statement_cache_capacity(self.config.statement_cache_size);
        connection.pragma_update(None, "foreign_keys", true)?;
        if self.location.path.is_none() && opening.anchor.is_none() {
            opening.anchor = Some(self.connect(first).map_err(explain)?);
        }
        let guard = Guard::install(&mut connection, self.location.path.is_none())?;
        let sentinels = (!self.after_connect.is_empty()).then(|| Sentinels::set(&connection));
        let setup = self.run_setup(&mut connection, &guard, deadline)?;
        let mut callbacks = Callbacks::default();
        if let Some(sentinels) = sentinels {
            let found = sentinels.look(&connection, writes.then_some(opening.writers_callbacks))?;
            if found.rollback_hook {
                return Err(must_not("set the rollback hook, which the pool needs"));
            }
            callbacks = found.callbacks;
            if found.lost_one {
                opening.writers_callbacks = callbacks;
                return Ok(None);
            }
        }
        let lock_wait = match setup.sets("busy_timeout") {
            true => Duration::from_millis(pragma::<u32>(&connection, "busy_timeout")?.into()),
            false => self.config.acquire_timeout,
        };
        wait_until(&connection, deadline)?;

        let schemas = Schema::all(&connection).map_err(explain)?;
        let mut read_only = schemas[0].read_only;
        if !read_only && !setup.sets("journal_mode") && (first || writes) {
            read_only = !self.switch_to_wal(&connection, &schemas, deadline)?;
        }
        set_defaults(&connection, &setup, deadline).map_err(explain)?;
        // Shows up a file that is no database, and spares the first caller the schema.
        let schema = connection.execute_batch("SELECT 1 FROM sqlite_schema");
        schema.map_err(explain)?;
        let (mut in_snapshot, mut others) = (Vec::new(), Vec::new());
        for schema in &schemas {
            let mode: String = schema
                .pragma(&connection, "journal_mode")
                .map_err(explain)?;
            if mode == "off" && !schema.read_only {
                return Err(must_not(
                    "turn the journal off, because a failed write could not be rolled back",
                ));
            }
            // A lock on an attached file without a log would hold up every commit, so a read takes
            // that only if it uses the file.
            match writes || schema.is_main() || mode == "wal" || schema.file.is_none() {
                true => in_snapshot.push(schema.name.clone()),
                false => others.push(schema.name.clone()),
            }
        }
        let has_log = schemas[0].has_log(&connection)?;
        let has_temp = setup.used_other_file
            && connection
                .prepare("SELECT 1 FROM temp.sqlite_schema")?
                .exists([])?;
        let writes_one_file = !has_temp && schemas[1..].iter().all(|schema| schema.read_only);
        if has_temp {
            in_snapshot.push("temp".into());
        }
        if !writes {
            connection.pragma_update(None, "query_only", true)?;
        }
        let keys = match writes && !read_only {
            true => Keys::prepare(&connection, &in_snapshot).map_err(explain)?,
            false => Keys::Unenforced,
        };
        guard.set_fixed(Fixed::of(&connection).map_err(explain)?);
        let opened = Opened {
            lock_wait,
            read_only,
            keys,
            has_log,
            writes_one_file,
            checkpoints: pragma::<i64>(&connection, "wal_autocheckpoint")? > 0,
            shares_snapshots: has_log && others.is_empty(),
            native: Native::new(
                connection,
                guard,
                Schemas {
                    in_snapshot,
                    others,
                },
                (callbacks, allotment),
            )?,
        };
        opening.has_opened = true;
        (self.files.lock()).opened(&schemas, self.location.path.as_deref());
        Ok(Some(opened))
    }

    fn connect(&self, first: bool) -> rusqlite::Result<Connection> {
        // Readers may write as far as the file goes, so that whichever connection closes last can
        // fold the log into it. ATTACH goes by the flags, and the main file by its URI.
        let access = match self.location.access {
            Access::ReadOnly => OpenFlags::SQLITE_OPEN_READ_ONLY,
            _ => OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE,
        };
        let flags = access | OpenFlags::SQLITE_OPEN_NO_MUTEX | OpenFlags::SQLITE_OPEN_URI;
        let uri = self
            .location
            .uri(first)
            .unwrap_or_else(|| self.memory_uri());
        Connection::open_with_flags(uri, flags)
    }
}

pub(crate) fn pragma<T: rusqlite::types::FromSql>(
    connection: &Connection,
    name: &str,
) -> rusqlite::Result<T> {
    connection.pragma_query_value(None, name, |row| row.get(0))
}
