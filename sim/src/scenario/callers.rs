//! The workload of a scenario.

use std::time::Duration;

use serde::de::IntoDeserializer;
use serde::{Deserialize, Deserializer, Serialize};
use strum::{Display, VariantArray};

use super::{Profile, is_default, one};

/// One `[[callers]]` table: tasks that each make the same request again and again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Callers {
    /// The request.
    #[serde(deserialize_with = "any_case")]
    pub does: Action,
    /// How many such tasks each host runs.
    #[serde(default = "one")]
    pub count: usize,
    /// The beat on which each starts a request, unless it is still busy. Without it, once.
    #[serde(default, with = "humantime_serde")]
    pub every: Option<Duration>,
    /// The first beat.
    #[serde(default, with = "humantime_serde", skip_serializing_if = "is_default")]
    pub from: Duration,
    /// No request starts from here on. Without it, the scenario's duration.
    #[serde(default, with = "humantime_serde")]
    pub until: Option<Duration>,
    /// How long the request's SELECT runs on the server.
    #[serde(default, with = "humantime_serde", skip_serializing_if = "is_default")]
    pub takes: Duration,
    /// The size of its INSERT's argument, and of its SELECT's result.
    #[serde(default, skip_serializing_if = "is_default")]
    pub bytes: usize,
    /// How long the caller sits on its lease between two statements.
    #[serde(default, with = "humantime_serde", skip_serializing_if = "is_default")]
    pub holds: Duration,
    /// The caller drops the request's future after this long.
    #[serde(default, with = "humantime_serde")]
    pub gives_up_after: Option<Duration>,
    /// The caller drops it when it is woken for the Nth time, before it can see why.
    pub gives_up_at_wake: Option<usize>,
}

impl Callers {
    /// One caller that makes one request at the start.
    pub fn once(does: Action) -> Self {
        Self {
            does,
            count: 1,
            every: None,
            from: Duration::ZERO,
            until: None,
            takes: Duration::ZERO,
            bytes: 0,
            holds: Duration::ZERO,
            gives_up_after: None,
            gives_up_at_wake: None,
        }
    }
}

/// What one request does.
#[derive(
    Clone,
    Copy,
    Debug,
    Display,
    Hash,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Action {
    /// A SELECT on the pool.
    Query,
    /// A SELECT through `read()`, which may retry it.
    Read,
    /// An INSERT on the pool.
    Write,
    /// An INSERT, a SELECT and an INSERT through `transaction`.
    Transaction,
    /// Two SELECTs on one lease.
    Lease,
    /// Sets a session variable on a lease, and leaves it set.
    SetState,
    /// BEGIN and an INSERT through the raw driver, and then drops the lease.
    RawBegin,
    /// Panics in a transaction, after an INSERT.
    Panic,
    /// Takes a lease and keeps it until the callers have stopped.
    Leak,
    /// As `Lease`, but after a failure it keeps the lease for a while, and tries it again.
    KeepDead,
    /// Takes a transaction's guard, runs an INSERT, and drops the guard.
    DropTransaction,
    /// As `Transaction`, with a lock on one of two rows before the SELECT and on the other after it.
    Contend,
    /// On the pool, a procedure that begins a transaction and inserts.
    CallBegins,
    /// As `Contend`, but a procedure commits the first INSERT and begins anew.
    CallCommits,
}

impl Action {
    /// The one profile that has it, if not both do.
    pub fn profile(self) -> Option<Profile> {
        self.calls().then_some(Profile::Mysql)
    }

    /// Whether `takes` applies.
    pub fn selects(self) -> bool {
        self.calls()
            || matches!(
                self,
                Self::Query
                    | Self::Read
                    | Self::Transaction
                    | Self::Lease
                    | Self::KeepDead
                    | Self::Contend
            )
    }

    /// Whether `bytes` applies.
    pub fn is_sized(self) -> bool {
        matches!(
            self,
            Self::Query | Self::Read | Self::Write | Self::Transaction | Self::Lease
        )
    }

    /// Whether `holds` applies.
    pub fn holds(self) -> bool {
        self == Self::DropTransaction || self.leases() && self != Self::Leak
    }

    /// Whether it takes a lease itself.
    pub fn leases(self) -> bool {
        matches!(
            self,
            Self::Lease | Self::SetState | Self::RawBegin | Self::Leak | Self::KeepDead
        )
    }

    /// Whether it calls a procedure that takes the transaction out of the pool's hands.
    pub fn calls(self) -> bool {
        matches!(self, Self::CallBegins | Self::CallCommits)
    }

    /// Whether it waits for other requests' locks.
    pub fn locks(self) -> bool {
        matches!(self, Self::Contend | Self::CallCommits)
    }

    /// Whether it opens a transaction on the server.
    pub fn transacts(self) -> bool {
        self.calls()
            || matches!(
                self,
                Self::Transaction
                    | Self::RawBegin
                    | Self::Panic
                    | Self::DropTransaction
                    | Self::Contend
            )
    }

    /// How many rows a success stores.
    pub fn rows(self) -> usize {
        match self {
            Self::Write | Self::CallBegins => 1,
            Self::Transaction | Self::Contend | Self::CallCommits => 2,
            _ => 0,
        }
    }
}

fn any_case<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Action, D::Error> {
    Action::deserialize(
        String::deserialize(deserializer)?
            .to_lowercase()
            .into_deserializer(),
    )
}
