//! From a URL to a working pool, on real servers.

mod credentials;
mod hosts;
mod loss;
#[cfg(feature = "tls")]
mod tls;

use millpond_mysql::{Error, ErrorKind, Pool, Target};

/// Connects, and returns one value as text.
async fn ask(target: impl Into<Target>, value: &str) -> Result<String, Error> {
    let pool = Pool::builder(target).connect().await?;
    let found = pool.query_first(&format!("SELECT ({value})")).await?;
    Ok(found.expect("there is a row"))
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(outcome: Result<T, Error>, kind: ErrorKind, words: &str) {
    let error = outcome.unwrap_err();
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "{error:?}"
    );
}
