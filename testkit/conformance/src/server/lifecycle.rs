//! Connections come and go when they should, and the pool's figures are true.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::future::join_all;
use millpond_core::{ErrorKind, Settings};
use millpond_testkit::{Fault, PATIENCE, eventually};
use tokio::runtime::{Builder, Runtime};
use tokio::time::sleep;

use super::load::Load;
use super::rig::value;
use super::{Extras, ServerSubject};
use crate::pool::{at_rest, counts_agree, hold, sized};
use crate::timing::{busy, ms, quiet, within};
use crate::{Lease, Site};

pub async fn connections_born_together_do_not_die_together<S: ServerSubject>() {
    let rig = S::site().await;
    let pool: S = rig.relayed(sized(50).max_lifetime(ms(10_000))).await;
    let all_open = std::time::Instant::now();
    let first = rig.relay.links();
    assert_eq!(first.len(), 50);
    let nap = rig.sleep(0.05);
    let load = Load::start(&pool, 20, ms(50), move |pool, _, _| {
        let nap = nap.clone();
        async move { pool.query(&nap).await }
    });
    let mut fewest = 50;
    eventually("the first connections are closed", async || {
        let connections = pool.stats().connections;
        fewest = fewest.min(connections.total() - connections.opening - connections.closing);
        !first.iter().any(|link| link.is_open())
    })
    .await;
    load.stop_without_failures().await;

    let mut ages = Vec::new();
    for times in first.iter().map(|link| link.times()) {
        let closed = times.client_closed.unwrap();
        assert!(
            closed <= all_open + ms(10_500),
            "one was closed {:?} after it was open",
            closed - all_open
        );
        ages.push(closed - times.accepted);
    }
    ages.sort();
    println!(
        "ages {:.1?} to {:.1?}, never fewer than {fewest}",
        ages[0], ages[49]
    );
    assert!(ages[0] >= ms(7500), "{ages:?}");
    assert!(
        ages.windows(25).all(|half| half[24] - half[0] >= ms(300)),
        "half closed together: {ages:?}"
    );
    assert!(fewest >= 25, "only {fewest} connections were usable");
}

pub async fn the_pool_shrinks_after_a_burst<S: ServerSubject>() {
    let rig = S::site().await;
    let pool: S = rig
        .direct(
            Settings::default()
                .min_size(2)
                .max_size(50)
                .idle_timeout(ms(3000)),
        )
        .await;
    // At the higher rate, taking turns would keep all fifty in use.
    for pause in [ms(1000), ms(20)] {
        let busy = busy().await;
        let burst = hold(&pool, 50).await;
        assert!(rig.session_count().await >= Some(50));
        drop((burst, busy));
        let trickle = Load::start(&pool, 1, pause, |pool, _, _| async move {
            pool.query("SELECT 1").await
        });
        let shrunk = eventually("the pool has shrunk", async || {
            pool.stats().connections.total() == 2
        });
        within(ms(7000), "shrinking", shrunk).await;
        trickle.stop_without_failures().await;
        counts_agree(&pool, &rig).await;
        assert_eq!(pool.stats().connections.total(), 2);
    }
}

pub async fn a_burst_of_short_requests_opens_few_connections<S: ServerSubject>() {
    let rig = S::site().await;
    let pool: S = rig
        .relayed(Settings::default().min_size(5).max_size(50))
        .await;
    rig.relay.future(Fault::SlowStart(ms(150)));
    let two_milliseconds = rig.sleep(0.002);
    let quiet = quiet().await;
    for outcome in join_all((0..50).map(|_| pool.query(&two_milliseconds))).await {
        outcome.unwrap();
    }
    drop(quiet);
    at_rest(&pool).await;
    println!("connections afterwards: {}", rig.relay.dials());
    assert!(rig.relay.dials() <= 8, "{} connections", rig.relay.dials());
}

pub async fn a_pool_outlives_its_runtime_or_says_how_to<S: ServerSubject>() {
    fn runtime() -> Runtime {
        Builder::new_current_thread().enable_all().build().unwrap()
    }
    async fn use_fully<S: ServerSubject>(pool: &S) -> crate::Result<()> {
        for outcome in
            join_all((0..4).map(async |_| pool.acquire().await?.raw("SELECT 1").await)).await
        {
            outcome?;
        }
        pool.query("SELECT 1").await.map(drop)
    }

    let rig = S::site().await;
    for (own_runtime, first_runtime_ends) in [(false, true), (true, true), (true, false)] {
        let url = rig.url();
        let scenario = tokio::task::spawn_blocking(move || {
            let first = runtime();
            let pool = first
                .block_on(S::open(&url, sized(2).own_runtime(own_runtime)))
                .unwrap();
            first.block_on(use_fully(&pool)).unwrap();
            // Otherwise it lives on, but nobody runs it.
            let _first = (!first_runtime_ends).then_some(first);
            for _ in 0..2 {
                let next = within(
                    ms(10_000),
                    "using the pool from another runtime",
                    use_fully(&pool),
                );
                if let Err(error) = runtime().block_on(next) {
                    let says_how = error.kind() == ErrorKind::Runtime
                        && error.to_string().contains("own_runtime");
                    assert!(
                        says_how && !own_runtime,
                        "own_runtime = {own_runtime}: {error:?}"
                    );
                }
            }
        });
        scenario.await.unwrap();
    }
}

