//! A relay that keeps all that passes through it.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

pub(super) struct Tap {
    pub(super) addr: SocketAddr,
    connections: Arc<Mutex<Vec<JoinHandle<Traffic>>>>,
}

/// One connection's bytes.
pub(super) struct Traffic {
    pub(super) requests: Vec<u8>,
    pub(super) replies: Vec<u8>,
}

impl Tap {
    pub(super) async fn to(server: SocketAddr) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let tap = Self {
            addr: listener.local_addr().unwrap(),
            connections: Arc::default(),
        };
        let connections = Arc::clone(&tap.connections);
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                connections.lock().push(tokio::spawn(relay(client, server)));
            }
        });
        tap
    }

    /// The connections since the last call, in order, once both ends have closed each.
    pub(super) async fn take(&self) -> Vec<Traffic> {
        let connections = std::mem::take(&mut *self.connections.lock());
        let closed = tokio::time::timeout(millpond_testkit::PATIENCE, try_join_all(connections));
        closed.await.expect("a connection stayed open").unwrap()
    }
}

async fn relay(mut client: TcpStream, server: SocketAddr) -> Traffic {
    let mut server = TcpStream::connect(server).await.unwrap();
    for stream in [&client, &server] {
        stream.set_nodelay(true).unwrap();
    }
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let (requests, replies) =
        tokio::join!(copy(from_client, to_server), copy(from_server, to_client));
    Traffic { requests, replies }
}

async fn copy(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    while let Ok(count @ 1..) = from.read_buf(&mut bytes).await {
        let _ = to.write_all(&bytes[bytes.len() - count..]).await;
    }
    let _ = to.shutdown().await;
    bytes
}
