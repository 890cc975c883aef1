//! One caller's write, from its closure to its answer.

use std::any::{Any, TypeId};
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use rusqlite::{Connection, ErrorCode, Transaction, TransactionBehavior};
use tokio::sync::oneshot;

use crate::native::last_failure;
use crate::ticket::Ticket;
use crate::{Error, Result};

type Reply<T, E> = oneshot::Sender<Result<T, E>>;

pub(crate) struct Write {
    call: Box<dyn Call>,
    pub(super) ticket: Arc<Ticket>,
    /// Tells closures from different places in the program apart.
    pub(super) kind: TypeId,
    pub(super) is_once: bool,
    /// It gets a transaction of its own, and so does not run again.
    pub(super) commits_alone: bool,
}

/// A closure has returned an error, with this code of SQLite's behind it.
pub(super) struct Failed(pub(super) Option<ErrorCode>);

trait Call: Send {
    /// Keeps the closure's result.
    fn run(&mut self, connection: &Connection) -> Result<(), Failed>;
    fn answer(self: Box<Self>, instead: Option<Error>);
}

struct Closure<F, T, E> {
    closure: F,
    result: Option<Result<T, E>>,
    reply: Reply<T, E>,
}

impl<F, T, E> Call for Closure<F, T, E>
where
    F: FnMut(&Connection) -> Result<T, E> + Send,
    T: Send,
    E: From<Error> + Send + 'static,
{
    fn run(&mut self, connection: &Connection) -> Result<(), Failed> {
        let Err(error) = self.result.insert((self.closure)(connection)) else {
            return Ok(());
        };
        // The error may be of any type, and SQLite forgets its own when another statement ends.
        let driver = (error as &dyn Any).downcast_ref().and_then(Error::driver);
        let code = driver.and_then(rusqlite::Error::sqlite_error_code);
        Err(Failed(
            code.or_else(|| last_failure(connection)?.sqlite_error_code()),
        ))
    }

    fn answer(self: Box<Self>, instead: Option<Error>) {
        // By the time the caller wakes, it expects to have its captures back.
        let closure = self.closure;
        contain(|| drop(closure));
        if let Some(result) = instead.map(|error| Err(error.into())).or(self.result) {
            let _ = self.reply.send(result);
        }
    }
}

impl Write {
    pub(crate) fn repeatable<F, T, E>(closure: F, reply: Reply<T, E>, ticket: Arc<Ticket>) -> Self
    where
        F: FnOnce(&Connection) -> Result<T, E> + Clone + Send + 'static,
        T: Send + 'static,
        E: From<Error> + Send + 'static,
    {
        let run = move |connection: &Connection| closure.clone()(connection);
        Self::new(run, reply, ticket, false)
    }

    pub(crate) fn once<F, T, E>(closure: F, reply: Reply<T, E>, ticket: Arc<Ticket>) -> Self
    where
        F: FnOnce(&mut Transaction<'_>) -> Result<T, E> + Send + 'static,
        T: Send + 'static,
        E: From<Error> + Send + 'static,
    {
        let mut closure = Some(closure);
        let run = move |connection: &Connection| {
            let closure = closure
                .take()
                .expect("it commits alone, so it is never replayed");
            // The guard skips its BEGIN, and the pool ends the transaction.
            let transaction =
                Transaction::new_unchecked(connection, TransactionBehavior::Immediate);
            closure(&mut ManuallyDrop::new(transaction.map_err(Error::from)?))
        };
        Self::new(run, reply, ticket, true)
    }

    fn new<F, T, E>(closure: F, reply: Reply<T, E>, ticket: Arc<Ticket>, is_once: bool) -> Self
    where
        F: FnMut(&Connection) -> Result<T, E> + Send + 'static,
        T: Send + 'static,
        E: From<Error> + Send + 'static,
    {
        let call = Box::new(Closure {
            closure,
            result: None,
            reply,
        });
        Self {
            call,
            ticket,
            kind: TypeId::of::<F>(),
            is_once,
            commits_alone: is_once,
        }
    }

    pub(super) fn run(&mut self, connection: &Connection) -> Result<(), Failed> {
        self.call.run(connection)
    }

    /// Sends the closure's last result, or `instead`.
    pub(crate) fn answer(self, instead: Option<Error>) {
        contain(|| self.call.answer(instead));
    }
}

/// A panic in one caller's destructor must not cost its neighbours their answers.
fn contain(work: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(work));
}
