//! Writes that share a commit.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::FutureExt;
use millpond_sqlite::rusqlite::{self, Connection, ffi};
use millpond_sqlite::{ErrorKind, Pool, Result};
use parking_lot::Mutex;

use crate::support::*;

/// Runs `middle` between an insert of 1 and an insert of 3, which must both succeed.
async fn between_neighbours<T: Send + 'static>(db: &Db, middle: impl Closure<T>) -> Result<T> {
    let middle = db.joining(middle).await;
    let queue = || {
        (
            start(db.write(insert(1))),
            start(middle),
            start(db.write(insert(3))),
        )
    };
    let (first, middle, last) = together(db, queue).await;
    first.await.unwrap();
    last.await.unwrap();
    middle.await
}

/// The sizes of the batches that `count` queued writes fall into, each of which also does `work`.
async fn batch_sizes(db: Db, count: usize, work: fn()) -> Vec<usize> {
    let outsider = Arc::new(Mutex::new(db.outsider()));
    let write = move |tx: &Connection| {
        work();
        tx.execute("INSERT INTO t VALUES (NULL)", [])?;
        value::<i64>("SELECT count(*) FROM t")(&outsider.lock())
    };
    let queue = || {
        (0..count)
            .map(|_| start(db.write(write.clone())))
            .collect::<Vec<_>>()
    };
    let mut committed = BTreeSet::from([count]);
    for (n, write) in together(&db, queue).await.into_iter().enumerate() {
        committed.insert(write.await.unwrap() as usize);
        if n == 0 {
            assert!(value::<bool>("SELECT count(*) > 0 FROM t")(&db.outsider()).unwrap());
        }
    }
    let ends = committed.iter().skip(1);
    ends.zip(&committed)
        .map(|(end, start)| end - start)
        .collect()
}

#[tokio::test]
async fn queued_writes_share_commits() {
    for key in ["", "DEFERRABLE INITIALLY DEFERRED"] {
        let db = Db::new().await;
        let child = format!("CREATE TABLE child (n REFERENCES t (n) {key})");
        db.outsider().execute_batch(&child).unwrap();
        let sizes = batch_sizes(db, 500, || ()).await;
        assert!(sizes.len() < 100, "{sizes:?}");
    }
}

#[tokio::test]
async fn a_batch_is_bounded_in_time() {
    let sizes = batch_sizes(Db::new().await, 20, || {
        std::thread::sleep(std::time::Duration::from_millis(4))
    })
    .await;
    assert!(sizes.iter().all(|&size| size <= 3), "{sizes:?}");
}

#[tokio::test]
async fn a_failed_write_takes_only_its_own_work_with_it() {
    let db = Db::new().await;
    let failed = between_neighbours(
        &db,
        sql("INSERT INTO t VALUES (2); INSERT INTO t VALUES (1)"),
    );
    let error = fails(failed.await, ErrorKind::Database, "UNIQUE");
    assert!(error.driver().is_some());
    assert_eq!(db.stored(), [1, 3]);
}

#[tokio::test]
async fn nothing_escapes_a_transaction_that_sqlite_has_rolled_back() {
    let db = Db::new().await;
    let cached = |tx: &Connection, n| tx.prepare_cached("INSERT INTO t VALUES (?)")?.execute([n]);
    let careless = move |tx: &Connection| {
        cached(tx, 20)?;
        let _ = tx.execute("INSERT OR ROLLBACK INTO t VALUES (1)", []);
        let _ = tx.execute("INSERT INTO t VALUES (21)", []);
        let _ = tx.execute_batch("SAVEPOINT s; INSERT INTO t VALUES (22); RELEASE s");
        cached(tx, 23)
    };
    fails(
        between_neighbours(&db, careless).await,
        ErrorKind::RolledBack,
        "ignored",
    );
    assert_eq!(db.stored(), [1, 3]);
    db.write(sql("DELETE FROM t")).await.unwrap();
    db.write(careless).await.unwrap();
    assert_eq!(db.stored(), [1, 20, 21, 22, 23]);
}

#[tokio::test]
async fn a_closure_cannot_end_the_transaction_or_touch_the_pools_savepoint() {
    for statement in [
        "COMMIT",
        "END",
        "ROLLBACK",
        "BEGIN",
        "RELEASE Millpond_Write",
        "ROLLBACK TO millpond_write",
        "PRAGMA journal_mode = OFF",
    ] {
        let db = Db::new().await;
        let ignores_refusal = move |tx: &Connection| {
            let _ = tx.prepare_cached(statement).and_then(|mut s| s.execute([]));
            insert(2)(tx)
        };
        fails(
            between_neighbours(&db, ignores_refusal).await,
            ErrorKind::Misuse,
            "`",
        );
        assert_eq!(db.stored(), [1, 3], "{statement}");
    }
}

