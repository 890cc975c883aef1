//! What ends a query under total packet loss. The driver sets only keepalive's idle time, so the
//! rest is up to the kernel's parameters.

use std::time::Duration;

use millpond_conformance::server::connecting::assert_packet_loss_ends;
use millpond_mysql::Pool;
use millpond_testkit::{Kind, OwnNetwork, Server};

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
    let write = async {
        let outcome = early.query_drop("INSERT INTO t SELECT SLEEP(3600)").await;
        outcome.unwrap_err()
    };
    let later_call = async { drop(late.query_drop("SELECT 1").await.unwrap_err()) };
    assert_packet_loss_ends(&network, &server, limit, write, later_call).await;
}
