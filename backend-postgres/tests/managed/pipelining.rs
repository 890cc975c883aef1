//! Reads that share a connection must not be able to tell.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use millpond_postgres::{Builder, Error, ErrorKind, Pool, Reset};
use millpond_testkit::{Fault, eventually};
use tokio::time::timeout;

use crate::support::{Fixture, INSERT, assert_fails, pid};

/// One statement that its parameters make quick, slow, failing or huge.
const READ: &str = "SELECT $1::int4 / $2::int4 FROM pg_sleep($3), generate_series(1, $4::int4)";

#[derive(Clone, Copy)]
struct Read {
    divisor: i32,
    seconds: f64,
    rows: i32,
}

const QUICK: Read = Read {
    divisor: 1,
    seconds: 0.,
    rows: 1,
};

impl Read {
    async fn run(self, db: &Pool, token: i32) -> Result<usize, Error> {
        let rows = (db.read())
            .query(READ, &[&token, &self.divisor, &self.seconds, &self.rows])
            .await?;
        assert!(rows.iter().all(|row| row.get::<_, i32>(0) == token));
        Ok(rows.len())
    }
}

async fn crowd(db: &Pool, count: i32) {
    let reads = (0..count).map(async |token| assert_eq!(QUICK.run(db, token).await.unwrap(), 1));
    join_all(reads).await;
}

/// A full pool that has learned that the statement is quick.
async fn warm(builder: Builder, size: usize) -> Pool {
    let db = builder.min_size(size).max_size(size).connect().await;
    let db = db.unwrap();
    until_shared(&db, async || crowd(&db, 50).await).await;
    db
}

async fn until_shared<T>(db: &Pool, work: impl AsyncFn() -> T) {
    eventually("reads share a loan", async || shares(db, work()).await.1).await;
}

/// Also says whether any read shared a loan meanwhile.
async fn shares<T>(db: &Pool, work: impl Future<Output = T>) -> (T, bool) {
    let before = db.stats().totals.pipelined;
    (work.await, db.stats().totals.pipelined > before)
}

