//! Where a server is: as the URL names it, and as a dial found it.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::{fmt, io};

use super::{Options, invalid};
use crate::Error;

const MOST_HOSTS: usize = 100;

/// A server as a URL names it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Host {
    /// A server on the network.
    Tcp {
        /// A DNS name or an IP address. Certificates are compared with it.
        name: String,
        /// The TCP port.
        port: u16,
        /// Where to dial. When empty, each dial looks the name up.
        addresses: Vec<IpAddr>,
    },
    /// A unix socket.
    Socket(PathBuf),
}

/// The one address at which a dial reached its server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Endpoint {
    /// A server on the network.
    Tcp {
        /// The name of its [`Host`].
        name: String,
        /// The address that was dialled.
        address: SocketAddr,
    },
    /// A unix socket.
    Socket(PathBuf),
}

impl Host {
    /// A host from a DNS name or an IP address.
    pub fn tcp(name: &str, port: u16) -> Result<Self, Error> {
        if !is_host_name(name) {
            // Not quoted: what stands in a host's place by mistake is often a password.
            return Err(invalid("a host must be a DNS name or an IP address"));
        }
        let name = without_brackets(name);
        Ok(Self::Tcp {
            name: name.to_owned(),
            port,
            addresses: name.parse().into_iter().collect(),
        })
    }
}

pub(super) fn is_host_name(name: &str) -> bool {
    let is_label = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '.' | '_');
    without_brackets(name).parse::<IpAddr>().is_ok()
        || (!name.is_empty() && name.chars().all(is_label))
}

fn without_brackets(name: &str) -> &str {
    name.strip_prefix('[')
        .and_then(|name| name.strip_suffix(']'))
        .unwrap_or(name)
}

impl Options {
    /// Takes the lists `host` and `port`, and pairs them. One port serves every host. A host that
    /// is left out is empty, and there are at least `least` of them.
    pub fn take_hosts(
        &mut self,
        default_port: u16,
        least: usize,
    ) -> Result<Vec<(String, u16)>, Error> {
        let names = match self.text(&["host"]) {
            Some(list) => list.split(',').map(|name| name.trim().into()).collect(),
            None => vec![String::new(); least],
        };
        if names.len() > MOST_HOSTS {
            return Err(invalid(format!("more than {MOST_HOSTS} hosts are listed")));
        }
        let mut ports = vec![default_port];
        if let Some(entry) = self.take(&["port"]) {
            let parse = |port: &str| match port.trim() {
                "" => Ok(default_port),
                port => (port.parse().ok().filter(|&port| port != 0))
                    .ok_or_else(|| entry.must_be("from 1 to 65535")),
            };
            ports = (entry.value().split(',').map(parse)).collect::<Result<_, _>>()?;
        }
        if ports.len() != 1 && ports.len() != names.len() {
            return Err(invalid(format!(
                "{} ports are given for {} hosts",
                ports.len(),
                names.len()
            )));
        }
        Ok(names.into_iter().zip(ports.into_iter().cycle()).collect())
    }
}

/// Asks the system's resolver, and keeps nothing.
pub async fn resolve(name: &str) -> io::Result<Vec<IpAddr>> {
    let found = tokio::net::lookup_host((name, 0)).await?;
    Ok(found.map(|address| address.ip()).collect())
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { name, port, .. } if name.contains(':') => write!(f, "[{name}]:{port}"),
            Self::Tcp { name, port, .. } => write!(f, "{name}:{port}"),
            Self::Socket(path) => path.display().fmt(f),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { name, address } if name.parse() == Ok(address.ip()) => address.fmt(f),
            Self::Tcp { name, address } => write!(f, "{name} ({address})"),
            Self::Socket(path) => path.display().fmt(f),
        }
    }
}
