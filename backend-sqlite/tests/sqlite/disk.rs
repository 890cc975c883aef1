//! A disk that fails on request, beneath the real SQLite.

#![expect(unsafe_code, reason = "rusqlite cannot replace a system call")]

use std::ffi::{c_int, c_void};
use std::mem::transmute;
use std::path::Path;
use std::sync::{Arc, Once};

use millpond_sqlite::rusqlite::ffi;
use parking_lot::RwLock;

type Rule = dyn Fn(&Path) -> Option<c_int> + Send + Sync;

static RULES: RwLock<Vec<Arc<Rule>>> = RwLock::new(Vec::new());

/// While it lives, a write fails with the `errno` that its rule gives for the file.
pub(crate) struct Faults(Arc<Rule>);

impl Faults {
    pub(crate) fn new(rule: impl Fn(&Path) -> Option<c_int> + Send + Sync + 'static) -> Self {
        static INSTALLED: Once = Once::new();
        // SAFETY: a built-in VFS is static, and SQLite casts the pointer back to `pwrite`'s type.
        INSTALLED.call_once(|| unsafe {
            let vfs = ffi::sqlite3_vfs_find(c"unix".as_ptr());
            let ours = transmute::<*const (), unsafe extern "C" fn()>(pwrite as *const ());
            for name in [c"pwrite", c"pwrite64"] {
                (*vfs).xSetSystemCall.unwrap()(vfs, name.as_ptr(), Some(ours));
            }
        });
        let rule: Arc<Rule> = Arc::new(rule);
        RULES.write().push(Arc::clone(&rule));
        Self(rule)
    }

    /// Every write to the log of `database` fails.
    pub(crate) fn in_log_of(database: &Path, errno: c_int) -> Self {
        let log = database.with_extension("db-wal").canonicalize().unwrap();
        Self::new(move |file| (file == log).then_some(errno))
    }
}

impl Drop for Faults {
    fn drop(&mut self) {
        // Another test's write may still hold the rule.
        RULES.write().retain(|rule| !Arc::ptr_eq(rule, &self.0));
    }
}

unsafe extern "C" fn pwrite(file: c_int, data: *const c_void, size: usize, at: i64) -> isize {
    let rules = RULES.read().clone();
    let path = || std::fs::read_link(format!("/proc/self/fd/{file}")).ok();
    // SAFETY: SQLite passes what `pwrite` takes, and `errno` is this thread's.
    unsafe {
        match rules.iter().find_map(|rule| rule(&path()?)) {
            Some(errno) => {
                *libc::__errno_location() = errno;
                -1
            }
            None => libc::pwrite64(file, data, size, at),
        }
    }
}
