//! A way to a server other than TCP.

use std::io;
use std::net::SocketAddr;
use std::path::Path;

use millpond_core::BoxFuture;

/// Stands in for TCP, as the simulation's network does. The driver takes no stream, but it dials
/// Unix sockets.
#[doc(hidden)]
pub trait Tunnel: Send + Sync + 'static {
    /// Connects, and gives the path of a socket that leads into that connection. If that is dropped
    /// before anything has dialled it, the connection closes.
    fn connect(
        &self,
        address: SocketAddr,
    ) -> BoxFuture<'_, io::Result<Box<dyn AsRef<Path> + Send>>>;
}
