//! The program behind `cargo xtask sim`.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use millpond_sim::scenario::{Profile, Scenario, named_scenarios};
use millpond_sim::search::{self, generate, run_once, shrink};
use millpond_sim::{Run, report};
use rayon::prelude::*;
use serde::Serialize;

/// How many of a search's failures are listed. One for each rule is also shrunk and saved.
const FAILURES_LISTED: usize = 20;

/// Puts the pool through faults in a deterministic simulation, and judges the result.
///
/// It exits with 1 if a rule is broken, and with 2 if it cannot run.
#[derive(Parser)]
#[command(name = "cargo xtask sim", bin_name = "cargo xtask sim")]
struct Options {
    /// Scenarios, by name or as files. One gives its timeline, and several a table [default: all]
    #[arg(value_name = "NAME|FILE", group = "subject")]
    scenarios: Vec<PathBuf>,
    /// Lists the named scenarios
    #[arg(long, group = "subject", conflicts_with_all = ["real", "svg", "profile"])]
    list: bool,
    /// Runs this many random scenarios
    #[arg(long, value_name = "N", group = "subject", conflicts_with_all = ["real", "svg", "profile"])]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    seeds: Option<u32>,
    /// The first seed [default: 0]
    #[arg(long, value_name = "S", requires = "seeds", conflicts_with_all = ["scenarios", "list", "seed"])]
    start: Option<u32>,
    /// Replays one random scenario
    #[arg(long, value_name = "S", group = "subject")]
    seed: Option<u32>,
    /// Simulates only this profile
    #[arg(long)]
    profile: Option<Profile>,
    /// Runs against a throwaway real server, in real time
    #[arg(long, value_name = "SERVER", conflicts_with = "profile")]
    real: Option<Profile>,
    /// Draws the run of one scenario, in its first profile
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Prints JSON. For one scenario, it holds every record
    #[arg(long)]
    json: bool,
    /// How many threads to simulate on [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Where failing seeds are saved as scenario files
    #[arg(long, value_name = "FOLDER", default_value = "target/sim-failures")]
    save_to: PathBuf,
}

fn main() -> ExitCode {
    match execute(&Options::parse()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::from(1),
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(2)
        }
    }
}

/// Returns whether everything passed.
fn execute(options: &Options) -> Result<bool> {
    let threads = options.threads.map_or(0, usize::from);
    rayon::ThreadPoolBuilder::new()
        .num_threads(threads)
        .build_global()?;
    match options.seeds {
        _ if options.list => list(options),
        Some(count) => try_seeds(options, count),
        None => run_scenarios(options),
    }
}

fn list(options: &Options) -> Result<bool> {
    let named = chosen(options)?.into_iter();
    let about: std::collections::BTreeMap<_, _> = named.map(|(name, s)| (name, s.about)).collect();
    let width = about.keys().map(String::len).max().unwrap_or_default();
    let lines = about
        .iter()
        .map(|(name, about)| format!("{name:width$}  {about}\n"));
    print(options, &about, lines.collect())?;
    Ok(true)
}

fn chosen(options: &Options) -> Result<Vec<(String, Scenario)>> {
    if let Some(seed) = options.seed {
        return Ok(vec![(format!("seed-{seed}"), generate(seed))]);
    }
    let named = named_scenarios()?;
    let find = |wanted: &PathBuf| match named.iter().find(|(name, _)| Path::new(name) == wanted) {
        Some(found) => Ok(found.clone()),
        None if wanted.exists() => {
            let name = wanted.file_stem().unwrap_or_default().to_string_lossy();
            Ok((name.into_owned(), wanted.clone()))
        }
        None => bail!(
            "`{}` is neither a file nor a scenario; `--list` names them",
            wanted.display()
        ),
    };
    let files = match options.scenarios.as_slice() {
        [] => named.clone(),
        wanted => wanted.iter().map(find).collect::<Result<_>>()?,
    };
    let load = |(name, file): (String, PathBuf)| Ok((name, Scenario::load(&file)?));
    files.into_iter().map(load).collect()
}

