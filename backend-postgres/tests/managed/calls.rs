use millpond_postgres::{Error, ErrorKind, Pool, Reset};

use crate::support::{Fixture, INSERT, assert_fails, int, pid};

/// Every form of call, with borrowed arguments, as a web handler would make them.
async fn handler(url: &String, sku: &str, n: i32) -> Result<i32, Error> {
    drop(Pool::connect(url).await?);
    let db = Pool::builder(url).max_size(20).connect().await?;
    let sql = "INSERT INTO t (n) VALUES (length($1))";
    db.transaction(async move |tx| {
        tx.execute(sql, &[&sku]).await?;
        Ok(())
    })
    .await?;
    db.transaction(async |tx| tx.execute(INSERT, &[&n]).await)
        .await?;
    db.execute(
        "UPDATE t SET n = $1 WHERE n = length($2)",
        &[&(n + 1), &sku],
    )
    .await?;
    let tx = db.begin().await?;
    tx.execute(INSERT, &[&(n + 2)]).await?;
    tx.commit().await?;
    let mut lease = db.acquire().await?;
    lease
        .transaction(async |tx| tx.execute(INSERT, &[&(n + 3)]).await)
        .await?;
    lease.simple_query("SELECT 1").await?;
    let row = db
        .read()
        .query_one("SELECT sum(n)::int4 FROM t WHERE n >= $1", &[&n])
        .await?;
    Ok(row.get(0))
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server"]
async fn every_form_of_call_runs_in_a_future_that_is_send() {
    let fixture = Fixture::new().await;
    let (url, sku) = (fixture.account.url(), String::from("abc"));
    let total = tokio::spawn(async move { handler(&url, &sku, 10).await });
    assert_eq!(total.await.unwrap().unwrap(), 10 + 11 + 12 + 13);
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server"]
async fn results_and_mistakes_are_reported_without_costing_the_connection() {
    let fixture = Fixture::new().await;
    let db = fixture.pool().await;
    let before = pid(&db).await;
    assert_eq!(
        db.execute("INSERT INTO t (n) VALUES (1), (2)", &[])
            .await
            .unwrap(),
        2
    );
    assert_eq!(db.query("SELECT n FROM t", &[]).await.unwrap().len(), 2);
    assert!(
        db.query_opt("SELECT 1 WHERE false", &[])
            .await
            .unwrap()
            .is_none()
    );
    assert_eq!(db.execute("", &[]).await.unwrap(), 0);
    let database = ErrorKind::Database;
    assert_fails(
        db.query_one("SELECT 1 WHERE false", &[]).await,
        database,
        "none",
    );
    assert_fails(
        db.query_opt("SELECT n FROM t", &[]).await,
        database,
        "more than one",
    );
    assert_fails(
        db.execute(INSERT, &[]).await,
        database,
        "expected 1 parameters",
    );
    assert_fails(
        db.execute(INSERT, &[&"text"]).await,
        database,
        "cannot convert",
    );
    assert_fails(db.execute(INSERT, &[&1]).await, database, "duplicate key");
    assert_fails(db.execute("SELECT 'a\0b'", &[]).await, database, "null");
    assert_fails(db.batch_execute("SELECT 'a\0b'").await, database, "null");
    let late_error = "SELECT 1 / (9 - n) FROM generate_series(1, 9) AS n";
    assert_fails(
        db.query_opt(late_error, &[]).await,
        database,
        "division by zero",
    );
    assert_eq!(pid(&db).await, before);
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server"]
async fn what_needs_a_held_connection_is_refused_on_the_pool() {
    let fixture = Fixture::new().await;
    let db = fixture.pool().await;
    let sent = fixture.relay.round_trips();
    for sql in [
        "BEGIN",
        "COMMIT",
        "SET search_path = x",
        "SELECT lastval()",
        "LISTEN x",
    ] {
        assert_fails(db.execute(sql, &[]).await, ErrorKind::Misuse, "`acquire`");
        assert_fails(
            db.batch_execute(sql).await,
            ErrorKind::Misuse,
            "`transaction`",
        );
    }
    assert_fails(
        db.read().execute(INSERT, &[&1]).await,
        ErrorKind::Misuse,
        "writes",
    );
    assert_eq!(fixture.relay.round_trips(), sent);
    db.batch_execute("BEGIN; INSERT INTO t (n) VALUES (1); COMMIT")
        .await
        .unwrap();
    let failing = "BEGIN; INSERT INTO t (n) VALUES (2), (1); COMMIT";
    assert_fails(
        db.batch_execute(failing).await,
        ErrorKind::Database,
        "duplicate key",
    );
    db.execute(INSERT, &[&3]).await.unwrap();
    assert_eq!(fixture.stored().await, [1, 3]);
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server"]
async fn a_copy_given_to_a_managed_call_fails_and_harms_nobody() {
    let fixture = Fixture::new().await;
    let db = fixture.pool().await;
    for sql in ["COPY t FROM STDIN", "COPY t TO STDOUT"] {
        for result in [
            db.execute(sql, &[]).await.map(drop),
            db.batch_execute(sql).await,
        ] {
            assert!(
                result
                    .unwrap_err()
                    .to_string()
                    .contains("COPY needs raw access")
            );
        }
        assert_eq!(int(&db, "SELECT 7").await, 7);
    }
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server"]
async fn an_id_is_not_read_through_a_function_or_raw_access() {
    let fixture = Fixture::new().await;
    let function = "CREATE FUNCTION peek() RETURNS int8 LANGUAGE sql AS 'SELECT lastval()'";
    fixture.admin.execute_as_owner(function).await;
    let db = fixture.pool().await;
    let (database, unset) = (ErrorKind::Database, "not yet defined");
    db.execute(INSERT, &[&1]).await.unwrap();
    assert_fails(db.query("SELECT peek()", &[]).await, database, unset);
    db.execute(INSERT, &[&2]).await.unwrap();
    let raw = db
        .acquire()
        .await
        .unwrap()
        .simple_query("SELECT lastval()")
        .await;
    assert_fails(raw.map_err(Error::from), database, unset);
    db.execute(INSERT, &[&3]).await.unwrap();
    let asked = db.transaction(async |tx| tx.query("SELECT currval('t_id_seq')", &[]).await);
    assert_fails(asked.await, database, unset);
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server"]
async fn state_set_by_a_trigger_is_undone_when_every_loan_ends_in_a_reset() {
    let fixture = Fixture::new().await;
    let trigger = "CREATE FUNCTION mark() RETURNS trigger LANGUAGE plpgsql \
                   AS 'BEGIN SET lock_timeout = 77; RETURN NEW; END'; \
                   CREATE TRIGGER mark BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION mark()";
    fixture.admin.execute_as_owner(trigger).await;
    for (n, reset, left) in [(1, Reset::WhenNeeded, 77), (2, Reset::Always, 0)] {
        let db = fixture.builder().reset(reset).connect().await.unwrap();
        db.execute(INSERT, &[&n]).await.unwrap();
        let setting = "SELECT setting::int4 FROM pg_settings WHERE name = 'lock_timeout'";
        assert_eq!(int(&db, setting).await, left);
    }
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server"]
async fn the_servers_connection_limit_reaches_the_core() {
    let fixture = Fixture::new().await;
    let limit = format!("ALTER ROLE {} CONNECTION LIMIT 7", fixture.account.user);
    fixture.admin.execute(&limit).await;
    let db = fixture.pool().await;
    assert_eq!(db.stats().server_limit, Some(7));
}

#[test]
fn a_waiting_call_is_small() {
    let db = Pool::builder("postgres://app@127.0.0.1/app")
        .lazy()
        .unwrap();
    let size = size_of_val(&db.query_one("SELECT 1", &[]));
    assert!(size <= 512, "{size}");
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server"]
async fn setup_that_would_hold_back_writes_is_refused() {
    let fixture = Fixture::new().await;
    let db = fixture
        .builder()
        .after_connect(|client| Box::pin(async { Ok(client.batch_execute("BEGIN").await?) }));
    assert_fails(
        db.connect().await,
        ErrorKind::Config,
        "left a transaction open",
    );
}

#[tokio::test]
async fn a_call_that_waits_its_turn_holds_little() {
    let db = Pool::builder("postgres://app@127.0.0.1/shop")
        .min_size(0)
        .lazy()
        .unwrap();
    let sizes = [
        size_of_val(&db.query("", &[])),
        size_of_val(&db.read().query("", &[])),
        size_of_val(&db.acquire()),
    ];
    assert!(sizes.iter().all(|&bytes| bytes < 256), "{sizes:?}");
}
