//! The parts that both backends' tests of connecting share.

use std::error::Error as StdError;
use std::time::Duration;

use millpond_core::{Error, ErrorKind};
use millpond_testkit::{Account, Kind, OwnNetwork, Port, Server, eventually};
use tokio::time::{Instant, sleep, timeout};

use crate::Logs;

/// Holds a character of each kind that means something in a URL.
pub const ODD_PASSWORD: &str = "p@ss/w:rd?#100% é&=+";

/// The account's URL with [`ODD_PASSWORD`]: as it is, and percent-encoded.
pub fn odd_urls(account: &Account) -> [String; 2] {
    let encoded = ODD_PASSWORD.bytes().map(|byte| format!("%{byte:02X}"));
    [ODD_PASSWORD.to_owned(), encoded.collect()].map(|password| {
        let account = account.clone();
        Account {
            password,
            ..account
        }
        .url()
    })
}

/// The password is not in the text that `show` makes of a working URL's pool, in the errors that
/// `fail` gets for broken URLs, or in the log. `refusal` is the server's word for a wrong one.
pub async fn assert_password_stays_hidden<E: StdError + 'static>(
    account: &Account,
    refusal: &str,
    show: impl AsyncFnOnce(&str) -> String,
    fail: impl AsyncFn(String) -> Error<E>,
) {
    let (url, logs, closed) = (account.url(), Logs::collect(), Port::reserve());
    let mut shown = show(&url).await;
    for url in [
        url.replace('@', "-wrong@"),
        url.replace('@', ""),
        format!("{url}-missing"),
        format!("{url}?bogus=1"),
        account.url_via(closed.addr()),
    ] {
        let error = fail(url).await;
        shown += &format!("{error} {error:#?} {:?}", error.driver());
    }
    assert!(shown.contains(refusal) && !logs.text().is_empty());
    shown += &logs.text();
    assert!(!shown.contains(&account.password), "{shown}");
}

/// Starts losing every packet once the server sleeps in `write`, and then starts `later_calls`.
/// Each must end within `limit`, and the write as `OutcomeUnknown`.
pub async fn assert_packet_loss_ends<E>(
    network: &OwnNetwork,
    server: &Server,
    limit: Duration,
    write: impl Future<Output = Error<E>>,
    later_calls: impl Future<Output = ()>,
) {
    let admin = server.admin();
    let sleeps = match server.kind() {
        Kind::Postgres => "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'",
        Kind::Mysql => {
            "SELECT count(*) FROM information_schema.processlist WHERE state = 'User sleep'"
        }
    };
    let received = async { (write.await, Instant::now()) };
    let never_received = async {
        eventually("the write runs", async || admin.int(sleeps).await == 1).await;
        // Lets the delayed acknowledgement through, so that only keepalive can end the write.
        sleep(Duration::from_millis(500)).await;
        network.lose_packets(server.addr().port());
        let lost = Instant::now();
        later_calls.await;
        (lost, lost.elapsed())
    };
    let both = timeout(limit * 3, async { tokio::join!(received, never_received) });
    let ((error, failed), (lost, unacknowledged)) = both.await.expect("a query hangs");
    let acknowledged = failed - lost;
    println!("acknowledged: {acknowledged:.1?}; unacknowledged: {unacknowledged:.1?}; {error}");
    assert!(acknowledged < limit && unacknowledged < limit);
    assert_eq!(error.kind(), ErrorKind::OutcomeUnknown);
}
