//! Transaction control, which both dialects spell alike.

use super::Facts;
use super::statement::Statement;

pub(super) const BEGIN: Facts = Facts::HELD.union(Facts::BEGINS);
pub(super) const END: Facts = Facts::HELD.union(Facts::ENDS);

/// `COMMIT`, `ROLLBACK` and their synonyms.
pub(super) fn end(statement: Statement<'_>) -> Facts {
    let next = statement.skip(1, &["work", "transaction"]);
    match statement.keyword(next).as_str() {
        "to" => Facts::LOCAL,
        // Ends a transaction that belongs to no session.
        "prepared" => Facts::DOUBT | Facts::WRITE,
        "and" if statement.is(next + 1, &["chain"]) => END | BEGIN,
        _ => END,
    }
}
