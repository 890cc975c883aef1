//! A server that turns read-only still answers checks.

use std::time::{Duration, Instant};

use millpond_core::ErrorKind;
use millpond_testkit::{Kind, Relay, Server, eventually};

use super::rig::{insert, open, value};
use super::subject::Step;
use super::{Queries, Rig, Script, ServerSubject};
use crate::pool::{at_rest, sized};
use crate::{Lease, Result, Site};

async fn server_with_table(kind: Kind) -> Rig {
    let rig = Rig::private(Server::builder(kind)).await;
    rig.create("CREATE TABLE t (n int)").await;
    rig
}

async fn standby_and_primary(kind: Kind) -> (Rig, Rig) {
    let (standby, primary) = tokio::join!(server_with_table(kind), server_with_table(kind));
    standby.server.demote().await;
    (standby, primary)
}

fn url_of_both(standby: &Rig, primary: &Rig) -> String {
    let hosts = format!("{},{}", primary.relay.addr(), standby.relay.addr());
    (standby.relayed_url()).replace(&standby.relay.addr().to_string(), &hosts)
}

/// Each way in which a write can get its connection.
#[derive(Clone, Copy, Debug)]
enum Way {
    Pool,
    Transaction,
    Raw,
}

impl Way {
    const ALL: [Self; 3] = [Self::Pool, Self::Transaction, Self::Raw];

    async fn write(self, pool: &impl ServerSubject, n: i64) -> Result<()> {
        let sql = insert(n);
        match self {
            Self::Pool => pool.execute(&sql).await.map(drop),
            Self::Transaction => pool.transaction(Script::new([Step::Run(sql)])).await,
            Self::Raw => pool.acquire().await?.raw(&sql).await.map(drop),
        }
    }
}

/// Makes 21 writes, of which only the first may fail.
async fn second_write_succeeds(pool: &impl ServerSubject, way: Way, writable: &Rig) {
    let first = way.write(pool, 0).await;
    for n in 1..=20 {
        let written = way.write(pool, n).await;
        written.unwrap_or_else(|error| panic!("{way:?} write {} failed: {error}", n + 1));
    }
    assert_eq!(
        writable.stored().await,
        Vec::from_iter(i64::from(first.is_err())..=20)
    );
    writable.admin.execute("DELETE FROM t").await;
}

/// While no server is writable, reads go on over the same connections, and dials are few.
async fn writes_are_refused_cheaply(pool: &impl ServerSubject, way: Way, relay: &Relay) {
    // Leaves out the dials of the pool's own connections, which a slow check may cause.
    let searches = || relay.dials() as f64 - pool.stats().totals.opened as f64;
    let retired = || pool.stats().totals.closed.retired;
    let (began, before) = (Instant::now(), (searches(), retired()));
    let writer = async || {
        for _ in 0..3 {
            way.write(pool, -1).await.unwrap_err();
            assert_eq!(value(pool.read("SELECT count(*) FROM t").await), "0");
        }
    };
    tokio::join!(writer(), writer(), writer());
    let (searches, seconds) = (searches() - before.0, began.elapsed().as_secs_f64());
    assert!(searches <= 1. + 5. * seconds, "{searches} in {seconds} s");
    assert_eq!(retired(), before.1);
}

pub async fn the_second_write_after_a_failover_succeeds<S: ServerSubject>() {
    let (old, new) = tokio::join!(server_with_table(S::KIND), server_with_table(S::KIND));
    let mut pools = Vec::<S>::new();
    for _ in Way::ALL {
        pools.push(old.relayed(sized(10)).await);
    }
    pools[0].execute(&insert(-1)).await.unwrap();
    old.server.demote().await;
    old.relay.retarget(new.server.addr());
    for (pool, way) in pools.iter().zip(Way::ALL) {
        second_write_succeeds(pool, way, &new).await;
    }
    eventually("the old server has no sessions", async || {
        old.admin.sessions().await.is_empty()
    })
    .await;
    assert_eq!(old.stored().await, [-1]);
}

