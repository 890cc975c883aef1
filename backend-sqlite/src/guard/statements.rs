//! Which statements a closure may run, and which of them change its connection.

use rusqlite::ffi;
use rusqlite::hooks::{AuthAction, AuthContext, Authorization};

use super::{Actor, SAVEPOINT, Watch};

/// Pragmas whose argument changes nothing, or only what the transaction covers.
const HARMLESS_PRAGMAS: [&str; 13] = [
    "application_id",
    "foreign_key_check",
    "foreign_key_list",
    "incremental_vacuum",
    "index_info",
    "index_list",
    "index_xinfo",
    "integrity_check",
    "quick_check",
    "table_info",
    "table_list",
    "table_xinfo",
    "user_version",
];

/// Pragmas that a new connection would not undo, and the one that keeps a reader from writing.
const RESERVED_PRAGMAS: [&str; 6] = [
    "data_store_directory",
    "hard_heap_limit",
    "journal_mode",
    "query_only",
    "soft_heap_limit",
    "temp_store_directory",
];

impl Watch {
    /// SQLite asks when it prepares a statement, not when it runs one. That is enough, because no
    /// statement that left state outlives its closure: the connection is replaced.
    pub(super) fn authorize(&mut self, context: AuthContext<'_>, in_memory: bool) -> Authorization {
        if in_memory && attaches_file(context.action) {
            return self.refuse_file();
        }
        let allowed = match self.terms.actor {
            Actor::Pool => true,
            Actor::Setup => {
                if let Some(pragma) = pragma_set_by(context.action) {
                    self.findings.pragmas.push(pragma);
                }
                true
            }
            Actor::Lease => !self.must_stop(),
            Actor::Closure => !self.must_stop() && self.allows_closure(context),
        };
        if allowed {
            Authorization::Allow
        } else {
            Authorization::Deny
        }
    }

    /// SQLite would open the file through the main database's VFS, which keeps it in memory.
    fn refuse_file(&mut self) -> Authorization {
        let vfs = if cfg!(windows) { "win32" } else { "unix" };
        self.findings.refusal.get_or_insert(format!(
            "from a database in memory, ATTACH and VACUUM INTO reach the disk only through a \
             literal name such as 'file:copy.db?vfs={vfs}'"
        ));
        Authorization::Deny
    }

    fn allows_closure(&mut self, context: AuthContext<'_>) -> bool {
        let findings = &mut self.findings;
        if findings.rolled_back {
            findings.carried_on = true;
            return false;
        }
        let refusal = match (context.action, pragma_set_by(context.action)) {
            (AuthAction::Transaction { .. }, _) => {
                "`read` and `write` begin and end the transaction themselves; return an error to \
                 roll back, use a savepoint to nest, or run BEGIN and COMMIT on a lease from \
                 `acquire`"
                    .into()
            }
            (AuthAction::Savepoint { savepoint_name, .. }, _)
                if savepoint_name.eq_ignore_ascii_case(SAVEPOINT) =>
            {
                format!("the savepoint `{SAVEPOINT}` is the pool's own; choose another name")
            }
            // It fails once the transaction has read anything, as a shared snapshot may have.
            (AuthAction::Pragma { pragma_name, .. }, _)
                if pragma_name.eq_ignore_ascii_case("wal_checkpoint") =>
            {
                "a checkpoint cannot run in the transaction of `read` or `write`; run it on a \
                 lease from `acquire`"
                    .into()
            }
            (_, Some(pragma)) if RESERVED_PRAGMAS.contains(&pragma.as_str()) => {
                format!(
                    "`read` and `write` cannot set `PRAGMA {pragma}`; set it in `after_connect`"
                )
            }
            (action, pragma) => {
                findings.left_state |= match action {
                    AuthAction::Read { .. } => false,
                    AuthAction::Attach { .. } | AuthAction::Detach { .. } => true,
                    // An ATTACH whose file name is not a literal.
                    AuthAction::Unknown { .. } => true,
                    _ => context.database_name == Some("temp"),
                };
                findings.left_state |=
                    pragma.is_some_and(|pragma| !HARMLESS_PRAGMAS.contains(&pragma.as_str()));
                return true;
            }
        };
        findings.refusal.get_or_insert(refusal);
        false
    }
}

fn attaches_file(action: AuthAction<'_>) -> bool {
    match action {
        AuthAction::Attach { filename } => {
            let marks = [":memory:", "mode=memory", "vfs="];
            !filename.is_empty() && !marks.iter().any(|mark| filename.contains(mark))
        }
        AuthAction::Unknown { code, .. } => code == ffi::SQLITE_ATTACH,
        _ => false,
    }
}

fn pragma_set_by(action: AuthAction<'_>) -> Option<String> {
    match action {
        AuthAction::Pragma {
            pragma_name,
            pragma_value: Some(_),
        } => Some(pragma_name.to_ascii_lowercase()),
        _ => None,
    }
}
