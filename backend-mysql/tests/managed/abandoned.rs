use std::time::Duration;

use millpond_mysql::mysql_async::TxOpts;
use millpond_mysql::mysql_async::prelude::*;
use millpond_mysql::{ErrorKind, Pool};
use millpond_testkit::{Fault, Kind, PATIENCE, Server};

use crate::support::{Fixture, INSERT, assert_fails, session};

const MINE: &str = "SELECT 'mine'";
const SLEEP: &str = "SELECT SLEEP(600)";

fn mine() -> Option<String> {
    Some("mine".to_owned())
}

#[tokio::test]
#[ignore = "needs a MySQL server"]
async fn a_managed_call_that_ends_soon_keeps_its_connection_and_its_reply() {
    let fixture = Fixture::new().await;
    let db = fixture.pool().await;
    let before = session(&db).await;
    for drop_a_transaction in [false, true] {
        let mut lease = db.acquire().await.unwrap();
        if drop_a_transaction {
            drop(lease.start_transaction(TxOpts::new()).await.unwrap());
        }
        let blocked = fixture.block().await;
        fixture
            .abandon(lease.query_drop(&blocked), "GET_LOCK")
            .await;
        fixture.unblock().await;
        assert_eq!(lease.query_first(MINE).await.unwrap(), mine());
    }
    let blocked = fixture.block().await;
    let mut lease = db.acquire().await.unwrap();
    fixture
        .abandon(lease.exec_drop(&blocked, ()), "GET_LOCK")
        .await;
    fixture.unblock().await;
    drop(lease);
    assert_eq!(db.query_first(MINE).await.unwrap(), mine());
    assert_eq!(session(&db).await, before);
}

#[tokio::test]
#[ignore = "needs a MySQL server"]
async fn no_later_borrower_or_managed_call_reads_an_abandoned_raw_reply() {
    #[derive(Clone, Copy, Debug)]
    enum Next {
        Raw,
        RawThroughOneBorrow,
        Managed,
        Nothing,
    }
    let fixture = Fixture::new().await;
    let db = fixture.pool().await;
    for drop_a_transaction in [false, true] {
        for next in [
            Next::Raw,
            Next::RawThroughOneBorrow,
            Next::Managed,
            Next::Nothing,
        ] {
            let mut lease = db.acquire().await.unwrap();
            if drop_a_transaction {
                drop(lease.start_transaction(TxOpts::new()).await.unwrap());
            }
            let blocked = fixture.block().await;
            let conn = lease.raw();
            fixture.abandon(conn.query_drop(&blocked), "GET_LOCK").await;
            fixture.unblock().await;
            let case = format!("{next:?}, after a dropped transaction: {drop_a_transaction}");
            match next {
                // In these two the pool can see nothing amiss, and protects only the next borrower.
                Next::RawThroughOneBorrow => drop(conn.query_drop(MINE).await),
                Next::Raw if drop_a_transaction => drop(lease.raw().query_drop(MINE).await),
                Next::Raw => assert!(lease.raw().query_drop(MINE).await.is_err(), "{case}"),
                Next::Managed => assert!(lease.query_drop(MINE).await.is_err(), "{case}"),
                Next::Nothing => {}
            }
            drop(lease);
            let token = db.exec_first("SELECT ?", (&case,)).await.unwrap();
            assert_eq!(token, Some(case));
        }
    }
}

#[tokio::test]
#[ignore = "needs a MySQL server"]
async fn a_call_that_runs_on_is_stopped_whatever_its_lease_does_next() {
    let fixture = Fixture::new().await;
    let db = fixture.pool().await;
    for next in 0..4 {
        let mut lease = db.acquire().await.unwrap();
        fixture.abandon(lease.query_drop(SLEEP), SLEEP).await;
        match next {
            0 => assert_fails(
                lease.query_drop(MINE).await,
                ErrorKind::Disconnected,
                "cancelled",
            ),
            1 => assert!(lease.raw().query_drop(MINE).await.is_err()),
            2 => assert!(lease.is_disconnected()),
            _ => {
                lease.discard();
                fixture.until_stopped(SLEEP).await;
                continue;
            }
        }
        drop(lease);
        fixture.until_stopped(SLEEP).await;
    }
    // Here the driver shows no sign of the call.
    let mut lease = db.acquire().await.unwrap();
    drop(lease.start_transaction(TxOpts::new()).await.unwrap());
    fixture.abandon(lease.raw().query_drop(SLEEP), SLEEP).await;
    drop(lease);
    fixture.until_stopped(SLEEP).await;
}

#[tokio::test]
#[ignore = "needs a MySQL server"]
async fn a_call_past_its_deadline_is_stopped_even_while_its_lease_is_held() {
    let fixture = Fixture::new().await;
    let db = fixture.builder().call_timeout(Duration::from_millis(700));
    let mut lease = db.connect().await.unwrap().acquire().await.unwrap();
    assert_fails(
        lease.query_drop(SLEEP).await,
        ErrorKind::CallTimeout,
        "700ms",
    );
    fixture.until_stopped(SLEEP).await;
}

#[tokio::test]
#[ignore = "needs a MySQL server"]
async fn a_stalled_transaction_gives_up_its_locks_on_the_server() {
    let fixture = Fixture::new().await;
    let db = fixture.pool().await;
    let mut tx = db.begin().await.unwrap();
    tx.exec_drop(INSERT, (1,)).await.unwrap();
    fixture.relay.existing(Fault::Swallow);
    assert_fails(
        tx.exec_drop(INSERT, (2,)).await,
        ErrorKind::Disconnected,
        "no reply came",
    );
    drop(tx);
    let insert = tokio::time::timeout(PATIENCE, db.exec_drop(INSERT, (1,)));
    insert.await.unwrap().unwrap();
}

#[tokio::test]
#[ignore = "needs a MySQL server"]
async fn a_query_is_not_cut_because_another_server_does_not_know_it() {
    let (home, other) = tokio::join!(Server::shared(Kind::Mysql), Server::start(Kind::Mysql));
    let relay = millpond_testkit::Relay::to(home.addr());
    let db = Pool::connect(home.account().url_via(relay.addr()))
        .await
        .unwrap();
    let mut lease = db.acquire().await.unwrap();
    relay.retarget(other.addr());
    let dials = relay.dials();
    lease.query_drop("SELECT SLEEP(3)").await.unwrap();
    assert!(relay.dials() > dials, "the pool never asked");
}
