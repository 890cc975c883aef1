//! A model or a real server, each on a TCP port, and what an administrator does to it.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use millpond_testkit::{Account, Kind, Server};
use tokio::io::copy_bidirectional;
use tokio::task::spawn_local;

use crate::records::{Outcome, Request, Time};
use crate::scenario::{Action, Flavour, Profile, Scenario};
use crate::workload::{self, LOCK_TIMEOUT};
use crate::world::state::World;
use crate::world::wire::Interface;
use crate::world::{serve, server_name, start_host};

pub(super) enum Subject {
    Model {
        world: World,
        account: Account,
        _running: Sender<()>,
    },
    Real(Box<Server>),
}

impl Subject {
    /// A model, and a real server of its flavour.
    pub(super) async fn pair(profile: Profile) -> (Self, Self) {
        let seconds = LOCK_TIMEOUT.as_secs();
        let (server, schema) = match profile {
            Profile::Postgres => (
                Server::builder(Kind::Postgres).option("lock_timeout", 1000 * seconds),
                workload::postgres::SCHEMA,
            ),
            Profile::Mysql => (
                // The model has one character set. With two, the pool repairs each reset.
                Server::builder(Kind::Mysql)
                    .option("character_set_server", "utf8mb4")
                    .option("innodb_lock_wait_timeout", seconds),
                workload::mysql::SCHEMA,
            ),
        };
        let server = server.start().await;
        let admin = server.admin();
        for statement in schema {
            admin.execute_as_owner(statement).await;
        }
        (Self::model_of(&server, profile), Self::Real(server.into()))
    }

    fn model_of(server: &Server, profile: Profile) -> Self {
        let mut scenario: Scenario = toml::from_str("duration = '1s'").unwrap();
        if !server.is_mariadb() {
            scenario.server.flavour = Flavour::Mysql;
        }
        let world = World::new(&scenario);
        // The model looks up the request that each statement names.
        let request = Request {
            host: 0,
            action: Action::Lease,
            audit: false,
            takes: Duration::ZERO,
            bytes: 0,
            holds: Duration::ZERO,
            began: Time::ZERO,
            leased: None,
            overdue: None,
            released: None,
            ended: Time::ZERO,
            outcome: Outcome::Ok,
            error: String::new(),
        };
        world.records.lock().requests = vec![request; 10];
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let account = Account {
            addr: listener.local_addr().unwrap(),
            password: world.state().password(),
            ..server.account()
        };
        Self::Model {
            _running: run_in_real_time(world.clone(), profile, listener),
            world,
            account,
        }
    }

    pub(super) fn account(&self) -> Account {
        match self {
            Self::Model { account, .. } => account.clone(),
            Self::Real(server) => server.account(),
        }
    }

    pub(super) async fn add_column(&self, name: &str) {
        let sql = format!("ALTER TABLE sim_shape ADD COLUMN {name} bigint");
        match self {
            Self::Model { world, .. } => begin(world, "migration"),
            Self::Real(server) => server.admin().execute_as_owner(&sql).await,
        }
    }

    pub(super) async fn kill_sessions(&self) {
        match self {
            Self::Model { world, .. } => begin(world, "kill_sessions"),
            Self::Real(server) => server.admin().kill_sessions().await,
        }
    }

    pub(super) async fn demote(&self) {
        match self {
            Self::Model { world, .. } => begin(world, "failover"),
            Self::Real(server) => server.demote().await,
        }
    }

    pub(super) async fn limit_idling_to_a_second(&self) {
        match self {
            Self::Model { world, .. } => {
                world.state().settings.wait_timeout = Some(Duration::from_secs(1));
            }
            Self::Real(server) => {
                let sql = match server.kind() {
                    Kind::Postgres => {
                        "BEGIN READ WRITE; ALTER ROLE app SET idle_session_timeout = '1s'; COMMIT"
                    }
                    Kind::Mysql => "SET GLOBAL wait_timeout = 1",
                };
                server.admin().execute(sql).await;
            }
        }
    }
}

fn begin(world: &World, kind: &str) {
    let fault = toml::from_str(&format!("at = '0s'\nkind = '{kind}'")).unwrap();
    world.begin(0, &fault, Time::ZERO);
}

/// Keeps a simulation in step with the wall clock until the sender is dropped. One of its hosts
/// joins each real connection to the model.
fn run_in_real_time(world: World, profile: Profile, listener: TcpListener) -> Sender<()> {
    let (running, stopped) = mpsc::channel();
    thread::spawn(move || {
        let mut sim = turmoil::Builder::new()
            .enable_tokio_io()
            .simulation_duration(Duration::MAX)
            .max_message_latency(Duration::ZERO)
            .tcp_capacity(crate::world::TCP_CAPACITY)
            .build();
        let served = world.clone();
        sim.host(server_name(0), move || serve(served.clone(), profile, 0));
        sim.client("gateway", async move {
            listener.set_nonblocking(true)?;
            let listener = tokio::net::TcpListener::from_std(listener)?;
            let interface = Interface {
                clock: start_host(&world),
                world,
                host: 0,
            };
            loop {
                let (mut outside, _) = listener.accept().await?;
                outside.set_nodelay(true)?;
                let mut inside = interface.connect(turmoil::lookup(server_name(0))).await?;
                spawn_local(async move { copy_bidirectional(&mut outside, &mut inside).await });
            }
        });
        let began = Instant::now();
        loop {
            sim.step().unwrap();
            let ahead = sim.elapsed().saturating_sub(began.elapsed());
            if stopped.recv_timeout(ahead) != Err(RecvTimeoutError::Timeout) {
                return;
            }
        }
    });
    running
}
