//! A TCP forwarder on loopback that injects faults.

mod link;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;

pub use self::link::{Fault, Link, Times};
use crate::port::{self, Port};

/// Forwards connections to a server, under a [`Fault`] for each.
///
/// It runs on a thread of its own, whatever becomes of the test's runtime. Dropping it cuts
/// every connection.
#[derive(Debug)]
pub struct Relay {
    port: Port,
    state: Arc<Mutex<State>>,
    thread: Option<(mpsc::UnboundedSender<Order>, JoinHandle<()>)>,
}

#[derive(Debug)]
struct State {
    target: SocketAddr,
    next: VecDeque<Fault>,
    future: Fault,
    links: Vec<Link>,
}

/// Whether to listen, and where to say that it is done.
type Order = (bool, std::sync::mpsc::Sender<()>);

impl Relay {
    /// Starts forwarding to `target`.
    pub fn to(target: SocketAddr) -> Self {
        let port = Port::reserve();
        let state = Arc::new(Mutex::new(State {
            target,
            next: VecDeque::new(),
            future: Fault::None,
            links: Vec::new(),
        }));
        let (orders, inbox) = mpsc::unbounded_channel();
        let serving = serve(port.addr(), Arc::clone(&state), inbox);
        let thread = thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build();
            runtime
                .expect("build the relay's runtime")
                .block_on(serving);
        });
        let relay = Self {
            port,
            state,
            thread: Some((orders, thread)),
        };
        relay.listen();
        relay
    }

    /// The address for clients to dial.
    pub fn addr(&self) -> SocketAddr {
        self.port.addr()
    }

    /// Puts the connections that exist now under `fault`; later ones are unaffected.
    pub fn existing(&self, fault: Fault) {
        for link in &self.state.lock().links {
            link.set(fault);
        }
    }

    /// Puts connections made from now on under `fault`.
    pub fn future(&self, fault: Fault) {
        self.state.lock().future = fault;
    }

    /// Puts existing and future connections under `fault`.
    pub fn all(&self, fault: Fault) {
        self.future(fault);
        self.existing(fault);
    }

    /// Puts the next connection under `fault`. Repeated calls queue up.
    pub fn next(&self, fault: Fault) {
        self.state.lock().next.push_back(fault);
    }

    /// Sends connections made from now on to another server.
    pub fn retarget(&self, target: SocketAddr) {
        self.state.lock().target = target;
    }

    /// Closes the port. Refused dials cannot be counted, and existing connections live on.
    pub fn refuse(&self) {
        self.set_listening(false);
    }

    /// Opens the port again.
    pub fn listen(&self) {
        self.set_listening(true);
    }

    /// Every connection ever accepted, oldest first.
    pub fn links(&self) -> Vec<Link> {
        self.state.lock().links.clone()
    }

    /// How many connections have been accepted.
    pub fn dials(&self) -> usize {
        self.state.lock().links.len()
    }

    /// How many connections are open on the client's side.
    pub fn open(&self) -> usize {
        self.state
            .lock()
            .links
            .iter()
            .filter(|link| link.is_open())
            .count()
    }

    /// The round trips of all connections together.
    pub fn round_trips(&self) -> usize {
        self.state.lock().links.iter().map(Link::round_trips).sum()
    }

    fn set_listening(&self, listening: bool) {
        let (done, wait) = std::sync::mpsc::channel();
        let (orders, _) = self
            .thread
            .as_ref()
            .expect("the relay runs until it is dropped");
        orders
            .send((listening, done))
            .expect("the relay is running");
        wait.recv().expect("the relay is running");
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        if let Some((orders, thread)) = self.thread.take() {
            drop(orders);
            let _ = thread.join();
        }
    }
}

async fn serve(
    addr: SocketAddr,
    state: Arc<Mutex<State>>,
    mut orders: mpsc::UnboundedReceiver<Order>,
) {
    let mut listener = None;
    loop {
        tokio::select! {
            order = orders.recv() => {
                let Some((listening, done)) = order else { return };
                if listening {
                    listener.get_or_insert_with(|| port::bind(addr).listen(1024).expect("listen on the port"));
                } else if let Some(listener) = listener.take() {
                    // A child that another thread is just starting holds a copy of the socket.
                    let _ = rustix::net::shutdown(&listener, rustix::net::Shutdown::Both);
                }
                let _ = done.send(());
            }
            Some(client) = accept(listener.as_ref()) => {
                let mut state = state.lock();
                let link = Link::new(state.next.pop_front().unwrap_or(state.future));
                state.links.push(link.clone());
                tokio::spawn(link.run(client, state.target));
            }
        }
    }
}

async fn accept(listener: Option<&TcpListener>) -> Option<TcpStream> {
    Some(listener?.accept().await.expect("accept a connection").0)
}
