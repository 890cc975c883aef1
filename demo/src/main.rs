//! Shows the pool at work. Run it with `cargo xtask demo`.

mod databases;
mod show;
mod traffic;

use std::process::ExitCode;

use millpond_core::BoxError;
use millpond_programs::Kind;

#[tokio::main]
async fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let demo = async {
        match arguments.as_slice() {
            [] => run("sqlite").await,
            [target] if !target.starts_with('-') => run(target).await,
            _ => Err("usage: cargo xtask demo [postgres | mysql | URL]".into()),
        }
    };
    // Dropping the demo removes its temporary files.
    let outcome = tokio::select! {
        outcome = demo => outcome,
        Ok(()) = tokio::signal::ctrl_c() => Err("interrupted".into()),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn run(target: &str) -> Result<(), BoxError> {
    match Kind::of(target) {
        #[cfg(feature = "sqlite")]
        None if target == "sqlite" => show::embedded::<millpond_sqlite::Pool>().await,
        #[cfg(feature = "sqlite")]
        None => show::reading::<millpond_sqlite::Pool>(&databases::read_only(target)?).await,
        #[cfg(feature = "postgres")]
        Some(kind @ Kind::Postgres) => show::server::<millpond_postgres::Pool>(kind, target).await,
        #[cfg(feature = "mysql")]
        Some(kind @ Kind::Mysql) => show::server::<millpond_mysql::Pool>(kind, target).await,
        #[cfg(not(all(feature = "sqlite", feature = "postgres", feature = "mysql")))]
        _ => Err("this build lacks that database; use `cargo xtask demo`".into()),
    }
}
