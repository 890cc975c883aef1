//! Stages a scenario's faults with a real server and its relays.

use std::collections::BTreeMap;

use itertools::Itertools;
use millpond_testkit::{Fault as Traffic, Kind, Relay, Server};

use crate::records::{Clock, FaultSpan, Time};
use crate::scenario::{Fault, FaultKind, Scenario};

pub(super) struct Director<'a> {
    server: &'a Server,
    pub(super) relays: &'a [Relay],
    pub(super) clock: Clock,
    /// When each connection was lost for good, by its host and its index in that host's relay.
    pub(super) dropped: BTreeMap<(usize, usize), Time>,
}

impl<'a> Director<'a> {
    pub(super) fn new(server: &'a Server, relays: &'a [Relay], clock: Clock) -> Self {
        Self {
            server,
            relays,
            clock,
            dropped: BTreeMap::new(),
        }
    }

    /// Returns once the last fault has healed. A real server may take longer than it is told to.
    pub(super) async fn stage(&mut self, scenario: &Scenario) -> Vec<FaultSpan> {
        let mut spans = Vec::new();
        for fault in scenario.faults.iter().sorted_by_key(|fault| fault.at) {
            let (mut began, mut healed) = (fault.at, fault.until());
            // The hosts do these themselves.
            if !fault.kind.is_deliberate()
                && fault.kind != FaultKind::Freeze
                && fault.hook.is_none()
            {
                self.clock.sleep_until(fault.at).await;
                began = self.clock.now();
                self.begin(fault).await;
                self.clock.sleep_until(fault.until()).await;
                self.heal(fault).await;
                healed = self.clock.now() + 2 * fault.aftermath();
            }
            spans.push(FaultSpan {
                fault: fault.clone(),
                began,
                healed,
            });
        }
        spans
    }

    async fn begin(&mut self, fault: &Fault) {
        let delay = fault.delay.unwrap_or_default();
        match fault.kind {
            FaultKind::Partition if fault.blocks.is_some() => self.set(fault, Traffic::HoldReplies),
            FaultKind::Partition => self.set(fault, Traffic::Hold),
            FaultKind::DropConnections => self.drop_connections(fault),
            // The relay delays only replies.
            FaultKind::Latency => self.set(fault, Traffic::Delay(2 * delay)),
            FaultKind::SlowHandshake => self.set_future(Traffic::SlowStart(delay)),
            FaultKind::SilentHandshake => self.set_future(Traffic::Swallow),
            // Oracle's takes seconds to stop and answers pings meanwhile. The scenario's stops at once.
            FaultKind::Restart if self.server.kind() == Kind::Mysql => {
                self.set(fault, Traffic::Hold);
                self.server.stop().await;
                self.set(fault, Traffic::None);
            }
            FaultKind::Restart => self.server.stop().await,
            FaultKind::Crash => self.server.kill().await,
            FaultKind::KillSessions => {
                let admin = self.server.admin();
                let oldest_first = admin.sessions().await.into_iter().map(|s| s.id).sorted();
                for session in oldest_first.take(fault.sessions.unwrap_or(usize::MAX)) {
                    admin.kill_session(session).await;
                }
            }
            FaultKind::Migration => {
                let column = fault.at.as_millis();
                let widen = format!("ALTER TABLE sim_shape ADD COLUMN at_{column} bigint");
                self.server.admin().execute_as_owner(&widen).await;
            }
            kind => unreachable!("`obstacle` rules out {kind}"),
        }
    }

    async fn heal(&self, fault: &Fault) {
        match fault.kind {
            FaultKind::Restart | FaultKind::Crash => self.server.start_again().await,
            FaultKind::SlowHandshake | FaultKind::SilentHandshake => self.set_future(Traffic::None),
            _ => self.set(fault, Traffic::None),
        }
    }

    fn drop_connections(&mut self, fault: &Fault) {
        for (host, relay) in hit_by(fault, self.relays) {
            relay.future(Traffic::Hold);
            for (index, link) in relay
                .links()
                .iter()
                .enumerate()
                .filter(|(_, link)| link.is_open())
            {
                link.set(Traffic::Swallow);
                self.dropped
                    .entry((host, index))
                    .or_insert(self.clock.now());
            }
        }
    }

    /// Applies to every connection of the hosts that `fault` hits, but for those lost for good.
    fn set(&self, fault: &Fault, traffic: Traffic) {
        for (host, relay) in hit_by(fault, self.relays) {
            relay.future(traffic);
            for (index, link) in relay.links().iter().enumerate() {
                if !self.dropped.contains_key(&(host, index)) {
                    link.set(traffic);
                }
            }
        }
    }

    fn set_future(&self, traffic: Traffic) {
        self.relays.iter().for_each(|relay| relay.future(traffic));
    }
}

/// The relays of the hosts that `fault` hits, each with its host.
fn hit_by<'a>(fault: &Fault, relays: &'a [Relay]) -> impl Iterator<Item = (usize, &'a Relay)> {
    let relays = relays.iter().enumerate();
    relays.filter(|&(host, _)| fault.hits(host))
}
