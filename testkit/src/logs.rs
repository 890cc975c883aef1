//! Collects what the pool logs.

use std::fmt::Debug;

use parking_lot::Mutex;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

static TEXT: Mutex<String> = Mutex::new(String::new());

/// Every field of every event and span in this process, at any level.
#[derive(Debug)]
pub struct Logs(());

struct Collector;

impl Logs {
    /// Starts collecting, unless another test has.
    pub fn collect() -> Self {
        // A subscriber for one thread would miss call sites that another thread reaches first.
        let _ = tracing::subscriber::set_global_default(Collector);
        Self(())
    }

    /// All so far.
    pub fn text(&self) -> String {
        TEXT.lock().clone()
    }
}

fn write(field: &Field, value: &dyn Debug) {
    let line = format!("{field}={value:?}\n");
    TEXT.lock().push_str(&line);
}

impl Subscriber for Collector {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        span.record(&mut write);
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, values: &Record<'_>) {
        values.record(&mut write);
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut write);
    }

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
