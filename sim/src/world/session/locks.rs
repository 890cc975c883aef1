//! Row locks, their waits and their deadlocks.

use std::task::Waker;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::{End, Refused, Session, watch};
use crate::records::ConnectionId;
use crate::scenario::Profile;
use crate::workload::LOCK_TIMEOUT;
use crate::world::state::State;

impl Session {
    pub(super) async fn lock(&self, row: usize) -> Result<Result<(), Refused>, End> {
        if self.is_read_only() {
            return Ok(Err(Refused::ReadOnly));
        }
        let id = self.wire.id;
        self.flow(|flow| flow.wants = Some(row));
        let granted = watch(&self.world, id, |state| {
            let is_free = state.blocker(id).is_none();
            is_free.then(|| state.flows[id].locks.push(row))
        });
        // Each looks for a deadlock once, and makes the one who looks the victim.
        let deadlocked = async {
            if self.profile == Profile::Postgres {
                sleep(Duration::from_secs(1)).await;
            }
            let state = self.world.state();
            state.blocker(id).and_then(|other| state.blocker(other)) == Some(id)
        };
        let wait = async {
            tokio::select! {
                biased;
                () = granted => Ok(()),
                true = deadlocked => Err(Refused::Deadlock),
            }
        };
        let bounded = async {
            timeout(LOCK_TIMEOUT, wait)
                .await
                .unwrap_or(Err(Refused::LockTimeout))
        };
        let result = self.work(bounded).await;
        self.flow(|flow| flow.wants = None);
        result
    }

    pub(in crate::world) fn unlock(&self) {
        let flows = &mut self.world.state().flows;
        if !std::mem::take(&mut flows[self.wire.id].locks).is_empty() {
            let waiting = flows.iter_mut().filter(|flow| flow.wants.is_some());
            waiting
                .filter_map(|flow| flow.server_task.take())
                .for_each(Waker::wake);
        }
    }
}

impl State {
    /// The session that holds the row which this one waits for.
    fn blocker(&self, id: ConnectionId) -> Option<ConnectionId> {
        let row = self.flows[id].wants?;
        let mut sessions = self.servers[self.flows[id].server]
            .sessions
            .values()
            .copied();
        sessions.find(|&other| other != id && self.flows[other].locks.contains(&row))
    }
}
