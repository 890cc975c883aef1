//! A worker process, seen from outside.

use std::process::Stdio;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::task::JoinHandle;

use crate::ledger::Ledger;
use crate::protocol::{Job, Order};

pub(crate) struct Worker {
    child: Child,
    listener: JoinHandle<()>,
    ledger: Arc<Mutex<Ledger>>,
}

impl Worker {
    pub(crate) fn start(job: &Job) -> Self {
        // This path still leads here after a rebuild has replaced the program's file.
        let mut child = Command::new("/proc/self/exe")
            .args(["--job", &serde_json::json!(job).to_string()])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .expect("start a worker");
        let mut lines = BufReader::new(child.stdout.take().expect("a pipe")).lines();
        let ledger = Arc::<Mutex<Ledger>>::default();
        let shared = Arc::clone(&ledger);
        let listener = tokio::spawn(async move {
            while let Some(line) = lines.next_line().await.expect("hear the worker") {
                let event = serde_json::from_str(&line).expect("an event");
                shared.lock().record(event);
            }
        });
        Self {
            child,
            listener,
            ledger,
        }
    }

    pub(crate) fn acknowledged(&self) -> usize {
        self.ledger.lock().acknowledged.len()
    }

    pub(crate) async fn order(&mut self, order: Order) {
        let input = self.child.stdin.as_mut().expect("a pipe");
        let line = format!("{}\n", serde_json::json!(order));
        // A worker that has died is reported by `stop`.
        let _ = input.write_all(line.as_bytes()).await;
    }

    /// Lets the calls under way finish, and the pool close.
    pub(crate) async fn stop(mut self) -> Ledger {
        // Waiting closes the worker's input.
        let status = self.child.wait().await.expect("wait for the worker");
        let mut ledger = self.into_ledger().await;
        if !status.success() {
            ledger.violation(format!("the worker ended with {status}"));
        }
        ledger
    }

    pub(crate) async fn kill(mut self) -> Ledger {
        self.child.kill().await.expect("kill the worker");
        self.into_ledger().await
    }

    async fn into_ledger(self) -> Ledger {
        self.listener.await.expect("hear the worker");
        std::mem::take(&mut self.ledger.lock())
    }
}
