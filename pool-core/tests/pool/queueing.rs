use std::pin::pin;
use std::sync::{Arc, Mutex};

use futures_util::FutureExt;
use futures_util::future::join_all;
use millpond_core::{Condition, ErrorKind};
use tokio::time::{Instant, sleep, timeout};

use crate::server::{Door, Server, request};
use crate::{ms, secs, settle};

#[tokio::test(start_paused = true)]
async fn waiters_keep_their_order_beside_a_greedy_loop_and_a_death_in_mid_hand_over() {
    let server = Server::default();
    server.state().closes_show = true;
    let pool = server.pool_of(1).await;
    let held = pool.acquire().await.unwrap();
    let served = Arc::new(Mutex::new(Vec::new()));
    let mut waiters = Vec::new();
    for number in 0..100 {
        let (pool, served, server) = (pool.clone(), served.clone(), server.clone());
        waiters.push(tokio::spawn(async move {
            let lease = pool.acquire().await.unwrap();
            served.lock().unwrap().push(number);
            drop(lease);
            if number == 50 {
                server.kill_all();
            }
        }));
        settle().await;
    }
    drop(held);
    drop(pool.acquire().await.unwrap());
    assert_eq!(*served.lock().unwrap(), Vec::from_iter(0..100));
    assert_eq!(server.state().dials, 2);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn no_slot_is_lost_to_callers_that_are_aborted_at_random() {
    let server = Server::default();
    let pool = server.builder().connect().await.unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    let caller = || {
        let pool = pool.clone();
        tokio::spawn(async move {
            while let Ok(_lease) = pool.acquire().await {
                tokio::task::yield_now().await;
            }
        })
    };
    let mut callers: Vec<_> = (0..200).map(|_| caller()).collect();
    for _ in 0..3_000 {
        let victim = std::mem::replace(&mut callers[rng.usize(..200)], caller());
        victim.abort();
        assert!(victim.await.unwrap_err().is_cancelled());
    }
    callers.iter().for_each(|caller| caller.abort());
    join_all(callers).await;
    let _all = pool.acquire_many(10).await.unwrap();
    assert_eq!(pool.stats().connections.lent, 10);
    assert_eq!((server.open(), server.state().most_open), (10, 10));
}

#[tokio::test(start_paused = true)]
async fn callers_that_each_ruin_their_connection_wait_for_no_timer() {
    let server = Server::default();
    let pool = server.pool_of(5).await;
    let began = Instant::now();
    join_all((0..10).map(async |_| {
        pool.acquire().await.unwrap().condition = Condition::Dead;
    }))
    .await;
    assert_eq!(began.elapsed(), secs(0));
    assert_eq!(pool.stats().totals.loans, 10);
}

#[tokio::test(start_paused = true)]
async fn each_deadline_is_kept_whatever_waits_ahead_of_it() {
    let builder = Server::default().builder().max_size(1);
    let pool = builder.acquire_timeout(secs(10)).connect().await.unwrap();
    let _held = pool.acquire().await.unwrap();
    let began = Instant::now();
    let waits = [
        pool.acquire_within(secs(60)),
        pool.acquire(),
        pool.acquire_within(secs(2)),
        pool.acquire_within(secs(0)),
    ];
    let ended = join_all(waits.map(async |wait| {
        assert_eq!(wait.await.unwrap_err().kind(), ErrorKind::Busy);
        began.elapsed().as_secs()
    }));
    assert_eq!(ended.await, [60, 10, 2, 0]);
    assert_eq!(pool.stats().totals.timeouts, 4);
}

#[tokio::test(start_paused = true)]
async fn a_caller_past_max_waiters_fails_at_once() {
    let builder = Server::default().builder().max_size(1).max_waiters(1);
    let pool = builder.connect().await.unwrap();
    let _held = pool.acquire().await.unwrap();
    let mut waiter = pin!(pool.acquire());
    assert!(waiter.as_mut().now_or_never().is_none());
    let error = pool.acquire().now_or_never().unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Busy);
    assert!(error.to_string().contains("`max_waiters`"), "{error}");
    assert_eq!(pool.stats().totals.queue_full, 1);
}

#[tokio::test(start_paused = true)]
async fn try_acquire_waits_for_a_check_or_one_dial_but_never_for_a_borrower() {
    let server = Server::default();
    let pool = server.builder().max_size(2).connect().await.unwrap();
    sleep(secs(2)).await;
    let _checked = pool.try_acquire().await.unwrap();
    assert_eq!(server.state().checks, 1);

    server.state().door = Door::Refuses;
    let refused = timeout(ms(1), pool.try_acquire()).await.unwrap();
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Unavailable);

    server.state().door = Door::Open;
    let _dialled = pool.try_acquire().await.unwrap();
    let refused = pool.try_acquire().now_or_never().unwrap();
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Busy);
}

#[tokio::test(start_paused = true)]
async fn callers_that_each_need_several_connections_do_not_deadlock() {
    let pool = Server::default().pool_of(4).await;
    let pairs = (0..20).map(async |_| {
        let leases = pool.acquire_many(3).await.unwrap();
        sleep(ms(10)).await;
        leases.len()
    });
    assert_eq!(join_all(pairs).await, [3; 20]);
    let too_many = pool.acquire_many(5).await.unwrap_err();
    assert_eq!(too_many.kind(), ErrorKind::Misuse);
}

#[tokio::test]
async fn a_loop_of_instant_loans_lets_other_tasks_run() {
    let pool = Server::default().pool_of(1).await;
    let other = tokio::spawn(async {});
    for _ in 0..2_000 {
        drop(pool.acquire().await.unwrap());
    }
    assert!(other.is_finished());
    assert_eq!(pool.stats().totals.checks, 0);
}

#[tokio::test(start_paused = true)]
async fn the_connection_that_was_used_last_is_lent_first() {
    let pool = Server::default().pool_of(3).await;
    let leases = pool.acquire_many(3).await.unwrap();
    let last = leases[2].id;
    drop(leases);
    request(&pool).await.unwrap();
    assert_eq!(pool.acquire().await.unwrap().id, last);
}

#[tokio::test(start_paused = true)]
async fn a_queue_behind_resets_that_the_server_answers_is_busy_and_not_down() {
    let server = Server::default();
    server.state().round_trip = ms(10);
    let pool = server.pool_of(1).await;
    pool.acquire().await.unwrap().condition = Condition::Dirty;
    let error = pool.acquire_within(ms(5)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Busy, "{error}");
}
