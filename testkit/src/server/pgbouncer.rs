//! A throwaway PgBouncer.

use std::net::SocketAddr;

use rustix::process::Signal;

use super::process::Process;
use crate::{Account, Port, Program};

/// PgBouncer in front of one account, cleaned up like a [`Server`](crate::Server).
#[derive(Debug)]
pub struct PgBouncer {
    account: Account,
    process: Process,
    port: Port,
}

impl PgBouncer {
    /// Starts in transaction mode with two server connections. `settings` are further lines
    /// of its configuration, such as `pool_mode = session`, and override these.
    pub async fn start(account: &Account, settings: &[&str]) -> Self {
        let (process, port) = (Process::new(Signal::KILL), Port::reserve());
        process.write(
            "users",
            format!("\"{}\" \"{}\"\n", account.user, account.password),
        );
        let configuration = format!(
            "[databases]\n\
             * = host={} port={}\n\
             [pgbouncer]\n\
             listen_addr = 127.0.0.1\n\
             listen_port = {}\n\
             unix_socket_dir =\n\
             auth_type = scram-sha-256\n\
             auth_file = users\n\
             pool_mode = transaction\n\
             default_pool_size = 2\n\
             {}\n",
            account.addr.ip(),
            account.addr.port(),
            port.addr().port(),
            settings.join("\n"),
        );
        let mut command = process.command(Program::PgBouncer.path());
        command.arg(process.write("pgbouncer.ini", configuration));
        process.start(command, "process up").await;
        Self {
            account: account.clone(),
            process,
            port,
        }
    }

    /// The address that it listens on.
    pub fn addr(&self) -> SocketAddr {
        self.port.addr()
    }

    /// The account's URL through the pooler.
    pub fn url(&self) -> String {
        self.account.url_via(self.addr())
    }

    /// All that it has logged.
    pub fn log(&self) -> String {
        self.process.log()
    }
}
