//! What a recorder of the `metrics` crate gets from a pool.
//!
//! Each test has its own recorder, paused clock and pool name.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, SharedString, Unit};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use millpond_core::{Builder, FnBackend, Pool};
use tokio::time::sleep;

type Things = FnBackend<(), io::Error>;

const SECOND: Duration = Duration::from_secs(1);
const IDLE: &str = r#"db_client_connection_count db_client_connection_state="idle""#;
const USED: &str = r#"db_client_connection_count db_client_connection_state="used""#;

fn builder(name: &str) -> Builder<Things> {
    Pool::builder(FnBackend::new(|| async { Ok(()) })).name(name)
}

fn recorder() -> PrometheusRecorder {
    let builder = PrometheusBuilder::new().set_buckets(&[0.001, 0.2, 0.4]);
    builder.unwrap().build_recorder()
}

/// The value of the one series that has this name and these labels, once the pool has published.
async fn value(recorder: &PrometheusRecorder, series: &str) -> f64 {
    sleep(2 * SECOND).await;
    let page = recorder.handle().render();
    let (name, label) = series.split_once(' ').unwrap_or((series, ""));
    let is_wanted = |line: &&str| line.starts_with(&format!("{name}{{")) && line.contains(label);
    let lines: Vec<_> = page.lines().filter(is_wanted).collect();
    assert_eq!(lines.len(), 1, "{series} in\n{page}");
    lines[0].rsplit(' ').next().unwrap().parse().unwrap()
}

#[tokio::test(start_paused = true)]
async fn gauges_follow_the_pool_and_fall_to_zero_when_it_closes() {
    let recorder = recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let pool = builder("gauges")
        .min_size(2)
        .max_size(3)
        .connect()
        .await
        .unwrap();
    let named = r#"db_client_connection_max db_client_connection_pool_name="gauges""#;
    assert_eq!(value(&recorder, named).await, 3.0);
    assert_eq!(value(&recorder, "db_client_connection_idle_min").await, 2.0);
    assert_eq!(value(&recorder, IDLE).await, 2.0);

    let leases = pool.acquire_many(3).await.unwrap();
    let waiter = pool.clone();
    let waiter = tokio::spawn(async move { waiter.acquire_within(40 * SECOND).await.is_err() });
    assert_eq!(value(&recorder, USED).await, 3.0);
    assert_eq!(
        value(&recorder, "db_client_connection_pending_requests").await,
        1.0
    );
    assert!(waiter.await.unwrap());
    assert_eq!(value(&recorder, "db_client_connection_timeouts").await, 1.0);
    assert_eq!(
        value(&recorder, "millpond_warning no_idle_connection").await,
        1.0
    );

    drop(leases);
    assert_eq!(value(&recorder, IDLE).await, 3.0);
    sleep(5 * SECOND).await;
    pool.resize(7).unwrap();
    assert_eq!(value(&recorder, named).await, 7.0);

    pool.close(SECOND).await.unwrap();
    assert_eq!(value(&recorder, named).await, 0.0);
    assert_eq!(value(&recorder, "millpond_closed pool_closed").await, 3.0);
}

#[tokio::test(start_paused = true)]
async fn every_total_is_exported_and_counted_once() {
    let recorder = recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let pool = builder("totals").connect().await.unwrap();
    for _ in 0..4 {
        let _lease = pool.acquire().await.unwrap();
        sleep(Duration::from_millis(300)).await;
    }
    for (name, total) in pool.stats().totals.iter() {
        let prefix = if name == "timeouts" {
            "db_client_connection"
        } else {
            "millpond"
        };
        assert_eq!(
            value(&recorder, &format!("{prefix}_{name}")).await,
            total as f64,
            "{name}"
        );
    }
    assert_eq!(value(&recorder, "millpond_loans").await, 4.0);
    let uses = "db_client_connection_use_time_bucket";
    assert_eq!(value(&recorder, &format!(r#"{uses} le="0.2""#)).await, 0.0);
    assert_eq!(value(&recorder, &format!(r#"{uses} le="0.4""#)).await, 4.0);
    assert_eq!(
        value(&recorder, "db_client_connection_wait_time_count").await,
        4.0
    );
    assert_eq!(
        value(&recorder, "db_client_connection_create_time_count").await,
        1.0
    );
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_loans_is_sampled_but_its_one_long_wait_is_kept() {
    let recorder = recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let pool = builder("flood").max_size(1).connect().await.unwrap();
    sleep(5 * SECOND).await;
    let lease = pool.acquire().await.unwrap();
    tokio::spawn(async move {
        sleep(Duration::from_millis(300)).await;
        drop(lease);
    });
    for _ in 0..150_000 {
        drop(pool.acquire().await.unwrap());
    }
    assert_eq!(value(&recorder, "millpond_loans").await, 150_001.0);
    let all = value(&recorder, "db_client_connection_wait_time_count").await;
    let quick = value(
        &recorder,
        r#"db_client_connection_wait_time_bucket le="0.2""#,
    )
    .await;
    assert!(all <= 100_000.0, "{all}");
    assert_eq!(all - quick, 1.0);
}

#[tokio::test(start_paused = true)]
async fn pools_that_share_a_name_add_up() {
    let recorder = recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let first = builder("twins").min_size(2).connect().await.unwrap();
    let _second = builder("twins").min_size(3).connect().await.unwrap();
    assert_eq!(value(&recorder, IDLE).await, 5.0);
    assert_eq!(value(&recorder, "millpond_opened").await, 5.0);
    drop(first);
    assert_eq!(value(&recorder, IDLE).await, 3.0);
}

#[tokio::test(start_paused = true)]
async fn a_recorder_installed_late_gets_the_true_levels() {
    let pool = builder("late").min_size(2).connect().await.unwrap();
    sleep(5 * SECOND).await;
    let recorder = recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let _lease = pool.acquire().await.unwrap();
    assert_eq!(value(&recorder, IDLE).await, 1.0);
    assert_eq!(value(&recorder, USED).await, 1.0);
}

#[tokio::test(start_paused = true)]
async fn an_outage_shows_while_it_lasts() {
    let recorder = recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let is_up = Arc::new(AtomicBool::new(false));
    let server = is_up.clone();
    let backend = FnBackend::new(move || {
        let answer = server.load(Ordering::Relaxed).then_some(());
        async move { answer.ok_or(io::Error::from(io::ErrorKind::ConnectionRefused)) }
    });
    let pool = Pool::builder(backend).name("outage").lazy().unwrap();
    assert_eq!(value(&recorder, "millpond_outage").await, 1.0);
    is_up.store(true, Ordering::Relaxed);
    drop(pool.acquire().await.unwrap());
    assert_eq!(value(&recorder, "millpond_outage").await, 0.0);
}

struct Panics(AtomicBool);

impl metrics::Recorder for Panics {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn register_counter(&self, _: &Key, _: &Metadata<'_>) -> Counter {
        Counter::noop()
    }
    fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
        self.0.store(true, Ordering::Relaxed);
        panic!("a faulty recorder");
    }
    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

#[tokio::test(start_paused = true)]
async fn a_recorder_that_panics_does_not_disturb_the_pool() {
    let recorder = Panics(AtomicBool::new(false));
    let _installed = metrics::set_default_local_recorder(&recorder);
    let pool = builder("panics").connect().await.unwrap();
    sleep(5 * SECOND).await;
    assert!(recorder.0.load(Ordering::Relaxed));
    drop(pool.acquire().await.unwrap());
    assert_eq!(pool.stats().totals.opened, 1);
}
