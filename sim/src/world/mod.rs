//! The simulated world: turmoil hosts for the servers and the applications, and the loop that
//! steps them through a scenario's faults.

#[cfg(all(test, feature = "real"))]
mod conformance;
mod mysql;
mod panics;
mod postgres;
mod session;
mod state;
mod wire;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, UNIX_EPOCH};

use tokio::task::spawn_local;
use turmoil::Sim;

use self::session::Session;
use self::state::World;
use self::wire::{Interface, ServerEnd};
use crate::records::{Clock, FaultSpan, Records, Time};
use crate::scenario::{FaultKind, Profile, Scenario};
use crate::workload::{self, Host};

/// Segments that a connection may have unread. turmoil panics past as many unaccepted dials.
const TCP_CAPACITY: usize = 1 << 16;

/// Runs a validated scenario. The same arguments always give the same records.
pub(crate) fn simulate(scenario: &Scenario, profile: Profile) -> Records {
    let world = World::new(scenario);
    let scenario = Rc::new(scenario.clone());
    let (records, panics) = panics::capture(|| {
        let mut run = Run::new(&scenario, profile, &world);
        run.finish();
        // Before the hosts are torn down, which would close whatever the pools had left open.
        let mut records = world.records.lock().clone();
        records.ended = run.now;
        records
    });
    let records = records.unwrap_or_else(|| world.records.lock().clone());
    Records { panics, ..records }
}

struct Run<'a> {
    sim: Sim<'a>,
    scenario: &'a Scenario,
    world: &'a World,
    now: Time,
    /// Coming changes, each with its fault's index. The value is the index of the fault's record.
    agenda: BTreeMap<(Time, Change, usize), usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Change {
    Heal,
    Begin,
}

impl<'a> Run<'a> {
    fn new(scenario: &'a Rc<Scenario>, profile: Profile, world: &'a World) -> Self {
        let network = &scenario.network;
        let mut builder = turmoil::Builder::new();
        if profile == Profile::Mysql {
            builder.enable_tokio_io();
        }
        let mut sim = builder
            .rng_seed(scenario.seed.into())
            .epoch(UNIX_EPOCH)
            // The workload bounds its own waits.
            .simulation_duration(Duration::MAX)
            // No packet takes less than a tick, so that effects never come before their causes.
            .tick_duration(network.latency)
            .min_message_latency(network.latency)
            .max_message_latency(network.latency + network.jitter)
            .tcp_capacity(TCP_CAPACITY)
            .build();
        for server in 0..scenario.servers() {
            sim.host(server_name(server), move || {
                serve(world.clone(), profile, server)
            });
        }
        for host in 0..scenario.hosts {
            let application = apply(Rc::clone(scenario), world.clone(), profile, host);
            sim.client(host_name(host), application);
        }
        let faults = scenario.faults.iter().enumerate();
        let agenda = faults.map(|(index, fault)| ((fault.at, Change::Begin, index), 0));
        Self {
            sim,
            scenario,
            world,
            now: Time::ZERO,
            agenda: agenda.collect(),
        }
    }

    fn finish(&mut self) {
        loop {
            let step = self.change_faults();
            self.world.tick();
            let finished = self.sim.step().expect("a simulated host failed");
            self.now += step;
            if finished {
                return;
            }
        }
    }

    /// Begins and heals the faults that are due, and returns how long the next step lasts.
    fn change_faults(&mut self) -> Duration {
        let tick = self.scenario.network.latency;
        while let Some(next) = self.agenda.first_entry()
            && next.key().0 <= self.now
        {
            let ((_, change, index), span) = next.remove_entry();
            let fault = &self.scenario.faults[index];
            if change == Change::Heal {
                self.world.heal(index);
                self.world.records.lock().faults[span].healed = self.now + fault.aftermath();
            } else {
                self.world.begin(index, fault, self.now);
                let spans = &mut self.world.records.lock().faults;
                self.agenda
                    .insert((fault.until(), Change::Heal, index), spans.len());
                spans.push(FaultSpan {
                    fault: fault.clone(),
                    began: self.now,
                    healed: self.now,
                });
            }
            match fault.kind {
                FaultKind::Latency => self.set_latencies(),
                FaultKind::Freeze if change == Change::Begin => {
                    let length = fault.until().saturating_sub(self.now).max(tick);
                    self.world.freeze(length);
                    return length;
                }
                _ => {}
            }
        }
        tick
    }

    fn set_latencies(&self) {
        let network = &self.scenario.network;
        for host in 0..self.scenario.hosts {
            let latency = network.latency + self.world.state().extra_latency(host);
            for server in 0..self.scenario.servers() {
                let (from, to) = (host_name(host), server_name(server));
                self.sim.set_link_latency(&*from, &*to, latency);
                self.sim
                    .set_link_max_message_latency(from, to, latency + network.jitter);
            }
        }
    }
}

/// A server's host.
async fn serve(world: World, profile: Profile, server: usize) -> turmoil::Result {
    let clock = start_host(&world);
    loop {
        world.until(|state| state.listens(server)).await;
        let listener = wire::listen().await?;
        loop {
            let (stream, _) = tokio::select! {
                biased;
                () = world.until(|state| !state.listens(server)) => break,
                accepted = listener.accept() => accepted?,
            };
            let world = world.clone();
            spawn_local(async move {
                if let Ok(wire) = ServerEnd::new(stream, world.clone()).await {
                    let session = Session::new(wire, world, clock, (server, profile));
                    match profile {
                        Profile::Postgres => postgres::serve(session).await,
                        Profile::Mysql => mysql::serve(session).await,
                    }
                }
            });
        }
    }
}

/// An application's host.
async fn apply(
    scenario: Rc<Scenario>,
    world: World,
    profile: Profile,
    index: usize,
) -> turmoil::Result {
    let clock = start_host(&world);
    let host = Host::new(index, clock, scenario, profile, world.records.clone());
    let interface = Interface {
        world,
        host: index,
        clock,
    };
    match profile {
        Profile::Postgres => workload::run(postgres::pool(&host, interface), host).await,
        Profile::Mysql => workload::run(mysql::pool(&host, interface), host).await,
    }
    Ok(())
}

/// Starts a host's clock, and a task that moves it on over each freeze.
///
/// turmoil cannot pause a host, so a freeze is one long step in which every clock jumps. The
/// application has run no timer when it ends, and the server has ended the sessions that were due.
fn start_host(world: &World) -> Clock {
    let world = world.clone();
    spawn_local(async move {
        for done in 0.. {
            world.until(|state| state.freezes.len() > done).await;
            let length = world.state().freezes[done];
            tokio::time::advance(length).await;
        }
    });
    Clock::start()
}

fn server_name(server: usize) -> String {
    format!("db{}", server + 1)
}

fn host_name(host: usize) -> String {
    format!("app{}", host + 1)
}
