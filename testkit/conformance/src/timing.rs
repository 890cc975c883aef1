//! Running cases side by side without spoiling the ones that watch the clock.

use std::time::Duration;

use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

/// Nobody may hold two guards of it at once.
static PROCESSOR: RwLock<()> = RwLock::const_new(());

/// Held around work that keeps a core busy.
pub(crate) async fn busy() -> RwLockReadGuard<'static, ()> {
    PROCESSOR.read().await
}

/// Held around a measurement with a tight bound. No busy work runs meanwhile.
pub(crate) async fn quiet() -> RwLockWriteGuard<'static, ()> {
    PROCESSOR.write().await
}

pub(crate) const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Awaits `future`, which must finish within `bound`. The failure says how long it did take.
pub(crate) async fn within<T>(bound: Duration, what: &str, future: impl Future<Output = T>) -> T {
    let start = std::time::Instant::now();
    let outcome = tokio::time::timeout(bound + millpond_testkit::PATIENCE, future).await;
    let took = start.elapsed();
    println!("{what}: {took:.1?} (bound {bound:?})");
    assert!(
        took <= bound,
        "{what} took {took:.1?}, and may take {bound:?}"
    );
    outcome.expect("it finished in time")
}

/// Runs one case on a runtime of its own, as a service would have it.
pub fn run(case: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build();
    runtime.expect("build a runtime").block_on(async {
        let hung = Duration::from_secs(300);
        tokio::time::timeout(hung, Box::pin(case))
            .await
            .expect("the case hangs");
    });
}
