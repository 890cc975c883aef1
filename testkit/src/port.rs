//! Loopback ports that stay reserved while nothing listens on them.

use std::net::{Ipv4Addr, SocketAddr};

use tokio::net::TcpSocket;

/// A loopback port that refuses connections until a server listens on it.
///
/// While this lives the kernel gives the port to nobody else, so a stopped server gets its
/// port back and its clients never reach a stranger.
#[derive(Debug)]
pub struct Port {
    addr: SocketAddr,
    _reservation: Option<TcpSocket>,
}

impl Port {
    /// Reserves a free port.
    pub fn reserve() -> Self {
        let socket = bind((Ipv4Addr::LOCALHOST, 0).into());
        let addr = socket.local_addr().expect("a bound socket has an address");
        // Only Linux lets a listener share its address with a socket that is merely bound.
        let _reservation = cfg!(target_os = "linux").then_some(socket);
        Self { addr, _reservation }
    }

    /// The port's address.
    pub fn addr(&self) -> SocketAddr {
        self.addr
    }
}

pub(crate) fn bind(addr: SocketAddr) -> TcpSocket {
    let socket = TcpSocket::new_v4().expect("open a socket");
    socket.set_reuseaddr(true).expect("set SO_REUSEADDR");
    socket.bind(addr).expect("bind a loopback port");
    socket
}
