//! One managed call on one session.

use std::future::Future;
use std::pin::pin;

use tokio::sync::MutexGuard;
use tokio::time::{Instant, timeout};

use super::errands::Runner;
use super::progress::{Phase, Setback};
use super::rules::{self, Place};
use super::session::{Line, State, Traces};
use super::watch::{Interruption, watch};
use super::{Command, Driver, Fault, Outcome, Reply, Request, Session};
use crate::classing::{Access, Verdict, classify};
use crate::{Error, ErrorKind};

/// A call that failed.
pub(super) struct Refusal<E> {
    pub(super) error: Error<E>,
    /// Whether its connection broke, and running it on another is safe.
    pub(super) repeatable: bool,
}

impl<E> From<Error<E>> for Refusal<E> {
    fn from(error: Error<E>) -> Self {
        let repeatable = false;
        Self { error, repeatable }
    }
}

impl<D: Driver> Session<D> {
    pub(super) async fn call<R: Request<D>>(
        &self,
        request: &R,
        place: Place,
    ) -> Result<R::Output, Refusal<D::Error>> {
        let mut state = self.take_turn(place).await.map_err(|error| Refusal {
            repeatable: error.kind() == ErrorKind::Disconnected,
            error,
        })?;
        let state = &mut *state;
        let sql = request.sql();
        let cached = request.is_prepared().then(|| state.cache.get(sql));
        let (statement, verdict) = match cached.flatten() {
            Some((statement, verdict)) => (Some(statement), verdict),
            None => {
                let harmless = &self.context.config().harmless_functions;
                (None, classify(D::DIALECT, sql, harmless))
            }
        };
        rules::admit(verdict, place, self.behind_pooler)?;
        if self.needs_groundwork(state, verdict) {
            Box::pin(self.lay_groundwork(state, verdict)).await?;
        }
        state.mark(verdict, self.behind_pooler);
        let could_commit = Self::could_commit(state, verdict);

        state.line = Line::Busy;
        state.sent = false;
        let ending = watch(
            self,
            pin!(self.exchange(state, request, verdict, statement)),
        )
        .await;
        let at_stake = could_commit && state.sent;
        self.land(state, ending, at_stake).map_err(|failure| {
            let is_plain_read = place == Place::Read && verdict.access() == Access::Read;
            Refusal {
                repeatable: failure.error.kind() == ErrorKind::Disconnected
                    && (is_plain_read || !state.sent),
                error: failure.error,
            }
        })
    }

