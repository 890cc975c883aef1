//! A borrower leaves something behind, in a pool of one connection.

use std::time::{Duration, Instant};

use futures_util::future::join;
use millpond_testkit::{Fault, eventually};
use tokio::time::{sleep, timeout};

use super::pools::Pool;
use super::trial::{REST, Trial, insert, seconds, verdict};

/// What became of the next borrower's write of `n`, unless it was stored.
async fn next_write(trial: &Trial<'_>, pool: &dyn Pool, n: i64) -> Option<String> {
    if pool.execute(&insert(n)).await.is_err() {
        return Some("next write fails".to_owned());
    }
    (!is_stored(trial, n).await).then(|| "next write not committed".to_owned())
}

async fn is_stored(trial: &Trial<'_>, n: i64) -> bool {
    trial.admin.ints("SELECT n FROM t").await.contains(&n)
}

pub async fn raw_begin(trial: &Trial<'_>) -> String {
    let pool = trial.pool(1).await;
    drop(pool.hold(&["BEGIN", &insert(1)]).await.unwrap());
    let next = next_write(trial, &*pool, 2).await;
    let stray = is_stored(trial, 1).await;
    verdict([next, stray.then(|| "stray write committed".to_owned())])
}

/// Cancels the library's own transaction later and later, until it has time to finish.
pub async fn cancelled_transaction(trial: &Trial<'_>) -> String {
    const DELAY: Duration = Duration::from_millis(60);
    for step in 1..100 {
        let pool = trial.pool(1).await;
        pool.execute(&insert(0)).await.unwrap();
        sleep(DELAY).await;
        trial.relay.existing(Fault::Delay(DELAY));
        let outcome = timeout(DELAY / 3 * step, pool.transaction(&insert(0))).await;
        let flaw = next_write(trial, &*pool, step.into()).await;
        if flaw.is_some() || outcome.map(Result::unwrap).is_ok() {
            return verdict([flaw]);
        }
    }
    "stuck".to_owned()
}

pub async fn abandoned_query(trial: &Trial<'_>) -> String {
    let slow = trial.pick("SELECT pg_sleep(10)", "SELECT SLEEP(10)");
    let is_running = async || {
        let mut sessions = trial.admin.sessions().await.into_iter();
        sessions.any(|session| session.running.as_deref() == Some(slow))
    };
    let pool = trial.pool(1).await;
    tokio::select! {
        outcome = pool.execute(slow) => panic!("the query ended early: {outcome:?}"),
        () = eventually("the query runs", is_running) => {}
    }
    let next = async {
        let began = Instant::now();
        (next_write(trial, &*pool, 1).await, began.elapsed())
    };
    let later = async {
        sleep(2 * REST).await;
        is_running().await
    };
    let ((flaw, waited), runs_on) = join(next, later).await;
    verdict([
        flaw,
        (waited > REST).then(|| format!("next waits {}", seconds(waited))),
        runs_on.then(|| "query runs on".to_owned()),
    ])
}

pub async fn session_state(trial: &Trial<'_>) -> String {
    let (set, copy) = trial.pick(
        (
            "SET app.tenant = '7'",
            "INSERT INTO t SELECT 7 WHERE current_setting('app.tenant', true) = '7'",
        ),
        (
            "SET @tenant = 7",
            "INSERT INTO t SELECT 7 FROM DUAL WHERE @tenant = 7",
        ),
    );
    let pool = trial.pool(1).await;
    drop(pool.hold(&[set]).await.unwrap());
    pool.execute(copy).await.unwrap();
    verdict([is_stored(trial, 7).await.then(|| "inherited".to_owned())])
}
