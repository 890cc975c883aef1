//! How many dials begin, and when.

use std::time::Duration;

use super::rig::{Rig, sized};
use crate::Condition;
use crate::ErrorKind::{Rejected, Unavailable};
use crate::machine::dialling::Dialling;
use crate::machine::{Answer, Machine, Refusal, Span, Time};

#[test]
fn each_success_widens_the_window_while_more_is_wanted() {
    let mut for_callers = Rig::cold(sized(0, 20), None);
    for_callers.crowd(20);
    for expected in [1, 4, 6, 8] {
        assert_eq!(for_callers.dials().len(), expected);
        for_callers.finish_a_dial();
    }

    let mut for_the_minimum = Rig::cold(sized(20, 20), None);
    for expected in [1, 2, 4, 6] {
        assert_eq!(for_the_minimum.dials().len(), expected);
        for_the_minimum.finish_a_dial();
    }
}

#[test]
fn a_dial_that_serves_the_last_waiter_does_not_widen_the_window() {
    let mut rig = Rig::warm(sized(1, 20));
    rig.borrow();
    let waiters = rig.crowd(2);
    rig.cancel(waiters[0]);
    rig.finish_a_dial();
    rig.crowd(10);
    assert_eq!(rig.dials().len(), 2);
}

#[test]
fn a_burst_does_not_inherit_the_window_of_an_earlier_rush() {
    let mut rig = Rig::warm(sized(0, 10));
    let rush = rig.crowd(20);
    rig.finish_jobs();
    rush.into_iter().rev().for_each(|id| rig.cancel(id));
    rig.step(Machine::retire_all);
    rig.finish_jobs();
    assert_eq!(rig.stats().connections.total(), 0);

    rig.crowd(10);
    assert_eq!(rig.dials().len(), 2);
}

#[test]
fn the_window_starts_afresh_after_an_outage() {
    let mut rig = Rig::warm(sized(0, 20));
    rig.crowd(20);
    (0..3).for_each(|_| rig.finish_a_dial());
    (0..8).for_each(|_| rig.fail_a_dial(Unavailable));
    rig.pass(200);
    assert_eq!(rig.dials().len(), 1);
    rig.finish_a_dial();
    assert_eq!(rig.dials().len(), 4);
}

#[test]
fn the_rate_lets_a_large_pool_be_refilled_twice_a_second() {
    let mut dialling = Dialling::new();
    let mut dials_until = |end: Time| {
        let mut count = 0;
        while count < 5_000 && dialling.next_at(0, true, 500) <= end {
            dialling.began(Time::START, 500);
            count += 1;
        }
        count
    };
    assert!((1_000..1_020).contains(&dials_until(Time::START)));
    assert_eq!(dials_until(Time::START + Span::millis(1_000)), 1_000);
}

#[test]
fn a_silent_probe_is_joined_after_a_second_and_no_sooner() {
    let mut rig = Rig::cold(sized(0, 2).leak_warning(Duration::from_millis(300)), None);
    // A sweep follows this, and must leave the probe alone.
    rig.step(|machine| machine.resize(3));
    rig.queue();
    rig.pass(999);
    assert_eq!(rig.dials().len(), 1);
    rig.pass(1);
    assert_eq!(rig.dials().len(), 2);
}

#[test]
fn a_full_pool_gives_up_its_newest_hung_dial_but_never_its_only_one() {
    for (max_size, aborted) in [(1, &[][..]), (2, &[1]), (10, &[])] {
        let mut settings = sized(0, max_size);
        settings.acquire_timeout = Some(Duration::from_secs(4));
        let mut rig = Rig::cold(settings, None);
        rig.queue();
        // The second dial begins after one second.
        rig.pass(2_999);
        assert_eq!(rig.aborted, []);
        rig.pass(1);
        assert_eq!(rig.aborted, aborted, "with max_size {max_size}");
    }
}

#[test]
fn a_full_pool_gives_up_a_hung_reset_while_its_caller_has_time() {
    let mut settings = sized(1, 1);
    settings.acquire_timeout = Some(Duration::from_secs(1));
    let mut rig = Rig::warm(settings);
    let loan = rig.borrow();
    rig.give_back(loan, Condition::Dirty);
    rig.queue();
    rig.pass(499);
    assert_eq!(rig.aborted, []);
    rig.pass(1);
    assert_eq!(rig.aborted, [0]);
}

#[test]
fn a_long_outage_is_probed_seldom_until_a_caller_waits() {
    let mut rig = Rig::cold(sized(1, 1), None);
    for _ in 0..8 {
        rig.fail_a_dial(Unavailable);
        rig.pass(3_200);
    }
    rig.fail_a_dial(Unavailable);
    rig.pass(2_500);
    assert_eq!(rig.dials().len(), 0);
    rig.queue();
    assert_eq!(rig.dials().len(), 1);
}

#[test]
fn an_outage_is_forgotten_after_ten_seconds_unless_a_dial_may_confirm_it() {
    for probe_hangs in [false, true] {
        let mut rig = Rig::cold(sized(0, 1), None);
        let waiter = rig.queue();
        rig.fail_a_dial(Unavailable);
        if !probe_hangs {
            rig.cancel(waiter);
        }
        rig.pass(9_999);
        assert!(rig.stats().outage.is_some());
        rig.pass(1);
        assert_eq!(rig.stats().outage.is_some(), probe_hangs);
    }
}

#[test]
fn a_connection_under_an_overdue_check_is_no_reason_to_wait_out_a_refusal() {
    let mut rig = Rig::warm(sized(1, 2));
    rig.step(Machine::suspect_all);
    let waiter = rig.queue();
    rig.pass(200);
    rig.fail_a_dial(Rejected);
    let answer = rig.claim(waiter);
    assert!(matches!(answer, Answer::Refused(Refusal::Failed(_))));
    assert_eq!(rig.stats().totals.failed_in_outage, 1);
}
