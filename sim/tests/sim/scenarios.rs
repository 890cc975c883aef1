use itertools::Itertools;
use millpond_sim::records::Cause;
use millpond_sim::report::{picture, timeline};
use millpond_sim::scenario::{FaultKind, Profile, named_scenarios};
use rayon::prelude::*;
use strum::VariantArray;

use crate::{named, simulate};

#[test]
fn every_named_scenario_passes_and_matches_its_snapshot() {
    let run = |(name, _): (String, _)| {
        let runs: Vec<_> = named(&name)
            .profiles()
            .into_iter()
            .map(|p| simulate(&name, p))
            .collect();
        (name, runs)
    };
    let all: Vec<_> = named_scenarios()
        .unwrap()
        .into_par_iter()
        .map(run)
        .collect();
    for (name, runs) in all {
        let story = runs.iter().map(timeline).join("\n");
        assert!(runs.iter().all(|run| run.verdict.passed), "{story}");
        insta::with_settings!({
            prepend_module_to_snapshot => false,
            omit_expression => true,
            snapshot_path => "../../scenarios/snapshots",
        }, {
            insta::assert_snapshot!(name, format!("{}\n\n{story}", runs[0].scenario.about));
        });
    }
}

#[test]
fn every_kind_of_fault_has_a_named_scenario() {
    let scenarios = named_scenarios()
        .unwrap()
        .into_iter()
        .map(|(name, _)| named(&name));
    let kinds = scenarios.flat_map(|s| s.faults).map(|fault| fault.kind);
    assert_eq!(kinds.sorted().dedup().collect_vec(), FaultKind::VARIANTS);
}

#[test]
fn a_frozen_host_runs_nothing_while_its_sessions_expire() {
    for &profile in Profile::VARIANTS {
        let records = simulate("frozen_client", profile).records;
        let freeze = records.faults[0].began..records.faults[0].healed;
        let frozen = records
            .connections
            .iter()
            .filter(|c| c.is_open_at(freeze.start));
        assert_eq!(frozen.clone().count(), 4);
        for connection in frozen {
            let death = connection.death.unwrap();
            assert_eq!(death.cause, Cause::Expired);
            assert!(freeze.contains(&death.at));
            assert!(connection.closed.unwrap() >= freeze.end);
            assert!(
                !connection
                    .replies
                    .iter()
                    .any(|reply| freeze.contains(reply))
            );
        }
    }
}

#[test]
fn only_the_postgres_profile_sees_a_close_while_idle() {
    let noticed_before_next_request = |profile| {
        let records = simulate("restart_at_rest", profile).records;
        let dead = records.connections.iter().filter(|c| c.death.is_some());
        let noticed = dead.filter_map(|c| c.known_gone());
        noticed
            .filter(|&time| time < records.faults[0].healed)
            .count()
    };
    assert_eq!(noticed_before_next_request(Profile::Postgres), 20);
    assert_eq!(noticed_before_next_request(Profile::Mysql), 0);
}

#[test]
fn the_picture_has_a_lane_for_each_connection_and_keeps_names_as_text() {
    let mut run = simulate("killed_session", Profile::Postgres);
    run.name = "<script>&".to_owned();
    let picture = picture(&run);
    assert_eq!(picture.matches("connection ").count(), 9);
    assert!(picture.contains("kill_sessions (1)"));
    assert!(picture.contains("&lt;script&gt;&amp; on postgres"));
}
