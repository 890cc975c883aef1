//! Runs the driver's handshake so that a failed or abandoned one leaves nothing behind.
//!
//! A dropped `Conn` spawns a task that says goodbye, without a deadline. If it is dropped during the
//! TLS handshake, by a bad certificate or a timeout, that task panics, which ends a program built
//! with `panic = "abort"`. The driver offers no way to prevent it. So the handshake runs with a
//! runtime that has been shut down as the current one: a task spawned there is dropped unstarted,
//! and that closes the socket.

use std::future::Future;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use mysql_async::{Conn, Opts, OptsBuilder, Result};
use tokio::runtime::{Builder, EnterGuard, Handle};

static STOPPED_RUNTIME: LazyLock<Option<Handle>> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().build().ok()?;
    let handle = runtime.handle().clone();
    runtime.shutdown_background();
    Some(handle)
});

struct Handshake {
    future: Option<BoxFuture<'static, Result<Conn>>>,
    /// The first poll opens the socket, which has to belong to the real runtime.
    has_socket: bool,
    /// From then on the user's code may run, which needs the real runtime too.
    logged_in: Arc<AtomicBool>,
}

/// `opts` must hold a resolved address and no paths of TLS files, since the stopped runtime can
/// neither look up the one nor read the others.
pub(super) fn connect(opts: Opts) -> impl Future<Output = Result<Conn>> + Send {
    let logged_in = Arc::new(AtomicBool::new(false));
    let (flag, users_hook) = (Arc::clone(&logged_in), opts.after_connect());
    let opts = OptsBuilder::from_opts(opts).after_connect(move |conn| {
        flag.store(true, Ordering::Relaxed);
        let hook = users_hook.clone();
        Box::pin(async move {
            let Some(hook) = hook else { return Ok(()) };
            // Ends this poll, which still has the stopped runtime.
            tokio::task::yield_now().await;
            hook(conn).await
        })
    });
    Handshake {
        future: Some(Conn::new(opts)),
        has_socket: false,
        logged_in,
    }
}

fn enter_stopped_runtime() -> Option<EnterGuard<'static>> {
    STOPPED_RUNTIME.as_ref().map(Handle::enter)
}

impl Future for Handshake {
    type Output = Result<Conn>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let is_exposed = self.has_socket && !self.logged_in.load(Ordering::Relaxed);
        let _stopped = is_exposed.then(enter_stopped_runtime);
        self.has_socket = true;
        match &mut self.future {
            Some(future) => future.as_mut().poll(context),
            None => Poll::Pending,
        }
    }
}

impl Drop for Handshake {
    fn drop(&mut self) {
        let _stopped = enter_stopped_runtime();
        self.future = None;
    }
}
