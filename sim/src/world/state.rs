//! The simulated world outside the application: which faults are in force, and what they mean for
//! each connection and server.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use crate::records::{Cause, Connection, ConnectionId, Death, SharedRecords, Time};
use crate::scenario::{self, Direction, Fault, FaultKind, Scenario};

/// What a server calls a session. Numbers start over when it restarts, as real ones do.
pub(super) type SessionId = u32;

const FIRST_SESSION: SessionId = 100;
/// What a server's clock shows when a run begins.
pub(super) const FIRST_SECOND: u64 = 86_400;

/// A handle that every simulated host shares. Faults change only between ticks.
#[derive(Clone)]
pub(super) struct World {
    state: Arc<Mutex<State>>,
    pub(super) records: SharedRecords,
}

pub(super) struct State {
    pub(super) settings: scenario::Server,
    /// Whether the servers are nodes of Galera, and whether a pooler stands before them.
    pub(super) is_galera: bool,
    pub(super) has_pooler: bool,
    /// How many columns the table has that migrations widen.
    pub(super) shape: usize,
    /// The index of the writable server.
    pub(super) primary: usize,
    /// Indexed by [`ConnectionId`].
    pub(super) flows: Vec<Flow>,
    pub(super) servers: Vec<Server>,
    /// The length of each freeze so far. Hosts move their clocks on when it grows.
    pub(super) freezes: Vec<Duration>,
    tick: Duration,
    passwords_changed: usize,
    /// By their index in the scenario, with the server that each hit.
    in_force: BTreeMap<usize, (Fault, usize)>,
    watchers: Vec<Waker>,
}

pub(super) struct Server {
    pub(super) sessions: BTreeMap<SessionId, ConnectionId>,
    /// When it started, on a clock that ticks once for each dial.
    pub(super) started: ConnectionId,
    /// The same in seconds, by its own clock.
    pub(super) second: u64,
    next_session: SessionId,
}

/// One TCP connection.
#[derive(Default)]
pub(super) struct Flow {
    pub(super) host: usize,
    pub(super) server: usize,
    pub(super) fate: Fate,
    /// Why its session has to end.
    pub(super) doom: Option<Cause>,
    /// Whether its session is running a statement, and whether that has been cancelled.
    pub(super) running: bool,
    pub(super) cancelled: bool,
    /// When its session last finished a statement, on the server's clock.
    pub(super) idle_since: Time,
    /// The rows that its transaction has locked, and the one that it waits for.
    pub(super) locks: Vec<usize>,
    pub(super) wants: Option<usize>,
    /// The bytes that have passed a narrow link in this tick, to the server and from it.
    carried: [usize; 2],
    pub(super) host_task: Option<Waker>,
    pub(super) server_task: Option<Waker>,
}

impl Flow {
    pub(super) fn new(host: usize, server: usize) -> Self {
        Self {
            host,
            server,
            ..Self::default()
        }
    }
}

/// What has become of a flow on the network.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Fate {
    #[default]
    Sound,
    /// Nothing will pass again.
    Dropped,
    /// The server's machine has lost it, and has nothing to say until the host writes.
    Forgotten,
    /// As `Forgotten`, but the host has written, so a reset comes as soon as it can.
    ResetDue,
}

impl Server {
    fn booted(started: ConnectionId, second: u64) -> Self {
        Self {
            started,
            second,
            sessions: BTreeMap::new(),
            next_session: FIRST_SESSION,
        }
    }

    pub(super) fn number_session(&mut self) -> SessionId {
        self.next_session += 1;
        self.next_session
    }
}

