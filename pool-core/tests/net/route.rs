use std::collections::{BTreeMap, BTreeSet};
use std::future::pending;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use millpond_core::net::{Credentials, Endpoint, Host, Opener, Provider, Role, Route, Wanted};
use millpond_core::{Error, ErrorKind};
use parking_lot::Mutex;
use tokio::time::{Instant, advance};

use self::State::{Down, Primary, Rejects, Silent, Standby};

const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
enum State {
    Primary,
    Standby,
    Down,
    Silent,
    Rejects,
}

/// Servers are numbered, and a name lists the numbers that it resolves to: `n1-2`.
#[derive(Default)]
struct Network {
    servers: Mutex<BTreeMap<u8, State>>,
    dialled: Mutex<Vec<u8>>,
    passwords: Mutex<Vec<String>>,
    lookups: AtomicUsize,
    alive: Arc<()>,
}

impl Network {
    fn of(states: &[State]) -> Self {
        let servers = Mutex::new((1..).zip(states.iter().copied()).collect());
        Self {
            servers,
            ..Self::default()
        }
    }

    fn set(&self, server: u8, state: State) {
        self.servers.lock().insert(server, state);
    }

    /// The servers tried, the last of them reached, and whether a writable one was sought.
    async fn dial(&self, route: &Route) -> Result<(Vec<u8>, bool), Error> {
        self.dialled.lock().clear();
        let reached = route.dial(self, TIMEOUT).await?;
        let dialled = self.dialled.lock().clone();
        assert_eq!(dialled.last(), Some(&reached.connection.0));
        Ok((dialled, reached.seeks_writable))
    }
}

impl Opener for Network {
    type Connection = (u8, Arc<()>);

    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        self.lookups.fetch_add(1, Ordering::Relaxed);
        let numbers = name.strip_prefix('n').ok_or(io::ErrorKind::NotFound)?;
        let address = |number: &str| IpAddr::from([127, 0, 0, number.parse().unwrap()]);
        Ok(numbers.split('-').map(address).collect())
    }

    async fn open(
        &self,
        endpoint: &Endpoint,
        credentials: Option<&Credentials>,
    ) -> Result<Self::Connection, Error> {
        assert_eq!(Arc::strong_count(&self.alive), 1, "two connections at once");
        let Endpoint::Tcp { address, .. } = endpoint else {
            unreachable!()
        };
        let server = address.ip().to_string()[8..].parse().unwrap();
        self.dialled.lock().push(server);
        let password = credentials.map(|given| given.password().to_owned());
        self.passwords.lock().extend(password);
        let state = self.servers.lock()[&server];
        match state {
            Primary | Standby => Ok((server, Arc::clone(&self.alive))),
            Down => Err(Error::new(ErrorKind::Unavailable, "refused")),
            Rejects => Err(Error::new(ErrorKind::Rejected, "wrong password")),
            Silent => pending().await,
        }
    }

    async fn role(&self, (server, _): &mut Self::Connection) -> Result<Role, Error> {
        let standby = self.servers.lock()[server] == Standby;
        let writable = !standby;
        Ok(Role { writable, standby })
    }

    async fn close(&self, _: Self::Connection) {}
}

fn route(names: &str, wanted: Option<Wanted>) -> Route {
    let hosts = names.split(',').map(|name| Host::tcp(name, 9).unwrap());
    Route::new(hosts.collect(), wanted)
}

#[tokio::test(start_paused = true)]
async fn the_writable_host_is_found_and_then_dialled_first() {
    let (network, route) = (
        Network::of(&[Standby, Down, Primary]),
        route("n1,n2,n3", None),
    );
    assert_eq!(network.dial(&route).await.unwrap(), (vec![1, 2, 3], true));
    assert_eq!(network.dial(&route).await.unwrap().0, [3]);

    network.set(3, Down);
    let outage = network.dial(&route).await.unwrap_err();
    assert_eq!(outage.kind(), ErrorKind::Unavailable);
    network.set(1, Primary);
    assert_eq!(network.dial(&route).await.unwrap().0, [3, 1]);
    assert_eq!(network.dial(&route).await.unwrap().0, [1]);
}

#[tokio::test(start_paused = true)]
async fn a_read_only_host_serves_where_none_has_been_writable() {
    let network = Network::of(&[Down, Standby, Standby]);
    let dial = async |names| network.dial(&route(names, None)).await.unwrap();
    assert_eq!(dial("n1,n2").await, (vec![1, 2], true));
    assert_eq!(dial("n2,n3").await, (vec![2, 3, 2], true));
    assert_eq!(dial("n2-3").await, (vec![2], false));
}

#[tokio::test(start_paused = true)]
async fn a_demand_for_a_role_is_never_bent() {
    let network = Network::of(&[Standby, Down]);
    let error = network
        .dial(&route("n1,n2,unknown", Some(Wanted::Writable)))
        .await;
    let error = error.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert_eq!(
        error.to_string(),
        "cannot connect: n1 (127.0.0.1:9): the server is read-only; then: n2 (127.0.0.2:9): \
         refused; then: unknown:9: the name lookup failed: entity not found"
    );
}

