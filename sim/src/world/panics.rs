//! Collects the panics of a simulation. tokio and the pool both catch them, so only the panic hook
//! sees them all.

use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

thread_local! {
    static CAPTURED: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

/// Returns what `run` returns, unless it panics itself, and every panic on this thread meanwhile.
pub(super) fn capture<T>(run: impl FnOnce() -> T) -> (Option<T>, Vec<String>) {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            CAPTURED.with_borrow_mut(|captured| match captured {
                Some(messages) => messages.push(info.to_string().replace('\n', " ")),
                None => usual(info),
            });
        }));
    });
    CAPTURED.set(Some(Vec::new()));
    let result = panic::catch_unwind(AssertUnwindSafe(run));
    (result.ok(), CAPTURED.take().unwrap_or_default())
}
