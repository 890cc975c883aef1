use millpond_mysql::Pool;
use millpond_testkit::{Fault, Kind, Port, Relay, Server};

use crate::ask;

/// The URL of the first account, with these hosts.
fn url(server: &Server, hosts: &str) -> String {
    server.url().replace(&server.addr().to_string(), hosts)
}

#[tokio::test]
#[ignore = "needs MySQL"]
async fn sockets_names_and_ipv6_are_reached() {
    let server = Server::builder(Kind::Mysql).option("bind-address", "127.0.0.1,::1");
    let server = server.start().await;
    let (socket, port) = (server.socket().display().to_string(), server.addr().port());
    let cases = [
        (
            url(&server, "") + &format!("?socket={socket}"),
            "app@localhost",
        ),
        (url(&server, &socket.replace('/', "%2F")), "app@localhost"),
        (url(&server, &format!("[::1]:{port}")), "app@::1"),
        (server.url(), "app@127.0.0.1"),
    ];
    for (url, expected) in cases {
        assert_eq!(ask(&url, "USER()").await.unwrap(), expected, "{url}");
    }
    let by_name = ask(url(&server, &format!("localhost:{port}")), "@@port");
    assert_eq!(by_name.await.unwrap(), port.to_string());
}

#[tokio::test]
#[ignore = "needs MySQL"]
async fn writes_follow_the_writable_host_past_closed_and_silent_ones() {
    let (old, new) = tokio::join!(Server::start(Kind::Mysql), Server::start(Kind::Mysql));
    for server in [&old, &new] {
        server.admin().execute("CREATE TABLE t (n int)").await;
    }
    new.admin().execute("SET GLOBAL read_only = 1").await;
    let (closed, silent) = (Port::reserve(), Relay::to(old.addr()));
    silent.future(Fault::Swallow);
    let hosts = [closed.addr(), silent.addr(), new.addr(), old.addr()].map(|a| a.to_string());
    let pool = Pool::connect(url(&old, &hosts.join(",")) + "?connect_timeout=3");
    let pool = pool.await.unwrap();
    let asked = silent.dials();
    drop((pool.acquire().await.unwrap(), pool.acquire().await.unwrap()));
    let write = async || pool.query_drop("INSERT INTO t VALUES (1)").await;
    write().await.unwrap();

    old.admin().execute("SET GLOBAL read_only = 1").await;
    new.admin().execute("SET GLOBAL read_only = 0").await;
    if write().await.is_err() {
        write().await.unwrap();
    }
    for server in [&old, &new] {
        assert_eq!(server.admin().int("SELECT count(*) FROM t").await, 1);
    }
    let both = url(&old, &format!("{},{}", new.addr(), old.addr()));
    let reader = ask(both + "?target_session_attrs=read-only", "@@port").await;
    assert_eq!(reader.unwrap(), old.addr().port().to_string());
    assert!(asked > 0);
    assert_eq!(silent.dials(), asked);
}
