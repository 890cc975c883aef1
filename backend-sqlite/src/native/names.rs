//! Notices a function or a collation that a closure has added.
//!
//! SQLite announces neither, and a new function can shadow a built-in one. Listing the functions
//! takes as long as twenty point reads. But SQLite keeps each in the connection's lookaside memory,
//! whose use it reports. So the lists are read only if a closure has changed that use, has taken all
//! of it, or may have freed some that was not its own. Where a trial shows that this sign does not
//! work, they are read after every closure.

use std::ffi::{CString, c_int};
use std::ptr;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use rusqlite::{Connection, ffi};

use super::handle;

/// In bytes, as SQLite's own default. It divides some of them further.
const SLOT: c_int = 1200;
const FEWEST_SLOTS: c_int = 10;
const MOST_SLOTS: c_int = 640;
/// Lookaside memory that runs out this often in [`PERIOD`] closures is too small.
const TOO_OFTEN: u32 = 32;
const PERIOD: u32 = 2048;

/// How much lookaside memory a pool gives its connections. To measure it takes time for each slot,
/// so it starts small, and doubles while statements that are not cached keep using it up.
pub(crate) struct Lookaside(Arc<AtomicI32>);

/// What one connection was given.
pub(crate) struct Allotment {
    slots: c_int,
    pool: Arc<AtomicI32>,
}

impl Default for Lookaside {
    fn default() -> Self {
        Self(Arc::new(AtomicI32::new(FEWEST_SLOTS)))
    }
}

impl Lookaside {
    /// Must come before the connection's first statement.
    pub(crate) fn give(&self, connection: &Connection) -> Allotment {
        let (option, slots) = (ffi::SQLITE_DBCONFIG_LOOKASIDE, self.0.load(Relaxed));
        // SAFETY: the handle is open. The option takes these three, and SQLite allocates the buffer.
        unsafe {
            ffi::sqlite3_db_config(
                handle(connection),
                option,
                ptr::null_mut::<u8>(),
                SLOT,
                slots,
            )
        };
        let pool = Arc::clone(&self.0);
        Allotment { slots, pool }
    }
}

pub(super) struct Names {
    count: usize,
    /// The slots in use when the closure began.
    used: c_int,
    /// The most slots that can be known to fit. Zero if their use is no sign.
    capacity: c_int,
    allotment: Allotment,
    closures: u32,
    ran_out: u32,
}

impl Names {
    pub(super) fn of(connection: &Connection, allotment: Allotment) -> rusqlite::Result<Self> {
        static SHOWS_NAMES: LazyLock<bool> = LazyLock::new(|| shows_names() == Ok(true));
        // The list is long enough to fill all the lookaside memory that is usual.
        let count = count(connection)?;
        let most = slots(connection, false).most;
        Ok(Self {
            count,
            capacity: if *SHOWS_NAMES { most } else { 0 },
            used: settle(connection),
            allotment,
            closures: 0,
            ran_out: 0,
        })
    }

    #[inline]
    pub(super) fn before_closure(&mut self, connection: &Connection) {
        self.used = slots(connection, false).used;
    }

    /// Also false if the connection should make way for one with more lookaside memory.
    #[inline]
    pub(super) fn are_unchanged(&mut self, connection: &Connection, may_have_freed: bool) -> bool {
        self.closures = (self.closures + 1) % PERIOD;
        self.ran_out *= u32::from(self.closures != 0);
        let Slots { used, most } = slots(connection, false);
        let ran_out = most >= self.capacity;
        used == self.used && !ran_out && !may_have_freed || self.compare(connection, ran_out)
    }

    #[cold]
    fn compare(&mut self, connection: &Connection, ran_out: bool) -> bool {
        self.ran_out += u32::from(ran_out && self.capacity > 0);
        let Allotment { slots, pool } = &self.allotment;
        if self.ran_out >= TOO_OFTEN && *slots < MOST_SLOTS {
            pool.fetch_max(2 * slots, Relaxed);
            return false;
        }
        let unchanged = count(connection) == Ok(self.count);
        self.used = settle(connection);
        unchanged
    }
}

struct Slots {
    used: c_int,
    /// The most that were ever in use together, since the last reset.
    most: c_int,
}