pub async fn writes_resume_when_the_address_moves_late<S: ServerSubject>() {
    let (old, new) = tokio::join!(server_with_table(S::KIND), server_with_table(S::KIND));
    let mut pools = Vec::<S>::new();
    for _ in Way::ALL {
        pools.push(old.relayed(sized(5)).await);
    }
    old.server.demote().await;
    for (pool, way) in pools.iter().zip(Way::ALL) {
        // Meanwhile the pool can only dial the demoted server again.
        old.relay.retarget(old.server.addr());
        way.write(pool, -1).await.unwrap_err();
        eventually("the connections are replaced", async || {
            pool.stats().totals.closed.total() >= 5
        })
        .await;
        at_rest(pool).await;
        writes_are_refused_cheaply(pool, way, &old.relay).await;
        old.relay.retarget(new.server.addr());
        second_write_succeeds(pool, way, &new).await;
    }
}

pub async fn writes_reach_a_host_that_was_away_at_the_start<S: ServerSubject>() {
    let (standby, primary) = standby_and_primary(S::KIND).await;
    let url = url_of_both(&standby, &primary);
    for way in Way::ALL {
        primary.relay.refuse();
        let pool: S = open(&url, sized(5)).await;
        writes_are_refused_cheaply(&pool, way, &standby.relay).await;
        primary.relay.listen();
        second_write_succeeds(&pool, way, &primary).await;
    }
}

pub async fn raw_access_to_replicas_is_soon_quick_and_still_finds_a_primary<S: ServerSubject>() {
    let (standby, primary) = standby_and_primary(S::KIND).await;
    primary.relay.refuse();
    let pool: S = open(&url_of_both(&standby, &primary), sized(2)).await;
    // Waiting for a search each, these would take four seconds.
    eventually("twenty leases take under a second", async || {
        let began = Instant::now();
        for _ in 0..20 {
            pool.acquire().await.unwrap().raw("SELECT 1").await.unwrap();
        }
        began.elapsed() < Duration::from_secs(1)
    })
    .await;

    let (began, dials) = (Instant::now(), standby.relay.dials());
    eventually("there are more searches", async || {
        pool.acquire().await.unwrap().raw("SELECT 1").await.unwrap();
        standby.relay.dials() >= dials + 3
    })
    .await;
    assert!(began.elapsed() > Duration::from_millis(900));
    assert_eq!(pool.stats().totals.closed.retired, 0);

    primary.relay.listen();
    second_write_succeeds(&pool, Way::Raw, &primary).await;
}

pub async fn failed_searches_of_long_ago_do_not_count_against_raw_writers<S: ServerSubject>() {
    let (standby, primary) = standby_and_primary(S::KIND).await;
    let pool: S = primary.relayed(sized(1)).await;
    let move_to = async |rig: &Rig| {
        primary.relay.retarget(rig.server.addr());
        pool.retire_all();
        at_rest(&pool).await;
    };
    move_to(&standby).await;
    Way::Pool.write(&pool, -1).await.unwrap_err();
    // This waits for a search, which fails. None follows that could find the primary.
    drop(pool.acquire().await.unwrap());
    move_to(&primary).await;
    // Longer than raw writers wait for searches that keep failing.
    tokio::time::sleep(Duration::from_millis(5_100)).await;

    move_to(&standby).await;
    primary.relay.retarget(primary.server.addr());
    second_write_succeeds(&pool, Way::Raw, &primary).await;
}

pub async fn deliberate_read_only_work_retires_nothing<S: ServerSubject>() {
    let rig = server_with_table(S::KIND).await;
    let refused_without_harm = async |pool: &S, first: Option<&str>| {
        for _ in 0..5 {
            let mut lease = pool.acquire().await.unwrap();
            if let Some(first) = first {
                lease.query(first).await.unwrap();
            }
            assert_eq!(
                lease.query(&insert(1)).await.unwrap_err().kind(),
                ErrorKind::Database
            );
            drop(lease);
            at_rest(pool).await;
        }
        assert_eq!(pool.stats().totals.closed.total(), 0, "after {first:?}");
    };

    let pool: S = rig.direct(sized(3)).await;
    refused_without_harm(&pool, Some("START TRANSACTION READ ONLY")).await;
    let whole_session = rig.pick(
        "SET default_transaction_read_only = on",
        "SET SESSION TRANSACTION READ ONLY",
    );
    refused_without_harm(&pool, Some(whole_session)).await;
    pool.execute(&insert(2)).await.unwrap();

    rig.server.demote().await;
    let aimed_at_a_replica: S = rig.direct(sized(3)).await;
    refused_without_harm(&aimed_at_a_replica, None).await;
    assert_eq!(rig.stored().await, [2]);
}
