//! The words of each error. Line numbers are left out, so that editing this file changes none.

use std::fmt::Debug;

use futures_util::future::join_all;
use insta::assert_snapshot;
use millpond_core::{Error, ErrorKind, Pool};
use tokio::time::sleep;

use crate::server::{Door, Server, request};
use crate::{ms, secs};

fn words<T: Debug, E: Debug>(outcome: Result<T, E>) -> String {
    let text = format!("{:?}", outcome.unwrap_err());
    let parts = text.split(concat!(file!(), ":"));
    let parts = parts.map(|part| part.trim_start_matches(char::is_numeric));
    parts.collect::<Vec<_>>().join("SITE")
}

async fn failing(door: Door) -> Pool<Server> {
    let server = Server::default();
    server.state().door = door;
    server.builder().name("orders").max_size(2).lazy().unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_busy_pool_groups_its_holders_by_site() {
    let pool = Server::default().pool_of(4).await;
    let mut held = vec![pool.acquire().await.unwrap()];
    for _ in 0..3 {
        sleep(secs(20)).await;
        held.push(pool.acquire().await.unwrap());
    }
    let waiter = pool.clone();
    assert_snapshot!(words(tokio::spawn(async move { waiter.acquire().await }).await.unwrap()), @r#"Busy: pool "default" is busy: no connection after 30s (max_size 4: 4 lent, 0 idle; 1 waiting); 3 held at SITE for 30s to 70s; 1 held at SITE for 90s"#);
    assert_snapshot!(words(pool.try_acquire().await), @r#"Busy: pool "default" is busy: every connection is taken"#);
    assert_snapshot!(words(pool.close(secs(2)).await), @r#"Busy: pool "default" did not finish closing within 2s (4 lent, 0 idle); 3 held at SITE for 32s to 72s; 1 held at SITE for 92s"#);
    assert_snapshot!(words(pool.acquire().await), @r#"Closed: pool "default" is closed"#);
}

#[tokio::test(start_paused = true)]
async fn holders_that_wait_for_a_second_connection_are_a_deadlock() {
    let pool = Server::default().pool_of(4).await;
    let first = line!() + 4;
    let tasks = (0..4).map(|_| {
        let pool = pool.clone();
        tokio::spawn(async move {
            let _first = pool.acquire().await.unwrap();
            sleep(ms(10)).await;
            pool.acquire().await.map(drop)
        })
    });
    let outcome = join_all(tasks).await.remove(0).unwrap();
    let text = outcome.clone().unwrap_err().to_string();
    let (file, second) = (file!(), first + 2);
    let sites = format!("taken at {file}:{first}, the second asked for at {file}:{second}");
    assert!(text.contains(&sites), "{text}");
    assert_snapshot!(words(outcome), @r#"Busy: pool "default" is busy: no connection after 30s (max_size 4: 4 lent, 0 idle; 4 waiting); 4 held at SITE for 30s; deadlock: 4 of the 4 leases belong to tasks that are waiting for a second connection (the first taken at SITE, the second asked for at SITE). Pass the lease or the transaction down, drop it first, or take both at once with `acquire_many`"#);
}

#[tokio::test(start_paused = true)]
async fn a_server_that_is_down_is_told_from_a_busy_one() {
    assert_snapshot!(words(request(&failing(Door::WrongPassword).await).await), @r#"Rejected: pool "orders" has no connection: wrong password"#);
    assert_snapshot!(words(request(&failing(Door::Refuses).await).await), @r#"Unavailable: pool "orders" has no connection: db:5432: connection refused"#);
    assert_snapshot!(words(request(&failing(Door::Silent).await).await), @r#"Unavailable: pool "orders" has no connection: the dial had no answer within 5s (`connect_timeout`)"#);
    assert_snapshot!(words(failing(Door::Refuses).await.acquire_within(secs(1)).await), @r#"Unavailable: pool "orders" cannot connect to its server: no connection after 1s (max_size 2: 0 lent, 0 idle; 1 waiting); last dial: db:5432: connection refused"#);
    assert_snapshot!(words(failing(Door::Silent).await.acquire_within(ms(500)).await), @r#"Unavailable: pool "orders" is waiting for its server: no connection after 500ms (max_size 2: 0 lent, 0 idle, 1 opening; 1 waiting)"#);
}

#[tokio::test(start_paused = true)]
async fn the_drivers_error_stays_within_reach() {
    let pool = failing(Door::Refuses).await;
    let error = pool.acquire_within(secs(1)).await.unwrap_err();
    let kind = error.driver().map(std::io::Error::kind);
    assert_eq!(kind, Some(std::io::ErrorKind::ConnectionRefused));
}

#[test]
fn a_chain_of_causes_is_printed_with_nothing_twice() {
    let error = |text| Error::<()>::new(ErrorKind::Unavailable, text);
    let refused = error("I/O error").with_cause("refused");
    let wrapped = error("I/O error").with_cause(refused);
    let printed = error("db:3306").with_cause(wrapped).to_string();
    assert_eq!(printed, "db:3306: I/O error: refused");
}
