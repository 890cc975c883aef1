//! The server model that both profiles share: logins, idle limits, transactions, session state and
//! cancels. Each profile puts its own protocol in front of it.

use std::future::{pending, poll_fn};
use std::task::{Poll, Waker};
use std::time::Duration;

use bytes::BytesMut;
use tokio::io::AsyncReadExt;

use super::state::{Flow, SessionId, World};
use super::wire::ServerEnd;
use crate::records::{
    Cause, Clock, Connection, ConnectionId, Errand, Leftover, Refusal, RequestId, Statement,
};
use crate::scenario::{Action, FaultKind};
use crate::workload::{Query, Row};

/// Why a session is over.
#[derive(Clone, Copy, Debug)]
pub(super) enum End {
    /// The host said goodbye or closed its socket, or there is nothing more to say to it.
    Finished,
    /// The server ends it.
    Died(Cause),
}

/// Why a statement failed on a session that lives on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refused {
    ReadOnly,
    Cancelled,
}

/// What tells a session from any other that its server has ever had.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(super) struct SessionKey {
    pub(super) id: SessionId,
    /// Stands for what a real server has to go by: a secret, a start time or a port.
    pub(super) connection: ConnectionId,
}

/// One accepted connection, before and after its login.
pub(super) struct Session {
    wire: ServerEnd,
    world: World,
    clock: Clock,
    server: usize,
    id: Option<SessionId>,
    transaction: Option<Transaction>,
    tenant: Option<Owner>,
    /// The pool surveys the connections that it keeps, and never its spare.
    pub(super) surveyed: bool,
}

#[derive(Default)]
struct Transaction {
    /// BEGIN names no request, so the first statement that does is the owner.
    owner: Option<Owner>,
    rows: Vec<RequestId>,
}

/// A request, and the index of the record of what it left on this session.
#[derive(Clone, Copy)]
struct Owner {
    request: RequestId,
    leftover: usize,
}

impl Session {
    pub(super) fn new(wire: ServerEnd, world: World, clock: Clock, server: usize) -> Self {
        Self {
            wire,
            world,
            clock,
            server,
            id: None,
            transaction: None,
            tenant: None,
            surveyed: false,
        }
    }

    /// Waits for as long as the server takes to attend to a new connection.
    pub(super) async fn await_turn(&mut self) -> Result<(), End> {
        let (silent, delay) = {
            let state = self.world.state();
            let slowdowns = state.suffers(self.server, FaultKind::SlowHandshake);
            let delay = slowdowns.filter_map(|fault| fault.delay).max();
            (state.is(self.server, FaultKind::SilentHandshake), delay)
        };
        if silent {
            loop {
                self.receive(&mut BytesMut::new()).await?;
            }
        }
        match delay {
            Some(delay) => self.work_for(delay).await.map(drop),
            None => Ok(()),
        }
    }

    pub(super) fn log_in(&mut self, password: &str) -> Result<(), Refusal> {
        let mut state = self.world.state();
        let limits = state.suffers(self.server, FaultKind::ConnectionLimit);
        let limit = limits.filter_map(|fault| fault.sessions).min();
        let sessions = state.servers[self.server].sessions.len();
        let login = if state.is(self.server, FaultKind::SlowStart) {
            Err(Refusal::StartingUp)
        } else if password != state.password() {
            Err(Refusal::WrongPassword)
        } else if limit.is_some_and(|limit| sessions >= limit) {
            Err(Refusal::TooManySessions)
        } else {
            Ok(state.servers[self.server].admit(self.wire.id))
        };
        state.flows[self.wire.id].idle_since = self.clock.now();
        self.id = login.ok();
        self.note(|record| {
            record.opened = login.is_ok().then(|| self.clock.now());
            record.refused = login.err();
        });
        login.map(drop)
    }

