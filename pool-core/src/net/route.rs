//! One dial: the hosts in turn, each address under its own deadline.

use std::future::Future;
use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use humantime::format_duration;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Credentials, Endpoint, Host, Opener, Provider, Wanted};
use crate::{Error, ErrorKind};

/// How many addresses of one name a dial tries.
const MOST_ADDRESSES: usize = 8;
/// A host counts as silent after this part of its deadline, so that a dial which joins a hanging one
/// begins elsewhere.
const HEAD_START_DIVISOR: u32 = 10;
/// How long a silent host is tried after the others.
const SHUN_FOR: Duration = Duration::from_secs(60);

/// The outcome of a dial.
#[derive(Debug)]
pub struct Reached<C> {
    /// The connection.
    pub connection: C,
    /// Where it leads.
    pub endpoint: Endpoint,
    /// The dial looked for a writable server, whether or not it found one.
    pub seeks_writable: bool,
}

/// The hosts of a URL, and what earlier dials learned about them.
#[derive(Debug)]
pub struct Route {
    hosts: Vec<Host>,
    wanted: Wanted,
    shuffled: bool,
    provider: Option<Provider>,
    memory: Mutex<Memory>,
}

#[derive(Debug, Default)]
struct Memory {
    /// The host that last had the wanted role.
    favourite: Option<usize>,
    ever_suited: bool,
    /// Hosts and addresses that keep or kept a dial waiting, and when.
    silent: Vec<(usize, Option<Endpoint>, Instant)>,
}

impl Memory {
    fn note_suited(&mut self, host: usize) {
        self.favourite = Some(host);
        self.ever_suited = true;
    }

    fn note(&mut self, host: usize, endpoint: Option<&Endpoint>, is_silent: bool) {
        (self.silent).retain(|(h, at, _)| (*h, at.as_ref()) != (host, endpoint));
        if is_silent {
            self.favourite.take_if(|favourite| *favourite == host);
            self.silent.push((host, endpoint.cloned(), Instant::now()));
        }
    }
}

enum Visit<C> {
    Suits(C),
    /// In the wrong role, and closed again.
    Unsuited(&'static str),
    /// In the wrong role, but nothing better is left to try.
    StandsIn(C),
}

impl Route {
    /// With no word on what is `wanted`, a writable server is preferred among several hosts.
    pub fn new(hosts: Vec<Host>, wanted: Option<Wanted>) -> Self {
        let wanted = match wanted.unwrap_or(Wanted::PreferWritable) {
            wanted if wanted.is_preference() && hosts.len() == 1 => Wanted::Any,
            wanted => wanted,
        };
        Self {
            hosts,
            wanted,
            shuffled: false,
            provider: None,
            memory: Mutex::default(),
        }
    }

    /// Tries hosts and addresses in a random order.
    pub fn shuffle(&mut self) {
        self.shuffled = true;
    }

    /// Asks `provider` for the credentials of each dial.
    pub fn set_credentials(&mut self, provider: Provider) {
        self.provider = Some(provider);
    }

    /// The hosts, in the URL's order.
    pub fn hosts(&self) -> &[Host] {
        &self.hosts
    }

    /// The most deadlines that one dial can let pass.
    pub fn rounds(&self) -> u32 {
        let per_host = |host: &Host| match host {
            Host::Tcp { addresses, .. } if addresses.is_empty() => 1 + MOST_ADDRESSES,
            Host::Tcp { addresses, .. } => addresses.len(),
            Host::Socket(_) => 1,
        };
        // One more for the credentials, and one for the return to a second choice.
        let rounds = self.hosts.iter().map(per_host).sum::<usize>() + 2;
        u32::try_from(rounds).unwrap_or(u32::MAX)
    }

