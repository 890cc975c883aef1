//! The entries of a scenario's timeline.

use std::fmt;
use std::time::Duration;

use humantime::format_duration;
use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

use super::Profile;

/// One `[[faults]]` table. Its kind decides which of the other keys it takes.
///
/// It is flat, not an enum, because serde's tagged enums lose the line of a mistake.
#[derive(Clone, Debug, Hash, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fault {
    /// When it begins.
    #[serde(with = "humantime_serde")]
    pub at: Duration,
    /// What happens.
    pub kind: FaultKind,
    /// How long until it heals.
    #[serde(default, with = "humantime_serde")]
    pub lasts: Option<Duration>,
    /// The delay that it adds.
    #[serde(default, with = "humantime_serde")]
    pub delay: Option<Duration>,
    /// The one way that a partition blocks. Without it, both.
    pub blocks: Option<Direction>,
    /// The one application host that it hits, counted from 1. Without it, all.
    pub host: Option<usize>,
    /// How many sessions are killed, or allowed.
    pub sessions: Option<usize>,
    /// The pool's new `max_size`.
    pub size: Option<usize>,
    /// The bytes a second that each connection carries each way.
    pub rate: Option<usize>,
    /// The hook that goes wrong.
    pub hook: Option<Hook>,
}

/// What can happen. A server's faults hit the one that is writable at the time.
#[derive(
    Clone,
    Copy,
    Debug,
    Display,
    Hash,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum FaultKind {
    /// Traffic is held, and delivered when it heals.
    Partition,
    /// Every open connection is lost for good, and neither end is told.
    DropConnections,
    /// Every packet is late.
    Latency,
    /// The server ends its sessions in good order, and its port refuses.
    Restart,
    /// The server's process dies: sockets close without a word, and its port refuses.
    Crash,
    /// The machine goes silent. Once it is back, it resets what is sent on an old connection.
    PowerLoss,
    /// A crash, after which the server accepts dials only to say that it is starting.
    SlowStart,
    /// An administrator kills sessions, the oldest first.
    KillSessions,
    /// The server is slow to answer a new connection, or a cancel.
    SlowHandshake,
    /// The server accepts new connections and never answers them.
    SilentHandshake,
    /// The server refuses sessions beyond a number.
    ConnectionLimit,
    /// The server's password changes. The application learns the new one when it heals.
    PasswordChange,
    /// The standby becomes writable, and the old server stays up, read-only.
    Failover,
    /// The application hosts stop running while their clocks go on.
    Freeze,
    /// The application calls `retire_all`.
    RetireAll,
    /// The application calls `resize`.
    Resize,
    /// Bytes pass slowly, so a session looks idle while a large statement is on its way.
    NarrowLink,
    /// A working session does not show, and cannot be killed, as in another definer's procedure.
    HiddenSessions,
    /// Looks and cancels reach another server, which has sessions of the same numbers.
    Balancer,
    /// The server has lost its cluster. It takes logins and pings, and refuses all work.
    NotReady,
    /// Each commit is stored, and answered with an error.
    CommitError,
    /// A pooler takes logins, and holds every statement.
    PoolerPause,
    /// Another client adds a column to what each SELECT returns.
    Migration,
    /// A hook returns an error.
    HookFails,
    /// A hook never returns.
    HookHangs,
    /// A hook panics.
    HookPanics,
}

/// One of the pool's hooks.
#[derive(
    Clone, Copy, Debug, Display, Hash, PartialEq, Eq, Serialize, Deserialize, VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[expect(missing_docs, reason = "they are the builder's methods")]
pub enum Hook {
    AfterConnect,
    BeforeLoan,
    AfterReturn,
}

/// One way along a link.
#[derive(Clone, Copy, Debug, Display, Hash, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Direction {
    /// From the application to the server.
    Requests,
    /// From the server to the application.
    Replies,
}

