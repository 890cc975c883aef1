//! What a run consists of: settings, callers, faults and expectations.
//!
//! These types are the file format, which `docs/simulation.md` describes. Users keep such files, so
//! a key may be added, with a default that changes nothing, but never renamed or removed.

mod callers;
mod fault;
mod file;
mod limits;

use std::time::Duration;

use millpond_core::{Config, Settings};
use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

pub use self::callers::{Action, Callers};
pub use self::fault::{Direction, Fault, FaultKind, Hook};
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

    /// One server, or two where there is a standby or a cluster.
    pub fn servers(&self) -> usize {
        1 + usize::from(self.server.standby || self.server.cluster || self.has(FaultKind::Failover))
    }

    /// Whether it has a fault of this kind.
    pub fn has(&self, kind: FaultKind) -> bool {
        self.faults.iter().any(|fault| fault.kind == kind)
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
    /// The MySQL backend.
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
    /// Adds a second server that takes writes as well.
    #[serde(skip_serializing_if = "is_default")]
    pub cluster: bool,
    /// Which server the `mysql` profile has.
    #[serde(skip_serializing_if = "is_default")]
    pub flavour: Flavour,
}

/// The two servers that speak MySQL's protocol.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, VariantArray)]
#[serde(rename_all = "lowercase")]
pub enum Flavour {
    /// It closes an idle session without a word.
    #[default]
    Mariadb,
    /// Oracle's, which first sends error 4031.
    Mysql,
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
