//! Bank transfers under random faults. Run it with `cargo xtask soak`.
//!
//! This process runs the servers, injects the faults and keeps the ledger. Each pool lives in a
//! worker process that holds nothing else, so whatever grows there is the pool's.

mod faults;
mod ledger;
mod protocol;
mod run;
mod site;
mod supervisor;
mod worker;

use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, ValueEnum};
use futures_util::future::join_all;

use crate::protocol::Backend;

/// Makes bank transfers on each backend under random restarts, kills, network faults and
/// cancellations, then audits the books and the pool's use of resources.
#[derive(Parser)]
#[command(name = "cargo xtask soak")]
struct Options {
    /// The backends to run, side by side. All of them, if none is named.
    backends: Vec<Backend>,
    /// How long to run. A fraction will do.
    #[arg(long = "minutes", value_name = "N", default_value = "1", value_parser = minutes)]
    length: Duration,
    /// Callers on each backend.
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u16).range(1..))]
    callers: u16,
    /// Each caller's mean pause between calls, such as 2s. Paced callers arrive in bursts.
    #[arg(long, default_value = "0s", value_parser = humantime::parse_duration)]
    pause: Duration,
    /// Chooses the faults and their order. Timing is real, so no run repeats exactly.
    #[arg(long, default_value_t = fastrand::u32(..), hide_default_value = true)]
    seed: u32,
    /// Runs as a worker, on this job.
    #[arg(long, hide = true)]
    job: Option<String>,
}

fn minutes(text: &str) -> Result<Duration, &'static str> {
    let minutes = text.parse().ok().filter(|n| (0.1..=10_080.).contains(n));
    let minutes: f64 = minutes.ok_or("expected a number from 0.1 to 10080, which is a week")?;
    Ok(Duration::from_secs_f64(minutes * 60.))
}

#[tokio::main]
async fn main() -> ExitCode {
    let options = Options::parse();
    if let Some(job) = &options.job {
        worker::work(serde_json::from_str(job).expect("a job")).await;
        return ExitCode::SUCCESS;
    }
    println!(
        "Soaking for {} with {} callers a backend, seed {}",
        humantime::format_duration(options.length),
        options.callers,
        options.seed
    );
    let runs = Backend::value_variants()
        .iter()
        .filter(|backend| options.backends.is_empty() || options.backends.contains(backend))
        .map(|&backend| run::soak(backend, &options));
    if join_all(runs).await.contains(&false) {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    }
}