/// Runs `odd` with two quick reads behind it on the wire, and says how long those took.
async fn ahead_of_neighbours<T>(db: &Pool, odd: impl AsyncFn() -> T) -> (T, Duration) {
    for _ in 0..50 {
        let held = db.acquire_many(db.stats().max_size).await.unwrap();
        // A caller that queues tells the pool that it is crowded.
        db.acquire_within(Duration::ZERO).await.unwrap_err();
        let neighbours = async {
            let began = Instant::now();
            crowd(db, 2).await;
            began.elapsed()
        };
        let release = async {
            let waiting = db.stats().waiting;
            drop(held);
            waiting
        };
        let before = db.stats().totals.pipelined;
        let (outcome, took, waiting) = tokio::join!(biased; odd(), neighbours, release);
        assert_eq!(waiting, 3);
        // On a loaded machine the statement may not have looked quick.
        if db.stats().totals.pipelined == before + 2 {
            return (outcome, took);
        }
        until_shared(db, async || crowd(db, 50).await).await;
    }
    panic!("the three reads never shared a loan");
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server"]
async fn a_crowd_of_reads_shares_round_trips_and_each_gets_its_own_rows() {
    let fixture = Fixture::new().await;
    let db = warm(fixture.builder(), 2).await;
    eventually("most reads share a round trip", async || {
        let before = fixture.relay.round_trips();
        crowd(&db, 200).await;
        fixture.relay.round_trips() - before < 100
    })
    .await;
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server"]
async fn nothing_is_shared_without_a_queue_or_where_the_user_wants_work_between_loans() {
    let fixture = Fixture::new().await;
    for (builder, callers) in [
        (fixture.builder().min_size(8).max_size(8), 8),
        (fixture.builder().pipeline_reads(false), 50),
        (fixture.builder().reset(Reset::Always), 50),
        (
            fixture
                .builder()
                .before_loan(|_| Box::pin(async { Ok(()) })),
            50,
        ),
    ] {
        let db = builder.connect().await.unwrap();
        for _ in 0..4 {
            crowd(&db, callers).await;
        }
        assert_eq!(db.stats().totals.pipelined, 0);
    }
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server"]
async fn a_slow_read_holds_up_no_neighbour_and_is_left_to_finish() {
    let fixture = Fixture::new().await;
    let db = warm(fixture.builder(), 2).await;
    let slow = async || {
        Read {
            seconds: 3.,
            ..QUICK
        }
        .run(&db, -1)
        .await
    };
    let (slow, took) = ahead_of_neighbours(&db, slow).await;
    assert_eq!(slow.unwrap(), 1);
    assert!(took < Duration::from_millis(1_500), "{took:?}");
    assert!(db.stats().totals.retries >= 2);
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server"]
async fn an_error_or_a_huge_result_fails_no_neighbour() {
    let fixture = Fixture::new().await;
    let db = warm(fixture.builder(), 2).await;
    let failing = async || {
        Read {
            divisor: 0,
            ..QUICK
        }
        .run(&db, -1)
        .await
    };
    let (failed, _) = ahead_of_neighbours(&db, failing).await;
    assert_fails(failed, ErrorKind::Database, "division by zero");
    let unsent = async || db.read().query(READ, &[]).await;
    assert_fails(
        ahead_of_neighbours(&db, unsent).await.0,
        ErrorKind::Database,
        "parameters",
    );
    let huge = async || {
        Read {
            rows: 200_000,
            ..QUICK
        }
        .run(&db, -1)
        .await
    };
    assert_eq!(ahead_of_neighbours(&db, huge).await.0.unwrap(), 200_000);
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server"]
async fn a_dropped_or_timed_out_read_is_stopped_and_fails_no_neighbour_even_on_one_connection() {
    let fixture = Fixture::new().await;
    let endless = Read {
        seconds: 600.,
        ..QUICK
    };
    let db = warm(fixture.builder(), 1).await;
    let dropped = async || timeout(Duration::from_millis(300), endless.run(&db, -1)).await;
    assert!(ahead_of_neighbours(&db, dropped).await.0.is_err());

    let db = warm(fixture.builder().call_timeout(Duration::from_secs(2)), 1).await;
    let (late, _) = ahead_of_neighbours(&db, async || endless.run(&db, -1).await).await;
    assert_fails(late, ErrorKind::CallTimeout, "call_timeout");
    eventually("it stops", async || !fixture.is_running("pg_sleep").await).await;
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server"]
async fn a_read_that_waits_for_a_lock_does_not_block_the_locks_holder() {
    let fixture = Fixture::new().await;
    let db = warm(fixture.builder(), 2).await;
    let count = async || db.read().query_one("SELECT count(*) FROM t", &[]).await;
    until_shared(&db, async || join_all((0..50).map(|_| count())).await).await;
    let holder = fixture.pool().await;
    let tx = holder.begin().await.unwrap();
    tx.batch_execute("LOCK TABLE t").await.unwrap();
    let held = db.acquire_many(2).await.unwrap();
    db.acquire_within(Duration::ZERO).await.unwrap_err();
    let holders_work = async {
        QUICK.run(&db, 1).await.unwrap();
        tx.commit().await.unwrap();
    };
    let all = async { tokio::join!(biased; count(), holders_work, async { drop(held) }) };
    timeout(Duration::from_secs(20), all)
        .await
        .unwrap()
        .0
        .unwrap();
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server"]
async fn a_writer_keeps_its_turn_among_endless_reads() {
    let fixture = Fixture::new().await;
    let db = warm(fixture.builder().acquire_timeout(Duration::from_secs(5)), 1).await;
    let done = AtomicBool::new(false);
    let readers = join_all((0..100).map(async |token| {
        while !done.load(Relaxed) {
            QUICK.run(&db, token).await.unwrap();
        }
    }));
    let writer = async {
        for n in 0..20 {
            db.execute(INSERT, &[&n]).await.unwrap();
        }
        done.store(true, Relaxed);
    };
    assert!(shares(&db, async { tokio::join!(readers, writer) }).await.1);
    assert_eq!(fixture.stored().await.len(), 20);
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server"]
async fn shared_reads_survive_a_cut_and_a_swallowed_connection() {
    let fixture = Fixture::new().await;
    for fault in [Fault::CutReply, Fault::Swallow] {
        let db = warm(fixture.builder(), 1).await;
        let before = pid(&db).await;
        let doomed = async || {
            fixture.relay.existing(fault);
            QUICK.run(&db, -1).await
        };
        assert_eq!(ahead_of_neighbours(&db, doomed).await.0.unwrap(), 1);
        assert_ne!(pid(&db).await, before);
    }
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server"]
async fn reads_that_wait_together_each_count_towards_max_waiters() {
    let fixture = Fixture::new().await;
    let db = warm(fixture.builder().max_waiters(60), 1).await;
    let held = db.acquire().await.unwrap();
    let reads = join_all((0..100).map(|token| QUICK.run(&db, token)));
    let release = async {
        eventually("the queue is full", async || {
            db.stats().totals.queue_full >= 40
        })
        .await;
        drop(held);
    };
    let (outcomes, ()) = tokio::join!(reads, release);
    assert_eq!(outcomes.iter().filter(|read| read.is_ok()).count(), 60);
    assert_eq!(db.stats().waiting, 0);
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server"]
async fn reads_that_time_out_together_are_each_counted_once_and_told_the_whole_wait() {
    let fixture = Fixture::new().await;
    let db = warm(fixture.builder().acquire_timeout(Duration::from_secs(2)), 1).await;
    let _held = db.acquire().await.unwrap();
    db.acquire_within(Duration::ZERO).await.unwrap_err();
    let before = db.stats().totals.timeouts;
    for outcome in join_all((0..3).map(|token| QUICK.run(&db, token))).await {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains("no connection after 2"), "{error}");
    }
    assert_eq!(db.stats().totals.timeouts, before + 3);
}
