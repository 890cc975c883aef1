//! The user's code at three moments in a connection's life.

use std::future::Future;
use std::pin::Pin;

use crate::BoxError;
use crate::machine::Moment;

/// What a closure returns when its future borrows the connection: `Box::pin(async move { .. })`.
pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

pub(super) type Hook<C> =
    Box<dyn for<'a> Fn(&'a mut C) -> BoxFuture<'a, Result<(), BoxError>> + Send + Sync>;

/// For each moment, its hooks in the order in which they were added.
pub(super) struct Hooks<C>([Vec<Hook<C>>; 3]);

impl<C> Hooks<C> {
    pub(super) fn new() -> Self {
        Self(Default::default())
    }

    pub(super) fn add(&mut self, moment: Moment, hook: Hook<C>) {
        self.0[moment as usize].push(hook);
    }

    pub(super) fn at(&self, moment: Moment) -> Option<&[Hook<C>]> {
        Some(self.0[moment as usize].as_slice()).filter(|hooks| !hooks.is_empty())
    }
}

impl Moment {
    pub(super) fn hook_name(self) -> &'static str {
        match self {
            Self::AfterConnect => "the `after_connect` hook",
            Self::BeforeLoan => "the `before_loan` hook",
            Self::AfterReturn => "the `after_return` hook",
        }
    }
}
