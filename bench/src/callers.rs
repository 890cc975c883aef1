//! Tasks that each make one call after another, and time every one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use millpond_core::BoxFuture;
use tokio::runtime::Runtime;

use crate::harness::Round;

/// Starts `count` callers that go on for `length`, and returns a way to wait for them. No two calls
/// get the same turn.
pub fn start<P: Send + Sync + 'static>(
    runtime: &Runtime,
    pool: &Arc<P>,
    count: usize,
    length: Duration,
    call: impl Fn(&P, i64) -> BoxFuture<'_, ()> + Copy + Send + 'static,
) -> impl FnOnce() -> Round {
    let began = Instant::now();
    let caller = |number: usize| {
        let pool = Arc::clone(pool);
        runtime.spawn(async move {
            let (mut latencies, mut last) = (Vec::new(), Instant::now());
            for turn in (number as i64..).step_by(count) {
                call(&pool, turn).await;
                let now = Instant::now();
                latencies.push(now - std::mem::replace(&mut last, now));
                if now >= began + length {
                    break;
                }
            }
            latencies
        })
    };
    let callers: Vec<_> = (0..count).map(caller).collect();
    move || {
        let each = (callers.into_iter()).map(|task| runtime.block_on(task).unwrap());
        let latencies: Vec<_> = each.flatten().collect();
        Round {
            operations: latencies.len() as u64,
            elapsed: began.elapsed(),
            latencies,
        }
    }
}
