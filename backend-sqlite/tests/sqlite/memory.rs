//! `:memory:` is one database for the life of its pool.

use std::time::Duration;

use millpond_sqlite::rusqlite::{Connection, MAIN_DB};
use millpond_sqlite::{ErrorKind, Pool};

use crate::support::*;

#[tokio::test]
async fn the_data_outlives_every_connection() {
    let brief = Duration::from_millis(50);
    let pool = Pool::builder(":memory:").min_size(0);
    let pool = pool
        .idle_timeout(brief)
        .max_lifetime(brief)
        .open()
        .await
        .unwrap();
    pool.write(sql(TABLE)).await.unwrap();
    pool.write(insert(1)).await.unwrap();
    until("all are closed", || pool.stats().connections.total() == 0).await;
    fails(
        pool.write::<(), _>(|_| panic!("boom")).await,
        ErrorKind::Panic,
        "boom",
    );
    assert_eq!(pool.read(rows).await.unwrap(), [1]);
}

#[tokio::test]
async fn each_pool_has_its_own() {
    let first = Pool::open(":memory:").await.unwrap();
    let second = Pool::open("sqlite::memory:").await.unwrap();
    first.write(sql(TABLE)).await.unwrap();
    fails(
        second.read(rows).await,
        ErrorKind::Database,
        "no such table",
    );
}

#[tokio::test]
async fn a_read_during_a_write_waits_for_its_commit() {
    let pool = Pool::open(":memory:").await.unwrap();
    pool.write(sql(TABLE)).await.unwrap();
    let pause = Pause::default();
    let write = start(pool.write(pause.after(insert(1))));
    pause.reached.raised().await;
    let read = start(pool.read(rows));
    pause.resume.raise();
    assert_eq!(write.await.and(read.await).unwrap(), [1]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn readers_and_writers_never_lock_each_other_out() {
    let pool = Pool::open(":memory:").await.unwrap();
    pool.write(sql(TABLE)).await.unwrap();
    let caller = async |pool: Pool, task: i64| {
        for n in task * 50..(task + 1) * 50 {
            pool.write(insert(n)).await.unwrap();
            assert!(pool.read(rows).await.unwrap().contains(&n));
        }
    };
    let callers: Vec<_> = (0..16)
        .map(|task| tokio::spawn(caller(pool.clone(), task)))
        .collect();
    for caller in callers {
        caller.await.unwrap();
    }
    assert!(pool.read(rows).await.unwrap().into_iter().eq(0..800));
}

#[cfg(unix)]
#[tokio::test]
async fn a_copy_to_a_file_reaches_the_disk_or_is_refused() {
    let folder = tempfile::TempDir::new().unwrap();
    let copy = folder.path().join("copy.db").display().to_string();
    let pool = Pool::open(":memory:").await.unwrap();
    let mut lease = pool.acquire().await.unwrap();
    let mut run = async |text: String| lease.run(move |c| c.execute_batch(&text)).await;
    run(format!(
        "{TABLE}; INSERT INTO t VALUES (1); VACUUM; ATTACH ':memory:' AS spare"
    ))
    .await
    .unwrap();
    for lost in [
        "VACUUM INTO '@'",
        "ATTACH '@' AS disk",
        "ATTACH '' || '@' AS disk",
    ] {
        fails(
            run(lost.replace('@', &copy)).await,
            ErrorKind::Misuse,
            "?vfs=unix",
        );
    }
    run(format!("VACUUM INTO 'file:{copy}?vfs=unix'"))
        .await
        .unwrap();
    assert_eq!(
        Pool::open(copy).await.unwrap().read(rows).await.unwrap(),
        [1]
    );
}

#[tokio::test]
async fn a_wal_file_can_be_restored_and_is_usable_at_once() {
    let file = Db::new().await;
    file.write(insert(1)).await.unwrap();
    let (pool, path) = (Pool::open(":memory:").await.unwrap(), file.path.clone());
    let mut lease = pool.acquire().await.unwrap();
    let restore = move |c: &mut Connection| {
        c.restore(MAIN_DB, path, None::<fn(_)>)?;
        insert(2)(c)
    };
    lease.run(restore).await.unwrap();
    assert_eq!(pool.read(rows).await.unwrap(), [1, 2]);
    drop(lease);
    pool.write(insert(3)).await.unwrap();
    assert_eq!(
        pool.read(value::<String>("PRAGMA integrity_check"))
            .await
            .unwrap(),
        "ok"
    );
}

#[tokio::test]
async fn a_lease_dropped_in_a_transaction_frees_the_reads_that_are_opening() {
    let opening = Signal::default();
    let (signal, opened) = (opening.clone(), Runs::default());
    let count = opened.count(|_: &Connection| Ok(()));
    let announce = move |c: &mut Connection| {
        count(c)?;
        // The writer and the first reader open with the pool.
        (opened.get() > 2).then(|| signal.raise());
        Ok(())
    };
    let pool = Pool::builder(":memory:")
        .connect_timeout(10 * AGES)
        .acquire_timeout(10 * AGES);
    let pool = pool.after_connect(announce).open().await.unwrap();
    pool.write(sql(TABLE)).await.unwrap();
    let mut lease = pool.acquire().await.unwrap();
    lease
        .run(|c| c.execute_batch("BEGIN; INSERT INTO t VALUES (1)"))
        .await
        .unwrap();
    let reads = [(); 3].map(|()| start(pool.read(rows)));
    opening.raised().await;
    drop(lease);
    for read in reads {
        assert_eq!(
            tokio::time::timeout(AGES, read).await.unwrap().unwrap(),
            [0; 0]
        );
    }
}
