//! When a closure runs again, and when it must not.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use millpond_sqlite::rusqlite::functions::FunctionFlags;
use millpond_sqlite::rusqlite::{self, Connection, DropBehavior, Transaction};
use millpond_sqlite::{ErrorKind, Result};
use parking_lot::Mutex;

use crate::support::*;

/// Runs `neighbour` after an insert of 1 in the same transaction. Returns its result, and how often
/// each ran. `meanwhile` may drop its future.
async fn after_insert(
    neighbour: impl Closure<()>,
    meanwhile: impl AsyncFn(&Db, Started<Result<()>>) -> Option<Result<()>>,
) -> (Option<Result<()>>, [usize; 2], Vec<i64>) {
    // A busy machine may end the batch after its first write.
    for _ in 0..100 {
        let db = Db::new().await;
        let late = "CREATE TABLE late (n REFERENCES t (n) DEFERRABLE INITIALLY DEFERRED);
            PRAGMA foreign_keys = OFF; INSERT INTO late VALUES (7), (7)";
        db.outsider().execute_batch(late).unwrap();
        let (runs, began) = ([(); 2].map(|()| Runs::default()), Signal::default());
        let seen = Arc::new(Mutex::new((db.outsider(), None)));
        let (looks, begins, neighbour) = (Arc::clone(&seen), began.clone(), neighbour.clone());
        let second = runs[1].count(move |tx: &Connection| {
            let (outsider, shared) = &mut *looks.lock();
            shared.get_or_insert(rows(outsider)?.is_empty());
            begins.raise();
            neighbour(tx)
        });
        let (first, second) = (
            db.joining(runs[0].count(insert(1))).await,
            db.joining(second).await,
        );
        let (first, second) = together(&db, || (start(first), start(second))).await;
        began.raised().await;
        let result = meanwhile(&db, second).await;
        first.await.unwrap();
        let stored = db.write(rows).await.unwrap();
        if seen.lock().1 == Some(true) {
            return (result, runs.map(|runs| runs.get()), stored);
        }
    }
    panic!("two queued writes never shared a batch");
}

async fn finish(_: &Db, write: Started<Result<()>>) -> Option<Result<()>> {
    Some(write.await)
}

async fn cancel(_: &Db, _: Started<Result<()>>) -> Option<Result<()>> {
    None
}

#[tokio::test]
async fn nothing_runs_again_for_a_neighbour_that_is_slow_or_changes_its_connection() {
    type Neighbour = fn(&Connection) -> rusqlite::Result<()>;
    let neighbours: [Neighbour; 10] = [
        |c| {
            std::thread::sleep(Duration::from_millis(300));
            c.execute_batch(&format!("DELETE FROM t WHERE n > ({LONG})"))
        },
        |c| c.execute_batch("CREATE TEMP TABLE scratch (n)"),
        |c| c.execute_batch("CREATE INDEX backwards ON t (n DESC)"),
        |c| c.execute_batch("ANALYZE"),
        |c| c.execute_batch("ALTER TABLE t RENAME TO u; ALTER TABLE u RENAME TO t"),
        |c| c.execute_batch("CREATE VIRTUAL TABLE words USING fts5(w)"),
        |c| c.execute_batch("PRAGMA defer_foreign_keys = ON"),
        |c| c.execute_batch("ATTACH ':memory:' AS other"),
        |c| c.create_scalar_function("lower", -1, FunctionFlags::default(), |_| Ok(7)),
        |c| c.execute_batch("SAVEPOINT mine; CREATE TABLE u (n); ROLLBACK TO mine"),
    ];
    for (n, neighbour) in neighbours.into_iter().enumerate() {
        for succeeds in [true, false] {
            let ends = move |tx: &Connection| {
                neighbour(tx)?;
                insert(if succeeds { 2 } else { 1 })(tx)
            };
            let (result, runs, stored) = after_insert(ends, finish).await;
            assert_eq!((result.unwrap().is_ok(), runs), (succeeds, [1, 1]), "{n}");
            assert!(stored.into_iter().eq(1..=1 + i64::from(succeeds)), "{n}");
        }
    }
}

#[tokio::test]
async fn a_neighbour_that_the_commit_refuses_fails_alone() {
    let deferred = sql(
        "CREATE TABLE child (n REFERENCES t (n)); PRAGMA defer_foreign_keys = ON;
         INSERT INTO t VALUES (2); INSERT INTO child VALUES (9)",
    );
    let (result, runs, stored) = after_insert(deferred, finish).await;
    fails(result.unwrap(), ErrorKind::Database, "FOREIGN KEY");
    assert_eq!((runs, stored), ([1, 1], vec![1]));

    let unfinished = |tx: &Connection| {
        let mut statement = tx.prepare_cached("INSERT INTO t VALUES (8), (9) RETURNING n")?;
        let mut rows = statement.query([])?;
        rows.next()?;
        mem::forget(rows);
        Ok(())
    };
    let (result, runs, stored) = after_insert(unfinished, finish).await;
    fails(result.unwrap(), ErrorKind::Database, "in progress");
    assert_eq!((runs, stored), ([1, 1], vec![1]));

    let open_blob = |tx: &Connection| {
        tx.execute_batch("CREATE TABLE files (data); INSERT INTO files VALUES (x'00')")?;
        tx.blob_open("main", "files", "data", 1, false)
            .map(mem::forget)
    };
    let (result, runs, _) = after_insert(open_blob, finish).await;
    fails(result.unwrap(), ErrorKind::Database, "in progress");
    assert_eq!(runs, [1, 1]);
    let (result, runs, _) = after_insert(sql("ATTACH '/no/such/file' AS other"), finish).await;
    assert!(result.unwrap().is_err() && runs == [1, 1]);

    // Whether SQLite accepts this depends on its version.
    let adopts = sql("INSERT INTO late VALUES (7); INSERT INTO t VALUES (7)");
    assert_eq!(after_insert(adopts, finish).await.1, [1, 1]);
}