    /// Waits for more bytes from the host.
    pub(super) async fn receive(&mut self, into: &mut BytesMut) -> Result<(), End> {
        let (world, clock, id) = (&self.world, self.clock, self.wire.id);
        let expiry = self.wait_timeout().filter(|_| self.id.is_some());
        let expiry = expiry.map(|limit| world.state().flows[id].idle_since + limit);
        let expired = async {
            let Some(expiry) = expiry else {
                return pending().await;
            };
            clock.sleep_until(expiry).await;
            // Not `now`, which is later after a freeze.
            world.note_death(id, expiry, Cause::Expired);
        };
        tokio::select! {
            biased;
            cause = watch(world, id, |flow| flow.doom) => return Err(End::Died(cause)),
            () = expired => return Err(End::Died(Cause::Expired)),
            read = self.wire.read_buf(into) => if !read.is_ok_and(|bytes| bytes > 0) {
                return Err(End::Finished);
            },
        }
        self.flow(|flow| flow.idle_since = clock.now());
        Ok(())
    }

    pub(super) async fn send(&mut self, bytes: &[u8]) {
        self.wire.send(bytes).await;
    }

    /// Runs a caller's statement. Like a real server, it does not notice meanwhile if the host
    /// closes its socket.
    pub(super) async fn run(&mut self, query: Query) -> Result<Result<Option<Row>, Refused>, End> {
        let statement = self.note_statement(query.request());
        let result = match query {
            Query::Select { takes, .. } if !takes.is_zero() => self.work_for(takes).await,
            Query::Select { .. } => Ok(Ok(())),
            Query::Insert { request } => Ok(self.insert(request)),
            Query::SetTenant { request } => {
                self.tenant = self.tenant.or_else(|| Some(self.note_leftover(request)));
                Ok(Ok(()))
            }
        };
        let cancelled = self.flow(|flow| std::mem::take(&mut flow.cancelled));
        self.note(|record| {
            record.statements[statement].ended = Some(self.clock.now());
            record.statements[statement].cancelled = cancelled;
        });
        let (request, tenant) = (query.request(), self.tenant());
        let row = matches!(query, Query::Select { .. }).then_some(Row { request, tenant });
        Ok(result?.map(|()| row))
    }

    async fn work_for(&mut self, time: Duration) -> Result<Result<(), Refused>, End> {
        self.flow(|flow| (flow.running, flow.cancelled) = (true, false));
        let interruption = |flow: &Flow| match flow.doom {
            Some(cause) => Some(Err(End::Died(cause))),
            None => flow.cancelled.then_some(Ok(Err(Refused::Cancelled))),
        };
        let result = tokio::select! {
            biased;
            result = watch(&self.world, self.wire.id, interruption) => result,
            () = tokio::time::sleep(time) => Ok(Ok(())),
        };
        self.flow(|flow| (flow.running, flow.idle_since) = (false, self.clock.now()));
        result
    }

    fn insert(&mut self, request: RequestId) -> Result<(), Refused> {
        if self.is_read_only() {
            return Err(Refused::ReadOnly);
        }
        match &mut self.transaction {
            Some(transaction) => transaction.rows.push(request),
            None => self.store(&[request]),
        }
        Ok(())
    }

    pub(super) fn begin(&mut self) {
        self.transaction.get_or_insert_default();
    }

    pub(super) fn commit(&mut self) {
        if let Some(transaction) = &self.transaction {
            self.store(&transaction.rows);
        }
        self.roll_back();
    }

    pub(super) fn roll_back(&mut self) {
        let owner = self.transaction.take().and_then(|t| t.owner);
        self.note_cleared(owner);
    }

    pub(super) fn clear_tenant(&mut self) {
        let owner = self.tenant.take();
        self.note_cleared(owner);
    }

    /// The servers replicate without lag, so they share one table.
    fn store(&self, rows: &[RequestId]) {
        let stored = &mut self.world.records.lock().stored;
        for &request in rows {
            *stored.entry(request).or_default() += 1;
        }
    }

    /// Says whether another session is running a statement, if it exists, and may end it.
    pub(super) fn visit(&self, other: SessionKey, end: bool) -> Option<bool> {
        let errand = if end { Errand::Cancel } else { Errand::Inquiry };
        if !self.surveyed {
            self.note(|record| record.errand = record.errand.max(Some(errand)));
        }
        self.reach(other, |flow| {
            if end {
                flow.cancelled = flow.running;
                flow.doom.get_or_insert(Cause::Killed);
            }
            flow.running
        })
    }

