//! Attached files, other programs' files, and files that are replaced under the pool.

use std::fs;
use std::path::Path;
use std::time::Duration;

use millpond_sqlite::rusqlite::Connection;
use millpond_sqlite::{ErrorKind, Pool};
use tempfile::TempDir;

use crate::processes::{OtherProcess, as_child};
use crate::support::*;

fn create(path: &Path, schema: &str) {
    Connection::open(path)
        .unwrap()
        .execute_batch(schema)
        .unwrap();
}

fn intact(path: &Path) -> Vec<i64> {
    let connection = Connection::open(path).unwrap();
    assert_eq!(
        value("PRAGMA integrity_check")(&connection),
        Ok("ok".to_owned())
    );
    rows(&connection).unwrap()
}

fn mode(path: &Path) -> String {
    value("PRAGMA journal_mode")(&Connection::open(path).unwrap()).unwrap()
}

#[tokio::test]
async fn an_attached_file_keeps_its_mode_and_may_be_read_only() {
    let folder = TempDir::new().unwrap();
    let zips = folder.path().join("zips.db");
    create(&zips, "CREATE TABLE zip (n); INSERT INTO zip VALUES (7)");
    for option in ["?mode=ro", "?immutable=1", ""] {
        let name = format!("file:{}{option}", zips.display());
        let db = Db::with(|builder| builder.after_connect(attach(name.as_ref(), "zips"))).await;
        db.write(sql("INSERT INTO t SELECT n FROM zip"))
            .await
            .unwrap();
        assert_eq!(db.read(rows).await.unwrap(), [7]);
        assert_eq!([mode(&db.path), mode(&zips)], ["wal", "delete"]);
    }
    let own_mode = sql("PRAGMA zips.journal_mode = TRUNCATE");
    let db = Db::with(|b| {
        b.after_connect(attach(&zips, "zips"))
            .after_connect(move |c| own_mode(c))
    });
    assert_eq!(mode(&db.await.path), "wal");
}

#[tokio::test]
async fn a_read_that_leaves_an_attached_journal_alone_holds_up_no_write() {
    let folder = TempDir::new().unwrap();
    let other = folder.path().join("other.db");
    create(&other, "CREATE TABLE u (n)");
    let db = Db::with(|builder| builder.after_connect(attach(&other, "other"))).await;
    let pause = Pause::default();
    let read = start(db.read(pause.after(rows)));
    pause.reached.raised().await;
    db.write(sql("INSERT INTO u VALUES (1)")).await.unwrap();
    pause.resume.raise();
    read.await.unwrap();
}

#[tokio::test]
async fn every_lease_can_attach_a_new_file() {
    let db = Db::new().await;
    for year in [2025, 2026] {
        let archive = db.folder.path().join(format!("{year}.db"));
        let mut lease = db.acquire().await.unwrap();
        lease.run(attach(&archive, "archive")).await.unwrap();
        let copy = sql("CREATE TABLE archive.t AS SELECT 1 AS n");
        lease.run(move |c| copy(c)).await.unwrap();
        assert_eq!(intact(&archive), [1]);
    }
}

/// A pool whose log holds the row 1, and pages that fit no other file.
async fn with_log() -> Db {
    let db = Db::new().await;
    let pad = "CREATE TABLE pad AS SELECT zeroblob(50000); INSERT INTO t VALUES (1)";
    db.write(sql(pad)).await.unwrap();
    db
}

async fn has_stopped(db: &Pool, cause: &str) {
    fails(db.write(insert(2)).await, ErrorKind::Rejected, cause);
    fails(
        db.write_once(|tx| insert(2)(tx)).await,
        ErrorKind::Rejected,
        cause,
    );
    fails(db.read(rows).await, ErrorKind::Rejected, cause);
    let on_lease = async { db.acquire().await?.run(|c| insert(2)(c)).await };
    fails(on_lease.await, ErrorKind::Rejected, cause);
    let health = db.health().await;
    assert!(
        !health.is_up() && health.to_string().contains(cause),
        "{health}"
    );
    db.close(AGES).await.unwrap();
}

