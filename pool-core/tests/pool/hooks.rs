use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use millpond_core::{BoxError, BoxFuture, Builder, Condition, ErrorKind, Validation};
use tokio::time::sleep;

use crate::server::{Connection, Server, request};
use crate::{ms, secs, settle};

type Hooked<'a> = BoxFuture<'a, Result<(), BoxError>>;

fn note(text: &'static str) -> impl Fn(&mut Connection) -> Hooked<'_> {
    move |connection| {
        connection.notes.push(text);
        Box::pin(async { Ok(()) })
    }
}

#[tokio::test(start_paused = true)]
async fn hooks_run_in_order_and_the_setup_again_after_a_reset() {
    let builder = (Server::default().builder().max_size(1))
        .validation(Validation::Always)
        .after_connect(note("connect"))
        .after_connect(note("more"))
        .before_loan(note("loan"))
        .after_return(note("return"));
    let pool = builder.connect().await.unwrap();
    drop(pool.acquire().await.unwrap());
    let mut lease = pool.acquire().await.unwrap();
    assert_eq!(lease.notes, ["connect", "more", "loan", "return", "loan"]);
    lease.condition = Condition::Dirty;
    drop(lease);
    let notes = &pool.acquire().await.unwrap().notes;
    assert_eq!(*notes, ["connect", "more", "return", "loan"]);
}

#[derive(Clone, Copy, Debug)]
enum Mishap {
    Fails,
    Panics,
    Hangs,
}

fn misbehave(mishap: Mishap, armed: Arc<AtomicBool>) -> impl Fn(&mut Connection) -> Hooked<'_> {
    move |_| match mishap {
        _ if !armed.load(Relaxed) => Box::pin(async { Ok(()) }),
        Mishap::Fails => Box::pin(async { Err("the hook's own words".into()) }),
        Mishap::Panics => panic!("the hook's own words"),
        Mishap::Hangs => Box::pin(pending()),
    }
}

#[tokio::test(start_paused = true)]
async fn no_hook_costs_a_slot_or_loses_its_message() {
    let moments = [
        Builder::after_connect,
        Builder::before_loan,
        Builder::after_return,
    ];
    for (moment, add) in moments.into_iter().enumerate() {
        for mishap in [Mishap::Fails, Mishap::Panics, Mishap::Hangs] {
            let (server, armed) = (Server::default(), Arc::new(AtomicBool::new(true)));
            let builder = add(server.builder(), misbehave(mishap, armed.clone()));
            let pool = builder.max_size(1).lazy().unwrap();
            let outcome = request(&pool).await;
            sleep(secs(6)).await;
            let (kind, words) = match mishap {
                Mishap::Fails => (ErrorKind::Hook, "the hook's own words"),
                Mishap::Panics => (ErrorKind::Panic, "the hook's own words"),
                Mishap::Hangs => (ErrorKind::Unavailable, "`connect_timeout`"),
            };
            let reported = outcome.err().map(|error| error.kind());
            assert_eq!(
                reported,
                (moment < 2).then_some(kind),
                "{moment} {mishap:?}"
            );
            assert!(pool.stats().last_error.unwrap().contains(words));
            armed.store(false, Relaxed);
            request(&pool).await.unwrap();
            assert_eq!(server.state().most_open, 1);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_used_connection_that_fails_before_a_loan_is_replaced_unseen() {
    let builder = Server::default().builder().before_loan(|connection| {
        let used = !connection.notes.is_empty();
        Box::pin(async move { if used { Err("used".into()) } else { Ok(()) } })
    });
    let pool = builder.connect().await.unwrap();
    pool.acquire().await.unwrap().notes.push("used");
    assert_eq!(pool.acquire().await.unwrap().id, 2);
}

#[tokio::test(start_paused = true)]
async fn a_slow_hook_is_not_taken_for_a_silent_server() {
    let server = Server::default();
    let builder = server.builder().max_size(1).before_loan(|_| {
        Box::pin(async {
            sleep(ms(900)).await;
            Ok(())
        })
    });
    request(&builder.connect().await.unwrap()).await.unwrap();
    assert_eq!(server.state().dials, 1);
}

#[tokio::test(start_paused = true)]
async fn a_connection_that_dies_under_its_setup_is_an_outage_to_ride_out() {
    let server = Server::default();
    server.state().killed.insert(1);
    let builder = (server.builder()).after_connect(|c| Box::pin(async { Ok(c.query().await?) }));
    let pool = builder.connect().await.unwrap();
    settle().await;
    assert_eq!(pool.stats().totals.failed_dials, 1);
}
