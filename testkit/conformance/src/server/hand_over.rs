//! No borrower inherits anything from another.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use millpond_core::ErrorKind;
use millpond_testkit::{Fault, PATIENCE, eventually};

use super::load::drop_at;
use super::rig::{Path, insert, value};
use super::{Extras, Hook, Queries, Rig, ServerSubject, Transaction};
use crate::pool::{at_rest, counts_agree, hold, sized};
use crate::timing::{busy, ms};
use crate::{Lease, Site};

/// Pairs of a statement that leaves state, and a query that shows it.
async fn ways_to_leave_state(rig: &Rig) -> Vec<(String, &'static str)> {
    let user = &rig.account.user;
    rig.admin
        .execute(&format!(
            "CREATE ROLE {user}_role; GRANT {user}_role TO {user}"
        ))
        .await;
    let role = format!("SET ROLE {user}_role");
    let postgres = [
        (role.as_str(), "SELECT current_user"),
        (
            "SET app.tenant = '7'",
            "SELECT coalesce(current_setting('app.tenant', true), '')",
        ),
        (
            "SELECT set_config('app.tenant', '7', false)",
            "SELECT coalesce(current_setting('app.tenant', true), '')",
        ),
        (
            "SELECT leave_state()",
            "SELECT coalesce(current_setting('app.tenant', true), '')",
        ),
        ("SET search_path = pg_catalog", "SELECT current_schema()"),
        (
            "SET TIME ZONE 'Asia/Tokyo'",
            "SELECT current_setting('TimeZone')",
        ),
        ("RESET ALL", "SELECT current_setting('TimeZone')"),
        ("SET client_encoding = 'LATIN1'", "SELECT length('🦆')"),
        (
            "SET default_transaction_read_only = on",
            "SELECT current_setting('transaction_read_only')",
        ),
        ("CREATE TEMPORARY TABLE t (n int)", "SELECT count(*) FROM t"),
        ("SELECT 1 AS n INTO TEMPORARY t", "SELECT sum(n) FROM t"),
        (
            "LISTEN news",
            "SELECT count(*) FROM pg_listening_channels()",
        ),
        (
            "PREPARE mine AS SELECT 1",
            "SELECT count(*) FROM pg_prepared_statements WHERE from_sql",
        ),
        (
            "DECLARE mine CURSOR WITH HOLD FOR SELECT 1",
            "SELECT count(*) FROM pg_cursors WHERE name = 'mine'",
        ),
    ];
    let use_other = format!("USE {user}_other");
    let mysql = [
        (role.as_str(), "SELECT CURRENT_ROLE()"),
        ("SET @tenant = 7", "SELECT CAST(@tenant AS CHAR)"),
        ("SELECT @tenant := 7", "SELECT CAST(@tenant AS CHAR)"),
        ("SELECT 7 INTO @tenant", "SELECT CAST(@tenant AS CHAR)"),
        ("SELECT leave_state()", "SELECT CAST(@tenant AS CHAR)"),
        (use_other.as_str(), "SELECT DATABASE()"),
        ("SET time_zone = '+09:00'", "SELECT @@time_zone"),
        (
            "SET NAMES latin1",
            "SELECT CONCAT(@@character_set_client, @@character_set_results, @@collation_connection)",
        ),
        ("SET autocommit = 0", "SELECT @@autocommit"),
        ("SET sql_mode = 'ANSI_QUOTES'", "SELECT @@sql_mode"),
        ("CREATE TEMPORARY TABLE t (n int)", "SELECT count(*) FROM t"),
    ];
    rig.create("CREATE TABLE t (n int); INSERT INTO t VALUES (5)")
        .await;
    rig.create(&rig.pick(
        "CREATE FUNCTION leave_state() RETURNS text RETURN set_config('app.tenant', '7', false)".to_owned(),
        format!("CREATE DATABASE {user}_other; CREATE FUNCTION leave_state() RETURNS int RETURN @tenant := 7"),
    ))
    .await;
    rig.pick(&postgres[..], &mysql[..])
        .iter()
        .map(|&(change, probe)| (change.to_owned(), probe))
        .collect()
}

