//! Which statements are refused, and where.

use crate::classing::{Access, Verdict};
use crate::{Error, ErrorKind};

/// Where a managed call was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Pool,
    Read,
    Lease,
    /// A transaction that the pool begins and ends.
    Transaction,
}

/// Refuses a statement that could not do what its caller means. Nothing has been sent.
pub(super) fn admit<E>(
    verdict: Verdict,
    place: Place,
    behind_pooler: bool,
) -> Result<(), Error<E>> {
    let reason = match place {
        _ if behind_pooler && verdict.sets_session_state() => {
            "this statement sets session state, which a transaction pooler would pass on to other \
             clients; use SET LOCAL or the like inside `transaction`, or add `pgbouncer=false` to \
             the URL if the proxy keeps one session for each connection"
        }
        Place::Read if verdict.access() == Access::Write => {
            "`read()` was given a statement that writes; run it on the pool itself"
        }
        Place::Pool | Place::Read if verdict.needs_held_connection() => {
            "this statement only makes sense on a held connection, and each call on the pool may \
             get a different one; use `transaction` or `acquire`"
        }
        Place::Lease if behind_pooler && verdict.reads_id() => {
            "behind a transaction pooler a generated id can only be read inside `transaction`; or \
             use RETURNING"
        }
        Place::Transaction if verdict.begins_transaction() || verdict.ends_transaction() => {
            "the pool begins and ends this transaction; return from the closure or call `commit` \
             or `rollback`, and use SAVEPOINT to nest"
        }
        Place::Transaction if verdict.commits_implicitly() => {
            "this statement would make MySQL commit the transaction so far; run it outside"
        }
        _ => return Ok(()),
    };
    Err(Error::new(ErrorKind::Misuse, reason))
}
