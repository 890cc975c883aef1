//! The application's hooks, which go wrong when the scenario says so.

use std::future::pending;
use std::panic::resume_unwind;

use millpond_core::{BoxError, BoxFuture};

use super::Host;
use crate::scenario::{FaultKind, Hook};

impl Host {
    /// `None` if no fault of the scenario needs the pool to have this hook.
    pub(super) fn hook(
        &self,
        hook: Hook,
    ) -> Option<impl Fn() -> BoxFuture<'static, Result<(), BoxError>> + use<>> {
        let faults = self
            .scenario
            .faults
            .iter()
            .filter(|fault| fault.hook == Some(hook));
        let (faults, clock) = (faults.cloned().collect::<Vec<_>>(), self.clock);
        (!faults.is_empty()).then_some(move || {
            let mut in_force = faults
                .iter()
                .filter(|f| (f.at..f.until()).contains(&clock.now()));
            let kind = in_force.next().map(|fault| fault.kind);
            Box::pin(async move {
                match kind {
                    None => Ok(()),
                    Some(FaultKind::HookHangs) => pending().await,
                    // Unlike `panic!`, this passes by what collects unintended panics.
                    Some(FaultKind::HookPanics) => resume_unwind(Box::new("on purpose")),
                    Some(_) => Err("on purpose".into()),
                }
            }) as BoxFuture<'static, _>
        })
    }
}

/// Gives a backend's builder the scenario's settings and hooks, and builds the pool.
macro_rules! build_pool {
    ($builder:expr, $host:expr) => {{
        use $crate::scenario::Hook;
        let mut builder = $builder.settings($host.settings());
        if let Some(hook) = $host.hook(Hook::AfterConnect) {
            builder = builder.after_connect(move |_| hook());
        }
        if let Some(hook) = $host.hook(Hook::BeforeLoan) {
            builder = builder.before_loan(move |_| hook());
        }
        if let Some(hook) = $host.hook(Hook::AfterReturn) {
            builder = builder.after_return(move |_| hook());
        }
        builder.lazy()
    }};
}
pub(super) use build_pool;