pub async fn session_state_is_not_inherited<S: ServerSubject>() {
    let rig = S::site().await;
    let ways = ways_to_leave_state(&rig).await;
    let setup = Some(rig.pick("SET TIME ZONE 'Europe/Oslo'", "SET time_zone = '+01:00'"));
    let pool = S::open_with(
        &rig.url(),
        sized(1),
        Extras {
            setup,
            ..Extras::default()
        },
    )
    .await
    .unwrap();
    let session = rig.session_ids().await;

    let mut fresh = Vec::new();
    for (_, probe) in &ways {
        fresh.push(value(pool.acquire().await.unwrap().query(probe).await));
    }
    for ((change, probe), fresh) in ways.iter().zip(&fresh) {
        for (path, next_path) in Path::BOTH
            .into_iter()
            .flat_map(|path| Path::BOTH.map(|next| (path, next)))
        {
            let mut lease = pool.acquire().await.unwrap();
            path.run(&mut lease, change).await.unwrap();
            // A comment makes it a new statement, so this proves the change and not the cache.
            let changed = value(
                path.run(&mut lease, &format!("{probe} /* {change} */"))
                    .await,
            );
            assert_ne!(&changed, fresh, "{path:?} `{change}` did nothing");
            drop(lease);

            // Again with nothing but the change, since the probe may itself have earned the reset.
            path.run(&mut pool.acquire().await.unwrap(), change)
                .await
                .unwrap();
            let seen = value(
                next_path
                    .run(&mut pool.acquire().await.unwrap(), probe)
                    .await,
            );
            assert_eq!(
                &seen, fresh,
                "{path:?} `{change}`, then {next_path:?} `{probe}`"
            );
        }
    }

    let mut lease = pool.acquire().await.unwrap();
    let zone = lease
        .query(rig.pick("SELECT current_setting('TimeZone')", "SELECT @@time_zone"))
        .await;
    assert_eq!(value(zone), rig.pick("Europe/Oslo", "+01:00"));
    assert_eq!(value(lease.query("SELECT char_length('🦆')").await), "1");
    assert_eq!(
        rig.session_ids().await,
        session,
        "a reset should have been enough"
    );
}

pub async fn locks_are_released_without_a_new_loan<S: ServerSubject>() {
    let rig = S::site().await;
    rig.create("CREATE TABLE t (n int)").await;
    let pool: S = rig.direct(sized(1)).await;
    let postgres = [(
        "SELECT 1 FROM pg_advisory_lock(1)",
        "SELECT count(*) FROM pg_locks l JOIN pg_database d ON d.oid = l.database WHERE locktype = 'advisory' AND datname = current_database()",
    )];
    let mysql = [
        (
            "SELECT GET_LOCK(DATABASE(), 0)",
            "SELECT 1 FROM DUAL WHERE IS_USED_LOCK(DATABASE())",
        ),
        ("LOCK TABLES t WRITE", "SHOW OPEN TABLES WHERE In_use > 0"),
    ];
    for &(lock, probe) in rig.pick(&postgres[..], &mysql[..]) {
        let is_locked = async || {
            rig.admin
                .rows(probe)
                .await
                .iter()
                .any(|row| row[0].as_deref() != Some("0"))
        };
        for path in Path::BOTH {
            let mut lease = pool.acquire().await.unwrap();
            path.run(&mut lease, lock).await.unwrap();
            assert!(is_locked().await, "{lock}");
            drop(lease);
            eventually(&format!("{path:?} `{lock}` is undone"), async || {
                !is_locked().await
            })
            .await;
        }
    }
}

pub async fn a_warm_plain_statement_costs_one_round_trip<S: ServerSubject>() {
    let rig = S::site().await;
    rig.create("CREATE TABLE t (n int)").await;
    // A pause of this process would otherwise earn a check.
    let pool: S = rig.relayed(sized(1).trust_window(PATIENCE)).await;
    let four_calls = async || {
        pool.execute(&insert(1)).await.unwrap();
        pool.query("SELECT count(*) FROM t").await.unwrap();
        pool.read("SELECT max(n) FROM t").await.unwrap();
        pool.acquire()
            .await
            .unwrap()
            .query("UPDATE t SET n = n + 1")
            .await
            .unwrap();
    };
    four_calls().await;
    rig.relay.all(Fault::Delay(ms(50)));
    let before = rig.relay.links()[0].round_trips();
    for _ in 0..5 {
        four_calls().await;
    }
    at_rest(&pool).await;
    assert_eq!(rig.relay.links()[0].round_trips() - before, 20);
    assert_eq!(pool.stats().totals.resets, 0);
}

