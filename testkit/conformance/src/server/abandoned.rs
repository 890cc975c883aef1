//! A caller that gives up leaves nothing running, and harms nobody.

use futures_util::future::join_all;
use millpond_core::ErrorKind;
use millpond_testkit::{Fault, Kind, PATIENCE, Server, eventually};
use tokio::runtime::Handle;
use tokio::time::{sleep, timeout};

use super::load::Load;
use super::rig::{Path, value};
use super::{Queries, Rig, ServerSubject};
use crate::pool::{at_rest, counts_agree, hold, sized};
use crate::timing::{busy, ms, quiet, within};

pub async fn an_abandoned_query_is_stopped_and_delays_nobody<S: ServerSubject>() {
    let rig = S::site().await;
    let ten_minutes = rig.sleep(600.);
    let pool: S = rig.relayed(sized(1)).await;
    pool.query("SELECT 1").await.unwrap();
    rig.session_ids().await;
    let tasks = || Handle::current().metrics().num_alive_tasks();
    let tasks_before = tasks();

    for way in [
        "on the pool",
        "as a read",
        "on a lease",
        "raw",
        "in a transaction",
    ] {
        let call = async {
            match way {
                "on the pool" => pool.query(&ten_minutes).await,
                "as a read" => pool.read(&ten_minutes).await,
                "on a lease" => {
                    Path::Managed
                        .run(&mut pool.acquire().await?, &ten_minutes)
                        .await
                }
                "raw" => {
                    Path::Raw
                        .run(&mut pool.acquire().await?, &ten_minutes)
                        .await
                }
                _ => pool.begin().await?.query(&ten_minutes).await,
            }
        };
        let _quiet = quiet().await;
        rig.until_running(&ten_minutes, call).await;
        let next = within(
            ms(500),
            &format!("the borrower after a query abandoned {way}"),
            pool.query("SELECT 7"),
        )
        .await;
        assert_eq!(value(next), "7");
        // MySQL's SLEEP notices a closed socket by itself, but only after seconds.
        let stopped = eventually("the query is stopped", async || {
            rig.running(&ten_minutes).await.is_empty()
        });
        within(ms(500), "stopping it", stopped).await;
    }
    counts_agree(&pool, &rig).await;
    eventually("no socket remains", async || rig.relay.open() == 1).await;
    eventually("no task remains", async || tasks() <= tasks_before).await;

    let impatient: S = rig.direct(sized(1).call_timeout(ms(1000))).await;
    assert_eq!(
        impatient.read(&ten_minutes).await.unwrap_err().kind(),
        ErrorKind::CallTimeout
    );
    let stopped = eventually("the query is stopped", async || {
        rig.running(&ten_minutes).await.is_empty()
    });
    within(ms(3000), "stopping a call past its timeout", stopped).await;
}

pub async fn a_late_cancel_hits_no_other_statement<S: ServerSubject>() {
    let rig = S::site().await;
    let pool: S = rig.relayed(sized(2)).await;
    let _quiet = quiet().await;
    rig.relay.future(Fault::Hold);
    let ends_by_itself = rig.sleep(0.8);
    rig.until_running(&ends_by_itself, pool.query(&ends_by_itself))
        .await;

    // Every connection that the pool will lend is kept inside a statement.
    let short = rig.sleep(0.1);
    let load = Load::start(&pool, 4, ms(0), move |pool, _, _| {
        let short = short.clone();
        async move {
            pool.query(&short)
                .await
                .inspect(|rows| assert_eq!(rows, &[["0"]], "interrupted"))
        }
    });
    eventually("the cancel is under way", async || rig.relay.dials() > 2).await;
    sleep(ms(1000)).await;
    assert_eq!(rig.running(&ends_by_itself).await, [0; 0]);
    rig.relay.all(Fault::None);
    drop(_quiet);
    eventually("the cancel has arrived", async || rig.relay.open() == 2).await;
    load.all_succeed().await;
    load.stop_without_failures().await;
    counts_agree(&pool, &rig).await;
}

pub async fn a_cancel_that_outlives_the_server_hits_no_other_session<S: ServerSubject>() {
    let rig = Rig::private(Server::builder(S::KIND)).await;
    // The cancel must not be given up while the server restarts.
    let pool: S = rig.relayed(sized(1).connect_timeout(PATIENCE)).await;
    let _busy = busy().await;
    let ten_minutes = rig.sleep(600.);
    // The pool may also dial to ask about the query, so the hold comes first.
    rig.relay.future(Fault::Hold);
    let old_id = rig
        .until_running(&ten_minutes, pool.query(&ten_minutes))
        .await;
    eventually("the cancel is under way", async || rig.relay.dials() > 1).await;
    rig.server.kill().await;
    rig.server.start_again().await;

    let bystanders = S::open(&rig.plain_url(rig.server.addr()), sized(8))
        .await
        .unwrap();
    let mut leases = hold(&bystanders, 8).await;
    let ids = rig.session_ids().await;
    assert!(
        S::KIND == Kind::Postgres || ids.contains(&old_id),
        "{old_id} was not given out again: {ids:?}"
    );
    let two_seconds = rig.sleep(2.);
    let release = async {
        rig.until_running(&two_seconds, std::future::pending())
            .await;
        rig.relay.all(Fault::None);
        drop(_busy);
        assert_eq!(value(pool.query("SELECT 7").await), "7");
        at_rest(&pool).await;
    };
    let (outcomes, ()) = tokio::join!(
        join_all(leases.iter_mut().map(|lease| lease.query(&two_seconds))),
        release
    );
    for (outcome, lease) in outcomes.into_iter().zip(&mut leases) {
        assert_eq!(value(outcome), "0");
        assert_eq!(value(lease.query("SELECT 1").await), "1");
    }
}

pub async fn a_storm_of_abandoned_queries_stays_within_the_size<S: ServerSubject>() {
    let rig = S::site().await;
    let pool: S = rig.direct(sized(5)).await;
    let _busy = busy().await;
    let ten_minutes = rig.sleep(600.);
    let sql = ten_minutes.clone();
    let load = Load::start(&pool, 30, ms(0), move |pool, caller, _| {
        let sql = sql.clone();
        async move {
            let call = async {
                Path::BOTH[caller % 2]
                    .run(&mut pool.acquire().await?, &sql)
                    .await
            };
            timeout(ms(100), call).await.unwrap_or(Ok(Vec::new()))
        }
    });
    let mut most = 0;
    eventually("forty queries have been abandoned", async || {
        most = most.max(rig.running(&ten_minutes).await.len());
        pool.stats().totals.closed.total() >= 40
    })
    .await;
    load.stop_without_failures().await;
    // A cancelled session takes a moment to end, but they must not pile up.
    assert!(most <= 10, "{most} queries ran at once");
    at_rest(&pool).await;
    let stopped = eventually("every query is stopped", async || {
        rig.running(&ten_minutes).await.is_empty()
    });
    within(ms(2000), "stopping the last", stopped).await;
    counts_agree(&pool, &rig).await;
}
