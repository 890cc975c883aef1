//! A snapshot of a pool, to print, serialise or export.

mod histogram;
mod phase;

use std::fmt;
use std::time::Duration;

use serde::{Serialize, Serializer};

pub use self::histogram::Histogram;
#[doc(hidden)]
pub use self::phase::{Phase, Transitions};

/// A pool at one instant. It prints as a few lines for a person, and serialises with times in
/// seconds.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The `name` setting.
    pub name: String,
    /// How many connections are kept open.
    pub min_size: usize,
    /// The bound on connections, after any `resize`.
    pub max_size: usize,
    /// How many connections the server allows, if it has said.
    pub server_limit: Option<usize>,
    /// Connections by state.
    pub connections: Connections,
    /// Callers in the queue.
    pub waiting: usize,
    /// Lent connections as a share of `max_size`.
    pub utilisation: f64,
    /// How long dials have been failing, if they are.
    #[serde(serialize_with = "as_seconds")]
    pub outage: Option<Duration>,
    /// The last failure of a dial, a check, a reset or a hook, however old.
    pub last_error: Option<String>,
    /// The warnings that are on.
    pub warnings: Vec<Warning>,
    /// Counts since the pool was built.
    pub totals: Totals,
    /// From asking for a connection to having it. Sampled above 25,600 loans a second.
    pub wait_time: Histogram,
    /// From having a connection to giving it back. Sampled in the same way.
    pub use_time: Histogram,
    /// How long each successful dial took.
    pub connect_time: Histogram,
    /// Changes of state since the pool was built.
    #[serde(skip)]
    #[doc(hidden)]
    pub transitions: Transitions,
}

