//! Tells from a statement's tokens what it may do to its session.

mod verdict;

use verdict::Facts;
pub use verdict::{Access, Verdict};

/// The SQL dialect, which decides quoting, comments, statements and built-in functions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// PostgreSQL.
    Postgres,
    /// MySQL and MariaDB.
    MySql,
}

/// Classes `sql`, in time linear in its length.
///
/// `harmless_functions` names the user's functions that leave no session state, as `name` or
/// `schema.name`. The verdict holds whatever the server's quoting modes are.
pub fn classify(_dialect: Dialect, _sql: &str, _harmless_functions: &[String]) -> Verdict {
    Verdict(Facts::MAY_LEAVE_STATE | Facts::MAY_GENERATE_ID | Facts::MAY_CHANGE_NAMESPACE)
}
