//! Signs of trouble that need no monitoring stack. Each fires once, and clears.

use super::{Span, Time};
use crate::stats::Warning;

const NO_IDLE_FOR: Span = Span::millis(30_000);
const HIGH_USE_FOR: Span = Span::millis(60_000);
const HIGH_USE: f64 = 0.8;
/// Lower than `HIGH_USE`, so that a pool near the line does not flap.
const NORMAL_USE: f64 = 0.7;
const BURST_WINDOW: Span = Span::millis(60_000);
const BURST: u64 = 5;

/// The pool at one pulse.
pub(super) struct Reading {
    pub(super) now: Time,
    pub(super) lent: usize,
    pub(super) idle: usize,
    /// Shows a connection that was idle between two readings.
    pub(super) times_parked: u64,
    pub(super) max_size: usize,
    pub(super) rebuilt: u64,
}

#[derive(Default)]
pub(super) struct Warnings {
    pub(super) server_limit: Option<usize>,
    pub(super) active: Vec<Warning>,
    no_idle_since: Option<Time>,
    times_parked: u64,
    average_use: f64,
    high_use_since: Option<Time>,
    rebuilt: u64,
    /// When the latest `BURST` rebuilds were seen, the oldest first.
    rebuilds: Vec<Time>,
}

impl Warnings {
    /// Returns each warning that has just come on or gone off.
    pub(super) fn observe(&mut self, reading: &Reading) -> Vec<(Warning, bool)> {
        let states = [
            (Warning::NoIdleConnection, self.lacks_idle(reading)),
            (Warning::HighUse, self.has_high_use(reading)),
            (Warning::RebuildBurst, self.has_burst(reading)),
            (Warning::AboveServerLimit, self.is_above(reading.max_size)),
        ];
        let changed = |(warning, on): &(Warning, bool)| *on != self.active.contains(warning);
        let changes = states.into_iter().filter(changed).collect();
        self.active.clear();
        self.active
            .extend(states.iter().filter(|state| state.1).map(|state| state.0));
        changes
    }

    /// Whether another reading could change anything even if the pool does nothing.
    pub(super) fn needs_watching(&self, max_size: usize) -> bool {
        let reported_above = self.active.contains(&Warning::AboveServerLimit);
        self.high_use_since.is_some()
            || self.active.len() > usize::from(reported_above)
            || reported_above != self.is_above(max_size)
    }

    fn lacks_idle(&mut self, reading: &Reading) -> bool {
        let parked = std::mem::replace(&mut self.times_parked, reading.times_parked);
        if reading.lent == 0 || reading.idle > 0 || parked != reading.times_parked {
            self.no_idle_since = None;
            return false;
        }
        reading.now - *self.no_idle_since.get_or_insert(reading.now) >= NO_IDLE_FOR
    }

    fn has_high_use(&mut self, reading: &Reading) -> bool {
        self.average_use += (reading.lent as f64 / reading.max_size as f64 - self.average_use) / 3.;
        let line = if self.active.contains(&Warning::HighUse) {
            NORMAL_USE
        } else {
            HIGH_USE
        };
        if self.average_use <= line {
            self.high_use_since = None;
            return false;
        }
        reading.now - *self.high_use_since.get_or_insert(reading.now) >= HIGH_USE_FOR
    }

    fn has_burst(&mut self, reading: &Reading) -> bool {
        let new = reading.rebuilt - std::mem::replace(&mut self.rebuilt, reading.rebuilt);
        self.rebuilds
            .extend((0..new.min(BURST)).map(|_| reading.now));
        self.rebuilds
            .drain(..self.rebuilds.len().saturating_sub(BURST as usize));
        self.rebuilds.len() == BURST as usize && reading.now < self.rebuilds[0] + BURST_WINDOW
    }

    fn is_above(&self, max_size: usize) -> bool {
        self.server_limit.is_some_and(|limit| max_size > limit)
    }
}