impl FaultKind {
    /// The keys that it needs, and those that it may have, beyond `at` and `kind`.
    pub fn keys(self) -> (&'static [&'static str], &'static [&'static str]) {
        match self {
            Self::Partition => (&["lasts"], &["blocks", "host"]),
            Self::DropConnections => (&[], &["lasts", "host"]),
            Self::Latency => (&["lasts", "delay"], &["host"]),
            Self::SlowHandshake => (&["lasts", "delay"], &[]),
            Self::ConnectionLimit => (&["lasts", "sessions"], &[]),
            Self::KillSessions => (&[], &["sessions"]),
            Self::Resize => (&["size"], &[]),
            Self::NarrowLink => (&["lasts", "rate"], &["host"]),
            Self::HookFails | Self::HookHangs | Self::HookPanics => (&["lasts", "hook"], &[]),
            Self::Failover | Self::Migration | Self::RetireAll => (&[], &[]),
            Self::Restart
            | Self::Crash
            | Self::PowerLoss
            | Self::SlowStart
            | Self::SilentHandshake
            | Self::PasswordChange
            | Self::HiddenSessions
            | Self::Balancer
            | Self::NotReady
            | Self::CommitError
            | Self::PoolerPause
            | Self::Freeze => (&["lasts"], &[]),
        }
    }

    /// The one profile that has it, if not both do.
    pub fn profile(self) -> Option<Profile> {
        match self {
            Self::NotReady => Some(Profile::Mysql),
            Self::PoolerPause => Some(Profile::Postgres),
            _ => None,
        }
    }

    /// Whether it is the application's own doing, which excuses no failure.
    pub fn is_deliberate(self) -> bool {
        matches!(self, Self::RetireAll | Self::Resize)
    }
}

impl Fault {
    /// A fault with none of the optional keys.
    pub fn new(at: Duration, kind: FaultKind) -> Self {
        Self {
            at,
            kind,
            lasts: None,
            delay: None,
            blocks: None,
            host: None,
            sessions: None,
            size: None,
            rate: None,
            hook: None,
        }
    }

    /// When it is due to heal.
    pub fn until(&self) -> Duration {
        self.at.saturating_add(self.lasts.unwrap_or_default())
    }

    /// How long after that a late packet may still be on its way.
    pub fn aftermath(&self) -> Duration {
        let delay = self.delay.filter(|_| self.kind == FaultKind::Latency);
        delay.unwrap_or_default()
    }

    /// Whether it touches the application host with this index.
    pub fn hits(&self, host: usize) -> bool {
        self.host.is_none_or(|number| number == host + 1)
    }

    /// The optional keys that it has.
    pub(super) fn keys(&self) -> impl Iterator<Item = &'static str> + Clone {
        [
            ("lasts", self.lasts.is_some()),
            ("delay", self.delay.is_some()),
            ("blocks", self.blocks.is_some()),
            ("host", self.host.is_some()),
            ("sessions", self.sessions.is_some()),
            ("size", self.size.is_some()),
            ("rate", self.rate.is_some()),
            ("hook", self.hook.is_some()),
        ]
        .into_iter()
        .filter_map(|(key, present)| present.then_some(key))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.kind)?;
        if let Some(direction) = self.blocks {
            write!(f, " of {direction}")?;
        }
        if let Some(delay) = self.delay {
            write!(f, " of {}", format_duration(delay))?;
        }
        if let Some(number) = self.sessions.or(self.size) {
            write!(f, " ({number})")?;
        }
        if let Some(rate) = self.rate {
            write!(f, " of {rate} bytes a second")?;
        }
        if let Some(hook) = self.hook {
            write!(f, " in {hook}")?;
        }
        if let Some(host) = self.host {
            write!(f, " on host {host}")?;
        }
        match self.lasts {
            Some(lasts) => write!(f, " for {}", format_duration(lasts)),
            None => Ok(()),
        }
    }
}
