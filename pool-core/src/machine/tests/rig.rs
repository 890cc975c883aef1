//! A machine to drive by hand. Its upkeep task is prompt, and its jobs end only when a test says.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::request;
use crate::machine::{
    Action, Answer, Job, Loan, Machine, Moment, Order, Patience, Policy, SlotId, Span, Time,
    WaiterId,
};
use crate::{Condition, Error, ErrorKind, ServerLimits, Settings, Stats};

pub(super) const TRUST_WINDOW: u64 = 500;
pub(super) const SERVER_LIMIT: usize = 100;

pub(super) type Connection = Arc<()>;

pub(super) struct Rig {
    pub(super) machine: Machine<Connection, ()>,
    pub(super) jobs: BTreeMap<SlotId, Job<Connection>>,
    pub(super) aborted: Vec<SlotId>,
    /// When the upkeep task wakes next.
    pub(super) timer: Time,
    now: Time,
}

pub(super) fn sized(min_size: usize, max_size: usize) -> Settings {
    Settings::default().min_size(min_size).max_size(max_size)
}

impl Rig {
    /// A pool whose first dial, if it wants one, is under way.
    pub(super) fn cold(settings: Settings, hook: Option<Moment>) -> Self {
        let config = settings.resolve(Duration::from_millis(TRUST_WINDOW));
        let policy = Policy::new(&config.unwrap(), |moment| hook == Some(moment));
        let mut rig = Self {
            machine: Machine::new(policy, 0),
            jobs: BTreeMap::new(),
            aborted: Vec::new(),
            timer: Time::NEVER,
            now: Time::START,
        };
        assert!(rig.step(Machine::appoint_upkeep));
        rig
    }

    /// A pool with `min_size` idle connections.
    pub(super) fn warm(settings: Settings) -> Self {
        let mut rig = Self::cold(settings, None);
        rig.finish_jobs();
        rig
    }

    /// One input, and a turn of the upkeep task.
    pub(super) fn step<R>(&mut self, input: impl FnOnce(&mut Machine<Connection, ()>) -> R) -> R {
        let output = input(self.machine.advance(self.now));
        let mut orders = Vec::new();
        let timer = self.machine.upkeep(&mut orders, &mut None);
        self.timer = timer.unwrap_or(Time::NEVER);
        self.machine.take_effects();
        for order in orders {
            match order {
                Order::Start(slot, job) => assert!(self.jobs.insert(slot, job).is_none()),
                Order::Abort(slot) => self.aborted.push(slot),
                Order::Report(_) => {}
            }
        }
        output
    }

    pub(super) fn pass(&mut self, millis: u64) {
        let end = self.now + Span::millis(millis);
        while self.now < end {
            assert!(self.timer > self.now, "the timer spins");
            self.now = self.timer.min(end);
            self.step(|_| ());
        }
    }

    pub(super) fn ask(&mut self) -> Answer<Connection> {
        self.step(|machine| machine.acquire(request(Patience::Default), &mut None))
    }

    #[track_caller]
    pub(super) fn borrow(&mut self) -> Loan<Connection> {
        let Answer::Lent(loan) = self.ask() else {
            panic!("no connection was ready");
        };
        loan
    }

    #[track_caller]
    pub(super) fn queue(&mut self) -> WaiterId {
        let Answer::Queued(id) = self.ask() else {
            panic!("the caller did not have to wait");
        };
        id
    }

    pub(super) fn crowd(&mut self, callers: usize) -> Vec<WaiterId> {
        (0..callers).map(|_| self.queue()).collect()
    }

    pub(super) fn claim(&mut self, id: WaiterId) -> Answer<Connection> {
        self.step(|machine| machine.claim(id))
    }

    pub(super) fn cancel(&mut self, id: WaiterId) {
        self.step(|machine| machine.cancel(id));
    }

    pub(super) fn give_back(&mut self, loan: Loan<Connection>, condition: Condition) {
        self.step(|machine| machine.release(loan.slot, loan.connection, condition, None));
    }

    pub(super) fn dials(&self) -> Vec<SlotId> {
        self.slots_with(|job| matches!(job, Job::Dial))
    }

    pub(super) fn checks(&self) -> Vec<SlotId> {
        self.slots_with(|job| matches!(job, Job::Service(_, s) if s.action == Some(Action::Check)))
    }

    pub(super) fn hooks(&self) -> Vec<SlotId> {
        self.slots_with(|job| matches!(job, Job::Service(_, service) if service.hook.is_some()))
    }

    /// The slot's job succeeds.
    pub(super) fn finish(&mut self, slot: SlotId) {
        let job = self.jobs.remove(&slot).unwrap();
        let limits = ServerLimits::new(None, Some(SERVER_LIMIT));
        self.step(|machine| match job {
            Job::Dial => machine.dialled(slot, Ok((Arc::new(()), limits))),
            Job::Service(connection, _) => machine.serviced(slot, Ok((connection, None))),
            Job::Close(_) => machine.vacated(slot),
        });
    }

    /// Every job succeeds, and so does each that follows from it.
    pub(super) fn finish_jobs(&mut self) {
        for _ in 0..1_000 {
            let Some(&slot) = self.jobs.keys().next() else {
                return;
            };
            self.finish(slot);
        }
        panic!("the jobs never end");
    }

    pub(super) fn finish_a_dial(&mut self) {
        self.finish(self.dials()[0]);
    }

    pub(super) fn fail_a_dial(&mut self, kind: ErrorKind) {
        let slot = self.dials()[0];
        self.jobs.remove(&slot);
        self.step(|machine| machine.dialled(slot, Err(Error::new(kind, "made to fail"))));
    }

    pub(super) fn stats(&self) -> Stats {
        self.machine.stats().0
    }

    fn slots_with(&self, is_wanted: impl Fn(&Job<Connection>) -> bool) -> Vec<SlotId> {
        let wanted = self.jobs.iter().filter(|(_, job)| is_wanted(job));
        wanted.map(|(&slot, _)| slot).collect()
    }
}
