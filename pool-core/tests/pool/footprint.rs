use std::convert::Infallible;
use std::pin::pin;

use allocation_counter::measure;
use futures_util::FutureExt;
use millpond_core::{FnBackend, Pool};
use tokio::runtime::{Builder, Runtime};

use crate::secs;

type Empty = Pool<FnBackend<(), Infallible>>;

fn pool_of(runtime: &Runtime, size: usize) -> Empty {
    let builder = Pool::builder(FnBackend::new(|| async { Ok(()) })).min_size(size);
    runtime.block_on(builder.max_size(size).connect()).unwrap()
}

fn runtime() -> Runtime {
    let mut builder = Builder::new_current_thread();
    builder.enable_time().start_paused(true).build().unwrap()
}

#[test]
fn neither_a_loan_nor_a_hand_over_allocates() {
    let runtime = runtime();
    let pool = pool_of(&runtime, 1);
    let _inside = runtime.enter();
    let cycle = || {
        let held = pool.acquire().now_or_never().unwrap();
        let mut waiter = pin!(pool.acquire());
        assert!(waiter.as_mut().now_or_never().is_none());
        drop(held);
        drop(waiter.now_or_never().unwrap());
        drop(pool.acquire().now_or_never().unwrap());
    };
    cycle();
    let used = measure(|| (0..10_000).for_each(|_| cycle()));
    assert_eq!(used.count_total, 0);
}

#[test]
fn a_connection_costs_under_2_kib_and_a_waiter_under_256_bytes() {
    let (runtime, mut pool) = (runtime(), None);
    let connections = measure(|| pool = Some(pool_of(&runtime, 1_000)));
    assert!(connections.bytes_current < 1_000 * 2_048, "{connections:?}");

    let pool = pool.unwrap();
    let _held = runtime.block_on(pool.acquire_many(1_000)).unwrap();
    let _inside = runtime.enter();
    let mut waiting = Vec::new();
    let waiters = measure(|| {
        // One more than a power of two, where a growing table is emptiest.
        waiting = (0..4_097).map(|_| pool.acquire()).collect();
        assert!(waiting.iter_mut().all(|w| w.now_or_never().is_none()));
    });
    assert!(waiters.bytes_current < 4_097 * 256, "{waiters:?}");
}

#[test]
fn a_crowd_that_is_refused_does_not_each_go_through_every_holder() {
    let runtime = runtime();
    let builder = Pool::builder(FnBackend::new(|| async { Ok(()) })).min_size(1_000);
    let pool: Empty = runtime.block_on(builder.max_waiters(1).connect()).unwrap();
    let _inside = runtime.enter();
    let ask = || pool.acquire().now_or_never().unwrap();
    let _held: Vec<_> = (0..1_000).map(|_| ask().unwrap()).collect();
    let mut waiter = pin!(pool.acquire());
    assert!(waiter.as_mut().now_or_never().is_none());
    assert!(ask().unwrap_err().to_string().contains("1000 held at"));
    let refusal = measure(|| drop(ask().unwrap_err()));
    assert!(refusal.bytes_total < 2_048, "{refusal:?}");
}

#[test]
fn the_memory_of_a_crowd_is_given_back_once_it_has_gone() {
    let runtime = runtime();
    let pool = pool_of(&runtime, 1);
    let _held = runtime.block_on(pool.acquire()).unwrap();
    let come_and_go = async {
        let mut waiting: Vec<_> = (0..4_000).map(|_| pool.acquire()).collect();
        assert!(waiting.iter_mut().all(|w| w.now_or_never().is_none()));
        tokio::time::sleep(secs(2)).await;
        assert_eq!(pool.stats().waiting, 4_000);
        drop(waiting);
        tokio::time::sleep(secs(2)).await;
    };
    let kept = measure(|| runtime.block_on(tokio::task::unconstrained(come_and_go)));
    assert!(kept.bytes_current < 4_096, "{kept:?}");
}
