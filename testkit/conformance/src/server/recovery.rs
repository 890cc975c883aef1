//! Service resumes within two requests, however connections die.

use std::time::Instant;

use futures_util::future::join_all;
use millpond_core::{ErrorKind, Settings};
use millpond_testkit::{Fault, Kind, PATIENCE, Server, eventually};
use tokio::time::sleep;

use super::load::{Call, Load, failures};
use super::rig::{insert, value};
use super::{Queries, Rig, ServerSubject};
use crate::pool::{at_rest, counts_agree, hold, sized};
use crate::timing::{busy, ms, quiet, within};
use crate::{Lease, Site};

#[derive(Clone, Copy, Debug)]
enum Mishap {
    Restart,
    Crash,
    SessionsKilled,
}

impl Mishap {
    const ALL: [Self; 3] = [Self::Restart, Self::Crash, Self::SessionsKilled];

    async fn strike(self, rig: &Rig) {
        match self {
            Self::Restart => rig.server.restart().await,
            Self::Crash => {
                rig.server.kill().await;
                rig.server.start_again().await;
            }
            Self::SessionsKilled => rig.admin.kill_sessions().await,
        }
    }
}

/// Caches `insert(1)` on every connection. A statement that has yet to be prepared survives a dead
/// connection, and would hide it.
async fn warm(pool: &impl ServerSubject, size: usize) {
    for mut lease in hold(pool, size).await {
        lease.query(&insert(1)).await.unwrap();
    }
}

pub async fn a_pool_at_rest_fails_no_request_after_the_server_fails<S: ServerSubject>() {
    let rig = Rig::private(Server::builder(S::KIND)).await;
    rig.create("CREATE TABLE t (n int)").await;
    let pool: S = rig.direct(sized(20)).await;
    for mishap in Mishap::ALL {
        warm(&pool, 20).await;
        rig.admin.execute("DELETE FROM t").await;
        // At rest means that the last reply is older than the trust window.
        sleep(ms(600)).await;
        let _busy = busy().await;
        mishap.strike(&rig).await;
        let write = async || {
            let outcome = pool.execute(&insert(1)).await;
            outcome.unwrap_or_else(|error| panic!("after {mishap:?}: {error}"));
        };
        write().await;
        join_all((1..40).map(|_| write())).await;
        assert_eq!(rig.stored().await, [1; 40]);
        at_rest(&pool).await;
        counts_agree(&pool, &rig).await;
    }
}

pub async fn under_load_only_writes_in_flight_fail<S: ServerSubject>() {
    let rig = Rig::private(Server::builder(S::KIND)).await;
    rig.create("CREATE TABLE t (n int)").await;
    // On a busy machine a restart can outlast the default grace.
    let pool: S = rig.direct(sized(20).outage_grace(PATIENCE)).await;
    let is_writer = |caller: usize| caller.is_multiple_of(2);
    for mishap in Mishap::ALL {
        let _busy = busy().await;
        let nap = rig.sleep(0.02);
        let load = Load::start(&pool, 40, ms(5), move |pool, caller, serial| {
            let nap = nap.clone();
            async move {
                if is_writer(caller) {
                    pool.execute(&insert(serial)).await
                } else {
                    pool.read(&nap).await.map(drop)
                }
            }
        });
        load.all_succeed().await;
        mishap.strike(&rig).await;
        let back = Instant::now();
        load.all_succeed().await;
        let calls = load.stop().await;

        let failures = failures(&calls);
        assert!(
            failures.len() <= 20,
            "{mishap:?} failed more requests than there were connections: {failures:#?}"
        );
        for (call, error) in &failures {
            assert!(is_writer(call.caller), "{mishap:?} failed a read: {error}");
            let is_later = |earlier: &Call| earlier.ended < call.began && call.began > back;
            assert!(
                !failures.iter().any(|(earlier, _)| is_later(earlier)),
                "{mishap:?} failed a later request: {error}"
            );
        }
        let stored = rig.stored().await;
        for call in calls.iter().filter(|call| is_writer(call.caller)) {
            let copies = stored.iter().filter(|&&n| n == call.serial).count();
            let allowed = match call.error.as_ref().map(|error| error.kind()) {
                None => 1..=1,
                Some(ErrorKind::OutcomeUnknown) => 0..=1,
                Some(_) => 0..=0,
            };
            assert!(
                allowed.contains(&copies),
                "{mishap:?} left {copies} copies of {call:?}"
            );
        }
        rig.admin.execute("DELETE FROM t").await;
        counts_agree(&pool, &rig).await;
    }
}

