use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use millpond_conformance::server::connecting::{
    ODD_PASSWORD, assert_password_stays_hidden, odd_urls,
};
use millpond_mysql::ErrorKind::Unavailable;
use millpond_mysql::mysql_async::Opts;
use millpond_mysql::{Credentials, Pool, Target};
use millpond_testkit::{Kind, Server};

use crate::{ask, assert_fails};

#[tokio::test]
#[ignore = "needs MySQL"]
async fn odd_passwords_work_as_pasted() {
    let server = Server::shared(Kind::Mysql).await;
    let account = server.new_account().await;
    let change = format!("ALTER USER {} IDENTIFIED BY '{ODD_PASSWORD}'", account.user);
    server.admin().execute(&change).await;
    let [raw, encoded] = odd_urls(&account);
    let pasted = format!(" \"{}\"\r\n", raw.replace("mysql:", "mariadb:"));
    let opts = Opts::from_url(&encoded).unwrap();
    for target in [Target::from(pasted), encoded.into(), opts.into()] {
        assert_eq!(ask(target, "DATABASE()").await.unwrap(), account.database);
    }
}

#[tokio::test]
#[ignore = "needs MySQL"]
async fn session_options_reach_the_server_and_outlast_a_reset() {
    let url = Server::shared(Kind::Mysql).await.url()
        + "?charset=utf8mb4&collation=utf8mb4_bin&timezone=%2B03:00&compression=on\
           &pool_max_size=1&pool_reset=always";
    let pool = Pool::connect(url).await.unwrap();
    for _ in 0..2 {
        let values =
            "SELECT CONCAT_WS('|', @@collation_connection, @@time_zone, CHAR_LENGTH('🦆'))";
        let found: Option<String> = pool.query_first(values).await.unwrap();
        assert_eq!(found.unwrap(), "utf8mb4_bin|+03:00|1");
    }
}

#[tokio::test]
#[ignore = "needs MySQL"]
async fn each_dial_asks_the_provider_whose_errors_reach_the_caller() {
    let server = Server::shared(Kind::Mysql).await;
    let (first, next) = (server.new_account().await, server.new_account().await);
    let vault = Arc::new(Mutex::new(Some(Credentials::new(
        first.user,
        first.password,
    ))));
    let source = Arc::clone(&vault);
    let pool = Pool::builder(format!("mysql://stale:stale@{}", server.addr()))
        .outage_grace(Duration::ZERO)
        .credentials(move || {
            let credentials = source.lock().unwrap().clone();
            async move { credentials.ok_or(io::Error::other("the vault is sealed")) }
        });
    let pool = pool.connect().await.unwrap();

    *vault.lock().unwrap() = None;
    pool.retire_all();
    assert_fails(
        pool.query_drop("SELECT 1").await,
        Unavailable,
        "the vault is sealed",
    );

    *vault.lock().unwrap() = Some(Credentials::new(&next.user, next.password));
    let user = pool.query_first("SELECT CURRENT_USER()").await.unwrap();
    assert_eq!(user, Some(format!("{}@%", next.user)));
}

#[tokio::test]
#[ignore = "needs MySQL"]
async fn no_password_reaches_debug_an_error_or_a_log() {
    let show = async |url: &str| {
        let (target, builder) = (
            Target::from(Opts::from_url(url).unwrap()),
            Pool::builder(url),
        );
        let pool = Pool::connect(url).await.unwrap();
        let (lease, transaction) = (pool.acquire().await.unwrap(), pool.begin().await.unwrap());
        let health = pool.health().await;
        format!("{target:?} {builder:?} {pool:#?} {lease:#?} {transaction:#?} {health:?}")
    };
    let fail = async |url| {
        let builder = Pool::builder(url).outage_grace(Duration::ZERO);
        builder.connect().await.unwrap_err()
    };
    let account = Server::shared(Kind::Mysql).await.account();
    assert_password_stays_hidden(&account, "Access denied", show, fail).await;
}
