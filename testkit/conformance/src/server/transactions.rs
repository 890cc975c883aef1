//! `Ok` means done, once.

use std::sync::Arc;

use futures_util::future::join_all;
use millpond_core::ErrorKind;
use millpond_testkit::{Fault, Kind, PATIENCE, eventually};
use tokio::sync::Barrier;

use super::load::drop_at;
use super::rig::{insert, value};
use super::subject::Step;
use super::{Queries, Script, ServerSubject, Transaction};
use crate::pool::{at_rest, counts_agree, hold, sized};
use crate::timing::ms;
use crate::{Result, Site};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Commit,
    Rollback,
    Closure,
}

/// Runs `sql` twice in one transaction.
async fn twice<S: ServerSubject>(pool: &S, form: Form, sql: &str) -> Result<()> {
    if form == Form::Closure {
        return pool
            .transaction(Script::new(vec![Step::Run(sql.to_owned()); 2]))
            .await;
    }
    let mut transaction = pool.begin().await?;
    transaction.query(sql).await?;
    transaction.query(sql).await?;
    if form == Form::Commit {
        transaction.commit().await
    } else {
        transaction.rollback().await
    }
}

pub async fn a_transaction_dropped_at_any_point_is_whole_or_absent<S: ServerSubject>() {
    let rig = S::site().await;
    rig.create("CREATE TABLE t (n int)").await;
    let pool: S = rig.relayed(sized(1)).await;
    rig.relay.all(Fault::Delay(ms(5)));
    let count = async |n: i64| {
        rig.admin
            .int(&format!("SELECT count(*) FROM t WHERE n = {n}"))
            .await
    };
    let mut numbers = 1..;
    for form in [Form::Commit, Form::Rollback, Form::Closure] {
        for point in 0.. {
            let n = numbers.next().unwrap();
            let finished = drop_at(point, twice(&pool, form, &insert(n)))
                .await
                .map(Result::unwrap)
                .is_some();
            at_rest(&pool).await;
            rig.until_out_of_transaction().await;
            pool.execute(&insert(-n)).await.unwrap();
            assert_eq!(
                count(-n).await,
                1,
                "the write after {form:?} dropped at {point}"
            );
            let allowed: &[i64] = match (form, finished) {
                (Form::Rollback, _) => &[0],
                (_, true) => &[2],
                (_, false) => &[0, 2],
            };
            let stored = count(n).await;
            assert!(
                allowed.contains(&stored),
                "{form:?} dropped at {point} stored {stored} of 2 rows"
            );
            if finished {
                assert!(point >= 6, "the replies were not delayed");
                break;
            }
        }
    }
    counts_agree(&pool, &rig).await;
}

pub async fn a_write_whose_reply_is_lost_is_not_replayed<S: ServerSubject>() {
    let rig = S::site().await;
    rig.create("CREATE TABLE t (n int); INSERT INTO t VALUES (0)")
        .await;
    // No check may run into the cut that is meant for the statement.
    let pool: S = rig.relayed(sized(1).trust_window(PATIENCE)).await;
    let increment = "UPDATE t SET n = n + 1";
    for way in 0..5 {
        let (fault, increments) = if way < 3 {
            (Fault::CutReply, 1)
        } else {
            (Fault::CutReplyTo(rig.pick("COMMIT\0", "COMMIT")), 2)
        };
        let call = async |fault| {
            if way == 2 {
                // A lease may begin with a command of the pool's, whose reply must not take the cut.
                let mut lease = pool.acquire().await?;
                lease.query("SELECT 1").await?;
                rig.relay.existing(fault);
                return lease.query(increment).await.map(drop);
            }
            rig.relay.existing(fault);
            match way {
                0 => pool.execute(increment).await,
                1 => pool.query(increment).await.map(drop),
                3 => twice(&pool, Form::Commit, increment).await,
                _ => twice(&pool, Form::Closure, increment).await,
            }
        };
        // Once unharmed, so that the reply that is cut is not a prepare's.
        call(Fault::None).await.unwrap();
        at_rest(&pool).await;
        let before = rig.stored().await[0];
        let error = call(fault).await.unwrap_err();
        assert_eq!(
            error.kind(),
            ErrorKind::OutcomeUnknown,
            "way {way}: {error}"
        );
        eventually("the write shows", async || rig.stored().await != [before]).await;
        at_rest(&pool).await;
        assert_eq!(rig.stored().await, [before + increments], "way {way}");
    }

    let total = value(pool.read("SELECT n FROM t").await);
    rig.relay.existing(Fault::CutReply);
    assert_eq!(
        value(pool.read("SELECT n FROM t").await),
        total,
        "a read is safe to run again"
    );
    assert_eq!(pool.stats().totals.retries, 1);
}

