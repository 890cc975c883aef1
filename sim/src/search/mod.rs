//! Looks for violations in random scenarios.

mod generate;
mod shrink;

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::RangeInclusive;

use rayon::prelude::*;
use serde::Serialize;
use strum::VariantArray;

pub use self::generate::generate;
pub use self::shrink::shrink;
use crate::Run;
use crate::oracle::{Exemption, Violation};
use crate::records::{Cause, Errand, Outcome, Records, Refusal};
use crate::scenario::{Action, FaultKind, Scenario};

/// What a range of seeds showed. It does not depend on how the work was shared out.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Findings {
    /// How many seeds ran.
    pub seeds: u64,
    /// The first violation of each seed that had one.
    pub failures: BTreeMap<u32, Violation>,
    /// How often each thing happened, by topic. Things that never did are there with zero.
    pub coverage: BTreeMap<&'static str, BTreeMap<String, u64>>,
    /// A digest of every record of every run.
    pub digest: u64,
}

/// Runs a scenario in its first profile, which for a generated one is the only one.
pub fn run_once(scenario: Scenario) -> Run {
    let profile = scenario.profiles()[0];
    Run::simulate(format!("seed-{}", scenario.seed), scenario, profile)
}

/// Runs each seed on rayon's threads, and calls `progress` after each.
pub fn search(seeds: RangeInclusive<u32>, progress: impl Fn() + Sync) -> Findings {
    let findings = seeds.into_par_iter().map(|seed| {
        let findings = Findings::of(seed, &run_once(generate(seed)));
        progress();
        findings
    });
    findings.reduce(Findings::default, Findings::merge)
}

impl Findings {
    fn of(seed: u32, run: &Run) -> Self {
        let first = run.verdict.violations.iter().min_by_key(|v| v.at);
        let mut digest = DefaultHasher::new();
        run.records.hash(&mut digest);
        let mut findings = Self {
            seeds: 1,
            failures: first.map(|v| (seed, v.clone())).into_iter().collect(),
            coverage: BTreeMap::new(),
            digest: digest.finish(),
        };
        findings.cover(&run.records);
        let recoveries = run.verdict.recoveries.iter();
        findings.count(
            "requests to recover",
            &[1, 2],
            recoveries.map(|r| r.requests),
        );
        let excuses = run.verdict.recoveries.iter().flat_map(|r| &r.excused_by);
        findings.count("recoveries excused", Exemption::VARIANTS, excuses.copied());
        findings
    }

    fn cover(&mut self, records: &Records) {
        let (faults, connections) = (records.faults.iter(), || records.connections.iter());
        let causes = connections().filter_map(|c| Some(c.death?.cause));
        self.count(
            "faults",
            FaultKind::VARIANTS,
            faults.map(|span| span.fault.kind),
        );
        self.count(
            "requests",
            Action::VARIANTS,
            records.workload().map(|r| r.action),
        );
        self.count(
            "outcomes",
            Outcome::VARIANTS,
            records.workload().map(|r| r.outcome),
        );
        self.count("deaths", Cause::VARIANTS, causes);
        self.count(
            "refused dials",
            Refusal::VARIANTS,
            connections().filter_map(|c| c.refused),
        );
        self.count(
            "errands",
            Errand::VARIANTS,
            connections().filter_map(|c| c.errand),
        );
        let pairs = connections().flat_map(|c| c.statements.windows(2));
        let together = pairs.filter(|p| p[0].request != p[1].request && p[0].began == p[1].began);
        self.count(
            "shared connections",
            &["pipelined reads"],
            together.map(|_| "pipelined reads"),
        );
        self.coverage
            .insert("transitions", records.transitions.clone());
    }

    fn count<T: Ord + Copy + ToString>(
        &mut self,
        topic: &'static str,
        possible: &[T],
        seen: impl Iterator<Item = T>,
    ) {
        let mut counts: BTreeMap<_, _> = possible.iter().map(|&thing| (thing, 0)).collect();
        seen.for_each(|thing| *counts.entry(thing).or_default() += 1);
        let named = counts.into_iter().map(|(thing, n)| (thing.to_string(), n));
        self.coverage.insert(topic, named.collect());
    }

    fn merge(mut self, other: Self) -> Self {
        self.seeds += other.seeds;
        self.digest = self.digest.wrapping_add(other.digest);
        self.failures.extend(other.failures);
        for (topic, counts) in other.coverage {
            let totals = self.coverage.entry(topic).or_default();
            for (thing, count) in counts {
                *totals.entry(thing).or_default() += count;
            }
        }
        self
    }
}
