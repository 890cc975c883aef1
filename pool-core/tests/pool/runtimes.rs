use std::thread;

use millpond_core::{ErrorKind, Lease};
use tokio::runtime::{Builder, Runtime};

use crate::server::Server;
use crate::{ms, secs};

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

#[test]
fn plain_threads_share_a_pool_with_no_runtime() {
    let server = Server::default();
    let pool = server.builder().max_size(2).connect_blocking().unwrap();
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                for _ in 0..200 {
                    let _lease = pool.acquire_blocking().unwrap();
                    thread::yield_now();
                }
            });
        }
    });
    assert_eq!(pool.stats().totals.loans, 1_600);
    assert!(server.state().most_open <= 2);
}

#[test]
fn a_blocking_wait_has_its_deadline() {
    let builder = Server::default().builder().max_size(1);
    let pool = builder.acquire_timeout(ms(500)).lazy().unwrap();
    let _held = pool.acquire_blocking().unwrap();
    assert_eq!(pool.acquire_blocking().unwrap_err().kind(), ErrorKind::Busy);
}

#[tokio::test(flavor = "multi_thread")]
async fn blocking_is_refused_on_async_threads_and_allowed_on_blocking_ones() {
    let pool = Server::default().pool_of(1).await;
    let attempt = move || {
        pool.acquire_blocking()
            .map(drop)
            .map_err(|error| error.kind())
    };
    assert_eq!(attempt(), Err(ErrorKind::Misuse));
    let (on_worker, on_blocking) = (attempt.clone(), attempt.clone());
    let on_worker = tokio::spawn(async move { on_worker() }).await.unwrap();
    assert_eq!(on_worker, Err(ErrorKind::Misuse));
    assert_eq!(
        tokio::task::spawn_blocking(on_blocking).await.unwrap(),
        Ok(())
    );
    assert_eq!(tokio::task::block_in_place(attempt), Ok(()));
}

#[test]
fn a_pool_outlives_its_runtime_with_new_connections() {
    let server = Server::default();
    let pool = runtime().block_on(server.pool_of(2));
    assert_eq!(server.open(), 0);
    let old = runtime().block_on(pool.acquire()).unwrap();
    let died = millpond_core::Error::<()>::new(ErrorKind::Disconnected, "closed");
    let explained = Lease::explain_death(&old, died);
    assert!(explained.to_string().contains("`own_runtime`"));
    let old_id = old.id;
    drop(old);
    assert_eq!(server.open(), 0);
    assert!(runtime().block_on(pool.acquire()).unwrap().id > old_id);
}

#[test]
fn a_waiter_survives_the_end_of_the_pools_runtime() {
    let first = runtime();
    let pool = first.block_on(Server::default().pool_of(1));
    let held = first.block_on(pool.acquire()).unwrap();
    thread::scope(|scope| {
        let waiter = scope.spawn(|| runtime().block_on(pool.acquire()));
        while pool.stats().waiting == 0 {
            thread::yield_now();
        }
        drop((first, held));
        assert_eq!(waiter.join().unwrap().unwrap().id, 2);
    });
}

#[test]
fn a_runtime_that_nobody_runs_is_named_and_own_runtime_mends_it() {
    for own_runtime in [false, true] {
        let parked = runtime();
        let builder = Server::default().builder().acquire_timeout(secs(2));
        let pool = parked.block_on(builder.own_runtime(own_runtime).connect());
        let pool = pool.unwrap();
        let outcome = runtime().block_on(pool.acquire_many(2));
        let named = |error: millpond_core::Error<_>| error.to_string().contains("`own_runtime`");
        assert_eq!(outcome.err().map(named), (!own_runtime).then_some(true));
    }
}

#[test]
fn a_runtime_without_timers_is_named() {
    let bare = Builder::new_current_thread().build().unwrap();
    let pool = Server::default().builder().lazy().unwrap();
    let error = bare.block_on(pool.acquire()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Runtime);
    assert!(error.to_string().contains("enable_time"), "{error}");
}

#[test]
fn a_caller_on_a_runtime_that_has_shut_down_is_served() {
    let ended = runtime();
    let pool = ended.block_on(Server::default().pool_of(1));
    let handle = ended.handle().clone();
    drop(ended);
    let (served, outcome) = std::sync::mpsc::channel();
    thread::spawn(move || served.send(handle.block_on(pool.acquire()).is_ok()));
    assert_eq!(outcome.recv_timeout(secs(10)), Ok(true));
}
