//! Reads that queued together share a snapshot, and nothing else.

use std::collections::BTreeSet;
use std::mem;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use millpond_sqlite::rusqlite::{self, Connection};
use millpond_sqlite::{ErrorKind, Pool};
use parking_lot::Mutex;

use crate::support::*;

const COUNT: &str = "SELECT count(*) FROM t";
/// On a busy machine a snapshot may grow too old to be passed on, which would hide a fault.
const TRIES: i64 = 10;

async fn one_reader() -> Db {
    Db::with(|builder| builder.max_size(1)).await
}

/// Queues reads behind one that has the only reader.
async fn in_line<T>(db: &Db, queue: impl FnOnce() -> T) -> T {
    let pause = Pause::default();
    let first = start(db.read(pause.after(rows)));
    pause.reached.raised().await;
    let queued = queue();
    pause.resume.raise();
    first.await.unwrap();
    queued
}

/// Counts the rows, and then has an outsider commit one more.
fn count_and_add(db: &Db) -> impl Closure<i64> + use<> {
    let outsider = db.outsider();
    sql("PRAGMA synchronous = OFF")(&outsider).unwrap();
    let outsider = Arc::new(Mutex::new(outsider));
    move |c: &Connection| {
        let count = value(COUNT)(c)?;
        sql("INSERT INTO t VALUES (NULL)")(&outsider.lock())?;
        Ok(count)
    }
}

#[tokio::test]
async fn queued_reads_share_snapshots_but_not_for_long() {
    for (count, nap, snapshots) in [(200, 0, 1..150), (5, 6, 5..6)] {
        let db = one_reader().await;
        let read = count_and_add(&db);
        let read = move |c: &Connection| {
            std::thread::sleep(Duration::from_millis(nap));
            read(c)
        };
        let reads = (0..count).map(|_| start(db.read(read.clone())));
        let mut seen = BTreeSet::new();
        for read in in_line(&db, || reads.collect::<Vec<_>>()).await {
            seen.insert(read.await.unwrap());
        }
        assert!(snapshots.contains(&seen.len()), "{seen:?}");
    }
}

#[tokio::test]
async fn a_read_sees_what_was_committed_while_the_one_before_it_ran() {
    let db = one_reader().await;
    let add = count_and_add(&db);
    for _ in 0..TRIES {
        let (pool, add) = (Pool::clone(&db), add.clone());
        let first = db.read(move |c| Ok((add(c)?, start(pool.read(value::<i64>(COUNT))))));
        let (before, after) = first.await.unwrap();
        assert_eq!(after.await.unwrap(), before + 1);
    }
}

#[tokio::test]
async fn no_snapshot_is_kept_for_a_read_that_is_cancelled() {
    struct Cancel<T>(Mutex<Option<T>>);
    impl<T> Wake for Cancel<T> {
        fn wake(self: Arc<Self>) {
            self.0.lock().take();
        }
    }
    let db = one_reader().await;
    for n in 0..TRIES {
        db.write(insert(n)).await.unwrap();
        let first = in_line(&db, || {
            let (mut first, second) = (start(db.read(rows)), start(db.read(rows)));
            // The first answer comes when the second read has the reader, but no thread yet.
            let waker = Waker::from(Arc::new(Cancel(Mutex::new(Some(second)))));
            assert!((first.as_mut().poll(&mut Context::from_waker(&waker))).is_pending());
            first
        })
        .await;
        until("the reader is back", || db.holders().is_empty()).await;
        first.await.unwrap();
        let blocked = value::<bool>("PRAGMA wal_checkpoint(TRUNCATE)")(&db.outsider());
        assert_eq!(blocked, Ok(false));
    }
}

