//! What TCP's own timers cut, and what they must not.

use std::time::Duration;

use futures_util::SinkExt;
use millpond_conformance::server::connecting::assert_packet_loss_ends;
use millpond_postgres::Pool;
use millpond_testkit::{Kind, OwnNetwork, Server};
use tokio::time::sleep;

const LIMIT: Duration = Duration::from_secs(30);

#[tokio::test]
#[ignore = "needs PostgreSQL and nftables"]
async fn a_query_in_flight_fails_within_30_s_of_total_packet_loss() {
    let name = "loss::a_query_in_flight_fails_within_30_s_of_total_packet_loss";
    let Some(network) = OwnNetwork::enter(name) else {
        return;
    };
    let server = Server::start(Kind::Postgres).await;
    let (pool, admin) = (Pool::connect(server.url()).await.unwrap(), server.admin());
    admin.execute_as_owner("CREATE TABLE t (n int)").await;
    let (early, late) = (pool.acquire().await.unwrap(), pool.acquire().await.unwrap());
    let bulky = pool.acquire().await.unwrap();
    let write = "INSERT INTO t SELECT 1 FROM pg_sleep(600)";
    let write = async { early.execute(write, &[]).await.unwrap_err() };
    let later_calls = async {
        // The driver's own method, which the pool does not watch.
        let megabyte = format!("SELECT '{}'", "x".repeat(1 << 20));
        let outcomes = tokio::join!(
            (*late).batch_execute("SELECT 1"),
            (*bulky).batch_execute(&megabyte)
        );
        assert!(outcomes.0.is_err() && outcomes.1.is_err());
    };
    assert_packet_loss_ends(&network, &server, LIMIT, write, later_calls).await;

    drop((early, late, bulky));
    network.mend();
    pool.execute("SELECT 1", &[]).await.unwrap();
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_copy_that_waits_for_a_lock_is_not_taken_for_packet_loss() {
    let server = Server::shared(Kind::Postgres).await;
    let pool = Pool::connect(server.new_account().await.url() + "?tcp_user_timeout=3000")
        .await
        .unwrap();
    pool.batch_execute("CREATE TABLE t (id int PRIMARY KEY, body text)")
        .await
        .unwrap();
    let holder = pool.begin().await.unwrap();
    holder
        .execute("INSERT INTO t VALUES (0, '')", &[])
        .await
        .unwrap();
    let lease = pool.acquire().await.unwrap();
    let copy = async {
        let mut sink = Box::pin(lease.copy_in("COPY t FROM STDIN").await?);
        for id in 0..200 {
            let row = format!("{id}\t{}\n", "x".repeat(100_000));
            sink.send(std::io::Cursor::new(row)).await?;
        }
        sink.as_mut().finish().await
    };
    let release = async {
        // The server reads nothing for this long, and so the TCP window stays shut.
        sleep(Duration::from_secs(8)).await;
        holder.rollback().await.unwrap();
    };
    let (copied, ()): (Result<_, millpond_postgres::tokio_postgres::Error>, ()) =
        tokio::join!(copy, release);
    assert_eq!(copied.unwrap(), 200);
}
