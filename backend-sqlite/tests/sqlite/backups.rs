//! Copies of a database that is in use.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use millpond_sqlite::rusqlite::{Connection, OpenFlags};
use millpond_sqlite::{ErrorKind, Pool};
use tempfile::TempDir;

use crate::disk::Faults;
use crate::support::*;

/// Two accounts, with several steps of a backup between them.
const BANK: &str = "CREATE TABLE first AS SELECT 0 AS n;
    CREATE TABLE pad AS SELECT zeroblob(8000000); CREATE TABLE last AS SELECT 0 AS n";

fn names(folder: &TempDir) -> Vec<String> {
    let files = fs::read_dir(folder.path()).unwrap();
    files
        .map(|file| file.unwrap().file_name().into_string().unwrap())
        .collect()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_backup_under_constant_writes_is_one_snapshot() {
    let (file, folder) = (Db::new().await, TempDir::new().unwrap());
    let copy = folder.path().join("it's 100% a copy?.db");
    for db in [Pool::clone(&file), Pool::open(":memory:").await.unwrap()] {
        db.write(sql(BANK)).await.unwrap();
        let transfer = sql("UPDATE first SET n = n + 1; UPDATE last SET n = n - 1");
        let (writer, again) = (db.clone(), transfer.clone());
        let writes =
            tokio::spawn(async move { while writer.write(again.clone()).await.is_ok() {} });
        for acknowledged in 1..=3 {
            db.write(transfer.clone()).await.unwrap();
            db.backup(&copy).await.unwrap();
            assert_eq!(names(&folder).len(), 1);
            let copy =
                Connection::open_with_flags(&copy, OpenFlags::SQLITE_OPEN_READ_ONLY).unwrap();
            assert_eq!(value("PRAGMA integrity_check")(&copy), Ok("ok".to_owned()));
            assert_eq!(
                value("SELECT first.n + last.n FROM first, last")(&copy),
                Ok(0)
            );
            assert!(value::<i64>("SELECT n FROM first")(&copy).unwrap() >= acknowledged);
        }
        assert!(!writes.is_finished());
        writes.abort();
    }
}

#[tokio::test]
async fn a_backup_that_fails_or_is_dropped_leaves_the_last_one() {
    let (db, folder) = (Db::new().await, TempDir::new().unwrap());
    let copy = folder.path().join("copy.db");
    db.backup(&copy).await.unwrap();
    let last = fs::read(&copy).unwrap();
    db.write(sql(BANK)).await.unwrap();
    let (place, pause) = (folder.path().canonicalize().unwrap(), Pause::default());
    let is_full = Arc::new(AtomicBool::new(false));
    let (stop, fills) = (pause.clone(), Arc::clone(&is_full));
    let _disk = Faults::new(move |file| {
        file.starts_with(&place).then(|| stop.reached.raise())?;
        stop.resume.wait();
        fills.load(Ordering::SeqCst).then_some(libc::ENOSPC)
    });

    let dropped = start(db.backup(copy.clone()));
    pause.reached.raised().await;
    drop(dropped);
    pause.resume.raise();
    until("the reader is back", || db.holders().is_empty()).await;
    assert!(names(&folder) == ["copy.db"] && fs::read(&copy).unwrap() == last);

    is_full.store(true, Ordering::SeqCst);
    fails(
        db.backup(&copy).await,
        ErrorKind::Database,
        "copy.db: database or disk is full",
    );
    assert!(names(&folder) == ["copy.db"] && fs::read(&copy).unwrap() == last);
}

#[tokio::test]
async fn a_backup_overwrites_no_database_that_is_in_use() {
    let (other, folder) = (Db::new().await, TempDir::new().unwrap());
    let at = |name: &str| folder.path().join(name);
    let db = Db::with(|builder| builder.after_connect(attach(&at("attached.db"), "more"))).await;
    symlink(&db.path, at("link.db")).unwrap();
    symlink(db.folder.path(), at("there")).unwrap();
    fs::hard_link(&db.path, at("twin.db")).unwrap();
    for own in [
        "link.db",
        "twin.db",
        "attached.db",
        "there/./test.db",
        "there/test.db-wal",
        "there/test.db-shm",
        "there/test.db-journal",
    ] {
        fails(db.backup(at(own)).await, ErrorKind::Misuse, "own files");
    }
    let empty_log = |c: &mut Connection| c.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)");
    other.acquire().await.unwrap().run(empty_log).await.unwrap();
    fails(
        db.backup(&other.path).await,
        ErrorKind::Misuse,
        "a log or a journal",
    );
    fails(
        db.backup(folder.path()).await,
        ErrorKind::Rejected,
        "is a directory",
    );
    fails(
        db.backup(at("no/copy.db")).await,
        ErrorKind::Rejected,
        "no/copy.db: No such file",
    );
    fails(
        db.backup(at("no/")).await,
        ErrorKind::Rejected,
        "is a directory",
    );
    fails(db.backup("").await, ErrorKind::Rejected, "empty");
    db.write(insert(1)).await.unwrap();
    assert_eq!(db.stored(), [1]);
}

#[test]
fn a_copy_has_the_permissions_of_its_original() {
    let folder = TempDir::new().unwrap();
    let [path, copy] = ["app.db", "copy.db"].map(|name| folder.path().join(name));
    let db = Pool::open_blocking(&path).unwrap();
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    for wanted in [0o640, 0o600] {
        fs::set_permissions(&path, fs::Permissions::from_mode(wanted)).unwrap();
        db.backup_blocking(&copy).unwrap();
        assert_eq!(mode(&copy), wanted);
    }
}
