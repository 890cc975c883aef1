//! The server model that both profiles share: logins, idle limits, transactions, session state and
//! cancels. Each profile puts its own protocol in front of it.

mod locks;
mod others;

use std::future::{pending, poll_fn};
use std::task::Poll;
use std::time::Duration;

use bytes::BytesMut;
use futures_util::FutureExt;
use tokio::io::AsyncReadExt;

pub(super) use self::others::{SessionKey, Sight};
use super::state::{FIRST_SECOND, Flow, SessionId, State, World};
use super::wire::ServerEnd;
use crate::records::{
    Cause, Clock, Connection, ConnectionId, Leftover, Refusal, RequestId, Statement,
};
use crate::scenario::{FaultKind, Flavour, Profile};
use crate::workload::{Procedure, Query, Row};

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
    Deadlock,
    LockTimeout,
    /// It is stored all the same.
    CommitFailed,
}

/// One accepted connection, before and after its login.
pub(super) struct Session {
    wire: ServerEnd,
    world: World,
    clock: Clock,
    server: usize,
    profile: Profile,
    id: SessionId,
    is_logged_in: bool,
    transaction: Option<Transaction>,
    tenant: Option<Owner>,
    /// The pool surveys the connections that it keeps, and never its spare.
    is_kept: bool,
    /// It came through a balancer, which leads all but those that the pool keeps to another server.
    is_balanced: bool,
}

#[derive(Default)]
struct Transaction {
    /// BEGIN names no request, so the first statement that does is the owner.
    owner: Option<Owner>,
    rows: Vec<RequestId>,
    has_savepoint: bool,
}

/// A request, and the index of the record of what it left on this session.
#[derive(Clone, Copy)]
struct Owner {
    request: RequestId,
    leftover: usize,
}

