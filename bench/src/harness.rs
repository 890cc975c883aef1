//! Runs contenders in alternating rounds, so that a noisy moment falls on all of them alike.

use std::time::Duration;

use serde::Serialize;
use tokio::runtime::Runtime;

use crate::{Options, memory, report};

/// Every async contender gets this many threads.
pub const WORKERS: usize = 2;

pub fn runtime() -> Runtime {
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(WORKERS)
        .enable_all()
        .build()
        .expect("a runtime")
}

/// What one contender did in one round.
#[derive(Default)]
pub struct Round {
    pub operations: u64,
    pub elapsed: Duration,
    /// Of each operation, or of a fair sample. Empty where timing one would cost as much as doing it.
    pub latencies: Vec<Duration>,
}

impl Round {
    pub fn per_second(&self) -> f64 {
        self.operations as f64 / self.elapsed.as_secs_f64()
    }
}

/// Does the work for about as long as it is told.
type Work<'a> = Box<dyn FnMut(Duration) -> Round + 'a>;

/// One workload, and everyone who runs it.
pub struct Case<'a> {
    name: String,
    contenders: Vec<(String, Work<'a>)>,
    comparisons: Vec<(String, Vec<String>, Option<f64>)>,
}

impl<'a> Case<'a> {
    pub fn contender(&mut self, name: &str, work: impl FnMut(Duration) -> Round + 'a) -> &mut Self {
        self.contenders.push((name.into(), Box::new(work)));
        self
    }

    /// Reports `ours` over the fastest of `peers`, beside the ratio that it should reach.
    pub fn compare(&mut self, ours: &str, peers: &[&str], target: Option<f64>) -> &mut Self {
        let peers = peers.iter().map(|&peer| peer.into()).collect();
        self.comparisons.push((ours.into(), peers, target));
        self
    }
}

#[derive(Serialize)]
pub struct Outcome {
    pub suite: &'static str,
    pub case: String,
    pub results: Vec<Medians>,
    pub ratios: Vec<Ratio>,
}

/// One contender's medians over the rounds.
#[derive(Serialize)]
pub struct Medians {
    pub name: String,
    pub per_second: f64,
    /// The distance between the quartiles, as a share of the median.
    pub spread: f64,
    pub p50_seconds: Option<f64>,
    pub p99_seconds: Option<f64>,
    /// How far the heap grows while each caller makes one call.
    pub heap_bytes: usize,
}

#[derive(Serialize)]
pub struct Ratio {
    pub ours: String,
    pub peer: String,
    pub ratio: f64,
    pub target: Option<f64>,
}

pub struct Bench<'a> {
    pub(crate) outcomes: Vec<Outcome>,
    suite: &'static str,
    pub(crate) options: &'a Options,
}

impl<'a> Bench<'a> {
    pub(crate) fn new(suite: &'static str, options: &'a Options) -> Self {
        Self {
            outcomes: Vec::new(),
            suite,
            options,
        }
    }

    /// Whether `--only` lets this case run.
    pub fn includes(&self, case: &str) -> bool {
        (self.options.only.as_ref()).is_none_or(|only| case.contains(only))
    }

    /// Sets a case up, measures it and prints it, unless it is filtered out. A round lasts about
    /// `round`.
    pub fn case<'c>(&mut self, name: &str, round: Duration, set_up: impl FnOnce(&mut Case<'c>)) {
        if !self.includes(name) {
            return;
        }
        let mut case = Case {
            name: name.into(),
            contenders: Vec::new(),
            comparisons: Vec::new(),
        };
        set_up(&mut case);
        if self.options.targets && case.comparisons.iter().all(|(.., target)| target.is_none()) {
            return;
        }
        let outcome = match self.options.quick {
            true => measure(self.suite, case, 3, round / 2),
            false => {
                // Many short rounds, since the machine's speed can change from one second to the next.
                let rounds = (1_900 / round.as_millis() as usize).clamp(9, 19);
                measure(self.suite, case, rounds, round)
            }
        };
        report::print(&outcome, self.options.json);
        self.outcomes.push(outcome);
    }
}

fn measure(suite: &'static str, mut case: Case<'_>, rounds: usize, length: Duration) -> Outcome {
    let count = case.contenders.len();
    let heaps: Vec<_> = (case.contenders.iter_mut())
        .map(|(_, work)| {
            work(length / 2);
            memory::growth_during(|| work(Duration::ZERO)).0
        })
        .collect();
    let mut measured: Vec<Vec<Round>> = (0..count).map(|_| Vec::new()).collect();
    // Shuffled, so that nobody always follows the same contender and inherits its wake.
    let (mut order, mut rng): (Vec<_>, _) = ((0..count).collect(), fastrand::Rng::with_seed(0));
    for _ in 0..rounds {
        rng.shuffle(&mut order);
        for &who in &order {
            measured[who].push(case.contenders[who].1(length));
        }
    }
    let speeds: Vec<Vec<f64>> = (measured.iter())
        .map(|rounds| rounds.iter().map(Round::per_second).collect())
        .collect();
    let results: Vec<_> = (case.contenders.iter().zip(measured).zip(heaps))
        .map(|(((name, _), rounds), heap)| medians(name, rounds, heap))
        .collect();
    let round_by_round = |ours: &str, peer: &str| {
        let [ours, peer] = [ours, peer].map(|name| {
            let found = results.iter().position(|result| result.name == name);
            &speeds[found.expect("a compared name is a contender")]
        });
        let each = sorted(ours.iter().zip(peer).map(|(ours, peer)| ours / peer));
        quantile(&each, 0.5).expect("there is a round")
    };
    let ratios = case.comparisons.into_iter().map(|(ours, peers, target)| {
        let each = (peers.into_iter()).map(|peer| (round_by_round(&ours, &peer), peer));
        let worst = each.min_by(|a, b| a.0.total_cmp(&b.0));
        let (ratio, peer) = worst.expect("a comparison has a peer");
        Ratio {
            ours,
            peer,
            ratio,
            target,
        }
    });
    Outcome {
        suite,
        case: case.name,
        ratios: ratios.collect(),
        results,
    }
}

fn medians(name: &str, mut rounds: Vec<Round>, heap_bytes: usize) -> Medians {
    let speeds = sorted(rounds.iter().map(Round::per_second));
    let speed = |share| quantile(&speeds, share).expect("there is a round");
    rounds.iter_mut().for_each(|r| r.latencies.sort_unstable());
    let latency = |share| {
        let each = rounds.iter().filter_map(|r| quantile(&r.latencies, share));
        quantile(&sorted(each.map(|latency| latency.as_secs_f64())), 0.5)
    };
    Medians {
        name: name.into(),
        per_second: speed(0.5),
        spread: (speed(0.75) - speed(0.25)) / speed(0.5),
        p50_seconds: latency(0.5),
        p99_seconds: latency(0.99),
        heap_bytes,
    }
}

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values
}

fn quantile<T: Copy>(sorted: &[T], share: f64) -> Option<T> {
    let last = sorted.len().checked_sub(1)?;
    Some(sorted[(last as f64 * share).round() as usize])
}
