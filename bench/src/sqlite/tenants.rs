//! One database for each tenant, all in one process.

use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tempfile::TempDir;
use tokio::runtime::Runtime;

use super::pools::{Deadpool, Millpond, Pool, R2d2};
use super::{POINT, RANGE, ROUND, SIZE, database, id_for};
use crate::callers;
use crate::harness::{Bench, Round};

const AT_REST: &str = "500 pools, 10 s after a burst";
/// Set for the process that measures [`AT_REST`], whose heap no other case may have used.
const ALONE: &str = "MILLPOND_BENCH_ALONE";

pub fn run(bench: &mut Bench, runtime: &Runtime) {
    let _inside = runtime.enter();
    bench.case("point read over 50 pools, 64 tasks", ROUND, |case| {
        case.contender("millpond", spread::<Millpond>(runtime))
            .contender("deadpool-sqlite", spread::<Deadpool>(runtime))
            .contender("r2d2", spread::<R2d2>(runtime))
            .compare("millpond", &["deadpool-sqlite", "r2d2"], None);
    });
    if std::env::var_os(ALONE).is_some() {
        runtime.block_on(at_rest());
    } else if bench.includes(AT_REST) && !bench.options.json {
        let mut again = Command::new(std::env::current_exe().unwrap());
        again.args(["sqlite", "--only", AT_REST]).env(ALONE, "1");
        assert!(again.status().unwrap().success());
    }
}

async fn open<P: Pool>(count: usize) -> (TempDir, Vec<P>) {
    let ((folder, original), mut pools) = (database(), Vec::new());
    for tenant in 0..count {
        let path = folder.path().join(format!("{tenant}.db"));
        std::fs::copy(&original, &path).unwrap();
        pools.push(P::open(&path, SIZE).await);
    }
    (folder, pools)
}

fn spread<P: Pool>(runtime: &Runtime) -> impl FnMut(Duration) -> Round {
    let (folder, pools) = runtime.block_on(open::<P>(50));
    let pools = Arc::new(pools);
    move |length| {
        let _kept = &folder;
        callers::start(runtime, &pools, 64, length, |pools, turn| {
            let (pool, id) = (&pools[turn as usize * 31 % pools.len()], id_for(turn));
            Box::pin(async move { assert_eq!(pool.select(POINT.into(), id).await, 3 * id) })
        })()
    }
}

/// Every pool gets 20 range reads and 20 writes, all at the same moment.
async fn at_rest() {
    const POOLS: usize = 500;
    let before = status("VmRSS");
    let (_folder, pools) = open::<Millpond>(POOLS).await;
    let burst = |pool: &Millpond| {
        let pool = pool.clone();
        tokio::spawn(async move {
            let reads = (0..20).map(|turn| pool.select(RANGE.into(), id_for(turn)));
            tokio::join!(join_all(reads), join_all((0..20).map(|n| pool.insert(n))));
        })
    };
    for tenant in join_all(pools.iter().map(burst)).await {
        tenant.unwrap();
    }
    let busy = status("Threads");
    tokio::time::sleep(Duration::from_secs(10)).await;
    let (threads, each) = (status("Threads"), (status("VmRSS") - before) / POOLS);
    let verdict = if threads < 50 && each < 976 {
        "met"
    } else {
        "MISSED"
    };
    println!("sqlite: {AT_REST}");
    println!(
        "  millpond: {threads} threads ({busy} as the burst ended), {each} KiB resident a pool"
    );
    println!("  => under 50 threads and 1 MB a pool: {verdict}");
}

fn status(name: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").expect("this case needs Linux");
    let line = status.lines().find(|line| line.starts_with(name)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}