#[inline]
fn slots(connection: &Connection, reset: bool) -> Slots {
    let (used, most) = super::status(connection, ffi::SQLITE_DBSTATUS_LOOKASIDE_USED, reset);
    Slots { used, most }
}

/// Returns the slots in use. The last error message may take one, and freeing it could hide a new
/// name. So it is first replaced by one that is too long to fit: a checkpoint's, of an unknown database.
fn settle(connection: &Connection) -> c_int {
    static UNKNOWN: LazyLock<CString> =
        LazyLock::new(|| CString::new([b'?'; 2 * SLOT as usize]).unwrap_or_default());
    // SAFETY: the handle is open, and the name is a C string.
    unsafe { ffi::sqlite3_wal_checkpoint(handle(connection), UNKNOWN.as_ptr()) };
    slots(connection, true).used
}

/// To replace or remove a name expires every statement, so only their number is left to watch.
fn count(connection: &Connection) -> rusqlite::Result<usize> {
    let mut count = 0;
    for list in ["function_list", "collation_list"] {
        connection.pragma_query(None, list, |_| {
            count += 1;
            Ok(())
        })?;
    }
    Ok(count)
}

/// Whether this build of SQLite keeps functions and collations in lookaside memory.
fn shows_names() -> rusqlite::Result<bool> {
    let scratch = Connection::open_in_memory()?;
    Lookaside::default().give(&scratch);
    let (handle, name) = (handle(&scratch), c"millpond".as_ptr());
    let shows = |add: &dyn Fn() -> c_int| {
        let before = settle(&scratch);
        add() == ffi::SQLITE_OK && slots(&scratch, false).used > before
    };
    // SAFETY: the handle is open, the name is a C string, and no callback is given.
    Ok(unsafe {
        shows(&|| ffi::sqlite3_overload_function(handle, name, 0))
            && shows(&|| {
                let (text, nothing) = (ffi::SQLITE_UTF8, ptr::null_mut());
                ffi::sqlite3_create_collation_v2(handle, name, text, nothing, None, None)
            })
    })
}

#[cfg(test)]
mod tests {
    use rusqlite::functions::FunctionFlags;

    use super::*;

    fn shadow_lower(connection: &Connection) {
        let flags = FunctionFlags::default();
        (connection.create_scalar_function("lower", -1, flags, |_| Ok(7))).unwrap();
    }

    fn watched(lookaside: &Lookaside) -> (Connection, Names) {
        let connection = Connection::open_in_memory().unwrap();
        let allotment = lookaside.give(&connection);
        let names = Names::of(&connection, allotment).unwrap();
        (connection, names)
    }

    #[test]
    fn a_new_function_shows_however_much_lookaside_memory_is_left() {
        for slots in [0, 1, FEWEST_SLOTS, MOST_SLOTS] {
            for hogs in 0..40 {
                let (connection, mut names) = watched(&Lookaside(Arc::new(slots.into())));
                assert!(names.are_unchanged(&connection, false));
                let hog = |_| connection.prepare("SELECT 'a', 'b', 'c'").unwrap();
                let held: Vec<_> = (0..hogs).map(hog).collect();
                shadow_lower(&connection);
                drop(held);
                assert!(!names.are_unchanged(&connection, false), "{slots} {hogs}");
            }
        }
    }

    #[test]
    fn a_freed_error_message_hides_no_function() {
        let (connection, mut names) = watched(&Lookaside::default());
        connection.prepare("SELECT missing").unwrap_err();
        assert!(names.are_unchanged(&connection, false));
        assert!(connection.prepare_cached("SELECT missing").is_err());
        shadow_lower(&connection);
        assert!(!names.are_unchanged(&connection, false));
    }

    #[test]
    fn lookaside_memory_grows_until_the_lists_are_no_longer_read() {
        let (lookaside, wide) = (
            Lookaside::default(),
            format!("SELECT 1{}", ", abs(2)".repeat(40)),
        );
        let lists_read = || {
            let (connection, mut names) = watched(&lookaside);
            let closure = |_| {
                connection.execute_batch(&format!("{wide} LIMIT 0")).is_ok()
                    && names.are_unchanged(&connection, false)
            };
            let is_kept = (0..100).all(closure);
            is_kept.then_some(names.ran_out)
        };
        assert_eq!(lists_read(), None);
        assert_eq!((0..6).find_map(|_| lists_read()), Some(0));
    }
}
