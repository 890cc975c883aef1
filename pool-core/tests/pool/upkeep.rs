use futures_util::future::join_all;
use millpond_core::{Condition, Limit, Reset};
use tokio::time::{Instant, sleep};

use crate::server::{Server, request};
use crate::{ms, secs, settle};

#[tokio::test(start_paused = true)]
async fn after_a_burst_a_trickle_lets_the_pool_shrink_to_its_minimum() {
    // Whether a request comes with a heartbeat, within its trust window, or later.
    for phase in [0, 300, 700] {
        let server = Server::default();
        let pool = server.builder().max_size(50).connect().await.unwrap();
        drop(pool.acquire_many(50).await.unwrap());
        sleep(ms(phase)).await;
        for second in 1..=601 {
            sleep(secs(1)).await;
            request(&pool).await.unwrap();
            assert!(second >= 600 || server.open() == 50);
        }
        assert_eq!(server.open(), 1, "at {phase} ms");
        assert_eq!(pool.stats().totals.closed.idle_timeout, 49);
    }
}

#[tokio::test(start_paused = true)]
async fn connections_born_together_are_closed_apart_and_never_late() {
    let server = Server::default();
    (server.state().dial_time, server.state().round_trip) = (ms(1), ms(5));
    let builder = server.builder().min_size(50).max_lifetime(secs(10));
    let pool = builder.connect().await.unwrap();
    let born = Instant::now();
    while born.elapsed() < secs(11) {
        join_all((0..20).map(async |_| request(&pool).await.unwrap())).await;
        assert!(server.open() >= 45);
    }
    let ages: Vec<_> = server
        .state()
        .goodbyes
        .iter()
        .map(|at| *at - born)
        .collect();
    assert_eq!(ages.len(), 50);
    assert!((ms(7_900)..ms(8_500)).contains(&ages[0]), "{ages:?}");
    assert!((ms(9_500)..ms(10_020)).contains(&ages[49]), "{ages:?}");
}

#[tokio::test(start_paused = true)]
async fn the_heartbeat_keeps_within_half_the_servers_idle_limit() {
    for (idle_limit, keepalive, checks) in [
        (None, Limit::After(secs(60)), 10),
        (Some(secs(20)), Limit::After(secs(60)), 60),
        (Some(secs(28_800)), Limit::After(secs(60)), 10),
        (Some(secs(20)), Limit::Off, 0),
    ] {
        let server = Server::default();
        server.state().limits.idle = idle_limit;
        let _pool = server.builder().keepalive(keepalive).lazy().unwrap();
        sleep(secs(605)).await;
        assert_eq!(server.state().checks, checks, "{idle_limit:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_lent_connection_is_neither_checked_nor_closed_until_it_returns() {
    let server = Server::default();
    let pool = server.pool_of(1).await;
    let held = pool.acquire().await.unwrap();
    sleep(secs(3_600)).await;
    assert_eq!((server.open(), server.state().checks), (1, 0));
    drop(held);
    assert_eq!(pool.acquire().await.unwrap().id, 2);
    assert_eq!(pool.stats().totals.closed.lifetime, 1);
}

#[tokio::test(start_paused = true)]
async fn the_heartbeat_replaces_dead_connections_with_no_caller() {
    let server = Server::default();
    let _pool = server.pool_of(3).await;
    server.kill_all();
    sleep(secs(61)).await;
    assert_eq!(server.state().open, [4, 5, 6].into());
}

#[tokio::test(start_paused = true)]
async fn a_returning_connection_gets_what_it_needs_at_once() {
    for (reset, condition, checks, resets) in [
        (Reset::WhenNeeded, Condition::Clean, 0, 0),
        (Reset::WhenNeeded, Condition::Doubtful, 1, 0),
        (Reset::WhenNeeded, Condition::Dirty, 0, 1),
        (Reset::Always, Condition::Clean, 0, 1),
    ] {
        let server = Server::default();
        let pool = server.builder().reset(reset).connect().await.unwrap();
        pool.acquire().await.unwrap().condition = condition;
        settle().await;
        let state = server.state();
        assert_eq!((state.checks, state.resets), (checks, resets));
    }
}
