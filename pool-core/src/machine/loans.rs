//! Inputs from callers: asking, waking, giving up and giving back.

use std::sync::Arc;

use super::queue::{Grant, Status};
use super::slots::{Holding, State};
use super::{
    Action, Caller, Census, Event, Machine, Moment, Patience, Place, Request, Service, SlotId,
    Span, Time, WaiterId,
};
use crate::stats::{CloseReason, Phase};
use crate::{Condition, Error, Validation};

/// How long a connection that was just vetted stays good for the waiter that it was handed to.
/// Without it, a trust window below the scheduler's delay would send that waiter back for ever.
const HAND_OVER_ALLOWANCE: Span = Span::millis(1_000);

pub(crate) enum Answer<C> {
    Lent(Loan<C>),
    /// In line. Unless `acquire` took its waker, the caller should `listen`.
    Queued(WaiterId),
    /// As `Queued`, but the caller must first see to an upkeep task.
    Unattended(WaiterId),
    Refused(Refusal),
}

pub(crate) struct Loan<C> {
    pub(crate) slot: SlotId,
    pub(crate) connection: C,
    pub(crate) place: Place,
    /// Whether its return should come with a reading of the clock.
    pub(crate) timed: bool,
}

pub(crate) enum Refusal {
    Closed,
    QueueFull(Arc<Census>),
    WouldQueue,
    TimedOut(Arc<Census>),
    Failed(Error),
}

