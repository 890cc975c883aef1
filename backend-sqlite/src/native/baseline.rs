//! What a closure can change on a connection without running a statement.

use std::array;
use std::ffi::c_int;

use rusqlite::{Connection, ffi};

use super::names::{Allotment, Names};
use super::{Callbacks, handle};
use crate::connect::pragma;

/// SQLite ignores the numbers of limits that it does not have.
const LIMITS: usize = 16;

/// How one connection was when it had been set up.
pub(super) struct Baseline {
    limits: [c_int; LIMITS],
    /// The one option that expires no statement when it is changed.
    loads_extensions: c_int,
    wal_autocheckpoint: c_int,
    kept: Callbacks,
    names: Names,
}

impl Baseline {
    pub(super) fn of(
        connection: &Connection,
        kept: Callbacks,
        allotment: Allotment,
    ) -> rusqlite::Result<Self> {
        let handle = handle(connection);
        Ok(Self {
            // SAFETY: the handle is open. A negative value changes nothing.
            limits: array::from_fn(|id| unsafe { ffi::sqlite3_limit(handle, id as c_int, -1) }),
            loads_extensions: loads_extensions(connection),
            wal_autocheckpoint: pragma(connection, "wal_autocheckpoint")?,
            kept,
            names: Names::of(connection, allotment)?,
        })
    }

    /// Puts back the limits and the callbacks, which costs no more than looking at them.
    #[inline]
    pub(super) fn restore(&self, connection: &Connection) {
        let handle = handle(connection);
        for (id, limit) in (0..).zip(self.limits) {
            // SAFETY: the handle is open.
            unsafe { ffi::sqlite3_limit(handle, id, limit) };
        }
        self.kept.remove_others(connection, self.wal_autocheckpoint);
    }

    /// Whether all that cannot be put back is still as it was.
    #[inline]
    pub(super) fn matches(&mut self, connection: &Connection, may_have_freed: bool) -> bool {
        loads_extensions(connection) == self.loads_extensions
            && self.names.are_unchanged(connection, may_have_freed)
    }

    #[inline]
    pub(super) fn before_closure(&mut self, connection: &Connection) {
        self.names.before_closure(connection);
    }
}

#[inline]
fn loads_extensions(connection: &Connection) -> c_int {
    let (option, mut value) = (ffi::SQLITE_DBCONFIG_ENABLE_LOAD_EXTENSION, 0);
    // SAFETY: the handle is open. The option takes an integer, which changes nothing if it is
    // negative, and a place for the answer.
    unsafe { ffi::sqlite3_db_config(handle(connection), option, -1, &raw mut value) };
    value
}
