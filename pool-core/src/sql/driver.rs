//! What managed calls need from a driver: I/O and facts, but no decisions.

use std::future::{Future, ready};
use std::time::Duration;

use super::{Failure, Notices, TransactionOptions};
use crate::classing::{Dialect, Verdict};
use crate::{Context, Error, ServerLimits};

/// The result of one exchange with the server.
pub type Reply<T, D> = Result<T, Failure<<D as Driver>::Error>>;

/// Drivers keep buffers several times the size of their largest message.
pub const LARGE_MESSAGE: usize = 512 << 10;

/// A driver for a SQL server.
///
/// Any future here may be dropped at any time. The next use of that connection is then
/// [`ping`](Self::ping) or [`close`](Self::close).
///
/// A PostgreSQL driver must pipeline: [`command`](Self::command) and [`Request::send`] queue their
/// request when first polled, and it is carried out in that order even if the future is dropped.
pub trait Driver: Sized + Send + Sync + 'static {
    /// An open connection. The pool runs one managed call on it at a time, except for plain reads
    /// on PostgreSQL.
    type Connection: Send + Sync + 'static;
    /// A handle on a prepared statement. Once the last clone is dropped, the statement is freed on
    /// the server, at the latest before the next request.
    type Statement: Clone + Send + Sync + 'static;
    /// Enough to find one session again from outside, and never another in its place.
    type Identity: Clone + Send + Sync + 'static;
    /// The driver's error.
    type Error: std::error::Error + Send + Sync + 'static;

    /// The server's family, which picks the rules and the defaults.
    const DIALECT: Dialect;

    /// Whether the server may have tables whose changes no rollback undoes.
    const HAS_NON_TRANSACTIONAL_TABLES: bool = false;

    /// Opens a connection. See [`Backend::dial`](crate::Backend::dial).
    fn dial(
        &self,
        context: &Context,
    ) -> impl Future<Output = Result<Dialed<Self>, Error<Self::Error>>> + Send;

    /// The pool's log of what its server says.
    fn notices(&self) -> &Notices;

    /// See [`Backend::dial_rounds`](crate::Backend::dial_rounds).
    fn dial_rounds(&self) -> u32 {
        1
    }

    /// Whether the connection is known to be unusable. It does no I/O.
    fn is_closed(connection: &Self::Connection) -> bool;

    /// Why the connection has closed, if the driver heard of it outside a call.
    fn last_words(_connection: &Self::Connection) -> Option<Error<Self::Error>> {
        None
    }

    /// Whether raw access has dropped a call whose reply can no longer be told from the next one.
    /// The statement may still be running.
    fn is_out_of_step(_connection: &Self::Connection) -> bool {
        false
    }

    /// Makes every later request fail unsent, raw ones too.
    fn sever(connection: &Self::Connection);

    /// The borrower no longer holds what [`Lease::peek`](super::Lease::peek) gave it.
    fn end_peek(_connection: &mut Self::Connection) {}

    /// A number that grows while bytes move, for a driver that moves them in a task of its own.
    fn traffic(_connection: &Self::Connection) -> u64 {
        0
    }

    /// How many bytes have been sent, or are about to be.
    fn bytes_sent(_connection: &Self::Connection) -> u64 {
        0
    }

    /// How long the server may keep a request in a queue, while its session looks idle.
    fn longest_queue(_connection: &Self::Connection) -> Duration {
        Duration::ZERO
    }

    /// Whether a message of [`LARGE_MESSAGE`] bytes or more has passed since this was last asked.
    fn take_oversized(_connection: &mut Self::Connection) -> bool {
        false
    }

    /// Whether raw access shows signs of a write that was refused as read-only. It does no I/O.
    fn take_refusal(_connection: &Self::Connection) -> bool {
        false
    }

    /// Says whether several tasks now send on the connection. A driver that pipelines should then
    /// let them all have their turn before it writes.
    fn set_shared(_connection: &Self::Connection, _shared: bool) {}

    /// Waits for the end of any call that was dropped, and then for a reply of its own.
    fn ping(connection: &Self::Connection) -> impl Future<Output = Reply<(), Self>> + Send;

    /// As [`ping`](Self::ping), between two loans. It fails on a server that does no work.
    fn check(connection: &Self::Connection) -> impl Future<Output = Reply<(), Self>> + Send {
        Self::ping(connection)
    }

    /// Reads the session's limits and whether it can write.
    fn survey(
        connection: &mut Self::Connection,
    ) -> impl Future<Output = Reply<Survey, Self>> + Send;

    /// Makes the session as it was when dialled, and proves that replies match their requests. On
    /// MySQL that ends every prepared statement; on PostgreSQL it must keep them.
    fn reset(
        &self,
        connection: &mut Self::Connection,
    ) -> impl Future<Output = Reply<Survey, Self>> + Send;

    /// Whether the pooler in front of this connection lends its session to other clients. It may
    /// open one more connection. `None` if it could not find out.
    fn pooler_shares_sessions(
        &self,
        _connection: &Self::Connection,
        _session: &Self::Identity,
        _timeout: Duration,
    ) -> impl Future<Output = Option<bool>> + Send {
        ready(Some(true))
    }

    /// Follows a [`reset`](Self::reset) behind a pooler that keeps a session for each client. That
    /// has only ended the transaction, and this does the rest.
    fn reset_behind_pooler(
        _connection: &mut Self::Connection,
    ) -> impl Future<Output = Reply<(), Self>> + Send {
        ready(Ok(()))
    }

    /// Carries out one of the pool's own commands, in one round trip.
    fn command(
        connection: &Self::Connection,
        command: Command,
    ) -> impl Future<Output = Reply<(), Self>> + Send;

    /// Asks about the session's transaction, and leaves all that the next statement could read.
    /// `own` says that the pool has begun and [marked](Command::Mark) one.
    fn transaction_status(
        connection: &Self::Connection,
        own: bool,
    ) -> impl Future<Output = Reply<Status, Self>> + Send;

    /// Whether the last reply, also to a raw call, showed an open transaction. It does no I/O.
    fn seems_in_transaction(_connection: &Self::Connection) -> bool {
        false
    }

    /// Whether nothing has ended the transaction that the pool began, not even to begin another.
    /// Only its commit or its rollback may follow.
    fn is_same_transaction(
        connection: &Self::Connection,
    ) -> impl Future<Output = Reply<bool, Self>> + Send;

    /// Fetches the warnings that the last reply announced, if it had any.
    fn warnings(
        _connection: &Self::Connection,
    ) -> impl Future<Output = Reply<Vec<Warning>, Self>> + Send {
        ready(Ok(Vec::new()))
    }

    /// What the reply to the last request, which succeeded, said about the session.
    fn aftermath(_connection: &Self::Connection, verdict: Verdict) -> Aftermath {
        Aftermath {
            left_traces: verdict.may_generate_id(),
            in_transaction: None,
            warnings: 0,
        }
    }

    /// Stops a session's statement without logging in. `false` if the protocol has no such request
    /// or it could not be delivered.
    fn cancel(
        &self,
        _session: &Self::Identity,
        _timeout: Duration,
    ) -> impl Future<Output = bool> + Send {
        ready(false)
    }

    /// Whether one [`visit`](Self::visit) can serve both sessions.
    fn same_server(a: &Self::Identity, b: &Self::Identity) -> bool;

    /// Runs errands over one short-lived connection to the sessions' server, and reports on each
    /// session in order. There is at least one errand.
    fn visit(
        &self,
        errands: &[(Errand, Self::Identity)],
        timeout: Duration,
    ) -> impl Future<Output = Result<Vec<Activity>, Error<Self::Error>>> + Send;

    /// Asks over a short-lived connection whether the account can see a non-transactional table.
    fn finds_non_transactional_table(
        &self,
        _session: &Self::Identity,
        _timeout: Duration,
    ) -> impl Future<Output = Option<bool>> + Send {
        ready(None)
    }

    /// Whether the session's host answers nothing at all, after a visit that timed out or ended in
    /// `error`. A driver whose sockets give up by themselves need not find out.
    fn is_host_silent(
        &self,
        _session: &Self::Identity,
        _error: Option<&Error<Self::Error>>,
    ) -> impl Future<Output = bool> + Send {
        ready(false)
    }

    /// As [`visit`](Self::visit), over an idle connection of the pool to the same server. It serves
    /// when that server takes no more connections, and must leave the session as it is.
    fn visit_over(
        _connection: &mut Self::Connection,
        errands: &[(Errand, Self::Identity)],
    ) -> impl Future<Output = Reply<Vec<Activity>, Self>> + Send {
        ready(Ok(vec![Activity::Unknown; errands.len()]))
    }

    /// Says goodbye on a connection that has nothing outstanding. Any other is simply dropped,
    /// which must free its socket and its tasks.
    fn close(connection: Self::Connection) -> impl Future<Output = ()> + Send;
}

