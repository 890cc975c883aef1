//! Collects what the pool logs.

use std::fmt::{Debug, Write};
use std::sync::Arc;

use parking_lot::Mutex;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::DefaultGuard;
use tracing::{Event, Metadata, Subscriber};

/// Every field of every event and span on this thread, at any level, until it is dropped.
#[derive(Debug)]
pub struct Logs {
    text: Arc<Mutex<String>>,
    _guard: DefaultGuard,
}

struct Collector(Arc<Mutex<String>>);

impl Logs {
    /// Starts collecting.
    pub fn collect() -> Self {
        let text = Arc::<Mutex<String>>::default();
        let _guard = tracing::subscriber::set_default(Collector(Arc::clone(&text)));
        Self { text, _guard }
    }

    /// All so far.
    pub fn text(&self) -> String {
        self.text.lock().clone()
    }
}

impl Collector {
    fn visitor(&self) -> impl FnMut(&Field, &dyn Debug) {
        |field: &Field, value: &dyn Debug| {
            writeln!(self.0.lock(), "{field}={value:?}").expect("write to a string");
        }
    }
}

impl Subscriber for Collector {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        span.record(&mut self.visitor());
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, values: &Record<'_>) {
        values.record(&mut self.visitor());
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut self.visitor());
    }

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
