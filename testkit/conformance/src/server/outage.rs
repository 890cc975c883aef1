//! Dialling is patient, sparing and honest about why it fails.

use std::sync::Arc;
use std::time::Instant;

use millpond_core::{Error, ErrorKind, Settings};
use millpond_testkit::{Account, Fault, Port, Server, eventually};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::load::{Load, failures};
use super::rig::value;
use super::{Extras, Rig, ServerSubject};
use crate::Site;
use crate::pool::sized;
use crate::timing::{ms, quiet, within};

fn lazy() -> Extras {
    Extras {
        lazy: true,
        ..Extras::default()
    }
}

pub async fn a_silent_dial_is_overtaken_and_given_up<S: ServerSubject>() {
    for extras in [lazy(), Extras::default()] {
        let rig = S::site().await;
        rig.relay.next(Fault::Swallow);
        let first_request = async {
            let pool = S::open_with(&rig.relayed_url(), Settings::default(), extras)
                .await
                .unwrap();
            assert_eq!(value(pool.query("SELECT 1").await), "1");
            pool
        };
        // Sooner than the silent dial's own deadline of 5 s.
        let _pool = within(ms(4000), "the first request", first_request).await;
        let given_up = eventually("the silent dial is given up", async || {
            !rig.relay.links()[0].is_open()
        });
        within(ms(7000), "giving it up", given_up).await;
    }
}

pub async fn a_refusing_server_gets_few_dials_and_is_used_at_once<S: ServerSubject>() {
    down_for_ten_seconds::<S>(true).await;
}

pub async fn a_closing_server_gets_few_dials_and_is_used_at_once<S: ServerSubject>() {
    down_for_ten_seconds::<S>(false).await;
}

async fn down_for_ten_seconds<S: ServerSubject>(refuse: bool) {
    let rig = S::site().await;
    let pool: S = rig.relayed(sized(10)).await;
    if refuse {
        rig.relay.refuse();
    }
    rig.relay.all(Fault::Cut);
    let load = Load::start(&pool, 100, ms(10), |pool, _, _| async move {
        pool.read("SELECT 1").await
    });
    sleep(ms(10_000)).await;
    // Only the pool can count dials that were refused.
    let dials = if refuse {
        pool.stats().totals.failed_dials as usize
    } else {
        rig.relay.dials() - 10
    };
    println!("dials in 10 s: {dials}");
    assert!((5..=50).contains(&dials), "{dials} dials");

    let _quiet = quiet().await;
    rig.relay.future(Fault::None);
    rig.relay.listen();
    let back = Instant::now();
    load.all_succeed().await;
    let calls = load.stop().await;
    let late = calls
        .iter()
        .find(|call| call.error.is_none())
        .unwrap()
        .ended
        - back;
    println!("first success after {late:.1?}");
    assert!(
        late <= ms(500),
        "the first success came {late:?} after the server's return"
    );

    let failures = failures(&calls);
    assert!(
        failures.len() >= 100,
        "callers must fail once the grace is over"
    );
    for (call, error) in failures {
        assert!(
            call.began < back,
            "a request was refused after the outage: {error}"
        );
        assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
        let causes: &[_] = if refuse {
            &["refused"]
        } else {
            &["closed", "reset", "broken pipe"]
        };
        assert!(
            causes
                .iter()
                .any(|cause| error.to_string().to_lowercase().contains(cause)),
            "{error}"
        );
    }
}

pub async fn slow_handshakes_fill_the_pool_though_callers_give_up<S: ServerSubject>() {
    let rig = S::site().await;
    rig.relay.future(Fault::SlowStart(ms(500)));
    let pool = S::open_with(
        &rig.relayed_url(),
        Settings::default().min_size(0).max_size(5),
        lazy(),
    )
    .await
    .unwrap();
    let load = Load::start(&pool, 30, ms(1), |pool, _, _| async move {
        if let Ok(lease) = timeout(ms(100), pool.acquire()).await {
            let _lease = lease?;
            sleep(ms(100)).await;
        }
        Ok(())
    });
    let full = eventually("the pool is full", async || pool.stats().totals.opened == 5);
    within(ms(10_000), "filling the pool", full).await;
    load.stop_without_failures().await;
    assert_eq!(rig.relay.dials(), 5);
}

