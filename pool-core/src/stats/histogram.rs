//! A small histogram of durations.

use std::fmt;
use std::time::Duration;

use serde::ser::SerializeStruct;
use serde::{Serialize, Serializer};

use super::Brief;

/// Four to each doubling, from a microsecond to over two hours.
const BUCKETS: usize = 128;

/// Durations, counted in buckets that are at most 25% wide. It serialises as its count, sum,
/// quantiles and maximum, in seconds.
#[derive(Clone, PartialEq, Eq)]
pub struct Histogram {
    count: u64,
    sum_nanos: u128,
    max_nanos: u64,
    buckets: Box<[u64; BUCKETS]>,
}

impl Default for Histogram {
    fn default() -> Self {
        Self {
            count: 0,
            sum_nanos: 0,
            max_nanos: 0,
            buckets: Box::new([0; BUCKETS]),
        }
    }
}

impl Histogram {
    /// How many durations it holds.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// Their total.
    pub fn sum(&self) -> Duration {
        Duration::from_nanos_u128(self.sum_nanos)
    }

    /// The longest.
    pub fn max(&self) -> Duration {
        Duration::from_nanos(self.max_nanos)
    }

    /// An upper bound for the given share of the durations, such as 0.99.
    pub fn quantile(&self, share: f64) -> Duration {
        let rank = (self.count as f64 * share).ceil() as u64;
        let mut seen = 0;
        let bucket = self.buckets().find(|&(_, count)| {
            seen += count;
            seen >= rank
        });
        bucket.map_or(self.max(), |(bound, _)| bound.min(self.max()))
    }

    /// Each bucket's upper bound and count, the shortest first. The bounds never change.
    pub fn buckets(&self) -> impl Iterator<Item = (Duration, u64)> {
        let counts = self.buckets.iter().enumerate();
        counts.map(|(bucket, &count)| (upper_bound(bucket), count))
    }

    #[inline]
    pub(crate) fn record(&mut self, duration: Duration, times: u64) {
        let nanos = u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX);
        self.count += times;
        self.sum_nanos += u128::from(nanos) * u128::from(times);
        self.max_nanos = self.max_nanos.max(nanos);
        self.buckets[bucket(nanos / 1_000)] += times;
    }

    pub(super) fn merge(&mut self, other: &Self) {
        self.count += other.count;
        self.sum_nanos += other.sum_nanos;
        self.max_nanos = self.max_nanos.max(other.max_nanos);
        for (mine, theirs) in self.buckets.iter_mut().zip(other.buckets.iter()) {
            *mine += theirs;
        }
    }
}

#[inline]
fn bucket(micros: u64) -> usize {
    let shift = (micros | 4).ilog2() - 2;
    (4 * shift as usize + (micros >> shift) as usize).min(BUCKETS - 1)
}

fn upper_bound(bucket: usize) -> Duration {
    let shift = (bucket / 4).saturating_sub(1);
    Duration::from_micros(((bucket - 4 * shift) as u64 + 1) << shift)
}

impl fmt::Display for Histogram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.count == 0 {
            return f.write_str("none yet");
        }
        let [p50, p99, max] = [self.quantile(0.5), self.quantile(0.99), self.max()].map(Brief);
        write!(f, "p50 {p50}, p99 {p99}, max {max}")
    }
}

impl fmt::Debug for Histogram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Histogram({}: {self})", self.count)
    }
}

impl Serialize for Histogram {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("Histogram", 6)?;
        fields.serialize_field("count", &self.count)?;
        for (name, duration) in [
            ("sum", self.sum()),
            ("p50", self.quantile(0.5)),
            ("p90", self.quantile(0.9)),
            ("p99", self.quantile(0.99)),
            ("max", self.max()),
        ] {
            fields.serialize_field(name, &duration.as_secs_f64())?;
        }
        fields.end()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_duration_lies_within_its_buckets_bounds() {
        for micros in (0..5_000).chain((12..32).flat_map(|bit| [(1 << bit) - 1, 1 << bit])) {
            let (bucket, duration) = (bucket(micros), Duration::from_micros(micros));
            assert!(duration < upper_bound(bucket), "{micros}");
            assert!(
                bucket == 0 || duration >= upper_bound(bucket - 1),
                "{micros}"
            );
        }
    }

    #[test]
    fn quantiles_follow_the_weights() {
        let mut histogram = Histogram::default();
        histogram.record(Duration::from_millis(1), 98);
        histogram.record(Duration::from_millis(100), 2);
        assert_eq!(histogram.quantile(0.5), Duration::from_micros(1_024));
        assert_eq!(histogram.quantile(0.99), Duration::from_millis(100));
        assert_eq!(histogram.sum(), Duration::from_millis(298));
    }
}