pub async fn the_second_request_succeeds_however_many_connections_died<S: ServerSubject>() {
    let rig = S::site().await;
    rig.create("CREATE TABLE t (n int)").await;
    // Every connection is still trusted, and gives no sign of its death until it is used.
    let pool: S = rig.relayed(sized(20).trust_window(PATIENCE)).await;
    warm(&pool, 20).await;
    rig.relay.existing(Fault::CutReply);
    pool.execute(&insert(1)).await.unwrap_err();
    for _ in 0..20 {
        pool.execute(&insert(1)).await.unwrap();
    }
}

pub async fn the_servers_idle_limit_needs_no_tuning<S: ServerSubject>() {
    let limit = if S::KIND == Kind::Postgres {
        ("idle_session_timeout", "2s")
    } else {
        ("wait_timeout", "2")
    };
    let rig = Rig::private(Server::builder(S::KIND).option(limit.0, limit.1)).await;
    rig.create("CREATE TABLE t (n int)").await;
    let pool: S = rig.direct(sized(5)).await;
    // One of them has been reset, which may change the limit that it was told of.
    pool.acquire().await.unwrap().raw("SELECT 1").await.unwrap();
    let sessions = rig.session_ids().await;
    sleep(ms(5000)).await;
    assert_eq!(
        rig.session_ids().await,
        sessions,
        "the server has closed idle connections"
    );
    for outcome in join_all((0..10).map(async |n| pool.execute(&insert(n)).await)).await {
        outcome.unwrap();
    }
}

pub async fn swallowed_idle_connections_delay_a_request_under_a_second<S: ServerSubject>() {
    let rig = S::site().await;
    rig.create("CREATE TABLE t (n int)").await;
    // Full, and with room to grow.
    for max_size in [10, 20] {
        let pool: S = rig
            .relayed(Settings::default().min_size(10).max_size(max_size))
            .await;
        warm(&pool, 10).await;
        rig.relay.existing(Fault::Swallow);
        sleep(ms(2000)).await;
        let _quiet = quiet().await;
        within(ms(1000), "the first request", pool.execute(&insert(1)))
            .await
            .unwrap();
        let twenty = join_all((0..20).map(async |_| pool.execute(&insert(1)).await.unwrap()));
        within(ms(1000), "the next twenty", twenty).await;
    }
}

pub async fn swallowed_resets_give_their_capacity_back<S: ServerSubject>() {
    let rig = S::site().await;
    let pool: S = rig.relayed(sized(5)).await;
    let mut leases = hold(&pool, 5).await;
    for lease in &mut leases {
        lease.raw("BEGIN").await.unwrap();
    }
    let swallowed = rig.relay.links();
    rig.relay.existing(Fault::Swallow);
    drop(leases);
    // The deadline of a reset is 5 s, and new connections take a moment.
    for mut lease in within(ms(7000), "getting the capacity back", hold(&pool, 5)).await {
        assert_eq!(value(lease.raw("SELECT 1").await), "1");
    }
    eventually("the sockets are closed", async || {
        !swallowed.iter().any(|link| link.is_open())
    })
    .await;
}

pub async fn stalled_calls_fail_and_a_long_query_is_left_alone<S: ServerSubject>() {
    let rig = S::site().await;
    let pool: S = rig.relayed(Settings::default().max_size(9)).await;
    let quiet = quiet().await;
    let (their_pool, half_a_minute) = (pool.clone(), rig.sleep(30.));
    let long_query = tokio::spawn(async move { their_pool.query(&half_a_minute).await });
    rig.until_running(&rig.sleep(30.), std::future::pending())
        .await;

    drop(hold(&pool, 8).await);
    let nap = rig.sleep(0.05);
    let load = Load::start(&pool, 24, ms(0), move |pool, _, _| {
        let nap = nap.clone();
        async move { pool.query(&nap).await }
    });
    load.all_succeed().await;
    for link in &rig.relay.links()[1..] {
        link.set(Fault::Swallow);
    }
    within(ms(5000), "serving every caller again", load.all_succeed()).await;
    drop(quiet);

    let calls = load.stop().await;
    let failures = failures(&calls);
    assert!((1..=8).contains(&failures.len()), "{failures:#?}");
    for (_, error) in failures {
        assert!(
            matches!(
                error.kind(),
                ErrorKind::OutcomeUnknown | ErrorKind::Disconnected
            ),
            "{error:?}"
        );
    }
    assert_eq!(value(long_query.await.unwrap()), "0");
}