#[tokio::test]
async fn a_savepoint_is_not_passed_on() {
    let db = one_reader().await;
    let save = |c: &Connection| c.prepare_cached("SAVEPOINT s")?.execute([]);
    for _ in 0..TRIES {
        let queue = || (start(db.read(save)), start(db.read(sql("RELEASE s"))));
        let (saved, released) = in_line(&db, queue).await;
        saved.await.unwrap();
        fails(released.await, ErrorKind::Database, "no such savepoint");
    }
}

#[tokio::test]
async fn an_interrupt_is_not_passed_on_through_a_leaked_statement() {
    let db = one_reader().await;
    for _ in 0..TRIES {
        let own_future = Arc::new(Mutex::new(None::<Started<_>>));
        let future = Arc::clone(&own_future);
        let leak_and_cancel = move |c: &Connection| -> rusqlite::Result<()> {
            let mut statement = c.prepare("SELECT * FROM sqlite_schema")?;
            let mut rows = statement.query([])?;
            rows.next()?;
            mem::forget(rows);
            mem::forget(statement);
            future.lock().take();
            Ok(())
        };
        let next = in_line(&db, || {
            *own_future.lock() = Some(start(db.read(leak_and_cancel)));
            start(db.read(rows))
        });
        next.await.await.unwrap();
    }
}

#[tokio::test]
async fn without_a_log_no_read_inherits_a_lock() {
    let journal = sql("PRAGMA journal_mode = DELETE");
    let db = Db::with(|builder| builder.max_size(1).after_connect(move |c| journal(c))).await;
    let outsider = Arc::new(Mutex::new(db.outsider()));
    for n in 1..=TRIES {
        let writer = Arc::clone(&outsider);
        // A commit that the first read holds up turns away every read that needs a new lock.
        let hold_up = move |_: &Connection| {
            let writer = writer.lock();
            writer.busy_timeout(Duration::ZERO)?;
            sql("PRAGMA synchronous = OFF; BEGIN; INSERT INTO t VALUES (random())")(&writer)?;
            assert!(sql("COMMIT")(&writer).is_err());
            writer.busy_timeout(AGES)
        };
        let queue = || (start(db.read(hold_up)), start(db.read(value::<i64>(COUNT))));
        let (first, second) = in_line(&db, queue).await;
        first.await.unwrap();
        sql("COMMIT")(&outsider.lock()).unwrap();
        assert_eq!(second.await.unwrap(), n);
    }
}

#[tokio::test]
async fn the_snapshot_is_taken_when_the_read_begins() {
    let folder = tempfile::TempDir::new().unwrap();
    let db = Db::with(|b| b.after_connect(attach(&folder.path().join("more.db"), "more"))).await;
    db.write(sql("CREATE TABLE more.u (n)")).await.unwrap();
    let pause = Pause::default();
    let wait = pause.after(|_: &Connection| Ok(()));
    let both = value::<i64>("SELECT (SELECT count(*) FROM t) + (SELECT count(*) FROM u)");
    let read = start(db.read(move |c| wait(c).and_then(|()| both(c))));
    pause.reached.raised().await;
    let write = sql("INSERT INTO t VALUES (1); INSERT INTO u VALUES (1)");
    db.write(write).await.unwrap();
    pause.resume.raise();
    assert_eq!(read.await.unwrap(), 0);
}

