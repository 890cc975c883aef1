//! The application on one host: its callers, and the audit that follows them. Simulated and real
//! runs share all of it.

mod caller;
mod database;
mod hooks;
pub(crate) mod mysql;
pub(crate) mod postgres;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use millpond_core::{Config, Settings, Validation};
use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use self::caller::{Caller, failure, probe};
pub(crate) use self::database::{
    Answer, Database, Failure, LOCK_TIMEOUT, Procedure, Query, Row, forward_pool_methods,
};
use crate::records::{Audit, Clock, Outcome, Request, RequestId, SharedRecords, Time};
use crate::scenario::{Action, Callers, FaultKind, Profile, Scenario};

/// The deadline that `close` is given.
pub(crate) const CLOSE_DEADLINE: Duration = Duration::from_secs(5);

/// The longest pause before a transaction runs again, and the round trips of that run.
const RERUN_PAUSE: Duration = Duration::from_secs(1);

/// How long anything may overrun its own deadline before the run stops waiting for it.
const PATIENCE: Duration = Duration::from_secs(60);

/// The default `trust_window` of a profile's backend.
pub(crate) fn trust_window(profile: Profile) -> Duration {
    match profile {
        Profile::Postgres => Duration::from_millis(500),
        Profile::Mysql => Duration::from_millis(25),
    }
}

/// The longest that the server may work on one request, or the pool wait for a large one to arrive.
pub(crate) fn longest_work(
    config: &Config,
    does: Action,
    takes: Duration,
    bytes: usize,
) -> Duration {
    let upload = Duration::from_millis((bytes.min(30_000) + bytes / 64) as u64);
    match does.locks() {
        true => (config.transaction_retries as u32 + 1) * (2 * LOCK_TIMEOUT + takes + RERUN_PAUSE),
        false => 2 * takes + upload,
    }
}

/// What the tasks of one application host share.
#[derive(Clone)]
pub(crate) struct Host {
    pub(crate) index: usize,
    pub(crate) clock: Clock,
    pub(crate) config: Config,
    pub(crate) scenario: Rc<Scenario>,
    pub(crate) records: SharedRecords,
}

/// Runs the scenario's callers to their end, audits the pool and closes it. It needs a `LocalSet`.
pub(crate) async fn run<D: Database>(database: D, host: Host) {
    let leaked = Rc::new(RefCell::new(Vec::new()));
    let mut tasks = JoinSet::new();
    tasks.spawn_local(operate(database.clone(), host.clone()));
    for plan in &host.scenario.callers {
        for _ in 0..plan.count {
            let caller = Caller {
                database: database.clone(),
                host: host.clone(),
                plan: plan.clone(),
                leaked: Rc::clone(&leaked),
            };
            tasks.spawn_local(caller.run());
        }
    }
    host.clock.sleep_until(host.scenario.duration).await;
    let drained = async { while tasks.join_next().await.is_some() {} };
    let _ = timeout(host.longest_drain(), drained).await;
    tasks.shutdown().await;
    host.end_hung_requests();
    leaked.take();

    let audit = audit(&database, &host).await;
    let mut records = host.records.lock();
    records.audits.insert(host.index, audit);
    for (from, to, count) in database.stats().transitions.iter() {
        *records
            .transitions
            .entry(format!("{from:?} > {to:?}"))
            .or_default() += count;
    }
}

/// Makes the timeline's calls on the pool itself.
async fn operate<D: Database>(database: D, host: Host) {
    let faults = host.scenario.faults.iter();
    let mut calls: Vec<_> = faults.filter(|f| f.kind.is_deliberate()).collect();
    calls.sort_by_key(|call| call.at);
    for call in calls {
        host.clock.sleep_until(call.at).await;
        match (call.kind, call.size) {
            (FaultKind::Resize, Some(size)) => database.resize(size),
            _ => database.retire_all(),
        }
    }
}

