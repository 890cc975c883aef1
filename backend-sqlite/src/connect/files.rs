//! Notices that a file has been deleted or replaced under the pool.
//!
//! SQLite goes on writing to the old file, and to a log that now lies beside the new one. Whoever
//! opens that next applies the old log to it, and corrupts it. So the pool stops, and on closing it
//! folds the log into the file that it belongs to.

use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rusqlite::Connection;

use super::schema::Schema;
use crate::{Error, ErrorKind, Result};

/// The files that the pool's open connections may write.
#[derive(Default)]
pub(crate) struct Files {
    watched: Vec<Watched>,
    connections: usize,
    /// When the pool last wrote a log, or took it as it was.
    noted: Option<SystemTime>,
    /// It is for good, because the pool cannot know what the new file is to its user.
    lost: Option<Error>,
}

struct Watched {
    schema: String,
    path: PathBuf,
    inode: u64,
    log: PathBuf,
    log_inode: Option<u64>,
}

struct Found {
    inode: u64,
    size: u64,
}

impl Files {
    /// `main` is the path that the user gave, which may be a link.
    pub(super) fn opened(&mut self, schemas: &[Schema], main: Option<&Path>) {
        self.connections += 1;
        if self.connections > 1 {
            return;
        }
        let watch = |schema: &Schema| {
            let file = schema.file.as_deref().filter(|_| !schema.read_only)?;
            let path = main.filter(|_| schema.is_main()).unwrap_or(file);
            let log = schema.log()?;
            Some(Watched {
                schema: schema.name.clone(),
                path: path.into(),
                inode: find(path).ok()?.inode,
                log_inode: find(&log).ok().map(|log| log.inode),
                log,
            })
        };
        self.watched = schemas.iter().filter_map(watch).collect();
        self.noted = Some(SystemTime::now());
    }

    /// Must come just before `connection` closes.
    pub(super) fn closing(&mut self, connection: &Connection) {
        if self.check().is_err() {
            self.fold_logs(connection);
        }
        self.connections -= 1;
        if self.connections == 0 {
            self.watched.clear();
        }
    }

    pub(crate) fn check(&mut self) -> Result<()> {
        self.look(|file| Some((&file.path, file.inode)))
    }

    /// Only for the writer, between closures.
    pub(crate) fn check_logs(&mut self) -> Result<()> {
        self.look(|file| Some((&file.log, file.log_inode?)))
    }

    /// Takes what the logs now hold for the pool's own work. Returns the size of the main one.
    pub(crate) fn note_logs(&mut self) -> u64 {
        self.noted = Some(SystemTime::now());
        let mut size = 0;
        for file in &mut self.watched {
            if let Ok(log) = find(&file.log) {
                file.log_inode.get_or_insert(log.inode);
                size += if file.schema == "main" { log.size } else { 0 };
            }
        }
        size
    }

    /// A lease may have changed the journal mode, and so removed a log or made a new one.
    pub(crate) fn note_logs_after_lease(&mut self) {
        self.watched
            .iter_mut()
            .for_each(|file| file.log_inode = None);
        self.note_logs();
    }

    fn look(&mut self, at: impl Fn(&Watched) -> Option<(&PathBuf, u64)>) -> Result<()> {
        let loss = |(path, known): (&PathBuf, u64)| {
            let cause = match find(path) {
                Ok(found) if found.inode != known => "another file has taken its place",
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    "the file does not exist any more"
                }
                // Any other failure is no evidence.
                _ => return None,
            };
            let message = format!(
                "cannot use {}: {cause}; close the pool before you move, replace or delete its \
                 files, and then open a new one",
                path.display()
            );
            Some(Error::new(ErrorKind::Rejected, message))
        };
        if self.lost.is_none() {
            self.lost = self.watched.iter().filter_map(at).find_map(loss);
        }
        self.lost.clone().map_or(Ok(()), Err)
    }

    /// A log that somebody else has written since may hold the new file's commits, and is left.
    /// While another connection reads, this fails, and is done when that one closes.
    fn fold_logs(&self, connection: &Connection) {
        let _ = connection.busy_timeout(std::time::Duration::ZERO);
        for file in &self.watched {
            let written = file.log.metadata().and_then(|log| log.modified());
            if written.ok() <= self.noted {
                let _ = connection.pragma_update(Some(&*file.schema), "wal_checkpoint", "TRUNCATE");
            }
        }
    }
}

fn find(path: &Path) -> io::Result<Found> {
    // Once a file's times have been asked for, Linux updates them at its next write, and the flush
    // of that costs a commit a third more.
    #[cfg(target_os = "linux")]
    {
        use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
        if let Ok(found) = statx(
            CWD,
            path,
            AtFlags::empty(),
            StatxFlags::INO | StatxFlags::SIZE,
        ) {
            return Ok(Found {
                inode: found.stx_ino,
                size: found.stx_size,
            });
        }
    }
    let found = path.metadata()?;
    Ok(Found {
        #[cfg(unix)]
        inode: std::os::unix::fs::MetadataExt::ino(&found),
        // Windows lets nobody replace a file that SQLite has open.
        #[cfg(not(unix))]
        inode: 0,
        size: found.len(),
    })
}

/// Whether two paths lead to one file, also by a link.
pub(crate) fn is_same_file(one: &Path, other: &Path) -> bool {
    #[cfg(unix)]
    let identity = |path: &Path| {
        use std::os::unix::fs::MetadataExt;
        path.metadata().ok().map(|found| (found.dev(), found.ino()))
    };
    #[cfg(not(unix))]
    let identity = |path: &Path| path.canonicalize().ok();
    identity(one).is_some_and(|one| Some(one) == identity(other))
}
