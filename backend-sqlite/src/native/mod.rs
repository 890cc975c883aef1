//! A connection with the few SQLite calls that rusqlite does not offer.

#![expect(
    unsafe_code,
    reason = "this module wraps the documented calls that rusqlite lacks, or has only with \
              features or in versions that the crate does not ask for"
)]

mod baseline;
mod callbacks;
#[cfg(all(unix, target_pointer_width = "64"))]
pub(crate) mod fork;
pub(crate) mod memory;
mod names;
mod statement;

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::time::Duration;
use std::{mem, ptr};

use rusqlite::{Connection, ffi};

use self::baseline::Baseline;
pub(crate) use self::callbacks::{Callbacks, Sentinels};
pub(crate) use self::names::{Allotment, Lookaside};
pub(crate) use self::statement::Activity;
use self::statement::{Statement, running};
use crate::guard::{Findings, Guard, SAVEPOINT};
use crate::write::keys;

/// The pool's own statements. They stay out of the statement cache, where a closure could pick them
/// up without the guard being asked.
#[derive(Clone, Copy)]
pub(crate) enum Control {
    BeginRead,
    BeginWrite,
    Commit,
    Rollback,
    Savepoint,
    Release,
    RollbackToSavepoint,
    BeginProbe,
    AddOrphan,
    RemoveOrphan,
    UndoProbe,
    EndProbe,
    /// Takes the snapshot of the files that each transaction covers, and reads their schemas.
    Snapshot,
    /// Reads the schemas of the other files.
    OtherSchemas,
    /// Does nothing. SQLite prepares it again once an option, a function or a collation is replaced.
    Canary,
}

impl Control {
    const COUNT: usize = Self::Canary as usize + 1;

    fn sql(self, schemas: &Schemas) -> String {
        let touch = |names: &[String]| {
            let select = |name: &String| {
                let name = name.replace('"', "\"\"");
                format!(r#"SELECT 1 FROM "{name}".sqlite_schema"#)
            };
            let selects: Vec<_> = names.iter().map(select).collect();
            selects.join(" UNION ALL ") + " LIMIT 0"
        };
        match self {
            Self::BeginRead => "BEGIN".into(),
            Self::BeginWrite => "BEGIN IMMEDIATE".into(),
            Self::Commit => "COMMIT".into(),
            Self::Rollback => "ROLLBACK".into(),
            Self::Savepoint => format!("SAVEPOINT {SAVEPOINT}"),
            Self::Release => format!("RELEASE {SAVEPOINT}"),
            Self::RollbackToSavepoint => format!("ROLLBACK TO {SAVEPOINT}"),
            Self::BeginProbe => "SAVEPOINT millpond_keys".into(),
            Self::AddOrphan => keys::ADD_ORPHAN.into(),
            Self::RemoveOrphan => keys::REMOVE_ORPHAN.into(),
            Self::UndoProbe => "ROLLBACK TO millpond_keys".into(),
            Self::EndProbe => "RELEASE millpond_keys".into(),
            Self::Snapshot => touch(&schemas.in_snapshot),
            Self::OtherSchemas => touch(&schemas.others),
            Self::Canary => "SELECT 1 LIMIT 0".into(),
        }
    }
}

/// The names of a connection's databases.
pub(crate) struct Schemas {
    pub(crate) in_snapshot: Vec<String>,
    pub(crate) others: Vec<String>,
}

pub(crate) struct Native {
    /// Lent mutably only by `unwire`, so it is never swapped or closed under the statements.
    connection: Connection,
    statements: [Option<Statement>; Control::COUNT],
    schemas: Schemas,
    guard: Arc<Guard>,
    /// Whether the busy handler and the rollback hook point to the guard.
    wired: bool,
    baseline: Baseline,
}

impl Native {
    /// Takes the connection as it now is for the clean one.
    pub(crate) fn new(
        connection: Connection,
        guard: Arc<Guard>,
        schemas: Schemas,
        (kept, allotment): (Callbacks, Allotment),
    ) -> rusqlite::Result<Self> {
        let mut native = Self {
            baseline: Baseline::of(&connection, kept, allotment)?,
            connection,
            statements: [const { None }; Control::COUNT],
            schemas,
            guard,
            wired: false,
        };
        native.wire();
        native.statement(Control::Canary)?;
        native.statement(Control::Snapshot)?;
        if native.has_other_schemas() {
            native.statement(Control::OtherSchemas)?;
        }
        Ok(native)
    }

