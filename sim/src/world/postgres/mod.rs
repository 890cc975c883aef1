//! The `postgres` profile: the real backend and the real tokio-postgres, against a server that
//! speaks PostgreSQL's protocol.

mod server;
mod sql;

use std::io;
use std::net::{IpAddr, SocketAddr};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use millpond_postgres::tokio_postgres::Config;
use millpond_postgres::tokio_postgres::config::SslMode;
use millpond_postgres::{Pool, Stream, Target, Transport};

pub(super) use self::server::serve;
use super::server_name;
use super::wire::Interface;
use crate::scenario::FaultKind;
use crate::workload::{self, Host};

pub(super) fn pool(host: &Host, interface: Interface) -> Pool {
    // Unlike a URL, this takes nothing from the environment.
    let mut config = Config::new();
    config.user("app").ssl_mode(SslMode::Disable);
    for server in 0..host.scenario.servers() {
        config.host(server_name(server));
    }
    let mut target = Target::from(config);
    if host.scenario.has(FaultKind::PoolerPause) {
        // It keeps one session for each client.
        target = target.option("pgbouncer", "false");
    }
    let builder = Pool::builder(target)
        .credentials(interface.credentials())
        .transport(interface);
    workload::postgres::pool(builder, host).expect("the settings are validated")
}

impl Transport for Interface {
    fn resolve<'a>(&'a self, host: &'a str) -> BoxFuture<'a, io::Result<Vec<IpAddr>>> {
        async move { Ok(vec![turmoil::lookup(host)]) }.boxed()
    }

    fn connect(&self, address: SocketAddr) -> BoxFuture<'_, io::Result<Box<dyn Stream>>> {
        async move { Ok(Box::new(Interface::connect(self, address.ip()).await?) as _) }.boxed()
    }
}
