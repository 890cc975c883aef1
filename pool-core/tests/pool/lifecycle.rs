use futures_util::future::join_all;
use millpond_core::{Error, ErrorKind, FnBackend, Pool};
use tokio::time::{Instant, sleep};

use crate::server::{Server, request};
use crate::{ms, secs, settle};

#[tokio::test(start_paused = true)]
async fn close_waits_for_leases_and_says_goodbye_on_each_connection() {
    let server = Server::default();
    let pool = server.pool_of(3).await;
    let held = pool.acquire().await.unwrap();
    let (closed, ()) = tokio::join!(pool.close(secs(10)), async {
        sleep(secs(1)).await;
        drop(held);
    });
    closed.unwrap();
    assert_eq!((server.open(), server.state().goodbyes.len()), (0, 3));
    assert_eq!(request(&pool).await.unwrap_err().kind(), ErrorKind::Closed);
    settle().await;
    let tasks = tokio::runtime::Handle::current().metrics();
    assert_eq!(tasks.num_alive_tasks(), 0);
}

#[tokio::test(start_paused = true)]
async fn close_fails_waiters_at_once_and_keeps_its_deadline_with_a_silent_server() {
    let server = Server::default();
    let pool = server.pool_of(2).await;
    let (forgotten, line) = (pool.acquire().await.unwrap(), line!());
    let held = pool.acquire().await.unwrap();
    server.swallow_all();
    let began = Instant::now();
    let waiter = async { (pool.acquire().await.unwrap_err().kind(), began.elapsed()) };
    let (waiter, closed, ()) =
        tokio::join!(biased; waiter, pool.close(secs(1)), async { drop(held) });
    assert_eq!(
        (waiter, began.elapsed()),
        ((ErrorKind::Closed, secs(0)), secs(1))
    );
    let error = closed.unwrap_err().to_string();
    assert!(error.contains(&format!("lifecycle.rs:{line}")), "{error}");
    settle().await;
    assert_eq!(server.state().open, [forgotten.id].into());
}

#[tokio::test(start_paused = true)]
async fn dropping_the_last_handle_closes_the_pool_and_spares_its_leases() {
    let server = Server::default();
    let pool = server.pool_of(3).await;
    let mut held = pool.acquire().await.unwrap();
    drop(pool);
    settle().await;
    assert_eq!(server.open(), 1);
    held.query().await.unwrap();
    drop(held);
    settle().await;
    assert_eq!(server.state().goodbyes.len(), 3);
}

#[tokio::test(start_paused = true)]
async fn after_a_shrink_no_new_loan_passes_the_new_size() {
    for busy in [0, 10] {
        let pool = Server::default().builder().min_size(0).lazy().unwrap();
        let mut old = pool.acquire_many(busy).await.unwrap();
        pool.resize(2).unwrap();
        let callers = join_all((0..20).map(async |_| {
            let _lease = pool.acquire().await.unwrap();
            sleep(ms(10)).await;
            pool.stats().connections.lent
        }));
        let (lent, ()) = tokio::join!(callers, async {
            while old.pop().is_some() {
                sleep(ms(3)).await;
            }
        });
        assert_eq!(lent.into_iter().max(), Some(2));
    }
}

#[tokio::test(start_paused = true)]
async fn growing_serves_those_who_wait() {
    let pool = Server::default().pool_of(1).await;
    let _held = pool.acquire().await.unwrap();
    let (served, grown) =
        tokio::join!(biased; pool.acquire_within(ms(1)), async { pool.resize(2) });
    assert!(served.is_ok() && grown.is_ok());
    assert_eq!(pool.resize(0).unwrap_err().kind(), ErrorKind::Config);
}

#[tokio::test(start_paused = true)]
async fn retire_all_replaces_idle_connections_now_and_lent_ones_on_return() {
    let server = Server::default();
    let pool = server.pool_of(3).await;
    let held = pool.acquire().await.unwrap();
    pool.retire_all();
    settle().await;
    assert_eq!(server.state().open, [held.id, 4, 5].into());
    drop(held);
    settle().await;
    assert_eq!(server.state().open, [4, 5, 6].into());
}

#[tokio::test(start_paused = true)]
async fn a_discarded_connection_is_closed_and_a_detached_one_is_the_callers() {
    let server = Server::default();
    let pool = server.pool_of(1).await;
    pool.acquire().await.unwrap().discard();
    let mut own = pool.acquire().await.unwrap().detach();
    request(&pool).await.unwrap();
    pool.close(secs(1)).await.unwrap();
    own.query().await.unwrap();
    assert_eq!(server.state().open, [2].into());
    let closed = pool.stats().totals.closed;
    assert_eq!(
        (closed.discarded, closed.detached, closed.pool_closed),
        (1, 1, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_borrowers_panic_closes_its_connection() {
    let pool = Server::default().pool_of(1).await;
    let borrower = pool.clone();
    let panicked = tokio::spawn(async move {
        let _lease = borrower.acquire().await.unwrap();
        panic!("in mid-conversation");
    });
    assert!(panicked.await.unwrap_err().is_panic());
    assert_eq!(pool.acquire().await.unwrap().id, 2);
}

#[tokio::test(start_paused = true)]
async fn closures_open_ping_and_close_anything() {
    let (closed, mut closes) = tokio::sync::mpsc::unbounded_channel();
    let backend = FnBackend::new(|| async { Ok(0) })
        .ping(|pings| {
            *pings += 1;
            Box::pin(std::future::ready(if *pings < 2 {
                Ok(())
            } else {
                Err("gone")
            }))
        })
        .close(move |pings| std::future::ready(closed.send(pings)));
    let pool = Pool::builder(backend).connect().await.unwrap();
    for pings in [1, 0] {
        sleep(secs(1)).await;
        assert_eq!(*pool.acquire().await.unwrap(), pings);
    }
    assert_eq!(closes.recv().await, Some(2));
}

#[tokio::test(start_paused = true)]
async fn a_closure_can_call_its_failure_permanent() {
    let open = || async { Err::<(), Error>(Error::new(ErrorKind::Rejected, "no such key")) };
    let error = Pool::builder(FnBackend::new(open))
        .connect()
        .await
        .unwrap_err();
    assert_eq!(format!("{error:?}"), "Rejected: no such key");
}