pub async fn a_commit_succeeds_only_if_the_work_is_stored<S: ServerSubject>() {
    let rig = S::site().await;
    rig.create("CREATE TABLE t (n int PRIMARY KEY)").await;
    let pool: S = rig.direct(sized(1)).await;

    // After a duplicate key PostgreSQL drops the transaction's work, and MySQL keeps it.
    let mut transaction = pool.begin().await.unwrap();
    transaction.query(&insert(1)).await.unwrap();
    transaction.query(&insert(1)).await.unwrap_err();
    let guard_form = transaction.commit().await;
    let closure_form = pool
        .transaction(Script::new([Step::Run(insert(2)), Step::Ignore(insert(2))]))
        .await;
    for outcome in [guard_form, closure_form] {
        assert_eq!(
            outcome.map_err(|error| error.kind()),
            rig.pick(Err(ErrorKind::RolledBack), Ok(()))
        );
    }
    let kept = rig.pick(vec![], vec![1, 2]);
    assert_eq!(rig.stored().await, kept);

    let mut transaction = pool.begin().await.unwrap();
    transaction.query(&insert(3)).await.unwrap();
    rig.admin.kill_sessions().await;
    transaction.query(&insert(4)).await.unwrap_err();
    transaction.query(&insert(5)).await.unwrap_err();
    let error = transaction.commit().await.unwrap_err();
    assert_ne!(
        error.kind(),
        ErrorKind::OutcomeUnknown,
        "no commit can have been sent: {error}"
    );
    assert_eq!(rig.stored().await, kept);
}

pub async fn a_panic_in_a_transaction_rolls_it_back<S: ServerSubject>() {
    let rig = S::site().await;
    rig.create("CREATE TABLE t (n int)").await;
    let pool: S = rig.direct(sized(1)).await;
    let script = Script::new([Step::Run(insert(1)), Step::Panic("a bug in the closure")]);
    let their_pool = pool.clone();
    let message = match tokio::spawn(async move { their_pool.transaction(script).await }).await {
        Ok(outcome) => outcome.unwrap_err().to_string(),
        Err(panic) => panic.to_string(),
    };
    assert!(message.contains("a bug in the closure"), "{message}");
    rig.until_out_of_transaction().await;
    pool.execute(&insert(2)).await.unwrap();
    assert_eq!(rig.stored().await, [2]);
}

pub async fn an_ignored_deadlock_stores_each_write_once<S: ServerSubject>() {
    let rig = S::site().await;
    rig.create("CREATE TABLE t (n int); CREATE TABLE pair (id int PRIMARY KEY, n int); INSERT INTO pair VALUES (1, 0), (2, 0)").await;
    let pool: S = rig.direct(sized(2)).await;
    let both_hold_one = Arc::new(Barrier::new(2));
    let lock = |id| format!("UPDATE pair SET n = n + 1 WHERE id = {id}");
    let scripts = [(1, 2), (2, 1)].map(|(own, other)| {
        Script::new([
            Step::Run(lock(own)),
            Step::Meet(Arc::clone(&both_hold_one)),
            Step::Ignore(lock(other)),
            Step::Ignore(insert(own)),
        ])
    });
    for outcome in join_all(scripts.clone().map(|script| pool.transaction(script))).await {
        outcome.unwrap();
    }
    assert!(
        scripts[0].runs() + scripts[1].runs() > 2,
        "there was no deadlock"
    );
    assert_eq!(rig.stored().await, [1, 2]);
    assert_eq!(rig.ints("SELECT n FROM pair").await, [2, 2]);
}

pub async fn a_migration_fails_no_cached_statement_outside_a_transaction<S: ServerSubject>() {
    let rig = S::site().await;
    rig.create("CREATE TABLE t (n int); INSERT INTO t VALUES (1)")
        .await;
    let pool: S = rig.direct(sized(4)).await;
    let select = "SELECT * FROM t";
    let mut row = vec!["1"];
    for column in ["a", "b", "c", "d"] {
        for mut lease in hold(&pool, 4).await {
            assert_eq!(lease.query(select).await.unwrap(), [row.clone()]);
        }
        rig.admin
            .execute(&format!("ALTER TABLE t ADD {column} int DEFAULT 2"))
            .await;
        row.push("2");
        let first = if row.len() % 2 == 0 {
            pool.query(select).await
        } else {
            pool.read(select).await
        };
        assert_eq!(first.unwrap(), [row.clone()]);
    }
}

pub async fn a_migration_causes_no_hidden_retry_inside_a_transaction<S: ServerSubject>() {
    let rig = S::site().await;
    rig.create("CREATE TABLE t (n int); CREATE TABLE wide (n int); INSERT INTO wide VALUES (1)")
        .await;
    let pool: S = rig.direct(sized(1)).await;
    let select = "SELECT * FROM wide";
    pool.query(select).await.unwrap();
    rig.admin
        .execute("ALTER TABLE wide ADD a int DEFAULT 2")
        .await;

    let mut transaction = pool.begin().await.unwrap();
    transaction.query(&insert(1)).await.unwrap();
    let rows = transaction.query(select).await;
    let commit = transaction.commit().await;
    // PostgreSQL refuses the stale statement and drops the transaction; MySQL prepares it anew.
    if S::KIND == Kind::Postgres {
        assert!(rows.is_err() && commit.is_err(), "{rows:?} {commit:?}");
        assert_eq!(rig.stored().await, [0; 0]);
    } else {
        assert_eq!(rows.unwrap(), [["1", "2"]]);
        commit.unwrap();
        assert_eq!(rig.stored().await, [1]);
    }
    let mut transaction = pool.begin().await.unwrap();
    assert_eq!(
        transaction.query(select).await.unwrap(),
        [["1", "2"]],
        "the cache has healed"
    );
}
