//! Time as plain numbers, which are cheaper to compare than `Instant`s and need no clock.

use std::ops::{Add, Sub};
use std::time::Duration;

/// Nanoseconds since the pool was built.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Time(u64);

/// A length of time in nanoseconds. All arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Span(u64);

impl Time {
    pub(crate) const START: Self = Self(0);
    pub(crate) const NEVER: Self = Self(u64::MAX);
}

impl Span {
    pub(super) const ZERO: Self = Self(0);
    pub(super) const FOREVER: Self = Self(u64::MAX);

    pub(crate) const fn millis(millis: u64) -> Self {
        Self(millis * 1_000_000)
    }

    pub(super) fn times(self, factor: u64) -> Self {
        Self(self.0.saturating_mul(factor))
    }

    pub(super) fn part(self, divisor: u64) -> Self {
        Self(self.0 / divisor)
    }

    /// A running average that soon forgets.
    pub(super) fn blend(self, sample: Self) -> Self {
        Self(self.0.midpoint(sample.0))
    }

    /// Takes off a random share of up to a fifth.
    pub(super) fn jittered(self, rng: &mut fastrand::Rng) -> Self {
        match self {
            Self::FOREVER => self,
            Self(nanos) => Self(nanos - rng.u64(..=nanos / 5)),
        }
    }
}

impl From<Duration> for Span {
    #[inline]
    fn from(duration: Duration) -> Self {
        Self(duration.as_nanos().try_into().unwrap_or(u64::MAX))
    }
}

impl From<Option<Duration>> for Span {
    fn from(limit: Option<Duration>) -> Self {
        limit.map_or(Self::FOREVER, Self::from)
    }
}

impl From<Span> for Duration {
    #[inline]
    fn from(span: Span) -> Self {
        Self::from_nanos(span.0)
    }
}

impl Add<Span> for Time {
    type Output = Self;

    #[inline]
    fn add(self, span: Span) -> Self {
        Self(self.0.saturating_add(span.0))
    }
}

impl Sub<Span> for Time {
    type Output = Self;

    fn sub(self, span: Span) -> Self {
        Self(self.0.saturating_sub(span.0))
    }
}

impl Sub for Time {
    type Output = Span;

    #[inline]
    fn sub(self, earlier: Self) -> Span {
        Span(self.0.saturating_sub(earlier.0))
    }
}