pub async fn close_says_goodbye_and_does_not_wait_for_a_silent_server<S: ServerSubject>() {
    let rig = S::site().await;
    let pool: S = rig.relayed(sized(4)).await;
    let mut lease = pool.acquire().await.unwrap();
    lease.raw("BEGIN").await.unwrap();
    let give_back = async move {
        sleep(ms(100)).await;
        drop(lease);
    };
    tokio::join!(pool.close(PATIENCE), give_back).0.unwrap();
    eventually("the sockets are closed", async || rig.relay.open() == 0).await;
    let goodbye: &[u8] = rig.pick(b"X\0\0\0\x04", b"\x01\0\0\0\x01");
    for link in rig.relay.links() {
        assert!(
            link.last_sent().ends_with(goodbye),
            "no goodbye after {:?}",
            String::from_utf8_lossy(&link.last_sent())
        );
    }

    let pool: S = rig.relayed(sized(4)).await;
    let (forgotten, line) = (pool.acquire().await.unwrap(), line!());
    let mut used = pool.acquire().await.unwrap();
    used.raw("BEGIN").await.unwrap();
    let _quiet = quiet().await;
    rig.relay.all(Fault::Swallow);
    drop(used);
    let report = within(ms(1000), "closing", pool.close(ms(500)))
        .await
        .unwrap_err();
    drop(_quiet);
    assert!(
        report.to_string().contains(&format!("{}:{line}", file!())),
        "{report}"
    );
    drop(forgotten);
    eventually("the sockets are closed", async || rig.relay.open() == 0).await;
}

pub async fn a_smaller_size_binds_at_once<S: ServerSubject>() {
    for held_before in [0, 10] {
        let rig = S::site().await;
        let extras = Extras {
            lazy: true,
            ..Extras::default()
        };
        let pool = S::open_with(
            &rig.url(),
            Settings::default().min_size(0).max_size(10),
            extras,
        )
        .await
        .unwrap();
        let mut old = hold(&pool, held_before).await;
        pool.resize(2);

        let (out, most) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
        let counters = (out, Arc::clone(&most));
        let load = Load::start(&pool, 20, ms(1), move |pool, _, _| {
            let (out, most) = counters.clone();
            async move {
                let _lease = pool.acquire().await?;
                most.fetch_max(out.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
                sleep(ms(10)).await;
                out.fetch_sub(1, Ordering::SeqCst);
                Ok(())
            }
        });
        while old.pop().is_some() {
            sleep(ms(20)).await;
        }
        eventually("two loans are out together", async || {
            most.load(Ordering::SeqCst) >= 2
        })
        .await;
        load.all_succeed().await;
        load.stop_without_failures().await;
        assert_eq!(most.load(Ordering::SeqCst), 2);
        counts_agree(&pool, &rig).await;
        assert_eq!(rig.session_count().await, Some(2));
    }
}

pub async fn the_statistics_match_the_servers_view<S: ServerSubject>() {
    let rig = S::site().await;
    rig.create("CREATE TABLE t (n int)").await;
    let pool: S = rig.relayed(sized(6)).await;
    let limit = rig
        .admin
        .int(rig.pick("SHOW max_connections", "SELECT @@max_connections"))
        .await as usize;
    assert!(
        pool.stats()
            .server_limit
            .is_some_and(|seen| (limit - 5..=limit).contains(&seen)),
        "{:?}",
        pool.stats()
    );

    let mut leases = hold(&pool, 4).await;
    for lease in &mut leases {
        lease.raw("BEGIN").await.unwrap();
        lease.raw("INSERT INTO t VALUES (1)").await.unwrap();
    }
    eventually("the others are idle", async || {
        pool.stats().connections.idle == 2
    })
    .await;
    assert_eq!(
        pool.stats().connections.lent as i64,
        rig.admin.open_transactions().await
    );
    assert_eq!(
        Some(pool.stats().connections.total()),
        rig.session_count().await
    );
    let victim = value(leases[0].raw(rig.own_id()).await).parse().unwrap();
    let born = rig.session_ids().await;

    // One death is one rebuild: the others are checked, and kept.
    rig.admin.kill_session(victim).await;
    leases.pop().unwrap().discard();
    drop(leases);
    at_rest(&pool).await;
    drop(hold(&pool, 6).await);
    counts_agree(&pool, &rig).await;
    assert_eq!(
        rig.session_ids()
            .await
            .iter()
            .filter(|id| born.contains(id))
            .count(),
        4
    );
    let totals = pool.stats().totals;
    assert_eq!(
        (totals.opened, totals.rebuilt, totals.loans),
        (8, 1, 10),
        "{totals:?}"
    );
    assert_eq!(
        (
            totals.closed.dead,
            totals.closed.discarded,
            totals.closed.total()
        ),
        (1, 1, 2),
        "{totals:?}"
    );

    rig.admin.kill_sessions().await;
    sleep(ms(600)).await;
    drop(hold(&pool, 6).await);
    counts_agree(&pool, &rig).await;
    let totals = pool.stats().totals;
    assert_eq!(
        (totals.opened, totals.rebuilt, totals.closed.dead),
        (14, 7, 7),
        "{totals:?}"
    );
    assert!(totals.found_dead_while_idle >= 6, "{totals:?}");
}
