//! The simulation's own tests, and its named scenarios.

mod command;
mod files;
mod oracle;
#[cfg(feature = "real")]
mod real;
mod scenarios;
mod search;

use millpond_sim::Run;
use millpond_sim::scenario::{Profile, Scenario, named_scenarios};

fn named(name: &str) -> Scenario {
    let (_, file) = named_scenarios()
        .unwrap()
        .into_iter()
        .find(|(n, _)| n == name)
        .unwrap();
    Scenario::load(&file).unwrap()
}

fn simulate(name: &str, profile: Profile) -> Run {
    Run::simulate(name.to_owned(), named(name), profile)
}
