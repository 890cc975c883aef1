//! Which runtime the upkeep task, and so each connection, lives on.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::runtime::{self, Handle, RuntimeFlavor};

use super::{Shared, upkeep};
use crate::machine::Machine;
use crate::{Backend, Error, ErrorKind};

/// The upkeep task's runtime, if it is one that runs only while somebody blocks on it.
#[derive(Default)]
pub(super) struct Home {
    can_stall: AtomicBool,
    id: Mutex<Option<runtime::Id>>,
}

impl Home {
    /// A caller on that same runtime knows that it is running.
    #[inline]
    pub(super) fn may_be_stalled(&self) -> bool {
        self.can_stall.load(Ordering::Relaxed)
            && Handle::try_current().ok().map(|here| here.id()) != *self.id.lock()
    }

    fn set(&self, user_runtime: Option<&Handle>) {
        let stalls = user_runtime.filter(|h| h.runtime_flavor() == RuntimeFlavor::CurrentThread);
        *self.id.lock() = stalls.map(Handle::id);
        self.can_stall.store(stalls.is_some(), Ordering::Relaxed);
    }
}

/// Starts the upkeep task if there is none: on the caller's runtime, unless told otherwise.
pub(super) fn ensure_upkeep<B: Backend>(shared: &Arc<Shared<B>>) {
    let here = Handle::try_current().ok();
    start(shared, here.filter(|_| !shared.config().own_runtime));
}

/// As [`ensure_upkeep`], for a caller that is about to block its thread.
pub(super) fn ensure_upkeep_apart<B: Backend>(shared: &Arc<Shared<B>>) {
    start(shared, None);
}

fn start<B: Backend>(shared: &Arc<Shared<B>>, user_runtime: Option<Handle>) {
    if !shared.step_now(Machine::appoint_upkeep) {
        return;
    }
    shared.home.set(user_runtime.as_ref());
    match user_runtime.as_ref().map_or_else(|| own(), Ok) {
        Ok(runtime) => {
            let task = runtime.spawn(upkeep::task(Arc::clone(shared)));
            // A runtime that is shutting down drops a new task at once, however often it is asked.
            if task.is_finished() && user_runtime.is_some() {
                start(shared, None);
            }
        }
        Err(error) => shared.step(|machine| machine.upkeep_ended(Some(&error))),
    }
}

/// One thread for the life of the process, shared by every pool that has no other runtime.
pub(super) fn own() -> Result<&'static Handle, Error> {
    static OWN: OnceLock<std::io::Result<Handle>> = OnceLock::new();
    let started = OWN.get_or_init(|| {
        let runtime = runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let handle = runtime.handle().clone();
        std::thread::Builder::new()
            .name("millpond".into())
            .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        Ok(handle)
    });
    started.as_ref().map_err(|error| {
        let message = format!("could not start the pool's own runtime: {error}");
        Error::new(ErrorKind::Runtime, message)
    })
}
