//! Cases for every pool, with or without a server.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::future::{join_all, poll_immediate};
use millpond_core::{ErrorKind, Settings};
use millpond_testkit::eventually;
use parking_lot::Mutex;
use tokio::task::{JoinSet, yield_now};
use tokio::time::{Instant, sleep};

use crate::timing::{busy, ms, quiet, within};
use crate::{Lease, Site, Subject};

/// Makes a test of every case that applies to every pool.
#[macro_export]
macro_rules! pool_cases {
    ($subject:ty $(, #[$attribute:meta])?) => {
        $crate::cases!($subject, [$(#[$attribute])?], pool {
            a_transaction_left_open_is_not_inherited,
            aborted_callers_lose_no_connection,
            waiters_are_served_in_arrival_order,
            ruined_connections_are_replaced_without_a_timer,
            a_deadlock_on_the_pool_names_both_call_sites,
            close_fails_waiters_at_once_and_names_the_holder,
        });
    };
}

pub(crate) fn sized(size: usize) -> Settings {
    Settings::default().min_size(size).max_size(size)
}

/// Takes `count` leases at once.
pub(crate) async fn hold<S: Subject>(pool: &S, count: usize) -> Vec<S::Lease> {
    join_all((0..count).map(|_| pool.acquire()))
        .await
        .into_iter()
        .map(Result::unwrap)
        .collect()
}

/// Waits until every connection is idle.
pub(crate) async fn at_rest(pool: &impl Subject) {
    eventually("the pool is at rest", async || {
        let stats = pool.stats();
        stats.connections.idle == stats.connections.total()
            && stats.connections.idle >= stats.min_size
    })
    .await;
}

/// Waits until the pool's counts agree with each other and with the server.
pub(crate) async fn counts_agree(pool: &impl Subject, site: &impl Site) {
    eventually("the pool's counts match the server's", async || {
        let stats = pool.stats();
        let idle = stats.connections.idle;
        idle == stats.connections.total()
            && stats.waiting == 0
            && stats.totals.opened - stats.totals.closed.total() == idle as u64
            && site
                .session_count()
                .await
                .is_none_or(|sessions| sessions == idle)
    })
    .await;
}

async fn queued(pool: &impl Subject, waiters: usize) {
    eventually("the callers have queued", async || {
        pool.stats().waiting == waiters
    })
    .await;
}

pub async fn a_transaction_left_open_is_not_inherited<S: Subject>() {
    let site = S::site().await;
    site.create("CREATE TABLE t (n int)").await;
    let pool = S::open(&site.url(), sized(1)).await.unwrap();
    let mut kept = Vec::new();
    for (fail, next_comes_at_once) in [(false, true), (true, true), (false, false), (true, false)] {
        let mut lease = pool.acquire().await.unwrap();
        lease.raw("BEGIN").await.unwrap();
        lease.raw("INSERT INTO t VALUES (-1)").await.unwrap();
        if fail {
            lease
                .raw("INSERT INTO missing VALUES (1)")
                .await
                .unwrap_err();
        }
        assert!(!site.is_out_of_transaction().await);
        drop(lease);
        if !next_comes_at_once {
            eventually("the transaction ends with no new loan", async || {
                site.is_out_of_transaction().await
            })
            .await;
        }
        kept.push(kept.len() as i64);
        pool.execute(&format!("INSERT INTO t VALUES ({})", kept.len() - 1))
            .await
            .unwrap();
        assert_eq!(site.ints("SELECT n FROM t ORDER BY n").await, kept);
    }
}

pub async fn aborted_callers_lose_no_connection<S: Subject>() {
    let site = S::site().await;
    site.create("CREATE TABLE t (n int)").await;
    let _busy = busy().await;
    let pool = S::open(&site.url(), Settings::default().max_size(10))
        .await
        .unwrap();
    let capacity = S::leases(10);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..4 {
        let caller = |index: usize| {
            let pool = pool.clone();
            tokio::spawn(async move {
                loop {
                    match index % 3 {
                        0 => pool.execute("INSERT INTO t VALUES (1)").await.unwrap(),
                        1 => drop(pool.acquire().await.unwrap().raw("SELECT 1").await.unwrap()),
                        _ => {
                            let _lease = pool.acquire().await.unwrap();
                            yield_now().await;
                        }
                    }
                }
            })
        };
        let mut callers: Vec<_> = (0..200).map(caller).collect();
        random.shuffle(&mut callers);
        for batch in callers.chunks(10) {
            sleep(ms(random.u64(0..10))).await;
            batch.iter().for_each(|caller| caller.abort());
        }
        for outcome in join_all(callers).await {
            assert!(
                outcome.is_err_and(|error| error.is_cancelled()),
                "a caller failed"
            );
        }
    }

    // A waiter that is dropped after a connection was handed to it, and before it looked.
    for _ in 0..capacity {
        let held = hold(&pool, capacity).await;
        let mut waiter = Box::pin(pool.acquire());
        while pool.stats().waiting == 0 {
            assert!(poll_immediate(&mut waiter).await.is_none());
            yield_now().await;
        }
        drop(held);
        queued(&pool, 0).await;
        drop(waiter);
    }
    drop(hold(&pool, capacity).await);
    counts_agree(&pool, &site).await;
}

pub async fn waiters_are_served_in_arrival_order<S: Subject>() {
    const GREEDY: usize = usize::MAX;
    let site = S::site().await;
    let pool = S::open(&site.url(), sized(1)).await.unwrap();
    let served = Arc::new(Mutex::new(Vec::new()));
    let (pass, mut passed) = tokio::sync::mpsc::unbounded_channel();
    let mut callers = JoinSet::new();
    let mut call = |number: usize, times: usize| {
        let (pool, served, pass) = (pool.clone(), Arc::clone(&served), pass.clone());
        callers.spawn(async move {
            for _ in 0..times {
                let lease = pool.acquire().await.unwrap();
                served.lock().push(number);
                if number == 50 {
                    assert!(pass.send(lease).is_ok());
                }
            }
        });
    };

    let first = pool.acquire().await.unwrap();
    call(GREEDY, 20);
    for number in 0..100 {
        queued(&pool, number + 1).await;
        call(number, 1);
    }
    queued(&pool, 101).await;
    drop(first);
    site.ruin(passed.recv().await.unwrap()).await;
    callers.join_all().await;
    let expected: Vec<_> = [GREEDY]
        .into_iter()
        .chain(0..100)
        .chain([GREEDY; 19])
        .collect();
    assert_eq!(*served.lock(), expected);
}

pub async fn ruined_connections_are_replaced_without_a_timer<S: Subject>() {
    let site = S::site().await;
    let pool = S::open(&site.url(), sized(5)).await.unwrap();
    let caller = async || site.ruin(pool.acquire().await.unwrap()).await;
    let _quiet = quiet().await;
    // The shortest of the pool's deadlines is 5 s.
    within(
        ms(2500),
        "serving ten callers",
        join_all((0..10).map(|_| caller())),
    )
    .await;
    pool.acquire().await.unwrap().raw("SELECT 1").await.unwrap();
}

pub async fn a_deadlock_on_the_pool_names_both_call_sites<S: Subject>() {
    let site = S::site().await;
    let pool = S::open(&site.url(), sized(4).acquire_timeout(ms(3000)))
        .await
        .unwrap();
    at_rest(&pool).await;
    let all_hold_one = Arc::new(tokio::sync::Barrier::new(S::leases(4)));
    let mut tasks = JoinSet::new();
    for _ in 0..S::leases(4) {
        let (pool, all_hold_one) = (pool.clone(), Arc::clone(&all_hold_one));
        tasks.spawn(async move {
            let (_first, first_line) = (pool.acquire().await.unwrap(), line!());
            all_hold_one.wait().await;
            let (second, second_line) = (pool.acquire().await, line!());
            second.err().map(|error| (error, [first_line, second_line]))
        });
    }
    let outcomes = within(ms(6000), "failing the deadlock", tasks.join_all()).await;
    let errors: Vec<_> = outcomes.into_iter().flatten().collect();
    let explained = errors.iter().any(|(error, lines)| {
        let text = error.to_string();
        error.kind() == ErrorKind::Busy
            && text.contains("deadlock")
            && lines
                .iter()
                .all(|line| text.contains(&format!("{}:{line}", file!())))
    });
    assert!(explained, "{errors:#?}");
}

pub async fn close_fails_waiters_at_once_and_names_the_holder<S: Subject>() {
    let site = S::site().await;
    let pool = S::open(&site.url(), sized(1)).await.unwrap();
    let (forgotten, line) = (pool.acquire().await.unwrap(), line!());
    let failures = Arc::new(AtomicUsize::new(0));
    for _ in 0..5 {
        let (pool, failures) = (pool.clone(), Arc::clone(&failures));
        tokio::spawn(async move {
            if pool
                .acquire()
                .await
                .is_err_and(|error| error.kind() == ErrorKind::Closed)
            {
                failures.fetch_add(1, Ordering::Relaxed);
            }
        });
    }
    queued(&pool, 5).await;

    let quiet = quiet().await;
    let start = Instant::now();
    let waiters_fail = eventually("the waiters fail", async || {
        failures.load(Ordering::Relaxed) == 5
    });
    let (report, ()) = tokio::join!(
        within(ms(1500), "closing", pool.close(ms(1000))),
        within(ms(500), "failing the waiters", waiters_fail),
    );
    assert!(
        start.elapsed() >= ms(1000),
        "close did not wait for the lease"
    );
    drop(quiet);
    let report = report.unwrap_err().to_string();
    assert!(report.contains(&format!("{}:{line}", file!())), "{report}");
    assert_eq!(
        pool.execute("SELECT 1").await.unwrap_err().kind(),
        ErrorKind::Closed
    );
    drop(forgotten);
    eventually("the late lease is closed", async || {
        pool.stats().connections.total() == 0
    })
    .await;
    counts_agree(&pool, &site).await;
}
