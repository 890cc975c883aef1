use std::time::Duration;

use millpond_postgres::ErrorKind;
use millpond_postgres::tokio_postgres::types::Type;
use millpond_testkit::Fault;

use crate::support::{Fixture, assert_fails};

const WRITE: &str = "INSERT INTO t DEFAULT VALUES";

#[tokio::test]
#[ignore = "needs a PostgreSQL server"]
async fn each_kind_of_use_costs_the_fewest_round_trips() {
    let fixture = Fixture::new().await;
    let function = "CREATE FUNCTION mine() RETURNS int4 LANGUAGE sql AS 'SELECT 1'; \
                    CREATE FUNCTION harmless() RETURNS int4 LANGUAGE sql AS 'SELECT 1'";
    fixture.admin.execute_as_owner(function).await;
    let db = fixture.builder().harmless_functions(["harmless"]);
    let db = db.connect().await.unwrap();
    // Long enough for requests that are sent together to count as one.
    fixture.relay.all(Fault::Delay(Duration::from_millis(20)));
    let call = async |sql| drop(db.query(sql, &[]).await.unwrap());
    let on_lease = async || drop(db.acquire().await.unwrap().query(WRITE, &[]).await.unwrap());
    let raw = async || drop(db.acquire().await.unwrap().simple_query("").await.unwrap());
    let transaction = async |first| {
        let tx = db.begin().await.unwrap();
        for sql in [first, WRITE, WRITE] {
            tx.execute(sql, &[]).await.unwrap();
        }
        tx.commit().await.unwrap();
    };
    let tenant = "SELECT set_config('app.tenant', '7', true)";
    let empty = async || db.begin().await.unwrap().commit().await.unwrap();
    let costs = [
        (
            "a write",
            fixture
                .warm_cost(|| db.stats(), async || call(WRITE).await)
                .await,
            1,
        ),
        (
            "a write on a lease",
            fixture.warm_cost(|| db.stats(), on_lease).await,
            1,
        ),
        (
            "a harmless function",
            fixture
                .warm_cost(|| db.stats(), async || call("SELECT harmless()").await)
                .await,
            1,
        ),
        (
            "another function",
            fixture
                .warm_cost(|| db.stats(), async || call("SELECT mine()").await)
                .await,
            2,
        ),
        ("raw access", fixture.warm_cost(|| db.stats(), raw).await, 2),
        (
            "three statements",
            fixture
                .warm_cost(|| db.stats(), async || transaction(WRITE).await)
                .await,
            4,
        ),
        (
            "a local setting",
            fixture
                .warm_cost(|| db.stats(), async || transaction(tenant).await)
                .await,
            4,
        ),
        (
            "an empty transaction",
            fixture.warm_cost(|| db.stats(), empty).await,
            0,
        ),
    ];
    for (what, cost, expected) in costs {
        assert_eq!(cost, expected, "{what}");
    }
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server"]
async fn setup_adds_only_its_own_round_trip_to_a_reset() {
    let fixture = Fixture::new().await;
    let db = fixture.builder().after_connect(|client| {
        Box::pin(async { Ok(client.batch_execute("SET lock_timeout = 5000").await?) })
    });
    let db = db.connect().await.unwrap();
    fixture.relay.all(Fault::Delay(Duration::from_millis(20)));
    let raw = async || drop(db.acquire().await.unwrap().simple_query("").await.unwrap());
    assert_eq!(fixture.warm_cost(|| db.stats(), raw).await, 3);
}

#[tokio::test]
#[ignore = "needs a PostgreSQL server"]
async fn new_sql_with_typed_parameters_takes_one_round_trip_and_is_still_managed() {
    let fixture = Fixture::new().await;
    let db = fixture.pool().await;
    let before = fixture.relay.round_trips();
    let rows = db.query_typed("SELECT $1 + 2", &[(&40, Type::INT4)]).await;
    assert_eq!(rows.unwrap()[0].get::<_, i32>(0), 42);
    assert_eq!(fixture.relay.round_trips() - before, 1);

    let write = db.read().query_typed(WRITE, &[]).await;
    assert_fails(write, ErrorKind::Misuse, "writes");
    let mistyped = db.query_typed("SELECT $1", &[(&"text", Type::INT4)]).await;
    assert_fails(mistyped, ErrorKind::Database, "int4");
    let missing = db.query_typed("SELECT * FROM nowhere", &[]).await;
    assert_fails(missing, ErrorKind::Database, "nowhere");
    assert_eq!((fixture.relay.dials(), db.stats().totals.resets), (1, 0));
}
