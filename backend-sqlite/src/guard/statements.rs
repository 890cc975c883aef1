//! Which statements a closure may run, and which of them change its connection.

use std::mem;

use rusqlite::ffi;
use rusqlite::hooks::{AuthAction, AuthContext, Authorization};

use super::pragmas::{self, Fixed};
use super::{Actor, SAVEPOINT, Watch};

impl Watch {
    /// SQLite asks when it prepares a statement, not when it runs one. That is enough, because no
    /// statement that left state outlives its closure: the connection is replaced.
    pub(super) fn authorize(
        &mut self,
        context: AuthContext<'_>,
        in_memory: bool,
        fixed: Option<&Fixed>,
    ) -> Authorization {
        if in_memory && attaches_file(context.action) {
            return self.refuse_file();
        }
        if let AuthAction::Transaction { .. } = context.action
            && mem::take(&mut self.terms.skips_begin)
        {
            return Authorization::Ignore;
        }
        self.findings.used_other_file |= uses_other_file(context);
        let allowed = match self.terms.actor {
            Actor::Pool => true,
            Actor::Setup => {
                if let AuthAction::Pragma {
                    pragma_name,
                    pragma_value: Some(_),
                } = context.action
                    && context
                        .database_name
                        .is_none_or(|name| name.eq_ignore_ascii_case("main"))
                {
                    self.findings.pragmas.push(pragma_name.to_ascii_lowercase());
                }
                true
            }
            Actor::Lease => !self.must_stop(),
            Actor::Closure => !self.must_stop() && self.allows_closure(context.action, fixed),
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

    fn allows_closure(&mut self, action: AuthAction<'_>, fixed: Option<&Fixed>) -> bool {
        let findings = &mut self.findings;
        if findings.rolled_back {
            findings.carried_on = true;
            return false;
        }
        findings.left_state |= findings.used_other_file;
        let refusal = match action {
            AuthAction::Transaction { .. } => {
                "`read` and `write` begin and end the transaction themselves; return an error to \
                 roll back, use a savepoint to nest, or run BEGIN and COMMIT on a lease from \
                 `acquire`"
                    .into()
            }
            AuthAction::Savepoint { savepoint_name, .. }
                if savepoint_name.eq_ignore_ascii_case(SAVEPOINT) =>
            {
                format!("the savepoint `{SAVEPOINT}` is the pool's own; choose another name")
            }
            AuthAction::Pragma {
                pragma_name,
                pragma_value,
            } => match pragmas::leaves_state(pragma_name, pragma_value, fixed) {
                Ok(leaves_state) => {
                    findings.left_state |= leaves_state;
                    return true;
                }
                Err(refusal) => refusal,
            },
            AuthAction::AlterTable { .. } | AuthAction::DropVtable { .. } => {
                findings.unloaded_table = true;
                return true;
            }
            _ => return true,
        };
        findings.refusal.get_or_insert(refusal);
        false
    }
}

fn uses_other_file(context: AuthContext<'_>) -> bool {
    match context.action {
        AuthAction::Read { .. } => false,
        AuthAction::Attach { .. } | AuthAction::Detach { .. } => true,
        // An ATTACH whose file name is not a literal.
        AuthAction::Unknown { .. } => true,
        _ => context.database_name == Some("temp"),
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