async fn audit<D: Database>(database: &D, host: &Host) -> Audit {
    let mut audit = Audit {
        began: host.clock.now(),
        ..Audit::default()
    };
    // Past the last late packet, and time for the pool to clean up unasked.
    let delays = host.scenario.faults.iter().filter_map(|fault| fault.delay);
    sleep(Duration::from_secs(1) + delays.max().unwrap_or_default()).await;

    // The first try may meet a dead connection, as a first request may.
    for _ in 0..2 {
        let errors;
        (audit.held, errors) = hold_every_connection(database, host).await;
        audit.error = errors.first().cloned().unwrap_or_default();
        if errors.is_empty() {
            break;
        }
    }

    audit.closing = host.clock.now();
    let closed = timeout(CLOSE_DEADLINE + PATIENCE, database.close(CLOSE_DEADLINE)).await;
    audit.closed = closed.ok().map(|()| host.clock.now());
    sleep(Duration::from_millis(100) + 2 * host.scenario.network.round_trip()).await;
    audit.tasks_left = Handle::current().metrics().num_alive_tasks();
    audit
}

/// Returns how many working leases could be held at once, and the errors of the rest.
async fn hold_every_connection<D: Database>(database: &D, host: &Host) -> (usize, Vec<String>) {
    let request = host.begin_request(&Callers::once(Action::Lease), true);
    let (_, size) = host.scenario.sizes(&host.config).pop().unwrap_or_default();
    // Such a pool lends again what has expired while the first try held it.
    let is_unchecked = matches!(
        host.config.validation,
        Validation::Never | Validation::Every(_)
    );
    let take = async || {
        let began = host.clock.now();
        loop {
            let (failure, may_retry) = match database.acquire().await {
                // The settings may be too impatient for so many at once.
                Err(failure) => (failure, true),
                Ok(mut lease) => {
                    match timeout(PATIENCE, probe::<D>(host, &mut lease, request)).await {
                        Ok(Ok(())) => return Ok(lease),
                        Ok(Err(failure)) => (failure, is_unchecked),
                        Err(_) => return Err(failure(Outcome::Hung, "a statement never ended")),
                    }
                }
            };
            if !may_retry || host.clock.now() >= began + PATIENCE {
                return Err(failure);
            }
            sleep(PATIENCE / 100).await;
        }
    };
    let bounded = async || {
        let taken = timeout(host.config.acquire_timeout + 3 * PATIENCE, take()).await;
        taken.unwrap_or_else(|_| Err(failure(Outcome::Hung, "`acquire` never returned")))
    };
    let leases = join_all((0..size).map(|_| bounded())).await;
    host.end_request(request, Ok(()));
    let errors = leases.iter().filter_map(|lease| lease.as_ref().err());
    let errors: Vec<_> = errors.map(|error| error.message.clone()).collect();
    (size - errors.len(), errors)
}

impl Host {
    pub(crate) fn new(
        index: usize,
        clock: Clock,
        scenario: Rc<Scenario>,
        profile: Profile,
        records: SharedRecords,
    ) -> Self {
        let config = scenario.config(profile);
        Self {
            index,
            clock,
            config,
            scenario,
            records,
        }
    }

    /// The scenario's settings, with a jitter seed that repeats and is this host's alone.
    pub(crate) fn settings(&self) -> Settings {
        let mut settings = self.scenario.pool.clone();
        let seed = settings.jitter_seed.unwrap_or(self.scenario.seed.into());
        settings.jitter_seed = Some(seed.wrapping_add((self.index as u64) << 32));
        settings
    }

    fn begin_request(&self, plan: &Callers, audit: bool) -> RequestId {
        let requests = &mut self.records.lock().requests;
        requests.push(Request {
            host: self.index,
            action: plan.does,
            audit,
            takes: plan.takes,
            bytes: plan.bytes,
            holds: plan.holds,
            began: self.clock.now(),
            leased: None,
            overdue: None,
            released: None,
            ended: Time::ZERO,
            outcome: Outcome::Hung,
            error: String::new(),
        });
        requests.len() - 1
    }

    fn end_request(&self, id: RequestId, result: Result<(), Failure>) {
        let request = &mut self.records.lock().requests[id];
        request.ended = self.clock.now();
        (request.outcome, request.error) = match result {
            Ok(()) => (Outcome::Ok, String::new()),
            Err(failure) => (failure.outcome, failure.message),
        };
    }

    fn end_hung_requests(&self) {
        for request in &mut self.records.lock().requests {
            if request.host == self.index && request.outcome == Outcome::Hung {
                request.ended = self.clock.now();
            }
        }
    }

    fn longest_drain(&self) -> Duration {
        let work = self
            .scenario
            .callers
            .iter()
            .map(|c| longest_work(&self.config, c.does, c.takes, c.bytes) + 2 * c.holds);
        2 * self.config.acquire_timeout + work.max().unwrap_or_default() + PATIENCE
    }
}
