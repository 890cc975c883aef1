//! When the upkeep task runs, and the warnings that it keeps.

use super::request;
use super::rig::{Rig, SERVER_LIMIT, sized};
use crate::machine::{Machine, Patience, Time};
use crate::stats::Warning;
use crate::{Condition, Limit, Settings, Validation};

/// With no deadline of any connection's own.
fn timeless(min_size: usize, max_size: usize) -> Settings {
    (sized(min_size, max_size).validation(Validation::Never))
        .keepalive(Limit::Off)
        .max_lifetime(Limit::Off)
}

#[test]
fn an_open_pool_has_one_upkeep_task_and_a_closed_one_gets_no_other() {
    let mut rig = Rig::warm(sized(1, 1));
    assert!(!rig.step(Machine::appoint_upkeep));
    rig.step(Machine::close);
    rig.finish_jobs();
    rig.step(|machine| machine.upkeep_ended(None));
    assert!(rig.machine.is_closed());
    assert!(!rig.step(Machine::appoint_upkeep));
}

#[test]
fn an_unused_pool_sleeps() {
    let mut rig = Rig::warm(timeless(1, 1));
    let loan = rig.borrow();
    rig.give_back(loan, Condition::Clean);
    rig.pass(3_000);
    assert_eq!(rig.timer, Time::NEVER);
}

#[test]
fn only_the_first_caller_after_a_sleep_wakes_the_upkeep_task() {
    let mut rig = Rig::warm(timeless(1, 1));
    rig.pass(3_000);
    let loan = rig.borrow();
    let machine = &mut rig.machine;
    machine.upkeep(&mut Vec::new(), &mut Some(()));
    machine.acquire(request(Patience::Default), &mut None);
    machine.release(loan.slot, loan.connection, Condition::Clean, None);
    assert!(machine.take_effects().is_none());
}

#[test]
fn the_warning_about_the_servers_limit_follows_a_resize_and_lets_the_pool_sleep() {
    let mut rig = Rig::warm(timeless(1, 1));
    for (size, warnings) in [
        (SERVER_LIMIT + 1, &[Warning::AboveServerLimit][..]),
        (SERVER_LIMIT, &[]),
    ] {
        rig.step(|machine| machine.resize(size));
        rig.pass(3_000);
        assert_eq!(rig.stats().warnings, warnings);
        assert_eq!(rig.timer, Time::NEVER);
    }
}

#[test]
fn a_burst_of_rebuilds_clears_after_a_minute_although_nothing_happens() {
    let mut rig = Rig::warm(timeless(1, 1));
    for _ in 0..5 {
        let loan = rig.borrow();
        rig.give_back(loan, Condition::Dead);
        rig.finish_jobs();
    }
    rig.pass(60_000);
    assert_eq!(rig.stats().warnings, [Warning::RebuildBurst]);
    rig.pass(1_000);
    assert_eq!(rig.stats().warnings, []);
}

#[test]
fn a_moments_relief_does_not_put_off_the_warning_of_high_use() {
    let mut rig = Rig::warm(timeless(5, 5));
    let [first, second, ..] = [(); 5].map(|()| rig.borrow());
    rig.pass(40_000);
    rig.give_back(first, Condition::Clean);
    rig.give_back(second, Condition::Clean);
    rig.pass(1_000);
    rig.borrow();
    rig.borrow();
    rig.pass(25_000);
    assert_eq!(rig.stats().warnings, [Warning::HighUse]);
}
