//! Transactions that the pool begins and ends.

use std::ops::{ControlFlow, Deref, DerefMut};

use tokio::time::sleep;

use super::progress::{Phase, Progress, Setback};
use super::rules::Place;
use super::session::Line;
use super::{Command, Driver, Fault, Lease, Outcome, Request, Session, TransactionOptions};
use crate::{Error, ErrorKind};

/// A transaction's guard. Dropping it rolls back, without blocking or spawning.
pub struct Transaction<'a, D: Driver> {
    lease: Held<'a, D>,
}

enum Held<'a, D: Driver> {
    Owned(Lease<D>),
    Borrowed(&'a mut Lease<D>),
}

impl<D: Driver> Deref for Held<'_, D> {
    type Target = Lease<D>;

    fn deref(&self) -> &Lease<D> {
        match self {
            Self::Owned(lease) => lease,
            Self::Borrowed(lease) => lease,
        }
    }
}

impl<D: Driver> DerefMut for Held<'_, D> {
    fn deref_mut(&mut self) -> &mut Lease<D> {
        match self {
            Self::Owned(lease) => lease,
            Self::Borrowed(lease) => lease,
        }
    }
}

impl<D: Driver> Lease<D> {
    /// Begins a transaction on this lease.
    pub async fn begin(&mut self, options: TransactionOptions) -> Outcome<Transaction<'_, D>, D> {
        self.end_peek();
        self.await_first_statement(options).await?;
        let lease = Held::Borrowed(self);
        Ok(Transaction { lease })
    }

    /// Begins a transaction that gives the lease back when it ends.
    pub async fn into_transaction(
        self,
        options: TransactionOptions,
    ) -> Outcome<Transaction<'static, D>, D> {
        self.await_first_statement(options).await?;
        let lease = Held::Owned(self);
        Ok(Transaction { lease })
    }

    async fn await_first_statement(&self, options: TransactionOptions) -> Outcome<(), D> {
        let mut state = self.0.take_turn(Place::Lease).await?;
        if !state.transaction.is_outside() {
            let message = "this lease is already in a transaction, begun with BEGIN";
            return Err(Error::new(ErrorKind::Misuse, message));
        }
        state.transaction = Progress::pending(options);
        Ok(())
    }
}

impl<D: Driver> Transaction<'_, D> {
    /// Runs a managed call in the transaction.
    pub async fn call<R: Request<D>>(&self, request: R) -> Outcome<R::Output, D> {
        self.lease.call_at(&request, Place::Transaction).await
    }

    /// The driver's connection, once the transaction has begun on the server and is known to stand.
    pub async fn raw(&mut self) -> Outcome<&mut D::Connection, D> {
        let session = &*self.lease.0;
        let mut state = session.take_turn(Place::Transaction).await?;
        if let Some(begin) = session.take_begin(&mut state) {
            if let Err(error) = session.command(&mut state, begin).await {
                state.transaction.end(|| Setback::after(&error, false));
            }
        } else if state.transaction.unsure {
            session.verify(&mut state).await?;
        }
        if let Some(setback) = state.transaction.setback() {
            return Err(setback.error.clone());
        }
        drop(state);
        Ok(self.lease.raw_mut())
    }

    /// Commits, or fails if the server has dropped any of the work.
    pub async fn commit(self) -> Outcome<(), D> {
        self.try_commit().await.map_err(|setback| setback.error)
    }

    /// Rolls back.
    pub async fn rollback(self) -> Outcome<(), D> {
        self.try_rollback().await.map(drop)
    }

    /// Ends the transaction of a closure that has returned `result` after `reruns` earlier tries.
    /// It says to continue, after a pause, if the closure should be run again.
    pub async fn conclude<T, E: From<Error<D::Error>>>(
        self,
        result: Result<T, E>,
        reruns: usize,
    ) -> ControlFlow<Result<T, E>> {
        let (error, conflict) = match result {
            Ok(value) => match self.try_commit().await {
                Ok(()) => return ControlFlow::Break(Ok(value)),
                Err(setback) => (setback.error.into(), setback.conflict),
            },
            Err(error) => (error, self.try_rollback().await.unwrap_or(false)),
        };
        let session = &*self.lease.0;
        if !conflict || reruns >= session.context.config().transaction_retries {
            return ControlFlow::Break(Err(error));
        }
        drop(error);
        session.context.count_retry();
        sleep(session.shared.pause(&session.context, reruns)).await;
        session.state.lock().await.reruns = reruns + 1;
        ControlFlow::Continue(())
    }

    async fn try_commit(&self) -> Result<(), Setback<D::Error>> {
        let fails = |error| Setback {
            error: self.lease.explain(error),
            conflict: false,
        };
        let session = &*self.lease.0;
        let mut state = session.take_turn(Place::Transaction).await.map_err(fails)?;
        if state.transaction.unsure {
            session.verify(&mut state).await.map_err(fails)?;
        }
        if let Some(setback) = state.transaction.setback() {
            let (error, conflict) = (setback.error.clone(), setback.conflict);
            let rolled_back = session.roll_back(&mut state).await.is_ok();
            let conflict = conflict && rolled_back;
            return Err(Setback { error, conflict });
        }
        if state.transaction.is_open() {
            let commit = D::command(&session.connection, Command::Commit);
            if let Err(failure) = session.attend(&mut state, true, commit).await {
                let failure = session.explain_conflict(&state, failure);
                // PostgreSQL's failed commit always ends the transaction.
                let ended = if Session::<D>::IS_POSTGRES && failure.fault != Fault::Lost {
                    state.leave_transaction();
                    true
                } else {
                    state.line == Line::Quiet && session.roll_back(&mut state).await.is_ok()
                };
                let conflict = ended && failure.fault == Fault::Conflict;
                let error = fails(failure.error).error;
                return Err(Setback { error, conflict });
            }
        }
        state.leave_transaction();
        Ok(())
    }

    /// `true` if it was a conflict that had ended the transaction.
    async fn try_rollback(&self) -> Outcome<bool, D> {
        let session = &*self.lease.0;
        let mut state = session.take_turn(Place::Transaction).await?;
        let setback = state.transaction.setback();
        let conflict = setback.is_some_and(|setback| setback.conflict);
        session.roll_back(&mut state).await?;
        Ok(conflict)
    }
}

impl<D: Driver> Drop for Transaction<'_, D> {
    fn drop(&mut self) {
        let session = &mut *self.lease.0;
        let state = session.state_mut();
        let usable = matches!(state.line, Line::Quiet | Line::Busy);
        if !state.transaction.has_begun() || (usable && session.queue(Command::Rollback)) {
            let state = session.state_mut();
            if !state.transaction.is_outside() {
                state.leave_transaction();
            }
        } else {
            session.state_mut().transaction.phase = Phase::Dropped;
        }
    }
}