#[tokio::test(start_paused = true)]
async fn a_silent_host_or_address_costs_one_deadline_and_then_goes_last_for_a_while() {
    for names in ["n1,n2", "n1-2"] {
        let network = Network::of(&[Silent, Primary]);
        let (route, start) = (route(names, Some(Wanted::Any)), Instant::now());
        assert_eq!(network.dial(&route).await.unwrap().0, [1, 2]);
        assert_eq!(network.dial(&route).await.unwrap().0, [2]);
        assert_eq!(start.elapsed(), TIMEOUT);

        network.set(1, Primary);
        advance(Duration::from_secs(61)).await;
        assert_eq!(network.dial(&route).await.unwrap().0, [1]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_dial_that_joins_a_hanging_one_begins_elsewhere() {
    let (network, route) = (Network::of(&[Primary, Standby]), route("n1,n2", None));
    network.dial(&route).await.unwrap();
    network.set(1, Silent);
    network.set(2, Primary);
    let joiner = async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        network.dial(&route).await
    };
    tokio::select! {
        _ = network.dial(&route) => panic!("the first dial hangs for longer"),
        joined = joiner => assert_eq!(joined.unwrap().0, [2]),
    }
}

#[tokio::test(start_paused = true)]
async fn a_dial_ends_within_its_rounds() {
    let network = Network::of(&[Silent; 10]);
    let (route, start) = (
        route("n1-2-3-4-5-6-7-8-9-10,127.0.0.1", None),
        Instant::now(),
    );
    let error = network.dial(&route).await.unwrap_err();
    assert!(
        error
            .to_string()
            .ends_with("no answer within 5s (`connect_timeout`)")
    );
    assert_eq!(start.elapsed(), TIMEOUT * 9);
    assert!(start.elapsed() <= TIMEOUT * route.rounds());
}

#[tokio::test(start_paused = true)]
async fn a_failure_is_permanent_only_if_every_host_rejects() {
    let network = Network::of(&[Rejects, Down, Rejects]);
    let kind = async |names| network.dial(&route(names, None)).await.unwrap_err().kind();
    assert_eq!(kind("n1,n3").await, ErrorKind::Rejected);
    assert_eq!(kind("n1,n2").await, ErrorKind::Unavailable);
    assert_eq!(kind("n2,n1").await, ErrorKind::Unavailable);
    // As with `localhost`, when the server listens on only one of its addresses.
    assert_eq!(kind("n2-1").await, ErrorKind::Rejected);
    assert_eq!(kind("n1-2").await, ErrorKind::Rejected);
}

#[tokio::test(start_paused = true)]
async fn each_dial_looks_up_afresh_but_a_return_visit_does_not() {
    let (network, route) = (Network::of(&[Down, Primary]), route("n1-2", None));
    network.dial(&route).await.unwrap();
    let endpoint = route.dial(&network, TIMEOUT).await.unwrap().endpoint;
    assert_eq!(network.lookups.load(Ordering::Relaxed), 2);

    network.set(1, Primary);
    let again = route.dial_again(&network, &endpoint, TIMEOUT).await;
    assert_eq!(again.unwrap().connection.0, 2);
    assert_eq!(network.lookups.load(Ordering::Relaxed), 2);
}

#[tokio::test(start_paused = true)]
async fn shuffling_spreads_dials_over_the_hosts() {
    let (network, mut route) = (Network::of(&[Primary; 3]), route("n1,n2-3", None));
    route.shuffle();
    let mut reached = BTreeSet::new();
    for _ in 0..200 {
        reached.extend(network.dial(&route).await.unwrap().0);
    }
    assert_eq!(reached.len(), 3);
}

#[tokio::test(start_paused = true)]
async fn the_provider_is_asked_once_a_dial_under_a_deadline() {
    let (network, mut route) = (Network::of(&[Down, Primary]), route("n1-2", None));
    let asked = AtomicUsize::new(0);
    route.set_credentials(Provider::new(move || {
        let turn = asked.fetch_add(1, Ordering::Relaxed);
        async move {
            match turn {
                0 | 1 => Ok(Credentials::from_password(format!("token {turn}"))),
                2 => Err(io::Error::other("the vault is sealed")),
                _ => pending().await,
            }
        }
    }));
    network.dial(&route).await.unwrap();
    network.dial(&route).await.unwrap();
    let sent = network.passwords.lock().join(", ");
    assert_eq!(sent, "token 0, token 0, token 1, token 1");

    let sealed = network.dial(&route).await.unwrap_err();
    assert_eq!(
        sealed.to_string(),
        "the credentials provider failed: the vault is sealed"
    );
    assert!(sealed.cast::<io::Error>().driver().is_some());
    let hung = network.dial(&route).await.unwrap_err().to_string();
    assert!(hung.starts_with("the credentials provider failed: no answer"));
    assert!(!format!("{:?}", Credentials::new("u", "hunter2")).contains("hunter2"));
}
