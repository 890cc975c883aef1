//! The `mysql` profile: the real backend and the real mysql_async, against a server that speaks
//! MySQL's protocol.

mod bridge;
mod expression;
mod server;
mod sql;

use itertools::Itertools;
use millpond_mysql::Pool;

use self::bridge::Bridges;
pub(super) use self::server::serve;
use super::server_name;
use super::wire::{Interface, PORT};
use crate::workload::{self, Host};

pub(super) fn pool(host: &Host, interface: Interface) -> Pool {
    // A name would be looked up for real.
    let address = |server| format!("{}:{PORT}", turmoil::lookup(server_name(server)));
    let servers = (0..host.scenario.servers()).map(address).join(",");
    let builder = Pool::builder(format!("mysql://app@{servers}/sim?ssl-mode=DISABLED"))
        .credentials(interface.credentials())
        .tunnel(Bridges::start(interface));
    workload::mysql::pool(builder, host).expect("the settings are validated")
}
