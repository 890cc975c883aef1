//! Callers that keep a pool busy, and the table that shows them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::Duration;

use millpond_core::{Error, ErrorKind};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep};

use crate::databases::Database;

const ROW_INTERVAL: Duration = Duration::from_millis(500);
/// The width of the first row's bar, which sets the scale.
const BAR_WIDTH: u64 = 10;

/// What the callers do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mix {
    /// As fast as they can: a quarter place orders, and the rest read.
    Orders,
    /// A light load that touches no table.
    GentleReads,
}

impl Mix {
    pub(crate) fn callers(self) -> usize {
        match self {
            Self::Orders => 32,
            Self::GentleReads => 8,
        }
    }
}

/// What the callers have seen.
#[derive(Clone, Default)]
pub(crate) struct Tally {
    pub(crate) reads: u64,
    pub(crate) writes: u64,
    pub(crate) failed_reads: u64,
    pub(crate) failed_writes: u64,
    /// Of the failed writes, those that may have been stored.
    pub(crate) unknown_writes: u64,
    pub(crate) first_error: Option<Error>,
}

#[derive(Default)]
struct Shared {
    tally: Mutex<Tally>,
    ids: AtomicI64,
    stopping: AtomicBool,
}

pub(crate) struct Traffic {
    shared: Arc<Shared>,
    callers: JoinSet<()>,
    table: JoinSet<()>,
}

impl Traffic {
    pub(crate) fn start(database: &impl Database, mix: Mix) -> Self {
        let shared = Arc::<Shared>::default();
        let caller = |number| call(database.clone(), Arc::clone(&shared), mix, number);
        Self {
            callers: (0..mix.callers()).map(caller).collect(),
            table: JoinSet::from_iter([print_table(database.clone(), Arc::clone(&shared))]),
            shared,
        }
    }

    pub(crate) fn tally(&self) -> Tally {
        self.shared.tally.lock().clone()
    }

    /// Lets the requests under way finish.
    pub(crate) async fn stop(mut self) -> Tally {
        self.table.shutdown().await;
        self.shared.stopping.store(true, Ordering::Relaxed);
        std::mem::take(&mut self.callers).join_all().await;
        self.tally()
    }
}

async fn call(database: impl Database, shared: Arc<Shared>, mix: Mix, number: usize) {
    let writes = mix == Mix::Orders && number.is_multiple_of(4);
    while !shared.stopping.load(Ordering::Relaxed) {
        let outcome = match mix {
            _ if writes => {
                database
                    .place_order(shared.ids.fetch_add(1, Ordering::Relaxed))
                    .await
            }
            Mix::Orders => database
                .number("SELECT coalesce(max(id), 0) FROM orders")
                .await
                .map(drop),
            Mix::GentleReads => database.number("SELECT count(*)").await.map(drop),
        };
        let pause = outcome.is_err() || mix == Mix::GentleReads;
        shared.tally.lock().count(writes, outcome.err());
        if pause {
            sleep(Duration::from_millis(20)).await;
        }
    }
}

impl Tally {
    fn count(&mut self, is_write: bool, error: Option<Error>) {
        match (is_write, &error) {
            (false, None) => self.reads += 1,
            (true, None) => self.writes += 1,
            (false, Some(_)) => self.failed_reads += 1,
            (true, Some(error)) => {
                self.failed_writes += 1;
                self.unknown_writes += u64::from(error.kind() == ErrorKind::OutcomeUnknown);
            }
        }
        self.first_error = self.first_error.take().or(error);
    }

    pub(crate) fn served(&self) -> u64 {
        self.reads + self.writes
    }

    pub(crate) fn failed(&self) -> u64 {
        self.failed_reads + self.failed_writes
    }
}

async fn print_table(database: impl Database, shared: Arc<Shared>) {
    println!("\n  time   reads/s  writes/s  failed  lent  idle  waiting");
    let start = Instant::now();
    let mut ticks = interval_at(start + ROW_INTERVAL, ROW_INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    let (mut then, mut before, mut scale) = (start, Tally::default(), None);
    loop {
        ticks.tick().await;
        let (now, tally, stats) = (
            Instant::now(),
            shared.tally.lock().clone(),
            database.stats(),
        );
        let rate = |count: u64| (count as f64 / (now - then).as_secs_f64()) as u64;
        let served = rate(tally.served() - before.served());
        let blocks = (served * BAR_WIDTH).div_ceil(*scale.get_or_insert(served.max(1)));
        let picture = match stats.outage {
            Some(_) => "server down".to_owned(),
            None => "█".repeat(blocks.min(2 * BAR_WIDTH) as usize),
        };
        println!(
            "{:>5.1}s {:>9} {:>9} {:>7} {:>5} {:>5} {:>8}  {picture}",
            (now - start).as_secs_f64(),
            rate(tally.reads - before.reads),
            rate(tally.writes - before.writes),
            tally.failed() - before.failed(),
            stats.connections.lent,
            stats.connections.idle,
            stats.waiting,
        );
        (then, before) = (now, tally);
    }
}
