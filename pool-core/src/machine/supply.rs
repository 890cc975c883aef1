//! Matching connections to waiters, and starting the jobs that make more of them ready.

use super::queue::Grant;
use super::slots::{Dial, Errand, Record, State};
use super::{Action, Event, Job, Machine, Moment, Order, Service, SlotId, Span};
use crate::stats::{CloseReason, Phase};

/// Well above a scheduler's hiccup, and well below what a caller would call a hang.
const LEAST_CHECK_PATIENCE: Span = Span::millis(200);

impl<C: Send + 'static, W> Machine<C, W> {
    /// Finds the next use for a connection that is clean and in nobody's hands.
    ///
    /// `vetted` says that it has just come from the last job that a loan needs.
    #[inline]
    pub(super) fn offer(&mut self, slot: SlotId, connection: C, vetted: bool) {
        if self.is_fit(slot) {
            match self.queue.first() {
                None => return self.park(slot, connection),
                Some(id) if vetted || (!self.policy.before_loan && self.is_trusted(slot)) => {
                    self.enter(
                        slot,
                        State::Lent(self.holding(self.queue[id].request.caller)),
                    );
                    let grant = Grant {
                        slot,
                        connection,
                        vetted,
                    };
                    return self.hand_over(id, grant);
                }
                Some(_) => {}
            }
        }
        self.offer_after_work(slot, connection);
    }

    #[cold]
    fn offer_after_work(&mut self, slot: SlotId, connection: C) {
        if let Some(reason) = self.reason_to_close(slot) {
            self.start_close(slot, connection, reason);
        } else if self.is_suspect(slot) {
            self.start_service(slot, connection, service_for_loan(Some(Action::Check)));
        } else {
            self.park(slot, connection);
        }
        self.supply();
    }

    /// As `offer`, for a connection on which the server has just replied to the pool itself.
    pub(super) fn offer_proven(&mut self, slot: SlotId, connection: C) {
        let own_check =
            self.slots.state(slot).phase() == Phase::Checking && !self.slots.is_overdue(slot);
        let other_checks = self.slots.on_time(Phase::Checking) - usize::from(own_check);
        if self.policy.before_loan && self.is_fit(slot) && self.queue.len() > other_checks {
            self.start_service(slot, connection, service_for_loan(None));
        } else {
            self.offer(slot, connection, !self.policy.before_loan);
        }
    }

    #[inline]
    fn park(&mut self, slot: SlotId, connection: C) {
        self.enter(slot, State::Idle(connection));
        let record = &self.slots[slot];
        let used = record.used;
        self.wake_by(record.due().min(used + self.policy.idle_timeout));
        // A check is not a use. If it moved a connection up, the pool would never shrink.
        if used == self.now {
            self.idle.push_back(slot);
        } else {
            let at = self.idle.partition_point(|&s| self.slots[s].used <= used);
            self.idle.insert(at, slot);
        }
    }

    /// Does whatever the waiters and `min_size` call for. Every step that can leave a want unmet
    /// ends here.
    #[inline]
    pub(super) fn supply(&mut self) {
        if !self.idle.is_empty() && self.queue.len() > 0 {
            self.serve_from_idle();
        }
        let has_room = self.slots.occupied() < self.policy.max_size;
        if (has_room || self.slots.overdue(Phase::Checking) > 0) && self.attended && !self.closed {
            while self.try_to_dial() {}
        }
    }

    /// A waiter that a check will serve gets no other connection. The next one down may be trusted
    /// only for its heartbeat, and a loan would keep it from ageing out.
    fn serve_from_idle(&mut self) {
        while self.queue.len() > self.slots.on_time(Phase::Checking)
            && let Some(id) = self.queue.first()
            && let Some(slot) = self.idle.pop_back()
        {
            let trusted = self.is_trusted(slot) && !self.is_suspect(slot);
            if let Some(reason) = self.reason_to_close(slot) {
                self.close_idle(slot, reason);
            } else if trusted && !self.policy.before_loan {
                let holding = self.holding(self.queue[id].request.caller);
                let grant = Grant {
                    slot,
                    connection: self.take_idle(slot, State::Lent(holding)),
                    vetted: false,
                };
                self.hand_over(id, grant);
            } else {
                self.check_idle(slot, (!trusted).then_some(Action::Check));
            }
        }
    }

    fn try_to_dial(&mut self) -> bool {
        let dialling = self.slots.on_time(Phase::Opening);
        let checking = if self.in_doubt {
            0
        } else {
            self.slots.on_time(Phase::Checking)
        };
        let callers = self.queue.len().max(self.wants_first_dial.into());
        let for_callers = callers > dialling + checking;
        let wanted_at = if for_callers {
            self.now
        } else if self.slots.kept() < self.policy.floor() {
            self.refill_at
        } else {
            return false;
        };
        let max_size = self.policy.max_size;
        let at = wanted_at.max(self.dialling.next_at(dialling, for_callers, max_size));
        if at > self.now {
            self.wake_by(at);
            return false;
        }
        if self.slots.occupied() >= max_size {
            if for_callers {
                self.give_up_a_check();
            }
            return false;
        }
        self.start_dial();
        true
    }

    /// Frees the slot of one overdue check for a dial.
    fn give_up_a_check(&mut self) {
        if self.slots.overdue(Phase::Closing) > 0 {
            return;
        }
        for slot in self.slots.ids() {
            if let &State::Checking(errand) = self.slots.state(slot)
                && self.slots.is_overdue(slot)
            {
                // If checks are merely slow, the next one gets longer.
                self.round_trip = self.round_trip.max((self.now - errand.began).part(3));
                self.round_trip_is_guessed = true;
                self.totals.found_dead_while_idle += 1;
                self.note_death(slot);
                self.count_close(CloseReason::Dead);
                self.enter(slot, State::Closing);
                self.slots.mark_overdue(slot);
                return self.order(Order::Abort(slot));
            }
        }
    }

    fn start_dial(&mut self) {
        // This dial begins a new demand, which must earn its own window.
        if self.slots.count(Phase::Opening) == 0 && self.queue.len() <= 1 {
            self.dialling.narrow();
        }
        let dial = Dial {
            began: self.now,
            next_ticket: self.next_ticket,
            era: self.dialling.era,
        };
        let record = Record {
            generation: self.generation,
            cleared: self.suspicion,
            ..Record::default()
        };
        let slot = self.slots.open(dial, record);
        self.dialling.began(self.now, self.policy.max_size);
        self.wake_by(self.now + self.dialling.patience());
        self.order(Order::Start(slot, Job::Dial));
    }

    pub(super) fn start_service(&mut self, slot: SlotId, connection: C, service: Service) {
        let state = self.begin_errand(service);
        self.enter(slot, state);
        self.order(Order::Start(slot, Job::Service(connection, service)));
    }

    /// Starts a check, or with no `action` the `before_loan` hook. The slot must be off the list.
    pub(super) fn check_idle(&mut self, slot: SlotId, action: Option<Action>) {
        let service = service_for_loan(action);
        let state = self.begin_errand(service);
        let connection = self.take_idle(slot, state);
        self.order(Order::Start(slot, Job::Service(connection, service)));
    }

    fn begin_errand(&mut self, service: Service) -> State<C> {
        let errand = Errand {
            began: self.now,
            clears: service.action.map(|_| self.suspicion),
        };
        match service.action {
            Some(Action::Check) => self.totals.checks += 1,
            Some(Action::Reset) => self.totals.resets += 1,
            None => {}
        }
        if service.action == Some(Action::Reset) || service.hook == Some(Moment::AfterReturn) {
            State::Resetting(errand)
        } else {
            self.wake_by(self.now + self.check_patience());
            State::Checking(errand)
        }
    }

    pub(super) fn check_patience(&self) -> Span {
        let expected = self.round_trip.times(4).max(LEAST_CHECK_PATIENCE);
        expected.min(self.policy.connect_timeout.part(2))
    }

    /// Whether checks are so slow that `connect_timeout` cuts their patience short.
    pub(super) fn checks_run_late(&self) -> bool {
        self.round_trip.times(4) > self.check_patience()
    }

    pub(super) fn start_close(&mut self, slot: SlotId, connection: C, reason: CloseReason) {
        self.count_close(reason);
        self.enter(slot, State::Closing);
        self.order(Order::Start(slot, Job::Close(connection)));
    }

    /// The slot must be off the idle list.
    pub(super) fn close_idle(&mut self, slot: SlotId, reason: CloseReason) {
        self.count_close(reason);
        let connection = self.take_idle(slot, State::Closing);
        self.order(Order::Start(slot, Job::Close(connection)));
    }

    pub(super) fn count_close(&mut self, reason: CloseReason) {
        self.totals.closed.count(reason);
        self.report(Event::Closed { reason });
    }

    #[inline(always)]
    pub(super) fn take_idle(&mut self, slot: SlotId, next: State<C>) -> C {
        match self.enter(slot, next) {
            State::Idle(connection) => connection,
            _ => unreachable!("the idle list holds only idle slots"),
        }
    }
}

/// The hook is a job apart from the check, so that a slow hook is not taken for a silent server.
fn service_for_loan(action: Option<Action>) -> Service {
    let hook = action.is_none().then_some(Moment::BeforeLoan);
    Service { action, hook }
}
