//! What callers ask of a pool, in terms that every backend can carry out.

use std::time::Duration;

use millpond_core::{Error, ErrorKind, Stats};

use crate::records::{Outcome, RequestId};

/// How long a server lets a statement wait for a lock.
pub(crate) const LOCK_TIMEOUT: Duration = Duration::from_secs(3);

/// A caller's statement. Each names its request, so that the server's records can.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Query {
    /// Runs for a while, and returns a [`Row`].
    Select {
        request: RequestId,
        takes: Duration,
        bytes: usize,
    },
    /// Stores a row.
    Insert { request: RequestId, bytes: usize },
    /// Sets a session variable.
    SetTenant { request: RequestId },
    /// Updates one of two rows, and so locks it.
    Lock { request: RequestId, row: usize },
    /// Runs a procedure, which then goes on for a while.
    Call {
        request: RequestId,
        procedure: Procedure,
        takes: Duration,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Procedure {
    /// Begins a transaction, and inserts a row.
    Begins,
    /// Commits, and begins another transaction.
    Commits,
}

impl Query {
    pub(crate) fn request(self) -> RequestId {
        let (Self::Select { request, .. }
        | Self::Insert { request, .. }
        | Self::SetTenant { request }
        | Self::Lock { request, .. }
        | Self::Call { request, .. }) = self;
        request
    }

    /// How many rows the server says that it has changed.
    pub(crate) fn affected(self) -> u64 {
        matches!(self, Self::Insert { .. } | Self::Lock { .. }).into()
    }
}

/// What a SELECT returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Row {
    /// The request that the statement named.
    pub(crate) request: RequestId,
    /// The session's variable.
    pub(crate) tenant: Option<RequestId>,
    /// The length of its padding.
    pub(crate) bytes: usize,
    /// How many columns it has from the table that migrations widen.
    pub(crate) shape: usize,
}

/// An error, reduced to what the oracle needs.
#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) outcome: Outcome,
    pub(crate) message: String,
}

impl Failure {
    /// `by_code` is what the server's error code means, if the oracle knows that code.
    pub(crate) fn new<E>(error: &Error<E>, by_code: Option<Outcome>) -> Self {
        let outcome = match error.kind() {
            ErrorKind::Busy => Outcome::Busy,
            ErrorKind::Unavailable => Outcome::Unavailable,
            ErrorKind::Rejected => Outcome::Rejected,
            ErrorKind::Disconnected => Outcome::Disconnected,
            ErrorKind::OutcomeUnknown => Outcome::OutcomeUnknown,
            ErrorKind::CallTimeout => Outcome::CallTimeout,
            ErrorKind::Hook | ErrorKind::Panic => Outcome::Hook,
            _ => by_code.unwrap_or(Outcome::OtherError),
        };
        let message = error.to_string();
        Self { outcome, message }
    }
}

/// A statement's row, if it has one.
pub(crate) type Answer = Result<Option<Row>, Failure>;

/// A pool, through the public methods that an application would call.
pub(crate) trait Database: Clone + 'static {
    type Lease: 'static;

    /// A managed call on the pool.
    async fn call(&self, query: Query) -> Answer;
    /// The same, through `read()`.
    async fn read(&self, query: Query) -> Answer;
    /// Runs `queries` and then `before_commit` in one `transaction`. The answer is the last row.
    async fn transact(&self, queries: &[Query], before_commit: fn()) -> Answer;
    /// Runs `query` under a transaction's guard, awaits `then`, and drops the guard.
    async fn abandon(&self, query: Query, then: impl Future) -> Answer;
    async fn acquire(&self) -> Result<Self::Lease, Failure>;
    /// A managed call on a lease.
    async fn call_on(lease: &mut Self::Lease, query: Query) -> Answer;
    /// Sends BEGIN and an INSERT through the driver itself.
    async fn begin_raw(lease: &mut Self::Lease, request: RequestId) -> Result<(), Failure>;
    fn resize(&self, max_size: usize);
    fn retire_all(&self);
    async fn close(&self, deadline: Duration);
    fn stats(&self) -> Stats;
}

/// Implements the methods of [`Database`] that `$pool` has under the same names.
macro_rules! forward_pool_methods {
    ($pool:ty) => {
        fn resize(&self, max_size: usize) {
            <$pool>::resize(self, max_size).expect("the size is validated");
        }

        fn retire_all(&self) {
            <$pool>::retire_all(self);
        }

        async fn close(&self, deadline: std::time::Duration) {
            // The oracle sees for itself whether anything was left.
            let _ = <$pool>::close(self, deadline).await;
        }

        fn stats(&self) -> millpond_core::Stats {
            <$pool>::stats(self)
        }
    };
}
pub(crate) use forward_pool_methods;