/// Defines a struct of counts that can be listed by name and added up.
macro_rules! counts {
    ($(#[$doc:meta])* $name:ident: $number:ty {
        $($(#[$field_doc:meta])* $field:ident,)+
        $(; $(#[$nested_doc:meta])* $nested:ident: $type:ty,)?
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $number,)+
            $($(#[$nested_doc])* pub $nested: $type,)?
        }

        impl $name {
            /// Each plain count, with its field's name.
            pub fn iter(&self) -> impl Iterator<Item = (&'static str, $number)> + use<> {
                [$((stringify!($field), self.$field)),+].into_iter()
            }

            fn merge(&mut self, other: &Self) {
                $(self.$field += other.$field;)+
                $(self.$nested.merge(&other.$nested);)?
            }
        }
    };
}

counts! {
    /// Connections by state.
    Connections: usize {
        /// In a borrower's hands.
        lent,
        /// Waiting for a borrower.
        idle,
        /// Being dialled.
        opening,
        /// Under a check or the `before_loan` hook.
        checking,
        /// Under a reset or the `after_return` hook.
        resetting,
        /// Being closed.
        closing,
    }
}

counts! {
    /// Counts since the pool was built.
    Totals: u64 {
        /// Leases given out.
        loans,
        /// Callers whose deadline passed in the queue.
        timeouts,
        /// Callers turned away because `max_waiters` were waiting.
        queue_full,
        /// Callers that failed early with a dial's error.
        failed_in_outage,
        /// Leases held past `leak_warning`.
        leaks,
        /// Connections opened, for any reason.
        opened,
        /// Of those opened, the ones that replaced a dead connection.
        rebuilt,
        /// Dead connections that the pool found before a caller did.
        found_dead_while_idle,
        /// Dials that failed or ran out of time.
        failed_dials,
        /// Checks begun.
        checks,
        /// Resets begun.
        resets,
        /// Reads and transactions that were run again.
        retries,
        /// Reads that shared another caller's loan.
        pipelined,
        ;
        /// Connections closed, by reason.
        closed: Closed,
    }
}

counts! {
    /// Connections closed, by reason.
    Closed: u64 {
        /// It died, or stopped answering.
        dead,
        /// It went unused for `idle_timeout`.
        idle_timeout,
        /// It reached `max_lifetime`.
        lifetime,
        /// By `retire_all`, a failover or the end of its runtime.
        retired,
        /// By `resize`.
        surplus,
        /// Its borrower, a hook or the backend would not have it used again.
        discarded,
        /// Its borrower took it out of the pool.
        detached,
        /// By `close`.
        pool_closed,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CloseReason {
    Dead,
    IdleTimeout,
    Lifetime,
    Retired,
    Surplus,
    Discarded,
    Detached,
    PoolClosed,
}

impl Connections {
    /// Connections in any state: what `max_size` bounds.
    pub fn total(&self) -> usize {
        self.iter().map(|(_, count)| count).sum()
    }
}

impl Closed {
    /// Connections closed for any reason.
    pub fn total(&self) -> u64 {
        self.iter().map(|(_, count)| count).sum()
    }

    pub(crate) fn count(&mut self, reason: CloseReason) {
        *match reason {
            CloseReason::Dead => &mut self.dead,
            CloseReason::IdleTimeout => &mut self.idle_timeout,
            CloseReason::Lifetime => &mut self.lifetime,
            CloseReason::Retired => &mut self.retired,
            CloseReason::Surplus => &mut self.surplus,
            CloseReason::Discarded => &mut self.discarded,
            CloseReason::Detached => &mut self.detached,
            CloseReason::PoolClosed => &mut self.pool_closed,
        } += 1;
    }
}

/// A sign of trouble. It is logged when it comes on and when it clears.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Warning {
    /// No connection has been idle for 30 s.
    NoIdleConnection,
    /// More than 80% of `max_size` has been lent for a minute.
    HighUse,
    /// Five or more dead connections were replaced within a minute.
    RebuildBurst,
    /// `max_size` is above what the server allows.
    AboveServerLimit,
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoIdleConnection => "no connection has been idle for 30 s",
            Self::HighUse => "over 80% of max_size has been in use for a minute",
            Self::RebuildBurst => "five or more connections died and were rebuilt within a minute",
            Self::AboveServerLimit => "max_size is above the server's connection limit",
        })
    }
}

impl Stats {
    /// Adds another pool's figures, for a backend that is made of several pools.
    #[doc(hidden)]
    pub fn merge(&mut self, other: &Self) {
        self.min_size += other.min_size;
        self.max_size += other.max_size;
        self.connections.merge(&other.connections);
        self.waiting += other.waiting;
        self.utilisation = self.connections.lent as f64 / self.max_size as f64;
        self.outage = self.outage.max(other.outage);
        self.last_error = self.last_error.take().or_else(|| other.last_error.clone());
        for warning in &other.warnings {
            if !self.warnings.contains(warning) {
                self.warnings.push(*warning);
            }
        }
        self.totals.merge(&other.totals);
        self.wait_time.merge(&other.wait_time);
        self.use_time.merge(&other.use_time);
        self.connect_time.merge(&other.connect_time);
        self.transitions.merge(&other.transitions);
    }
}

impl fmt::Display for Connections {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} lent, {} idle", self.lent, self.idle)?;
        let mut passing = self.iter().skip(2).filter(|&(_, count)| count > 0);
        passing.try_for_each(|(state, count)| write!(f, ", {count} {state}"))
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { connections, .. } = self;
        writeln!(
            f,
            "pool {:?}: {} of {} connections ({connections}), {} waiting, {:.0}% in use",
            self.name,
            connections.total(),
            self.max_size,
            self.waiting,
            self.utilisation * 100.,
        )?;
        writeln!(f, "  totals   {}", listed(self.totals.iter()))?;
        writeln!(f, "  closed   {}", listed(self.totals.closed.iter()))?;
        writeln!(f, "  wait     {}", self.wait_time)?;
        writeln!(f, "  use      {}", self.use_time)?;
        write!(f, "  connect  {}", self.connect_time)?;
        if let Some(outage) = self.outage {
            write!(f, "\n  outage   dials have failed for {}", Brief(outage))?;
        }
        if let Some(error) = &self.last_error {
            write!(f, "\n  last error: {error}")?;
        }
        (self.warnings.iter()).try_for_each(|warning| write!(f, "\n  warning: {warning}"))
    }
}

fn listed(counts: impl Iterator<Item = (&'static str, u64)>) -> String {
    let listed: Vec<_> = counts
        .filter(|&(_, count)| count > 0)
        .map(|(name, count)| format!("{} {count}", name.replace('_', " ")))
        .collect();
    if listed.is_empty() {
        "none yet".into()
    } else {
        listed.join(", ")
    }
}

fn as_seconds<S: Serializer>(time: &Option<Duration>, serializer: S) -> Result<S::Ok, S::Error> {
    time.map(|time| time.as_secs_f64()).serialize(serializer)
}

/// A duration with no more digits than a person wants.
pub(crate) struct Brief(pub(crate) Duration);

impl fmt::Display for Brief {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{:.1?}", self.0).replace(".0", ""))
    }
}
