//! A server that turns read-only still answers checks.

use millpond_core::ErrorKind;
use millpond_testkit::{Kind, Server, eventually};

use super::rig::{insert, value};
use super::{Queries, Rig, ServerSubject};
use crate::Site;
use crate::pool::{at_rest, sized};

async fn server_with_table(kind: Kind) -> Rig {
    let rig = Rig::private(Server::builder(kind)).await;
    rig.create("CREATE TABLE t (n int)").await;
    rig
}

/// Makes 21 writes, of which only the first may fail.
async fn second_write_succeeds(pool: &impl ServerSubject, writable: &Rig) {
    let first = pool.execute(&insert(0)).await;
    for n in 1..=20 {
        pool.execute(&insert(n))
            .await
            .unwrap_or_else(|error| panic!("write {} failed: {error}", n + 1));
    }
    assert_eq!(
        writable.stored().await,
        Vec::from_iter(i64::from(first.is_err())..=20)
    );
}

pub async fn the_second_write_after_a_failover_succeeds<S: ServerSubject>() {
    let (old, new) = tokio::join!(server_with_table(S::KIND), server_with_table(S::KIND));
    let pool: S = old.relayed(sized(10)).await;
    pool.execute(&insert(-1)).await.unwrap();
    old.server.demote().await;
    old.relay.retarget(new.server.addr());
    second_write_succeeds(&pool, &new).await;
    eventually("the old server has no sessions", async || {
        old.admin.sessions().await.is_empty()
    })
    .await;
    assert_eq!(old.stored().await, [-1]);
}

pub async fn writes_resume_when_the_address_moves_late<S: ServerSubject>() {
    let (old, new) = tokio::join!(server_with_table(S::KIND), server_with_table(S::KIND));
    let pool: S = old.relayed(sized(5)).await;
    old.server.demote().await;
    // Meanwhile the pool can only dial the demoted server again.
    for _ in 0..3 {
        pool.execute(&insert(-1)).await.unwrap_err();
        assert_eq!(value(pool.read("SELECT count(*) FROM t").await), "0");
        at_rest(&pool).await;
    }
    old.relay.retarget(new.server.addr());
    second_write_succeeds(&pool, &new).await;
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
