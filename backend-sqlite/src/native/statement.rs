//! Statements that rusqlite does not manage.

use std::ffi::{CStr, CString, c_int};
use std::iter;
use std::ptr::{self, NonNull};

use rusqlite::{Connection, ffi};

use super::{failure, handle};

/// A statement that borrows nothing, and is in no cache.
pub(super) struct Statement(NonNull<ffi::sqlite3_stmt>);

// SAFETY: it moves with its connection, and is used only by whoever has that.
unsafe impl Send for Statement {}

impl Statement {
    /// The statement must be dropped before its connection is closed.
    #[cold]
    pub(super) unsafe fn prepare(connection: &Connection, sql: &str) -> rusqlite::Result<Self> {
        let (sql, handle) = (CString::new(sql)?, handle(connection));
        let (lasting, mut statement) = (ffi::SQLITE_PREPARE_PERSISTENT, ptr::null_mut());
        // SAFETY: the handle is open, the text ends in NUL, and the tail may be null.
        unsafe {
            let (text, tail) = (sql.as_ptr(), ptr::null_mut());
            match ffi::sqlite3_prepare_v3(handle, text, -1, lasting, &mut statement, tail) {
                ffi::SQLITE_OK => {
                    (NonNull::new(statement).map(Self)).ok_or(rusqlite::Error::InvalidQuery)
                }
                code => Err(error(handle, code)),
            }
        }
    }

    #[inline]
    pub(super) fn run(&mut self) -> rusqlite::Result<()> {
        let statement = self.0.as_ptr();
        // SAFETY: the statement is live, and so is its connection.
        unsafe {
            ffi::sqlite3_step(statement);
            match ffi::sqlite3_reset(statement) {
                ffi::SQLITE_OK => Ok(()),
                code => Err(error(ffi::sqlite3_db_handle(statement), code)),
            }
        }
    }

    /// Whether SQLite has prepared it again since this was last asked.
    #[inline]
    pub(super) fn take_reprepared(&mut self) -> bool {
        // SAFETY: the statement is live.
        unsafe {
            ffi::sqlite3_stmt_status(self.0.as_ptr(), ffi::SQLITE_STMTSTATUS_REPREPARE, 1) != 0
        }
    }
}

impl Drop for Statement {
    fn drop(&mut self) {
        // SAFETY: it is live, and nothing else knows it.
        unsafe { ffi::sqlite3_finalize(self.0.as_ptr()) };
    }
}

/// `handle` must be open.
#[cold]
pub(super) unsafe fn error(handle: *mut ffi::sqlite3, code: c_int) -> rusqlite::Error {
    // SAFETY: the text is never null, and is copied before the next call.
    let message = unsafe { CStr::from_ptr(ffi::sqlite3_errmsg(handle)) };
    failure(code, &message.to_string_lossy())
}

/// The statements that have begun and not ended. Blobs that are open for reading, which have no SQL,
/// are left out: an R*Tree keeps one until the commit.
///
/// `handle` must stay open, and keep its statements, while the iterator lives.
pub(super) unsafe fn running(
    handle: *mut ffi::sqlite3,
) -> impl Iterator<Item = *mut ffi::sqlite3_stmt> {
    // SAFETY: the caller's promise.
    let after = move |last| NonNull::new(unsafe { ffi::sqlite3_next_stmt(handle, last) });
    let all = iter::successors(after(ptr::null_mut()), move |last| after(last.as_ptr()));
    // SAFETY: as above.
    all.map(NonNull::as_ptr).filter(|&statement| unsafe {
        ffi::sqlite3_stmt_busy(statement) != 0
            && (!ffi::sqlite3_sql(statement).is_null()
                || ffi::sqlite3_stmt_readonly(statement) == 0)
    })
}

/// Lets a connection's own progress handler ask what is running.
pub(crate) struct Activity(*mut ffi::sqlite3);

// SAFETY: only the handler uses it, on whichever thread has the connection.
unsafe impl Send for Activity {}

impl Activity {
    /// It must go into a callback of this connection, and nowhere else.
    pub(crate) fn of(connection: &Connection) -> Self {
        Self(handle(connection))
    }

    pub(crate) fn is_writing(&self) -> bool {
        // SAFETY: a connection is open while its callback runs, and these calls change nothing.
        unsafe { running(self.0).any(|statement| ffi::sqlite3_stmt_readonly(statement) == 0) }
    }
}
