//! Why a database cannot be opened.

use rusqlite::ErrorCode;

use crate::database::Database;
use crate::{Error, ErrorKind};

impl Database {
    pub(super) fn setup_failed(&self, error: rusqlite::Error) -> Error {
        match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseBusy | ErrorCode::NotADatabase | ErrorCode::CannotOpen) => {
                self.cannot_open(error)
            }
            _ => Error::new(ErrorKind::Hook, format!("`after_connect` failed on {self}"))
                .with_cause(error),
        }
    }

    pub(super) fn cannot_open(&self, error: rusqlite::Error) -> Error {
        let kind = match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseBusy) => {
                return self.locked().reframe(ErrorKind::Unavailable, "cannot open");
            }
            Some(ErrorCode::SystemIoFailure | ErrorCode::DiskFull | ErrorCode::OutOfMemory) => {
                ErrorKind::Unavailable
            }
            _ => ErrorKind::Rejected,
        };
        let message = match self.diagnose(&error) {
            Some(cause) => format!("cannot open {self}: {cause}"),
            None => format!("cannot open {self}"),
        };
        Error::new(kind, message).with_cause(error)
    }

    /// SQLite says "unable to open database file" whatever the reason. This does not open the file
    /// to find out, because closing it would drop every lock that the process holds on it.
    fn diagnose(&self, error: &rusqlite::Error) -> Option<String> {
        let path = self.location.path.as_ref()?;
        let folder = path.parent()?;
        let code = error.sqlite_error_code()?;
        if !matches!(code, ErrorCode::CannotOpen | ErrorCode::ReadOnly) {
            return None;
        }
        Some(match path.metadata() {
            Ok(found) if found.is_dir() => "it is a folder".into(),
            Ok(_) => "check the permissions of the file and its folder; if the folder is \
                      read-only and nothing changes the file, add `immutable=1` to the URL"
                .into(),
            Err(cause) if cause.kind() != std::io::ErrorKind::NotFound => cause.to_string(),
            Err(_) if !folder.exists() => format!("the folder {} does not exist", folder.display()),
            Err(_) => "the file does not exist, and the pool may not create it".into(),
        })
    }
}
