//! What ends a query under total packet loss. The driver sets only keepalive's idle time, so the
//! rest is up to the kernel's parameters.

use std::time::Duration;

use millpond_mysql::{ErrorKind, Pool};
use millpond_testkit::{Kind, OwnNetwork, Server, eventually};
use tokio::time::{Instant, sleep, timeout};

/// Set it to measure under the kernel's defaults, which takes a quarter of an hour.
const KERNEL_DEFAULTS: &str = "MILLPOND_KERNEL_DEFAULTS";

#[tokio::test]
#[ignore = "needs MySQL and nftables"]
async fn the_kernels_parameters_bound_a_query_under_total_packet_loss() {
    let name = "loss::the_kernels_parameters_bound_a_query_under_total_packet_loss";
    let Some(network) = OwnNetwork::enter(name) else {
        return;
    };
    let mut limit = Duration::from_secs(1200);
    if std::env::var_os(KERNEL_DEFAULTS).is_none() {
        network.set("tcp_keepalive_intvl", 5);
        network.set("tcp_keepalive_probes", 3);
        network.set("tcp_retries2", 6);
        limit = Duration::from_secs(35);
    }
    let server = Server::start(Kind::Mysql).await;
    let (pool, admin) = (Pool::connect(server.url()).await.unwrap(), server.admin());
    admin.execute("CREATE TABLE t (n int)").await;
    let (mut early, mut late) = (pool.acquire().await.unwrap(), pool.acquire().await.unwrap());
    let sleeps = "SELECT count(*) FROM information_schema.processlist WHERE state = 'User sleep'";
    let received = async {
        let outcome = early.query_drop("INSERT INTO t SELECT SLEEP(3600)").await;
        (outcome.unwrap_err(), Instant::now())
    };
    let never_received = async {
        eventually("the query runs", async || admin.int(sleeps).await == 1).await;
        // Lets the delayed acknowledgement through, so that only keepalive can end that query.
        sleep(Duration::from_millis(500)).await;
        network.lose_packets(server.addr().port());
        let lost = Instant::now();
        late.query_drop("SELECT 1").await.unwrap_err();
        (lost, lost.elapsed())
    };
    let both = timeout(limit * 2, async { tokio::join!(received, never_received) });
    let ((error, failed), (lost, unacknowledged)) = both.await.expect("a query hangs");
    let acknowledged = failed - lost;
    println!("acknowledged: {acknowledged:.1?}; unacknowledged: {unacknowledged:.1?}; {error}");
    assert!(acknowledged < limit && unacknowledged < limit);
    assert_eq!(error.kind(), ErrorKind::OutcomeUnknown);
}
