//! Dropping a future stops its own work and nobody else's.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use millpond_sqlite::ErrorKind;
use millpond_sqlite::rusqlite::{self, Connection};
use tokio::time::{interval, timeout};

use crate::support::*;

fn announced<T, F: Closure<T>>(signal: &Signal, closure: F) -> impl Closure<T> + use<T, F> {
    let signal = signal.clone();
    move |c: &Connection| {
        signal.raise();
        closure(c)
    }
}

#[tokio::test(flavor = "current_thread")]
async fn an_endless_query_is_interrupted_while_the_runtime_keeps_ticking() {
    let db = Db::with(|builder| builder.max_size(1)).await;
    let mut ticker = interval(Duration::from_millis(10));
    let running = Signal::default();
    let mut endless = start(db.read(announced(&running, value::<i64>(ENDLESS))));
    running.raised().await;
    for _ in 0..10 {
        tokio::select! {
            _ = ticker.tick() => {}
            ended = &mut endless => panic!("{ended:?}"),
        }
    }
    drop(endless);
    let next = timeout(Duration::from_secs(2), db.read(value::<i64>(LONG))).await;
    assert_eq!(next.unwrap().unwrap(), 5000);
    assert_eq!(db.stats().totals.opened, 2);
}

#[tokio::test]
async fn a_cancel_between_two_statements_is_not_lost() {
    let db = Db::with(|builder| builder.max_size(1)).await;
    let pause = Pause::default();
    let wait = pause.after(|_: &Connection| Ok(()));
    let read = start(db.read(move |c| {
        let mut endless = c.prepare(ENDLESS)?;
        wait(c)?;
        endless.query_row([], |row| row.get::<_, i64>(0))
    }));
    pause.reached.raised().await;
    drop(read);
    pause.resume.raise();
    timeout(AGES, db.read(rows)).await.unwrap().unwrap();
}

#[tokio::test]
async fn an_endless_loop_of_short_statements_is_stopped_too() {
    let db = Db::with(|builder| builder.max_size(1)).await;
    let running = Signal::default();
    let endless = |c: &Connection| -> rusqlite::Result<()> {
        loop {
            c.execute_batch("SELECT 1")?;
            std::thread::sleep(Duration::from_millis(1));
        }
    };
    let read = start(db.read(announced(&running, endless)));
    running.raised().await;
    drop(read);
    timeout(AGES, db.read(rows)).await.unwrap().unwrap();
}

#[tokio::test]
async fn a_write_dropped_while_queued_never_runs() {
    let db = Db::new().await;
    let (first, last) = together(&db, || {
        let first = start(db.write(insert(1)));
        drop(start(db.write(insert(2))));
        (first, start(db.write(insert(3))))
    })
    .await;
    first.await.and(last.await).unwrap();
    assert_eq!(db.stored(), [1, 3]);
}

#[tokio::test]
async fn a_write_dropped_while_running_is_rolled_back_without_its_neighbours() {
    let endless_insert = |tx: &Connection| tx.execute_batch(&format!("INSERT INTO t {ENDLESS}"));
    let db = Db::new().await;
    let running = Signal::default();
    let endless = announced(&running, endless_insert);
    let middle = move |tx: &Connection| insert(2)(tx).and_then(|()| endless(tx));
    let middle = db.joining(middle).await;
    let (first, middle, last) = together(&db, || {
        let first = start(db.write(insert(1)));
        (first, start(middle), start(db.write(insert(3))))
    })
    .await;
    running.raised().await;
    drop(middle);
    first.await.and(last.await).unwrap();
    assert_eq!(db.stored(), [1, 3]);
}

#[tokio::test]
async fn a_write_dropped_while_committing_is_stored_whole() {
    // Without WAL, a reader holds a commit up, and the waiting commit turns new readers away.
    let db =
        Db::with(|b| b.after_connect(|c| c.execute_batch("PRAGMA journal_mode = DELETE"))).await;
    let (reader, probe) = (db.outsider(), db.outsider());
    probe.busy_timeout(Duration::ZERO).unwrap();
    reader.execute_batch("BEGIN; SELECT * FROM t").unwrap();
    let write = start(db.write(sql("INSERT INTO t VALUES (1); INSERT INTO t VALUES (2)")));
    until("the commit has begun", || rows(&probe).is_err()).await;
    drop(write);
    drop(reader);
    db.write(insert(3)).await.unwrap();
    assert_eq!(db.stored(), [1, 2, 3]);
}