impl World {
    pub(super) fn new(scenario: &Scenario) -> Self {
        let state = State {
            settings: scenario.server.clone(),
            is_galera: scenario.has(FaultKind::NotReady),
            has_pooler: scenario.has(FaultKind::PoolerPause),
            shape: 1,
            tick: scenario.network.latency,
            primary: 0,
            flows: Vec::new(),
            servers: (0..scenario.servers())
                .map(|_| Server::booted(0, 0))
                .collect(),
            freezes: Vec::new(),
            passwords_changed: 0,
            in_force: BTreeMap::new(),
            watchers: Vec::new(),
        };
        Self {
            state: Arc::new(Mutex::new(state)),
            records: SharedRecords::default(),
        }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Edits the record of one connection.
    pub(super) fn note<T>(&self, id: ConnectionId, edit: impl FnOnce(&mut Connection) -> T) -> T {
        edit(&mut self.records.lock().connections[id])
    }

    /// Records a death, unless the connection was dead or closed already.
    pub(super) fn note_death(&self, id: ConnectionId, at: Time, cause: Cause) {
        self.note(id, |connection| {
            if connection.is_open_at(at) && connection.refused.is_none() {
                connection.death.get_or_insert(Death { at, cause });
            }
        });
    }

    /// Waits until a fault's beginning or healing makes `condition` true.
    pub(super) async fn until(&self, condition: impl Fn(&State) -> bool) {
        poll_fn(|cx| {
            let mut state = self.state();
            if condition(&state) {
                return Poll::Ready(());
            }
            if !state.watchers.iter().any(|w| w.will_wake(cx.waker())) {
                state.watchers.push(cx.waker().clone());
            }
            Poll::Pending
        })
        .await;
    }

    pub(super) fn begin(&self, index: usize, fault: &Fault, now: Time) {
        let mut state = self.state();
        let server = state.primary;
        state.in_force.insert(index, (fault.clone(), server));
        match fault.kind {
            FaultKind::Restart => self.stop_server(&mut state, Cause::Shutdown, now),
            FaultKind::Crash | FaultKind::SlowStart => {
                self.stop_server(&mut state, Cause::Crash, now);
            }
            FaultKind::PowerLoss => self.stop_server(&mut state, Cause::PowerLoss, now),
            FaultKind::DropConnections => {
                for (id, flow) in state.flows.iter_mut().enumerate() {
                    if fault.hits(flow.host) {
                        flow.fate = Fate::Dropped;
                        self.note_death(id, now, Cause::Dropped);
                    }
                }
            }
            FaultKind::KillSessions => {
                let State { servers, flows, .. } = &mut *state;
                let oldest_first = servers[server].sessions.values();
                for &id in oldest_first.take(fault.sessions.unwrap_or(usize::MAX)) {
                    flows[id].doom.get_or_insert(Cause::Killed);
                    self.note_death(id, now, Cause::Killed);
                }
            }
            FaultKind::Failover => state.primary = 1 - server,
            FaultKind::PasswordChange => state.passwords_changed += 1,
            FaultKind::Migration => state.shape += 1,
            _ => {}
        }
        state.wake_all();
    }

    pub(super) fn heal(&self, index: usize) {
        let mut state = self.state();
        state.in_force.remove(&index);
        state.wake_all();
    }

    /// Lets the next tick's bytes through any narrow link.
    pub(super) fn tick(&self) {
        let mut state = self.state();
        for id in 0..state.flows.len() * usize::from(state.is_anywhere(FaultKind::NarrowLink)) {
            let is_full =
                [Direction::Requests, Direction::Replies].map(|way| state.room(id, way) == Some(0));
            let flow = &mut state.flows[id];
            flow.carried = [0; 2];
            let tasks = [&mut flow.server_task, &mut flow.host_task];
            for (task, is_full) in tasks.into_iter().zip(is_full) {
                task.take_if(|_| is_full).into_iter().for_each(Waker::wake);
            }
        }
    }

    pub(super) fn freeze(&self, length: Duration) {
        let mut state = self.state();
        state.freezes.push(length);
        state.wake_all();
    }

    fn stop_server(&self, state: &mut State, cause: Cause, now: Time) {
        let server = state.primary;
        // No real server starts twice in one second.
        let second = (FIRST_SECOND + now.as_secs()).max(state.servers[server].second + 1);
        state.servers[server] = Server::booted(state.flows.len(), second);
        for (id, flow) in state.flows.iter_mut().enumerate() {
            if flow.server == server && flow.doom.is_none() {
                flow.doom = Some(cause);
                if cause == Cause::PowerLoss && flow.fate == Fate::Sound {
                    flow.fate = Fate::Forgotten;
                }
                self.note_death(id, now, cause);
            }
        }
    }
}

impl State {
    fn wake_all(&mut self) {
        self.watchers.drain(..).for_each(Waker::wake);
        for id in 0..self.flows.len() {
            // The pool takes any wake-up of its end for a sign of life.
            let can_read = self.host_can_read(id);
            let flow = &mut self.flows[id];
            let tasks = [
                flow.host_task.take_if(|_| can_read),
                flow.server_task.take(),
            ];
            tasks.into_iter().flatten().for_each(Waker::wake);
        }
    }

