//! What this process holds, as the kernel and the allocator see it rather than the pool.

use std::alloc::System;
use std::collections::HashSet;
use std::time::Duration;

use procfs::process::{FDInfo, FDTarget, Process};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use tokio::runtime::Handle;
use tokio::time::sleep;

use super::report;
use crate::protocol::{Event, Usage};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

#[derive(PartialEq, Eq, Hash)]
pub(super) enum Connection {
    /// By inode, because each runtime holds a copy of tokio's signal socket.
    Socket(u64),
    /// Each SQLite connection opens the log. Its descriptor of the database may outlive it.
    Log(i32),
}

pub(super) struct Meter {
    process: Process,
    /// The runtime's own sockets.
    inherited: HashSet<Connection>,
}

impl Meter {
    pub(super) fn new() -> Self {
        let mut meter = Self {
            process: Process::myself().expect("the soak needs Linux's /proc"),
            inherited: HashSet::new(),
        };
        meter.inherited = meter.connections();
        meter
    }

    /// Reports each new peak of connections, and the usage about four times a second.
    pub(super) async fn watch(&self, bound: usize) {
        let mut peak = 0;
        loop {
            for _ in 0..10 {
                let first = self.connections();
                if first.len() > peak {
                    // A scan takes time. Only what two scans both find was open all at once.
                    let open = first.intersection(&self.connections()).count();
                    peak = peak.max(open);
                    report(Event::Peak { open: peak, bound });
                }
                sleep(Duration::from_millis(25)).await;
            }
            // An outage empties the pool, and its refilling would then look like growth.
            if 4 * self.connections().len() >= 3 * peak {
                report(Event::Usage(self.usage()));
            }
        }
    }

    pub(super) fn connections(&self) -> HashSet<Connection> {
        let connection = |info: FDInfo| match info.target {
            FDTarget::Socket(inode) => Some(Connection::Socket(inode)),
            FDTarget::Path(path) if path.to_string_lossy().ends_with("-wal") => {
                Some(Connection::Log(info.fd))
            }
            _ => None,
        };
        let connections = self.descriptors().filter_map(connection);
        connections
            .filter(|connection| !self.inherited.contains(connection))
            .collect()
    }

    pub(super) fn usage(&self) -> Usage {
        let status = self.process.status().expect("read the process's status");
        let heap = HEAP.stats();
        Usage {
            heap_kib: heap.bytes_allocated.saturating_sub(heap.bytes_deallocated) / 1024,
            resident_kib: status.rssanon.expect("the kernel reports RssAnon") as usize,
            tasks: Handle::current().metrics().num_alive_tasks(),
            threads: status.threads as usize,
            descriptors: self.descriptors().count(),
        }
    }

    fn descriptors(&self) -> impl Iterator<Item = FDInfo> {
        self.process.fd().expect("list the descriptors").flatten()
    }
}
