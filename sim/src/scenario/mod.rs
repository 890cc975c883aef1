//! What a run consists of: settings, callers, faults and expectations.
//!
//! These types are the file format, which `docs/simulation.md` describes. Users keep such files, so
//! a key may be added, with a default that changes nothing, but never renamed or removed.

mod fault;
mod file;
mod limits;

use std::time::Duration;

use millpond_core::{Config, Settings};
use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

pub use self::fault::{Direction, Fault, FaultKind};
pub use self::file::named_scenarios;
use crate::oracle::Rule;

/// The newest version of the file format.
pub const FORMAT: u32 = 1;

/// One story to put the pool through.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scenario {
    /// The version of the format that the file was written for.
    #[serde(default = "one")]
    pub format: u32,
    /// A sentence on what it shows.
    #[serde(default, skip_serializing_if = "is_default")]
    pub about: String,
    /// The one profile that it runs in. Without it, both.
    pub profile: Option<Profile>,
    /// How long callers go on starting requests.
    #[serde(with = "humantime_serde")]
    pub duration: Duration,
    /// Seeds the network's and the pools' jitter.
    #[serde(default, skip_serializing_if = "is_default")]
    pub seed: u32,
    /// Application hosts. Each has a pool of its own and runs all the callers.
    #[serde(default = "one")]
    pub hosts: usize,
    /// The settings of each pool.
    #[serde(default)]
    pub pool: Settings,
    /// The database.
    #[serde(default, skip_serializing_if = "is_default")]
    pub server: Server,
    /// The links between hosts and servers.
    #[serde(default, skip_serializing_if = "is_default")]
    pub network: Network,
    /// The workload.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub callers: Vec<Callers>,
    /// What goes wrong, and when.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub faults: Vec<Fault>,
    /// What the run must show, beyond the oracle's rules.
    #[serde(default, skip_serializing_if = "is_default")]
    pub expect: Expect,
}

impl Scenario {
    /// The profiles that it runs in.
    pub fn profiles(&self) -> Vec<Profile> {
        self.profile
            .map_or_else(|| Profile::VARIANTS.to_vec(), |profile| vec![profile])
    }

    /// The values that its pools run with.
    ///
    /// # Panics
    /// If the scenario has not passed validation.
    pub fn config(&self, profile: Profile) -> Config {
        self.pool
            .resolve(crate::workload::trust_window(profile))
            .expect("a scenario is validated before it runs")
    }

    /// One server, or two where there is a standby.
    pub fn servers(&self) -> usize {
        let fails_over = self.faults.iter().any(|f| f.kind == FaultKind::Failover);
        1 + usize::from(self.server.standby || fails_over)
    }

    /// The `max_size` of each pool over time, as (from when, size).
    pub fn sizes(&self, config: &Config) -> Vec<(Duration, usize)> {
        let resizes = self.faults.iter().filter_map(|f| Some((f.at, f.size?)));
        let mut sizes = vec![(Duration::ZERO, config.max_size)];
        sizes.extend(resizes);
        sizes.sort_by_key(|&(from, _)| from);
        sizes
    }
}

/// Which backend and which kind of server take part.
#[derive(
    Clone,
    Copy,
    Debug,
    Display,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    VariantArray,
    clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Profile {
    /// The PostgreSQL backend.
    Postgres,
    /// The MySQL backend, which the simulation runs over a model of its driver.
    Mysql,
}

/// The `[server]` table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Server {
    /// The server ends a session that has been idle this long.
    #[serde(with = "humantime_serde", alias = "idle_session_timeout")]
    pub wait_timeout: Option<Duration>,
    /// Adds a read-only second server to the pool's hosts. A failover implies it.
    #[serde(skip_serializing_if = "is_default")]
    pub standby: bool,
}

/// The `[network]` table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    /// The delay each way. It is also the simulation's tick, so it sets the cost of a run.
    #[serde(with = "humantime_serde")]
    pub latency: Duration,
    /// The most that is added to it at random.
    #[serde(with = "humantime_serde", skip_serializing_if = "is_default")]
    pub jitter: Duration,
}

impl Default for Network {
    fn default() -> Self {
        Self {
            latency: Duration::from_millis(5),
            jitter: Duration::ZERO,
        }
    }
}

impl Network {
    /// The longest that a request and its reply take when nothing is wrong.
    pub fn round_trip(&self) -> Duration {
        // Packets arrive on a tick.
        let late_ticks = self.jitter.as_millis().div_ceil(self.latency.as_millis());
        2 * self.latency * (1 + late_ticks as u32)
    }
}

/// One `[[callers]]` table: tasks that each make the same request again and again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Callers {
    /// The request.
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
}

impl Action {
    /// Whether `takes` applies.
    pub fn selects(self) -> bool {
        matches!(
            self,
            Self::Query | Self::Read | Self::Transaction | Self::Lease
        )
    }

    /// Whether `holds` applies.
    pub fn holds(self) -> bool {
        matches!(self, Self::Lease | Self::SetState | Self::RawBegin)
    }

    /// How many rows a success stores.
    pub fn rows(self) -> usize {
        match self {
            Self::Write => 1,
            Self::Transaction => 2,
            _ => 0,
        }
    }
}

/// The `[expect]` table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Expect {
    /// The most requests that may fail, on all hosts together.
    pub max_failed: Option<usize>,
    /// The most dials, on all hosts together, before the closing audit.
    pub max_dials: Option<usize>,
    /// How long the first request after each fault may take.
    #[serde(with = "humantime_serde")]
    pub recover_within: Option<Duration>,
    /// Rules that must be broken. This makes the scenario a control.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub violations: Vec<Rule>,
    /// Rules that are not judged, because the settings give them up.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub waive: Vec<Rule>,
}

fn one<T: From<u8>>() -> T {
    T::from(1)
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
