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

use super::{Answer, Database, Failure, Host, Procedure, Query};
use crate::records::{Outcome, RequestId};
use crate::scenario::{Action, Callers, FaultKind};

/// The pool cannot watch over raw access, so a caller has to bound it.
const RAW_PATIENCE: Duration = Duration::from_secs(5);

/// When the pool takes a call for overdue.
const OVERDUE: Duration = Duration::from_secs(1);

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
        let mut kept = None;
        let result = self.attempt(id, &mut kept).await;
        self.host.end_request(id, result);
        if let Some(mut lease) = kept {
            self.hold().await;
            let _ = probe::<D>(&self.host, &mut lease, id).await;
            self.host.records.lock().requests[id].released = Some(self.host.clock.now());
        }
    }

    async fn attempt(&self, id: RequestId, kept: &mut Option<D::Lease>) -> Result<(), Failure> {
        let patience = self.plan.gives_up_after.unwrap_or(Duration::MAX);
        let mut attempt = pin!(AssertUnwindSafe(self.perform(id, kept)).catch_unwind());
        let mut wakes = 0..self.plan.gives_up_at_wake.unwrap_or(usize::MAX);
        let attempt = poll_fn(|cx| match wakes.next() {
            Some(_) => attempt.as_mut().poll(cx).map(Some),
            None => Poll::Ready(None),
        });
        match timeout(patience, attempt).await {
            Ok(Some(Ok(result))) => result,
            Ok(Some(Err(panic))) if panic.is::<OnPurpose>() => Ok(()),
            Ok(Some(Err(_))) => Err(failure(Outcome::OtherError, "the call panicked")),
            Ok(None) | Err(_) => Err(failure(Outcome::GaveUp, "")),
        }
    }

    /// A lease that outlasts the request goes into `kept`.
    async fn perform(
        &self,
        request: RequestId,
        kept: &mut Option<D::Lease>,
    ) -> Result<(), Failure> {
        let (database, host, plan) = (&self.database, &self.host, &self.plan);
        let (takes, bytes) = (plan.takes, plan.bytes);
        let (select, insert) = (
            Query::Select {
                request,
                takes,
                bytes,
            },
            Query::Insert { request, bytes },
        );
        let [first, second] =
            [request % 2, 1 - request % 2].map(|row| Query::Lock { request, row });
        let call = |procedure| Query::Call {
            request,
            procedure,
            takes,
        };
        let verify = |answer| verify(host, request, bytes, answer);
        match plan.does {
            Action::Query => verify(database.call(select).await),
            Action::Read => verify(database.read(select).await),
            Action::Write => database.call(insert).await.map(drop),
            Action::CallBegins => database.call(call(Procedure::Begins)).await.map(drop),
            Action::Transaction => {
                verify(database.transact(&[insert, select, insert], || ()).await)
            }
            Action::Contend => {
                let queries = [insert, first, select, second, insert];
                verify(database.transact(&queries, || ()).await)
            }
            Action::CallCommits => {
                let queries = [
                    insert,
                    call(Procedure::Commits),
                    first,
                    select,
                    second,
                    insert,
                ];
                verify(database.transact(&queries, || ()).await)
            }
            Action::DropTransaction => database.abandon(insert, self.hold()).await.map(drop),
            Action::KeepDead => {
                let mut lease = self.acquire(request).await?;
                let mut result = probe::<D>(host, &mut lease, request).await;
                if result.is_ok() {
                    result = verify(call_on::<D>(host, &mut lease, select).await);
                }
                *kept = result.is_err().then_some(lease);
                result
            }
            Action::Panic => {
                // Unlike `panic!`, this passes by the hook that collects unintended panics.
                let panic = || panic::resume_unwind(Box::new(OnPurpose));
                database.transact(&[insert], panic).await.map(drop)
            }
            Action::Lease => {
                let mut lease = self.lease(request).await?;
                self.hold().await;
                verify(call_on::<D>(host, &mut lease, select).await)
            }
            Action::SetState => {
                let mut lease = self.lease(request).await?;
                call_on::<D>(host, &mut lease, Query::SetTenant { request }).await?;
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
        let mut lease = self.acquire(request).await?;
        probe::<D>(&self.host, &mut lease, request).await?;
        Ok(lease)
    }

    async fn acquire(&self, request: RequestId) -> Result<D::Lease, Failure> {
        let lease = self.database.acquire().await?;
        self.host.records.lock().requests[request].leased = Some(self.host.clock.now());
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
    host: &Host,
    lease: &mut D::Lease,
    request: RequestId,
) -> Result<(), Failure> {
    let (takes, bytes) = (Duration::ZERO, 0);
    let answer = call_on::<D>(
        host,
        lease,
        Query::Select {
            request,
            takes,
            bytes,
        },
    )
    .await;
    verify(host, request, bytes, answer)
}

/// A managed call on a lease. It notes when the call became overdue, if it then failed.
async fn call_on<D: Database>(host: &Host, lease: &mut D::Lease, query: Query) -> Answer {
    let overdue = host.clock.now() + OVERDUE;
    let answer = D::call_on(lease, query).await;
    if answer.is_err() && overdue < host.clock.now() {
        host.records.lock().requests[query.request()]
            .overdue
            .get_or_insert(overdue);
    }
    answer
}

fn verify(host: &Host, request: RequestId, bytes: usize, answer: Answer) -> Result<(), Failure> {
    let records = host.records.lock();
    let migrations = records.faults.iter().filter(|span| {
        span.fault.kind == FaultKind::Migration && span.began < records.requests[request].began
    });
    let wrong = match answer? {
        None => "got no row",
        Some(row) if row.request != request || row.bytes != bytes => "got another request's row",
        Some(row) if row.tenant.is_some() => "saw another request's session variable",
        Some(row) if row.shape <= migrations.count() => "got the columns from before a migration",
        Some(_) => return Ok(()),
    };
    Err(failure(Outcome::WrongAnswer, wrong))
}

pub(super) fn failure(outcome: Outcome, message: &str) -> Failure {
    let message = message.to_owned();
    Failure { outcome, message }
}