pub async fn each_failure_to_connect_has_its_own_error<S: ServerSubject>() {
    let rig = S::site().await;
    let expect = |error: Error, kind, words: &str| {
        let text = format!("{error} {error:?}");
        assert!(
            error.kind() == kind && text.contains(words),
            "wanted {kind:?} with `{words}`, got {error:?}"
        );
        assert!(!text.contains(&rig.account.password), "{text}");
    };

    let wrong_password = Account {
        password: format!("not-{}", rig.account.password),
        ..rig.account.clone()
    };
    let no_database = Account {
        database: format!("{}_missing", rig.account.database),
        ..rig.account.clone()
    };
    for (account, words) in [
        (
            wrong_password,
            rig.pick("password authentication failed", "Access denied"),
        ),
        (
            no_database,
            rig.pick("_missing\" does not exist", "Unknown database"),
        ),
    ] {
        let url = account.url();
        for extras in [Extras::default(), lazy()] {
            let first_request = async {
                S::open_with(&url, Settings::default(), extras)
                    .await?
                    .query("SELECT 1")
                    .await
            };
            let _quiet = quiet().await;
            expect(
                within(ms(1000), "the refusal", first_request)
                    .await
                    .unwrap_err(),
                ErrorKind::Rejected,
                words,
            );
        }
    }

    let closed = Port::reserve();
    let url = rig.account.url_via(closed.addr());
    let error = within(
        ms(8000),
        "finding the port closed",
        S::open(&url, Settings::default()),
    )
    .await
    .err()
    .unwrap();
    expect(error.clone(), ErrorKind::Unavailable, "refused");
    expect(error, ErrorKind::Unavailable, &closed.addr().to_string());

    let pool: S = rig.direct(sized(1).acquire_timeout(ms(2000))).await;
    let (_held, line) = (pool.acquire().await.unwrap(), line!());
    expect(
        pool.query("SELECT 1").await.unwrap_err(),
        ErrorKind::Busy,
        &format!("{}:{line}", file!()),
    );
}

pub async fn rotating_credentials_fails_no_request<S: ServerSubject>() {
    let rig = S::site().await;
    let (old, new) = (&rig.account, rig.server.new_account().await);
    let grant = rig
        .pick("CONNECT ON DATABASE {}", "ALL ON {}.*")
        .replace("{}", &old.database);
    rig.admin
        .execute(&format!("GRANT {grant} TO {}", new.user))
        .await;
    let current = Arc::new(Mutex::new(old.clone()));
    let extras = Extras {
        credentials: Some(Arc::clone(&current)),
        ..Extras::default()
    };
    let pool = S::open_with(&rig.url(), Settings::default().min_size(4), extras)
        .await
        .unwrap();
    let nap = rig.sleep(0.02);
    let load = Load::start(&pool, 20, ms(10), move |pool, _, _| {
        let nap = nap.clone();
        async move { pool.query(&nap).await }
    });
    load.all_succeed().await;

    *current.lock() = new.clone();
    pool.retire_all();
    rig.admin
        .execute(&format!(
            "ALTER USER {} {}",
            old.user,
            rig.pick("NOLOGIN", "ACCOUNT LOCK")
        ))
        .await;
    eventually("the old user's sessions are gone", async || {
        rig.admin.sessions().await.is_empty()
    })
    .await;
    load.all_succeed().await;
    load.stop_without_failures().await;
    assert!(rig.server.admin_of(&new).sessions().await.len() >= 4);
}

pub async fn a_frozen_server_is_down_until_it_thaws<S: ServerSubject>() {
    let rig = Rig::private(Server::builder(S::KIND)).await;
    let pool: S = rig.direct(sized(5).acquire_timeout(ms(3000))).await;
    assert!(pool.health().await.is_up());
    rig.server.freeze();
    sleep(ms(600)).await;
    let (outcome, health) = tokio::join!(
        within(ms(4000), "failing a request", pool.query("SELECT 1")),
        within(ms(7000), "judging its health", pool.health()),
    );
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
    assert!(!health.is_up());

    let _quiet = quiet().await;
    rig.server.thaw();
    assert_eq!(
        value(within(ms(1000), "the first request", pool.query("SELECT 1")).await),
        "1"
    );
    assert!(pool.health().await.is_up());
}

pub async fn a_server_with_few_connections_to_give_still_serves_everyone<S: ServerSubject>() {
    let rig = S::site().await;
    let limit = rig.pick("CONNECTION LIMIT 3", "WITH MAX_USER_CONNECTIONS 3");
    rig.admin
        .execute(&format!("ALTER USER {} {limit}", rig.account.user))
        .await;
    // With no grace, a failed dial that was taken for an outage would fail a caller at once.
    let pool: S = rig.direct(Settings::default().outage_grace(ms(0))).await;
    let nap = rig.sleep(0.02);
    let load = Load::start(&pool, 20, ms(0), move |pool, _, _| {
        let nap = nap.clone();
        async move { pool.query(&nap).await }
    });
    eventually("the server has turned dials away", async || {
        pool.stats().totals.failed_dials >= 5
    })
    .await;
    assert!(pool.health().await.is_up());
    load.all_succeed().await;
    load.stop_without_failures().await;

    // Even now that the server has no room for a connection to cancel from.
    let ten_minutes = rig.sleep(600.);
    rig.until_running(&ten_minutes, pool.query(&ten_minutes))
        .await;
    let stopped = eventually("the query is stopped", async || {
        rig.running(&ten_minutes).await.is_empty()
    });
    within(ms(3000), "stopping an abandoned query", stopped).await;
}
