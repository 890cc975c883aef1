//! A throwaway Prometheus.

use std::net::SocketAddr;

use rustix::process::Signal;

use super::process::Process;
use crate::{Port, Program};

/// Prometheus scraping one target, cleaned up like a [`Server`](crate::Server).
#[derive(Debug)]
pub struct Prometheus {
    _process: Process,
    port: Port,
}

impl Prometheus {
    /// Scrapes `target`, and evaluates `rules` (the text of a rule file), twice a second.
    pub async fn start(target: SocketAddr, rules: &str) -> Self {
        let (process, port) = (Process::new(Signal::KILL), Port::reserve());
        process.write("rules.yml", rules);
        process.write(
            "prometheus.yml",
            format!(
                "global: {{ scrape_interval: 500ms, evaluation_interval: 500ms }}\n\
                 rule_files: [rules.yml]\n\
                 scrape_configs: [{{ job_name: test, static_configs: [targets: ['{target}']] }}]\n"
            ),
        );
        let mut command = process.command(Program::Prometheus.path());
        command
            .args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"])
            .arg(format!("--web.listen-address={}", port.addr()));
        process
            .start(command, "ready to receive web requests")
            .await;
        Self {
            _process: process,
            port,
        }
    }

    /// The address of its HTTP API.
    pub fn addr(&self) -> SocketAddr {
        self.port.addr()
    }
}
