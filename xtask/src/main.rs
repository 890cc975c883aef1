//! `cargo xtask`: launches the project's demo, tests, simulation and benchmarks.

mod needs;
mod test;

use std::env;
use std::path::Path;
use std::process::{Command, ExitCode};

use millpond_programs::Kind;

const USAGE: &str = "\
Usage: cargo xtask COMMAND

  demo [postgres | mysql | URL]  Watch the pool at work: on SQLite, on a throwaway server
                                 that restarts in mid-run, or reading from your own database
  test [--matrix] [FILTER]       Find or install the servers, then run every test;
                                 --matrix repeats the server tests on all four servers
  sim [ARGS]                     Run the fault simulation (try --help)
  bench [ARGS]                   Run the benchmarks (try --help)
  soak [--minutes N] [ARGS]      Make bank transfers under random faults (try --help)
  dist                           Package the libraries, and build and run new projects on them";

/// Whether the command succeeded, or why it could not be run.
type Outcome = Result<bool, String>;

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let outcome = match arguments.as_slice() {
        [] | ["help" | "--help" | "-h"] | ["test" | "demo" | "dist", "--help" | "-h"] => {
            println!("{USAGE}");
            Ok(true)
        }
        ["demo", rest @ ..] => demo(rest),
        ["test", rest @ ..] => test::run(rest),
        ["sim", rest @ ..] => sim(rest),
        ["bench", rest @ ..] => bench(rest),
        ["soak", rest @ ..] => soak(rest),
        ["dist"] => dist(),
        ["dist", ..] => Err("`dist` takes no arguments".to_owned()),
        [other, ..] => Err(format!("there is no command `{other}`\n\n{USAGE}")),
    };
    match outcome {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(message) => {
            eprintln!("error: {message}");
            ExitCode::FAILURE
        }
    }
}

fn demo(arguments: &[&str]) -> Outcome {
    let mut command = cargo("run", ".");
    command.args(["--package", "millpond-demo"]);
    // Only the driver that this run needs is built.
    let target = arguments.first().copied().unwrap_or("sqlite");
    let kind = Kind::of(target);
    let feature = match kind {
        Some(Kind::Postgres) => "postgres",
        Some(Kind::Mysql) => "mysql",
        None => "sqlite",
    };
    if let Some(kind) = kind.filter(|_| !target.contains([':', '='])) {
        needs::server(kind)?;
    }
    // Cargo would echo the URL, password and all.
    eprintln!("Building the demo");
    run(command
        .args([
            "--quiet",
            "--no-default-features",
            "--features",
            feature,
            "--",
        ])
        .args(arguments))
}

fn sim(arguments: &[&str]) -> Outcome {
    let mut command = cargo("run", ".");
    command.args(["--profile", "sim", "--package", "millpond-sim"]);
    let mut words = arguments.iter().flat_map(|argument| argument.split('='));
    if words.any(|word| word == "--real") {
        // The program itself reports a name that is no server's.
        words
            .next()
            .and_then(Kind::of)
            .map(needs::server)
            .transpose()?;
        command.args(["--features", "real"]);
    }
    run(command.arg("--").args(arguments))
}

fn bench(arguments: &[&str]) -> Outcome {
    // Each suite is a feature, so that a run builds only the peers that it needs.
    let manifest = include_str!("../../bench/Cargo.toml");
    let features = manifest
        .lines()
        .skip_while(|&line| line != "[features]")
        .skip(1)
        .take_while(|line| !line.starts_with('['));
    let suites: Vec<_> = features
        .filter_map(|line| Some(line.split_once(" = ")?.0))
        .filter(|name| arguments.contains(name))
        .collect();
    let mut command = cargo("run", "bench");
    if suites.is_empty() {
        command.arg("--all-features");
    } else {
        command.args(["--no-default-features", "--features", &suites.join(",")]);
    }
    run(command.args(["--release", "--"]).args(arguments))
}

fn soak(arguments: &[&str]) -> Outcome {
    // Naming no backend runs them all.
    let narrows = |word: &&str| ["sqlite", "postgres", "mysql", "--help", "-h"].contains(word);
    for (name, kind) in [("postgres", Kind::Postgres), ("mysql", Kind::Mysql)] {
        if arguments.contains(&name) || !arguments.iter().any(narrows) {
            needs::server(kind)?;
        }
    }
    run(cargo("run", ".")
        .args(["--package", "millpond-soak", "--"])
        .args(arguments))
}

fn dist() -> Outcome {
    needs::server(Kind::Postgres)?;
    needs::server(Kind::Mysql)?;
    run(cargo("run", ".").args(["--package", "millpond-dist"]))
}

/// `cargo SUBCOMMAND` for the workspace in this folder of the project.
fn cargo(subcommand: &str, folder: &str) -> Command {
    let project = Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("xtask lies in the project");
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command
        .args([subcommand, "--manifest-path"])
        .arg(project.join(folder).join("Cargo.toml"));
    // Build scripts that watch these would rebuild whenever plain cargo and xtask take turns.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command
}

fn run(command: &mut Command) -> Outcome {
    let status = command
        .status()
        .map_err(|error| format!("cannot run {}: {error}", command.get_program().display()))?;
    Ok(status.success())
}
