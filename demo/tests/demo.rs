//! The demo, run as a user runs it.

use std::process::Command;

/// Whether it succeeded, and all that it printed.
fn demo(arguments: &[&str]) -> (bool, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_millpond-demo"))
        .args(arguments)
        .output()
        .unwrap();
    (
        output.status.success(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

/// The number that follows `label` in the summary.
fn figure(printed: &str, label: &str) -> u64 {
    let line = printed.lines().find_map(|line| line.strip_prefix(label));
    line.and_then(|line| line.split_whitespace().next()?.parse().ok())
        .unwrap_or_else(|| panic!("{printed}"))
}

#[test]
#[cfg(feature = "sqlite")]
fn on_sqlite_every_order_is_stored() {
    let (succeeded, printed) = demo(&[]);
    assert!(succeeded && figure(&printed, "writes") > 0, "{printed}");
    assert_eq!(figure(&printed, "stored"), figure(&printed, "writes"));
}

#[test]
#[cfg(feature = "sqlite")]
fn a_users_file_is_neither_changed_nor_created() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("100% mine?.db");
    let connection = millpond_sqlite::rusqlite::Connection::open(&path).unwrap();
    connection.execute_batch("CREATE TABLE mine (n)").unwrap();
    let before = std::fs::read(&path).unwrap();
    let (succeeded, printed) = demo(&[path.to_str().unwrap()]);
    assert!(succeeded && figure(&printed, "reads") > 0, "{printed}");
    assert_eq!(std::fs::read(&path).unwrap(), before);

    let missing = folder.path().join("missing.db").display().to_string();
    for target in [format!("sqlite:{missing}?mode=rwc"), missing] {
        assert!(!demo(&[&target]).0);
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}

#[cfg(any(feature = "postgres", feature = "mysql"))]
fn recovers_from_a_restart(server: &str) {
    let (succeeded, printed) = demo(&[server]);
    assert!(
        succeeded && printed.contains("requests succeed again"),
        "{printed}"
    );
    assert!(figure(&printed, "stored") > 0, "{printed}");
}

#[test]
#[cfg(feature = "postgres")]
#[ignore = "needs a PostgreSQL server"]
fn on_postgres_it_recovers_from_a_restart() {
    recovers_from_a_restart("postgres");
}

#[test]
#[cfg(feature = "mysql")]
#[ignore = "needs a MySQL server"]
fn on_mysql_it_recovers_from_a_restart() {
    recovers_from_a_restart("mysql");
}

#[tokio::test]
#[cfg(feature = "postgres")]
#[ignore = "needs a PostgreSQL server"]
async fn a_users_server_is_only_read() {
    use millpond_testkit::{Kind, Server};
    let server = Server::builder(Kind::Postgres)
        .option("log_statement", "mod")
        .start()
        .await;
    let (succeeded, printed) = demo(&[&server.url()]);
    assert!(succeeded && figure(&printed, "reads") > 0, "{printed}");
    assert!(!printed.contains(&server.account().password));
    let log = server.log();
    assert!(
        !log.contains("statement:") && !log.contains("execute"),
        "{log}"
    );
}
