//! loom runs the real shell through every interleaving of a few threads.

use std::cell::Cell;
use std::convert::Infallible;
use std::future::Future;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use loom::future::block_on;
use loom::thread::spawn;

use super::Pooled;
use crate::machine::{Job, Machine, Order};
use crate::{ErrorKind, FnBackend, Lease, Pool, ServerLimits};

type Numbers = FnBackend<u32, Infallible>;

thread_local!(static IN_MODEL: Cell<bool> = const { Cell::new(false) });

/// Shows the pool's lock to loom. Other unit tests get no gate, since loom's types need a model.
pub(super) struct Gate(Option<loom::sync::Mutex<()>>);

impl Gate {
    pub(super) fn new() -> Self {
        Self(IN_MODEL.get().then(loom::sync::Mutex::default))
    }

    pub(super) fn enter(&self) -> Option<loom::sync::MutexGuard<'_, ()>> {
        self.0.as_ref().map(|gate| gate.lock().unwrap())
    }
}

/// Runs `scenario` on a pool of one connection, with that connection lent.
fn model(scenario: fn(Pool<Numbers>, Lease<Numbers>)) {
    IN_MODEL.set(true);
    loom::model(move || {
        let builder = Pool::builder(FnBackend::new(|| async { Ok(0) }));
        let pool = builder.max_size(1).build().unwrap();
        pool.shared().step(Machine::appoint_upkeep);
        assert_eq!(do_upkeep(&pool), 0);
        let lease = block_on(pool.acquire()).unwrap();
        scenario(pool, lease);
    });
    IN_MODEL.set(false);
}

/// Stands in for the upkeep task, and returns how many connections it closed.
fn do_upkeep(pool: &Pool<Numbers>) -> usize {
    let (shared, mut orders, mut closed) = (pool.shared(), Vec::new(), 0);
    shared.step(|machine| machine.upkeep(&mut orders, &mut None));
    for order in orders {
        match order {
            Order::Start(slot, Job::Dial) => {
                let pooled = Box::new(Pooled {
                    connection: 7,
                    slot,
                    timed: false,
                });
                shared.step(|machine| machine.dialled(slot, Ok((pooled, ServerLimits::default()))));
            }
            Order::Start(slot, Job::Close(_)) => {
                closed += 1;
                shared.step(|machine| machine.vacated(slot));
            }
            Order::Start(_, Job::Service(..)) => panic!("nothing here needs a check"),
            Order::Abort(_) | Order::Report(_) => {}
        }
    }
    closed
}

fn poll_once<F: Future>(future: std::pin::Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

#[test]
fn a_hand_over_that_races_a_cancel_reaches_the_next_waiter() {
    model(|pool, lease| {
        let mut first = Box::pin(pool.acquire());
        assert!(poll_once(first.as_mut()).is_pending());
        let second = spawn({
            let pool = pool.clone();
            move || *block_on(pool.acquire()).unwrap()
        });
        let release = spawn(move || drop(lease));
        drop(first);
        release.join().unwrap();
        assert_eq!(second.join().unwrap(), 7);
        let stats = pool.stats();
        assert_eq!((stats.connections.idle, stats.waiting), (1, 0));
    });
}

#[test]
fn a_newcomer_never_takes_a_connection_from_a_waiter() {
    model(|pool, lease| {
        let mut waiter = pin!(pool.acquire());
        assert!(poll_once(waiter.as_mut()).is_pending());
        let release = spawn(move || drop(lease));
        assert!(poll_once(pin!(pool.acquire())).is_pending());
        assert_eq!(*block_on(waiter).unwrap(), 7);
        release.join().unwrap();
    });
}

#[test]
fn a_release_that_races_close_ends_in_one_close_and_no_stuck_waiter() {
    model(|pool, lease| {
        let waiter = spawn({
            let pool = pool.clone();
            move || block_on(pool.acquire()).map(drop)
        });
        let release = spawn(move || drop(lease));
        pool.shared().step(Machine::close);
        release.join().unwrap();
        if let Err(error) = waiter.join().unwrap() {
            assert_eq!(error.kind(), ErrorKind::Closed);
        }
        assert_eq!(do_upkeep(&pool), 1);
        assert_eq!(pool.stats().connections.total(), 0);
    });
}

#[test]
fn a_connection_that_is_retired_in_mid_hand_over_is_not_lent() {
    model(|pool, lease| {
        let mut waiter = pin!(pool.acquire());
        assert!(poll_once(waiter.as_mut()).is_pending());
        let release = spawn(move || drop(lease));
        pool.retire_all();
        assert!(poll_once(waiter.as_mut()).is_pending());
        release.join().unwrap();
        assert_eq!(do_upkeep(&pool), 1);
        assert_eq!(pool.stats().waiting, 1);
    });
}