#[tokio::test]
async fn a_savepoint_left_open_is_no_neighbours_to_roll_back() {
    let db = Db::new().await;
    let (first, second) = together(&db, || {
        let first = start(db.write(sql("SAVEPOINT s; INSERT INTO t VALUES (1)")));
        (first, start(db.write(sql("ROLLBACK TO s"))))
    })
    .await;
    first.await.unwrap();
    fails(second.await, ErrorKind::Database, "no such savepoint");
    assert_eq!(db.stored(), [1]);
}

#[tokio::test]
async fn a_neighbour_neither_mends_nor_suffers_a_deferred_foreign_key() {
    let db = Db::new().await;
    let child = "CREATE TABLE child (n REFERENCES t (n) DEFERRABLE INITIALLY DEFERRED)";
    db.write(sql(child)).await.unwrap();
    let orphan = between_neighbours(&db, sql("INSERT INTO child VALUES (3)")).await;
    let error = fails(orphan, ErrorKind::Database, "FOREIGN KEY");
    let code = error.driver().and_then(rusqlite::Error::sqlite_error);
    assert_eq!(
        code,
        Some(&ffi::Error::new(ffi::SQLITE_CONSTRAINT_FOREIGNKEY))
    );
    let in_time = sql("INSERT INTO child VALUES (4); INSERT INTO t VALUES (4)");
    db.write(in_time).await.unwrap();
    assert_eq!(db.stored(), [1, 3, 4]);
}

#[tokio::test]
async fn adopting_old_orphans_hides_no_neighbours_violation() {
    const ORPHANS: &str = "CREATE TABLE {}.parent (n UNIQUE);
        CREATE TABLE {}.child (n REFERENCES parent (n) deferrable initially deferred);
        INSERT INTO child VALUES (7)";
    for (in_memory, schema) in [(false, "main"), (false, "other"), (true, "main")] {
        let folder = tempfile::TempDir::new().unwrap();
        let [file, other] = ["a.db", "b.db"].map(|name| folder.path().join(name));
        let mut builder = Pool::builder(if in_memory { ":memory:".into() } else { file });
        if schema == "other" {
            let other = other.to_str().unwrap().to_owned();
            builder =
                builder.after_connect(move |c| c.execute("ATTACH ? AS other", [&other]).map(drop));
        }
        let db = builder.open().await.unwrap();
        let orphans = format!(
            "PRAGMA foreign_keys = OFF; {}",
            ORPHANS.replace("{}", schema)
        );
        if schema == "other" {
            // The writer is open already, and has to notice the new key.
            let orphans = orphans.replace("other.", "");
            Connection::open(other)
                .unwrap()
                .execute_batch(&orphans)
                .unwrap();
        } else {
            let mut lease = db.acquire().await.unwrap();
            lease.run(move |c| c.execute_batch(&orphans)).await.unwrap();
        }
        // SQLite counts one violation and then two adoptions. Only its later versions refuse that.
        let adopts = sql("INSERT INTO child VALUES (7); INSERT INTO parent VALUES (7)");
        let writes = [
            sql("SELECT 1"),
            adopts,
            sql("INSERT INTO child VALUES (8)"),
            sql("INSERT INTO child VALUES (9); INSERT INTO parent VALUES (9)"),
        ];
        let writes = writes.map(|write| db.write(write));
        let [first, adopts, violates, good] = together(&db, || writes.map(start)).await;
        fails(violates.await, ErrorKind::Database, "FOREIGN KEY");
        let expected = adopts.await.map_or("7,9", |()| "7,7,9");
        first.await.and(good.await).unwrap();
        let children = db.read(value::<String>("SELECT group_concat(n) FROM child"));
        assert_eq!(children.await.unwrap(), expected);
    }
}

#[tokio::test]
async fn the_last_rowid_is_never_a_neighbours() {
    let db = Db::new().await;
    let ignored = |tx: &Connection| {
        tx.execute("INSERT OR IGNORE INTO t VALUES (1)", [])?;
        Ok(tx.last_insert_rowid())
    };
    assert_eq!(between_neighbours(&db, ignored).await.unwrap(), 0);
}

#[tokio::test]
async fn an_endless_write_does_not_hold_back_those_before_it() {
    let db = Db::new().await;
    let queue = || {
        (
            start(db.write(insert(1))),
            start(db.write(value::<i64>(ENDLESS))),
        )
    };
    let (quick, _endless) = together(&db, queue).await;
    tokio::time::timeout(AGES, quick).await.unwrap().unwrap();
    assert_eq!(db.stored(), [1]);
}

