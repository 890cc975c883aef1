//! Keeps a forked child away from what belongs to its parent.
//!
//! The child has the parent's sockets, files and epoll instance, and none of its other threads. To
//! use or drop a connection there would harm the parent's session, and any lock may be held for ever.

use std::pin::Pin;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};

/// How many forks lie between this process and the one that built the first pool.
static FORKS: AtomicUsize = AtomicUsize::new(0);

/// The process in which something was made.
#[derive(Clone, Copy)]
pub(crate) struct Process(usize);

impl Process {
    pub(crate) fn current() -> Self {
        #[cfg(unix)]
        count_forks();
        Self(FORKS.load(Relaxed))
    }

    /// Whether the caller runs in a descendant of this process.
    #[inline(always)]
    pub(crate) fn has_forked(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }

    /// Makes `future` one that a descendant neither polls nor drops, should it go on with this
    /// process's runtime or shut it down.
    pub(crate) fn confine<F: Future>(self, future: F) -> Confined<F> {
        Confined {
            process: self,
            future: Some(Box::pin(future)),
        }
    }
}

#[cfg(unix)]
#[expect(unsafe_code, reason = "std has no way to hear of a fork")]
fn count_forks() {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Relaxed);
    }
    static REGISTERED: std::sync::Once = std::sync::Once::new();
    REGISTERED.call_once(|| {
        // SAFETY: the handler only changes an atomic, which is allowed in a forked child.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    });
}

pub(crate) struct Confined<F> {
    process: Process,
    future: Option<Pin<Box<F>>>,
}

impl<F: Future> Future for Confined<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let has_forked = self.process.has_forked();
        match &mut self.future {
            Some(future) if !has_forked => future.as_mut().poll(cx),
            _ => Poll::Pending,
        }
    }
}

impl<F> Drop for Confined<F> {
    fn drop(&mut self) {
        if self.process.has_forked() {
            std::mem::forget(self.future.take());
        }
    }
}

/// A static that starts afresh in each forked child.
pub struct PerProcess<T> {
    value: OnceLock<T>,
    child: OnceLock<Box<Self>>,
}

impl<T> PerProcess<T> {
    /// One that has no value yet.
    #[expect(clippy::new_without_default, reason = "it is only for statics")]
    pub const fn new() -> Self {
        Self {
            value: OnceLock::new(),
            child: OnceLock::new(),
        }
    }

    /// This process's value.
    pub fn cell(&self) -> &OnceLock<T> {
        let ours = (0..Process::current().0).fold(self, |parent, _| {
            parent.child.get_or_init(|| Box::new(Self::new()))
        });
        &ours.value
    }
}