#[tokio::test]
async fn a_cancelled_neighbour_is_undone_alone_if_its_statement_ends_or_only_reads() {
    let nap = |tx: &Connection| {
        let flags = FunctionFlags::default();
        tx.create_scalar_function("nap", 0, flags, |_| {
            std::thread::sleep(Duration::from_millis(100));
            Ok(true)
        })?;
        tx.execute_batch(&format!("INSERT INTO t SELECT ({LONG}) WHERE nap()"))?;
        value::<i64>(ENDLESS)(tx).map(drop)
    };
    let reads = |tx: &Connection| insert(2)(tx).and_then(|()| value::<i64>(ENDLESS)(tx).map(drop));
    let later = async |_: &Db, _write| {
        tokio::time::sleep(Duration::from_millis(20)).await;
        None
    };
    for (_, runs, stored) in [
        after_insert(nap, later).await,
        after_insert(reads, later).await,
    ] {
        assert_eq!((runs, stored), ([1, 1], vec![1]));
    }
}

#[tokio::test]
async fn only_a_rollback_by_sqlite_runs_a_closure_again() {
    let (result, runs, stored) =
        after_insert(sql("INSERT OR ROLLBACK INTO t VALUES (1)"), finish).await;
    fails(result.unwrap(), ErrorKind::Database, "UNIQUE");
    assert_eq!((runs, stored), ([2, 2], vec![1]));

    let running = Signal::default();
    let signal = running.clone();
    let endless = move |tx: &Connection| {
        let signal = std::panic::AssertUnwindSafe(signal.clone());
        tx.create_scalar_function("announce", 0, FunctionFlags::default(), move |_| {
            signal.raise();
            Ok(true)
        })?;
        tx.execute_batch(&format!(
            "INSERT INTO t SELECT ({ENDLESS}) WHERE announce()"
        ))
    };
    let once_running = async |db: &Db, write| {
        running.raised().await;
        cancel(db, write).await
    };
    let (_, runs, stored) = after_insert(endless, once_running).await;
    assert_eq!((runs, stored), ([2, 1], vec![1]));
}

#[tokio::test]
async fn a_write_dropped_after_its_closure_has_returned_costs_its_neighbour_no_rerun() {
    let db = Db::new().await;
    let (pause, runs) = (Pause::default(), Runs::default());
    let second = db.joining(runs.count(pause.after(rows))).await;
    let (first, second) = together(&db, || (start(db.write(insert(1))), start(second))).await;
    pause.reached.raised().await;
    drop(first);
    pause.resume.raise();
    assert_eq!(
        (second.await.unwrap(), db.stored(), runs.get()),
        (vec![1], vec![1], 1)
    );
}

#[tokio::test]
async fn write_once_drains_a_buffer_between_neighbours_that_roll_back() {
    let db = Db::new().await;
    db.write(insert(0)).await.unwrap();
    let (sender, buffer) = std::sync::mpsc::channel();
    (1..=100).for_each(|n| sender.send(n).unwrap());
    let spoil = || db.joining(sql("INSERT OR ROLLBACK INTO t VALUES (0)"));
    let (before, after) = (spoil().await, spoil().await);
    let drain = db.write_once(move |tx| buffer.try_iter().try_for_each(|n| insert(n)(tx)));
    let queue = || {
        [
            start(db.write(insert(101))),
            start(before),
            start(drain),
            start(after),
        ]
    };
    let [first, before, drain, after] = together(&db, queue).await;
    first.await.and(drain.await).unwrap();
    assert!(before.await.is_err() && after.await.is_err());
    assert!(db.stored().into_iter().eq(0..=101));
}

#[tokio::test]
async fn write_once_lends_a_transaction_that_only_the_pool_ends() {
    fn library(tx: &mut Transaction<'_>) -> rusqlite::Result<()> {
        insert(1)(tx)?;
        insert(2)(&*tx.savepoint()?)?;
        let kept = tx.savepoint()?;
        insert(3)(&kept)?;
        kept.commit()
    }
    let db = Db::new().await;
    db.write_once(library).await.unwrap();
    let failed = db.write_once(|tx| {
        tx.set_drop_behavior(DropBehavior::Commit);
        insert(4)(tx).and_then(|()| insert(1)(tx))
    });
    fails(failed.await, ErrorKind::Database, "UNIQUE");
    let ends = db.write_once(|tx| tx.execute_batch("INSERT INTO t VALUES (5); COMMIT"));
    fails(
        ends.await,
        ErrorKind::Misuse,
        "end the transaction themselves",
    );
    let begins = db.write_once(|tx| tx.execute_batch("BEGIN"));
    fails(
        begins.await,
        ErrorKind::Misuse,
        "end the transaction themselves",
    );
    let panics = db.write_once::<(), _>(|tx| panic!("boom at {:?}", insert(6)(tx)));
    fails(panics.await, ErrorKind::Panic, "boom at Ok");
    assert_eq!(db.stored(), [1, 3]);
}
