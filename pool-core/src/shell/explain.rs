//! The words of the pool's own errors. Each should be enough to solve its incident.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::Duration;

use super::holders::Site;
use crate::machine::{Census, Holder, Refusal, Span};
use crate::stats::Brief;
use crate::{Config, Error, ErrorKind};

const SITES_SHOWN: usize = 8;
/// An upkeep task that is this late is not running at all.
const STALLED: Span = Span::millis(250);
const OWN_RUNTIME: &str = "for a pool that is shared between runtimes, set `own_runtime`";

/// `from_elsewhere` says that the caller was not on the runtime that does the pool's upkeep.
pub(super) fn refusal(
    config: &Config,
    limit: Duration,
    from_elsewhere: bool,
    refusal: Refusal,
) -> Error {
    let name = &config.name;
    match refusal {
        Refusal::Closed => Error::new(ErrorKind::Closed, format!("pool {name:?} is closed")),
        Refusal::WouldQueue => Error::new(
            ErrorKind::Busy,
            format!("pool {name:?} is busy: every connection is taken"),
        ),
        Refusal::QueueFull(census) => {
            let problem = format!("{} callers wait already (`max_waiters`)", census.waiting);
            diagnosis(config, &problem, &census, false)
        }
        Refusal::TimedOut(census) if from_elsewhere && census.upkeep_is_late(STALLED) => {
            Error::new(
                ErrorKind::Runtime,
                format!(
                    "pool {name:?} had no connection after {}, because the runtime that it was \
                     built on is not running; {OWN_RUNTIME}",
                    Brief(limit)
                ),
            )
        }
        Refusal::TimedOut(census) => timeout(config, limit, &census),
        Refusal::Failed(error) => {
            let kind = error.kind();
            error.reframe(kind, format_args!("pool {name:?} has no connection"))
        }
    }
}

pub(super) fn timeout(config: &Config, limit: Duration, census: &Census) -> Error {
    let problem = format!("no connection after {}", Brief(limit));
    diagnosis(config, &problem, census, census.server_is_silent)
}

pub(super) fn unfinished_close(config: &Config, limit: Duration, census: &Census) -> Error {
    let Census { connections, .. } = census;
    let mut text = format!(
        "pool {:?} did not finish closing within {} ({connections})",
        config.name,
        Brief(limit)
    );
    add_holders(&mut text, &census.holders);
    if connections.total() > connections.lent {
        text.push_str("; the connections that the server did not answer on are dropped");
    }
    let kind = match connections.lent {
        0 => ErrorKind::Unavailable,
        _ => ErrorKind::Busy,
    };
    Error::new(kind, text)
}

#[cold]
pub(crate) fn forked(config: &Config) -> Error {
    let message = format!(
        "pool {:?} was built before this process was forked, and its connections are the \
         parent's; build a new pool in the child",
        config.name
    );
    Error::new(ErrorKind::Misuse, message)
}

pub(super) fn paused_clock<E>(error: Error<E>) -> Error<E> {
    let cause = "tokio's clock is paused, so deadlines pass before a real server can answer (set \
                 `own_runtime`)";
    let kind = error.kind();
    error.reframe(kind, cause)
}

pub(super) fn ended_runtime<E>(error: Error<E>) -> Error<E> {
    // Whether a write was applied matters more to a program than why it cannot be known.
    let kind = match error.kind() {
        ErrorKind::OutcomeUnknown => ErrorKind::OutcomeUnknown,
        _ => ErrorKind::Runtime,
    };
    let cause = format_args!("the runtime that opened this connection has ended ({OWN_RUNTIME})");
    error.reframe(kind, cause)
}

/// Busy or down, the counts, the holders, and the last dial's error.
fn diagnosis(config: &Config, problem: &str, census: &Census, silent: bool) -> Error {
    let Census { connections, .. } = census;
    let (kind, state) = match census.last_dial.as_ref().map(Error::kind) {
        // With no room for a dial, the last one says nothing about the server now.
        Some(_) if connections.lent >= census.max_size => (ErrorKind::Busy, "is busy"),
        Some(ErrorKind::Busy) => (ErrorKind::Busy, "is waiting for room on its server"),
        Some(_) => (ErrorKind::Unavailable, "cannot connect to its server"),
        None if silent => (ErrorKind::Unavailable, "is waiting for its server"),
        None => (ErrorKind::Busy, "is busy"),
    };
    let mut text = format!(
        "pool {:?} {state}: {problem} (max_size {}: {connections}; {} waiting)",
        config.name, census.max_size, census.waiting
    );
    text.push_str(census.about_holders.get_or_init(|| {
        let mut about = String::new();
        add_holders(&mut about, &census.holders);
        add_deadlock(&mut about, census);
        about
    }));
    match &census.last_dial {
        Some(error) => error.clone().reframe(kind, text + "; last dial"),
        None => Error::new(kind, text),
    }
}

fn add_holders(text: &mut String, holders: &[Holder]) {
    let mut by_site = BTreeMap::<_, Vec<Span>>::new();
    for holder in holders {
        let site = (holder.site.file(), holder.site.line());
        by_site.entry(site).or_default().push(holder.held);
    }
    let mut groups: Vec<_> = by_site.into_iter().collect();
    groups.iter_mut().for_each(|(_, ages)| ages.sort());
    groups.sort_by_key(|(_, ages)| Reverse((ages.len(), ages.last().copied())));
    for ((file, line), ages) in groups.iter().take(SITES_SHOWN) {
        let [least, most] = [0, ages.len() - 1].map(|at| Brief(ages[at].into()).to_string());
        let _ = write!(text, "; {} held at {file}:{line} for {least}", ages.len());
        if most != least {
            let _ = write!(text, " to {most}");
        }
    }
    if let Some(more @ 1..) = groups.len().checked_sub(SITES_SHOWN) {
        let _ = write!(text, "; more at {more} other places");
    }
}

fn add_deadlock(text: &mut String, census: &Census) {
    let mut pairs = BTreeMap::<_, usize>::new();
    for holder in &census.holders {
        if let Some(waits_at) = holder.waits_at {
            *pairs.entry((holder.site, waits_at)).or_default() += 1;
        }
    }
    let Some((&(first, second), _)) = pairs.iter().max_by_key(|&(_, count)| count) else {
        return;
    };
    let (stuck, lent) = (pairs.values().sum::<usize>(), census.holders.len());
    let verdict = if stuck >= census.max_size {
        "deadlock"
    } else {
        "risk of deadlock"
    };
    let _ = write!(
        text,
        "; {verdict}: {stuck} of the {lent} leases belong to tasks that are waiting for a second \
         connection (the first taken at {}, the second asked for at {}). Pass the lease or the \
         transaction down, drop it first, or take both at once with `acquire_many`",
        Site(first),
        Site(second),
    );
}
