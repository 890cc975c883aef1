//! Prints a case's outcome.

use std::time::Duration;

use crate::harness::Outcome;

pub fn print(outcome: &Outcome, as_json: bool) {
    if as_json {
        return println!("{}", serde_json::json!(outcome));
    }
    println!("\n{}: {}", outcome.suite, outcome.case);
    let names = outcome.results.iter().map(|result| result.name.len());
    let width = names.max().unwrap_or(0);
    for result in &outcome.results {
        print!(
            "  {:width$} {:>12.0}/s {:>10} each  ±{:>2.0}%",
            result.name,
            result.per_second,
            time(1. / result.per_second),
            result.spread * 50.,
        );
        if let (Some(p50), Some(p99)) = (result.p50_seconds, result.p99_seconds) {
            print!("  p50 {:>8}  p99 {:>8}", time(p50), time(p99));
            print!("  heap {:>6} KiB", result.heap_bytes.div_ceil(1024));
        }
        println!();
    }
    for ratio in &outcome.ratios {
        print!("  => {} is {:.2}x {}", ratio.ours, ratio.ratio, ratio.peer);
        match ratio.target {
            Some(target) if ratio.ratio >= target => println!(" (target {target}x: met)"),
            Some(target) => println!(" (target {target}x: MISSED)"),
            None => println!(),
        }
    }
}

fn time(seconds: f64) -> String {
    let time = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
    format!("{time:.1?}").replace(".0ns", "ns")
}
