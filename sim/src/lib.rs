//! Deterministic fault simulation of the pool. `docs/simulation.md` is its manual.
//!
//! A [`scenario`] runs in the simulated world, or against a real server, and leaves [`records`].
//! The [`oracle`] judges those, and [`report`] shows them. [`search`] makes scenarios from seeds.

pub mod oracle;
#[cfg(feature = "real")]
pub mod real;
pub mod records;
pub mod report;
pub mod scenario;
pub mod search;
mod workload;
mod world;

use serde::Serialize;

use crate::oracle::Verdict;
use crate::records::Records;
use crate::scenario::{Profile, Scenario};

/// One scenario in one profile: what happened, and what the oracle makes of it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Run {
    /// What reports call it.
    pub name: String,
    /// The profile that it ran in.
    pub profile: Profile,
    /// The oracle's findings.
    pub verdict: Verdict,
    /// What ran.
    pub scenario: Scenario,
    /// What was seen.
    pub records: Records,
}

impl Run {
    /// Simulates a validated scenario. The same arguments always give the same run.
    pub fn simulate(name: String, scenario: Scenario, profile: Profile) -> Self {
        let records = world::simulate(&scenario, profile);
        Self::judge(name, scenario, profile, records)
    }

    fn judge(name: String, scenario: Scenario, profile: Profile, records: Records) -> Self {
        Self {
            name,
            profile,
            verdict: oracle::judge(&scenario, profile, &records),
            scenario,
            records,
        }
    }
}
