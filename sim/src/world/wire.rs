//! turmoil's TCP, made to fail as a real network does.
//!
//! turmoil's own faults apply to whole links and are close to the reverse of real life: its
//! partition refuses a dial at once, and its crash makes one hang. So turmoil carries and delays
//! the bytes, and each end of a connection asks the [`World`] whether they would have arrived.

use std::future::{self, Ready};
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use millpond_core::net::Credentials;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use turmoil::net::{TcpListener, TcpStream};

use super::server_name;
use super::state::{Fate, Flow, State, World};
use crate::records::{Clock, Connection, ConnectionId, Refusal};
use crate::scenario::Direction;

pub(super) const PORT: u16 = 5432;

/// The first wait before a kernel repeats an unanswered SYN. Each later one is twice as long.
const SYN_RETRY: Duration = Duration::from_secs(1);

/// An application host's way onto the network.
#[derive(Clone)]
pub(super) struct Interface {
    pub(super) world: World,
    pub(super) host: usize,
    pub(super) clock: Clock,
}

/// The application's end of a connection.
pub(super) struct HostEnd {
    stream: TcpStream,
    socket: Socket,
    /// Whether it is the application that reads, and not its kernel.
    is_watched: bool,
}

/// Records when the host lets go of a socket, connected or not.
struct Socket {
    interface: Interface,
    id: ConnectionId,
}

/// The server's end of a connection.
pub(super) struct ServerEnd {
    stream: TcpStream,
    world: World,
    pub(super) id: ConnectionId,
}

impl Interface {
    /// A provider of the password, as far as the application has heard of it.
    pub(super) fn credentials(&self) -> impl Fn() -> Ready<io::Result<Credentials>> + use<> {
        let world = self.world.clone();
        move || {
            future::ready(Ok(Credentials::from_password(
                world.state().known_password(),
            )))
        }
    }

    pub(super) async fn connect(&self, address: IpAddr) -> io::Result<HostEnd> {
        let mut servers = 0..self.world.state().servers.len();
        let server = servers.find(|&server| turmoil::lookup(server_name(server)) == address);
        let server = server.ok_or(io::ErrorKind::HostUnreachable)?;
        let socket = self.open_socket(server);
        let mut retry = SYN_RETRY;
        while !self.world.state().answers(self.host, server) {
            tokio::time::sleep(retry).await;
            retry *= 2;
        }
        // Until now nothing had left the host, so no fault can have touched it.
        self.world.state().flows[socket.id] = Flow::new(self.host, server);
        self.world.note(socket.id, |record| record.death = None);

        let Ok(mut stream) = TcpStream::connect((address, PORT)).await else {
            self.world.note(socket.id, |record| {
                record.refused = Some(Refusal::PortClosed);
            });
            return Err(io::ErrorKind::ConnectionRefused.into());
        };
        // Tells the other end which flow this is. It is no part of the simulated traffic.
        stream.write_u64(socket.id as u64).await?;
        Ok(HostEnd {
            stream,
            socket,
            is_watched: true,
        })
    }

    fn open_socket(&self, server: usize) -> Socket {
        let mut state = self.world.state();
        state.flows.push(Flow::new(self.host, server));
        self.world.records.lock().connections.push(Connection {
            host: self.host,
            server,
            dialled: self.clock.now(),
            ..Connection::default()
        });
        Socket {
            interface: self.clone(),
            id: state.flows.len() - 1,
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let Interface { world, clock, .. } = &self.interface;
        world.note(self.id, |record| record.closed = Some(clock.now()));
    }
}

impl HostEnd {
    /// For an end that is read whether or not the application looks at its socket.
    pub(super) fn behind_kernel(mut self) -> Self {
        self.is_watched = false;
        self
    }

    fn poll_arrival(
        &mut self,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut state = self.socket.interface.world.state();
        let (id, way) = (self.socket.id, Direction::Replies);
        let can_read = state.host_can_read(id) && state.room(id, way) != Some(0);
        let flow = &mut state.flows[id];
        flow.host_task = (!can_read).then(|| cx.waker().clone());
        match flow.fate {
            _ if !can_read => Poll::Pending,
            Fate::Sound => receive(&mut self.stream, &mut state, (id, way), cx, buf),
            _ => Poll::Ready(Err(io::ErrorKind::ConnectionReset.into())),
        }
    }
}

impl AsyncRead for HostEnd {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        let result = ready!(self.poll_arrival(cx, buf));
        let Interface { world, clock, .. } = &self.socket.interface;
        world.note(self.socket.id, |record| {
            if buf.filled().len() > before {
                record.replies.push(clock.now());
            } else if self.is_watched {
                record.noticed.get_or_insert(clock.now());
            }
        });
        Poll::Ready(result)
    }
}

impl AsyncWrite for HostEnd {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self { stream, socket, .. } = &mut *self;
        let flow = &mut socket.interface.world.state().flows[socket.id];
        if flow.fate == Fate::Forgotten {
            flow.fate = Fate::ResetDue;
            // The task that writes is the one that reads.
            cx.waker().wake_by_ref();
        }
        send(stream, flow, cx, buf)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx).map(|_| Ok(()))
    }
}

/// Reads as much as the link has room for.
fn receive(
    stream: &mut TcpStream,
    state: &mut State,
    (id, way): (ConnectionId, Direction),
    cx: &mut Context<'_>,
    buf: &mut ReadBuf<'_>,
) -> Poll<io::Result<()>> {
    let Some(room) = state.room(id, way) else {
        return Pin::new(stream).poll_read(cx, buf);
    };
    let mut part = ReadBuf::new(buf.initialize_unfilled_to(room.min(buf.remaining())));
    ready!(Pin::new(stream).poll_read(cx, &mut part))?;
    let bytes = part.filled().len();
    state.carry(id, way, bytes);
    buf.advance(bytes);
    Poll::Ready(Ok(()))
}

/// A write only reaches the kernel, so it succeeds. An error here could tell of a reset that a
/// partition is still holding back.
fn send(
    stream: &mut TcpStream,
    flow: &Flow,
    cx: &mut Context<'_>,
    buf: &[u8],
) -> Poll<io::Result<usize>> {
    if flow.fate == Fate::Sound {
        let _ = ready!(Pin::new(stream).poll_write(cx, buf));
    }
    Poll::Ready(Ok(buf.len()))
}

pub(super) async fn listen() -> io::Result<TcpListener> {
    TcpListener::bind((IpAddr::from(Ipv4Addr::UNSPECIFIED), PORT)).await
}

impl ServerEnd {
    pub(super) async fn new(mut stream: TcpStream, world: World) -> io::Result<Self> {
        let id = stream.read_u64().await? as ConnectionId;
        Ok(Self { stream, world, id })
    }

    pub(super) async fn send(&mut self, bytes: &[u8]) {
        let sent = future::poll_fn(|cx| {
            let flow = &self.world.state().flows[self.id];
            send(&mut self.stream, flow, cx, bytes)
        });
        let _ = sent.await;
    }
}

impl AsyncRead for ServerEnd {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { stream, world, id } = &mut *self;
        let mut state = world.state();
        let flow = &mut state.flows[*id];
        flow.server_task = Some(cx.waker().clone());
        let (fate, host) = (flow.fate, flow.host);
        let way = Direction::Requests;
        if fate == Fate::Sound && state.passes(host, way) && state.room(*id, way) != Some(0) {
            receive(stream, &mut state, (*id, way), cx, buf)
        } else {
            Poll::Pending
        }
    }
}
