use std::thread;

use millpond_sim::real;
use millpond_sim::report::timeline;
use millpond_sim::scenario::Profile;

use crate::{named, simulate};

fn verdicts_match_the_simulation(server: Profile) {
    let names = [
        "partition",
        "partition_for_good",
        "restart",
        "wait_timeout",
        "frozen_client",
        "control_no_validation",
        "deadlocks",
        "migration",
    ];
    thread::scope(|scope| {
        for name in names {
            scope.spawn(move || {
                // The rules alone: how quickly a busy machine gets there is not the model's claim.
                let mut scenario = named(name);
                scenario.expect.recover_within = None;
                if name == "restart" {
                    // A real shutdown takes time, so each of the two callers may have a write in it.
                    scenario.expect.max_failed = Some(2);
                }
                assert_eq!(real::obstacle(&scenario, server), None);
                let real = real::run(name.to_owned(), scenario, server).unwrap();
                let model = simulate(name, server);
                assert!(
                    real.verdict.broken().eq(model.verdict.broken()),
                    "{}",
                    timeline(&real)
                );
            });
        }
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn real_postgres_gives_the_same_verdicts() {
    verdicts_match_the_simulation(Profile::Postgres);
}

#[test]
#[ignore = "needs MySQL"]
fn real_mysql_gives_the_same_verdicts() {
    verdicts_match_the_simulation(Profile::Mysql);
}

#[test]
fn what_cannot_run_for_real_is_named() {
    let obstacle = |name| real::obstacle(&named(name), Profile::Postgres).unwrap();
    assert!(obstacle("failover").contains("failover"));
    assert!(obstacle("wait_timeout_hour").contains("10 minutes"));
}
