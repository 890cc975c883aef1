//! Transaction control, which both dialects spell alike.

use super::Facts;
use super::statement::Statement;

pub(super) const BEGIN: Facts = Facts::HELD.union(Facts::BEGINS);
const END: Facts = Facts::HELD.union(Facts::ENDS);
pub(super) const COMMIT: Facts = END.union(Facts::COMMITS);

/// `COMMIT`, `ROLLBACK` and their synonyms.
pub(super) fn end(statement: Statement<'_>) -> Facts {
    let end = if statement.is(0, &["commit", "end"]) {
        COMMIT
    } else {
        END
    };
    let next = statement.skip(1, &["work", "transaction"]);
    match statement.keyword(next).as_str() {
        "to" => Facts::LOCAL | Facts::ROLLS_BACK_TO_SAVEPOINT,
        // Ends a transaction that belongs to no session.
        "prepared" => Facts::DOUBT | Facts::WRITE,
        "and" if statement.is(next + 1, &["chain"]) => end | BEGIN,
        _ => end,
    }
}
