//! Pools share their threads, and the blocking forms work on anybody's.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures_util::future::{join_all, try_join_all};
use millpond_sqlite::rusqlite::Connection;
use millpond_sqlite::{ErrorKind, Pool, Result};
use rayon::prelude::*;
use tempfile::TempDir;

use crate::processes::{OtherProcess, as_child};
use crate::support::*;

fn entries(folder: &str) -> usize {
    std::fs::read_dir(folder).unwrap().count()
}

#[tokio::test]
async fn idle_pools_hold_no_thread_and_no_spare_connection() {
    const POOLS: usize = 40;
    let Some(folder) = as_child() else {
        let folder = TempDir::new().unwrap();
        return assert!(OtherProcess::start(folder.path(), "").succeeds());
    };
    let threads = entries("/proc/self/task");
    let open = |n| Pool::open(folder.join(format!("{n}.db")));
    let pools = try_join_all((0..POOLS).map(open)).await.unwrap();
    let logs = || {
        let files = std::fs::read_dir("/proc/self/fd").unwrap();
        let names = files.filter_map(|file| file.ok()?.path().read_link().ok());
        names
            .filter(|name| name.extension() == Some("db-wal".as_ref()))
            .count()
    };
    let all_running = Arc::new(std::sync::Barrier::new(3 * POOLS));
    let reads = pools.iter().flat_map(|pool| [pool; 3]).map(|pool| {
        let all_running = Arc::clone(&all_running);
        pool.read(move |_| Ok(all_running.wait()))
    });
    try_join_all(reads).await.unwrap();
    try_join_all(pools.iter().map(|pool| pool.write(sql(TABLE))))
        .await
        .unwrap();
    assert!(logs() > 2 * POOLS);
    // The one that is left keeps the time for all pools.
    let is_idle = || entries("/proc/self/task") == threads + 1 && logs() == 2 * POOLS;
    until("the pools are idle", is_idle).await;
    try_join_all(pools.iter().map(|pool| pool.read(rows)))
        .await
        .unwrap();
}

#[tokio::test]
async fn slow_closures_hold_up_no_other_pool() {
    let (pause, mut slow, mut pools) = (Pause::default(), Vec::new(), Vec::new());
    for _ in 0..8 {
        let db = Db::new().await;
        slow.push(start(db.write(pause.after(rows))));
        slow.extend((0..12).map(|_| start(db.read(pause.after(rows)))));
        pools.push(db);
    }
    let other = Db::new().await;
    other.write(insert(1)).await.unwrap();
    assert_eq!(other.read(rows).await.unwrap(), [1]);
    other.close(AGES).await.unwrap();
    pause.resume.raise();
    try_join_all(slow).await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_more_readers_are_open_than_max_size() {
    struct Counted(Arc<AtomicUsize>);
    impl Drop for Counted {
        fn drop(&mut self) {
            self.0.fetch_sub(1, SeqCst);
        }
    }
    let (open, most) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let (counts, peak) = (Arc::clone(&open), Arc::clone(&most));
    let count = move |c: &mut Connection| {
        peak.fetch_max(counts.fetch_add(1, SeqCst) + 1, SeqCst);
        let counted = Counted(Arc::clone(&counts));
        c.create_collation("counted", move |a, b| (&counted, a.cmp(b)).1)
    };
    let db = Db::with(|builder| builder.min_size(2).max_size(3).after_connect(count)).await;
    let caller = async |task: usize| {
        for round in 0..40 {
            let read = move |c: &Connection| {
                std::thread::sleep(std::time::Duration::from_micros(500));
                c.execute_batch(if (task + round).is_multiple_of(5) {
                    "PRAGMA cache_size = 9"
                } else {
                    ""
                })
            };
            db.read(read).await.unwrap();
            if (task, round % 2) == (0, 0) {
                db.retire_all();
            }
        }
    };
    join_all((0..8).map(caller)).await;
    db.close(AGES).await.unwrap();
    // One of them is the writer.
    assert_eq!((most.load(SeqCst), open.load(SeqCst)), (4, 0));
}

#[tokio::test]
async fn without_descriptors_reads_take_turns_and_a_new_pool_names_the_cause() {
    let Some(path) = as_child() else {
        let folder = TempDir::new().unwrap();
        return assert!(
            OtherProcess::start(&folder.path().join("a.db"), "ulimit -n 64").succeeds()
        );
    };
    let db = Pool::open(&path).await.unwrap();
    let _all: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    let nap = |_: &Connection| {
        std::thread::sleep(AGES / 1000);
        Ok(())
    };
    try_join_all((0..4).map(|_| db.read(nap))).await.unwrap();
    let other = Pool::builder(path.with_extension("other")).outage_grace(AGES / 1000);
    fails(
        other.open().await,
        ErrorKind::Unavailable,
        "Too many open files",
    );
}

fn every_blocking_form(db: &Pool, n: i64) -> Result<()> {
    db.write_blocking(insert(n))?;
    db.write_once_blocking(move |tx| insert(n + 1000)(tx))?;
    db.acquire_blocking()?
        .run_blocking(|c| insert(n + 2000)(c))?;
    let stored = db.read_blocking(rows)?;
    assert!(
        [0, 1000, 2000]
            .iter()
            .all(|more| stored.contains(&(n + more)))
    );
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_blocking_forms_work_wherever_blocking_is_allowed() {
    let (db, other) = (
        Db::with(|builder| builder.max_size(2)).await,
        Db::new().await,
    );
    let rayon = rayon::ThreadPoolBuilder::new()
        .num_threads(8)
        .build()
        .unwrap();
    let runtime = tokio::runtime::Handle::current();
    let on_rayon = |n: i64| {
        let _inside = (n % 2 == 0).then(|| runtime.enter());
        every_blocking_form(&db, n)
    };
    rayon
        .install(|| (0..40).into_par_iter().try_for_each(on_rayon))
        .unwrap();
    // A thread that waits in rayon takes up other jobs.
    let (alone, (sender, read)) = (
        rayon::ThreadPoolBuilder::new()
            .num_threads(1)
            .build()
            .unwrap(),
        std::sync::mpsc::channel(),
    );
    alone.install(|| {
        let pool = Pool::clone(&db);
        rayon::spawn(move || sender.send(pool.read_blocking(rows)).unwrap());
        db.write_blocking(|_| Ok(rayon::yield_now())).unwrap();
    });
    read.recv().unwrap().unwrap();
    tokio::task::block_in_place(|| every_blocking_form(&db, 40)).unwrap();
    let job = |n| {
        let pool = Pool::clone(&db);
        move || every_blocking_form(&pool, n)
    };
    tokio::task::spawn_blocking(job(41)).await.unwrap().unwrap();
    let (in_read, in_write, in_blocking) = (job(42), job(43), job(44));
    // Its writer is certainly free, so the closure runs on the caller's thread.
    let outer = Pool::open(":memory:").await.unwrap();
    other.try_read(move |_| in_read()).await.unwrap();
    other.try_write(move |_| in_write()).await.unwrap();
    let nested = move || outer.try_write_blocking(move |_| in_blocking());
    tokio::task::spawn_blocking(nested).await.unwrap().unwrap();
    assert_eq!(db.stored().len(), 3 * 45);
}
