//! What one session can see of the others, and do to them.

use std::task::Waker;

use super::Session;
use crate::records::{Cause, ConnectionId, Errand};
use crate::scenario::FaultKind;
use crate::world::state::{Flow, SessionId};

/// What tells a session from any other that its server has ever had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::world) struct SessionKey {
    pub(in crate::world) id: SessionId,
    /// Stands for what a real server has to go by: a secret, or a start time.
    pub(in crate::world) connection: ConnectionId,
}

/// What a server says of itself.
pub(in crate::world) struct Identity {
    pub(in crate::world) index: usize,
    /// It is another server behind the same address.
    pub(in crate::world) is_twin: bool,
    /// When it started: on a clock that compares with a [`SessionKey`]'s connection, and in seconds.
    pub(in crate::world) started: ConnectionId,
    pub(in crate::world) second: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::world) enum Sight {
    Absent,
    /// It exists, but this account may neither see nor kill it.
    Hidden,
    Idle,
    Running,
}

impl Session {
    /// The pool has shown that this is none of its spare connections.
    pub(in crate::world) fn keep(&mut self) {
        self.is_kept = true;
    }

    fn is_elsewhere(&self) -> bool {
        self.is_balanced && !self.is_kept
    }

    pub(in crate::world) fn identity(&self) -> Identity {
        let server = &self.world.state().servers[self.server];
        Identity {
            index: self.server,
            is_twin: self.is_elsewhere(),
            started: server.started,
            second: server.second,
        }
    }

    /// The key of the session that has this number now. If there is none, it fits no session.
    pub(in crate::world) fn find(&self, id: SessionId) -> SessionKey {
        let sessions = &self.world.state().servers[self.server].sessions;
        let connection = sessions.get(&id).copied().unwrap_or(ConnectionId::MAX);
        SessionKey { id, connection }
    }

    pub(in crate::world) fn note_inquiry(&self) {
        self.note_errand(Errand::Inquiry);
    }

    pub(in crate::world) fn look(&self, id: SessionId) -> Sight {
        self.note_inquiry();
        if self.is_elsewhere() {
            return [Sight::Idle, Sight::Absent][id as usize % 2];
        }
        let hides = self
            .world
            .state()
            .is(self.server, FaultKind::HiddenSessions);
        match self.reach(self.find(id), |flow| flow.running) {
            None => Sight::Absent,
            Some(false) => Sight::Idle,
            Some(true) if hides => Sight::Hidden,
            Some(true) => Sight::Running,
        }
    }

    /// Ends another session if it may, and says how it found it.
    pub(in crate::world) fn kill(&self, other: SessionKey) -> Sight {
        assert!(
            !self.is_elsewhere(),
            "the pool killed a stranger's session on another server"
        );
        let sight = self.look(other.id);
        self.note_errand(Errand::Cancel);
        if sight != Sight::Hidden {
            self.reach(other, |flow| {
                flow.cancelled = flow.running;
                flow.doom.get_or_insert(Cause::Killed);
            });
        }
        sight
    }

    /// Stops whatever another session is running.
    pub(in crate::world) fn cancel(&self, other: SessionKey) {
        self.note_errand(Errand::Cancel);
        if !self.is_elsewhere() {
            self.reach(other, |flow| flow.cancelled = flow.running);
        }
    }

    fn note_errand(&self, errand: Errand) {
        if !self.is_kept {
            self.note(|record| record.errand = record.errand.max(Some(errand)));
        }
    }

    fn reach<T>(&self, other: SessionKey, act: impl FnOnce(&mut Flow) -> T) -> Option<T> {
        (self.find(other.id) == other && other.connection != ConnectionId::MAX).then_some(())?;
        let flow = &mut self.world.state().flows[other.connection];
        let result = act(flow);
        // Not the host's task: the pool counts its wake-ups as signs of life.
        flow.server_task.take().into_iter().for_each(Waker::wake);
        Some(result)
    }
}
