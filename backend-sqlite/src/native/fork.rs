//! Lets a forked child open a file that its parent had open.
//!
//! SQLite keeps one record for each open file, found by device and inode, of the locks that the
//! process holds. A child inherits the records but not the locks. Its new connections would then go
//! without any, and the parent's close would delete the log under them, with their commits.
//!
//! So in a child, SQLite is shown other device numbers. It finds none of the old records, and locks
//! each file afresh. A process that was not forked is left as it is.

use std::ffi::{c_char, c_int};
use std::mem::transmute;
use std::sync::Once;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering::Relaxed};

use rusqlite::ffi;

static VFS: AtomicPtr<ffi::sqlite3_vfs> = AtomicPtr::new(std::ptr::null_mut());
static FORKS: AtomicU32 = AtomicU32::new(0);

/// Must come before the first connection.
pub(crate) fn prepare() {
    static PREPARED: Once = Once::new();
    // SAFETY: the name is a C string. The handler takes no lock and allocates nothing.
    PREPARED.call_once(|| unsafe {
        VFS.store(ffi::sqlite3_vfs_find(c"unix".as_ptr()), Relaxed);
        libc::pthread_atfork(None, None, Some(in_child));
    });
}

extern "C" fn in_child() {
    type SystemCall = unsafe extern "C" fn();
    FORKS.fetch_add(1, Relaxed);
    let vfs = VFS.load(Relaxed);
    // SAFETY: a built-in VFS is static, and the child has one thread. SQLite casts each pointer
    // back to the type of the call that it replaces.
    unsafe {
        if let Some(replace) = vfs.as_ref().and_then(|vfs| vfs.xSetSystemCall) {
            for (name, call) in [(c"stat", stat as *const ()), (c"fstat", fstat as *const ())] {
                replace(
                    vfs,
                    name.as_ptr(),
                    Some(transmute::<*const (), SystemCall>(call)),
                );
            }
        }
    }
}

unsafe extern "C" fn stat(path: *const c_char, found: *mut libc::stat) -> c_int {
    // SAFETY: SQLite passes what `stat` takes.
    unsafe { renumber(libc::stat(path, found), found) }
}

unsafe extern "C" fn fstat(file: c_int, found: *mut libc::stat) -> c_int {
    // SAFETY: SQLite passes what `fstat` takes.
    unsafe { renumber(libc::fstat(file, found), found) }
}

/// `found` must be filled in if `outcome` is zero.
unsafe fn renumber(outcome: c_int, found: *mut libc::stat) -> c_int {
    if outcome == 0 {
        // The top byte is one that real device numbers leave alike.
        let mark = (FORKS.load(Relaxed) as libc::dev_t) << (libc::dev_t::BITS - 8);
        // SAFETY: the caller's promise.
        unsafe { (*found).st_dev ^= mark };
    }
    outcome
}
