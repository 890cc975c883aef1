//! Notices the functions, collations, modules, hooks and limits that a closure has added or set.
//!
//! SQLite announces none of these. It cannot be asked about the hooks, and listing the functions
//! takes as long as ten point reads. But each change shows in a few words of the memory that
//! a connection's handle points to. Which words is learnt once, by making the changes on a scratch
//! connection. They are only ever compared, so an unforeseen SQLite can at worst have connections
//! replaced too often or too seldom.

#![expect(
    unsafe_code,
    reason = "SQLite has no call that reports these changes, and rusqlite makes them only with \
              features that the crate does not ask for"
)]

use std::ffi::c_int;
use std::ops::Range;
use std::sync::OnceLock;
use std::{mem, ptr};

use rusqlite::config::DbConfig;
use rusqlite::{Connection, ffi};

/// The beginnings of the names of modules that SQLite registers by itself, on their first use.
const BUILT_IN_MODULES: [&str; 6] = [
    "carray",
    "pragma_",
    "json_each",
    "json_tree",
    "jsonb_each",
    "jsonb_tree",
];

/// How one connection looked when it had been set up.
pub(crate) struct Imprint {
    settings: Words,
    length_limit: c_int,
    modules: Words,
    added_modules: usize,
}

impl Imprint {
    pub(crate) fn of(connection: &Connection) -> rusqlite::Result<Self> {
        static LAYOUT: OnceLock<Layout> = OnceLock::new();
        let layout = match LAYOUT.get() {
            Some(layout) => layout,
            None => Layout::learn().map(|layout| LAYOUT.get_or_init(|| layout))?,
        };
        Ok(Self {
            added_modules: added_modules(connection)?,
            settings: Words::at(layout.settings.iter().cloned().flatten(), connection),
            length_limit: length_limit(connection),
            modules: Words::at(layout.modules.clone(), connection),
        })
    }

    #[inline]
    pub(crate) fn matches(&mut self, connection: &Connection) -> bool {
        self.settings.differing(connection).next().is_none()
            && self.length_limit == length_limit(connection)
            && (self.modules.differing(connection).next().is_none() || self.excuses(connection))
    }

    /// Whether SQLite itself has changed the modules.
    #[cold]
    fn excuses(&mut self, connection: &Connection) -> bool {
        let excused = added_modules(connection) == Ok(self.added_modules);
        if excused {
            self.modules = Words::at(self.modules.0.iter().map(|word| word.0), connection);
        }
        excused
    }
}

/// The first limit is asked for, because before SQLite 3.37 its word holds the count of changes too.
#[inline]
fn length_limit(connection: &Connection) -> c_int {
    // SAFETY: the handle is open, and is not kept. A negative value changes nothing.
    unsafe { ffi::sqlite3_limit(connection.handle(), ffi::SQLITE_LIMIT_LENGTH, -1) }
}

fn added_modules(connection: &Connection) -> rusqlite::Result<usize> {
    let mut count = 0;
    connection.pragma_query(None, "module_list", |row| {
        let name = row.get::<_, String>(0)?.to_ascii_lowercase();
        count += usize::from(!BUILT_IN_MODULES.iter().any(|start| name.starts_with(start)));
        Ok(())
    })?;
    Ok(count)
}

/// Places in a connection's memory, each with the word that was there.
struct Words(Box<[(usize, usize)]>);

impl Words {
    /// Every place is below the size that [`Layout::learn`] found.
    fn at(places: impl Iterator<Item = usize>, connection: &Connection) -> Self {
        let word = reader(connection);
        Self(places.map(|place| (place, word(place))).collect())
    }

    #[inline]
    fn differing(&self, connection: &Connection) -> impl Iterator<Item = usize> {
        let word = reader(connection);
        (self.0.iter()).filter_map(move |&(place, was)| (word(place) != was).then_some(place))
    }
}

#[inline]
fn reader(connection: &Connection) -> impl Fn(usize) -> usize {
    // SAFETY: the handle is not kept beyond the borrow.
    let start = unsafe { connection.handle() }.cast::<usize>();
    // SAFETY: every connection is one aligned struct that SQLite has zeroed, and `place` is
    // inside it. Another thread writes only the interrupt flag, which no layout includes.
    move |place| unsafe { start.add(place).read_volatile() }
}

/// Where this program's SQLite keeps what is watched.
struct Layout {
    settings: [Range<usize>; 5],
    modules: Range<usize>,
}

