//! What the pool says of itself: its counts, and whether it is busy or its server silent.

use std::time::Duration;

use super::rig::{Rig, sized};
use crate::Condition;
use crate::machine::{Machine, Span, Time};

#[test]
fn a_reset_is_given_a_second_before_the_server_counts_as_silent() {
    let mut rig = Rig::warm(sized(1, 1));
    let loan = rig.borrow();
    rig.queue();
    rig.pass(5_000);
    rig.give_back(loan, Condition::Dirty);
    rig.pass(999);
    assert!(!rig.machine.census().server_is_silent);
    rig.pass(1);
    assert!(rig.machine.census().server_is_silent);
}

#[test]
fn the_server_is_blamed_only_if_it_holds_more_connections_than_the_borrowers_do() {
    let mut rig = Rig::warm(sized(2, 2));
    for (loan, is_silent) in [(rig.borrow(), false), (rig.borrow(), true)] {
        rig.give_back(loan, Condition::Dirty);
        rig.pass(2_000);
        assert_eq!(rig.machine.census().server_is_silent, is_silent);
    }
}

#[test]
fn the_upkeep_task_is_late_by_the_time_since_its_timer() {
    let mut rig = Rig::warm(sized(1, 1));
    let census = rig.machine.advance(rig.timer + Span::millis(100)).census();
    assert!(census.upkeep_is_late(Span::millis(100)));
    assert!(!census.upkeep_is_late(Span::millis(101)));
}

#[test]
fn dead_leases_and_waiters_count_towards_saturation() {
    let mut rig = Rig::warm(sized(1, 2));
    let loan = rig.borrow();
    rig.step(|machine| machine.report_dead(loan.slot));
    assert!(!rig.machine.is_saturated());
    rig.queue();
    assert!(rig.machine.is_saturated());
}

#[test]
fn a_reply_proves_life_only_once() {
    let mut rig = Rig::warm(sized(1, 1));
    let before = rig.machine.proof().serial;
    let replied = Some(Time::START + Span::millis(1));
    for _ in 0..2 {
        let loan = rig.borrow();
        rig.step(|machine| machine.release(loan.slot, loan.connection, Condition::Clean, replied));
        assert_eq!(rig.machine.proof().serial, before + 1);
    }
}

#[test]
fn mishaps_are_counted_and_a_closed_connection_is_no_loan() {
    let mut rig = Rig::warm(sized(2, 2).leak_warning(Duration::from_secs(1)));
    let (closed, leaked) = (rig.borrow(), rig.borrow());
    rig.step(|machine| machine.bury_unused(closed));
    rig.step(Machine::count_timeout);
    rig.pass(1_000);
    rig.give_back(leaked, Condition::Dirty);
    let counted: Vec<_> = (rig.stats().totals.iter())
        .filter(|&(_, count)| count > 0)
        .collect();
    let expected = [
        ("loans", 1),
        ("timeouts", 1),
        ("leaks", 1),
        ("opened", 2),
        ("found_dead_while_idle", 1),
        ("resets", 1),
    ];
    assert_eq!(counted, expected);
}

#[test]
fn one_dial_within_a_minute_of_a_death_is_a_rebuild_and_the_rest_are_growth() {
    for (delay, rebuilt) in [(59_999, 1), (60_000, 0)] {
        let mut rig = Rig::warm(sized(0, 3));
        let waiter = rig.queue();
        rig.cancel(waiter);
        rig.finish_jobs();
        let loan = rig.borrow();
        rig.give_back(loan, Condition::Dead);
        rig.finish_jobs();
        rig.pass(delay);
        rig.crowd(3);
        rig.finish_jobs();
        assert_eq!(rig.stats().totals.rebuilt, rebuilt);
    }
}
