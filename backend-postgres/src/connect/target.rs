//! What the user names as the database, and the hosts in it.

use std::fmt;
use std::net::IpAddr;
use std::path::Path;

use millpond_core::Error;
use millpond_core::net::{Host, Options, Route, Source, invalid, unwrap_pasted};
use tokio_postgres::Config;
use tokio_postgres::config::{self, TargetSessionAttrs};

use super::environment::{self, DefaultFiles};

const DEFAULT_PORT: u16 = 5432;

/// Where libpq looks for a server when no host is named: Debian's and Red Hat's build, then others.
pub(super) const SOCKET_FOLDERS: [&str; 2] = ["/var/run/postgresql", "/tmp"];

millpond_core::target_type! {
    /// The database that a pool connects to: a URL, libpq's `key=value` form, or a
    /// [`tokio_postgres::Config`].
    ///
    /// Text is completed from the `PG*` variables, the password file and `~/.postgresql`, as libpq does
    /// it. A `Config` is taken as it is. Mistakes are reported when the pool is built, and the `Debug`
    /// form shows no value.
    ///
    /// ```
    /// use millpond_postgres::Target;
    ///
    /// let target = Target::from("postgres://app@db.example.com/shop")
    ///     .option("password", "needs/no%escaping")
    ///     .option("sslmode", "verify-full");
    /// ```
    Config
}

impl Target {
    pub(super) fn into_options(
        self,
        variable: environment::Lookup<'_>,
    ) -> Result<(Options, DefaultFiles), Error> {
        let mut options = match &self.source {
            Source::Text(text) => parse(text)?,
            Source::Driver(config) => options_of(config)?,
        };
        options.refuse_stray_passwords()?;
        options.extend(self.added);
        let files = match self.source {
            Source::Text(_) => environment::complete(&mut options, variable),
            Source::Driver(_) => DefaultFiles::default(),
        };
        Ok((options, files))
    }
}

fn parse(text: &str) -> Result<Options, Error> {
    let text = unwrap_pasted(text);
    // Providers offer the whole command for copying.
    let text = text.strip_prefix("psql ").map_or(text, unwrap_pasted);
    match Options::from_url(text, &["postgres", "postgresql"])? {
        Some(options) => Ok(options),
        None => Options::from_keywords(text),
    }
}

fn options_of(config: &Config) -> Result<Options, Error> {
    fn list<T>(items: &[T], text: impl Fn(&T) -> String) -> Option<String> {
        (!items.is_empty()).then(|| items.iter().map(text).collect::<Vec<_>>().join(","))
    }
    // The variants are named as libpq's values are.
    fn name(variant: impl fmt::Debug) -> Option<String> {
        Some(format!("{variant:?}"))
    }
    let host = |host: &config::Host| match host {
        config::Host::Tcp(name) => name.clone(),
        #[cfg(unix)]
        config::Host::Unix(folder) => folder.display().to_string(),
    };
    let password = (config.get_password().map(str::from_utf8).transpose())
        .map_err(|_| invalid("the password must be UTF-8"))?;
    let wanted = config.get_target_session_attrs();
    let idle = Some(config.get_keepalives_idle());
    let idle = idle.filter(|&idle| idle != Config::new().get_keepalives_idle());
    let seconds = |time: std::time::Duration| time.as_secs().max(1).to_string();
    let pairs = [
        ("user", config.get_user().map(Into::into)),
        ("password", password.map(Into::into)),
        ("dbname", config.get_dbname().map(Into::into)),
        ("options", config.get_options().map(Into::into)),
        (
            "application_name",
            config.get_application_name().map(Into::into),
        ),
        ("host", list(config.get_hosts(), host)),
        ("hostaddr", list(config.get_hostaddrs(), IpAddr::to_string)),
        ("port", list(config.get_ports(), u16::to_string)),
        ("sslmode", name(config.get_ssl_mode())),
        ("sslnegotiation", name(config.get_ssl_negotiation())),
        ("channel_binding", name(config.get_channel_binding())),
        ("load_balance_hosts", name(config.get_load_balance_hosts())),
        (
            "target_session_attrs",
            name(wanted).filter(|_| wanted != TargetSessionAttrs::Any),
        ),
        (
            "connect_timeout",
            (config.get_connect_timeout()).map(|time| format!("{}ms", time.as_millis())),
        ),
        (
            "tcp_user_timeout",
            (config.get_tcp_user_timeout()).map(|time| time.as_millis().to_string()),
        ),
        ("keepalives", Some(config.get_keepalives().to_string())),
        ("keepalives_idle", idle.map(seconds)),
        (
            "keepalives_interval",
            config.get_keepalives_interval().map(seconds),
        ),
        (
            "keepalives_count",
            config.get_keepalives_retries().map(|n| n.to_string()),
        ),
    ];
    let mut options = Options::default();
    for (key, value) in pairs {
        if let Some(value) = value {
            options.push(key, value);
        }
    }
    Ok(options)
}

