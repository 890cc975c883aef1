//! An ordinary user and its database.

use std::net::SocketAddr;

use crate::Kind;

/// A user without special powers, and the database that it owns.
///
/// On MySQL it also owns every database whose name begins with its own and an underscore.
#[derive(Clone, Debug)]
pub struct Account {
    /// The kind of server.
    pub kind: Kind,
    /// The server's address.
    pub addr: SocketAddr,
    /// The user's name.
    pub user: String,
    /// The user's password.
    pub password: String,
    /// The database's name.
    pub database: String,
}

impl Account {
    /// The name of the account that every server starts with.
    pub(crate) const FIRST: &str = "app";
    pub(crate) const PASSWORD: &str = "millpond-secret";

    pub(crate) fn new(kind: Kind, addr: SocketAddr, name: &str) -> Self {
        Self {
            kind,
            addr,
            user: name.to_owned(),
            password: Self::PASSWORD.to_owned(),
            database: name.to_owned(),
        }
    }

    /// A URL with no options.
    pub fn url(&self) -> String {
        self.url_via(self.addr)
    }

    /// The URL through a relay or a pooler.
    pub fn url_via(&self, addr: SocketAddr) -> String {
        let scheme = match self.kind {
            Kind::Postgres => "postgres",
            Kind::Mysql => "mysql",
        };
        format!(
            "{scheme}://{}:{}@{addr}/{}",
            self.user, self.password, self.database
        )
    }

    /// The statements that create the account `name`.
    pub(crate) fn creation(kind: Kind, name: &str) -> Vec<String> {
        let password = Self::PASSWORD;
        match kind {
            Kind::Postgres => vec![
                format!("CREATE ROLE {name} LOGIN PASSWORD '{password}'"),
                format!("CREATE DATABASE {name} OWNER {name}"),
            ],
            Kind::Mysql => vec![
                format!("CREATE DATABASE {name} CHARACTER SET utf8mb4"),
                format!("CREATE USER {name} IDENTIFIED BY '{password}'"),
                format!("GRANT ALL ON {name}.* TO {name}"),
                format!("GRANT ALL ON `{name}\\_%`.* TO {name}"),
            ],
        }
    }
}
