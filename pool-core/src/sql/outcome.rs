//! What a caller is told about a call that failed. "Not applied" needs the server's word.

use super::errands::Runner;
use super::progress::{INCOMPLETE_ROLLBACK, Phase, Setback};
use super::session::{Line, State};
use super::watch::Interruption;
use super::{Driver, Failure, Fault, Reply, Session, Status};
use crate::classing::{Access, Verdict};
use crate::stats::Brief;
use crate::{Error, ErrorKind};

impl<D: Driver> Session<D> {
    /// Records how an exchange ended, and words its error by what may have become of it.
    /// `at_stake` says that it could have a lasting effect even if its connection broke.
    pub(super) async fn land<T>(
        &self,
        state: &mut State<D>,
        ending: Result<Reply<T, D>, Interruption>,
        at_stake: bool,
    ) -> Reply<T, D> {
        let error = match ending {
            Ok(Ok(output)) => {
                state.line = Line::Quiet;
                state.failures_in_a_row = 0;
                state.replied_at = Some(self.context.now());
                return Ok(output);
            }
            Ok(Err(failure)) if !failure.fault.is_fatal() => {
                self.note_refusal(state, failure.fault);
                return Err(failure);
            }
            Ok(Err(failure)) => {
                let error = self.note_loss(state, failure);
                state.loss.insert(error).clone()
            }
            Err(interruption) => {
                match interruption {
                    Interruption::Deadline(_) => self.cancel(state),
                    _ => state.line = Line::Stalled,
                }
                interruption.into_error()
            }
        };
        let error = if at_stake {
            error.into_unknown()
        } else {
            error
        };
        Err(Fault::Lost.with(Box::pin(self.lose_transaction(state, error)).await))
    }

    /// Ends any transaction along with its connection, and gives the call's error.
    pub(super) async fn lose_transaction(
        &self,
        state: &mut State<D>,
        mut error: Error<D::Error>,
    ) -> Error<D::Error> {
        let (transaction, kind) = (&mut state.transaction, error.kind());
        if transaction.setback().is_none() {
            transaction.last_error = Some(error.clone());
        }
        transaction.end(|| Setback::after(&error, false));
        if !self.doubt_rollback(state).await {
            let context = "only in a non-transactional table part may have been applied";
            error = error.reframe(kind, context);
        }
        match state.transaction.setback() {
            Some(setback) if setback.is_unknown() => setback.error.clone(),
            _ => error,
        }
    }

    /// For a transaction whose rollback the pool does not see, finds out whether that can be
    /// complete. `false` if the server could not be asked.
    pub(super) async fn doubt_rollback(&self, state: &mut State<D>) -> bool {
        let transaction = &mut state.transaction;
        let is_known = transaction.setback().is_some_and(|it| !it.is_unknown());
        let must_ask = transaction.has_written && is_known && !transaction.asked_in_vain;
        if D::HAS_NON_TRANSACTIONAL_TABLES && must_ask {
            match Runner::of(self).finds_non_transactional_table().await {
                Some(false) => transaction.has_written = false,
                Some(true) => transaction.end_in_doubt(
                    "the server has non-transactional tables, so part may have been applied",
                ),
                None => transaction.asked_in_vain = true,
            }
        }
        !transaction.asked_in_vain
    }

    fn note_refusal(&self, state: &mut State<D>, fault: Fault) {
        state.line = Line::Quiet;
        if !fault.is_reply() {
            return;
        }
        state.failures_in_a_row = state.failures_in_a_row.saturating_add(1);
        state.replied_at = Some(self.context.now());
        if fault == Fault::ReadOnly && !state.transaction.read_only {
            (self.shared.demotion).write_refused(&state.role, &self.context);
        }
    }

    fn note_loss(
        &self,
        state: &mut State<D>,
        Failure { fault, error }: Failure<D::Error>,
    ) -> Error<D::Error> {
        let error = D::last_words(&self.connection).unwrap_or(error);
        if fault == Fault::TooLarge {
            state.line = Line::Broken;
            let context = "a message was too large for `max_allowed_packet`";
            return error.reframe(ErrorKind::Database, context);
        }
        state.line = Line::Lost;
        if fault == Fault::NotReady {
            self.shared
                .demotion
                .retire(state.role.generation, &self.context);
            return error.reframe(ErrorKind::Disconnected, "the server is not ready for work");
        }
        let mut context = "the connection was lost".to_owned();
        // MySQL's driver does not pass on what the server says when it closes an idle session.
        let idle_limit = state.role.settled.and_then(|survey| survey.limits.idle);
        if let Some((limit, replied_at)) = idle_limit.zip(state.replied_at)
            && self.context.now() - replied_at >= limit
        {
            let setting = if Self::IS_POSTGRES {
                "idle_session_timeout"
            } else {
                "wait_timeout"
            };
            let (silence, limit) = (Brief(self.context.now() - replied_at), Brief(limit));
            context += &format!(" {silence} after its last reply (`{setting}` is {limit})");
        }
        error.reframe(ErrorKind::Disconnected, context)
    }

