//! A copy of the database, whole or not at all.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rusqlite::Connection;
use rusqlite::backup::{Backup, StepResult};
use tempfile::NamedTempFile;

use crate::connect::{Schema, beside, is_same_file};
use crate::ticket::Ticket;
use crate::{Error, ErrorKind, Result, workers};

/// Copied between two looks at the ticket.
const PAGES_PER_STEP: i32 = 256;
const COMPANIONS: [&str; 3] = ["-wal", "-shm", "-journal"];

/// A copy that does not have its name yet. Dropping it deletes it.
pub(crate) struct Draft {
    file: NamedTempFile,
    target: PathBuf,
}

impl Draft {
    /// Copies the snapshot of a read, so no commit makes the copy start over.
    pub(crate) fn of(source: &Connection, target: &Path, ticket: &Ticket) -> Result<Self> {
        let schemas = Schema::all(source)?;
        let (folder, target) = resolve(target).map_err(|cause| failed(target, cause))?;
        refuse_harm(&schemas, &target)?;
        let create = || {
            let mut name = tempfile::Builder::new();
            let file = name
                .prefix(".millpond-")
                .suffix(".partial")
                .tempfile_in(folder)?;
            // A copy is as secret as its original.
            let original = schemas[0].file.as_deref().map(Path::metadata);
            Ok((
                file,
                original
                    .and_then(Result::ok)
                    .map(|found| found.permissions()),
            ))
        };
        let (file, permissions) = create().map_err(|cause| failed(&target, cause))?;
        copy(source, file.path(), ticket).map_err(|error| {
            let context = format!("cannot write the backup {}", target.display());
            Error::from(error).reframe(ErrorKind::Database, context)
        })?;
        if let Some(permissions) = permissions {
            // Some file systems have none, and the draft's own are the strictest.
            let _ = file.as_file().set_permissions(permissions);
        }
        Ok(Self { file, target })
    }

    pub(crate) fn publish(self, ticket: &Ticket) -> Result<()> {
        let Self { file, target } = self;
        let publish = || {
            file.as_file().sync_all()?;
            if ticket.is_cancelled() {
                return Ok(());
            }
            file.persist(&target)?;
            match target.parent() {
                Some(folder) if cfg!(unix) => File::open(folder)?.sync_all(),
                _ => Ok(()),
            }
        };
        publish().map_err(|cause| failed(&target, cause))
    }
}

fn copy(source: &Connection, draft: &Path, ticket: &Ticket) -> rusqlite::Result<()> {
    let mut copy = Connection::open(draft)?;
    // A draft that fails is deleted, and one that succeeds is flushed.
    copy.execute_batch("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")?;
    let backup = Backup::new(source, &mut copy)?;
    loop {
        let code = match backup.step(PAGES_PER_STEP)? {
            StepResult::Done => break,
            StepResult::More if ticket.is_cancelled() => rusqlite::ffi::SQLITE_INTERRUPT,
            StepResult::More => {
                workers::give_way();
                continue;
            }
            _ => rusqlite::ffi::SQLITE_BUSY,
        };
        return Err(rusqlite::Error::SqliteFailure(
            rusqlite::ffi::Error::new(code),
            None,
        ));
    }
    drop(backup);
    // A copy in WAL mode would get a log beside it from anybody who only reads it.
    copy.execute_batch("PRAGMA journal_mode = DELETE")
}

/// The folder and the file that `target` stands for, with every link followed.
fn resolve(target: &Path) -> io::Result<(PathBuf, PathBuf)> {
    let names_folder = target.to_string_lossy().ends_with(std::path::is_separator);
    let target = fs::canonicalize(target).or_else(|_| std::path::absolute(target))?;
    match (target.parent(), target.file_name()) {
        (Some(folder), Some(name)) if !names_folder && !target.is_dir() => {
            let folder = folder.canonicalize()?;
            Ok((folder.clone(), folder.join(name)))
        }
        _ => Err(io::ErrorKind::IsADirectory.into()),
    }
}

fn refuse_harm(schemas: &[Schema], target: &Path) -> Result<()> {
    let files = schemas.iter().filter_map(|schema| schema.file.as_deref());
    let is_own = |file: &Path| {
        is_same_file(file, target)
            || COMPANIONS
                .iter()
                .any(|suffix| beside(file, suffix) == target)
    };
    let size = |suffix| {
        beside(target, suffix)
            .metadata()
            .ok()
            .map(|file| file.len())
    };
    let reason = if files.into_iter().any(is_own) {
        "it is one of the database's own files"
    } else if size("-wal").or(size("-shm")).is_some() || size("-journal") > Some(0) {
        "a log or a journal lies beside it, and would corrupt the copy; close what has that \
         database open, or choose another name"
    } else if target.metadata().is_ok_and(|found| !found.is_file()) {
        "it is not a regular file"
    } else {
        return Ok(());
    };
    let message = format!("cannot back up to {}: {reason}", target.display());
    Err(Error::new(ErrorKind::Misuse, message))
}

fn failed(target: &Path, cause: io::Error) -> Error {
    let message = format!("cannot write the backup {}", target.display());
    Error::new(ErrorKind::Rejected, message).with_cause(cause)
}
