//! The VFS of a database in memory: SQLite's `memdb`, which can also take a copy of a WAL file.
//!
//! A restore copies the file's header, and `memdb` cannot open one that asks for a log. So a header
//! is changed to ask for a journal as it is written.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::slice;
use std::sync::{LazyLock, OnceLock};

use rusqlite::ffi;

/// `memdb`'s own methods, and ours.
static METHODS: OnceLock<[ffi::sqlite3_io_methods; 2]> = OnceLock::new();

/// Registers the VFS, and gives its name. Without `memdb`, that is a name which SQLite refuses.
pub(crate) fn vfs() -> &'static str {
    static NAME: LazyLock<&str> = LazyLock::new(|| {
        // SAFETY: a built-in VFS is static.
        let Some(memdb) = (unsafe { memdb().as_ref() }) else {
            return "memdb";
        };
        // The address tells apart two versions of this crate in one program.
        let name = CString::new(format!("millpond-{:p}", &METHODS)).unwrap_or_default();
        let name: &CStr = Box::leak(name.into_boxed_c_str());
        let vfs = Box::leak(Box::new(ffi::sqlite3_vfs {
            zName: name.as_ptr(),
            xOpen: Some(open),
            ..*memdb
        }));
        // SAFETY: the VFS and its name are never freed.
        unsafe { ffi::sqlite3_vfs_register(vfs, 0) };
        name.to_str().unwrap_or_default()
    });
    &NAME
}

fn memdb() -> *mut ffi::sqlite3_vfs {
    // SAFETY: the name is a C string.
    unsafe { ffi::sqlite3_vfs_find(c"memdb".as_ptr()) }
}

unsafe extern "C" fn open(
    _: *mut ffi::sqlite3_vfs,
    name: *const c_char,
    file: *mut ffi::sqlite3_file,
    flags: c_int,
    granted: *mut c_int,
) -> c_int {
    let memdb = memdb();
    // SAFETY: SQLite passes what `xOpen` takes, and a file that has opened has its methods.
    unsafe {
        let open = (*memdb).xOpen;
        let code = open.map_or(ffi::SQLITE_CANTOPEN, |open| {
            open(memdb, name, file, flags, granted)
        });
        if code == ffi::SQLITE_OK && flags & ffi::SQLITE_OPEN_MAIN_DB != 0 {
            let own = *(*file).pMethods;
            let ours = ffi::sqlite3_io_methods {
                xWrite: Some(write),
                ..own
            };
            (*file).pMethods = &METHODS.get_or_init(|| [own, ours])[1];
        }
        code
    }
}

unsafe extern "C" fn write(
    file: *mut ffi::sqlite3_file,
    data: *const c_void,
    length: c_int,
    offset: i64,
) -> c_int {
    let Some(write) = METHODS.get().and_then(|[own, _]| own.xWrite) else {
        return ffi::SQLITE_IOERR_WRITE;
    };
    // SAFETY: SQLite passes what `xWrite` takes, and a changed page is as long as its original.
    unsafe {
        let page = slice::from_raw_parts(data.cast::<u8>(), length as usize);
        match (offset == 0).then(|| without_log(page)).flatten() {
            Some(page) => write(file, page.as_ptr().cast(), length, offset),
            None => write(file, data, length, offset),
        }
    }
}

/// The first page of a WAL file, as it would be with a journal. The offsets are the file format's.
fn without_log(page: &[u8]) -> Option<Vec<u8>> {
    let changes = u32::from_be_bytes(*page.get(24..100)?.first_chunk()?);
    let mut page = (page[18..20] == [2, 2]).then(|| page.to_vec())?;
    page[18..20].fill(1);
    // One more change makes the connection that wrote the page read it again.
    for at in [24, 92] {
        page[at..at + 4].copy_from_slice(&changes.wrapping_add(1).to_be_bytes());
    }
    Some(page)
}
