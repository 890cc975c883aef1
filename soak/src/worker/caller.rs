//! The mix of calls, and what each outcome promises.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::Duration;

use millpond_core::{Error, ErrorKind};
use tokio::time::{Instant, sleep_until, timeout};

use super::bank::{Bank, Result, Transfer};
use super::{report, violation};
use crate::protocol::{Event, Job, MONEY};

/// The pool does not watch raw calls, so on a silent connection only their caller can end them.
const RAW_DEADLINE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Call {
    Transaction,
    Statement,
    Read,
    Abandon,
    RawTransaction,
    Litter,
}

impl Call {
    fn random() -> Self {
        match fastrand::u8(0..100) {
            0..45 => Self::Transaction,
            45..55 => Self::Statement,
            55..88 => Self::Read,
            88..92 => Self::Abandon,
            92..97 => Self::RawTransaction,
            _ => Self::Litter,
        }
    }

    fn is_raw(self) -> bool {
        matches!(self, Self::RawTransaction | Self::Litter)
    }

    /// One call in six is cancelled after 1 ms to 1 s, with each tenfold range as likely.
    fn deadline(self) -> Duration {
        match fastrand::u8(0..6) {
            0 => Duration::from_millis(1).mul_f64(1000_f64.powf(fastrand::f64())),
            _ if self.is_raw() => RAW_DEADLINE,
            _ => Duration::MAX,
        }
    }
}

pub(super) struct Callers<B> {
    bank: B,
    pause: Duration,
    began: Instant,
    next_id: AtomicI64,
    pub(super) stopping: AtomicBool,
}

impl<B: Bank> Callers<B> {
    pub(super) fn new(bank: B, job: &Job) -> Self {
        Self {
            bank,
            pause: job.pause,
            began: Instant::now(),
            next_id: job.first_id.into(),
            stopping: false.into(),
        }
    }

    pub(super) async fn call_until_stopped(self: Arc<Self>) {
        while !self.stopping.load(Ordering::Relaxed) {
            let (call, id) = (Call::random(), self.next_id.fetch_add(1, Ordering::Relaxed));
            match timeout(call.deadline(), self.make(call, id)).await {
                Ok(Ok(())) => report(Event::Ended(format!("{call:?}"), None)),
                Ok(Err(error)) => judge(call, id, &error.cast()),
                Err(_) => report(Event::Ended("cancelled".into(), None)),
            }
            sleep_until(self.next_burst()).await;
        }
    }

    async fn make(&self, call: Call, id: i64) -> Result<(), B> {
        let (bank, transfer) = (&self.bank, Transfer::random(id));
        match call {
            Call::Transaction => bank.transfer(transfer).await?,
            Call::Statement => bank.execute(transfer.of_nothing()).await?,
            Call::RawTransaction => bank.transfer_raw(transfer).await?,
            Call::Abandon => return bank.abandon().await,
            Call::Read => {
                let answer = bank.total(id).await?;
                if answer != (id, MONEY) {
                    violation(format!("a read of ({id}, {MONEY}) gave {answer:?}"));
                }
                return Ok(());
            }
            Call::Litter => {
                if bank.litter().await? {
                    violation("a lease inherited session state");
                }
                return Ok(());
            }
        }
        report(Event::Acknowledged(id));
        Ok(())
    }

    /// Callers that arrived evenly would never crowd the pool, so a quarter come at once.
    fn next_burst(&self) -> Instant {
        let beat = (self.pause / 4).max(Duration::from_nanos(1));
        let beats = self.began.elapsed().div_duration_f64(beat).floor();
        self.began + beat.mul_f64(beats + f64::from(fastrand::u8(1..=7)))
    }
}

fn judge(call: Call, id: i64, error: &Error) {
    use ErrorKind::*;
    let kind = error.kind();
    match kind {
        // The driver's own errors do not say whether a commit took effect.
        Database if call.is_raw() => {}
        OutcomeUnknown if call != Call::Read => {}
        Unavailable | Busy | Disconnected | RolledBack => report(Event::Refused(id)),
        _ => violation(format!("{call:?} failed as {error:?}")),
    }
    let message = Some(error.to_string());
    report(Event::Ended(format!("failed as {kind:?}"), message));
}