#[tokio::test]
async fn a_write_dropped_while_it_waits_for_a_lock_frees_the_writer() {
    let db = Db::new().await;
    let outsider = db.outsider();
    outsider.execute_batch("BEGIN IMMEDIATE").unwrap();
    timeout(Duration::from_millis(50), db.write(insert(1)))
        .await
        .unwrap_err();
    until("the writer is free", || db.holders().is_empty()).await;
    drop(outsider);
    db.write(insert(2)).await.unwrap();
    assert_eq!(db.stored(), [2]);
}

#[tokio::test]
async fn a_cancelled_closure_on_a_lease_commits_nothing_more() {
    let db = Db::new().await;
    let mut lease = db.acquire().await.unwrap();
    let pause = Pause::default();
    let wait = pause.after(|_: &Connection| Ok(()));
    let late = lease.run(move |c| {
        let mut insert = c.prepare("INSERT INTO t VALUES (1)")?;
        wait(c)?;
        insert.execute([])
    });
    tokio::select! {
        () = pause.reached.raised() => {}
        ended = late => panic!("{ended:?}"),
    }
    pause.resume.raise();
    lease.run(|c| insert(2)(c)).await.unwrap();
    assert_eq!(db.stored(), [2]);
}

#[tokio::test]
async fn call_timeout_stops_a_closure_and_rolls_it_back() {
    let db = Db::with(|builder| builder.call_timeout(Duration::from_millis(500))).await;
    let endless = |c: &Connection| insert(1)(c).and_then(|()| value::<i64>(ENDLESS)(c));
    let (read, write) = tokio::join!(db.read(value::<i64>(ENDLESS)), db.write(endless));
    fails(read, ErrorKind::CallTimeout, "`call_timeout`");
    fails(write, ErrorKind::CallTimeout, "`call_timeout`");
    assert_eq!(db.stored(), [0; 0]);
}

/// Polls `future` as often as it is woken, up to `polls` times, and drops it.
async fn poll_and_drop<T>(polls: usize, future: impl Future<Output = T>) -> Option<T> {
    let (mut future, mut left) = (Box::pin(future), polls);
    poll_fn(|cx| match future.as_mut().poll(cx) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending if left == 0 => Poll::Ready(None),
        Poll::Pending => {
            left -= 1;
            Poll::Pending
        }
    })
    .await
}

#[tokio::test]
async fn a_transaction_dropped_at_any_await_is_stored_whole_or_not_at_all() {
    let db = Db::new().await;
    for polls in 0.. {
        let transaction = async {
            let mut lease = db.acquire().await?;
            lease.run(|c| c.execute_batch("BEGIN IMMEDIATE")).await?;
            lease.run(|c| insert(1)(c)).await?;
            lease.run(|c| insert(2)(c)).await?;
            lease.run(|c| c.execute_batch("COMMIT")).await
        };
        let acknowledged = poll_and_drop(polls, transaction).await.transpose().unwrap();
        let stored = db.write(rows).await.unwrap();
        assert!(
            stored == [1, 2] || stored.is_empty() && acknowledged.is_none(),
            "{stored:?}"
        );
        db.outsider().execute_batch("DELETE FROM t").unwrap();
        if acknowledged.is_some() {
            break;
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_storm_of_cancels_hits_no_other_caller_and_splits_no_write() {
    let db = std::sync::Arc::new(Db::with(|builder| builder.max_size(2)).await);
    let caller = async |db: std::sync::Arc<Db>, task: i64| {
        let mut random = fastrand::Rng::with_seed(task as u64);
        let mut acknowledged = Vec::new();
        for n in (1..=60).map(|round| task * 100 + round) {
            let pair = move |tx: &Connection| insert(n)(tx).and_then(|()| insert(-n)(tx));
            let calls = async { tokio::join!(db.write(pair), db.read(value::<i64>(LONG))) };
            let patience = if random.bool() {
                AGES
            } else {
                Duration::from_micros(random.u64(..3000))
            };
            if let Ok((write, read)) = timeout(patience, calls).await {
                write.and(read).unwrap();
                acknowledged.push(n);
            }
        }
        acknowledged
    };
    let callers: Vec<_> = (0..8)
        .map(|task| tokio::spawn(caller(db.clone(), task)))
        .collect();
    for caller in callers {
        let acknowledged = caller.await.unwrap();
        let stored = db.stored();
        assert!(acknowledged.iter().all(|n| stored.contains(n)));
        assert!(stored.iter().all(|n| stored.contains(&-n)));
    }
    until("every lease is back", || db.holders().is_empty()).await;
}
