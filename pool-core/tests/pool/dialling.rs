use futures_util::future::join_all;
use millpond_core::{Condition, ErrorKind};
use tokio::time::{Instant, sleep, timeout};

use crate::server::{Door, Server, request};
use crate::{ms, secs, settle};

#[tokio::test(start_paused = true)]
async fn a_burst_of_short_requests_opens_few_connections() {
    let server = Server::default();
    let builder = server.builder().min_size(5).max_size(50);
    let pool = builder.connect().await.unwrap();
    server.state().dial_time = ms(150);
    server.state().round_trip = ms(2);
    for served in join_all((0..50).map(|_| request(&pool))).await {
        served.unwrap();
    }
    sleep(secs(2)).await;
    assert!((6..=8).contains(&server.open()), "{}", server.open());
}

#[tokio::test(start_paused = true)]
async fn sustained_demand_fills_the_pool_within_a_few_dial_times() {
    let server = Server::default();
    server.state().dial_time = ms(100);
    let pool = server.builder().max_size(100).connect().await.unwrap();
    let began = Instant::now();
    let leases = join_all((0..100).map(|_| pool.acquire())).await;
    assert!(leases.iter().all(Result::is_ok));
    assert!(began.elapsed() <= ms(500), "{:?}", began.elapsed());
}

#[tokio::test(start_paused = true)]
async fn connect_fails_at_once_on_a_wrong_password_and_after_the_grace_on_a_closed_port() {
    for (door, kind, seconds) in [
        (Door::WrongPassword, ErrorKind::Rejected, 0),
        (Door::Refuses, ErrorKind::Unavailable, 5),
        (Door::Silent, ErrorKind::Unavailable, 5),
    ] {
        let server = Server::default();
        server.state().door = door;
        let began = Instant::now();
        let error = server.builder().min_size(0).connect().await.unwrap_err();
        assert_eq!((error.kind(), began.elapsed().as_secs()), (kind, seconds));
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_is_probed_gently_fails_fast_and_ends_promptly() {
    let server = Server::default();
    let pool = server.builder().connect().await.unwrap();
    server.state().door = Door::Refuses;
    server.kill_all();
    sleep(secs(1)).await;
    let began = Instant::now();
    let callers = join_all((0..100).map(async |_| {
        let mut failures = Vec::new();
        while let Err(error) = request(&pool).await {
            assert!(error.to_string().contains("connection refused"), "{error}");
            failures.push(began.elapsed());
        }
        (failures, began.elapsed())
    }));
    let comeback = async {
        sleep(secs(10)).await;
        server.state().door = Door::Open;
        server.state().dials
    };
    let (callers, dials) = tokio::join!(callers, comeback);
    assert!(dials <= 50, "{dials}");
    for (failures, served) in callers {
        assert!((secs(5)..ms(5_500)).contains(&failures[0]), "{failures:?}");
        assert!(failures.len() > 5 && failures.iter().all(|at| *at <= secs(10)));
        assert!(served <= ms(10_500), "{served:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn waiters_outlast_the_grace_while_a_live_connection_can_come_free() {
    let server = Server::default();
    let pool = server.builder().connect().await.unwrap();
    let held = pool.acquire().await.unwrap();
    server.state().door = Door::WrongPassword;
    let (served, ()) = tokio::join!(request(&pool), async {
        sleep(secs(20)).await;
        drop(held);
    });
    served.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_silent_dial_is_joined_by_another_and_then_given_up() {
    let server = Server::default();
    server.state().door = Door::Silent;
    let pool = server.builder().lazy().unwrap();
    settle().await;
    server.state().door = Door::Open;
    timeout(ms(1_100), request(&pool)).await.unwrap().unwrap();
    sleep(secs(6)).await;
    assert_eq!((server.open(), pool.stats().outage), (1, None));
}

#[tokio::test(start_paused = true)]
async fn the_pool_fills_although_every_caller_gives_up_first() {
    let server = Server::default();
    server.state().dial_time = ms(500);
    let pool = server.builder().min_size(0).max_size(2).lazy().unwrap();
    for _ in 0..20 {
        join_all((0..4).map(|_| pool.acquire_within(ms(100)))).await;
    }
    assert_eq!((server.open(), server.state().dials), (2, 2));
}

#[tokio::test(start_paused = true)]
async fn a_workload_that_ruins_every_connection_cannot_flood_the_server() {
    let server = Server::default();
    let pool = server.builder().connect().await.unwrap();
    let began = Instant::now();
    for _ in 0..1_000 {
        pool.acquire().await.unwrap().condition = Condition::Spent;
    }
    assert!((secs(4)..secs(6)).contains(&began.elapsed()));
}

#[tokio::test(start_paused = true)]
async fn a_server_that_drops_each_new_connection_is_redialled_once_a_second() {
    let server = Server::default();
    server.state().killed.extend(0..10_000);
    let _pool = server.builder().keepalive(ms(1)).lazy().unwrap();
    sleep(ms(9_500)).await;
    assert_eq!(server.state().dials, 10);
}
