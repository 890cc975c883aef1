//! What a worker reported, and the audit of it against the database.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use crate::protocol::{Event, MONEY, Usage};

/// How many violations are kept in words.
const SHOWN: usize = 10;

/// A resource's name, its reading, and how far that may rise as connections come and go.
type Resource = (&'static str, fn(&Usage) -> usize, usize);

const RESOURCES: [Resource; 5] = [
    ("heap KiB", |usage| usage.heap_kib, 1024),
    ("resident KiB", |usage| usage.resident_kib, 16 * 1024),
    ("tasks", |usage| usage.tasks, 24),
    ("threads", |usage| usage.threads, 12),
    ("descriptors", |usage| usage.descriptors, 24),
];

/// The database's side of the story.
pub(crate) struct Books {
    pub(crate) money: i64,
    /// For each account, the part of its balance that the stored transfers do not explain.
    pub(crate) unexplained: Vec<i64>,
    pub(crate) transfers: Vec<i64>,
}

#[derive(Default)]
pub(crate) struct Ledger {
    pub(crate) acknowledged: Vec<i64>,
    refused: Vec<i64>,
    stored: usize,
    /// How many calls ended in each way, and the first message.
    endings: BTreeMap<String, (u64, Option<String>)>,
    usage: Vec<Usage>,
    peak: usize,
    bound: usize,
    violations: Vec<String>,
}

impl Ledger {
    pub(crate) fn record(&mut self, event: Event) {
        match event {
            Event::Acknowledged(id) => self.acknowledged.push(id),
            Event::Refused(id) => self.refused.push(id),
            Event::Ended(way, message) => self.endings.entry(way).or_insert((0, message)).0 += 1,
            Event::Usage(usage) => self.usage.push(usage),
            Event::Peak { open, bound } => (self.peak, self.bound) = (open, bound),
            Event::Violation(message) => self.violation(message),
        }
    }

    pub(crate) fn violation(&mut self, message: String) {
        self.violations.push(message);
    }

    /// Takes on what another worker on the same database was told and saw.
    pub(crate) fn add_promises(&mut self, other: Self) {
        self.acknowledged.extend(other.acknowledged);
        self.refused.extend(other.refused);
        self.violations.extend(other.violations);
    }

    pub(crate) fn is_clean(&self) -> bool {
        self.violations.is_empty()
    }

    pub(crate) fn audit(&mut self, books: &Books) {
        let stored: HashSet<_> = books.transfers.iter().collect();
        self.stored = stored.len();
        let lost = self.acknowledged.iter().filter(|id| !stored.contains(id));
        let kept = self.refused.iter().filter(|id| stored.contains(id));
        let crooked = books.unexplained.iter().filter(|&&amount| amount != 0);
        let faults = [
            (books.money.abs_diff(MONEY) as usize, "money made or lost"),
            (crooked.count(), "balances at odds with the transfers"),
            (lost.count(), "acknowledged transfers missing"),
            (kept.count(), "refused transfers stored"),
            (books.transfers.len() - stored.len(), "transfers repeated"),
            (self.peak.saturating_sub(self.bound), "connections too many"),
        ];
        let faults = faults.into_iter().filter(|&(count, _)| count > 0);
        let mut found: Vec<_> = faults.map(|(n, what)| format!("{what}: {n}")).collect();
        for (name, reading, allowance) in RESOURCES {
            // The first quarter warms up. A fault raises the level for a while, and a leak the floor.
            let [_, early, _, late] = self.quarters(reading);
            match (median(&early), late.first()) {
                (Some(level), Some(&floor)) if floor <= level + allowance => {}
                (Some(level), Some(floor)) => {
                    found.push(format!("{name} grew from {level} to {floor}"));
                }
                _ => found.push(format!("{name} went unmeasured")),
            }
        }
        self.violations.splice(..0, found);
    }

    /// The readings of each quarter of the run, in ascending order.
    fn quarters(&self, reading: fn(&Usage) -> usize) -> [Vec<usize>; 4] {
        let start = |quarter| self.usage.len() * quarter / 4;
        std::array::from_fn(|quarter| {
            let usage = &self.usage[start(quarter)..start(quarter + 1)];
            let mut readings: Vec<_> = usage.iter().map(reading).collect();
            readings.sort_unstable();
            readings
        })
    }
}

fn median(sorted: &[usize]) -> Option<usize> {
    sorted.get(sorted.len() / 2).copied()
}

impl fmt::Display for Ledger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (way, (count, message)) in &self.endings {
            match message {
                Some(message) => writeln!(f, "  {count:>9} {way}, such as: {message:.110}")?,
                None => writeln!(f, "  {count:>9} {way}")?,
            }
        }
        let (acknowledged, stored) = (self.acknowledged.len(), self.stored);
        writeln!(
            f,
            "  {acknowledged} transfers acknowledged, {stored} stored"
        )?;
        writeln!(f, "  at most {} connections of {}", self.peak, self.bound)?;
        writeln!(f, "  medians by quarter of the run:")?;
        for (name, reading, _) in RESOURCES {
            write!(f, "    {name:13}")?;
            for median in self.quarters(reading).iter().filter_map(|q| median(q)) {
                write!(f, "{median:>8}")?;
            }
            writeln!(f)?;
        }
        for violation in self.violations.iter().take(SHOWN) {
            writeln!(f, "  VIOLATION: {violation}")?;
        }
        match self.violations.len() {
            0 => write!(f, "  passed"),
            count => write!(f, "  FAILED with {count} violations"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The violations of a sound run, after `spoil`. Transfers 3 and 4 had unknown outcomes.
    fn violations(spoil: impl FnOnce(&mut Ledger, &mut Books)) -> Vec<String> {
        let mut ledger = Ledger::default();
        ledger.record(Event::Acknowledged(1));
        ledger.record(Event::Refused(2));
        ledger.record(Event::Peak {
            open: 11,
            bound: 11,
        });
        ledger.usage = vec![Usage::default(); 40];
        let mut books = Books {
            money: MONEY,
            unexplained: vec![0, 0],
            transfers: vec![1, 3],
        };
        spoil(&mut ledger, &mut books);
        ledger.audit(&books);
        ledger.violations
    }

    #[test]
    fn each_flaw_in_the_books_is_named() {
        let flaws: [(fn(&mut Books), _); 5] = [
            (|books| books.money -= 7, "money made or lost: 7"),
            (
                |books| books.unexplained = vec![5, -5],
                "balances at odds with the transfers: 2",
            ),
            (
                |books| books.transfers = vec![3],
                "acknowledged transfers missing: 1",
            ),
            (
                |books| books.transfers.push(2),
                "refused transfers stored: 1",
            ),
            (|books| books.transfers.push(3), "transfers repeated: 1"),
        ];
        for (spoil, expected) in flaws {
            assert_eq!(violations(|_, books| spoil(books)), [expected]);
        }
    }

    #[test]
    fn one_connection_past_the_bound_fails() {
        let found = violations(|ledger, _| ledger.peak += 1);
        assert_eq!(found, ["connections too many: 1"]);
    }

    #[test]
    fn steady_growth_fails_and_a_late_spike_does_not() {
        let growing = violations(|ledger, _| {
            for (n, usage) in ledger.usage.iter_mut().enumerate() {
                usage.tasks = 2 * n;
            }
        });
        assert_eq!(growing, ["tasks grew from 30 to 60"]);
        let spike = violations(|ledger, _| ledger.usage[39].tasks = 1000);
        assert_eq!(spike, [""; 0]);
    }

    #[test]
    fn a_run_without_readings_fails() {
        let found = violations(|ledger, _| ledger.usage.clear());
        assert_eq!(found.len(), RESOURCES.len());
    }
}
