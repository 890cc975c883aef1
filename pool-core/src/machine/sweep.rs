//! Everything that happens because time has passed.

use super::slots::State;
use super::warnings::Reading;
use super::{Event, Machine, Order, PULSE, SlotId, Span, Time};
use crate::stats::{CloseReason, Phase};

/// A dial this long after the last death is growth, unless an outage lies between.
const REBUILD_WINDOW: Span = Span::millis(60_000);

impl<C: Send + 'static, W> Machine<C, W> {
    /// Acts on each deadline that has passed, and sets the timer for the next.
    pub(super) fn sweep(&mut self) {
        self.next_sweep = Time::NEVER;
        self.expire_waiters();
        for slot in self.slots.ids() {
            self.watch(slot);
        }
        self.give_up_a_hung_job();
        self.reap_idle();
        self.reconsider_idle();
        // Left standing, the guess would make each silent drop take longer to notice than the last.
        if self.round_trip_is_guessed && !self.in_doubt {
            self.seek_proof();
        }
        for at in 0..self.idle.len() {
            self.wake_by(self.slots[self.idle[at]].due());
        }
        self.forget_old_trouble();
        self.pulse();
    }

    /// Whether `deadline` has passed. If not, a sweep is booked for it.
    fn is_past(&mut self, deadline: Time) -> bool {
        let past = self.now >= deadline;
        if !past {
            self.wake_by(deadline);
        }
        past
    }

    fn expire_waiters(&mut self) {
        let mut census = None;
        while let Some(id) = self.queue.first_timed()
            && self.is_past(self.queue[id].place.arrived + self.policy.acquire_timeout)
        {
            let census = census.get_or_insert_with(|| self.recent_census()).clone();
            self.time_out(id, census);
        }
    }

    /// Frees a slot of a full pool from a job that hangs, while its callers still have time.
    fn give_up_a_hung_job(&mut self) {
        if self.queue.len() == 0 || self.slots.occupied() < self.policy.max_size {
            return;
        }
        let (mut resets, mut dials) = (Vec::new(), Vec::new());
        for slot in self.slots.ids() {
            match self.slots.state(slot) {
                // A hook has its whole `connect_timeout`.
                State::Resetting(errand) if !self.policy.after_return => {
                    resets.push((errand.began, slot));
                }
                State::Opening(dial) => dials.push((dial.began, slot)),
                _ => {}
            }
        }
        // The oldest dial goes on, since the server may only be slow.
        let newest_dial = dials
            .iter()
            .max()
            .filter(|&&(_, slot)| dials.len() > 1 && self.slots.is_overdue(slot));
        if let Some(&(began, slot)) = resets.iter().chain(newest_dial).min()
            && self.is_past(began + self.policy.acquire_timeout.part(2))
        {
            self.order(Order::Abort(slot));
        }
    }

    /// Marks a dial or a check as overdue, or a lease as leaked.
    fn watch(&mut self, slot: SlotId) {
        let deadline = match self.slots.state(slot) {
            _ if self.slots.is_overdue(slot) => return,
            State::Opening(dial) => dial.began + self.dialling.patience(),
            State::Checking(errand) if errand.clears.is_some() => {
                errand.began + self.check_patience()
            }
            State::Lent(holding) | State::LentDead(holding) if !holding.reported_as_leak => {
                holding.since + self.policy.leak_warning
            }
            _ => return,
        };
        if !self.is_past(deadline) {
            return;
        }
        if let Some(holding) = self.slots.holding_mut(slot) {
            holding.reported_as_leak = true;
            let holding = *holding;
            self.totals.leaks += 1;
            return self.report(Event::Leak(self.holder(slot, holding)));
        }
        self.slots.mark_overdue(slot);
        if self.slots.state(slot).phase() == Phase::Checking && !self.in_doubt {
            self.in_doubt = true;
            // Otherwise each check on a slow server would void its own answer, and every dial's.
            if !(self.is_suspect(slot) && self.checks_run_late()) {
                // `reconsider_idle` follows, and starts the checks.
                self.suspicion += 1;
            }
        }
    }

    fn reap_idle(&mut self) {
        while let Some(&slot) = self.idle.front()
            && self.slots.established() > self.policy.floor()
            && self.is_past(self.slots[slot].used + self.policy.idle_timeout)
        {
            self.idle.pop_front();
            self.close_idle(slot, CloseReason::IdleTimeout);
        }
    }

    fn forget_old_trouble(&mut self) {
        if self.slots.count(Phase::Opening) > 0 {
            return;
        }
        if self.is_past(self.dialling.failures_lapse_at()) {
            let failures = self.dialling.failures.take();
            self.effects.drop_later(failures);
        }
        if self.unreplaced_deaths > 0
            && self.dialling.failures.is_none()
            && self.is_past(self.last_death + REBUILD_WINDOW)
        {
            self.unreplaced_deaths = 0;
        }
    }

    /// Feeds the warnings and the export. It stops when nothing happens, so an idle pool sleeps.
    fn pulse(&mut self) {
        let transitions = self.slots.transitions().total();
        if self.now >= self.next_pulse {
            self.next_pulse = self.now + PULSE;
            self.transitions_at_pulse = transitions;
            self.queue.trim();
            let reading = Reading {
                now: self.now,
                lent: self.slots.lent(),
                idle: self.idle.len(),
                times_parked: self.slots.transitions().entries(Phase::Idle),
                max_size: self.policy.max_size,
                rebuilt: self.totals.rebuilt,
            };
            for (warning, active) in self.warnings.observe(&reading) {
                self.report(Event::Warning { warning, active });
            }
            self.report(Event::Pulse);
        }
        if transitions != self.transitions_at_pulse
            || self.slots.lent() + self.queue.len() > 0
            || self.warnings.needs_watching(self.policy.max_size)
        {
            self.wake_by(self.next_pulse);
        }
    }
}
