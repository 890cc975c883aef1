//! One backend's soak, from the first fault to the verdict.

use std::time::{Duration, Instant};

use fastrand::Rng;
use millpond_testkit::PATIENCE;
use tokio::time::{sleep, timeout};

use crate::Options;
use crate::faults::Fault;
use crate::protocol::{Backend, Job};
use crate::site::Site;
use crate::supervisor::Worker;

/// Prints a report, and says whether every check held.
pub(crate) async fn soak(backend: Backend, options: &Options) -> bool {
    let site = Site::create(backend).await;
    let job = |number: i64| Job {
        backend,
        url: site.url(),
        callers: options.callers,
        pause: options.pause,
        first_id: number << 40,
    };
    let mut worker = Worker::start(&job(0));
    let mut rng = Rng::with_seed(options.seed.into());
    let mut deck = Fault::all_for(&site);
    let (mut neighbours, mut faults) = (Vec::new(), 0);
    let mut slowest = (Duration::ZERO, None);

    let began = Instant::now();
    let mut last_fault = None;
    let stuck = loop {
        let Some(wait) = next_transfer(&worker, options.pause).await else {
            break true;
        };
        if wait > slowest.0 && last_fault.is_some() {
            slowest = (wait, last_fault);
        }
        sleep(Duration::from_millis(rng.u64(200..2000))).await;
        if began.elapsed() >= options.length {
            break false;
        }
        // Every fault comes once before any comes again.
        if deck.is_empty() {
            deck = Fault::all_for(&site);
            rng.shuffle(&mut deck);
        }
        let fault = deck.remove(0);
        (faults, last_fault) = (faults + 1, Some(fault));
        let neighbour = job(faults);
        neighbours.extend(fault.inject(&site, &mut worker, &neighbour, &mut rng).await);
    };

    let mut ledger = worker.stop().await;
    if stuck {
        ledger.violation(format!("transfers did not resume after {last_fault:?}"));
    }
    for neighbour in neighbours {
        ledger.add_promises(neighbour);
    }
    ledger.audit(&site.books().await);

    println!("\n{}", site.version());
    print!("  {faults} faults");
    if let (wait, Some(fault)) = slowest {
        print!("; the next transfer came at most {wait:.1?} later, after {fault:?}");
    }
    println!("\n{ledger}");
    ledger.is_clean()
}

/// How long it takes until one more transfer is acknowledged, unless none is.
async fn next_transfer(worker: &Worker, pause: Duration) -> Option<Duration> {
    let (before, began) = (worker.acknowledged(), Instant::now());
    let acknowledged = async {
        while worker.acknowledged() == before {
            sleep(Duration::from_millis(10)).await;
        }
        began.elapsed()
    };
    let limit = PATIENCE.saturating_add(pause.saturating_mul(20));
    timeout(limit, acknowledged).await.ok()
}
