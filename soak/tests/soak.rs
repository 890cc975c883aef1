//! A short soak of each backend.

use std::process::Command;

fn soak(backend: &str) {
    let output = Command::new(env!("CARGO_BIN_EXE_millpond-soak"))
        .args([backend, "--minutes=0.25", "--pause=1s"])
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success() && report.ends_with("passed\n"),
        "{report}{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

#[test]
fn sqlite_keeps_its_books() {
    soak("sqlite");
}

#[test]
#[ignore = "needs a PostgreSQL server"]
fn postgres_keeps_its_books() {
    soak("postgres");
}

#[test]
#[ignore = "needs a MySQL server"]
fn mysql_keeps_its_books() {
    soak("mysql");
}