/// One managed call: its SQL, its parameters and the shape of its result.
pub trait Request<D: Driver>: Send + Sync {
    /// What the caller gets.
    type Output: Send;

    /// The caller's SQL.
    fn sql(&self) -> &str;

    /// Whether it can use a prepared statement. If not, it is sent as text.
    fn is_prepared(&self) -> bool;

    /// Whether one that [is prepared](Self::is_prepared) may first be tried without.
    fn may_skip_prepare(&self, _verdict: Verdict, _behind_pooler: bool) -> bool {
        false
    }

    /// Prepares it, without ending a transaction that may be open.
    fn prepare(
        &self,
        connection: &D::Connection,
        verdict: Verdict,
        maybe_in_transaction: bool,
    ) -> impl Future<Output = Reply<D::Statement, D>> + Send;

    /// Sends it and reads the whole reply. It may be called again after a failure.
    fn send(
        &self,
        connection: &D::Connection,
        verdict: Verdict,
        statement: Option<&D::Statement>,
    ) -> impl Future<Output = Reply<Self::Output, D>> + Send;
}

/// A new connection, and what was learned while opening it.
pub struct Dialed<D: Driver> {
    /// The connection.
    pub connection: D::Connection,
    /// How to find its session.
    pub identity: D::Identity,
    /// The session before any hook has run.
    pub survey: Survey,
    /// How long the server took to answer that.
    pub round_trip: Duration,
    /// Whether a transaction pooler stands between it and the server.
    pub behind_pooler: bool,
    /// Whether the server knows [`Command::Forget`].
    pub can_forget: bool,
    /// Whether the dial looked for a writable server, even if it found none.
    pub seeks_writable: bool,
}