impl<C: Send + 'static, W> Machine<C, W> {
    /// The fast path: the connection that was used last, if nobody waits and it needs nothing.
    #[inline(always)]
    pub(crate) fn lend_at_once(&mut self, caller: Caller) -> Option<Loan<C>> {
        let &slot = self.idle.back()?;
        let ready = self.is_fit(slot) && self.is_trusted(slot) && !self.policy.before_loan;
        if !ready || self.queue.len() > 0 {
            return None;
        }
        self.idle.pop_back();
        let grant = Grant {
            slot,
            connection: self.take_idle(slot, State::Lent(self.holding(caller))),
            vetted: false,
        };
        let place = self.next_place();
        Some(self.lend(grant, place))
    }

    /// Lends a connection, or puts the caller in line and takes its `waker`.
    #[inline]
    pub(crate) fn acquire(&mut self, request: Request, waker: &mut Option<W>) -> Answer<C> {
        if let Some(loan) = self.lend_at_once(request.caller) {
            return Answer::Lent(loan);
        }
        if !self.closed {
            if request.patience == Patience::NoQueueing
                && self.queue.len() + self.slots.lent() >= self.policy.max_size
            {
                return Answer::Refused(Refusal::WouldQueue);
            }
            if self.waiting() >= self.policy.max_waiters {
                self.totals.queue_full += 1;
                return Answer::Refused(Refusal::QueueFull(self.recent_census()));
            }
        }
        let place = self.next_place();
        let answer = self.join(request, place, waker);
        self.supply();
        answer
    }

    /// Counts a caller that shares another's place in line. `false` if too many wait.
    #[cfg(feature = "sql")]
    pub(crate) fn add_passenger(&mut self) -> bool {
        let fits = self.waiting() < self.policy.max_waiters;
        self.passengers += usize::from(fits);
        fits
    }

    #[cfg(feature = "sql")]
    pub(crate) fn remove_passenger(&mut self, carried: bool) {
        self.passengers -= 1;
        self.totals.pipelined += u64::from(carried);
    }

    #[inline]
    pub(super) fn waiting(&self) -> usize {
        self.queue.len() + self.passengers
    }

    /// Swaps `waker` for the one that the waiter left before. Fails if its answer has come.
    #[inline]
    pub(crate) fn listen(&mut self, id: WaiterId, waker: &mut Option<W>) -> bool {
        let Status::Waiting(left) = &mut self.queue[id].status else {
            return false;
        };
        std::mem::swap(left, waker);
        if !self.attended {
            self.effects.wake(left.take());
        }
        true
    }

    /// Whether callers come so thick and fast that their readings of the clock keep `now` fresh.
    #[inline]
    pub(crate) fn is_rushed(&self) -> bool {
        self.sampler.is_rushed(self.now)
    }

    /// A waiter looks for its answer.
    #[inline]
    pub(crate) fn claim(&mut self, id: WaiterId) -> Answer<C> {
        if let Status::Waiting(_) = self.queue[id].status {
            return self.queued(id);
        }
        let waiter = self.queue.remove(id);
        match waiter.status {
            Status::Served(grant) if self.is_still_good(&grant) => {
                Answer::Lent(self.lend(grant, waiter.place))
            }
            Status::Served(grant) => {
                let answer = self.join(waiter.request, waiter.place, &mut None);
                self.offer(grant.slot, grant.connection, false);
                answer
            }
            Status::Refused(refusal) => Answer::Refused(refusal),
            Status::Waiting(_) => unreachable!("a waiter in line has returned above"),
        }
    }

    /// A waiter's own timer has run out. It still gets a connection that was handed to it in time.
    pub(crate) fn expire(&mut self, id: WaiterId) {
        if let Status::Waiting(_) = self.queue[id].status {
            let census = self.recent_census();
            self.time_out(id, census);
        }
    }

    /// A caller's deadline has passed before it even joined the queue.
    pub(crate) fn count_timeout(&mut self) -> Arc<Census> {
        self.totals.timeouts += 1;
        self.recent_census()
    }

    /// A waiter has gone away. Whatever was set aside for it passes on.
    pub(crate) fn cancel(&mut self, id: WaiterId) -> Option<W> {
        match self.queue.remove(id).status {
            Status::Waiting(waker) => return waker,
            Status::Served(grant) => self.offer(grant.slot, grant.connection, false),
            Status::Refused(refusal) => self.effects.drop_later(refusal),
        }
        None
    }

    /// The backend says that this loan's connection is closed, so it is no loan after all.
    #[cold]
    pub(crate) fn bury_unused(&mut self, loan: Loan<C>) {
        self.totals.loans -= 1;
        self.totals.found_dead_while_idle += 1;
        self.bury(loan.slot, Some(loan.connection));
    }

    /// As `bury_unused`, for a caller that has a place in line to keep.
    pub(crate) fn found_closed(&mut self, loan: Loan<C>, request: Request) -> Answer<C> {
        let answer = self.join(request, loan.place, &mut None);
        self.bury_unused(loan);
        answer
    }

    #[inline]
    pub(crate) fn release(
        &mut self,
        slot: SlotId,
        connection: C,
        condition: Condition,
        replied: Option<Time>,
    ) {
        if let Some(replied) = replied.filter(|&replied| replied > self.slots[slot].replied) {
            self.advance(replied);
            self.slots[slot].replied = replied;
            self.proof.renew(replied);
        }
        self.end_loan(slot);
        let needs_nothing = condition == Condition::Clean
            && !self.policy.always_reset
            && !self.policy.after_return
            && matches!(self.slots.state(slot), State::Lent(_));
        if needs_nothing {
            self.offer(slot, connection, false);
        } else {
            self.release_with_care(slot, connection, condition);
        }
    }

    /// The loan that is about to end has made its connection's buffers grow. Closing it at once
    /// would cost a steady flow of large values a dial each.
    #[cold]
    pub(crate) fn note_oversized(&mut self, slot: SlotId) {
        const KEPT_FOR: Span = Span::millis(1_000);
        let record = &mut self.slots[slot];
        record.expires = record.lifetime_ends.min(self.now + KEPT_FOR);
    }

    /// The borrower keeps the connection for good.
    pub(crate) fn detach(&mut self, slot: SlotId) {
        self.end_loan(slot);
        self.count_close(CloseReason::Detached);
        self.vacate(slot);
    }

    /// The borrower has seen its connection die. The others need not wait for its return.
    pub(crate) fn report_dead(&mut self, slot: SlotId) {
        if let &State::Lent(holding) = self.slots.state(slot) {
            self.enter(slot, State::LentDead(holding));
            self.note_death(slot);
            self.suspect_all();
        }
    }

    pub(crate) fn has_lost_its_runtime(&self, slot: SlotId) -> bool {
        self.slots[slot].generation < self.runtime_generation
    }

    /// Sets a connection aside for the oldest waiter, and wakes it.
    #[inline]
    pub(super) fn hand_over(&mut self, id: WaiterId, grant: Grant<C>) {
        let waker = self.queue.answer(id, Status::Served(grant));
        self.effects.wake(waker);
    }

    #[inline]
    pub(super) fn holding(&self, caller: Caller) -> Holding {
        Holding {
            caller,
            since: self.now,
            weight: 0,
            reported_as_leak: false,
        }
    }

    pub(super) fn refuse(&mut self, id: WaiterId, refusal: Refusal) {
        let waker = self.queue.answer(id, Status::Refused(refusal));
        self.effects.wake(waker);
    }

    pub(super) fn refuse_all(&mut self, refusal: impl Fn() -> Refusal) {
        while let Some(id) = self.queue.first() {
            self.refuse(id, refusal());
        }
    }

    pub(super) fn time_out(&mut self, id: WaiterId, census: Arc<Census>) {
        self.totals.timeouts += 1;
        self.refuse(id, Refusal::TimedOut(census));
    }

    #[inline]
    pub(super) fn is_fit(&self, slot: SlotId) -> bool {
        self.reason_to_close(slot).is_none() && !self.is_suspect(slot)
    }

    /// Whether it may be lent without a check.
    #[inline]
    pub(super) fn is_trusted(&self, slot: SlotId) -> bool {
        if self.slots.any_in_question() {
            return false;
        }
        let record = &self.slots[slot];
        match self.policy.validation {
            Validation::TrustWindow => self.now < record.replied + record.trust_window,
            Validation::Always => false,
            Validation::Every(n) => record.unchecked_loans < n - 1,
            Validation::Never => true,
        }
    }

    /// Time has passed since the hand-over, and the process may have been frozen.
    #[inline]
    fn is_still_good(&self, grant: &Grant<C>) -> bool {
        let allowed = |from: Time| self.now < from + HAND_OVER_ALLOWANCE;
        self.is_fit(grant.slot)
            && (self.is_trusted(grant.slot)
                || grant.vetted
                    && matches!(self.slots.state(grant.slot), State::Lent(h) if allowed(h.since)))
    }

    #[inline(always)]
    fn lend(&mut self, grant: Grant<C>, place: Place) -> Loan<C> {
        let slot = grant.slot;
        let weight = self.sampler.weight(self.now);
        if let Some(holding) = self.slots.holding_mut(slot) {
            holding.since = self.now;
            holding.weight = weight;
        }
        if weight > 0 {
            self.wait_times
                .record((self.now - place.arrived).into(), weight.into());
        }
        let record = &mut self.slots[slot];
        record.ever_lent = true;
        record.unchecked_loans = if grant.vetted {
            0
        } else {
            record.unchecked_loans.saturating_add(1)
        };
        self.totals.loans += 1;
        Loan {
            slot,
            connection: grant.connection,
            place,
            timed: weight > 0,
        }
    }

    #[inline]
    fn next_place(&mut self) -> Place {
        let (ticket, arrived) = (self.next_ticket, self.now);
        self.next_ticket += 1;
        Place { ticket, arrived }
    }

    #[inline]
    fn join(&mut self, request: Request, place: Place, waker: &mut Option<W>) -> Answer<C> {
        if self.closed {
            return Answer::Refused(Refusal::Closed);
        }
        let id = self.queue.join(request, place, waker.take());
        if request.patience != Patience::OwnTimer {
            // That sweep looks for hung jobs, and books the caller's deadline.
            self.wake_by(place.arrived + self.policy.acquire_timeout.part(2));
        }
        self.queued(id)
    }

    #[inline]
    fn queued(&self, id: WaiterId) -> Answer<C> {
        if self.attended {
            Answer::Queued(id)
        } else {
            Answer::Unattended(id)
        }
    }

    #[inline]
    fn end_loan(&mut self, slot: SlotId) {
        self.slots[slot].used = self.now;
        let Some(&mut holding) = self.slots.holding_mut(slot) else {
            return;
        };
        if holding.weight > 0 {
            let held = self.now - holding.since;
            self.use_times.record(held.into(), holding.weight.into());
        }
        if holding.reported_as_leak {
            self.report(Event::LeakReturned(self.holder(slot, holding)));
        }
    }

    #[cold]
    fn release_with_care(&mut self, slot: SlotId, connection: C, condition: Condition) {
        let reason = if self.slots.state(slot).phase() == Phase::LentDead {
            Some(CloseReason::Dead)
        } else if condition == Condition::Dead {
            return self.bury(slot, Some(connection));
        } else if condition == Condition::Spent {
            Some(CloseReason::Discarded)
        } else {
            self.reason_to_close(slot)
        };
        let action = if condition == Condition::Dirty || self.policy.always_reset {
            Some(Action::Reset)
        } else {
            (condition == Condition::Doubtful).then_some(Action::Check)
        };
        let hook = self.policy.after_return.then_some(Moment::AfterReturn);
        let may_have_died =
            self.policy.misses_deaths && (action.is_some() || condition != Condition::Clean);
        if let Some(reason) = reason {
            // Nothing will tell whether it died. The others are checked as they are wanted.
            self.suspicion += u64::from(may_have_died);
            self.start_close(slot, connection, reason);
        } else {
            self.start_service(slot, connection, Service { action, hook });
            if may_have_died && self.attended {
                self.slots.put_in_question(slot);
            }
        }
        self.supply();
    }
}
