//! What publishing to a Prometheus recorder costs.

use std::time::Duration;

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use tokio::runtime::Runtime;

use super::pools::Millpond;
use super::{Load, on_tasks};
use crate::harness::{Bench, WORKERS};

/// A pool publishes once a second, so a round must be longer than that.
const ROUND: Duration = Duration::from_millis(1_100);

pub fn run(bench: &mut Bench, without_recorder: &Runtime) {
    let builder = PrometheusBuilder::new().set_buckets(&[1e-4, 1e-3, 0.01, 0.1, 1., 10.]);
    let recorder: &PrometheusRecorder = Box::leak(Box::new(builder.unwrap().build_recorder()));
    // A global recorder would serve both contenders.
    let with_recorder = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(WORKERS)
        .enable_all()
        .on_thread_start(|| std::mem::forget(metrics::set_default_local_recorder(recorder)))
        .build()
        .unwrap();
    let load = Load {
        size: 8,
        tasks: 1,
        yields: false,
    };
    bench.case("metrics export, 1 task", ROUND, |case| {
        let mut exporting = on_tasks::<Millpond>(&with_recorder, load);
        let scraped = move |length| {
            let round = exporting(length);
            assert!(recorder.handle().render().contains("millpond_loans"));
            round
        };
        case.contender("export on", scraped)
            .contender("export off", on_tasks::<Millpond>(without_recorder, load))
            .compare("export on", &["export off"], None);
    });
}