#[tokio::test]
async fn the_first_call_after_a_migration_gets_the_new_column_names() {
    let folder = tempfile::TempDir::new().unwrap();
    let other = folder.path().join("other.db");
    sql("CREATE TABLE u (n)")(&Connection::open(&other).unwrap()).unwrap();
    let db = Db::with(|builder| builder.max_size(1).after_connect(attach(&other, "other"))).await;
    for (file, table) in [(&db.path, "t"), (&other, "u")] {
        let column = move |c: &Connection| {
            let select = format!("SELECT * FROM {table}");
            let cached = c.prepare_cached(&select)?.column_name(0)?.to_owned();
            assert_eq!(c.prepare(&select)?.column_name(0)?, cached);
            Ok(cached)
        };
        let rename = move |c: &Connection, from: &str, to: &str| {
            c.execute_batch(&format!("ALTER TABLE {table} RENAME {from} TO {to}"))
        };
        let outsider = || Connection::open(file).unwrap();
        db.read(column).await.and(db.write(column).await).unwrap();
        rename(&outsider(), "n", "a").unwrap();
        assert_eq!(db.read(column).await.unwrap(), "a");
        assert_eq!(db.write(column).await.unwrap(), "a");
        let after = db.joining(column).await;
        let queue = || {
            (
                start(db.write(move |tx| rename(tx, "a", "b"))),
                start(after),
            )
        };
        let (renamed, after) = together(&db, queue).await;
        assert_eq!(renamed.await.and(after.await).unwrap(), "b");
        rename(&outsider(), "b", "n").unwrap();
        let mut lease = db.acquire().await.unwrap();
        assert_eq!(lease.run(move |c| column(c)).await.unwrap(), "n");
    }
}

#[tokio::test]
async fn no_read_inherits_a_lock_on_an_attached_file_without_a_log() {
    let folder = tempfile::TempDir::new().unwrap();
    let other = folder.path().join("other.db");
    let attach = format!(
        "PRAGMA journal_mode = WAL; ATTACH '{}' AS other",
        other.display()
    );
    let attach = move |c: &mut Connection| c.execute_batch(&attach);
    sql("CREATE TABLE u (n)")(&Connection::open(&other).unwrap()).unwrap();
    let db = Db::with(|builder| builder.max_size(1).after_connect(attach)).await;
    for _ in 0..TRIES {
        let outsider = Connection::open(&other).unwrap();
        let write_outside = move |_: &Connection| sql("INSERT INTO u VALUES (1)")(&outsider);
        let look = sql("SELECT * FROM u");
        let queue = || (start(db.read(look)), start(db.read(write_outside)));
        let (first, second) = in_line(&db, queue).await;
        first.await.and(second.await).unwrap();
    }
}

/// It would work in a new snapshot, and fail in one that a neighbour has read from.
#[tokio::test]
async fn a_checkpoint_belongs_on_a_lease() {
    let db = one_reader().await;
    let checkpoint = sql("PRAGMA wal_checkpoint");
    let queue = || (start(db.read(rows)), start(db.read(checkpoint.clone())));
    let (first, second) = in_line(&db, queue).await;
    first.await.unwrap();
    fails(second.await, ErrorKind::Misuse, "lease");
    fails(
        db.read(checkpoint.clone()).await,
        ErrorKind::Misuse,
        "lease",
    );
    let mut lease = db.acquire().await.unwrap();
    lease.run(move |c| checkpoint(c)).await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_idle_reader_keeps_no_snapshot_while_others_stay_busy() {
    let db = Db::with(|builder| builder.max_size(64)).await;
    let point_reads = |db: Pool| async move { while db.read(sql("SELECT 1")).await.is_ok() {} };
    let load: Vec<_> = (0..2000)
        .map(|_| tokio::spawn(point_reads(db.clone())))
        .collect();
    let outsider = db.outsider();
    for n in 0..TRIES {
        // These open more readers, which then lie below those that serve the quick reads.
        let together = Arc::new(std::sync::Barrier::new(6));
        let meet = move |_: &Connection| Ok(together.wait());
        let slow = (0..6).map(|_| db.read(meet.clone()));
        futures_util::future::try_join_all(slow).await.unwrap();
        db.write(insert(n)).await.unwrap();
        let is_folded =
            |row: &rusqlite::Row<'_>| Ok(row.get::<_, i64>(1)? == row.get::<_, i64>(2)?);
        let folds = || {
            outsider
                .query_row("PRAGMA wal_checkpoint", [], is_folded)
                .unwrap()
        };
        until("the old snapshots have ended", folds).await;
    }
    load.iter().for_each(|task| task.abort());
}
