//! The faults. Each has healed when its function returns.

use std::time::Duration;

use fastrand::Rng;
use millpond_testkit::{Fault as Traffic, PATIENCE, Relay, Server};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::ledger::Ledger;
use crate::protocol::{Job, Order};
use crate::site::Site;
use crate::supervisor::Worker;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Fault {
    RetireAll,
    Server(ServerFault),
    /// Another program holds SQLite's write lock.
    OutsideWriter,
    /// Another program holds a snapshot, so the log cannot start over.
    OutsideReader,
    /// Another process works on the file through a pool of its own, and is killed in mid-flight.
    KilledNeighbour,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum ServerFault {
    Restart,
    Kill,
    KillSessions,
    Freeze,
    ClosePort,
    /// Existing connections go silent for good; new ones pass.
    Swallow,
    /// All traffic suffers this for a while.
    Network(Traffic),
}

impl Fault {
    /// The harshest first, which is all that a short run gets to.
    pub(crate) fn all_for(site: &Site) -> Vec<Self> {
        use ServerFault::*;
        let mut faults = match site {
            Site::File(_) => vec![
                Self::KilledNeighbour,
                Self::OutsideWriter,
                Self::OutsideReader,
            ],
            Site::Server(..) => [
                Network(Traffic::CutReplyTo("COMMIT")),
                Kill,
                Swallow,
                Restart,
                KillSessions,
                Freeze,
                ClosePort,
                Network(Traffic::Cut),
                Network(Traffic::Hold),
                Network(Traffic::HoldReplies),
                Network(Traffic::Delay(Duration::from_millis(30))),
                Network(Traffic::Fragment(7)),
            ]
            .map(Self::Server)
            .to_vec(),
        };
        faults.push(Self::RetireAll);
        faults
    }

    /// Returns a neighbour's ledger, if there was one.
    pub(crate) async fn inject(
        self,
        site: &Site,
        worker: &mut Worker,
        neighbour: &Job,
        rng: &mut Rng,
    ) -> Option<Ledger> {
        // Most are brief, and some outlast `connect_timeout` and `outage_grace`.
        let length = Duration::from_secs_f64(0.3 + 7. * rng.f64().powi(3));
        match (self, site) {
            (Self::RetireAll, _) => worker.order(Order::RetireAll).await,
            (Self::Server(fault), Site::Server(server, relay)) => {
                fault.inject(server, relay, length).await;
            }
            (Self::Server(_), Site::File(_)) => unreachable!("a file has no server"),
            (Self::OutsideWriter, _) => hold(site, "BEGIN IMMEDIATE", length).await,
            (Self::OutsideReader, _) => {
                hold(site, "BEGIN; SELECT count(*) FROM accounts", length).await;
            }
            (Self::KilledNeighbour, _) => {
                let neighbour = Worker::start(neighbour);
                sleep(length).await;
                return Some(neighbour.kill().await);
            }
        }
        None
    }
}

impl ServerFault {
    async fn inject(self, server: &Server, relay: &Relay, length: Duration) {
        match self {
            Self::Restart => server.restart().await,
            Self::Kill => {
                server.kill().await;
                sleep(length).await;
                server.start_again().await;
            }
            Self::KillSessions => server.admin().kill_sessions().await,
            Self::Freeze => {
                server.freeze();
                sleep(length).await;
                server.thaw();
            }
            Self::ClosePort => {
                relay.refuse();
                relay.existing(Traffic::Cut);
                sleep(length).await;
                relay.listen();
            }
            Self::Swallow => {
                let links = relay.links();
                links.iter().for_each(|link| link.set(Traffic::Swallow));
                sleep(length + Duration::from_secs(3)).await;
                // As the server's keepalive would in the end, so that it lets go of their locks.
                links.iter().for_each(|link| link.set(Traffic::Cut));
            }
            Self::Network(traffic) => {
                relay.all(traffic);
                sleep(length).await;
                relay.all(Traffic::None);
            }
        }
    }
}

async fn hold(site: &Site, begin: &'static str, length: Duration) {
    let connection = site.open_file();
    let holding = spawn_blocking(move || {
        connection.busy_timeout(PATIENCE)?;
        connection.execute_batch(begin)?;
        std::thread::sleep(length);
        connection.execute_batch("ROLLBACK")
    });
    let outcome = holding.await.expect("the holder does not panic");
    outcome.expect("the pool lets another program have its turn");
}