    /// Stops whatever another session is running.
    pub(super) fn cancel(&self, other: SessionKey) {
        self.note(|record| record.errand = Some(Errand::Cancel));
        self.reach(other, |flow| flow.cancelled = flow.running);
    }

    fn reach<T>(&self, other: SessionKey, act: impl FnOnce(&mut Flow) -> T) -> Option<T> {
        let mut state = self.world.state();
        let found = state.servers[self.server].sessions.get(&other.id);
        found.filter(|&&connection| connection == other.connection)?;
        let flow = &mut state.flows[other.connection];
        let result = act(flow);
        // Not the host's task: the pool counts its wake-ups as signs of life.
        flow.server_task.take().into_iter().for_each(Waker::wake);
        Some(result)
    }

    /// The key of the session that has this number now. If there is none, it fits no session.
    pub(super) fn find(&self, id: SessionId) -> SessionKey {
        let sessions = &self.world.state().servers[self.server].sessions;
        let connection = sessions.get(&id).copied().unwrap_or(ConnectionId::MAX);
        SessionKey { id, connection }
    }

    /// The server's index, and its start, which compares with a [`SessionKey`]'s connection.
    pub(super) fn server(&self) -> (usize, ConnectionId) {
        (self.server, self.world.state().servers[self.server].started)
    }

    pub(super) fn key(&self) -> SessionKey {
        let (id, connection) = (self.id.unwrap_or_default(), self.wire.id);
        SessionKey { id, connection }
    }

    fn tenant(&self) -> Option<RequestId> {
        self.tenant.map(|owner| owner.request)
    }

    pub(super) fn in_transaction(&self) -> bool {
        self.transaction.is_some()
    }

    pub(super) fn is_read_only(&self) -> bool {
        self.world.state().primary != self.server
    }

    pub(super) fn wait_timeout(&self) -> Option<Duration> {
        self.world.state().wait_timeout
    }

    fn note_statement(&mut self, request: RequestId) -> usize {
        let action = self.world.records.lock().requests[request].action;
        let may_own = matches!(
            action,
            Action::Transaction | Action::Panic | Action::RawBegin
        );
        let unowned = self.transaction.as_ref().is_some_and(|t| t.owner.is_none());
        let claim = (unowned && may_own).then(|| self.note_leftover(request));
        let owner = self.transaction.as_mut().map(|transaction| {
            transaction.owner = transaction.owner.or(claim);
            transaction.owner.map(|owner| owner.request)
        });
        let inherited = owner.is_some_and(|owner| owner != Some(request))
            || self.tenant().is_some_and(|owner| owner != request);
        self.note(|record| {
            record.statements.push(Statement {
                request,
                began: self.clock.now(),
                ended: None,
                cancelled: false,
                inherited,
            });
            record.statements.len() - 1
        })
    }

    fn note_leftover(&self, request: RequestId) -> Owner {
        self.note(|record| {
            let (leftover, cleared) = (record.leftovers.len(), None);
            record.leftovers.push(Leftover { request, cleared });
            Owner { request, leftover }
        })
    }

    fn note_cleared(&self, owner: Option<Owner>) {
        if let Some(Owner { leftover, .. }) = owner {
            self.note(|record| record.leftovers[leftover].cleared = Some(self.clock.now()));
        }
    }

    fn note<T>(&self, edit: impl FnOnce(&mut Connection) -> T) -> T {
        self.world.note(self.wire.id, edit)
    }

    fn flow<T>(&self, edit: impl FnOnce(&mut Flow) -> T) -> T {
        edit(&mut self.world.state().flows[self.wire.id])
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.roll_back();
        self.clear_tenant();
        self.note(|record| record.ended = Some(self.clock.now()));
        // By connection, since a restart may have given the session's number to another.
        let sessions = &mut self.world.state().servers[self.server].sessions;
        sessions.retain(|_, connection| *connection != self.wire.id);
    }
}

/// Waits until `look` finds something on a flow.
async fn watch<T>(world: &World, id: ConnectionId, look: impl Fn(&Flow) -> Option<T>) -> T {
    poll_fn(|cx| {
        let flow = &mut world.state().flows[id];
        flow.server_task = Some(cx.waker().clone());
        look(flow).map_or(Poll::Pending, Poll::Ready)
    })
    .await
}