impl Layout {
    fn learn() -> rusqlite::Result<Self> {
        // SAFETY: a module is only integers and optional callbacks.
        let module: ffi::sqlite3_module = unsafe { mem::zeroed() };
        let scratch = Connection::open_in_memory()?;
        let (name, mark) = (c"millpond".as_ptr(), ptr::dangling_mut());
        // SAFETY: the handle is open until the end, and the module outlives it. SQLite took the
        // handle from its own allocator. No callback is given, so no mark is ever followed.
        unsafe {
            let handle = scratch.handle();
            let allotted = ffi::sqlite3_msize(handle.cast()) as usize / size_of::<usize>();
            // An allocator may allot more than SQLite initialises. The busy handler lies after all
            // that is watched, so no word beyond it is read.
            let end = ptr::from_ref(&module).cast_mut();
            ffi::sqlite3_busy_handler(handle, None, end.cast());
            let size = (0..allotted)
                .map(reader(&scratch))
                .take_while(|&word| word != end.addr())
                .count();
            let changed_by = |change: &dyn Fn()| {
                let before = Words::at(0..size, &scratch);
                change();
                let changed: Vec<_> = before.differing(&scratch).collect();
                *changed.first().unwrap_or(&0)..changed.last().map_or(0, |last| last + 1)
            };
            // Otherwise every allocation would show too.
            let (lookaside, none) = (ffi::SQLITE_DBCONFIG_LOOKASIDE, ptr::null_mut::<u8>());
            ffi::sqlite3_db_config(handle, lookaside, none, 0, 0);
            let modules = changed_by(&|| {
                ffi::sqlite3_create_module_v2(handle, name, &module, ptr::null_mut(), None);
            });
            let functions = changed_by(&|| _ = ffi::sqlite3_overload_function(handle, name, 0));
            let collations = changed_by(&|| {
                ffi::sqlite3_create_collation_v2(handle, name, ffi::SQLITE_UTF8, mark, None, None);
            });
            // The pre-update hook, which only some builds have, lies among these.
            let hooks = changed_by(&|| {
                ffi::sqlite3_update_hook(handle, None, mark);
                ffi::sqlite3_wal_hook(handle, None, mark);
                ffi::sqlite3_trace_v2(handle, 0, None, mark);
                ffi::sqlite3_collation_needed(handle, mark, None);
            });
            let defensive = DbConfig::SQLITE_DBCONFIG_DEFENSIVE;
            let was_defensive = scratch.db_config(defensive)?;
            let flags = changed_by(&|| _ = scratch.set_db_config(defensive, !was_defensive));
            // SQLite ignores the numbers of limits that it does not have.
            let limits =
                changed_by(&|| (1..64).for_each(|id| _ = ffi::sqlite3_limit(handle, id, 1)));
            Ok(Self {
                settings: [functions, collations, hooks, flags, limits],
                modules,
            })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Before SQLite 3.37, the count of changes shares a word with the first limit.
    #[test]
    fn a_limit_shows_and_a_write_does_not() {
        for limit in [ffi::SQLITE_LIMIT_LENGTH, ffi::SQLITE_LIMIT_SQL_LENGTH] {
            let connection = Connection::open_in_memory().unwrap();
            let mut imprint = Imprint::of(&connection).unwrap();
            let write = "CREATE TABLE t (n); INSERT INTO t VALUES (1)";
            connection.execute_batch(write).unwrap();
            assert!(imprint.matches(&connection));
            // SAFETY: the handle is open, and is not kept.
            unsafe { ffi::sqlite3_limit(connection.handle(), limit, 1000) };
            assert!(!imprint.matches(&connection));
        }
    }

    /// A closure can set these through rusqlite 0.40. Later versions ask for `&mut Connection`.
    #[test]
    fn a_hook_or_a_trace_shows() {
        type Handle = *mut ffi::sqlite3;
        // SAFETY: each gets an open handle, and gives no callback that could follow the pointer.
        let changes: [fn(Handle); 3] = unsafe {
            [
                |handle| _ = ffi::sqlite3_update_hook(handle, None, handle.cast()),
                |handle| _ = ffi::sqlite3_wal_hook(handle, None, handle.cast()),
                |handle| _ = ffi::sqlite3_trace_v2(handle, 0, None, handle.cast()),
            ]
        };
        for change in changes {
            let connection = Connection::open_in_memory().unwrap();
            let mut imprint = Imprint::of(&connection).unwrap();
            connection.execute_batch("CREATE TABLE t (n)").unwrap();
            assert!(imprint.matches(&connection));
            // SAFETY: the handle is not kept.
            change(unsafe { connection.handle() });
            assert!(!imprint.matches(&connection));
        }
    }
}
