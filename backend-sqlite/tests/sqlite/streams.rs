//! Rows that arrive while their query runs.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt};
use millpond_sqlite::rusqlite::{self, Row};
use millpond_sqlite::{ErrorKind, Pool};

use crate::support::*;

const UP: &str = "WITH RECURSIVE up(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM up)";

fn number(row: &Row<'_>) -> rusqlite::Result<i64> {
    row.get(0)
}

#[tokio::test]
async fn a_stream_gives_one_snapshot_while_writes_go_on() {
    let db = Db::new().await;
    let fill = format!("INSERT INTO t {UP} SELECT n FROM up LIMIT 200000");
    db.write(move |tx| tx.execute_batch(&fill)).await.unwrap();
    let query = "SELECT n FROM t WHERE n > ? ORDER BY n";
    let stream = db.query_stream(query, (5,), number).await.unwrap();
    db.write(sql("DELETE FROM t")).await.unwrap();
    let all = tokio::spawn(stream.try_collect::<Vec<_>>()).await.unwrap();
    assert!(all.unwrap().into_iter().eq(6..=200_000));
    let none = db.query_stream(query, (5,), number).await.unwrap();
    assert_eq!(none.count().await, 0);
}

#[tokio::test]
async fn the_query_waits_for_a_slow_consumer_and_stops_when_it_leaves() {
    let limit = Duration::from_millis(200);
    let db = Db::with(|builder| builder.max_size(1).call_timeout(limit)).await;
    let made = Arc::new(AtomicUsize::new(0));
    let counted = Arc::clone(&made);
    let blob = move |row: &Row<'_>| {
        counted.fetch_add(1, SeqCst);
        row.get::<_, Vec<u8>>(0)
    };
    let query = format!("{UP} SELECT zeroblob(100000) FROM up");
    let mut stream = db.query_stream(query, (), blob).await.unwrap();
    tokio::time::sleep(2 * limit).await;
    assert!(made.load(SeqCst) <= 7, "{made:?}");
    for _ in 0..200 {
        stream.next().await.unwrap().unwrap();
    }
    drop(stream);
    tokio::time::timeout(AGES, db.read(rows))
        .await
        .unwrap()
        .unwrap();
}

#[tokio::test]
async fn a_row_arrives_without_waiting_for_the_next() {
    let db = Db::with(|builder| builder.max_size(1)).await;
    let query = format!("{UP} SELECT n FROM up WHERE n < 3");
    let began = Instant::now();
    let first_two = async {
        db.query_stream(query, (), number)
            .await?
            .take(2)
            .try_collect::<Vec<_>>()
            .await
    };
    assert_eq!(
        tokio::time::timeout(AGES, first_two)
            .await
            .unwrap()
            .unwrap(),
        [1, 2]
    );
    // `timeout` polls once more at its deadline, and would find rows that woke nobody.
    assert!(began.elapsed() < AGES);
    tokio::time::timeout(AGES, db.read(rows))
        .await
        .unwrap()
        .unwrap();
}

#[tokio::test]
async fn a_failure_comes_before_the_stream_or_as_its_last_item() {
    let builder = Pool::builder(":memory:").call_timeout(Duration::from_millis(300));
    let db = builder.open().await.unwrap();
    db.write(sql(TABLE)).await.unwrap();
    fails(
        db.query_stream("SELEC", (), number).await,
        ErrorKind::Database,
        "syntax",
    );
    let write = db.query_stream("INSERT INTO t VALUES (1) RETURNING n", (), number);
    fails(write.await, ErrorKind::Misuse, "cannot write");
    let picky = |row: &Row<'_>| {
        std::thread::sleep(Duration::from_millis(5));
        number(row).inspect(|&n| assert!(n != 0, "zero"))
    };
    for (third, kind, words) in [
        (
            "iif(n < 3, n, 'text') FROM up",
            ErrorKind::Database,
            "Invalid column type",
        ),
        (
            "iif(n < 3, n, json('{')) FROM up",
            ErrorKind::Database,
            "malformed JSON",
        ),
        ("iif(n < 3, n, 0) FROM up", ErrorKind::Panic, "zero"),
        (
            "n FROM up WHERE n < 3",
            ErrorKind::CallTimeout,
            "call_timeout",
        ),
    ] {
        let stream = db.query_stream(format!("{UP} SELECT {third}"), (), picky);
        let stream = stream.await.unwrap();
        // The failure then finds a row that has not been taken.
        tokio::time::sleep(Duration::from_millis(30)).await;
        let mut items: Vec<_> = stream.collect().await;
        fails(items.pop().unwrap(), kind, words);
        assert!(items.into_iter().map(Result::unwrap).eq(1..=2));
    }
}
