//! Acquire and release, with no database behind the pool.

mod export;
mod pools;

use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tokio::runtime::Runtime;

use self::pools::{Asyncband, Bb8, Deadpool, Millpond, Mobc, Pool};
use crate::harness::{self, Bench, Round};

const ROUND: Duration = Duration::from_millis(50);
const PEERS: &[&str] = &["asyncband", "bb8", "deadpool", "mobc"];

#[derive(Clone, Copy)]
struct Load {
    size: usize,
    tasks: usize,
    /// Whether a task yields while it holds its connection, so that others queue.
    yields: bool,
}

pub fn run(bench: &mut Bench) {
    let runtime = &harness::runtime();
    for (name, size, tasks, yields, target) in [
        ("1 task", 8, 1, false, Some(2.)),
        ("2 tasks", 8, 2, false, Some(2.)),
        ("1,024 tasks, saturated", 8, 1_024, true, Some(1.5)),
        ("100 waiters", 8, 108, true, None),
        ("100,000 waiters", 8, 100_000, true, None),
        ("1,000 connections, 1 task", 1_000, 1, false, None),
        ("1,000 connections, 2,000 tasks", 1_000, 2_000, true, None),
    ] {
        let load = Load {
            size,
            tasks,
            yields,
        };
        // Starting and stopping a crowd must stay a small part of a round.
        let round = ROUND.max(Duration::from_micros(5) * tasks as u32);
        bench.case(name, round, |case| {
            case.contender("millpond", on_tasks::<Millpond>(runtime, load))
                .contender("asyncband", on_tasks::<Asyncband>(runtime, load))
                .contender("bb8", on_tasks::<Bb8>(runtime, load))
                .contender("deadpool", on_tasks::<Deadpool>(runtime, load))
                .contender("mobc", on_tasks::<Mobc>(runtime, load))
                .compare("millpond", PEERS, target);
        });
    }
    for (name, threads) in [
        ("blocking, 1 thread", 1),
        ("blocking, 2 threads", 2),
        ("blocking, 32 threads", 32),
    ] {
        bench.case(name, ROUND, |case| {
            let (ours, r2d2) = (runtime.block_on(Millpond::open(8)), pools::r2d2(8));
            let ours = on_threads(threads, move || ours.acquire_blocking().unwrap());
            case.contender("millpond", ours)
                .contender("r2d2", on_threads(threads, move || r2d2.get().unwrap()))
                .compare("millpond", &["r2d2"], None);
        });
    }
    export::run(bench, runtime);
}

fn on_tasks<P: Pool>(runtime: &Runtime, load: Load) -> impl FnMut(Duration) -> Round {
    let pool = runtime.block_on(P::open(load.size));
    runtime.block_on(async {
        let mut all = Vec::new();
        for _ in 0..load.size {
            all.push(pool.take().await);
        }
    });
    move |length| {
        let stop = Arc::new(AtomicBool::new(false));
        let began = Instant::now();
        let tasks: Vec<_> = (0..load.tasks)
            .map(|_| runtime.spawn(cycle(pool.clone(), load.yields, Arc::clone(&stop))))
            .collect();
        std::thread::sleep(length);
        stop.store(true, Relaxed);
        let counts = tasks.into_iter().map(|t| runtime.block_on(t).unwrap());
        finished(counts.sum(), began)
    }
}

async fn cycle(pool: impl Pool, yields: bool, stop: Arc<AtomicBool>) -> u64 {
    let mut cycles = 0;
    while !stop.load(Relaxed) {
        let connection = black_box(pool.take().await);
        if yields {
            tokio::task::yield_now().await;
        }
        drop(connection);
        cycles += 1;
    }
    cycles
}

fn on_threads<C>(threads: usize, take: impl Fn() -> C + Sync) -> impl FnMut(Duration) -> Round {
    move |length| {
        let stop = AtomicBool::new(false);
        let cycle = || {
            let turns = std::iter::repeat_with(|| drop(black_box(take())));
            turns.take_while(|()| !stop.load(Relaxed)).count() as u64
        };
        let began = Instant::now();
        let operations = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..threads).map(|_| scope.spawn(cycle)).collect();
            std::thread::sleep(length);
            stop.store(true, Relaxed);
            threads.into_iter().map(|t| t.join().unwrap()).sum()
        });
        finished(operations, began)
    }
}

fn finished(operations: u64, began: Instant) -> Round {
    Round {
        operations,
        elapsed: began.elapsed(),
        ..Round::default()
    }
}
