use millpond_mysql::mysql_async::Params;
use millpond_mysql::mysql_async::prelude::*;
use millpond_mysql::{Error, ErrorKind, Pool, Row};
use millpond_testkit::{Kind, Server};

use crate::support::{Fixture, INSERT, assert_fails, int, session};

/// Every form of call, with borrowed arguments, as a web handler would make them.
async fn handler(url: &String, sku: &str, n: i32) -> Result<Option<i64>, Error> {
    let db = Pool::connect(url).await?;
    let sql = "INSERT INTO t (n) VALUES (LENGTH(?))";
    db.transaction(async move |tx| {
        tx.exec_drop(sql, (sku,)).await?;
        Ok(())
    })
    .await?;
    db.transaction(async |tx| tx.exec_drop(INSERT, (n,)).await)
        .await?;
    let mut tx = db.begin().await?;
    tx.exec_drop(INSERT, (n + 1,)).await?;
    tx.commit().await?;
    let mut lease = db.acquire().await?;
    lease
        .transaction(async |tx| tx.exec_drop(INSERT, (n + 2,)).await)
        .await?;
    lease.ping().await?;
    let _: Vec<i32> = db.read().query(format!("SELECT {n}")).await?;
    let total: Option<i64> = db
        .exec_first("SELECT SUM(n) FROM t WHERE n > ?", (0,))
        .await?;
    Ok(total)
}

#[tokio::test]
#[ignore = "needs a MySQL server"]
async fn every_form_of_call_runs_in_a_future_that_is_send() {
    let fixture = Fixture::new().await;
    let (url, sku) = (fixture.account.url(), String::from("abc"));
    let total = tokio::spawn(async move { handler(&url, &sku, 10).await });
    assert_eq!(total.await.unwrap().unwrap(), Some(3 + 10 + 11 + 12));
}

#[tokio::test]
#[ignore = "needs a MySQL server"]
async fn results_and_mistakes_are_reported_without_costing_the_connection() {
    let fixture = Fixture::new().await;
    let db = fixture.pool().await;
    let before = session(&db).await;
    let done = db
        .query_drop("INSERT INTO t (n) VALUES (5), (6)")
        .await
        .unwrap();
    assert_eq!((done.affected_rows, done.last_insert_id), (2, Some(1)));
    let done = db
        .exec_drop("UPDATE t SET n = 7 WHERE n = ?", (6,))
        .await
        .unwrap();
    assert_eq!((done.affected_rows, done.last_insert_id), (1, None));
    let named = "SELECT n + :a + :a FROM t WHERE n > :b ORDER BY n";
    let sums: Vec<i32> = db
        .exec(named, params! { "a" => 1, "b" => 0 })
        .await
        .unwrap();
    assert_eq!(sums, [7, 9]);
    assert_eq!(db.query::<i32, _>("SELECT 1; SELECT 2").await.unwrap(), [1]);

    for sql in ["SELECT ?;", "SELECT ? -- note", "\n SELECT ? ; \n"] {
        assert_eq!(db.exec_first(sql, (1,)).await.unwrap(), Some(1), "{sql:?}");
    }

    let database = ErrorKind::Database;
    assert_fails(
        db.exec_drop(INSERT, ()).await,
        database,
        "takes 1 parameters",
    );
    assert_fails(
        db.exec_drop(named, params! { "a" => 1 }).await,
        database,
        "`b`",
    );
    assert_fails(
        db.exec_drop(named, (1, 1, 1)).await,
        database,
        "named params are expected",
    );
    assert_fails(
        db.exec_drop("SELECT ?, :a", Params::Empty).await,
        database,
        "mixed",
    );
    assert_fails(
        db.exec_drop(INSERT, (5,)).await,
        database,
        "Duplicate entry",
    );
    assert_fails(db.query_drop("SELECT 1; SELEKT").await, database, "syntax");
    let mistyped = db
        .query::<i32, _>("SELECT 'secret' AS word")
        .await
        .unwrap_err();
    let mistyped = format!("{mistyped:?}");
    assert!(
        mistyped.contains("`word`") && !mistyped.contains("secret"),
        "{mistyped}"
    );
    assert_eq!(session(&db).await, before);
}

