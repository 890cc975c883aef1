//! Collects what the pool logs.

use std::io::{self, Write};

use parking_lot::Mutex;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::fmt::format::FmtSpan;

static TEXT: Mutex<Vec<u8>> = Mutex::new(Vec::new());

/// Every event and span in this process, at any level.
pub struct Logs(());

impl Logs {
    /// Starts collecting, unless another test has.
    pub fn collect() -> Self {
        let subscriber = tracing_subscriber::fmt()
            .with_max_level(LevelFilter::TRACE)
            .with_span_events(FmtSpan::NEW)
            .with_writer(|| Self(()));
        // One for a thread would miss call sites that another thread reaches first. `init` would
        // add the driver's own log, which has the administrator's `CREATE ROLE` in it.
        let _ = tracing::subscriber::set_global_default(subscriber.finish());
        Self(())
    }

    /// All so far.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&TEXT.lock()).into_owned()
    }
}

impl Write for Logs {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        TEXT.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
