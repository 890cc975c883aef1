//! Millpond and its peers, side by side. Run it with `cargo xtask bench`.

#![cfg_attr(
    not(feature = "acquire"),
    allow(dead_code, reason = "a suite alone may use only part of the harness")
)]

#[cfg(feature = "acquire")]
mod acquire;
#[cfg(any(
    feature = "load",
    feature = "mysql",
    feature = "postgres",
    feature = "sqlite"
))]
mod callers;
mod chart;
#[cfg(feature = "faults")]
mod faults;
mod harness;
#[cfg(feature = "load")]
mod load;
mod memory;
#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "postgres")]
mod postgres;
mod report;
#[cfg(any(feature = "load", feature = "mysql", feature = "postgres"))]
mod server;
#[cfg(feature = "sqlite")]
mod sqlite;

use clap::Parser;
use clap::builder::PossibleValuesParser;

use crate::harness::Bench;

type Suite = (&'static str, fn(&mut Bench));

const SUITES: &[Suite] = &[
    #[cfg(feature = "acquire")]
    ("acquire", acquire::run),
    #[cfg(feature = "postgres")]
    ("postgres", postgres::run),
    #[cfg(feature = "mysql")]
    ("mysql", mysql::run),
    #[cfg(feature = "load")]
    ("load", load::run),
    #[cfg(feature = "sqlite")]
    ("sqlite", sqlite::run),
    #[cfg(feature = "faults")]
    ("faults", faults::run),
];

/// Measures Millpond beside its peers, in alternating rounds, and prints medians and ratios.
#[derive(Parser)]
#[command(name = "cargo xtask bench")]
struct Options {
    /// The suites to run. All of them, if none is named.
    #[arg(value_parser = PossibleValuesParser::new(SUITES.iter().map(|suite| suite.0)))]
    suites: Vec<String>,
    /// Runs only the cases whose name contains this text.
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    /// Runs only the cases that have a target.
    #[arg(long)]
    targets: bool,
    /// Fewer and shorter rounds, for a first look.
    #[arg(long)]
    quick: bool,
    /// Prints one JSON object a case instead of tables.
    #[arg(long)]
    json: bool,
    /// Also draws the ratios that have a target, as SVG.
    #[arg(long, value_name = "FILE")]
    chart: Option<std::path::PathBuf>,
}

fn main() -> std::io::Result<()> {
    let options = Options::parse();
    let mut outcomes = Vec::new();
    for &(suite, run) in SUITES {
        if options.suites.is_empty() || options.suites.iter().any(|name| name == suite) {
            let mut bench = Bench::new(suite, &options);
            run(&mut bench);
            outcomes.append(&mut bench.outcomes);
        }
    }
    match &options.chart {
        Some(file) => std::fs::write(file, chart::svg(&outcomes)),
        None => Ok(()),
    }
}