#[tokio::test]
#[ignore = "needs a MySQL server"]
async fn what_needs_a_held_connection_is_refused_on_the_pool() {
    let fixture = Fixture::new().await;
    let db = fixture.pool().await;
    let sent = fixture.relay.round_trips();
    for sql in [
        "BEGIN",
        "COMMIT",
        "SET @a = 1",
        "USE mysql",
        "SELECT LAST_INSERT_ID()",
    ] {
        assert_fails(db.query_drop(sql).await, ErrorKind::Misuse, "`acquire`");
    }
    assert_fails(
        db.read().exec_drop(INSERT, (1,)).await,
        ErrorKind::Misuse,
        "writes",
    );
    assert_eq!(fixture.relay.round_trips(), sent);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a MySQL server"]
async fn no_way_of_taking_a_connection_shows_another_borrowers_id() {
    const ASK: &str = "SELECT LAST_INSERT_ID()";
    let fixture = Fixture::new().await;
    let function = "CREATE PROCEDURE peek() SELECT LAST_INSERT_ID()";
    fixture.admin.execute(function).await;
    let db = fixture.pool().await;
    for way in 0..6 {
        db.exec_drop(INSERT, (way,)).await.unwrap();
        let blocking = db.clone();
        let lease = match way {
            0 => {
                assert_eq!(int(&db, "CALL peek()").await, 0);
                continue;
            }
            1 => {
                let asked = db.transaction(async |tx| tx.query_first(ASK).await);
                assert_eq!(asked.await.unwrap(), Some(0));
                continue;
            }
            2 => db.acquire().await,
            3 => db.try_acquire().await,
            4 => db.acquire_many(1).await.map(|mut leases| leases.remove(0)),
            _ => tokio::task::spawn_blocking(move || blocking.acquire_blocking())
                .await
                .unwrap(),
        };
        assert_eq!(
            lease.unwrap().raw().query_first(ASK).await.unwrap(),
            Some(0),
            "{way}"
        );
    }
    let mut lease = db.acquire().await.unwrap();
    let own = lease.exec_drop(INSERT, (9,)).await.unwrap().last_insert_id;
    assert_eq!((own, lease.last_insert_id()), (Some(7), Some(7)));
    assert_eq!(lease.query_first(ASK).await.unwrap(), own);
}

#[tokio::test]
#[ignore = "needs a MySQL server"]
async fn warnings_and_row_counts_stay_with_their_borrower() {
    let fixture = Fixture::new().await;
    let db = fixture.pool().await;
    let warns = "SELECT CAST('secret' AS SIGNED)";
    db.query_drop(warns).await.unwrap();
    let mut lease = db.acquire().await.unwrap();
    lease.query_drop("SELECT 1").await.unwrap();
    assert_eq!(lease.query::<Row, _>("SHOW WARNINGS").await.unwrap(), []);
    lease.query_drop(warns).await.unwrap();
    assert_eq!(
        lease.query::<Row, _>("SHOW WARNINGS").await.unwrap().len(),
        1
    );
    drop(lease);
    db.query_drop("INSERT INTO t (n) VALUES (1), (2), (3)")
        .await
        .unwrap();
    drop(db.acquire().await.unwrap());
    db.query_drop("DELETE FROM t").await.unwrap();
    let count = db
        .acquire()
        .await
        .unwrap()
        .query_first("SELECT ROW_COUNT()")
        .await;
    assert_eq!(count.unwrap(), Some(-1));
}

#[tokio::test]
#[ignore = "needs a MySQL server"]
async fn the_servers_defaults_cannot_hold_back_a_write() {
    let server = Server::builder(Kind::Mysql)
        .option("autocommit", 0)
        .option("completion-type", "CHAIN")
        .option("character-set-server", "latin1")
        .option("init-connect", "SET time_zone = '+05:00'");
    let server = server.start().await;
    let fixture = Fixture::on(&server).await;
    fixture
        .admin
        .execute("SET autocommit = 1, completion_type = 'NO_CHAIN'")
        .await;
    let db = fixture.pool().await;
    let before = session(&db).await;
    for n in [10, 20] {
        db.exec_drop(INSERT, (n,)).await.unwrap();
        assert_eq!(fixture.stored().await.last(), Some(&n));
        let mut lease = db.acquire().await.unwrap();
        lease.raw().query_drop("BEGIN; COMMIT").await.unwrap();
        lease.exec_drop(INSERT, (n + 1,)).await.unwrap();
        assert_eq!(fixture.stored().await.last(), Some(&(n + 1)));
        let state = lease
            .query_first("SELECT CONCAT(CHAR_LENGTH('🦆'), @@time_zone)")
            .await;
        assert_eq!(state.unwrap(), Some("1+05:00".to_owned()));
    }
    assert_eq!(session(&db).await, before);
}

#[tokio::test]
#[ignore = "needs a MySQL server"]
async fn the_servers_connection_limit_reaches_the_core() {
    let fixture = Fixture::new().await;
    let limit = format!(
        "ALTER USER {} WITH MAX_USER_CONNECTIONS 7",
        fixture.account.user
    );
    fixture.admin.execute(&limit).await;
    assert_eq!(fixture.pool().await.stats().server_limit, Some(7));
}

#[tokio::test]
#[ignore = "needs a MySQL server"]
async fn a_time_zone_that_the_server_does_not_know_fails_at_once() {
    let fixture = Fixture::new().await;
    let target = fixture.target().option("time_zone", "Nowhere/Land");
    assert_fails(
        Pool::connect(target).await,
        ErrorKind::Config,
        "Nowhere/Land",
    );
}

#[tokio::test]
#[ignore = "needs a MySQL server"]
async fn setup_that_would_hold_back_writes_is_refused() {
    let fixture = Fixture::new().await;
    for sql in ["SET autocommit = 0", "BEGIN"] {
        let db = fixture
            .builder()
            .after_connect(move |conn| Box::pin(async move { Ok(conn.query_drop(sql).await?) }));
        assert_fails(db.connect().await, ErrorKind::Config, "autocommit");
    }
}

#[tokio::test]
async fn a_call_that_waits_its_turn_holds_little() {
    let db = Pool::builder("mysql://app@127.0.0.1/shop")
        .min_size(0)
        .lazy()
        .unwrap();
    let sizes = [
        size_of_val(&db.exec_drop("", ())),
        size_of_val(&db.read().exec_drop("", ())),
        size_of_val(&db.acquire()),
    ];
    assert!(sizes.iter().all(|&bytes| bytes < 256), "{sizes:?}");
}
