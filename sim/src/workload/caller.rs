//! One task of the application.

use std::cell::RefCell;
use std::future::poll_fn;
use std::panic::{self, AssertUnwindSafe};
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{sleep, timeout};

use super::{Answer, Database, Failure, Host, Query};
use crate::records::{Outcome, RequestId};
use crate::scenario::{Action, Callers};

/// The pool cannot watch over raw access, so a caller has to bound it.
const RAW_PATIENCE: Duration = Duration::from_secs(5);

/// The payload of a panic that a caller intends.
struct OnPurpose;

pub(super) struct Caller<D: Database> {
    pub(super) database: D,
    pub(super) host: Host,
    pub(super) plan: Callers,
    pub(super) leaked: Rc<RefCell<Vec<D::Lease>>>,
}

impl<D: Database> Caller<D> {
    pub(super) async fn run(self) {
        let (clock, plan) = (self.host.clock, &self.plan);
        let until = plan.until.unwrap_or(self.host.scenario.duration);
        let mut beat = plan.from;
        while beat < until {
            clock.sleep_until(beat).await;
            self.request().await;
            let Some(every) = plan.every else { return };
            // Missed beats are skipped, so that a slow request does not shift the later ones.
            let missed = (clock.now() - beat).as_nanos() / every.as_nanos();
            beat += every * (missed as u32 + 1);
        }
    }

    async fn request(&self) {
        let id = self.host.begin_request(&self.plan, false);
        let patience = self.plan.gives_up_after.unwrap_or(Duration::MAX);
        let mut attempt = pin!(AssertUnwindSafe(self.perform(id)).catch_unwind());
        let mut wakes = 0..self.plan.gives_up_at_wake.unwrap_or(usize::MAX);
        let attempt = poll_fn(|cx| match wakes.next() {
            Some(_) => attempt.as_mut().poll(cx).map(Some),
            None => Poll::Ready(None),
        });
        let result = match timeout(patience, attempt).await {
            Ok(Some(Ok(result))) => result,
            Ok(Some(Err(panic))) if panic.is::<OnPurpose>() => Ok(()),
            Ok(Some(Err(_))) => Err(failure(Outcome::OtherError, "the call panicked")),
            Ok(None) | Err(_) => Err(failure(Outcome::GaveUp, "")),
        };
        self.host.end_request(id, result);
    }

    async fn perform(&self, request: RequestId) -> Result<(), Failure> {
        let (database, plan) = (&self.database, &self.plan);
        let takes = plan.takes;
        let (select, insert) = (Query::Select { request, takes }, Query::Insert { request });
        match plan.does {
            Action::Query => verify(request, database.call(select).await),
            Action::Read => verify(request, database.read(select).await),
            Action::Write => database.call(insert).await.map(drop),
            Action::Transaction => {
                let queries = [insert, select, insert];
                verify(request, database.transact(&queries, || ()).await)
            }
            Action::Panic => {
                // Unlike `panic!`, this passes by the hook that collects unintended panics.
                let panic = || panic::resume_unwind(Box::new(OnPurpose));
                database.transact(&[insert], panic).await.map(drop)
            }
            Action::Lease => {
                let mut lease = self.lease(request).await?;
                self.hold().await;
                verify(request, D::call_on(&mut lease, select).await)
            }
            Action::SetState => {
                let mut lease = self.lease(request).await?;
                D::call_on(&mut lease, Query::SetTenant { request }).await?;
                self.hold().await;
                Ok(())
            }
            Action::RawBegin => {
                let mut lease = self.lease(request).await?;
                let begun = timeout(RAW_PATIENCE, D::begin_raw(&mut lease, request)).await;
                begun.map_err(|_| failure(Outcome::GaveUp, ""))??;
                self.hold().await;
                Ok(())
            }
            Action::Leak => {
                let lease = self.lease(request).await?;
                self.leaked.borrow_mut().push(lease);
                Ok(())
            }
        }
    }

    /// Takes a lease, and runs a statement so that the server's records show whose it is.
    async fn lease(&self, request: RequestId) -> Result<D::Lease, Failure> {
        let mut lease = self.database.acquire().await?;
        self.host.records.lock().requests[request].leased = Some(self.host.clock.now());
        probe::<D>(&mut lease, request).await?;
        Ok(lease)
    }

    async fn hold(&self) {
        if !self.plan.holds.is_zero() {
            sleep(self.plan.holds).await;
        }
    }
}

/// Runs a quick SELECT on a lease.
pub(super) async fn probe<D: Database>(
    lease: &mut D::Lease,
    request: RequestId,
) -> Result<(), Failure> {
    let takes = Duration::ZERO;
    verify(
        request,
        D::call_on(lease, Query::Select { request, takes }).await,
    )
}

fn verify(request: RequestId, answer: Answer) -> Result<(), Failure> {
    let wrong = match answer? {
        None => "got no row",
        Some(row) if row.request != request => "got another request's row",
        Some(row) if row.tenant.is_some() => "saw another request's session variable",
        Some(_) => return Ok(()),
    };
    Err(failure(Outcome::WrongAnswer, wrong))
}

pub(super) fn failure(outcome: Outcome, message: &str) -> Failure {
    let message = message.to_owned();
    Failure { outcome, message }
}