impl Session {
    pub(super) fn new(
        wire: ServerEnd,
        world: World,
        clock: Clock,
        (server, profile): (usize, Profile),
    ) -> Self {
        let id = world.state().servers[server].number_session();
        let is_balanced = world.state().is_anywhere(FaultKind::Balancer);
        Self {
            wire,
            world,
            clock,
            server,
            profile,
            id,
            is_logged_in: false,
            transaction: None,
            tenant: None,
            is_kept: false,
            is_balanced,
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

    /// `proves` says whether the client has shown that it knows a password.
    pub(super) fn log_in(&mut self, proves: impl FnOnce(&str) -> bool) -> Result<(), Refusal> {
        let mut state = self.world.state();
        let limits = state.suffers(self.server, FaultKind::ConnectionLimit);
        let limit = limits.filter_map(|fault| fault.sessions).min();
        let sessions = state.servers[self.server].sessions.len();
        let login = if state.is(self.server, FaultKind::SlowStart) {
            Err(Refusal::StartingUp)
        } else if !proves(&state.password()) {
            Err(Refusal::WrongPassword)
        } else if limit.is_some_and(|limit| sessions >= limit) {
            Err(Refusal::TooManySessions)
        } else {
            state.servers[self.server]
                .sessions
                .insert(self.id, self.wire.id);
            Ok(())
        };
        state.flows[self.wire.id].idle_since = self.clock.now();
        self.is_logged_in = login.is_ok();
        self.note(|record| {
            record.opened = login.is_ok().then(|| self.clock.now());
            record.refused = login.err();
        });
        login
    }

    /// Waits for more bytes from the host.
    pub(super) async fn receive(&mut self, into: &mut BytesMut) -> Result<(), End> {
        let (world, clock, id) = (&self.world, self.clock, self.wire.id);
        let expiry = self.wait_timeout().filter(|_| self.is_logged_in);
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
            cause = watch(world, id, |state| state.flows[id].doom) => return Err(End::Died(cause)),
            () = expired => return Err(End::Died(Cause::Expired)),
            read = self.wire.read_buf(into) => if !read.is_ok_and(|bytes| bytes > 0) {
                return Err(End::Finished);
            },
        }
        self.flow(|flow| flow.idle_since = clock.now());
        Ok(())
    }

    /// Waits while a pooler holds what the host has sent.
    pub(super) async fn await_pooler(&self) -> Result<(), End> {
        let is_held = |state: &State| state.is_anywhere(FaultKind::PoolerPause);
        if self.is_logged_in && is_held(&self.world.state()) {
            self.flow(|flow| flow.running = true);
            let free = |state: &State| state.flows[self.wire.id].doom.is_some() || !is_held(state);
            self.world.until(free).await;
            self.flow(|flow| (flow.running, flow.idle_since) = (false, self.clock.now()));
        }
        self.flow(|flow| flow.doom)
            .map_or(Ok(()), |cause| Err(End::Died(cause)))
    }

    pub(super) async fn send(&mut self, bytes: &[u8]) {
        self.wire.send(bytes).await;
    }

    /// Runs a caller's statement. Like a real server, it does not notice meanwhile if the host
    /// closes its socket.
    pub(super) async fn run(&mut self, query: Query) -> Result<Result<Option<Row>, Refused>, End> {
        let statement = self.note_statement(query.request());
        let result = match query {
            Query::Select { takes, .. } => self.work_for(takes).await,
            Query::Insert { request, .. } => Ok(self.insert(request)),
            Query::Lock { row, .. } => self.lock(row).await,
            Query::Call {
                request,
                procedure,
                takes,
            } => match self.enter(request, procedure) {
                Ok(()) => self.work_for(takes).await,
                refused => Ok(refused),
            },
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
        let row = match query {
            Query::Select { request, bytes, .. } => Some(Row {
                request,
                tenant: self.tenant(),
                bytes,
                shape: self.shape(),
            }),
            _ => None,
        };
        Ok(result?.map(|()| row))
    }

    async fn work_for(&mut self, time: Duration) -> Result<Result<(), Refused>, End> {
        if time.is_zero() {
            return Ok(Ok(()));
        }
        let work = tokio::time::sleep(time);
        self.work(work.map(Ok)).await
    }

    /// Shows as running until `work` ends, or something stops it.
    async fn work(
        &self,
        work: impl Future<Output = Result<(), Refused>>,
    ) -> Result<Result<(), Refused>, End> {
        self.flow(|flow| (flow.running, flow.cancelled) = (true, false));
        let interruption = |state: &mut State| match state.flows[self.wire.id] {
            Flow {
                doom: Some(cause), ..
            } => Some(Err(End::Died(cause))),
            Flow { cancelled, .. } => cancelled.then_some(Ok(Err(Refused::Cancelled))),
        };
        let result = tokio::select! {
            biased;
            result = watch(&self.world, self.wire.id, interruption) => result,
            result = work => Ok(result),
        };
        self.flow(|flow| (flow.running, flow.idle_since) = (false, self.clock.now()));
        result
    }

    /// Both procedures begin with a commit.
    fn enter(&mut self, request: RequestId, procedure: Procedure) -> Result<(), Refused> {
        self.commit()?;
        let owner = Some(self.note_leftover(request));
        self.transaction = Some(Transaction {
            owner,
            ..Transaction::default()
        });
        match procedure {
            Procedure::Begins => self.insert(request),
            Procedure::Commits => Ok(()),
        }
    }

    fn insert(&mut self, request: RequestId) -> Result<(), Refused> {
        if self.is_read_only() {
            return Err(Refused::ReadOnly);
        }
        match &mut self.transaction {
            Some(transaction) => transaction.rows.push(request),
            None => self.store(&[request])?,
        }
        Ok(())
    }

    pub(super) fn begin(&mut self) {
        self.transaction.get_or_insert_default();
    }

    pub(super) fn commit(&mut self) -> Result<(), Refused> {
        let stored = self.store(self.transaction.as_ref().map_or(&[], |it| &it.rows));
        self.roll_back();
        stored
    }

    pub(super) fn roll_back(&mut self) {
        let owner = self.transaction.take().and_then(|t| t.owner);
        self.note_cleared(owner);
        self.unlock();
    }

    /// Sets or releases the transaction's savepoint, and says whether it had one.
    pub(super) fn set_savepoint(&mut self, is_set: bool) -> bool {
        let transaction = self.transaction.as_mut();
        transaction.is_some_and(|it| std::mem::replace(&mut it.has_savepoint, is_set))
    }

    pub(super) fn clear_tenant(&mut self) {
        let owner = self.tenant.take();
        self.note_cleared(owner);
    }

    /// The servers replicate without lag, so they share one table.
    fn store(&self, rows: &[RequestId]) -> Result<(), Refused> {
        for &request in rows {
            *self.world.records.lock().stored.entry(request).or_default() += 1;
        }
        match self.world.state().is(self.server, FaultKind::CommitError) && !rows.is_empty() {
            true => Err(Refused::CommitFailed),
            false => Ok(()),
        }
    }

    pub(super) fn key(&self) -> SessionKey {
        let (id, connection) = (self.id, self.wire.id);
        SessionKey { id, connection }
    }

    fn tenant(&self) -> Option<RequestId> {
        self.tenant.map(|owner| owner.request)
    }

    pub(super) fn in_transaction(&self) -> bool {
        self.transaction.is_some()
    }

    pub(super) fn is_read_only(&self) -> bool {
        let state = self.world.state();
        state.primary != self.server && !state.settings.cluster
    }

    pub(super) fn wait_timeout(&self) -> Option<Duration> {
        self.world.state().settings.wait_timeout
    }

    pub(super) fn flavour(&self) -> Flavour {
        self.world.state().settings.flavour
    }

    pub(super) fn is_cluster_node(&self) -> bool {
        self.world.state().is_galera
    }

    pub(super) fn is_ready(&self) -> bool {
        !self.world.state().is(self.server, FaultKind::NotReady)
    }

    pub(super) fn has_pooler(&self) -> bool {
        self.world.state().has_pooler
    }

    pub(super) fn shape(&self) -> usize {
        self.world.state().shape
    }

    /// The time on the server's clock.
    pub(super) fn second(&self) -> u64 {
        FIRST_SECOND + self.clock.now().as_secs()
    }

    fn note_statement(&mut self, request: RequestId) -> usize {
        let action = self.world.records.lock().requests[request].action;
        let unowned = self.transaction.as_ref().is_some_and(|t| t.owner.is_none());
        let claim = (unowned && action.transacts()).then(|| self.note_leftover(request));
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

/// Waits until `look` finds something. It is asked again whenever the flow `id` is woken.
async fn watch<T>(world: &World, id: ConnectionId, look: impl Fn(&mut State) -> Option<T>) -> T {
    poll_fn(|cx| {
        let state = &mut *world.state();
        state.flows[id].server_task = Some(cx.waker().clone());
        look(state).map_or(Poll::Pending, Poll::Ready)
    })
    .await
}
