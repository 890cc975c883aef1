use millpond_postgres::{ErrorKind, Pool, Target};
use millpond_testkit::{PgBouncer, eventually, is_second_run, run_again};

use crate::support::{Fixture, INSERT, assert_fails, int};

const ONE_SESSION: &[&str] = &["default_pool_size = 1"];

/// Many callers, each with statements and custom types that only `side` uses.
async fn exercise(url: &str, side: &str) {
    let db = Pool::builder(url).max_size(4).statement_cache_size(3);
    let db = db.connect().await.unwrap();
    let caller = async |caller: i32| {
        for round in 0..25 {
            let (token, kind) = (caller * 1000 + round, round % 5);
            let sql = format!("SELECT '{side}', $1::int4, '{side}'::{side}{kind}");
            let row = match round % 3 {
                0 => db.query_one(&sql, &[&token]).await,
                1 => db.read().query_one(&sql, &[&token]).await,
                _ => {
                    let call = db.transaction(async |tx| {
                        tx.execute("SELECT 1", &[]).await?;
                        tx.query_one(&sql, &[&token]).await
                    });
                    call.await
                }
            };
            let row = row.unwrap();
            assert_eq!((row.get(0), row.get(1)), (side, token));
            assert_eq!(row.columns()[2].type_().name(), format!("{side}{kind}"));
        }
    };
    futures_util::future::join_all((0..8).map(caller)).await;
    assert_eq!(db.stats().totals.retries, 0);
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server and pgbouncer"]
async fn two_processes_never_run_each_others_statements() {
    const TEST: &str = "pooler::two_processes_never_run_each_others_statements";
    if is_second_run() {
        let variable = |name| std::env::var(name).unwrap();
        return exercise(&variable("POOLER_URL"), &variable("SIDE")).await;
    }
    let fixture = Fixture::new().await;
    for (side, kind) in ["east", "west"]
        .iter()
        .flat_map(|side| (0..5).map(move |kind| (side, kind)))
    {
        let create = format!("CREATE TYPE {side}{kind} AS ENUM ('{side}')");
        fixture.admin.execute_as_owner(&create).await;
    }
    let bouncer = PgBouncer::start(&fixture.account, &[]).await;
    // Both are new processes, so the driver gives their statements the same names.
    let processes = ["east", "west"].map(|side| {
        let url = bouncer.url();
        tokio::task::spawn_blocking(move || {
            run_again(TEST, &[("POOLER_URL", &url), ("SIDE", side)])
        })
    });
    futures_util::future::try_join_all(processes).await.unwrap();
    let db = Pool::connect(bouncer.url()).await.unwrap();
    let both_sessions = [db.begin().await.unwrap(), db.begin().await.unwrap()];
    for tx in &both_sessions {
        let left = tx
            .query("SELECT name FROM pg_prepared_statements", &[])
            .await;
        assert_eq!(left.unwrap().len(), 0);
    }
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server and pgbouncer"]
async fn session_state_is_refused_unless_the_pooler_keeps_sessions() {
    let fixture = Fixture::new().await;
    let bouncer = PgBouncer::start(&fixture.account, &["pool_mode = session"]).await;
    let db = Pool::connect(bouncer.url()).await.unwrap();
    let lease = db.acquire().await.unwrap();
    for sql in [
        "SET lock_timeout = 5",
        "SELECT pg_advisory_lock(1)",
        "LISTEN x",
        "SELECT lastval()",
    ] {
        assert_fails(lease.execute(sql, &[]).await, ErrorKind::Misuse, "pooler");
    }
    let local = db.transaction(async |tx| tx.batch_execute("SET LOCAL lock_timeout = 5").await);
    local.await.unwrap();
    drop((lease, db));

    let with_setup = |target: Target| {
        Pool::builder(target)
            .after_connect(|_| Box::pin(async { Ok(()) }))
            .connect()
    };
    let target = || Target::from(bouncer.url());
    assert_fails(
        with_setup(target()).await,
        ErrorKind::Hook,
        "no session to set up",
    );
    let db = with_setup(target().option("pgbouncer", "false"))
        .await
        .unwrap();
    db.acquire()
        .await
        .unwrap()
        .batch_execute("SET lock_timeout = 5")
        .await
        .unwrap();
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server and pgbouncer"]
async fn preparing_neither_ends_nor_leaves_a_transaction() {
    let fixture = Fixture::new().await;
    let bouncer = PgBouncer::start(&fixture.account, ONE_SESSION).await;
    let db = Pool::builder(bouncer.url())
        .max_size(1)
        .connect()
        .await
        .unwrap();
    assert_fails(
        db.execute("SELEKT", &[]).await,
        ErrorKind::Database,
        "syntax",
    );
    assert_fails(
        db.execute(INSERT, &[]).await,
        ErrorKind::Database,
        "expected 1 parameters",
    );
    let mut lease = db.acquire().await.unwrap();
    lease
        .raw()
        .batch_execute("BEGIN; INSERT INTO t (n) VALUES (1)")
        .await
        .unwrap();
    lease.execute(INSERT, &[&2]).await.unwrap();
    lease.raw().batch_execute("COMMIT").await.unwrap();
    lease.execute(INSERT, &[&3]).await.unwrap();
    assert_eq!(fixture.stored().await, [1, 2, 3]);
    lease
        .raw()
        .batch_execute("BEGIN; INSERT INTO t (n) VALUES (4)")
        .await
        .unwrap();
    drop(lease);
    db.execute(INSERT, &[&5]).await.unwrap();
    assert_eq!(fixture.stored().await, [1, 2, 3, 5]);

    let asked = db.transaction(async |tx| tx.query("SELECT lastval()", &[]).await);
    assert_fails(asked.await, ErrorKind::Database, "not yet defined");

    // Dropped after its first step, a prepare has opened a transaction.
    let lease = db.acquire().await.unwrap();
    assert!(futures_util::FutureExt::now_or_never(lease.execute("SELECT 6", &[])).is_none());
    assert_fails(
        lease.execute(INSERT, &[&6]).await,
        ErrorKind::Disconnected,
        "nothing was sent",
    );
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server and pgbouncer"]
async fn an_abandoned_query_is_cancelled_through_the_pooler() {
    let fixture = Fixture::new().await;
    let bouncer = PgBouncer::start(&fixture.account, ONE_SESSION).await;
    let db = Pool::builder(bouncer.url())
        .max_size(1)
        .connect()
        .await
        .unwrap();
    let sleep = "SELECT pg_sleep(600)";
    fixture.abandon(db.batch_execute(sleep), sleep).await;
    eventually("it stops", async || !fixture.is_running(sleep).await).await;
    assert_eq!(int(&db, "SELECT 1").await, 1);
}
