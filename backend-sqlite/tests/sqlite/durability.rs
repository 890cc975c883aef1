//! What is acknowledged is stored, and the log stays short.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use millpond_sqlite::rusqlite::Connection;
use millpond_sqlite::rusqlite::trace::{TraceEvent, TraceEventCodes};
use millpond_sqlite::{Error, ErrorKind, Pool};
use tempfile::TempDir;

use crate::processes::{OtherProcess, as_child};
use crate::support::*;

const BLOBS: &str = "CREATE TABLE IF NOT EXISTS blobs (n INTEGER PRIMARY KEY, data)";
const MIB: u64 = 1 << 20;

/// Has 32 tasks write, and report each acknowledgement, until each has met an error.
async fn write_until_failure(pool: &Pool, report: fn(i64)) -> (BTreeSet<i64>, Vec<Error>) {
    pool.write(sql(BLOBS)).await.unwrap();
    let caller = move |pool: Pool, task: i64| async move {
        let mut acknowledged = Vec::new();
        for n in (task..20_000).step_by(32) {
            let insert = "INSERT INTO blobs VALUES (?, randomblob(1500))";
            if let Err(error) = pool.write(move |tx| tx.execute(insert, [n])).await {
                return (acknowledged, Some(error));
            }
            report(n);
            acknowledged.push(n);
        }
        (acknowledged, None)
    };
    let callers: Vec<_> = (0..32)
        .map(|task| tokio::spawn(caller(pool.clone(), task)))
        .collect();
    let mut all = (BTreeSet::new(), Vec::new());
    for caller in callers {
        let (acknowledged, error) = caller.await.unwrap();
        all.0.extend(acknowledged);
        all.1.extend(error);
    }
    all
}

fn intact_rows(path: &Path) -> BTreeSet<i64> {
    let connection = Connection::open(path).unwrap();
    assert_eq!(
        value::<String>("PRAGMA integrity_check")(&connection).unwrap(),
        "ok"
    );
    let mut select = connection.prepare("SELECT n FROM blobs").unwrap();
    let rows = select.query_map([], |row| row.get(0)).unwrap();
    rows.map(Result::unwrap).collect()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_acknowledged_write_survives_a_kill() {
    if let Some(path) = as_child() {
        write_until_failure(&Pool::open(path).await.unwrap(), |n| println!(">{n}")).await;
        return;
    }
    for before_the_kill in [1, 300, 3000] {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("killed.db");
        let mut other = OtherProcess::start(&path, "");
        let mut reports = other.reports();
        let mut acknowledged: BTreeSet<_> = reports.by_ref().take(before_the_kill).collect();
        other.kill();
        acknowledged.extend(reports);
        assert!(!other.succeeds() && acknowledged.len() >= before_the_kill);
        assert!(acknowledged.is_subset(&intact_rows(&path)));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_commit_that_the_disk_refuses_is_never_acknowledged() {
    if let Some(path) = as_child() {
        let pool = Pool::open(path).await.unwrap();
        let (_, errors) = write_until_failure(&pool, |n| println!(">{n}")).await;
        let unknown = |error: &Error| error.kind() == ErrorKind::OutcomeUnknown;
        return assert!(
            errors.len() == 32 && errors.iter().any(unknown),
            "{errors:?}"
        );
    }
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("limited.db");
    let mut other = OtherProcess::start(&path, "trap '' XFSZ; ulimit -f 2048");
    let acknowledged: BTreeSet<_> = other.reports().collect();
    assert!(other.succeeds() && !acknowledged.is_empty());
    assert!(acknowledged.is_subset(&intact_rows(&path)));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_full_database_fails_only_the_writes_that_do_not_fit() {
    let db =
        Db::with(|b| b.after_connect(|c| c.execute_batch("PRAGMA max_page_count = 200"))).await;
    let (acknowledged, errors) = write_until_failure(&db, |_| ()).await;
    assert_eq!(errors.len(), 32);
    for error in errors {
        fails(Err::<(), _>(error), ErrorKind::Database, "is full");
    }
    assert_eq!(intact_rows(&db.path), acknowledged);
    db.write(sql("DELETE FROM blobs")).await.unwrap();
    db.write(insert(1)).await.unwrap();
}

/// Writes `mebibytes` through the log, and returns its largest size in bytes.
async fn churn(db: &Db, mebibytes: u64, on_leases: bool) -> u64 {
    db.write(sql(BLOBS)).await.unwrap();
    let mut largest = 0;
    for round in 0..mebibytes {
        let data = vec![round as u8; MIB as usize];
        let replace = move |c: &Connection| c.execute("REPLACE INTO blobs VALUES (1, ?)", [data]);
        let written = match on_leases {
            true => db.acquire().await.unwrap().run(|c| replace(c)).await,
            false => db.write(replace).await,
        };
        written.unwrap();
        largest = largest.max(db.path.with_extension("db-wal").metadata().unwrap().len());
    }
    largest
}

fn unsynced(connection: &mut Connection) -> millpond_sqlite::rusqlite::Result<()> {
    connection.execute_batch("PRAGMA synchronous = OFF")
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_log_stays_bounded_while_readers_overlap() {
    let db = Db::with(|builder| builder.after_connect(unsynced)).await;
    let done = Arc::new(AtomicBool::new(false));
    let reader = async |pool: Pool, done: Arc<AtomicBool>, millis| {
        while !done.load(Ordering::Relaxed) {
            let linger = move |_| std::thread::sleep(Duration::from_millis(millis));
            pool.read(move |c| rows(c).map(linger)).await.unwrap();
        }
    };
    let readers =
        [13, 17, 23, 29].map(|millis| tokio::spawn(reader(db.clone(), done.clone(), millis)));
    let largest = churn(&db, 80, false).await.max(churn(&db, 80, true).await);
    done.store(true, Ordering::Relaxed);
    for reader in readers {
        reader.await.unwrap();
    }
    assert!(largest < 40 * MIB, "{largest}");
}

#[tokio::test]
async fn one_endless_read_pauses_no_write_and_the_log_shrinks_after_it() {
    static TRIES: AtomicUsize = AtomicUsize::new(0);
    fn count(event: TraceEvent<'_>) {
        if matches!(event, TraceEvent::Stmt(_, sql) if sql.contains("TRUNCATE")) {
            TRIES.fetch_add(1, Ordering::Relaxed);
        }
    }
    let trace = |c: &mut Connection| c.trace_v2(TraceEventCodes::SQLITE_TRACE_STMT, Some(count));
    let db = Db::with(|builder| builder.after_connect(unsynced).after_connect(trace)).await;
    let outsider = db.outsider();
    outsider.execute_batch("BEGIN; SELECT * FROM t").unwrap();
    // A pause tries to empty the log every millisecond.
    let tries = TRIES.load(Ordering::Relaxed);
    assert!(churn(&db, 60, false).await > 50 * MIB);
    assert!(TRIES.load(Ordering::Relaxed) - tries <= 1);
    drop(outsider);
    churn(&db, 3, false).await;
    assert!(churn(&db, 1, false).await <= 8 * MIB);
}