fn run_scenarios(options: &Options) -> Result<bool> {
    let scenarios = chosen(options)?;
    let single = scenarios.len() == 1;
    ensure!(
        single || options.svg.is_none(),
        "`--svg` draws one scenario; name it"
    );
    let about = scenarios
        .first()
        .map(|(_, s)| s.about.clone())
        .unwrap_or_default();
    let runs = match options.real {
        Some(server) => run_for_real(scenarios, server)?,
        None => simulate(&scenarios, options.profile),
    };
    ensure!(!runs.is_empty(), "nothing that was chosen can run there");
    if let Some(file) = &options.svg {
        fs::write(file, report::picture(&runs[0])).with_context(|| file.display().to_string())?;
    }
    let timelines = runs.iter().filter(|run| single || !run.verdict.passed);
    let timelines: String = timelines
        .map(|run| format!("\n{}", report::timeline(run)))
        .collect();
    if single {
        print(
            options,
            &runs,
            format!("{about}\n{timelines}").trim_start().to_owned(),
        )?;
    } else {
        let verdicts = runs.iter().map(|run| {
            serde_json::json!({ "name": run.name, "profile": run.profile, "verdict": run.verdict })
        });
        print(
            options,
            &verdicts.collect::<Vec<_>>(),
            report::table(&runs) + &timelines,
        )?;
    }
    Ok(runs.iter().all(|run| run.verdict.passed))
}

fn simulate(scenarios: &[(String, Scenario)], only: Option<Profile>) -> Vec<Run> {
    let runs = scenarios.par_iter().flat_map(|(name, scenario)| {
        let mut profiles = scenario.profiles();
        profiles.retain(|&profile| only.is_none_or(|only| only == profile));
        let run = move |profile| Run::simulate(name.clone(), scenario.clone(), profile);
        profiles.into_par_iter().map(run)
    });
    runs.collect()
}

#[cfg(feature = "real")]
fn run_for_real(mut scenarios: Vec<(String, Scenario)>, server: Profile) -> Result<Vec<Run>> {
    scenarios.retain(|(name, scenario)| {
        let obstacle = millpond_sim::real::obstacle(scenario, server);
        obstacle
            .inspect(|why| eprintln!("cannot run {name}: {why}"))
            .is_none()
    });
    let progress = progress_bar(scenarios.len() as u64)?;
    let runs = progress.wrap_iter(scenarios.into_iter());
    runs.map(|(name, scenario)| millpond_sim::real::run(name, scenario, server))
        .collect()
}

#[cfg(not(feature = "real"))]
fn run_for_real(_: Vec<(String, Scenario)>, _: Profile) -> Result<Vec<Run>> {
    bail!("`--real` needs the `real` feature, which `cargo xtask sim` turns on for it")
}

fn try_seeds(options: &Options, count: u32) -> Result<bool> {
    let first = options.start.unwrap_or(0);
    let last = first.checked_add(count - 1);
    let last = last.with_context(|| format!("seeds end at {}", u32::MAX))?;
    let (progress, began) = (progress_bar(count.into())?, Instant::now());
    let findings = search::search(first..=last, || progress.inc(1));
    progress.finish_and_clear();
    let rate = f64::from(count) / began.elapsed().as_secs_f64() * 60.0;
    eprintln!("{rate:.0} seeds a minute");

    let mut text = report::coverage(&findings);
    let mut rules_saved = Vec::new();
    for (index, (&seed, violation)) in findings.failures.iter().enumerate() {
        let (rule, detail) = (violation.rule, &violation.detail);
        let is_new = !rules_saved.contains(&rule);
        if is_new || index < FAILURES_LISTED {
            text += &format!("FAIL {rule}: {detail}\n  replay: cargo xtask sim --seed {seed}\n");
        }
        if is_new {
            rules_saved.push(rule);
            let breaks_it = |s: &Scenario| run_once(s.clone()).verdict.broken().any(|r| r == rule);
            let mut scenario = shrink(generate(seed), breaks_it);
            scenario.about = format!("Shrunk from seed {seed}, which broke {rule}.");
            let file = options.save_to.join(format!("seed-{seed}.toml"));
            fs::create_dir_all(&options.save_to)
                .and_then(|()| fs::write(&file, scenario.to_toml()))
                .with_context(|| file.display().to_string())?;
            text += &format!("  shrunk: cargo xtask sim {}\n", file.display());
        }
    }
    let (failed, digest) = (findings.failures.len(), findings.digest);
    text += &format!("seeds {first} to {last}: {failed} of {count} failed, digest {digest:016x}\n");
    print(options, &findings, text)?;
    Ok(failed == 0)
}

fn progress_bar(length: u64) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}, {eta} left")?;
    Ok(ProgressBar::new(length)
        .with_style(style)
        .with_finish(indicatif::ProgressFinish::AndClear))
}

fn print(options: &Options, data: &impl Serialize, text: String) -> Result<()> {
    let output = if options.json {
        serde_json::to_string_pretty(data)? + "\n"
    } else {
        text
    };
    match io::stdout().write_all(output.as_bytes()) {
        // A reader such as `head` may have seen enough.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
