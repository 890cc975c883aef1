//! How far the session's transaction has come, as far as the pool can know.

use super::TransactionOptions;
use crate::classing::Verdict;
use crate::{Error, ErrorKind};

/// The transaction on one session.
pub(super) struct Progress<E> {
    pub(super) phase: Phase<E>,
    /// Whether the pool began it, rather than a borrower's own `BEGIN`.
    pub(super) guarded: bool,
    /// Whether it was begun read-only, so that a refused write says nothing about the server.
    pub(super) read_only: bool,
    /// Whether raw access may have spoiled it unseen.
    pub(super) unsure: bool,
}

pub(super) enum Phase<E> {
    /// There is none, or only one that raw access or a script has begun.
    Outside,
    /// `BEGIN` will go with the first statement.
    Pending(TransactionOptions),
    Open,
    /// PostgreSQL has aborted it. `ROLLBACK TO SAVEPOINT` can still revive it.
    Failed(Setback<E>),
    /// Nothing more may run in it.
    Ended(Setback<E>),
    /// Its guard is gone, and `ROLLBACK` is still to be sent.
    Dropped,
}

/// Why a transaction cannot go on.
pub(super) struct Setback<E> {
    /// What its later statements and its commit fail with.
    pub(super) error: Error<E>,
    /// Whether running it again may succeed.
    pub(super) conflict: bool,
}

impl<E> Setback<E> {
    pub(super) fn after(cause: &Error<E>, conflict: bool) -> Self {
        let context = "the transaction is rolled back, because of an earlier error";
        Self {
            error: cause.clone().reframe(ErrorKind::RolledBack, context),
            conflict,
        }
    }

    pub(super) fn new(kind: ErrorKind, message: &str) -> Self {
        Self {
            error: Error::new(kind, message),
            conflict: false,
        }
    }
}

impl<E> Progress<E> {
    pub(super) const OUTSIDE: Self = Self {
        phase: Phase::Outside,
        guarded: false,
        read_only: false,
        unsure: false,
    };

    pub(super) fn pending(options: TransactionOptions) -> Self {
        Self {
            phase: Phase::Pending(options),
            guarded: true,
            read_only: options.read_only,
            unsure: false,
        }
    }

    pub(super) fn is_outside(&self) -> bool {
        matches!(self.phase, Phase::Outside)
    }

    pub(super) fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open)
    }

    /// Whether the server may have a transaction open.
    pub(super) fn has_begun(&self) -> bool {
        !matches!(self.phase, Phase::Outside | Phase::Pending(_))
    }

    pub(super) fn setback(&self) -> Option<&Setback<E>> {
        match &self.phase {
            Phase::Failed(setback) | Phase::Ended(setback) => Some(setback),
            _ => None,
        }
    }

    /// The error for a statement that must not be sent, because its transaction is over.
    pub(super) fn bars(&self, verdict: Verdict) -> Option<Error<E>> {
        let rolls_back = verdict.ends_transaction() && !verdict.commits();
        match &self.phase {
            Phase::Failed(_) if verdict.rolls_back_to_savepoint() => None,
            _ if rolls_back => None,
            _ => self.setback().map(|setback| setback.error.clone()),
        }
    }

    /// Ends a transaction that is under way, and keeps the first reason.
    pub(super) fn end(&mut self, setback: impl FnOnce() -> Setback<E>) {
        if matches!(self.phase, Phase::Pending(_) | Phase::Open) {
            self.phase = Phase::Ended(setback());
        }
    }

    /// Follows a statement that has succeeded.
    pub(super) fn follow(&mut self, verdict: Verdict, left_transaction: bool) {
        let (begins, ends) = (verdict.begins_transaction(), verdict.ends_transaction());
        if begins && !(ends && verdict.has_several_statements()) {
            *self = Self::OUTSIDE;
            self.phase = Phase::Open;
        } else if ends || (left_transaction && !self.guarded) {
            *self = Self::OUTSIDE;
        } else if left_transaction {
            self.end(|| {
                Setback::new(
                    ErrorKind::OutcomeUnknown,
                    "a statement ended the transaction by itself, as a procedure that commits does",
                )
            });
        } else if verdict.rolls_back_to_savepoint() && !self.is_outside() {
            self.phase = Phase::Open;
        }
    }
}
