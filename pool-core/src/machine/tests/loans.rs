//! What a connection needs before it is lent, and who may wait for one.

use std::sync::Arc;
use std::time::Instant;

use super::rig::{Rig, TRUST_WINDOW, sized};
use crate::machine::{Answer, Machine, Moment};
use crate::{Condition, Validation};

#[test]
fn trust_ends_with_its_window() {
    let mut rig = Rig::warm(sized(1, 1));
    rig.pass(TRUST_WINDOW - 1);
    let loan = rig.borrow();
    rig.give_back(loan, Condition::Clean);
    rig.pass(1);
    rig.queue();
    assert_eq!(rig.checks().len(), 1);
}

#[test]
fn a_check_stays_good_for_a_second_while_its_waiter_wakes() {
    for (delay, is_lent) in [(999, true), (1_000, false)] {
        let mut rig = Rig::warm(sized(1, 1).validation(Validation::Always));
        let waiter = rig.queue();
        rig.finish_jobs();
        rig.pass(delay);
        assert_eq!(matches!(rig.claim(waiter), Answer::Lent(_)), is_lent);
    }
}

#[test]
fn the_hook_runs_before_each_loan_and_brings_no_check_with_it() {
    let mut rig = Rig::cold(sized(1, 1), Some(Moment::BeforeLoan));
    rig.finish_jobs();
    // The first is served from the idle list, and the second by a hand-over.
    for waiter in rig.crowd(2) {
        assert_eq!(rig.hooks().len(), 1);
        rig.finish_jobs();
        let Answer::Lent(loan) = rig.claim(waiter) else {
            panic!("the waiter was not served");
        };
        rig.give_back(loan, Condition::Clean);
    }
    assert_eq!(rig.stats().totals.checks, 0);
}

#[test]
fn in_a_rush_one_loan_in_64_is_timed() {
    let mut rig = Rig::warm(sized(1, 1));
    let timed_of = |rig: &mut Rig, loans| {
        let is_timed = |_: &u32| {
            let loan = rig.borrow();
            let timed = loan.timed;
            rig.give_back(loan, Condition::Clean);
            timed
        };
        (0..loans).filter(is_timed).count()
    };
    assert_eq!(timed_of(&mut rig, 256), 256);
    assert!(!rig.machine.is_rushed());
    assert_eq!(timed_of(&mut rig, 640), 10);
    assert!(rig.machine.is_rushed());
    rig.pass(10);
    assert!(!rig.machine.is_rushed());
    assert_eq!(timed_of(&mut rig, 3), 3);
}

#[test]
fn joining_a_long_line_takes_no_longer_than_joining_a_short_one() {
    let is_flat = |_| {
        let mut rig = Rig::cold(sized(1, 1), None);
        let [first, _, last] = [100, 10_000, 100].map(|callers| {
            let start = Instant::now();
            rig.crowd(callers);
            start.elapsed()
        });
        last < 10 * first
    };
    // A busy machine gets more tries.
    assert!((0..5).any(is_flat));
}

#[cfg(feature = "sql")]
#[test]
fn passengers_count_towards_max_waiters() {
    let mut rig = Rig::cold(sized(1, 1).max_waiters(3), None);
    rig.queue();
    let admitted = [(); 3].map(|()| rig.machine.add_passenger());
    assert_eq!(admitted, [true, true, false]);
    assert!(matches!(rig.ask(), Answer::Refused(_)));

    rig.machine.remove_passenger(true);
    rig.machine.remove_passenger(false);
    let stats = rig.stats();
    assert_eq!((stats.waiting, stats.totals.pipelined), (1, 1));
}

#[test]
fn only_connections_from_before_the_end_of_a_runtime_have_lost_it() {
    let mut rig = Rig::warm(sized(2, 2));
    let old = rig.borrow();
    rig.step(|machine| machine.upkeep_ended(None));
    assert!(rig.step(Machine::appoint_upkeep));
    rig.finish_jobs();
    let new = rig.borrow();
    assert!(rig.machine.has_lost_its_runtime(old.slot));
    assert!(!rig.machine.has_lost_its_runtime(new.slot));
}

#[test]
fn a_connection_that_no_job_can_close_is_dropped_outside_the_lock() {
    let mut rig = Rig::warm(sized(1, 1));
    let loan = rig.borrow();
    let connection = Arc::downgrade(&loan.connection);
    rig.give_back(loan, Condition::Clean);
    rig.machine.upkeep_ended(None);
    assert_eq!(connection.strong_count(), 1);
    rig.machine.take_effects();
    assert_eq!(connection.strong_count(), 0);
}