    #[inline]
    pub(crate) fn connection(&self) -> &Connection {
        &self.connection
    }

    #[inline]
    pub(crate) fn guard(&self) -> &Arc<Guard> {
        &self.guard
    }

    #[inline]
    pub(crate) fn has_other_schemas(&self) -> bool {
        !self.schemas.others.is_empty()
    }

    pub(crate) fn is_wired(&self) -> bool {
        self.wired
    }

    /// Takes the pool's statements and callbacks off the connection, which may then be put to
    /// any use. It counts as changed from here on.
    pub(crate) fn unwire(&mut self, lock_wait: Duration) -> &mut Connection {
        self.statements.fill_with(|| None);
        if mem::take(&mut self.wired) {
            let millis = c_int::try_from(lock_wait.as_millis()).unwrap_or(c_int::MAX);
            // SAFETY: the handle is open. A busy timeout replaces the busy handler.
            unsafe {
                ffi::sqlite3_busy_timeout(handle(&self.connection), millis);
                ffi::sqlite3_rollback_hook(handle(&self.connection), None, ptr::null_mut());
            }
        }
        &mut self.connection
    }

    /// Frees every lock, which closing would not do if a closure has leaked a statement.
    pub(crate) fn end_use(&mut self) -> &Connection {
        let (handle, mut statement) = (handle(self.unwire(Duration::ZERO)), ptr::null_mut());
        loop {
            // SAFETY: the handle is open, and `statement` is null or one of its own.
            statement = unsafe { ffi::sqlite3_next_stmt(handle, statement) };
            if statement.is_null() {
                break;
            }
            // SAFETY: it is live, and nothing borrows the connection to be running it.
            unsafe { ffi::sqlite3_reset(statement) };
        }
        if !self.connection.is_autocommit() {
            // Closing rolls back too, where it can.
            let _ = self.connection.execute_batch("ROLLBACK");
        }
        &self.connection
    }

    #[inline]
    pub(crate) fn run(&mut self, control: Control) -> rusqlite::Result<()> {
        self.statement(control)?.run()
    }

    /// Runs [`Control::Snapshot`] or [`Control::OtherSchemas`], and says whether a schema has
    /// changed. It must come between two closures, after [`restore`](Self::restore).
    #[inline]
    pub(crate) fn refresh(&mut self, control: Control) -> rusqlite::Result<bool> {
        let changed = self.expires(control)?;
        if changed {
            // A cached statement would give its old column names until its first step.
            self.connection.flush_prepared_statement_cache();
            self.expires(Control::Canary)?;
        }
        Ok(changed)
    }

    /// Forgets the last caller's rowid, and notes what [`restore`](Self::restore) compares with.
    #[inline]
    pub(crate) fn before_closure(&mut self) {
        self.baseline.before_closure(&self.connection);
        // SAFETY: the handle is open.
        unsafe { ffi::sqlite3_set_last_insert_rowid(handle(&self.connection), 0) };
    }

    /// Undoes what a closure has changed without a statement, where SQLite has a call for that.
    /// Returns whether the connection is now as it was set up.
    #[inline]
    pub(crate) fn restore(&mut self, findings: &Findings) -> bool {
        self.wire();
        self.baseline.restore(&self.connection);
        if !self.guard.is_intact() {
            // What took the pool's place must have no say in a commit that others share.
            callbacks::remove_vetoes(&self.connection);
            return false;
        }
        // Savepoints and virtual tables take lookaside memory as well.
        let may_have_freed = findings.rolled_back || findings.unloaded_table;
        !findings.left_state
            && self.expires(Control::Canary) == Ok(false)
            && self.baseline.matches(&self.connection, may_have_freed)
    }

    /// Makes the next statement fail if a closure has leaked a running one, since SQLite forgets an
    /// interrupt only once nothing runs. That takes constant time, but would harm a write.
    #[inline]
    pub(crate) fn interrupt(&self) {
        // SAFETY: the handle is open.
        unsafe { ffi::sqlite3_interrupt(handle(&self.connection)) };
    }

    /// Whether a closure has leaked a running statement.
    pub(crate) fn has_leak(&self) -> bool {
        // SAFETY: the handle is open, and no statement is finalized meanwhile.
        unsafe { running(handle(&self.connection)).next().is_some() }
    }

