//! Settings, requests and shutdown.

use millpond_sqlite::rusqlite::Connection;
use millpond_testkit::{Kind, Server, eventually};
use tokio::net::TcpStream;

use crate::bank::{Bank, MYSQL, POSTGRES, SQLITE};

async fn moves_money_only_when_it_can(program: &str, url: &str) {
    let mut bank = Bank::start(program, url, &[]).await;
    assert_eq!(bank.get("/healthz").await, (200, "healthy".into()));
    assert_eq!(bank.transfer(2, 1, 300).await, 204);
    assert_eq!(bank.transfer(3, 3, 1000).await, 204);
    assert_eq!(bank.transfer(2, 1, 701).await, 409);
    assert_eq!(bank.transfer(1, 9, 1).await, 409);
    assert_eq!(bank.transfer(1, 2, -1).await, 422);
    assert_eq!(bank.get("/accounts/9").await.0, 404);
    bank.terminate();
    assert!(bank.exit().await.success());

    let again = Bank::start(program, url, &[]).await;
    assert_eq!(again.balances().await, [1300, 700, 1000]);
}

#[tokio::test]
async fn sqlite_moves_money_only_when_it_can() {
    let folder = tempfile::tempdir().unwrap();
    moves_money_only_when_it_can(SQLITE, folder.path().join("bank.db").to_str().unwrap()).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn postgres_moves_money_only_when_it_can() {
    moves_money_only_when_it_can(POSTGRES, &Server::start(Kind::Postgres).await.url()).await;
}

#[tokio::test]
#[ignore = "needs MySQL"]
async fn mysql_moves_money_only_when_it_can() {
    moves_money_only_when_it_can(MYSQL, &Server::start(Kind::Mysql).await.url()).await;
}

#[tokio::test]
async fn the_environment_overrides_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let bank = Bank::start(
        SQLITE,
        folder.path().join("bank.db"),
        &[("POOL_MAX_SIZE", "7")],
    )
    .await;
    let pool = r#"{db_client_connection_pool_name="bank"}"#;
    bank.wait_for_metric(&format!("db_client_connection_max{pool} 7"))
        .await;
    bank.wait_for_metric(&format!("db_client_connection_idle_min{pool} 2"))
        .await;
}

#[tokio::test]
async fn a_bad_setting_stops_the_start_and_is_named() {
    for (variable, value, named) in [
        ("POOL_MAX_SIZ", "7", "`max_siz`"),
        ("POOL_ACQUIRE_TIMEOUT", "soon", "POOL_ACQUIRE_TIMEOUT"),
        ("SETTINGS_FILE", "missing.toml", "missing.toml"),
        ("SETTINGS_FILE", "Cargo.toml", "unknown pool setting"),
    ] {
        let mut bank = Bank::start(SQLITE, ":memory:", &[(variable, value)]).await;
        assert!(!bank.exit().await.success());
        assert!(bank.log().contains(named));
    }
}

#[tokio::test]
async fn a_transfer_in_flight_outlives_the_stop_signal() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("bank.db");
    let mut bank = Bank::start(SQLITE, &file, &[("POOL_ACQUIRE_TIMEOUT", "60s")]).await;
    let writer = "db_client_connection_count{db_client_connection_pool_name=\"bank.writer\",\
                  db_client_connection_state=";
    bank.wait_for_metric(&format!("{writer}\"idle\"}} 1")).await;
    let obstacle = Connection::open(&file).unwrap();
    obstacle.execute_batch("BEGIN IMMEDIATE").unwrap();

    let (status, ()) = tokio::join!(bank.transfer(1, 2, 5), async {
        bank.wait_for_metric(&format!("{writer}\"used\"}} 1")).await;
        bank.terminate();
        let is_closed = async || TcpStream::connect(bank.addr()).await.is_err();
        eventually("new requests are refused", is_closed).await;
        obstacle.execute_batch("COMMIT").unwrap();
    });
    assert_eq!(status, 204);
    assert!(bank.exit().await.success());
    let stored = "SELECT balance FROM accounts WHERE id = 2";
    assert_eq!(obstacle.query_row(stored, [], |row| row.get(0)), Ok(1005));
}