    /// Dials the best host that answers. It holds one connection at a time, so that the pool's
    /// bound on them stands.
    pub async fn dial<O: Opener>(
        &self,
        opener: &O,
        timeout: Duration,
    ) -> Result<Reached<O::Connection>, Error> {
        let credentials = self.credentials(timeout).await?;
        let credentials = credentials.as_ref();
        let mut failures = Vec::new();
        let mut second_choice = None;
        let order = self.host_order();
        for &host in &order {
            let endpoints = match self.endpoints(opener, host, timeout).await {
                Ok(endpoints) => endpoints,
                Err(error) => {
                    failures.push(error);
                    continue;
                }
            };
            let first_failure = failures.len();
            for endpoint in &endpoints {
                let is_last = order.last() == Some(&host) && endpoints.last() == Some(endpoint);
                let settle = is_last && second_choice.is_none() && self.takes_second_best();
                let visit = self.visit(opener, endpoint, credentials, settle);
                let error = match self.watch(host, Some(endpoint), timeout, visit).await {
                    Ok(Visit::Suits(connection)) => {
                        self.memory.lock().note_suited(host);
                        return Ok(self.reached(connection, endpoint));
                    }
                    Ok(Visit::StandsIn(connection)) => {
                        return Ok(self.reached(connection, endpoint));
                    }
                    Ok(Visit::Unsuited(objection)) => {
                        second_choice.get_or_insert_with(|| endpoint.clone());
                        Error::new(ErrorKind::Unavailable, format!("the server {objection}"))
                    }
                    Err(error) => error,
                };
                let is_verdict = error.kind().is_permanent();
                if is_verdict {
                    // The host has spoken. That its other addresses were closed is beside the point.
                    failures.truncate(first_failure);
                }
                failures.push(about(endpoint, error));
                if is_verdict {
                    break;
                }
            }
        }
        if let Some(endpoint) = second_choice.filter(|_| self.takes_second_best()) {
            match within(timeout, opener.open(&endpoint, credentials)).await {
                Ok(connection) => return Ok(self.reached(connection, &endpoint)),
                Err(error) => failures.push(about(&endpoint, error)),
            }
        }
        Err(cannot_connect(join_errors(failures)))
    }

    /// Dials the very server that an earlier dial reached, whatever its role.
    pub async fn dial_again<O: Opener>(
        &self,
        opener: &O,
        endpoint: &Endpoint,
        timeout: Duration,
    ) -> Result<Reached<O::Connection>, Error> {
        let credentials = self.credentials(timeout).await?;
        match within(timeout, opener.open(endpoint, credentials.as_ref())).await {
            Ok(connection) => Ok(self.reached(connection, endpoint)),
            Err(error) => Err(cannot_connect(about(endpoint, error))),
        }
    }

    async fn credentials(&self, timeout: Duration) -> Result<Option<Credentials>, Error> {
        let Some(provider) = &self.provider else {
            return Ok(None);
        };
        let fetched = within(timeout, provider.fetch()).await;
        (fetched.map(Some)).map_err(|error| about("the credentials provider failed", error))
    }

    /// Once there has been a writable host, the lack of one is an outage. Callers wait that out,
    /// whereas a pool filled from a standby would refuse their writes, also after it had ended.
    fn takes_second_best(&self) -> bool {
        match self.wanted {
            Wanted::PreferWritable => !self.memory.lock().ever_suited,
            wanted => wanted.is_preference(),
        }
    }

    fn host_order(&self) -> Vec<usize> {
        let mut order: Vec<usize> = (0..self.hosts.len()).collect();
        self.maybe_shuffle(&mut order);
        let mut memory = self.memory.lock();
        memory.silent.retain(|(.., at)| at.elapsed() < SHUN_FOR);
        let seeks_role = self.wanted != Wanted::Any && !self.shuffled;
        let favourite = memory.favourite.filter(|_| seeks_role);
        order.sort_by_key(|&host| {
            let silent = memory.silent.iter().any(|&(silent, ..)| silent == host);
            (favourite != Some(host), silent)
        });
        order
    }

