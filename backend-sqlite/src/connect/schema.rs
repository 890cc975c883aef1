//! The databases of one connection: the main one, and those that `after_connect` has attached.

use std::path::{Path, PathBuf};

use rusqlite::Connection;
use rusqlite::types::FromSql;

pub(crate) struct Schema {
    pub(crate) name: String,
    /// As SQLite has resolved it. `None` for a private database in memory.
    pub(crate) file: Option<PathBuf>,
    pub(super) read_only: bool,
}

impl Schema {
    /// Leaves out the temporary one.
    pub(crate) fn all(connection: &Connection) -> rusqlite::Result<Vec<Self>> {
        let mut all = Vec::new();
        connection.pragma_query(None, "database_list", |row| {
            let (name, file) = (
                row.get::<_, String>("name")?,
                row.get_ref("file")?.as_bytes()?,
            );
            if name != "temp" {
                all.push(Self {
                    file: (!file.is_empty()).then(|| path(file)),
                    read_only: connection.is_readonly(&*name)?,
                    name,
                });
            }
            Ok(())
        })?;
        Ok(all)
    }

    pub(super) fn is_main(&self) -> bool {
        self.name == "main"
    }

    pub(super) fn log(&self) -> Option<PathBuf> {
        Some(beside(self.file.as_ref()?, "-wal"))
    }

    pub(super) fn has_log(&self, connection: &Connection) -> rusqlite::Result<bool> {
        Ok(self.pragma::<String>(connection, "journal_mode")? == "wal")
    }

    pub(super) fn pragma<T: FromSql>(
        &self,
        connection: &Connection,
        name: &str,
    ) -> rusqlite::Result<T> {
        connection.pragma_query_value(Some(&*self.name), name, |row| row.get(0))
    }
}

/// The name of a database's log, journal or shared memory.
pub(crate) fn beside(file: &Path, suffix: &str) -> PathBuf {
    let mut name = file.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

fn path(name: &[u8]) -> PathBuf {
    #[cfg(unix)]
    let name = <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(name);
    #[cfg(not(unix))]
    let name = String::from_utf8_lossy(name).into_owned();
    name.into()
}
