//! Joins the driver's Unix sockets to simulated TCP.
//!
//! mysql_async takes no stream but those that it opens. The kernel hands a Unix socket's bytes over
//! within the write, so nothing here depends on real time, and a run still repeats exactly.

use std::future::pending;
use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures_util::future::BoxFuture;
use millpond_mysql::Tunnel;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixListener;
use tokio::sync::{mpsc, oneshot};
use tokio::task::{spawn_local, yield_now};

use crate::world::wire::{HostEnd, Interface};

pub(super) struct Bridges {
    interface: Interface,
    folder: TempDir,
    opened: AtomicUsize,
    /// To a local task. The bridges are not among the pool's tasks, which the audit counts.
    build: mpsc::UnboundedSender<Bridge>,
}

struct Bridge {
    listener: UnixListener,
    tcp: HostEnd,
    given_up: oneshot::Receiver<()>,
}

struct Entrance {
    path: PathBuf,
    _waiting: oneshot::Sender<()>,
}

impl Bridges {
    pub(super) fn start(interface: Interface) -> Self {
        let (build, mut orders) = mpsc::unbounded_channel();
        spawn_local(async move {
            while let Some(bridge) = orders.recv().await {
                spawn_local(Bridge::carry(bridge));
            }
        });
        Self {
            interface,
            folder: TempDir::new().expect("the simulation needs a temporary folder"),
            opened: AtomicUsize::new(0),
            build,
        }
    }
}

impl Tunnel for Bridges {
    fn connect(
        &self,
        address: SocketAddr,
    ) -> BoxFuture<'_, io::Result<Box<dyn AsRef<Path> + Send>>> {
        Box::pin(async move {
            let tcp = self.interface.connect(address.ip()).await?.behind_kernel();
            let path = (self.folder.path()).join(self.opened.fetch_add(1, Relaxed).to_string());
            // A failure of the machine must not pass for one of the simulated network.
            let listener = UnixListener::bind(&path).expect("the simulation needs Unix sockets");
            let (_waiting, given_up) = oneshot::channel();
            let _ = self.build.send(Bridge {
                listener,
                tcp,
                given_up,
            });
            Ok(Box::new(Entrance { path, _waiting }) as _)
        })
    }
}

impl Bridge {
    async fn carry(self) {
        let Self {
            listener,
            tcp,
            given_up,
        } = self;
        let unix = tokio::select! {
            biased;
            accepted = listener.accept() => accepted.expect("the simulation needs descriptors").0,
            _ = given_up => return,
        };
        drop(listener);
        let ((mut requests, mut to_driver), (mut replies, mut to_server)) =
            (unix.into_split(), tokio::io::split(tcp));
        let down = async {
            let mut bytes = Vec::with_capacity(1 << 14);
            while replies
                .read_buf(&mut bytes)
                .await
                .is_ok_and(|count| count > 0)
            {
                let _ = to_driver.write_all(&bytes).await;
                bytes.clear();
                // The runtime must see the socket ready before it moves its paused clock on.
                yield_now().await;
            }
            let _ = to_driver.shutdown().await;
            yield_now().await;
            pending().await
        };
        // The connection lasts until the driver closes it, whatever the server has done.
        tokio::select! {
            biased;
            _ = tokio::io::copy(&mut requests, &mut to_server) => {}
            () = down => {}
        }
    }
}

impl AsRef<Path> for Entrance {
    fn as_ref(&self) -> &Path {
        &self.path
    }
}

impl Drop for Entrance {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}
