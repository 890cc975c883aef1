use millpond_mysql::mysql_async::prelude::*;
use millpond_mysql::{Pool, Validation};

use crate::support::Fixture;

const INSERT: &str = "INSERT INTO t () VALUES ()";
const UPDATE: &str = "UPDATE t SET n = NULL";

#[tokio::test]
#[ignore = "needs a MySQL server"]
async fn each_kind_of_use_costs_the_fewest_round_trips() {
    let fixture = Fixture::new().await;
    let db = fixture.pool().await;
    let prepared = async || _ = db.exec_drop(INSERT, ()).await.unwrap();
    let text = async || _ = db.query_drop(INSERT).await.unwrap();
    let on_lease = async |sql| {
        _ = db
            .acquire()
            .await
            .unwrap()
            .exec_drop(sql, ())
            .await
            .unwrap()
    };
    let raw = async || db.acquire().await.unwrap().ping().await.unwrap();
    let look = async || _ = db.acquire().await.unwrap().id();
    let transaction = async |commit| {
        let mut tx = db.begin().await.unwrap();
        for _ in 0..3 {
            tx.exec_drop(INSERT, ()).await.unwrap();
        }
        if commit {
            tx.commit().await.unwrap();
        }
    };
    let costs = [
        (
            "a prepared write",
            fixture.warm_cost(|| db.stats(), prepared).await,
            1,
        ),
        (
            "a write as text",
            fixture.warm_cost(|| db.stats(), text).await,
            1,
        ),
        (
            "an update on a lease",
            fixture
                .warm_cost(|| db.stats(), async || on_lease(UPDATE).await)
                .await,
            1,
        ),
        // One clears the id that the borrower before has generated.
        (
            "an insert on a lease",
            fixture
                .warm_cost(|| db.stats(), async || on_lease(INSERT).await)
                .await,
            2,
        ),
        ("raw access", fixture.warm_cost(|| db.stats(), raw).await, 3),
        (
            "a look at the driver's connection",
            fixture.warm_cost(|| db.stats(), look).await,
            0,
        ),
        (
            "three statements",
            fixture
                .warm_cost(|| db.stats(), async || transaction(true).await)
                .await,
            5,
        ),
        (
            "three dropped",
            fixture
                .warm_cost(|| db.stats(), async || transaction(false).await)
                .await,
            5,
        ),
    ];
    for (what, cost, expected) in costs {
        assert_eq!(cost, expected, "{what}");
    }
}

#[tokio::test]
#[ignore = "needs a MySQL server"]
async fn a_session_that_differs_from_the_servers_defaults_is_reset_in_as_few() {
    let fixture = Fixture::new().await;
    let target = fixture.target().option("time_zone", "+05:00");
    let db = Pool::builder(target)
        .max_size(1)
        .validation(Validation::Never);
    let db = db.connect().await.unwrap();
    let raw = async || {
        let mut lease = db.acquire().await.unwrap();
        let zone = lease.raw().query_first("SELECT @@time_zone").await.unwrap();
        assert_eq!(zone, Some("+05:00".to_owned()));
    };
    raw().await;
    assert_eq!(fixture.warm_cost(|| db.stats(), raw).await, 3);
}