pub async fn a_half_read_result_reaches_nobody_else<S: ServerSubject>() {
    let rig = S::site().await;
    rig.create("CREATE TABLE d (n int); INSERT INTO d VALUES (0), (1), (2), (3), (4), (5), (6), (7), (8), (9)").await;
    let many_rows = "SELECT a.n FROM d a, d b, d c, d e, d f";
    let pool: S = rig.relayed(sized(1)).await;
    rig.relay.all(Fault::Fragment(1999));
    let mut tokens = 1000..;
    for (path, next_path) in [(Path::Managed, Path::Raw), (Path::Raw, Path::Managed)] {
        let (mut point, mut early_ends) = (0, 0);
        loop {
            let _busy = busy().await;
            let mut lease = pool.acquire().await.unwrap();
            let finished = drop_at(point, path.run(&mut lease, many_rows)).await;
            drop(lease);
            let token = tokens.next().unwrap().to_string();
            let echoed = next_path
                .run(
                    &mut pool.acquire().await.unwrap(),
                    &format!("SELECT {token}"),
                )
                .await;
            assert_eq!(value(echoed), token, "{path:?} dropped at {point}");
            let Some(rows) = finished else {
                // Every point at first, and then ever further apart: the middle is all alike.
                point += 1 + point / 8 * 8;
                continue;
            };
            assert_eq!(rows.unwrap().len(), 100_000);
            if point > 8 {
                break;
            }
            // A reader that was held up never has to wait, so that point is tried again.
            early_ends += 1;
            assert!(early_ends < 10, "the result came all at once");
        }
    }
    counts_agree(&pool, &rig).await;
}

pub async fn a_generated_id_is_never_another_borrowers<S: ServerSubject>() {
    let rig = S::site().await;
    let id_column = rig.pick("id serial PRIMARY KEY", "id int AUTO_INCREMENT PRIMARY KEY");
    rig.create(&format!(
        "CREATE TABLE t ({id_column}, n int); INSERT INTO t VALUES (-1, 0)"
    ))
    .await;
    let pool: S = rig.direct(sized(1)).await;
    let generate = "INSERT INTO t (n) VALUES (1)";
    let ignored = rig.pick(
        "INSERT INTO t VALUES (-1, 0) ON CONFLICT DO NOTHING",
        "INSERT IGNORE INTO t VALUES (-1, 0)",
    );
    let newest = async || rig.admin.text("SELECT max(id) FROM t").await;
    let questions = rig.pick(
        ["SELECT lastval()", "SELECT currval('t_id_seq')"],
        ["SELECT LAST_INSERT_ID()", "SELECT @@last_insert_id"],
    );

    for question in questions {
        for first in [None, Some(ignored)] {
            // No id at all is a right answer too.
            for path in Path::BOTH {
                pool.execute(generate).await.unwrap();
                let mut lease = pool.acquire().await.unwrap();
                if let Some(first) = first {
                    path.run(&mut lease, first).await.unwrap();
                }
                let answer = path.run(&mut lease, question).await.unwrap_or_default();
                assert_ne!(
                    answer,
                    [[newest().await]],
                    "{path:?} {first:?} `{question}`"
                );
            }
            pool.execute(generate).await.unwrap();
            let mut transaction = pool.begin().await.unwrap();
            if let Some(first) = first {
                transaction.query(first).await.unwrap();
            }
            let answer = transaction.query(question).await.unwrap_or_default();
            assert_ne!(
                answer,
                [[newest().await]],
                "in a transaction, {first:?} `{question}`"
            );
            transaction.rollback().await.unwrap();
        }

        pool.execute(generate).await.unwrap();
        assert_eq!(
            pool.query(question).await.unwrap_err().kind(),
            ErrorKind::Misuse
        );
        let mut lease = pool.acquire().await.unwrap();
        lease.query(generate).await.unwrap();
        assert_eq!(
            value(lease.query(question).await),
            newest().await,
            "a borrower's own id"
        );
        assert_eq!(
            value(lease.raw(question).await),
            newest().await,
            "a borrower's own id, raw"
        );
    }
}

pub async fn a_panic_in_a_hook_costs_no_capacity<S: ServerSubject>() {
    let rig = S::site().await;
    for hook in [Hook::AfterConnect, Hook::BeforeLoan, Hook::AfterReturn] {
        let armed = Arc::new(AtomicBool::new(false));
        let trigger = Arc::clone(&armed);
        let on_hook = move |running| {
            assert!(
                running != hook || !trigger.swap(false, Ordering::Relaxed),
                "a bug in the hook"
            )
        };
        let extras = Extras {
            on_hook: Some(Arc::new(on_hook)),
            ..Extras::default()
        };
        let pool = S::open_with(&rig.url(), sized(2), extras).await.unwrap();
        at_rest(&pool).await;

        armed.store(true, Ordering::Relaxed);
        pool.retire_all();
        if let Err(error) = pool.query("SELECT 1").await {
            assert!(
                error.to_string().contains("a bug in the hook"),
                "{hook:?}: {error}"
            );
        }
        eventually("the panic is on record", async || {
            pool.stats()
                .last_error
                .is_some_and(|error| error.contains("a bug in the hook"))
        })
        .await;
        for mut lease in hold(&pool, 2).await {
            assert_eq!(value(lease.query("SELECT 1").await), "1");
        }
        counts_agree(&pool, &rig).await;
        pool.close(PATIENCE).await.unwrap();
    }
}
