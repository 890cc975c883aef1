//! The metrics, the alert rules and the dashboard, through a real Prometheus.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::process::Command;
use std::time::Duration;

use millpond_testkit::{Kind, Program, Prometheus, Server, eventually};
use serde_json::Value;

use crate::bank::{Bank, MYSQL, POSTGRES, http};

const RULES: &str = include_str!("../../monitoring/alerts.yml");
const DASHBOARD: &str = include_str!("../../monitoring/dashboard.json");
const MANUAL: &str = include_str!("../../../docs/operations.md");

#[test]
#[ignore = "needs prometheus"]
fn each_alert_fires_when_it_should_and_not_before() {
    let mut promtool = Command::new(Program::Promtool.path());
    let output = promtool
        .args(["test", "rules", "monitoring/alerts.test.yml"])
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL and prometheus"]
async fn prometheus_follows_postgres_through_a_restart() {
    follows_a_restart(Kind::Postgres, POSTGRES).await;
}

#[tokio::test]
#[ignore = "needs MySQL and prometheus"]
async fn prometheus_follows_mysql_through_a_restart() {
    follows_a_restart(Kind::Mysql, MYSQL).await;
}

async fn follows_a_restart(kind: Kind, program: &str) {
    let server = Server::start(kind).await;
    let bank = Bank::start(program, server.url(), &[]).await;
    let prometheus = Prometheus::start(bank.addr(), RULES).await;
    let holds = async |condition| until_it_has_data(&prometheus, condition).await;

    let (done, unknown, stop) = (Cell::new(0), Cell::new(0), Cell::new(false));
    // Account 3 only receives, so its balance counts the transfers that were applied.
    let load = async |from| {
        while !stop.get() {
            match bank.transfer(from, 3, 1).await {
                204 => done.set(done.get() + 1),
                502 => unknown.set(unknown.get() + 1),
                // Down, or out of retries on the one busy account.
                status => assert_eq!(status, 503),
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let admin = server.admin();
    admin.execute("UPDATE accounts SET balance = 1000000").await;
    let incident = async {
        holds("rate(millpond_loans_total[1m]) > 0").await;
        holds("millpond_retries_total > 0").await;

        server.stop().await;
        holds("millpond_outage == 1").await;
        holds(r#"ALERTS{alertname="PoolDown"}"#).await;
        let (status, health) = bank.get("/healthz").await;
        assert!(status == 503 && health.contains("refused"), "{health}");

        server.start_again().await;
        holds("millpond_outage == 0").await;
        holds("millpond_rebuilt_total > 0 and millpond_failed_dials_total > 0").await;
        holds("absent(ALERTS{alertname='PoolDown'})").await;
        let before = done.get();
        eventually("transfers resume", async || done.get() > before).await;
        assert_eq!(bank.get("/healthz").await.0, 200);
        stop.set(true);
    };
    tokio::join!(incident, load(1), load(2), load(1), load(2));

    let balances = bank.balances().await;
    assert_eq!(balances.iter().sum::<i64>(), 3_000_000);
    let applied = balances[2] - 1_000_000;
    assert!((done.get()..=done.get() + unknown.get()).contains(&applied));
    let log = bank.log();
    assert_eq!(
        [
            log.matches("outage began").count(),
            log.matches("outage ended").count()
        ],
        [1, 1]
    );

    eventually("the count is the server's own", async || {
        let sessions = admin.sessions().await.len() as f64;
        query(&prometheus, "sum(db_client_connection_count)").await == [sessions]
    })
    .await;
    for expression in dashboard_queries() {
        until_it_has_data(&prometheus, &expression).await;
    }
    let page = bank.get("/metrics").await.1;
    let exported = metric_names(&page);
    assert!(metric_names(RULES).is_subset(&exported));
    assert_eq!(metric_names(MANUAL), exported);
}

fn dashboard_queries() -> Vec<String> {
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let queries = panels.flat_map(|panel| panel["targets"].as_array().unwrap());
    let fill_in = |target: &Value| {
        let expression = target["expr"].as_str().unwrap();
        let expression = expression.replace("$job", "test").replace("$pool", "bank");
        expression
            .replace("$instance", ".*")
            .replace("$__rate_interval", "5m")
    };
    let queries: Vec<_> = queries.map(fill_in).collect();
    assert!(queries.len() > 20);
    queries
}

/// The pool's metrics and labels that `text` mentions.
fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    let names =
        words.filter(|word| word.starts_with("millpond_") || word.starts_with("db_client_"));
    let family = |name| {
        let is_histogram = |(family, _): &(&str, &str)| family.ends_with("_seconds");
        str::rsplit_once(name, '_')
            .filter(is_histogram)
            .map_or(name, |(family, _)| family)
    };
    names.map(family).collect()
}

async fn until_it_has_data(prometheus: &Prometheus, expression: &str) {
    eventually(expression, async || {
        query(prometheus, expression)
            .await
            .iter()
            .any(|value| value.is_finite())
    })
    .await;
}

async fn query(prometheus: &Prometheus, expression: &str) -> Vec<f64> {
    let request = http().get(format!("http://{}/api/v1/query", prometheus.addr()));
    let response = request
        .query(&[("query", expression)])
        .send()
        .await
        .unwrap();
    let answer: Value = response.json().await.unwrap();
    assert_eq!(answer["status"], "success", "{expression}: {answer}");
    let series = answer["data"]["result"].as_array().unwrap().iter();
    series
        .map(|one| one["value"][1].as_str().unwrap().parse().unwrap())
        .collect()
}
