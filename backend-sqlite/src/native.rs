//! A connection with the few SQLite calls that rusqlite does not offer.

#![expect(
    unsafe_code,
    reason = "rusqlite cannot read the deferred foreign key count, clear the last rowid, keep a \
              statement outside the user's cache, or give a busy handler state in every version"
)]

use std::ffi::{CStr, CString, c_int, c_void};
use std::mem;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Duration;

use rusqlite::{Connection, ffi};

use crate::guard::{Guard, SAVEPOINT};
use crate::imprint::Imprint;
use crate::keys;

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
    /// Never run. SQLite expires it when an option, a function or a collation is replaced.
    Canary,
}

impl Control {
    const COUNT: usize = Self::Canary as usize + 1;

    fn sql(self) -> String {
        match self {
            Self::BeginRead | Self::Canary => "BEGIN".into(),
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
        }
    }
}

pub(crate) struct Native {
    /// Lent mutably only by `unwire`, so it is never swapped or closed under the statements.
    connection: Connection,
    statements: [Option<NonNull<ffi::sqlite3_stmt>>; Control::COUNT],
    guard: Arc<Guard>,
    /// Whether the busy handler and the rollback hook point to the guard.
    wired: bool,
    /// `None` only until it has been wired.
    imprint: Option<Imprint>,
}

// SAFETY: the statements belong to the connection, move with it, and are used only through `self`,
// which is not `Sync`.
unsafe impl Send for Native {}

impl Native {
    pub(crate) fn new(connection: Connection, guard: Arc<Guard>) -> rusqlite::Result<Self> {
        let mut native = Self {
            connection,
            statements: [None; Control::COUNT],
            guard,
            wired: false,
            imprint: None,
        };
        native.statement(Control::Canary)?;
        native.wire();
        native.imprint = Some(Imprint::of(&native.connection)?);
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

    /// Takes the pool's statements and callbacks off the connection, which may then be put to
    /// any use. It counts as changed from here on.
    pub(crate) fn unwire(&mut self, lock_wait: Duration) -> &mut Connection {
        for statement in self.statements.iter_mut().filter_map(Option::take) {
            // SAFETY: it is live, and has just left the only place that knows it.
            unsafe { ffi::sqlite3_finalize(statement.as_ptr()) };
        }
        if mem::take(&mut self.wired) {
            let millis = c_int::try_from(lock_wait.as_millis()).unwrap_or(c_int::MAX);
            // SAFETY: the handle is open. A busy timeout replaces the busy handler.
            unsafe {
                ffi::sqlite3_busy_timeout(self.handle(), millis);
                ffi::sqlite3_rollback_hook(self.handle(), None, ptr::null_mut());
            }
        }
        &mut self.connection
    }

    #[inline]
    pub(crate) fn run(&mut self, control: Control) -> rusqlite::Result<()> {
        let statement = self.statement(control)?.as_ptr();
        // SAFETY: the statement is live, and `&mut self` excludes any other use of the connection.
        let code = unsafe {
            ffi::sqlite3_step(statement);
            ffi::sqlite3_reset(statement)
        };
        self.check(code)
    }

    /// Forgets the last caller's rowid, and puts back any callback that it replaced.
    #[inline]
    pub(crate) fn forget_last_caller(&mut self) {
        // SAFETY: the handle is open.
        unsafe { ffi::sqlite3_set_last_insert_rowid(self.handle(), 0) };
        self.wire();
    }

    /// Whether it was changed in a way that no statement shows, as by adding a function.
    #[inline]
    pub(crate) fn was_reconfigured(&mut self) -> bool {
        let canary = self.statements[Control::Canary as usize];
        // SAFETY: the statement is live.
        canary.is_none_or(|canary| unsafe { ffi::sqlite3_expired(canary.as_ptr()) } != 0)
            || !self.guard.is_intact()
            || !(self.imprint.as_mut()).is_some_and(|imprint| imprint.matches(&self.connection))
    }

    /// Whether a transaction is open, or a leaked statement holds a lock.
    #[inline]
    pub(crate) fn is_engaged(&self) -> bool {
        // SAFETY: the handle is open, and a null name stands for every schema.
        let state = unsafe { ffi::sqlite3_txn_state(self.handle(), ptr::null()) };
        state != ffi::SQLITE_TXN_NONE || !self.connection.is_autocommit()
    }

    /// Whether the count of deferred foreign key violations is above zero.
    pub(crate) fn counts_violations(&self) -> bool {
        let (mut broken, mut peak) = (0, 0);
        let counter = ffi::SQLITE_DBSTATUS_DEFERRED_FKS;
        // SAFETY: the handle is open, and both pointers are to live integers.
        unsafe { ffi::sqlite3_db_status(self.handle(), counter, &mut broken, &mut peak, 0) };
        broken != 0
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
            ffi::sqlite3_busy_handler(self.handle(), Some(on_busy), guard);
            ffi::sqlite3_rollback_hook(self.handle(), Some(on_rollback), guard);
        }
        self.wired = true;
    }

    #[inline]
    fn statement(&mut self, control: Control) -> rusqlite::Result<NonNull<ffi::sqlite3_stmt>> {
        match self.statements[control as usize] {
            Some(statement) => Ok(statement),
            None => self.prepare(control),
        }
    }

    #[cold]
    fn prepare(&mut self, control: Control) -> rusqlite::Result<NonNull<ffi::sqlite3_stmt>> {
        let sql = CString::new(control.sql())?;
        let (handle, mut statement) = (self.handle(), ptr::null_mut());
        // SAFETY: the handle is open, the text ends in NUL, and the tail may be null.
        let code = unsafe {
            ffi::sqlite3_prepare_v2(handle, sql.as_ptr(), -1, &mut statement, ptr::null_mut())
        };
        self.check(code)?;
        self.statements[control as usize] = NonNull::new(statement);
        NonNull::new(statement).ok_or(rusqlite::Error::InvalidQuery)
    }

    #[inline]
    fn check(&self, code: c_int) -> rusqlite::Result<()> {
        match code {
            ffi::SQLITE_OK => Ok(()),
            _ => Err(self.last_error(code)),
        }
    }

    #[cold]
    fn last_error(&self, code: c_int) -> rusqlite::Error {
        // SAFETY: the handle is open. The text is never null, and is copied before the next call.
        let message = unsafe { CStr::from_ptr(ffi::sqlite3_errmsg(self.handle())) };
        failure(code, &message.to_string_lossy())
    }

    #[inline]
    fn handle(&self) -> *mut ffi::sqlite3 {
        // SAFETY: no caller closes the handle or keeps it.
        unsafe { self.connection.handle() }
    }
}

impl Drop for Native {
    fn drop(&mut self) {
        self.unwire(Duration::ZERO);
        // A statement that a closure leaked keeps SQLite from closing, so free the locks first.
        let handle = self.handle();
        let mut statement = ptr::null_mut();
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
    }
}

/// The error that SQLite gives for `code`.
pub(crate) fn failure(code: c_int, message: &str) -> rusqlite::Error {
    rusqlite::Error::SqliteFailure(ffi::Error::new(code), Some(message.to_owned()))
}
