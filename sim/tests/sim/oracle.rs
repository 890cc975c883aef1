//! Each rule must notice when the records of a good run are doctored to break it.

use std::time::Duration;

use itertools::Itertools;
use millpond_sim::oracle::{Rule, judge};
use millpond_sim::records::{Cause, Connection, Death, Outcome, Records, Refusal, Request};
use millpond_sim::scenario::{Action, Profile};
use strum::VariantArray;

use crate::simulate;

const SECOND: Duration = Duration::from_secs(1);

/// The rule, the scenario whose records are doctored, and how.
type Forgery = (Rule, &'static str, fn(&mut Records));

fn first(records: &mut Records, action: Action, from_second: u32) -> &mut Request {
    let mut requests = records.requests.iter_mut();
    requests
        .find(|r| r.action == action && r.began >= from_second * SECOND)
        .unwrap()
}

const FORGERIES: &[Forgery] = &[
    (Rule::SecondRequest, "failover", |r| {
        first(r, Action::Write, 5).outcome = Outcome::ReadOnly
    }),
    (Rule::FirstRequest, "restart_at_rest", |r| {
        first(r, Action::Write, 7).outcome = Outcome::Unavailable
    }),
    (Rule::NeedlessFailure, "slow_query", |r| {
        first(r, Action::Query, 5).outcome = Outcome::Busy
    }),
    (Rule::HealthyCall, "hidden_sessions", |r| {
        let hidden = r.faults[0].began;
        let request = r.requests.iter_mut().find(|r| r.ended > hidden);
        request.unwrap().outcome = Outcome::Disconnected;
    }),
    (Rule::LentDead, "restart_at_rest", |r| {
        first(r, Action::Write, 9).outcome = Outcome::Disconnected
    }),
    (Rule::LentTwice, "careless_callers", |r| {
        first(r, Action::Lease, 0).ended += SECOND
    }),
    (Rule::CleanSession, "careless_callers", |r| {
        r.connections[0].statements[3].inherited = true
    }),
    (Rule::CleanSession, "careless_callers", |r| {
        first(r, Action::Lease, 0).outcome = Outcome::WrongAnswer
    }),
    (Rule::CleanSession, "careless_callers", |r| {
        r.connections[0].statements[1].ended = None
    }),
    (Rule::PromptCleanup, "careless_callers", |r| {
        r.connections[0].leftovers[0].cleared = None
    }),
    (Rule::PromptCleanup, "abandoned_query", |r| {
        r.connections[0].statements[0].ended = None
    }),
    (Rule::CancelTarget, "abandoned_query", |r| {
        (r.requests[0].outcome, r.requests[0].ended) = (Outcome::OtherError, 5 * SECOND);
    }),
    (Rule::ExactlyOnce, "failover", |r| _ = r.stored.insert(0, 2)),
    (Rule::ExactlyOnce, "failover", |r| _ = r.stored.remove(&0)),
    (Rule::ExactlyOnce, "careless_callers", |r| {
        _ = r.stored.insert(0, 1)
    }),
    (Rule::Order, "queue", |r| {
        r.requests[20].leased = r.requests[0].leased
    }),
    (Rule::Eviction, "wait_timeout_hour", |r| {
        r.connections[0].death = Some(Death {
            at: SECOND,
            cause: Cause::Dropped,
        });
    }),
    (Rule::Refill, "burst_then_quiet", |r| {
        r.connections
            .iter_mut()
            .for_each(|c| c.closed = c.closed.min(Some(20 * SECOND)));
    }),
    (Rule::Retirement, "burst_then_quiet", |r| {
        r.connections
            .iter_mut()
            .for_each(|c| c.closed = c.closed.max(Some(40 * SECOND)));
    }),
    (Rule::Retirement, "queue", |r| {
        r.connections[0].statements[0..].last_mut().unwrap().request = 59
    }),
    (Rule::IdleLimit, "wait_timeout", |r| {
        r.connections[1].death = Some(Death {
            at: 4 * SECOND,
            cause: Cause::Expired,
        });
    }),
    (Rule::Size, "careless_callers", |r| {
        r.connections.push(r.connections[0].clone())
    }),
    (Rule::Capacity, "failover", |r| {
        r.audits.values_mut().for_each(|audit| audit.held -= 1)
    }),
    (Rule::DialRate, "restart", |r| {
        let refused = Connection {
            dialled: 5 * SECOND,
            closed: Some(5 * SECOND),
            refused: Some(Refusal::PortClosed),
            ..Connection::default()
        };
        r.connections.extend(vec![refused; 50]);
        r.connections.sort_by_key(|connection| connection.dialled);
    }),
    (Rule::Deadline, "leaked_leases", |r| {
        first(r, Action::Leak, 0).leased = Some(4 * SECOND)
    }),
    (Rule::Deadline, "failover", |r| {
        r.requests[0].outcome = Outcome::Hung
    }),
    (Rule::Close, "failover", |r| {
        r.connections.last_mut().unwrap().closed = None
    }),
    (Rule::Close, "failover", |r| {
        r.connections.last_mut().unwrap().ended = None
    }),
    (Rule::Close, "failover", |r| {
        r.audits.values_mut().for_each(|audit| audit.tasks_left = 1)
    }),
    (Rule::Close, "failover", |r| {
        r.audits.values_mut().for_each(|audit| audit.closed = None)
    }),
    (Rule::NoPanic, "failover", |r| {
        r.panics.push("oops".to_owned())
    }),
    (Rule::Expectation, "killed_session", |r| {
        r.connections.push(r.connections[0].clone())
    }),
];

#[test]
fn every_rule_can_fail() {
    let rules = FORGERIES.iter().map(|&(rule, ..)| rule).dedup();
    assert_eq!(rules.collect_vec(), Rule::VARIANTS);
    for (name, forgeries) in FORGERIES.iter().into_group_map_by(|&&(_, name, _)| name) {
        let run = simulate(name, Profile::Postgres);
        assert_eq!(run.verdict.violations, [], "{name}");
        for &(rule, _, forge) in forgeries {
            let mut records = run.records.clone();
            forge(&mut records);
            let verdict = judge(&run.scenario, run.profile, &records);
            assert!(
                verdict.broken().contains(&rule),
                "{rule} in {name}: {verdict:?}"
            );
            assert!(!verdict.passed);
        }
    }
}

#[test]
fn a_control_that_breaks_nothing_fails() {
    let mut run = simulate("failover", Profile::Mysql);
    run.scenario.expect.violations = vec![Rule::Order];
    let verdict = judge(&run.scenario, run.profile, &run.records);
    assert_eq!(
        (verdict.passed, verdict.unbroken),
        (false, vec![Rule::Order])
    );
}