#[tokio::test]
async fn no_closure_runs_more_than_three_times() {
    let db = Db::new().await;
    let runs: Arc<[AtomicUsize; 12]> = Arc::default();
    let write = |n: usize| {
        let runs = Arc::clone(&runs);
        start(db.write(move |tx| {
            // One write rolls back the batch, another its replay, and a third the run after that.
            let run = runs[n].fetch_add(1, Ordering::Relaxed);
            if [(11, 0), (8, 1), (4, 2)].contains(&(n, run)) {
                tx.execute_batch("INSERT OR ROLLBACK INTO t VALUES (0)")?;
            }
            insert(n as i64)(tx)
        }))
    };
    let writes = together(&db, || (0..12).map(write).collect::<Vec<_>>()).await;
    let mut acknowledged = Vec::new();
    for (n, write) in (0..).zip(writes) {
        // The third is alone by then, and fails for good. On a busy machine, so may the others.
        match write.await {
            Ok(()) => acknowledged.push(n),
            Err(error) => assert!([4, 8, 11].contains(&n), "{error}"),
        }
    }
    assert_eq!(db.stored(), acknowledged);
    assert!(
        runs.iter().all(|runs| runs.load(Ordering::Relaxed) <= 3),
        "{runs:?}"
    );
}

#[tokio::test]
async fn a_panic_in_a_callers_destructor_costs_its_neighbours_nothing() {
    #[derive(Clone)]
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            assert!(std::thread::panicking(), "bomb");
        }
    }
    let db = Db::new().await;
    let bomb = Bomb;
    let armed = move |tx: &Connection| {
        let _captured = &bomb;
        insert(2)(tx)
    };
    fails(
        between_neighbours(&db, armed).await,
        ErrorKind::Panic,
        "bomb",
    );
    assert_eq!(db.stored(), [1, 3]);
}

#[tokio::test]
async fn a_call_on_the_pool_inside_a_write_is_refused() {
    let (file, memory) = (Db::new().await, Pool::open(":memory:").await.unwrap());
    let twin = Pool::open(&file.path).await.unwrap();
    for (db, inner) in [(&*file, &*file), (&*file, &twin), (&memory, &memory)] {
        let inner = inner.clone();
        let nested = db.write(move |_| {
            Ok([
                inner.write_blocking(|_| Ok(())),
                inner.read_blocking(|_| Ok(())),
                inner.acquire_blocking().map(drop),
                inner.read(|_| Ok(())).now_or_never().unwrap(),
                inner.write(|_| Ok(())).now_or_never().unwrap(),
                inner.acquire().now_or_never().unwrap().map(drop),
            ])
        });
        for outcome in nested.await.unwrap() {
            fails(outcome, ErrorKind::Misuse, "the writer that it runs on");
        }
    }
}

#[tokio::test]
async fn a_pragma_that_the_transaction_would_ignore_is_refused_unless_it_changes_nothing() {
    let db = Db::new().await;
    for pragma in [
        "PRAGMA foreign_keys = OFF",
        "PRAGMA main.FOREIGN_KEYS('no')",
        "PRAGMA page_size = 8192",
        "PRAGMA auto_vacuum = FULL",
        "PRAGMA encoding = 'UTF-16'",
    ] {
        fails(
            db.write(sql(pragma)).await,
            ErrorKind::Misuse,
            "would ignore",
        );
        fails(
            db.read(sql(pragma)).await,
            ErrorKind::Misuse,
            "would ignore",
        );
    }
    let unsynced = db.write(sql("PRAGMA synchronous = OFF")).await;
    fails(unsynced, ErrorKind::Database, "inside a transaction");
    let repeated = "PRAGMA foreign_keys = ON; PRAGMA page_size = 4096; PRAGMA auto_vacuum = NONE;
        PRAGMA encoding = 'UTF8'";
    db.write(sql(repeated)).await.unwrap();
}

#[tokio::test]
async fn so_is_one_from_the_destructor_of_what_a_write_has_captured() {
    struct Farewell(Pool, std::sync::mpsc::Sender<Result<()>>);
    impl Drop for Farewell {
        fn drop(&mut self) {
            self.1.send(self.0.write_blocking(insert(2))).unwrap();
        }
    }
    let (db, (sender, outcome)) = (Db::new().await, std::sync::mpsc::channel());
    let farewell = Arc::new(Farewell(db.clone(), sender));
    let write = db.write(move |tx| insert(Arc::strong_count(&farewell) as i64)(tx));
    tokio::time::timeout(AGES, write).await.unwrap().unwrap();
    fails(
        outcome.recv().unwrap(),
        ErrorKind::Misuse,
        "the writer that it runs on",
    );
}