    /// Ends the statements that a closure has leaked.
    pub(crate) fn reset_leaks(&mut self) {
        // SAFETY: the handle is open, and nothing borrows the connection to be running them. A
        // reset finalizes only statements that are nested in its own.
        unsafe {
            while let Some(statement) = running(handle(&self.connection)).next() {
                ffi::sqlite3_reset(statement);
            }
        }
    }

    /// Whether a transaction is open, or a leaked statement or blob holds a lock.
    #[inline]
    pub(crate) fn is_engaged(&self) -> bool {
        // SAFETY: the handle is open, and a null name stands for every schema.
        let state = unsafe { ffi::sqlite3_txn_state(handle(&self.connection), ptr::null()) };
        state != ffi::SQLITE_TXN_NONE || !self.connection.is_autocommit()
    }

    /// Whether the count of deferred foreign key violations is above zero.
    pub(crate) fn counts_violations(&self) -> bool {
        status(&self.connection, ffi::SQLITE_DBSTATUS_DEFERRED_FKS, false).0 != 0
    }

    /// Frees the pages in the cache.
    pub(crate) fn release_memory(&self) {
        // SAFETY: the handle is open.
        unsafe { ffi::sqlite3_db_release_memory(handle(&self.connection)) };
    }

    /// Runs a statement, and says whether SQLite had to prepare it again.
    #[inline]
    fn expires(&mut self, control: Control) -> rusqlite::Result<bool> {
        let statement = self.statement(control)?;
        statement.run()?;
        Ok(statement.take_reprepared())
    }

    /// rusqlite's own `rollback_hook` will not do: 0.44 frees the closure and then calls it, if the
    /// connection is closed inside a transaction.
    #[inline]
    fn wire(&mut self) {
        unsafe extern "C" fn on_busy(guard: *mut c_void, tries: c_int) -> c_int {
            // SAFETY: `Native` keeps the guard alive until it has removed this callback.
            let guard = unsafe { &*guard.cast::<Guard>() };
            guard.wait_for_lock(tries == 0).into()
        }
        unsafe extern "C" fn on_rollback(guard: *mut c_void) {
            // SAFETY: as above.
            unsafe { &*guard.cast::<Guard>() }.note_rollback();
        }
        let guard = Arc::as_ptr(&self.guard).cast_mut().cast();
        // SAFETY: the handle is open, and both callbacks read the pointer as what it is.
        unsafe {
            ffi::sqlite3_busy_handler(handle(&self.connection), Some(on_busy), guard);
            ffi::sqlite3_rollback_hook(handle(&self.connection), Some(on_rollback), guard);
        }
        self.wired = true;
    }

    #[inline]
    fn statement(&mut self, control: Control) -> rusqlite::Result<&mut Statement> {
        match &mut self.statements[control as usize] {
            Some(statement) => Ok(statement),
            vacant => {
                let sql = control.sql(&self.schemas);
                // SAFETY: `unwire` drops it before the connection can be closed or lent mutably.
                Ok(vacant.insert(unsafe { Statement::prepare(&self.connection, &sql) }?))
            }
        }
    }
}

impl Drop for Native {
    fn drop(&mut self) {
        self.unwire(Duration::ZERO);
    }
}

/// The error that SQLite gives for `code`.
pub(crate) fn failure(code: c_int, message: &str) -> rusqlite::Error {
    rusqlite::Error::SqliteFailure(ffi::Error::new(code), Some(message.to_owned()))
}

/// How the last call on the connection failed, if it did.
pub(crate) fn last_failure(connection: &Connection) -> Option<rusqlite::Error> {
    let handle = handle(connection);
    // SAFETY: the handle is open.
    unsafe {
        let code = ffi::sqlite3_extended_errcode(handle);
        (code != ffi::SQLITE_OK).then(|| statement::error(handle, code))
    }
}

/// The two figures that `sqlite3_db_status` gives.
#[inline]
fn status(connection: &Connection, figure: c_int, reset: bool) -> (c_int, c_int) {
    let (mut current, mut highest) = (0, 0);
    // SAFETY: the handle is open, and both pointers are to live integers.
    unsafe {
        ffi::sqlite3_db_status(
            handle(connection),
            figure,
            &mut current,
            &mut highest,
            reset.into(),
        )
    };
    (current, highest)
}

#[inline]
fn handle(connection: &Connection) -> *mut ffi::sqlite3 {
    // SAFETY: no caller closes the handle, or uses it once the connection is gone.
    unsafe { connection.handle() }
}