#[tokio::test]
async fn a_replaced_file_stops_the_pool_and_both_files_stay_whole() {
    for notices in [true, false] {
        let db = with_log().await;
        let [old, new] = ["old.db", "new.db"].map(|name| db.folder.path().join(name));
        create(&new, "CREATE TABLE t (n); INSERT INTO t VALUES (9)");
        fs::rename(&db.path, &old).unwrap();
        fs::rename(&new, &db.path).unwrap();
        match notices {
            true => has_stopped(&db, "another file has taken its place").await,
            false => db.close(AGES).await.unwrap(),
        }
        assert_eq!((intact(&old), intact(&db.path)), (vec![1], vec![9]));
    }
}

#[tokio::test]
async fn so_does_a_deleted_file_and_no_other_takes_its_place() {
    let db = with_log().await;
    fs::remove_file(&db.path).unwrap();
    has_stopped(&db, "test.db: the file does not exist").await;
    assert!(!db.path.exists());
}

#[tokio::test]
async fn so_does_a_deleted_log_whose_commits_are_kept() {
    let db = with_log().await;
    fs::remove_file(db.path.with_extension("db-wal")).unwrap();
    has_stopped(&db, "test.db-wal: the file does not exist").await;
    assert_eq!(intact(&db.path), [1]);
}

#[tokio::test]
async fn so_does_a_deleted_attachment() {
    let folder = TempDir::new().unwrap();
    let other = folder.path().join("other.db");
    let db = Db::with(|builder| builder.after_connect(attach(&other, "other"))).await;
    fs::remove_file(&other).unwrap();
    has_stopped(&db, "other.db: the file does not exist").await;
}

#[tokio::test]
async fn closing_leaves_a_log_that_the_new_files_owner_has_written() {
    if let Some(path) = as_child() {
        let owner = Connection::open(path).unwrap();
        insert(9)(&owner).unwrap();
        println!(">9");
        return std::thread::sleep(AGES);
    }
    let db = Db::new().await;
    let new = db.folder.path().join("new.db");
    db.backup(&new).await.unwrap();
    let fold = |c: &mut Connection| c.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)");
    db.acquire().await.unwrap().run(fold).await.unwrap();
    db.write(|_| Ok(())).await.unwrap();
    fs::rename(&new, &db.path).unwrap();
    // A file's times are only as fine as the kernel's tick.
    tokio::time::sleep(Duration::from_millis(20)).await;
    let mut owner = OtherProcess::start(&db.path, "");
    assert_eq!(owner.reports().next(), Some(9));
    db.close(AGES).await.unwrap();
    owner.kill();
    assert_eq!(intact(&db.path), [9]);
}

#[tokio::test]
async fn a_read_only_pool_moves_to_a_new_file_when_it_is_told() {
    let folder = TempDir::new().unwrap();
    let [path, new] = ["data.db", "new.db"].map(|name| folder.path().join(name));
    create(&path, "CREATE TABLE t AS SELECT 1 AS n");
    create(&new, "CREATE TABLE t AS SELECT 2 AS n");
    let db = Pool::open(format!("file:{}?mode=ro", path.display()))
        .await
        .unwrap();
    assert_eq!(db.read(rows).await.unwrap(), [1]);
    fs::rename(new, path).unwrap();
    assert!(db.health().await.is_up());
    db.retire_all();
    assert_eq!(db.read(rows).await.unwrap(), [2]);
}

#[tokio::test]
async fn a_file_that_cannot_be_switched_to_wal_names_the_ways_out() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("theirs.db");
    let owner = Connection::open(&path).unwrap();
    sql("CREATE TABLE t AS SELECT 1 AS n; BEGIN; SELECT * FROM t")(&owner).unwrap();
    let brief = Duration::from_millis(500);
    let open = |option| {
        let builder = Pool::builder(format!("file:{}?{option}", path.display()));
        builder
            .connect_timeout(brief)
            .outage_grace(brief / 5)
            .open()
    };
    let error = fails(open("").await, ErrorKind::Unavailable, "switch to WAL");
    for option in ["mode=ro", "journal_mode=delete"] {
        assert!(error.to_string().contains(option), "{error}");
        assert_eq!(open(option).await.unwrap().read(rows).await.unwrap(), [1]);
    }
}
