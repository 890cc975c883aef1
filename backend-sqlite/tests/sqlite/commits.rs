//! What callers are told when a commit, or the disk beneath it, fails.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use libc::{EIO, ENOSPC};
use millpond_sqlite::rusqlite::{self, Connection, ffi};
use millpond_sqlite::{ErrorKind, Result};

use crate::disk::Faults;
use crate::support::*;

/// Three writes that each add a row to `t` and run `more`, with how often each ran.
async fn three(
    db: &Db,
    more: &'static str,
    fault: impl FnOnce() -> Option<Faults>,
) -> Vec<(Result<()>, usize)> {
    let mut writes = Vec::new();
    for _ in 0..3 {
        let runs = Runs::default();
        let write =
            move |tx: &Connection| sql("INSERT INTO t VALUES (NULL)")(tx).and(sql(more)(tx));
        writes.push((db.joining(runs.count(write)).await, runs));
    }
    let queue = || {
        let started = writes.into_iter().map(|(write, runs)| (start(write), runs));
        (fault(), started.collect::<Vec<_>>())
    };
    let (_fault, writes) = together(db, queue).await;
    let mut outcomes = Vec::new();
    for (write, runs) in writes {
        outcomes.push((write.await, runs.get()));
    }
    outcomes
}

fn count(db: &Db) -> i64 {
    value("SELECT count(*) FROM t")(&db.outsider()).unwrap()
}

#[tokio::test]
async fn a_commit_that_fails_in_its_second_file_is_unknown_and_is_not_repeated() {
    let folder = tempfile::TempDir::new().unwrap();
    let audit = folder.path().join("audit.db");
    let db = Db::with(|builder| builder.after_connect(attach(&audit, "audit"))).await;
    db.write(sql("CREATE TABLE audit.log (n)")).await.unwrap();
    let full = || Some(Faults::in_log_of(&audit, ENOSPC));
    for (outcome, runs) in three(&db, "INSERT INTO audit.log VALUES (1)", full).await {
        fails(outcome, ErrorKind::OutcomeUnknown, "whole or in part");
        assert_eq!(runs, 1);
    }
    assert_eq!(count(&db), 3);

    let _full = full();
    let both = sql("BEGIN; INSERT INTO t VALUES (NULL); INSERT INTO log VALUES (1); COMMIT");
    let mut lease = db.acquire().await.unwrap();
    fails(
        lease.run(move |c| both(c)).await,
        ErrorKind::OutcomeUnknown,
        "is full",
    );
    assert_eq!(count(&db), 4);
}

#[tokio::test]
async fn a_wal_hook_that_fails_after_the_commit_repeats_nothing() {
    static FAILS: AtomicBool = AtomicBool::new(false);
    let full = |_: &mut _, _| match FAILS.load(SeqCst) {
        true => Err(rusqlite::Error::SqliteFailure(
            ffi::Error::new(ffi::SQLITE_FULL),
            None,
        )),
        false => Ok(()),
    };
    let db = Db::with(|b| b.after_connect(move |c| c.wal_hook(Some(full)))).await;
    let fault = || {
        FAILS.store(true, SeqCst);
        None
    };
    for (outcome, runs) in three(&db, "", fault).await {
        fails(outcome, ErrorKind::OutcomeUnknown, "may have been stored");
        assert_eq!(runs, 1);
    }
    assert_eq!(count(&db), 3);
}

#[tokio::test]
async fn with_one_file_only_a_full_disk_is_known_to_have_stored_nothing() {
    for (errno, kind) in [
        (ENOSPC, ErrorKind::Database),
        (EIO, ErrorKind::OutcomeUnknown),
    ] {
        let db = Db::new().await;
        let fault = || Some(Faults::in_log_of(&db.path, errno));
        for (outcome, runs) in three(&db, "", fault).await {
            fails(outcome, kind, "disk");
            assert!(runs == 1 || errno == ENOSPC && runs <= 3);
        }
        assert_eq!(count(&db), 0);
        db.write(insert(1)).await.unwrap();
    }
}

#[tokio::test]
async fn no_write_is_told_of_a_neighbours_row_that_was_never_stored() {
    let db = Db::new().await;
    let (first, second) = (db.joining(insert(1)).await, db.joining(insert(1)).await);
    let _fault = Faults::in_log_of(&db.path, EIO);
    for write in together(&db, || [start(first), start(second)]).await {
        fails(write.await, ErrorKind::OutcomeUnknown, "I/O");
    }
}

#[tokio::test]
async fn a_full_temporary_folder_fails_no_write_that_would_succeed_alone() {
    thread_local!(static IS_FULL: Cell<bool> = const { Cell::new(false) });
    let refusals = Arc::new(AtomicUsize::new(0));
    let refused = Arc::clone(&refusals);
    let _fault = Faults::new(move |file| {
        let is_full = IS_FULL.get() && file.to_string_lossy().ends_with("(deleted)");
        is_full
            .then(|| refused.fetch_add(1, SeqCst))
            .and(Some(ENOSPC))
    });
    let db = Db::new().await;
    let fill = "CREATE TABLE wide (id INTEGER PRIMARY KEY, n, pad);
        WITH RECURSIVE up(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM up LIMIT 300)
        INSERT INTO wide SELECT n, 0, zeroblob(3000) FROM up";
    db.write(sql(fill)).await.unwrap();
    let mut rounds = 0;
    // With the second, SQLite undoes only the statement.
    for update in ["WHERE id = ?", "WHERE id BETWEEN ?1 AND ?1 AND abs(n) >= 0"] {
        let touch_all = move |tx: &Connection| {
            let mut update = tx.prepare(&format!("UPDATE wide SET n = n + 1 {update}"))?;
            IS_FULL.set(true);
            let outcome = (1..=300).try_for_each(|id| update.execute([id]).map(drop));
            IS_FULL.set(false);
            outcome
        };
        // A busy machine may end the batch after its first write.
        refusals.store(0, SeqCst);
        while refusals.load(SeqCst) == 0 {
            rounds += 1;
            assert!(rounds < 100, "two queued writes never shared a batch");
            let (first, second) = (db.write(insert(rounds)), db.joining(touch_all).await);
            let (first, second) = together(&db, || (start(first), start(second))).await;
            first.await.and(second.await).unwrap();
        }
    }
    assert!(db.stored().into_iter().eq(1..=rounds));
    let total = db.read(value::<i64>("SELECT sum(n) FROM wide"));
    assert_eq!(total.await.unwrap(), 300 * rounds);
}
