use std::time::Duration;

use millpond_sim::oracle::Rule;
use millpond_sim::scenario::{Action, FaultKind, Scenario};
use millpond_sim::search::{generate, run_once, shrink};

use crate::named;

#[test]
fn generated_scenarios_are_valid_files() {
    for scenario in (0..500).map(generate) {
        assert_eq!(Scenario::parse(&scenario.to_toml()).unwrap(), scenario);
    }
}

#[test]
fn a_seed_repeats_exactly_within_one_process() {
    for seed in 0..10 {
        assert!(
            run_once(generate(seed)) == run_once(generate(seed)),
            "seed {seed}"
        );
    }
}

#[test]
fn shrinking_keeps_only_what_makes_a_scenario_fail() {
    let mut scenario = named("control_no_validation");
    scenario
        .callers
        .extend(named("careless_callers").callers.pop());
    scenario.callers[2].until = Some(Duration::from_secs(1));
    scenario
        .faults
        .extend(named("queue").faults.into_iter().take(1));
    scenario.pool.outage_grace = Some(Duration::from_secs(1));
    scenario.hosts = 2;
    let fails = |s: &Scenario| {
        run_once(s.clone())
            .verdict
            .broken()
            .any(|r| r == Rule::FirstRequest)
    };
    assert!(fails(&scenario));

    let small = shrink(scenario, fails);
    assert!(fails(&small));
    assert_eq!((small.hosts, small.faults.len()), (1, 1));
    assert!(small.callers.iter().all(|c| c.does == Action::Write));
    assert_eq!(small.faults[0].kind, FaultKind::DropConnections);
    assert_eq!(
        toml::to_string(&small.pool).unwrap(),
        "validation = \"never\"\n"
    );
}
