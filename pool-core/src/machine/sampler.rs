//! Which loans are timed for the histograms, since a reading of the clock is not free.

use super::{Span, Time};

/// Times every loan up to 25,600 a second, and one in 64 beyond.
#[derive(Default)]
pub(super) struct Sampler {
    window_ends: Time,
    loans: u32,
}

impl Sampler {
    const WINDOW: Span = Span::millis(10);
    const ALL_TIMED: u32 = 256;
    const ONE_IN: u32 = 64;

    /// How many loans the next one stands for. Zero if it is not timed.
    #[inline]
    pub(super) fn weight(&mut self, now: Time) -> u32 {
        if now >= self.window_ends {
            self.window_ends = now + Self::WINDOW;
            self.loans = 0;
        }
        self.loans = self.loans.wrapping_add(1);
        match self.loans {
            ..=Self::ALL_TIMED => 1,
            n if n % Self::ONE_IN == 0 => Self::ONE_IN,
            _ => 0,
        }
    }

    #[inline]
    pub(super) fn is_rushed(&self, now: Time) -> bool {
        self.loans > Self::ALL_TIMED && now < self.window_ends
    }
}
