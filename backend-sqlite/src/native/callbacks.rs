//! Tells the callbacks of `after_connect`, which stay, from those of a closure, which go.
//!
//! SQLite cannot be asked for a callback. It can only be given another, and for some it then returns
//! the argument of the last. So the pool sets sentinels before the setup, and looks which are left.

use std::cell::Cell;
use std::ffi::{c_int, c_uint, c_void};
use std::ptr;

use rusqlite::{Connection, ffi};

use super::handle;
use crate::connect::pragma;

const NONE: *mut c_void = ptr::null_mut();

/// An argument that no other callback has.
fn sentinel() -> *mut c_void {
    static PLACE: u8 = 0;
    ptr::from_ref(&PLACE).cast_mut().cast()
}

thread_local! {
    static TRACED: Cell<bool> = const { Cell::new(false) };
}

/// Which of a connection's callbacks may be those of `after_connect`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Callbacks {
    trace: bool,
    /// To look for it would call it.
    collation_needed: bool,
    update_hook: bool,
    wal_hook: bool,
}

impl Callbacks {
    #[inline]
    pub(super) fn remove_others(self, connection: &Connection, wal_autocheckpoint: c_int) {
        let handle = handle(connection);
        // SAFETY: the handle is open, and no callback is given.
        unsafe {
            if !self.trace {
                ffi::sqlite3_trace_v2(handle, 0, None, NONE);
            }
            if !self.collation_needed {
                ffi::sqlite3_collation_needed(handle, NONE, None);
            }
            if !self.update_hook {
                ffi::sqlite3_update_hook(handle, None, NONE);
            }
            if !self.wal_hook {
                // SQLite's own checkpoints take the place of this hook.
                ffi::sqlite3_wal_autocheckpoint(handle, wal_autocheckpoint);
            }
        }
    }
}

/// The sentinels on a connection that is being set up.
pub(crate) struct Sentinels(());

pub(crate) struct Found {
    pub(crate) callbacks: Callbacks,
    pub(crate) rollback_hook: bool,
    /// Finding the update hook has removed it, so the connection must be set up again.
    pub(crate) lost_one: bool,
}

impl Sentinels {
    pub(crate) fn set(connection: &Connection) -> Self {
        extern "C" fn on_trace(_: c_uint, _: *mut c_void, _: *mut c_void, _: *mut c_void) -> c_int {
            TRACED.set(true);
            0
        }
        let handle = handle(connection);
        // SAFETY: the handle is open, and nothing follows the pointers.
        unsafe {
            ffi::sqlite3_trace_v2(handle, ffi::SQLITE_TRACE_STMT, Some(on_trace), NONE);
            ffi::sqlite3_update_hook(handle, None, sentinel());
        }
        Self(())
    }

    /// Only a writer calls the update hook. It brings what earlier `writers` have shown.
    pub(crate) fn look(
        self,
        connection: &Connection,
        writers: Option<Callbacks>,
    ) -> rusqlite::Result<Found> {
        let handle = handle(connection);
        TRACED.set(false);
        let checkpoints = pragma::<i64>(connection, "wal_autocheckpoint")? > 0;
        // SAFETY: the handle is open, and no callback is given.
        let (lost_one, rollback_hook) = unsafe {
            (
                writers.is_some_and(|known| !known.update_hook)
                    && ffi::sqlite3_update_hook(handle, None, NONE) != sentinel(),
                !ffi::sqlite3_rollback_hook(handle, None, NONE).is_null(),
            )
        };
        let callbacks = Callbacks {
            trace: !TRACED.get(),
            collation_needed: true,
            update_hook: lost_one || writers.is_some_and(|known| known.update_hook),
            wal_hook: !checkpoints,
        };
        if !callbacks.trace {
            // SAFETY: as above.
            unsafe { ffi::sqlite3_trace_v2(handle, 0, None, NONE) };
        }
        Ok(Found {
            callbacks,
            rollback_hook,
            lost_one,
        })
    }
}

/// Removes the callbacks that can stop a commit.
pub(super) fn remove_vetoes(connection: &Connection) {
    let handle = handle(connection);
    // SAFETY: the handle is open, and no callback is given.
    unsafe {
        ffi::sqlite3_set_authorizer(handle, None, NONE);
        ffi::sqlite3_commit_hook(handle, None, NONE);
        ffi::sqlite3_progress_handler(handle, 0, None, NONE);
    }
}