/// Takes the hosts, and the rules for choosing among them.
pub(super) fn take_route(options: &mut Options) -> Result<Route, Error> {
    let addresses = take_addresses(options)?;
    let names = options.take_hosts(DEFAULT_PORT, addresses.len().max(1))?;
    if !addresses.is_empty() && addresses.len() != names.len() {
        return Err(invalid("`hostaddr` must list one address for each host"));
    }
    let addresses = addresses.into_iter().chain(std::iter::repeat(None));
    let hosts = (names.iter().zip(addresses)).map(|((name, port), ip)| host(name, *port, ip));
    let hosts = hosts.collect::<Result<_, _>>()?;
    let mut route = Route::new(hosts, options.take_wanted()?);
    let orders = [("disable", false), ("random", true)];
    if options.choice(&["load_balance_hosts"], &orders)? == Some(true) {
        route.shuffle();
    }
    Ok(route)
}

fn take_addresses(options: &mut Options) -> Result<Vec<Option<IpAddr>>, Error> {
    let Some(entry) = options
        .take(&["hostaddr"])
        .filter(|e| !e.value().is_empty())
    else {
        return Ok(Vec::new());
    };
    let parse = |address: &str| match address.trim() {
        "" => Ok(None),
        address => (address.parse().map(Some)).map_err(|_| entry.must_be("an IP address")),
    };
    entry.value().split(',').map(parse).collect()
}

fn host(name: &str, port: u16, address: Option<IpAddr>) -> Result<Host, Error> {
    let socket = |folder: &str| Host::Socket(Path::new(folder).join(format!(".s.PGSQL.{port}")));
    match address {
        Some(ip) if name.is_empty() || name.starts_with('/') => Host::tcp(&ip.to_string(), port),
        Some(ip) => {
            let mut host = Host::tcp(name, port)?;
            if let Host::Tcp { addresses, .. } = &mut host {
                *addresses = vec![ip];
            }
            Ok(host)
        }
        None if name.starts_with('/') => Ok(socket(name)),
        None if name.is_empty() => {
            let folder = SOCKET_FOLDERS.iter().find(|f| Path::new(f).is_dir());
            match folder.filter(|_| cfg!(unix)) {
                Some(folder) => Ok(socket(folder)),
                None => Host::tcp("localhost", port),
            }
        }
        None => Host::tcp(name, port),
    }
}

/// Deals with the options that set nothing here, and refuses any that is unknown.
pub(super) fn finish(mut options: Options) -> Result<(), Error> {
    options.refuse(&["service"], "put the service's options in the URL")?;
    options.refuse(
        &["require_auth", "requirepeer"],
        "authenticate the server with sslmode=verify-full or channel_binding=require",
    )?;
    options.refuse(&["replication"], "a pool serves ordinary sessions")?;
    options.choice(&["gssencmode"], &[("disable", ()), ("prefer", ())])?;
    let utf8 = [("UTF8", ()), ("unicode", ()), ("auto", ())];
    options.choice(&["client_encoding", "encoding", "charset"], &utf8)?;
    // Hints for mechanisms that are never used here, and marks that providers and frameworks add.
    options.take(&[
        "gssdelegation",
        "gsslib",
        "krbsrvname",
        "sslcompression",
        "serverVersion",
        "supa",
        "uselibpqcompat",
        "workaround",
    ]);
    options.finish()
}
