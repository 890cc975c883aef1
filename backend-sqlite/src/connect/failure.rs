//! Why a database cannot be opened.

use std::fs::File;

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
        // rusqlite adds the URI to its message, where the path is hard to read.
        let error = match error {
            rusqlite::Error::SqliteFailure(code, Some(text)) => {
                let words = text.split(": file:%").next().map(Into::into);
                rusqlite::Error::SqliteFailure(code, words)
            }
            error => error,
        };
        if error.sqlite_error_code() == Some(ErrorCode::CannotOpen)
            && let Some(shortage) = self.lacks_descriptors()
        {
            let message = format!("cannot open {self}: {shortage}");
            return Error::new(ErrorKind::Unavailable, message).with_cause(error);
        }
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

    pub(super) fn cannot_switch(&self) -> Error {
        let context = "cannot switch to WAL mode, which needs the file to itself for a moment; add \
                       `mode=ro` to the URL only to read it, or `journal_mode=delete` to leave its \
                       mode alone";
        self.locked().reframe(ErrorKind::Unavailable, context)
    }

    /// A connection needs three, and has given back those that it got.
    fn lacks_descriptors(&self) -> Option<std::io::Error> {
        let folder = self.location.path.as_ref()?.parent()?;
        let trial = [(); 3].map(|()| File::open(folder));
        let error = trial.into_iter().find_map(Result::err)?;
        #[cfg(unix)]
        if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) {
            return Some(error);
        }
        None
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
