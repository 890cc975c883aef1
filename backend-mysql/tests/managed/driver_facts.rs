//! What the backend is built around. If one of these fails, its workaround may no longer be needed.

use futures_util::FutureExt;
use millpond_mysql::mysql_async::prelude::*;
use millpond_mysql::mysql_async::{Conn, TxOpts};

use crate::support::Fixture;

async fn connect(fixture: &Fixture) -> Conn {
    let url = format!("{}?prefer_socket=false", fixture.account.url());
    Conn::from_url(url).await.unwrap()
}

#[tokio::test]
#[ignore = "needs a MySQL server"]
async fn the_driver_gives_a_dropped_calls_reply_to_the_next() {
    let fixture = Fixture::new().await;
    for drop_a_transaction in [false, true] {
        let mut conn = connect(&fixture).await;
        if drop_a_transaction {
            drop(conn.start_transaction(TxOpts::new()).await.unwrap());
        }
        let blocked = fixture.block().await;
        fixture.abandon(conn.query_drop(&blocked), "GET_LOCK").await;
        fixture.unblock().await;
        assert_eq!(conn.is_disconnected(), !drop_a_transaction);
        let reply = conn.query_first("SELECT 'mine'").await.unwrap();
        assert_eq!(
            (reply, conn.is_disconnected()),
            (Some("stale".to_owned()), false)
        );
    }
}

#[tokio::test]
#[ignore = "needs a MySQL server"]
async fn too_many_parameters_close_the_connection_at_once() {
    let fixture = Fixture::new().await;
    let statement = connect(&fixture).await.prep("DO 0").await.unwrap();
    let mut conn = connect(&fixture).await;
    drop(conn.exec_iter(statement, (0,)).now_or_never());
    conn.ping().await.unwrap_err();
}

#[tokio::test]
#[ignore = "needs a MySQL server"]
async fn a_statement_and_a_reset_both_ignore_a_change_of_database() {
    let fixture = Fixture::new().await;
    let mut conn = connect(&fixture).await;
    let statement = conn.prep("SELECT COUNT(*) FROM t").await.unwrap();
    conn.query_drop("USE information_schema").await.unwrap();
    assert_eq!(conn.exec_first(statement, ()).await.unwrap(), Some(0));
    assert!(conn.reset().await.unwrap());
    let database = conn.query_first("SELECT DATABASE()").await.unwrap();
    assert_eq!(database, Some("information_schema".to_owned()));
}
