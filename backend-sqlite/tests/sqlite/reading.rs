//! What a read sees, and what it may not do.

use std::cell::Cell;
use std::sync::{Arc, Barrier, mpsc};
use std::time::Duration;

use millpond_sqlite::rusqlite::Connection;
use millpond_sqlite::{Error, ErrorKind, Pool};

use crate::support::*;

#[tokio::test]
async fn a_read_sees_one_snapshot_while_writes_go_on() {
    let db = Db::new().await;
    let pause = Pause::default();
    let before = pause.after(rows);
    let read = start(db.read(move |c| Ok((before(c)?, rows(c)?))));
    pause.reached.raised().await;
    db.write(insert(1)).await.unwrap();
    assert_eq!(db.read(rows).await.unwrap(), [1]);
    pause.resume.raise();
    assert_eq!(read.await.unwrap(), (vec![], vec![]));
}

#[tokio::test]
async fn a_read_cannot_write() {
    let db = Db::new().await;
    for attempt in [
        "INSERT INTO t VALUES (1)",
        "PRAGMA user_version = 1",
        "PRAGMA query_only = OFF; INSERT INTO t VALUES (1)",
        "COMMIT; INSERT INTO t VALUES (1)",
    ] {
        fails(db.read(sql(attempt)).await, ErrorKind::Misuse, "`read`");
    }
    assert_eq!(db.stored(), [0; 0]);
}

#[tokio::test]
async fn slow_reads_run_side_by_side_and_hold_up_no_quick_one() {
    let db = Db::new().await;
    let pause = Pause::default();
    let all_running = Arc::new(Barrier::new(9));
    let slow: Vec<_> = (0..9)
        .map(|_| {
            let all_running = Arc::clone(&all_running);
            start(db.read(pause.after(move |_: &_| Ok(all_running.wait().is_leader()))))
        })
        .collect();
    pause.reached.raised().await;
    for _ in 0..20 {
        db.read(rows).await.unwrap();
    }
    pause.resume.raise();
    for read in slow {
        read.await.unwrap();
    }
}

#[tokio::test]
async fn waiting_reads_are_served_in_order() {
    let db = Db::with(|builder| builder.max_size(1)).await;
    let pause = Pause::default();
    let first = start(db.read(pause.after(rows)));
    let (sender, order) = std::sync::mpsc::channel();
    let read = |(n, sender): (i32, std::sync::mpsc::Sender<_>)| {
        start(db.read(move |_| Ok(sender.send(n))))
    };
    let reads: Vec<_> = (0..100).zip(std::iter::repeat(sender)).map(read).collect();
    pause.resume.raise();
    first.await.unwrap();
    for read in reads {
        read.await.unwrap().unwrap();
    }
    assert!(order.try_iter().eq(0..100));
}

#[derive(Debug)]
enum ShopError {
    SoldOut,
    Pool(Error),
}

impl From<Error> for ShopError {
    fn from(error: Error) -> Self {
        Self::Pool(error)
    }
}

#[tokio::test]
async fn a_closure_may_fail_with_the_users_own_error() {
    let db = Db::new().await;
    let sold_out = db.try_write(|tx| {
        insert(1)(tx).map_err(Error::from)?;
        Err::<(), _>(ShopError::SoldOut)
    });
    assert!(matches!(sold_out.await, Err(ShopError::SoldOut)));
    assert_eq!(db.stored(), [0; 0]);
    Pool::close(&db, AGES).await.unwrap();
    let closed = db.try_read(|_| Ok(())).await;
    assert!(matches!(closed, Err(ShopError::Pool(e)) if e.kind() == ErrorKind::Closed));
}

#[test]
fn a_read_on_a_thread_that_is_ending_keeps_its_deadline() {
    struct Farewell(Pool, mpsc::Sender<millpond_sqlite::Result<()>>);
    impl Drop for Farewell {
        fn drop(&mut self) {
            let _ = self.1.send(self.0.read_blocking(sql(ENDLESS)));
        }
    }
    thread_local!(static FAREWELL: Cell<Option<Farewell>> = const { Cell::new(None) });

    let builder = Pool::builder(":memory:").call_timeout(Duration::from_millis(10));
    let db = builder.open_blocking().unwrap();
    let (sender, answer) = mpsc::channel();
    std::thread::spawn(move || {
        // What the pool keeps for this thread is made later, and so destroyed sooner.
        FAREWELL.set(Some(Farewell(db.clone(), sender)));
        db.read_blocking(sql(ENDLESS)).unwrap_err();
    });
    let outcome = answer.recv_timeout(AGES).unwrap();
    fails(outcome, ErrorKind::CallTimeout, "call_timeout");
}

#[tokio::test]
async fn a_read_takes_the_first_reader_that_is_free_if_another_is_slow_to_open_or_fails() {
    for fails in [false, true] {
        let (opening, opened) = (Pause::default(), Runs::default());
        let (count, stall) = (opened.count(|_: &_| Ok(())), opening.after(|_: &_| Ok(())));
        let setup = move |c: &mut Connection| match count(c).map(|()| opened.get())? {
            // The writer and the first reader.
            ..=2 => Ok(()),
            _ => stall(c).and_then(|()| sql("no statement")(c)),
        };
        let db = Db::with(|builder| builder.after_connect(setup)).await;
        let pause = Pause::default();
        let first = start(db.read(pause.after(rows)));
        pause.reached.raised().await;
        let second = start(db.read(rows));
        opening.reached.raised().await;
        if fails {
            opening.resume.raise();
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        pause.resume.raise();
        let both = tokio::time::timeout(AGES / 2, async { first.await.and(second.await) });
        both.await.unwrap().unwrap();
        opening.resume.raise();
    }
}
