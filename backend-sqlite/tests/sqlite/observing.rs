//! Statistics, health, holders, and errors that explain a wait.

use std::time::Duration;

use millpond_sqlite::{ErrorKind, Health};

use crate::support::*;

#[tokio::test]
async fn holders_and_stats_show_reads_and_writes_at_their_call_sites() {
    let db = Db::new().await;
    let (reading, writing) = (Pause::default(), Pause::default());
    let (read, read_line) = (db.read(reading.after(rows)), line!());
    let (write, write_line) = (db.write(writing.after(rows)), line!());
    let calls = [start(read), start(write), start(db.write(rows))];
    reading.reached.raised().await;
    writing.reached.raised().await;

    let holders = db.holders();
    let mut sites: Vec<_> = holders
        .iter()
        .map(|h| (h.site.file(), h.site.line()))
        .collect();
    sites.sort_unstable();
    assert_eq!(sites, [(file!(), read_line), (file!(), write_line)]);
    let stats = db.stats();
    assert_eq!(
        (stats.connections.lent, stats.waiting, stats.max_size),
        (2, 1, 11)
    );
    assert!(matches!(db.health().await, Health::Saturated));

    reading.resume.raise();
    writing.resume.raise();
    for call in calls {
        call.await.unwrap();
    }
    let stats = db.stats();
    assert_eq!((stats.connections.lent, stats.totals.loans), (0, 4));
    assert!(matches!(db.health().await, Health::Healthy));
}

#[tokio::test]
async fn a_write_behind_its_own_lease_times_out_and_names_both_sites() {
    let db = Db::with(|builder| builder.acquire_timeout(Duration::from_secs(1))).await;
    let (_lease, first) = (db.acquire().await.unwrap(), line!());
    let (stuck, second) = (db.write(insert(1)).await, line!());
    let error = fails(stuck, ErrorKind::Busy, "deadlock").to_string();
    for line in [first, second] {
        assert!(error.contains(&format!("{}:{line}", file!())), "{error}");
    }
    assert_eq!(db.stats().totals.timeouts, 1);
    let unclosed = db.close(Duration::from_millis(50)).await;
    fails(unclosed, ErrorKind::Busy, &format!("{}:{first}", file!()));
}

#[tokio::test]
async fn the_queue_of_writes_is_bounded() {
    let db = Db::with(|builder| builder.max_waiters(2)).await;
    let queue = || [1, 2, 3].map(|n| start(db.write(insert(n))));
    let [first, second, third] = together(&db, queue).await;
    fails(third.await, ErrorKind::Busy, "`max_waiters`");
    first.await.and(second.await).unwrap();
    assert_eq!(db.stored(), [1, 2]);
}

#[cfg(unix)]
#[tokio::test]
async fn health_is_down_once_the_file_is_deleted_even_while_every_connection_is_lent() {
    let db = Db::with(|builder| builder.max_size(1)).await;
    let pause = Pause::default();
    let (_lease, _read) = (
        db.acquire().await.unwrap(),
        start(db.read(pause.after(rows))),
    );
    pause.reached.raised().await;
    std::fs::remove_file(&db.path).unwrap();
    let health = db.health().await;
    pause.resume.raise();
    assert!(
        health
            .to_string()
            .contains("test.db: the file does not exist"),
        "{health}"
    );
    assert!(!health.is_up() && !db.path.exists());
}

#[tokio::test]
async fn resize_changes_the_number_of_readers() {
    let db = Db::with(|builder| builder.min_size(4)).await;
    assert_eq!(db.stats().connections.total(), 5);
    db.resize(2).unwrap();
    until("two readers are left", || {
        db.stats().connections.total() == 3
    })
    .await;
}
