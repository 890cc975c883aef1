//! The rules on sizes, rates, deadlines and turns.

use std::time::Duration;

use super::view::{MOMENT, View, levels};
use super::{Finding, show};
use crate::records::{Connection, Outcome, Request, Time};
use crate::scenario::{Action, Profile};
use crate::workload::{CLOSE_DEADLINE, longest_work};

/// Dials that may fail for each server in `DIAL_WINDOW`, beyond those under way at a fault.
const FAILED_DIALS: usize = 50;
const DIAL_WINDOW: Duration = Duration::from_secs(10);

/// How long the pool may take to find that a young call has stalled.
const STALL: Duration = Duration::from_secs(5);

pub(super) fn size(view: &View<'_>) -> Finding {
    let sizes = view.scenario.sizes(view.config);
    let allowed = |time| {
        let so_far = sizes.iter().filter(|&&(from, _)| from <= time);
        so_far.map(|&(_, size)| size).max().unwrap_or_default()
    };
    let over = |counts: fn(&Connection) -> bool, spare: usize, what: &str| {
        let counted = view.connections.iter().filter(|c| counts(c));
        let early = view.records.imprecision;
        let levels =
            levels(counted.map(|c| (c.dialled, c.closed.map(|t| t.saturating_sub(early)))));
        let (time, open) = levels
            .into_iter()
            .find(|&(t, open)| open > allowed(t) + spare)?;
        Some((
            time,
            format!("{open} {what}, with a `max_size` of {}", allowed(time)),
        ))
    };
    over(|_| true, 1, "sockets were open").or_else(|| {
        over(
            |c| !c.statements.is_empty(),
            0,
            "connections served callers",
        )
    })
}

pub(super) fn capacity(view: &View<'_>) -> Finding {
    let audit = view.audit()?;
    let (_, size) = view.scenario.sizes(view.config).pop()?;
    let detail = format!(
        "only {} of {size} leases could be held: {}",
        audit.held, audit.error
    );
    (audit.held < size).then_some((audit.began, detail))
}

pub(super) fn dial_rate(view: &View<'_>) -> Finding {
    let failed = view
        .connections
        .iter()
        .filter(|c| c.opened.is_none() && c.errand.is_none());
    let failed: Vec<_> = failed.map(|connection| connection.dialled).collect();
    let good = view.connections.iter().filter(|c| !c.statements.is_empty());
    let good: Vec<_> = good.map(|connection| connection.dialled).collect();
    failed.iter().enumerate().find_map(|(index, &from)| {
        // A dial that gets through shows that the server takes connections, and ends the backoff.
        let next_good = good.get(good.partition_point(|&time| time <= from));
        let to = next_good
            .map_or(Time::MAX, |&time| time)
            .min(from + DIAL_WINDOW);
        let count = failed[index..].partition_point(|&time| time < to);
        (count > FAILED_DIALS).then_some(())?;
        let faults = view.records.faults.iter();
        let faults = faults
            .filter(|span| span.began < to && from <= span.healed)
            .count();
        let most = (FAILED_DIALS + faults * view.largest_size()) * view.scenario.servers();
        let detail = format!("{count} dials in a row failed within {}", show(DIAL_WINDOW));
        (count > most).then_some((from, detail))
    })
}

/// When a request that takes its own lease stopped waiting for it.
fn wait_ended(request: &Request) -> Option<Time> {
    request
        .action
        .leases()
        .then(|| request.leased.unwrap_or(request.ended))
}

pub(super) fn deadline(view: &View<'_>) -> Finding {
    let acquire_timeout = view.config.acquire_timeout;
    view.requests.iter().find_map(|&(_, request)| {
        let (action, began) = (request.action, request.began);
        if request.outcome == Outcome::Hung {
            return Some((began, format!("a {action} never ended")));
        }
        if let Some(ended) = wait_ended(request)
            && ended > began + acquire_timeout + MOMENT + view.records.imprecision
            && !view.was_frozen(began, ended)
        {
            return Some((began, format!("a {action} waited {}", show(ended - began))));
        }
        let calm = view.calm_over(request.ended, request.ended)?;
        // The pool asks about a call less often as it grows older.
        let age = calm.span.start.saturating_sub(began);
        let work = longest_work(view.config, action, request.takes, request.bytes);
        let attempt = acquire_timeout + work + STALL + view.longest_dial();
        let attempts = if action == Action::Read { 2 } else { 1 };
        let due = began + 2 * age + attempts * attempt + request.holds + view.slack();
        let detail = || format!("a {action} took {}", show(request.ended - began));
        (request.ended > due).then(|| (began, detail()))
    })
}

pub(super) fn order(view: &View<'_>) -> Finding {
    let mut last_turn = Time::ZERO;
    view.requests.iter().find_map(|&(_, request)| {
        let overtook = request
            .leased
            .filter(|&leased| leased + view.records.imprecision < last_turn);
        last_turn = last_turn.max(earliest_turn(view, request).unwrap_or_default());
        let detail = "a caller got a lease while an earlier one still waited";
        overtook.map(|leased| (leased, detail.to_owned()))
    })
}

/// A time until which a request was certainly waiting for its turn.
///
/// On MySQL, `acquire` may go on to clear the last borrower's insert id. That takes a round trip, or
/// any time at all if the connection or the network is bad.
fn earliest_turn(view: &View<'_>, request: &Request) -> Option<Time> {
    let (began, ended) = (request.began, wait_ended(request)?);
    if view.profile == Profile::Postgres {
        return Some(ended);
    }
    view.calm_over(began, ended)?;
    let is_sound = view.unnoticed_deaths(began, ended).next().is_none();
    is_sound.then(|| ended.saturating_sub(view.scenario.network.round_trip()))
}

pub(super) fn close(view: &View<'_>) -> Finding {
    let Some(audit) = view.audit() else {
        return Some((
            view.records.ended,
            "the run broke off before `close`".to_owned(),
        ));
    };
    let imprecision = view.records.imprecision;
    let closed = audit
        .closed
        .unwrap_or(Time::MAX)
        .saturating_sub(imprecision);
    let has_socket = |c: &&Connection| {
        c.closed
            .is_none_or(|t| t > closed + view.slack() + imprecision)
    };
    // A server keeps a session that it cannot hear from, and one that is running a statement.
    let has_session = |c: &&Connection| {
        let running = c.statements.last().is_some_and(|s| s.ended.is_none());
        let left = c.closed.unwrap_or(Time::MAX);
        let set_out = left.saturating_sub(MOMENT);
        let heard = left > audit.began || view.calm_over(set_out, left + view.slack()).is_some();
        c.opened.is_some() && c.ended.is_none() && c.death.is_none() && heard && !running
    };
    let detail = if closed > audit.closing + CLOSE_DEADLINE + MOMENT {
        "`close` overran its deadline"
    } else if view.connections.iter().any(has_socket) {
        "a socket was open after `close`"
    } else if view.connections.iter().any(has_session) {
        "the server still had a session after `close`"
    } else if audit.tasks_left > 0 {
        "a task was still running after `close`"
    } else {
        return None;
    };
    Some((audit.closing, detail.to_owned()))
}
