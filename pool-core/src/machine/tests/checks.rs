//! When a check is overdue, and what follows from that.

use super::rig::{Rig, sized};
use crate::machine::{Answer, Machine};
use crate::{Condition, Validation};

#[test]
fn the_first_dial_tells_how_long_a_check_may_take() {
    for (dial, patience) in [(1, 200), (2_000, 2_000), (4_000, 2_500)] {
        let mut rig = Rig::cold(sized(1, 2), None);
        rig.pass(dial);
        rig.finish_jobs();
        rig.step(Machine::suspect_all);
        rig.queue();
        rig.pass(patience - 1);
        assert_eq!(rig.dials().len(), 0, "after a dial of {dial} ms");
        rig.pass(1);
        assert_eq!(rig.dials().len(), 1, "after a dial of {dial} ms");
    }
}

#[test]
fn an_overdue_check_makes_the_others_suspect_once() {
    let mut rig = Rig::cold(sized(2, 2), None);
    rig.pass(400);
    rig.finish_jobs();
    rig.step(Machine::seek_proof);
    let silent = rig.checks();
    rig.step(Machine::suspect_all);
    let other = 1 - silent[0];
    rig.finish(other);

    rig.pass(400);
    assert_eq!(rig.checks().len(), 2);
    rig.finish(other);
    rig.pass(4_000);
    assert_eq!(rig.checks(), silent);
}

#[test]
fn an_overdue_dial_makes_nothing_suspect() {
    let mut rig = Rig::warm(sized(1, 2).validation(Validation::Never));
    let loan = rig.borrow();
    let waiter = rig.queue();
    rig.pass(2_000);
    rig.give_back(loan, Condition::Clean);
    assert!(matches!(rig.claim(waiter), Answer::Lent(_)));
}

#[test]
fn one_waiter_costs_a_full_pool_only_one_of_its_overdue_checks() {
    let mut rig = Rig::warm(sized(3, 3));
    rig.step(Machine::suspect_all);
    rig.queue();
    rig.pass(2_000);
    assert_eq!(rig.aborted.len(), 1);
    assert_eq!(rig.stats().totals.found_dead_while_idle, 1);
}
