//! What the server, the network and the callers saw. The oracle and the reports read nothing else,
//! so nothing here comes from the pool's own account of itself, but for its transition counts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Serialize, Serializer};
use strum::{Display, VariantArray};
use tokio::time::Instant;

use crate::scenario::{Action, Fault};

/// A moment, as the time since the run began.
pub type Time = Duration;

/// An index into [`Records::requests`]. Statements and rows carry it.
pub type RequestId = usize;

/// An index into [`Records::connections`].
pub type ConnectionId = usize;

/// Records that several hosts write to.
pub(crate) type SharedRecords = Arc<Mutex<Records>>;

/// One host's view of [`Time`]. Simulated hosts cannot compare their `Instant`s.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Clock {
    pub(crate) origin: Instant,
}

impl Clock {
    pub(crate) fn start() -> Self {
        Self {
            origin: Instant::now(),
        }
    }

    pub(crate) fn now(self) -> Time {
        self.origin.elapsed()
    }

    pub(crate) async fn sleep_until(self, time: Time) {
        tokio::time::sleep_until(self.origin + time).await;
    }
}

/// Everything that was seen in one run.
#[derive(Clone, Debug, Default, Hash, PartialEq, Serialize)]
pub struct Records {
    /// The faults, as they really fell.
    pub faults: Vec<FaultSpan>,
    /// Every dial, in order.
    pub connections: Vec<Connection>,
    /// Every request, in the order that each host began them.
    pub requests: Vec<Request>,
    /// How many rows the database holds for each request.
    pub stored: BTreeMap<RequestId, usize>,
    /// The closing audit of each host that got that far.
    pub audits: BTreeMap<usize, Audit>,
    /// The messages of panics that no caller intended.
    pub panics: Vec<String>,
    /// How often the pools' slots made each transition.
    pub transitions: BTreeMap<String, u64>,
    /// When the run ended.
    #[serde(serialize_with = "seconds")]
    pub ended: Time,
    /// How far times may be off. Zero in a simulation.
    #[serde(serialize_with = "seconds")]
    pub imprecision: Duration,
}

impl Records {
    /// The callers' requests, without the audit's.
    pub fn workload(&self) -> impl Iterator<Item = &Request> {
        self.requests.iter().filter(|request| !request.audit)
    }

    /// How many of them failed.
    pub fn failed(&self) -> usize {
        self.workload().filter(|r| r.outcome.is_failure()).count()
    }

    /// How many dials came before the audit.
    pub fn dials(&self) -> usize {
        let connections = self.connections.iter();
        connections
            .filter(|c| c.dialled < self.audit_began(c.host))
            .count()
    }

    /// When a host's callers were done.
    pub fn audit_began(&self, host: usize) -> Time {
        self.audits
            .get(&host)
            .map_or(Time::MAX, |audit| audit.began)
    }
}

/// A fault, from when it struck until nothing of it was left on the network or the server.
#[derive(Clone, Debug, Hash, PartialEq, Serialize)]
pub struct FaultSpan {
    /// The scenario's entry.
    pub fault: Fault,
    /// When it struck.
    #[serde(serialize_with = "seconds")]
    pub began: Time,
    /// When it was over.
    #[serde(serialize_with = "seconds")]
    pub healed: Time,
}

/// One dial and all that came of it.
#[derive(Clone, Debug, Default, Hash, PartialEq, Serialize)]
pub struct Connection {
    /// The application host's index.
    pub host: usize,
    /// The server's index.
    pub server: usize,
    /// When the host began to dial.
    #[serde(serialize_with = "seconds")]
    pub dialled: Time,
    /// When the server let it log in.
    #[serde(serialize_with = "maybe_seconds")]
    pub opened: Option<Time>,
    /// Why the server did not.
    pub refused: Option<Refusal>,
    /// What it was used for, if it was the pool's spare.
    pub errand: Option<Errand>,
    /// When something other than its host made it useless, and what.
    pub death: Option<Death>,
    /// When the host read the end of the stream, or a reset.
    #[serde(serialize_with = "maybe_seconds")]
    pub noticed: Option<Time>,
    /// When the host closed its socket.
    #[serde(serialize_with = "maybe_seconds")]
    pub closed: Option<Time>,
    /// When the server let go of its session.
    #[serde(serialize_with = "maybe_seconds")]
    pub ended: Option<Time>,
    /// When the host read something from it.
    #[serde(skip)]
    pub replies: Vec<Time>,
    /// The callers' statements that the server ran on it.
    pub statements: Vec<Statement>,
    /// The transactions and session variables that callers left on it.
    pub leftovers: Vec<Leftover>,
}

impl Connection {
    /// Whether it was one of the pool's `max_size`, and got as far as a session.
    pub fn is_pooled(&self) -> bool {
        self.opened.is_some() && self.errand.is_none()
    }

    /// When its host first knew that it was of no more use.
    pub fn known_gone(&self) -> Option<Time> {
        [self.noticed, self.closed].into_iter().flatten().min()
    }

    /// Whether its host had the socket at that time.
    pub fn is_open_at(&self, time: Time) -> bool {
        self.dialled <= time && self.closed.is_none_or(|closed| time < closed)
    }
}

/// Why a dial gave no session.
#[derive(
    Clone, Copy, Debug, Display, Hash, PartialEq, Eq, PartialOrd, Ord, Serialize, VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Refusal {
    /// Nothing listens.
    PortClosed,
    /// The server is not ready.
    StartingUp,
    /// The server is at its connection limit.
    TooManySessions,
    /// The password is not the current one.
    WrongPassword,
}

