use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use millpond_postgres::{Error, ErrorKind, Isolation, TransactionOptions};

use crate::support::{Fixture, INSERT, assert_fails, pid};

const CONFLICT: &str = "DO 'BEGIN RAISE serialization_failure; END'";

#[tokio::test]
#[ignore = "needs a PostgreSQL server"]
async fn contending_serializable_transactions_are_each_applied_once() {
    let fixture = Fixture::new().await;
    let db = fixture
        .builder()
        .min_size(4)
        .max_size(4)
        .transaction_retries(100);
    let db = db.connect().await.unwrap();
    let append = || {
        db.transaction_with(Isolation::Serializable, async |tx| {
            let row = tx.query_one("SELECT count(*)::int4 FROM t", &[]).await?;
            tx.execute(INSERT, &[&row.get::<_, i32>(0)]).await
        })
    };
    futures_util::future::try_join_all((0..20).map(|_| append()))
        .await
        .unwrap();
    assert_eq!(fixture.stored().await, Vec::from_iter(0..20));
    assert!(db.stats().totals.retries > 0);
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server"]
async fn reruns_are_bounded_and_follow_only_a_conflict() {
    let fixture = Fixture::new().await;
    let db = fixture
        .builder()
        .transaction_retries(2)
        .connect()
        .await
        .unwrap();
    for (sql, expected, cause) in [
        (CONFLICT, 3, "each of 3 tries"),
        ("SELECT 1 / 0", 1, "by zero"),
    ] {
        let runs = AtomicUsize::new(0);
        let ignoring = db.transaction(async |tx| {
            runs.fetch_add(1, Relaxed);
            tx.execute(INSERT, &[&1]).await?;
            tx.execute(sql, &[]).await.unwrap_err();
            Ok(())
        });
        assert_fails(ignoring.await, ErrorKind::RolledBack, cause);
        assert_eq!(runs.into_inner(), expected);
    }
    assert_eq!(fixture.stored().await, [0; 0]);
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server"]
async fn a_conflict_at_commit_is_rerun_too() {
    let fixture = Fixture::new().await;
    let trigger = "CREATE FUNCTION once() RETURNS trigger LANGUAGE plpgsql \
                   AS 'BEGIN IF NEW.id = 1 THEN RAISE serialization_failure; END IF; RETURN NEW; END'; \
                   CREATE CONSTRAINT TRIGGER once AFTER INSERT ON t INITIALLY DEFERRED \
                   FOR EACH ROW EXECUTE FUNCTION once()";
    fixture.admin.execute_as_owner(trigger).await;
    let db = fixture.pool().await;
    db.transaction(async |tx| tx.execute(INSERT, &[&5]).await)
        .await
        .unwrap();
    assert_eq!(fixture.admin.ints("SELECT id FROM t").await, [2]);
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server"]
async fn the_callers_own_error_rolls_back_and_comes_through() {
    #[derive(Debug, PartialEq)]
    enum Shop {
        SoldOut,
        Database,
    }
    impl From<Error> for Shop {
        fn from(_: Error) -> Self {
            Self::Database
        }
    }
    let fixture = Fixture::new().await;
    let db = fixture.pool().await;
    let sale = db.try_transaction(async |tx| {
        tx.execute(INSERT, &[&1]).await?;
        Err::<(), _>(Shop::SoldOut)
    });
    assert_eq!(sale.await, Err(Shop::SoldOut));
    assert_eq!(fixture.admin.open_transactions().await, 0);
    assert_eq!(fixture.stored().await, [0; 0]);
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server"]
async fn options_apply_to_one_transaction() {
    let fixture = Fixture::new().await;
    let db = fixture.pool().await;
    let show = "SELECT current_setting('transaction_isolation') || ', ' \
                || current_setting('transaction_read_only')";
    let strict = TransactionOptions::from(Isolation::RepeatableRead).read_only();
    for (n, options, expected) in [
        (1, strict, "repeatable read, on"),
        (2, TransactionOptions::default(), "read committed, off"),
    ] {
        // Its id has to be cleared along with the next BEGIN.
        db.execute(INSERT, &[&n]).await.unwrap();
        let row = db.transaction_with(options, async |tx| tx.query_one(show, &[]).await);
        assert_eq!(row.await.unwrap().get::<_, &str>(0), expected);
    }
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server"]
async fn a_savepoint_revives_a_failed_transaction() {
    let fixture = Fixture::new().await;
    let db = fixture.pool().await;
    let tx = db.begin().await.unwrap();
    tx.execute(INSERT, &[&1]).await.unwrap();
    tx.batch_execute("SAVEPOINT attempt").await.unwrap();
    tx.execute(INSERT, &[&1]).await.unwrap_err();
    let sent = fixture.relay.round_trips();
    assert_fails(
        tx.execute(INSERT, &[&2]).await,
        ErrorKind::RolledBack,
        "duplicate key",
    );
    assert_fails(
        tx.batch_execute("COMMIT").await,
        ErrorKind::Misuse,
        "SAVEPOINT",
    );
    assert_eq!(fixture.relay.round_trips(), sent);
    tx.batch_execute("ROLLBACK TO attempt").await.unwrap();
    tx.execute(INSERT, &[&3]).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(fixture.stored().await, [1, 3]);
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server"]
async fn no_commit_of_a_failed_transaction_is_taken_for_a_success() {
    let fixture = Fixture::new().await;
    let db = fixture.pool().await;
    let rolled_back = |result| assert_fails::<(), _>(result, ErrorKind::RolledBack, "rolled back");

    let mut tx = db.begin().await.unwrap();
    tx.execute(INSERT, &[&1]).await.unwrap();
    tx.raw()
        .await
        .unwrap()
        .batch_execute("SELECT 1 / 0")
        .await
        .unwrap_err();
    rolled_back(tx.commit().await);

    let mut lease = db.acquire().await.unwrap();
    lease.batch_execute("BEGIN").await.unwrap();
    lease.execute("SELECT 1 / 0", &[]).await.unwrap_err();
    rolled_back(lease.batch_execute("COMMIT").await);

    lease
        .raw()
        .batch_execute("BEGIN; SELECT 1 / 0")
        .await
        .unwrap_err();
    rolled_back(lease.batch_execute("COMMIT").await);

    lease.execute(INSERT, &[&2]).await.unwrap();
    assert_eq!(fixture.stored().await, [2]);
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server"]
async fn a_dropped_or_forgotten_guard_takes_no_later_write_with_it() {
    let fixture = Fixture::new().await;
    let setup = "CREATE TEMP TABLE once (n int4)";
    let db = fixture.builder().after_connect(move |client| {
        Box::pin(async move { Ok(client.batch_execute(setup).await?) })
    });
    let db = db.connect().await.unwrap();
    let before = pid(&db).await;
    let tx = db.begin().await.unwrap();
    tx.execute(INSERT, &[&1]).await.unwrap();
    drop(tx);

    let mut lease = db.acquire().await.unwrap();
    let tx = lease.begin().await.unwrap();
    tx.execute(INSERT, &[&2]).await.unwrap();
    std::mem::forget(tx);
    lease.execute(INSERT, &[&3]).await.unwrap();
    let tx = lease.begin().await.unwrap();
    tx.execute(INSERT, &[&4]).await.unwrap();
    drop(tx);
    lease.raw().execute(INSERT, &[&5]).await.unwrap();
    assert_eq!(fixture.stored().await, [3, 5]);
    drop(lease);
    assert_eq!(pid(&db).await, before);
}