/// A session's limits, and whether it can write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Survey {
    /// What the core has to respect.
    pub limits: ServerLimits,
    /// How many prepared statements the server allows, over all its sessions.
    pub statements: Option<usize>,
    /// Whether writes are refused.
    pub read_only: bool,
}

/// What a successful reply said about the session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Aftermath {
    /// A later statement could read a generated id or a warning from this one.
    pub left_traces: bool,
    /// Whether a transaction is open, if the reply tells.
    pub in_transaction: Option<bool>,
    /// How many warnings it announced without giving their text.
    pub warnings: u16,
}

/// What the server says of a session's transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// One is open, and it is the pool's own.
    Own,
    /// One is open.
    Open,
    /// One has failed, and waits for its rollback.
    Failed,
    /// There is none, or not the pool's own.
    Ended,
    /// The last statement has rolled it back, but for its changes to a non-transactional table.
    EndedInPart,
}

/// A warning about the last statement.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Warning {
    /// The server's words.
    pub text: String,
    /// It says that a rollback has left changes in a non-transactional table.
    pub is_incomplete_rollback: bool,
}

/// A statement of the pool's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// Opens a transaction.
    Begin {
        /// Its isolation level and access mode.
        options: TransactionOptions,
        /// Whether to do as [`Forget`](Self::Forget) does first.
        forget: bool,
    },
    /// Leaves a mark that ends with the transaction, on a server whose `Begin` leaves none.
    Mark {
        /// Whether a commit is to leave a trace of it.
        lasting: bool,
    },
    /// Commits.
    Commit,
    /// Rolls back.
    Rollback,
    /// Clears the traces that plain statements leave: generated ids, warnings and row counts.
    Forget,
}

/// What to do about a session on a [visit](Driver::visit).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Errand {
    /// Only see what it is doing.
    Look,
    /// End it, if it is beyond doubt the same session.
    End,
}

/// What a server says about a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// It is at work on a statement.
    Running,
    /// It is waiting for its client.
    Idle,
    /// It no longer exists.
    Gone,
    /// This server cannot say.
    Unknown,
    /// Its host does not answer at all.
    Silent,
}