/// What the pool's spare connection was opened for.
#[derive(
    Clone, Copy, Debug, Display, Hash, PartialEq, Eq, PartialOrd, Ord, Serialize, VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Errand {
    /// To ask about the session of a stalled call.
    Inquiry,
    /// To stop a statement.
    Cancel,
}

/// The end of a connection's usefulness.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Serialize)]
pub struct Death {
    /// When.
    #[serde(serialize_with = "seconds")]
    pub at: Time,
    /// Why.
    pub cause: Cause,
}

/// What killed a connection.
#[derive(
    Clone, Copy, Debug, Display, Hash, PartialEq, Eq, PartialOrd, Ord, Serialize, VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Cause {
    /// The server shut down in good order.
    Shutdown,
    /// The server's process died.
    Crash,
    /// The server's machine lost power.
    PowerLoss,
    /// An administrator killed the session.
    Killed,
    /// The session was idle past `wait_timeout`.
    Expired,
    /// The network forgot it.
    Dropped,
}

/// A caller's statement, as the server ran it.
#[derive(Clone, Debug, Hash, PartialEq, Serialize)]
pub struct Statement {
    /// Whose it was.
    pub request: RequestId,
    /// When it began.
    #[serde(serialize_with = "seconds")]
    pub began: Time,
    /// When it stopped running.
    #[serde(serialize_with = "maybe_seconds")]
    pub ended: Option<Time>,
    /// Whether a cancel stopped it.
    pub cancelled: bool,
    /// Whether the session held a transaction or a variable that was not this request's.
    pub inherited: bool,
}

/// A transaction or a session variable, for as long as the server held it.
#[derive(Clone, Debug, Hash, PartialEq, Serialize)]
pub struct Leftover {
    /// Whose it was.
    pub request: RequestId,
    /// When it was committed, rolled back or reset.
    #[serde(serialize_with = "maybe_seconds")]
    pub cleared: Option<Time>,
}

/// One request, as its caller saw it.
#[derive(Clone, Debug, Hash, PartialEq, Serialize)]
pub struct Request {
    /// The application host's index.
    pub host: usize,
    /// What it did.
    pub action: Action,
    /// Whether it belongs to the closing audit, and to no caller.
    pub audit: bool,
    /// How long its SELECT was to run.
    #[serde(serialize_with = "seconds")]
    pub takes: Duration,
    /// The size of its argument or its result.
    pub bytes: usize,
    /// How long it was to sit on its lease.
    #[serde(serialize_with = "seconds")]
    pub holds: Duration,
    /// When it began.
    #[serde(serialize_with = "seconds")]
    pub began: Time,
    /// When it got a lease, if it took one itself.
    #[serde(serialize_with = "maybe_seconds")]
    pub leased: Option<Time>,
    /// When a managed call on that lease had gone unanswered for a second.
    #[serde(serialize_with = "maybe_seconds")]
    pub overdue: Option<Time>,
    /// When it let go of a lease that it kept after its outcome.
    #[serde(serialize_with = "maybe_seconds")]
    pub released: Option<Time>,
    /// When the caller had its outcome.
    #[serde(serialize_with = "seconds")]
    pub ended: Time,
    /// How it ended.
    pub outcome: Outcome,
    /// The error's text.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub error: String,
}

/// How a request ended.
#[derive(
    Clone, Copy, Debug, Display, Hash, PartialEq, Eq, PartialOrd, Ord, Serialize, VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    /// It did what it set out to do.
    Ok,
    /// The caller dropped it.
    GaveUp,
    /// No connection came free.
    Busy,
    /// The server could not be reached.
    Unavailable,
    /// The server refused the password.
    Rejected,
    /// The connection died, and nothing was changed.
    Disconnected,
    /// The connection died, and the write may have been stored.
    OutcomeUnknown,
    /// It ran past `call_timeout`.
    CallTimeout,
    /// The server refused a write.
    ReadOnly,
    /// It waited too long for a lock, or lost too many deadlocks.
    Conflict,
    /// A migration had made a statement in its transaction stale.
    Stale,
    /// A hook failed or panicked.
    Hook,
    /// Any other error.
    OtherError,
    /// It saw another request's reply or session state.
    WrongAnswer,
    /// It was still waiting when the run gave up on it.
    Hung,
}

impl Outcome {
    /// Whether the caller was let down.
    pub fn is_failure(self) -> bool {
        !matches!(self, Self::Ok | Self::GaveUp)
    }
}

/// What a host found once its callers had stopped.
#[derive(Clone, Debug, Default, Hash, PartialEq, Serialize)]
pub struct Audit {
    /// When the last caller had finished and leaked leases were given back.
    #[serde(serialize_with = "seconds")]
    pub began: Time,
    /// How many working leases it could hold at once.
    pub held: usize,
    /// What stopped it from holding more.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub error: String,
    /// When it called `close`.
    #[serde(serialize_with = "seconds")]
    pub closing: Time,
    /// When `close` returned.
    #[serde(serialize_with = "maybe_seconds")]
    pub closed: Option<Time>,
    /// Tasks that were still alive on its runtime a moment later.
    pub tasks_left: usize,
}

pub(crate) fn seconds<S: Serializer>(time: &Time, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(time.as_millis() as f64 / 1000.0)
}

pub(crate) fn maybe_seconds<S: Serializer>(
    time: &Option<Time>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    match time {
        Some(time) => seconds(time, serializer),
        None => serializer.serialize_none(),
    }
}
