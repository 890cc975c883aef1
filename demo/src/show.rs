//! The three demos, and their closing summary.

use std::time::Duration;

use millpond_core::BoxError;
use tokio::time::sleep;

use crate::databases::Database;
use crate::traffic::{Mix, Tally, Traffic};

/// A little over a whole number of the table's rows.
const ACT: Duration = Duration::from_millis(2100);

#[cfg(feature = "sqlite")]
pub(crate) async fn embedded<D: Database>() -> Result<(), BoxError> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("orders.db");
    let database = D::open(&path.to_string_lossy()).await?;
    let traffic = take_orders(&database, "SQLite, in a temporary file").await?;
    sleep(2 * ACT).await;
    finish(&database, &traffic.stop().await, Mix::Orders).await
}

/// `target` is a URL, or the name of a server to start.
#[cfg(any(feature = "postgres", feature = "mysql"))]
pub(crate) async fn server<D: Database>(
    kind: millpond_programs::Kind,
    target: &str,
) -> Result<(), BoxError> {
    if target.contains([':', '=']) {
        return reading::<D>(target).await;
    }
    println!("Starting a throwaway server");
    let server = millpond_testkit::Server::start(kind).await;
    let database = D::open(&server.url()).await?;
    let traffic = take_orders(&database, server.version()).await?;
    sleep(ACT).await;

    println!("        -- stopping the server");
    server.stop().await;
    sleep(ACT / 2).await;
    println!("        -- starting it again");
    let served = traffic.tally().served();
    server.start_again().await;
    let back = std::time::Instant::now();
    millpond_testkit::eventually("a request succeeds", async || {
        traffic.tally().served() > served
    })
    .await;
    println!(
        "        -- requests succeed again, {} ms after the server was ready",
        back.elapsed().as_millis()
    );
    sleep(ACT).await;
    finish(&database, &traffic.stop().await, Mix::Orders).await
}

pub(crate) async fn reading<D: Database>(url: &str) -> Result<(), BoxError> {
    let database = D::open(url).await?;
    println!(
        "{} callers read from your database through one pool. Nothing is written.",
        Mix::GentleReads.callers()
    );
    let traffic = Traffic::start(&database, Mix::GentleReads);
    sleep(ACT).await;
    finish(&database, &traffic.stop().await, Mix::GentleReads).await
}

async fn take_orders(database: &impl Database, name: &str) -> Result<Traffic, BoxError> {
    database.create_orders().await?;
    println!(
        "{name}\n{} callers place and read orders through one pool, under default settings.",
        Mix::Orders.callers()
    );
    if cfg!(debug_assertions) {
        println!("This build is not optimised: for speed, see `cargo xtask bench`.");
    }
    Ok(Traffic::start(database, Mix::Orders))
}

/// Prints the summary, and fails if the database does not hold what the callers were told.
async fn finish(database: &impl Database, tally: &Tally, mix: Mix) -> Result<(), BoxError> {
    println!(
        "\nreads    {} succeeded, {} failed",
        tally.reads, tally.failed_reads
    );
    let mut is_right = tally.failed_reads == 0;
    if mix == Mix::Orders {
        let Tally {
            writes,
            failed_writes,
            unknown_writes,
            ..
        } = *tally;
        let stored = database.number("SELECT count(*) FROM orders").await? as u64;
        let distinct = database
            .number("SELECT count(DISTINCT id) FROM orders")
            .await? as u64;
        print!("writes   {writes} succeeded, {failed_writes} failed");
        if unknown_writes > 0 {
            print!(" ({unknown_writes} with their outcome unknown)");
        }
        println!(
            "\nstored   {stored} orders, {} of them twice",
            stored - distinct
        );
        is_right = stored == distinct && (writes..=writes + unknown_writes).contains(&stored);
    }
    if let Some(error) = &tally.first_error {
        println!("first failure: {error}");
    }
    println!("\n{}", database.stats());
    database.close(Duration::from_secs(5)).await?;
    match mix {
        _ if is_right => Ok(()),
        Mix::Orders => Err("the database does not hold what the callers were told".into()),
        Mix::GentleReads => Err("some reads failed".into()),
    }
}
