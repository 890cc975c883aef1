//! The server goes away, or turns the pool away.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_util::future::{join, join_all};
use millpond_testkit::{Fault, Kind, Server};
use tokio::time::{sleep, timeout};

use super::pools::Pool;
use super::trial::{PATIENCE, REST, TABLE, Trial, insert, seconds, verdict};

const WRITES: i64 = 20;
const OUTAGE: Duration = Duration::from_secs(10);
const CALLERS: usize = 20;
const CALLERS_PAUSE: Duration = Duration::from_millis(100);

/// Makes one write after another, a while after the fault.
async fn writes(pool: &dyn Pool) -> String {
    sleep(REST).await;
    writes_at_once(pool).await
}

async fn writes_at_once(pool: &dyn Pool) -> String {
    let (mut failed, mut slowest) = (0, Duration::ZERO);
    let all = async {
        for n in 0..WRITES {
            let began = Instant::now();
            failed += i64::from(pool.execute(&insert(n)).await.is_err());
            slowest = slowest.max(began.elapsed());
        }
    };
    let is_stuck = timeout(PATIENCE, all).await.is_err();
    verdict([
        (failed > 0).then(|| format!("{failed} of {WRITES} fail")),
        match is_stuck {
            true => Some(format!("stuck at {} s", PATIENCE.as_secs())),
            false => (slowest > REST).then(|| format!("one waits {}", seconds(slowest))),
        },
    ])
}

pub async fn restart(trial: &Trial<'_>) -> String {
    let pool = trial.resting_pool().await;
    trial.together(trial.server.restart()).await;
    writes(&*pool).await
}

pub async fn kill(trial: &Trial<'_>) -> String {
    let pool = trial.resting_pool().await;
    trial.together(trial.server.kill()).await;
    trial.together(trial.server.start_again()).await;
    writes(&*pool).await
}

pub async fn kill_sessions(trial: &Trial<'_>) -> String {
    let pool = trial.resting_pool().await;
    trial.admin.kill_sessions().await;
    writes(&*pool).await
}

pub async fn idle_timeout(trial: &Trial<'_>) -> String {
    let limit = trial.pick(
        "ALTER ROLE ALL SET idle_session_timeout = '2s'",
        "SET GLOBAL wait_timeout = 2",
    );
    trial.together(trial.admin.execute(limit)).await;
    let pool = trial.resting_pool().await;
    sleep(Duration::from_secs(3)).await;
    writes(&*pool).await
}

pub async fn silent_drop(trial: &Trial<'_>) -> String {
    let pool = trial.resting_pool().await;
    trial.relay.existing(Fault::Swallow);
    writes(&*pool).await
}

/// Only a pool that pings before every loan can see this coming.
pub async fn cut_on_next_use(trial: &Trial<'_>) -> String {
    let pool = trial.resting_pool().await;
    pool.execute(&insert(0)).await.unwrap();
    trial.relay.existing(Fault::CutReply);
    writes_at_once(&*pool).await
}

pub async fn failover(trial: &Trial<'_>) -> String {
    let successor = Server::start(trial.account.kind).await;
    successor.add_account(&trial.account.user).await;
    let admin = successor.admin_of(&trial.account);
    admin.execute_as_owner(TABLE).await;
    let pool = trial.resting_pool().await;
    trial.together(trial.server.demote()).await;
    trial.relay.retarget(successor.addr());
    writes(&*pool).await
}

pub async fn closed_port(trial: &Trial<'_>) -> String {
    let pool = trial.resting_pool().await;
    trial.relay.refuse();
    let (failed, back) = outage(trial, &*pool, || trial.relay.listen()).await;
    format!("{failed} fail, {back}")
}

/// As a proxy does while it has no server. Unlike refused dials, these can be counted.
pub async fn cut_dials(trial: &Trial<'_>) -> String {
    let pool = trial.resting_pool().await;
    let (before, during) = (trial.relay.dials(), Cell::new(0));
    trial.relay.future(Fault::Cut);
    let heal = || {
        during.set(trial.relay.dials() - before);
        trial.relay.future(Fault::None);
    };
    let (_, back) = outage(trial, &*pool, heal).await;
    format!("{} dials, {back}", during.get())
}

/// Cuts the connections under looping callers. Returns how many requests failed, and how soon after
/// `heal` one succeeded.
async fn outage(trial: &Trial<'_>, pool: &dyn Pool, heal: impl FnOnce()) -> (usize, String) {
    trial.relay.existing(Fault::Cut);
    let failed = Cell::new(0);
    let caller = async |_| {
        sleep(CALLERS_PAUSE).await;
        while pool.execute(&insert(0)).await.is_err() {
            failed.set(failed.get() + 1);
            sleep(CALLERS_PAUSE).await;
        }
        Instant::now()
    };
    let healing = async {
        sleep(OUTAGE).await;
        heal();
        Instant::now()
    };
    let callers = timeout(OUTAGE + PATIENCE, join_all((0..CALLERS).map(caller)));
    let (successes, healed) = join(callers, healing).await;
    let back = match successes.into_iter().flatten().min() {
        Some(first) => format!("back in {}", seconds(first - healed)),
        None => "stuck".to_owned(),
    };
    (failed.get(), back)
}

pub async fn wrong_password(trial: &Trial<'_>) -> String {
    let mut account = trial.account.clone();
    account.password.push('x');
    let began = Instant::now();
    let first_request = async {
        let pool = (trial.contender.open)(account.url(), 10).await?;
        pool.execute(&insert(0)).await
    };
    let Ok(outcome) = timeout(PATIENCE, first_request).await else {
        return "stuck".to_owned();
    };
    let waited = began.elapsed();
    let cause = match account.kind {
        Kind::Postgres => "password authentication failed",
        Kind::Mysql => "Access denied",
    };
    // The debug form has every cause that the error has kept.
    let error = format!("{:?}", outcome.expect_err("the password is wrong"));
    verdict([
        (waited > 2 * REST).then(|| format!("waits {}", seconds(waited))),
        (!error.contains(cause)).then(|| "cause not given".to_owned()),
    ])
}