    async fn endpoints(
        &self,
        opener: &impl Opener,
        host: usize,
        timeout: Duration,
    ) -> Result<Vec<Endpoint>, Error> {
        let (name, port, mut addresses) = match &self.hosts[host] {
            Host::Socket(path) => return Ok(vec![Endpoint::Socket(path.clone())]),
            Host::Tcp {
                name,
                port,
                addresses,
            } => (name, *port, addresses.clone()),
        };
        if addresses.is_empty() {
            let lookup = async {
                let failed = Error::new(ErrorKind::Unavailable, "");
                match opener.resolve(name).await {
                    Ok(found) if found.is_empty() => Err(failed.with_cause("it has no address")),
                    found => found.map_err(|cause| failed.with_cause(cause)),
                }
            };
            let found = self.watch(host, None, timeout, lookup).await;
            let context = format!("{}: the name lookup failed", self.hosts[host]);
            addresses = found.map_err(|error| about(context, error))?;
        }
        addresses.dedup();
        self.maybe_shuffle(&mut addresses);
        let endpoint = |ip| Endpoint::Tcp {
            name: name.clone(),
            address: SocketAddr::new(ip, port),
        };
        let mut endpoints: Vec<_> = addresses.into_iter().map(endpoint).collect();
        let memory = self.memory.lock();
        endpoints.sort_by_key(|e| (memory.silent.iter()).any(|(_, at, _)| at.as_ref() == Some(e)));
        endpoints.truncate(MOST_ADDRESSES);
        Ok(endpoints)
    }

    async fn visit<O: Opener>(
        &self,
        opener: &O,
        endpoint: &Endpoint,
        credentials: Option<&Credentials>,
        settle: bool,
    ) -> Result<Visit<O::Connection>, Error> {
        let mut connection = opener.open(endpoint, credentials).await?;
        if self.wanted == Wanted::Any {
            return Ok(Visit::Suits(connection));
        }
        match self.wanted.objection(opener.role(&mut connection).await?) {
            None => Ok(Visit::Suits(connection)),
            Some(_) if settle => Ok(Visit::StandsIn(connection)),
            Some(objection) => {
                opener.close(connection).await;
                Ok(Visit::Unsuited(objection))
            }
        }
    }

    /// Runs one step under its deadline, and remembers who keeps it waiting.
    async fn watch<T>(
        &self,
        host: usize,
        endpoint: Option<&Endpoint>,
        timeout: Duration,
        step: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let mut step = pin!(step);
        let head_start = timeout / HEAD_START_DIVISOR;
        let mut outcome = tokio::time::timeout(head_start, &mut step).await;
        if outcome.is_err() {
            self.memory.lock().note(host, endpoint, true);
            outcome = tokio::time::timeout(timeout - head_start, step).await;
        }
        self.memory.lock().note(host, endpoint, outcome.is_err());
        outcome.unwrap_or_else(|_| Err(timed_out(timeout)))
    }

    fn reached<C>(&self, connection: C, endpoint: &Endpoint) -> Reached<C> {
        Reached {
            connection,
            endpoint: endpoint.clone(),
            seeks_writable: matches!(self.wanted, Wanted::PreferWritable | Wanted::Writable),
        }
    }

    fn maybe_shuffle<T>(&self, items: &mut [T]) {
        if self.shuffled {
            fastrand::shuffle(items);
        }
    }
}

/// Runs one step of a dial under its deadline.
pub async fn within<T>(
    timeout: Duration,
    step: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let outcome = tokio::time::timeout(timeout, step).await;
    outcome.unwrap_or_else(|_| Err(timed_out(timeout)))
}

/// One error that tells of every attempt, with the cause of the last. It is permanent only if they
/// all are, since any other attempt may succeed later.
pub fn join_errors(mut errors: Vec<Error>) -> Error {
    let passing = errors.iter().find(|error| !error.kind().is_permanent());
    let passing = passing.map(Error::kind);
    let Some(last) = errors.pop() else {
        return super::invalid("no host is given");
    };
    if errors.is_empty() {
        return last;
    }
    let earlier: Vec<_> = errors.iter().map(ToString::to_string).collect();
    let kind = passing.unwrap_or(last.kind());
    last.reframe(kind, format_args!("{}; then", earlier.join("; then: ")))
}

fn timed_out(timeout: Duration) -> Error {
    let timeout = format_duration(timeout);
    Error::new(
        ErrorKind::Unavailable,
        format!("no answer within {timeout} (`connect_timeout`)"),
    )
}

fn cannot_connect(error: Error) -> Error {
    about("cannot connect", error)
}

fn about(subject: impl std::fmt::Display, error: Error) -> Error {
    let kind = error.kind();
    error.reframe(kind, subject)
}