    /// Waits for any other call on this lease, and deals with what earlier ones left behind.
    pub(super) async fn take_turn(&self, place: Place) -> Outcome<MutexGuard<'_, State<D>>, D> {
        let mut state = self.state.lock().await;
        if self.take_raw_access() {
            state.mark_raw();
        }
        state.cache.catch_up(&self.shared.caches);
        // A guard that was dropped or forgotten has left its transaction behind.
        let orphaned = state.transaction.guarded && place != Place::Transaction;
        if orphaned || state.line != Line::Quiet || D::is_closed(&self.connection) {
            Box::pin(self.tidy(&mut state, orphaned)).await?;
        }
        Ok(state)
    }

    /// Runs one of the pool's own exchanges under the same watch as a call.
    pub(super) async fn attend<T>(
        &self,
        state: &mut State<D>,
        at_stake: bool,
        exchange: impl Future<Output = Reply<T, D>>,
    ) -> Reply<T, D> {
        state.line = Line::Busy;
        let ending = watch(self, pin!(exchange)).await;
        self.land(state, ending, at_stake)
    }

    pub(super) async fn command(&self, state: &mut State<D>, command: Command) -> Outcome<(), D> {
        let exchange = D::command(&self.connection, command);
        let reply = self.attend(state, false, exchange).await;
        reply.map_err(|failure| failure.error)
    }

    pub(super) async fn roll_back(&self, state: &mut State<D>) -> Outcome<(), D> {
        if state.transaction.has_begun() {
            self.command(state, Command::Rollback).await?;
        }
        state.leave_transaction();
        Ok(())
    }

    /// Asks whether a transaction that the pool has not watched throughout still stands.
    pub(super) async fn verify(&self, state: &mut State<D>) -> Outcome<(), D> {
        let exchange = D::transaction_stands(&self.connection);
        let stands = self.attend(state, false, exchange).await;
        state.transaction.unsure = false;
        if !stands.map_err(|failure| failure.error)? {
            state.transaction.phase = if Self::IS_POSTGRES {
                let message = "the transaction is rolled back, because a statement in it failed";
                Phase::Failed(Setback::new(ErrorKind::RolledBack, message))
            } else {
                let message = "the transaction ended during raw access, by a commit or a rollback";
                Phase::Ended(Setback::new(ErrorKind::OutcomeUnknown, message))
            };
        }
        Ok(())
    }

    async fn tidy(&self, state: &mut State<D>, orphaned: bool) -> Outcome<(), D> {
        if state.line == Line::Busy {
            state.note_abandoned_call();
            let message = "the transaction is rolled back, because a call in it was abandoned";
            let setback = || Setback::new(ErrorKind::RolledBack, message);
            state.transaction.end(setback);
            match timeout(self.shared.grace(), D::ping(&self.connection)).await {
                Ok(Ok(())) => state.line = Line::Quiet,
                Ok(Err(_)) if !D::is_out_of_step(&self.connection) => state.line = Line::Lost,
                _ => self.cancel(state),
            }
        }
        let reason = match state.line {
            Line::Quiet if !D::is_closed(&self.connection) => {
                return if orphaned {
                    self.roll_back(state).await
                } else {
                    Ok(())
                };
            }
            Line::Cancelled => "an earlier call on this connection had to be cancelled",
            _ => "the connection is closed",
        };
        let error = Error::new(
            ErrorKind::Disconnected,
            format!("{reason}; nothing was sent"),
        );
        state.transaction.end(|| Setback::after(&error, false));
        Err(error)
    }

    fn needs_groundwork(&self, state: &State<D>, verdict: Verdict) -> bool {
        let transaction = &state.transaction;
        transaction.unsure
            || transaction.setback().is_some()
            || verdict.commits()
            || self.must_forget(state, verdict)
    }

    /// Whether the statement could read what an earlier borrower left. A lease starts without ids.
    fn must_forget(&self, state: &State<D>, verdict: Verdict) -> bool {
        let could_read_id = state.traces == Traces::Foreign
            && !verdict.is_plain()
            && state.transaction.is_outside();
        !self.behind_pooler && (could_read_id || (verdict.reads_leftovers() && !state.used))
    }

    async fn lay_groundwork(&self, state: &mut State<D>, verdict: Verdict) -> Outcome<(), D> {
        if self.must_forget(state, verdict) {
            if !self.queue(Command::Forget) {
                self.command(state, Command::Forget).await?;
            }
            state.traces = Traces::None;
        }
        // PostgreSQL answers the commit of a failed transaction with a rollback, and no error.
        let commits_unseen = Self::IS_POSTGRES
            && verdict.commits()
            && state.marks.dirty
            && state.transaction.is_outside();
        if state.transaction.unsure || commits_unseen {
            self.verify(state).await?;
        }
        let Some(error) = state.transaction.bars(verdict) else {
            return Ok(());
        };
        if verdict.commits() {
            self.roll_back(state).await?;
        }
        Err(error)
    }

    /// Whether the statement may have a lasting effect even if its connection breaks.
    fn could_commit(state: &State<D>, verdict: Verdict) -> bool {
        if state.transaction.is_outside() {
            verdict.access() != Access::Read
        } else if Self::IS_POSTGRES {
            verdict.ends_transaction()
        } else {
            !verdict.leaves_nothing_after_transaction()
        }
    }

    /// Records how an exchange ended, and words its error by what may have become of it.
    fn land<T>(
        &self,
        state: &mut State<D>,
        ending: Result<Reply<T, D>, Interruption>,
        at_stake: bool,
    ) -> Reply<T, D> {
        let error = match ending {
            Ok(Ok(output)) => {
                state.line = Line::Quiet;
                state.failures_in_a_row = 0;
                state.replied_at = Some(Instant::now());
                return Ok(output);
            }
            Ok(Err(failure)) if failure.fault != Fault::Lost => {
                self.note_refusal(state, failure.fault);
                return Err(failure);
            }
            Ok(Err(failure)) => {
                state.line = Line::Lost;
                self.context.suspect_all();
                let context = "the connection was lost";
                failure.error.reframe(ErrorKind::Disconnected, context)
            }
            Err(Interruption::Stall) => {
                state.line = Line::Stalled;
                let message = "no reply came, and the server is not working on the call";
                Error::new(ErrorKind::Disconnected, message)
            }
            Err(Interruption::Deadline(limit)) => {
                self.cancel(state);
                Interruption::deadline(limit)
            }
        };
        let error = if at_stake {
            let context = "the outcome is unknown, so it may or may not have been applied";
            error.reframe(ErrorKind::OutcomeUnknown, context)
        } else {
            error
        };
        state.transaction.end(|| Setback::after(&error, false));
        Err(Fault::Lost.because(error))
    }

    fn note_refusal(&self, state: &mut State<D>, fault: Fault) {
        state.line = Line::Quiet;
        if !fault.is_reply() {
            return;
        }
        state.failures_in_a_row = state.failures_in_a_row.saturating_add(1);
        state.replied_at = Some(Instant::now());
        if fault == Fault::ReadOnly && !state.transaction.read_only {
            (self.shared.demotion).write_refused(&state.role, &self.context);
        }
    }

    fn cancel(&self, state: &mut State<D>) {
        state.line = Line::Cancelled;
        state.cancelling = Some(Runner::of(self).cancel());
    }
}