    /// Whether this reply to a commit proves that nothing was stored.
    pub(super) fn proves_rollback(fault: Fault) -> bool {
        // MySQL passes on the errors of engines and plugins, from before and after they commit.
        matches!(fault, Fault::Conflict | Fault::ReadOnly)
            || (Self::IS_POSTGRES && fault == Fault::Refused)
    }

    /// Gives a conflict the kind that tells a program to try again.
    pub(super) fn explain_conflict(
        &self,
        state: &State<D>,
        error: Error<D::Error>,
    ) -> Error<D::Error> {
        let mut context = "it conflicted with another transaction".to_owned();
        if state.reruns > 0 && state.reruns == self.context.config().transaction_retries {
            let tries = state.reruns + 1;
            context += &format!(" in each of {tries} tries (`transaction_retries`)");
        }
        error.reframe(ErrorKind::RolledBack, context)
    }

    /// Follows a statement that the server has refused.
    pub(super) async fn follow_failure(
        &self,
        state: &mut State<D>,
        verdict: Verdict,
        Failure { fault, error }: Failure<D::Error>,
    ) -> Failure<D::Error> {
        if !fault.is_reply() {
            return fault.with(error);
        }
        state.leave_traces();
        let (conflict, was_open) = (fault == Fault::Conflict, state.transaction.is_open());
        let may_begin = state.sent
            && state.transaction.is_outside()
            && (verdict.may_control_transaction()
                || (verdict.begins_transaction() && verdict.has_several_statements()));
        // On MySQL most errors undo one statement. Which undo more depends on the server's settings.
        let status = if Self::IS_POSTGRES {
            Status::Failed
        } else if was_open || may_begin || (conflict && verdict.access() != Access::Read) {
            match D::transaction_status(&self.connection, state.transaction.guarded).await {
                Ok(status) => status,
                Err(lost) => return Fault::Lost.with(lost.error),
            }
        } else {
            Status::Ended
        };
        let error = self.word_refusal(state, verdict, status, fault.with(error));
        let transaction = &mut state.transaction;
        if !transaction.is_outside() && transaction.setback().is_none() {
            transaction.last_error = Some(error.clone());
        }
        let setback = Setback::after(&error, conflict);
        match status {
            _ if verdict.ends_transaction() && status != Status::Open => state.leave_transaction(),
            Status::Failed => {
                if matches!(transaction.phase, Phase::Pending(_) | Phase::Open) {
                    transaction.phase = Phase::Failed(setback);
                }
            }
            // Later statements would be acknowledged, and then rolled back with it.
            Status::Open if may_begin => {
                let context = "an earlier call failed and left a transaction open; send ROLLBACK";
                let error = error.clone().reframe(ErrorKind::Misuse, context);
                transaction.phase = Phase::Ended(error.into());
            }
            _ if !was_open => {}
            Status::Own | Status::Open if !conflict => {}
            _ if setback.is_unknown() => {
                transaction.may_have_ended = false;
                transaction.phase = Phase::Ended(setback);
            }
            _ => transaction.end(|| setback),
        }
        fault.with(error)
    }

    fn word_refusal(
        &self,
        state: &State<D>,
        verdict: Verdict,
        status: Status,
        Failure { fault, error }: Failure<D::Error>,
    ) -> Error<D::Error> {
        let transaction = &state.transaction;
        let writes = state.sent && verdict.access() != Access::Read;
        let commits = writes && (verdict.ends_transaction() || transaction.is_outside());
        // A failed PostgreSQL transaction takes all of a procedure or a script with it.
        let in_part = state.sent
            && verdict.may_apply_in_part()
            && (!verdict.ends_transaction() || verdict.has_several_statements())
            && (!Self::IS_POSTGRES
                || transaction.is_outside()
                || verdict.may_control_transaction());
        let ends_unseen = transaction.may_have_ended && !verdict.ends_transaction();
        if status == Status::EndedInPart {
            error.reframe(ErrorKind::OutcomeUnknown, INCOMPLETE_ROLLBACK)
        } else if fault == Fault::Conflict && (in_part || ends_unseen) {
            let context = "it conflicted with another transaction after a commit was possible, so \
                           part may have been applied";
            error.reframe(ErrorKind::OutcomeUnknown, context)
        } else if fault == Fault::Conflict {
            self.explain_conflict(state, error)
        } else if (commits && fault == Fault::Ambiguous)
            || (state.sent && verdict.commits() && !in_part && !Self::proves_rollback(fault))
        {
            error.into_unknown()
        } else if in_part {
            let context = "the call failed, and as it is not atomic part may have been applied";
            error.reframe(ErrorKind::Database, context)
        } else if writes && D::HAS_NON_TRANSACTIONAL_TABLES && fault != Fault::ReadOnly {
            let context = "the statement failed, and only in a non-transactional table part may \
                           have been applied";
            error.reframe(ErrorKind::Database, context)
        } else {
            error
        }
    }
}
