use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use millpond_conformance::server::connecting::{
    ODD_PASSWORD, assert_password_stays_hidden, odd_urls,
};
use millpond_postgres::ErrorKind::{Rejected, Unavailable};
use millpond_postgres::{Credentials, Pool, Target};
use millpond_testkit::{Authority, Kind, PgBouncer, Server, is_second_run, run_again};

use crate::{ask, assert_fails};

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn odd_passwords_work_as_pasted() {
    let server = Server::shared(Kind::Postgres).await;
    let account = server.new_account().await;
    let change = format!("ALTER ROLE {} PASSWORD '{ODD_PASSWORD}'", account.user);
    server.admin().execute(&change).await;
    let [raw, encoded] = odd_urls(&account);
    let (port, user) = (server.addr().port(), &account.user);
    let keywords = format!("host=127.0.0.1 port={port} user={user} password='{ODD_PASSWORD}'");
    let config: millpond_postgres::tokio_postgres::Config = keywords.parse().unwrap();
    let texts = [format!(" \"{raw}\"\r\n"), encoded, keywords];
    for target in texts.map(Target::from).into_iter().chain([config.into()]) {
        assert_eq!(&ask(target, "user").await.unwrap(), user);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn session_options_reach_the_server() {
    let url = Server::shared(Kind::Postgres).await.url()
        + "?options=-c%20work_mem%3D7MB&schema=My%20App&statement_timeout=9s&application_name=shop";
    let values = "concat_ws('|', current_setting('work_mem'), current_setting('search_path'), \
                  current_setting('statement_timeout'), current_setting('application_name'))";
    assert_eq!(ask(&url, values).await.unwrap(), "7MB|\"My App\"|9s|shop");
    let unknown = format!("{url}&options=-c%20bogus%3D1");
    assert_fails(
        ask(unknown, "1").await,
        Rejected,
        "unrecognized configuration parameter",
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_variables_and_the_password_file_of_the_process_are_read() {
    if is_second_run() {
        let found = ask(
            "postgres://",
            "user || ' ' || current_setting('application_name')",
        );
        assert_eq!(found.await.unwrap(), "app from the environment");
        return;
    }
    let (server, home) = (Server::shared(Kind::Postgres).await, Authority::new("home"));
    let (folder, port) = (server.folder().to_str().unwrap(), server.addr().port());
    let password = server.account().password;
    home.file(
        ".pgpass",
        format!("*:1:*:*:wrong\n{folder}:{port}:app:app:{password}\n"),
    );
    run_again(
        "credentials::the_variables_and_the_password_file_of_the_process_are_read",
        &[
            ("HOME", home.folder().to_str().unwrap()),
            ("PGHOST", folder),
            ("PGPORT", &port.to_string()),
            ("PGUSER", "app"),
            ("PGAPPNAME", "from the environment"),
        ],
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_password_file_is_read_as_saved_unless_others_can_read_it() {
    let (server, home) = (Server::shared(Kind::Postgres).await, Authority::new("home"));
    let line = format!(
        "\u{feff}127.0.0.1:*:app:app:{}\r\n",
        server.account().password
    );
    let path = home.file("passwords", line);
    let url = format!("postgres://app@{}?passfile={path}", server.addr());
    assert_eq!(ask(&url, "user").await.unwrap(), "app");
    assert_fails(
        ask(format!("{url}&dbname=postgres"), "1").await,
        Rejected,
        "no matching line",
    );
    home.file(
        "passwords",
        format!("*:*:*:*:{} \n", server.account().password),
    );
    assert_fails(ask(&url, "1").await, Rejected, "including the white space");
    fs::set_permissions(&path, Permissions::from_mode(0o644)).unwrap();
    assert_fails(ask(&url, "1").await, Rejected, "chmod 600");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn each_dial_asks_the_provider_whose_errors_reach_the_caller() {
    let server = Server::shared(Kind::Postgres).await;
    let (account, admin) = (server.new_account().await, server.admin());
    let vault = Arc::new(Mutex::new(Some(account.password.clone())));
    let source = Arc::clone(&vault);
    let pool = Pool::builder(Target::from(account.url()).option("password", "stale"))
        .outage_grace(Duration::ZERO)
        .credentials(move || {
            let password = source.lock().unwrap().clone();
            let sealed = || io::Error::other("the vault is sealed");
            async move { password.map(Credentials::from_password).ok_or_else(sealed) }
        });
    let pool = pool.connect().await.unwrap();

    *vault.lock().unwrap() = None;
    pool.retire_all();
    assert_fails(
        pool.execute("SELECT 1", &[]).await,
        Unavailable,
        "the vault is sealed",
    );

    admin
        .execute(&format!("ALTER ROLE {} PASSWORD 'next'", account.user))
        .await;
    *vault.lock().unwrap() = Some("next".into());
    pool.execute("SELECT 1", &[]).await.unwrap();
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn no_password_reaches_debug_an_error_or_a_log() {
    let show = async |url: &str| {
        let (target, builder) = (Target::from(url), Pool::builder(url));
        let pool = Pool::connect(url).await.unwrap();
        let (lease, transaction) = (pool.acquire().await.unwrap(), pool.begin().await.unwrap());
        let health = pool.health().await;
        format!("{target:?} {builder:?} {pool:#?} {lease:#?} {transaction:#?} {health:?}")
    };
    let fail = async |url| {
        let builder = Pool::builder(url).outage_grace(Duration::ZERO);
        builder.connect().await.unwrap_err()
    };
    let account = Server::shared(Kind::Postgres).await.account();
    assert_password_stays_hidden(&account, "password authentication failed", show, fail).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL and pgbouncer"]
async fn a_poolers_refusal_of_a_password_is_permanent() {
    let account = Server::shared(Kind::Postgres).await.new_account().await;
    let pooler = PgBouncer::start(&account, &[]).await;
    let url = pooler.url() + "?pgbouncer=true&schema=public";
    assert_eq!(ask(&url, "user").await.unwrap(), account.user);
    assert_fails(
        ask(url.replace('@', "-wrong@"), "1").await,
        Rejected,
        "authentication failed",
    );
}
