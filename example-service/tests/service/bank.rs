//! The service as a child process, and a client for it.

use std::ffi::OsStr;
use std::fs;
use std::net::SocketAddr;
use std::process::{Child, Command, ExitStatus};

use millpond_testkit::{Port, eventually};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

pub(crate) const MYSQL: &str = env!("CARGO_BIN_EXE_bank-mysql");
pub(crate) const POSTGRES: &str = env!("CARGO_BIN_EXE_bank-postgres");
pub(crate) const SQLITE: &str = env!("CARGO_BIN_EXE_bank-sqlite");

pub(crate) fn http() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().unwrap()
}

pub(crate) struct Bank {
    child: Child,
    log: NamedTempFile,
    port: Port,
    http: reqwest::Client,
}

impl Bank {
    /// Launches `program` with the shipped settings file, and waits until it serves or has ended.
    pub(crate) async fn start(program: &str, url: impl AsRef<OsStr>, env: &[(&str, &str)]) -> Self {
        let (log, port) = (NamedTempFile::new().unwrap(), Port::reserve());
        let child = Command::new(program)
            .env_clear()
            .env("SETTINGS_FILE", "pool.toml")
            .env("DATABASE_URL", url)
            .env("LISTEN", port.addr().to_string())
            .envs(env.iter().copied())
            .stdout(log.as_file().try_clone().unwrap())
            .stderr(log.as_file().try_clone().unwrap())
            .spawn()
            .unwrap();
        let http = http();
        let mut bank = Self {
            child,
            log,
            port,
            http,
        };
        eventually("the service has started or failed", async || {
            bank.log().contains("listening on") || bank.child.try_wait().unwrap().is_some()
        })
        .await;
        bank
    }

    pub(crate) fn addr(&self) -> SocketAddr {
        self.port.addr()
    }

    pub(crate) fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// The status and the body.
    pub(crate) async fn get(&self, path: &str) -> (u16, String) {
        let request = self.http.get(format!("http://{}{path}", self.addr()));
        let response = request.send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    }

    pub(crate) async fn transfer(&self, from: i32, to: i32, amount: i64) -> u16 {
        let body = serde_json::json!({ "from": from, "to": to, "amount": amount });
        let request = self.http.post(format!("http://{}/transfers", self.addr()));
        request.json(&body).send().await.unwrap().status().as_u16()
    }

    pub(crate) async fn balances(&self) -> Vec<i64> {
        let mut balances = Vec::new();
        for id in 1..=3 {
            let (_, body) = self.get(&format!("/accounts/{id}")).await;
            balances.push(body.parse().unwrap());
        }
        balances
    }

    pub(crate) async fn wait_for_metric(&self, line: &str) {
        eventually(line, async || {
            self.get("/metrics").await.1.lines().any(|l| l == line)
        })
        .await;
    }

    pub(crate) fn terminate(&self) {
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
    }

    pub(crate) async fn exit(&mut self) -> ExitStatus {
        eventually("the service has ended", async || {
            self.child.try_wait().unwrap().is_some()
        })
        .await;
        self.child.wait().unwrap()
    }
}

impl Drop for Bank {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        if std::thread::panicking() {
            eprintln!("The service logged:\n{}", self.log());
        }
    }
}