    /// Whether a flow's replies, or its reset, reach its host.
    pub(super) fn host_can_read(&self, id: ConnectionId) -> bool {
        let Flow {
            fate, host, server, ..
        } = self.flows[id];
        match fate {
            Fate::Sound => self.passes(host, Direction::Replies),
            Fate::ResetDue => self.answers(host, server),
            Fate::Dropped | Fate::Forgotten => false,
        }
    }

    /// How many more bytes may pass in this tick, if the link is narrow.
    pub(super) fn room(&self, id: ConnectionId, direction: Direction) -> Option<usize> {
        let flow = &self.flows[id];
        let faults = self
            .in_force
            .values()
            .filter(|(fault, _)| fault.hits(flow.host));
        let rate = faults.filter_map(|(fault, _)| fault.rate).min()?;
        let each_tick = rate * self.tick.as_millis() as usize / 1000;
        Some(each_tick.saturating_sub(flow.carried[direction as usize]))
    }

    pub(super) fn carry(&mut self, id: ConnectionId, direction: Direction, bytes: usize) {
        self.flows[id].carried[direction as usize] += bytes;
    }

    /// Whether a fault is in force that lies before the servers, and so hits both.
    pub(super) fn is_anywhere(&self, kind: FaultKind) -> bool {
        self.in_force.values().any(|(fault, _)| fault.kind == kind)
    }

    /// The faults of one kind that are in force on a server.
    pub(super) fn suffers(&self, server: usize, kind: FaultKind) -> impl Iterator<Item = &Fault> {
        let in_force = self.in_force.values();
        in_force.filter_map(move |(f, hit)| (f.kind == kind && *hit == server).then_some(f))
    }

    pub(super) fn is(&self, server: usize, kind: FaultKind) -> bool {
        self.suffers(server, kind).next().is_some()
    }

    pub(super) fn listens(&self, server: usize) -> bool {
        let outages = [FaultKind::Restart, FaultKind::Crash, FaultKind::PowerLoss];
        !outages.into_iter().any(|kind| self.is(server, kind))
    }

    /// Whether traffic passes one way between a host and the servers.
    pub(super) fn passes(&self, host: usize, direction: Direction) -> bool {
        !self.in_force.values().any(|(fault, _)| {
            matches!(
                fault.kind,
                FaultKind::Partition | FaultKind::DropConnections
            ) && fault.hits(host)
                && fault.blocks.is_none_or(|blocked| blocked == direction)
        })
    }

    /// Whether a packet from the host draws an answer from the server's machine.
    pub(super) fn answers(&self, host: usize, server: usize) -> bool {
        self.passes(host, Direction::Requests)
            && self.passes(host, Direction::Replies)
            && !self.is(server, FaultKind::PowerLoss)
    }

    pub(super) fn extra_latency(&self, host: usize) -> Duration {
        let faults = self.in_force.values().map(|(fault, _)| fault);
        let spikes = faults.filter(|f| f.kind == FaultKind::Latency && f.hits(host));
        spikes.filter_map(|f| f.delay).max().unwrap_or_default()
    }

    /// The password that the servers accept.
    pub(super) fn password(&self) -> String {
        password(self.passwords_changed)
    }

    /// The password as far as the application has heard.
    pub(super) fn known_password(&self) -> String {
        let faults = self.in_force.values();
        let unheard = faults.filter(|(fault, _)| fault.kind == FaultKind::PasswordChange);
        password(self.passwords_changed - unheard.count())
    }
}

fn password(changes: usize) -> String {
    format!("secret-{changes}")
}
