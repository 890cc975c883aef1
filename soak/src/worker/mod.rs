//! The process that holds a pool and its callers.

mod bank;
mod caller;
mod mysql;
mod postgres;
mod sqlite;
mod usage;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{io, thread};

use millpond_testkit::PATIENCE;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use self::bank::Bank;
use self::caller::Callers;
use self::usage::Meter;
use crate::protocol::{Backend, Event, Job, Order};

pub(crate) async fn work(job: Job) {
    match job.backend {
        Backend::Sqlite => serve::<millpond_sqlite::Pool>(job).await,
        Backend::Postgres => serve::<millpond_postgres::Pool>(job).await,
        Backend::Mysql => serve::<millpond_mysql::Pool>(job).await,
    }
}

fn report(event: Event) {
    println!("{}", serde_json::json!(event));
}

fn violation(message: impl Into<String>) {
    report(Event::Violation(message.into()));
}

async fn serve<B: Bank>(job: Job) {
    let meter = Meter::new();
    let bank = B::open(&job.url).await.expect("open the pool");
    let bound = bank.stats().max_size + B::BEYOND_MAX_SIZE;

    let callers = Arc::new(Callers::new(bank.clone(), &job));
    let calling = (0..job.callers).map(|_| Arc::clone(&callers).call_until_stopped());
    let calling: JoinSet<()> = calling.collect();
    tokio::select! {
        _ = follow_orders(bank.clone()) => {}
        () = meter.watch(bound) => {}
    }

    callers.stopping.store(true, Ordering::Relaxed);
    if timeout(PATIENCE, calling.join_all()).await.is_err() {
        violation(format!("calls never ended: {}", bank.stats()));
    }
    if let Err(error) = bank.close(PATIENCE).await {
        violation(format!("the pool did not close: {error}"));
    }
    drop((bank, callers));
    let released = async {
        while meter.usage().tasks > 0 || !meter.connections().is_empty() {
            sleep(Duration::from_millis(10)).await;
        }
    };
    if timeout(PATIENCE, released).await.is_err() {
        let (tasks, connections) = (meter.usage().tasks, meter.connections().len());
        violation(format!(
            "{tasks} tasks and {connections} connections outlived the pool"
        ));
    }
}

/// The receiver resolves when the input ends.
fn follow_orders(bank: impl Bank) -> oneshot::Receiver<()> {
    let (ended, end) = oneshot::channel();
    thread::spawn(move || {
        for line in io::stdin().lines().map_while(Result::ok) {
            match serde_json::from_str(&line).expect("an order") {
                Order::RetireAll => bank.retire_all(),
            }
        }
        drop(bank);
        ended.send(())
    });
    end
}
