//! The pragmas and hooks that each connection gets.

use std::thread;
use std::time::{Duration, Instant};

use rusqlite::{Connection, ErrorCode};

use super::pragma;
use super::schema::Schema;
use crate::database::Database;
use crate::guard::{Actor, Guard, LOCK_POLL, Terms};
use crate::write::checkpoint;
use crate::{Error, ErrorKind, Result};

/// What the URL and `after_connect` have done.
pub(super) struct Setup {
    /// Those of the main database.
    pragmas: Vec<String>,
    pub(super) used_other_file: bool,
}

impl Setup {
    pub(super) fn sets(&self, pragma: &str) -> bool {
        self.pragmas.iter().any(|name| name == pragma)
    }
}

impl Database {
    /// Applies the URL's pragmas and the user's hooks.
    pub(super) fn run_setup(
        &self,
        connection: &mut Connection,
        guard: &Guard,
        deadline: Instant,
    ) -> Result<Setup> {
        let preset = wait_until(connection, deadline)?;
        let terms = Terms {
            actor: Actor::Setup,
            ..Terms::default()
        };
        let (outcome, findings) = guard.watch(terms, || {
            for (name, value) in &self.location.pragmas {
                set_patiently(connection, None, (name, value), deadline)
                    .map_err(|error| self.cannot_open(error))?;
            }
            let mut hooks = self.after_connect.iter();
            hooks.try_for_each(|hook| hook(connection).map_err(|error| self.setup_failed(error)))
        });
        if let Some(refusal) = findings.refusal {
            return Err(Error::new(ErrorKind::Misuse, refusal));
        }
        outcome.map_err(|panic| Error::from_panic("`after_connect`", &*panic))??;
        let mut setup = Setup {
            pragmas: findings.pragmas,
            used_other_file: findings.used_other_file,
        };
        if pragma::<u32>(connection, "busy_timeout")? != preset {
            setup.pragmas.push("busy_timeout".into());
        }
        if !guard.is_intact() {
            return Err(must_not(
                "replace the authorizer, the commit hook or the progress handler, which the pool \
                 needs",
            ));
        }
        if !connection.is_autocommit() {
            return Err(must_not("leave a transaction open"));
        }
        Ok(setup)
    }

    /// Gives the main database a log, and any attached file that is new. An attached file with
    /// content keeps its mode: it may be another program's. Returns whether the main one is writable.
    pub(super) fn switch_to_wal(
        &self,
        connection: &Connection,
        schemas: &[Schema],
        deadline: Instant,
    ) -> Result<bool> {
        for schema in schemas.iter().filter(|schema| !schema.read_only) {
            let pages = || schema.pragma::<i64>(connection, "page_count");
            if !schema.is_main() && pages().map_err(|error| self.cannot_open(error))? > 0 {
                continue;
            }
            let wal = ("journal_mode", "wal");
            let Err(error) = set_patiently(connection, Some(&schema.name), wal, deadline) else {
                continue;
            };
            return match error.sqlite_error_code() {
                // The file may be written, but its folder may not, so it can have no journal.
                Some(ErrorCode::ReadOnly) if schema.is_main() => Ok(false),
                Some(ErrorCode::DatabaseBusy) => Err(self.cannot_switch()),
                _ => Err(self.cannot_open(error)),
            };
        }
        Ok(true)
    }
}

/// The defaults come last, because `key` and `page_size` work only on an untouched file.
pub(super) fn set_defaults(
    connection: &Connection,
    setup: &Setup,
    deadline: Instant,
) -> rusqlite::Result<()> {
    let kept = checkpoint::KEPT.to_string();
    [("synchronous", "full"), ("journal_size_limit", &kept)]
        .into_iter()
        .filter(|(name, _)| !setup.sets(name))
        .try_for_each(|default| set_patiently(connection, None, default, deadline))
}

pub(super) fn must_not(fault: &str) -> Error {
    Error::new(
        ErrorKind::Misuse,
        format!("`after_connect` must not {fault}"),
    )
}

/// Sets the busy timeout, and returns it in milliseconds.
pub(super) fn wait_until(connection: &Connection, deadline: Instant) -> rusqlite::Result<u32> {
    let left = deadline.saturating_duration_since(Instant::now());
    connection.busy_timeout(left.min(Duration::from_secs(86_400)))?;
    pragma(connection, "busy_timeout")
}

/// A change of journal mode ignores the busy timeout, and fails when two processes start at once.
fn set_patiently(
    connection: &Connection,
    schema: Option<&str>,
    (name, value): (&str, &str),
    deadline: Instant,
) -> rusqlite::Result<()> {
    loop {
        match connection.pragma_update(schema, name, value) {
            Err(error)
                if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy)
                    && Instant::now() < deadline =>
            {
                thread::sleep(LOCK_POLL);
            }
            outcome => return outcome,
        }
    }
}
