//! The same scenarios against a throwaway real server, to show that the model tells the truth.
//!
//! Each application host is a thread with a relay of its own. The callers and the audit are the
//! simulation's. The relays and the server's table stand in for the model's records.

mod director;
mod links;

use std::rc::Rc;
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};
use itertools::Itertools;
use millpond_testkit::{Kind, Relay, Server};
use tokio::runtime::Builder;
use tokio::task::{LocalSet, spawn_local};

use self::director::Director;
use crate::Run;
use crate::records::{Clock, Records, SharedRecords};
use crate::scenario::{Direction, Fault, FaultKind, Profile, Scenario};
use crate::workload::{self, Host, LOCK_TIMEOUT};

const LONGEST_RUN: Duration = Duration::from_secs(10 * 60);

/// How late a thread may be on a busy machine.
const IMPRECISION: Duration = Duration::from_millis(250);

/// Why a scenario cannot run against a real server, if it cannot.
pub fn obstacle(scenario: &Scenario, server: Profile) -> Option<String> {
    let staged = scenario.faults.iter().filter(|f| !f.kind.is_deliberate());
    let mut in_turn = staged.sorted_by_key(|fault| fault.at).tuple_windows();
    if !scenario.profiles().contains(&server) {
        Some(format!("it is not for {server}"))
    } else if let Some(fault) = scenario.faults.iter().find(|fault| !can_stage(fault)) {
        Some(format!("only the simulation has this fault: {fault}"))
    } else if scenario.servers() > 1 {
        Some("only the simulation has a second server".to_owned())
    } else if in_turn.any(|(earlier, later): (&Fault, &Fault)| later.at < earlier.until()) {
        Some("its faults overlap".to_owned())
    } else if scenario.duration > LONGEST_RUN {
        Some("it would take over 10 minutes".to_owned())
    } else {
        None
    }
}

fn can_stage(fault: &Fault) -> bool {
    use FaultKind::*;
    let is_the_hosts = fault.kind.is_deliberate() || fault.kind == Freeze || fault.hook.is_some();
    is_the_hosts
        || match fault.kind {
            Partition => fault.blocks != Some(Direction::Requests),
            DropConnections | Latency | Restart | Crash | KillSessions | SlowHandshake
            | SilentHandshake | Migration => true,
            _ => false,
        }
}

/// Runs a scenario that has no [`obstacle`], in real time.
pub fn run(name: String, scenario: Scenario, profile: Profile) -> Result<Run> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let records = runtime.block_on(observe(&scenario, profile))?;
    Ok(Run::judge(name, scenario, profile, records))
}

async fn observe(scenario: &Scenario, profile: Profile) -> Result<Records> {
    let server = start_server(scenario, profile).await;
    let admin = server.admin();
    for statement in match profile {
        Profile::Postgres => workload::postgres::SCHEMA,
        Profile::Mysql => workload::mysql::SCHEMA,
    } {
        admin.execute_as_owner(statement).await;
    }
    let relays: Vec<_> = (0..scenario.hosts)
        .map(|_| Relay::to(server.addr()))
        .collect();
    let (records, clock) = (SharedRecords::default(), Clock::start());

    let hosts = relays.iter().enumerate().map(|(index, relay)| {
        let url = server.account().url_via(relay.addr());
        let (scenario, records) = (scenario.clone(), records.clone());
        thread::spawn(move || {
            apply(
                Host::new(index, clock, Rc::new(scenario), profile, records),
                profile,
                &url,
            )
        })
    });
    let hosts: Vec<_> = hosts.collect();
    let mut director = Director::new(&server, &relays, clock);
    let faults = director.stage(scenario).await;
    for host in hosts {
        host.join()
            .map_err(|_| anyhow!("an application host panicked"))??;
    }

    let mut records = std::mem::take(&mut *records.lock());
    let rows = admin.ints("SELECT request FROM sim_rows").await;
    records.stored = rows
        .into_iter()
        .map(|request| request as usize)
        .counts()
        .into_iter()
        .collect();
    tokio::time::sleep(IMPRECISION).await;
    let sessions_left = admin.sessions().await.len();
    (records.faults, records.ended, records.imprecision) = (faults, clock.now(), IMPRECISION);
    records.connections = links::connections(scenario, &records, &director, sessions_left);
    Ok(records)
}

async fn start_server(scenario: &Scenario, profile: Profile) -> Server {
    let (kind, idle, lock, unit) = match profile {
        Profile::Postgres => (Kind::Postgres, "idle_session_timeout", "lock_timeout", "s"),
        Profile::Mysql => (Kind::Mysql, "wait_timeout", "innodb_lock_wait_timeout", ""),
    };
    let seconds = |limit: Duration| format!("{}{unit}", limit.as_secs());
    let mut server = Server::builder(kind).option(lock, seconds(LOCK_TIMEOUT));
    if let Some(limit) = scenario.server.wait_timeout {
        server = server.option(idle, seconds(limit));
    }
    server.start().await
}

/// An application host's thread.
fn apply(host: Host, profile: Profile, url: &str) -> Result<()> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    LocalSet::new().block_on(&runtime, async {
        let freezes = host
            .scenario
            .faults
            .iter()
            .filter(|f| f.kind == FaultKind::Freeze);
        for freeze in freezes.cloned() {
            spawn_local(async move {
                host.clock.sleep_until(freeze.at).await;
                // Blocking the host's only thread is the freeze.
                thread::sleep(freeze.until().saturating_sub(host.clock.now()));
            });
        }
        // The relay has to read the goodbyes, so there is no TLS.
        match profile {
            Profile::Postgres => {
                let builder = millpond_postgres::Pool::builder(format!("{url}?sslmode=disable"));
                workload::run(workload::postgres::pool(builder, &host)?, host).await;
            }
            Profile::Mysql => {
                let builder = millpond_mysql::Pool::builder(format!("{url}?ssl-mode=DISABLED"));
                workload::run(workload::mysql::pool(builder, &host)?, host).await;
            }
        }
        Ok(())
    })
}
