//! The rules on what the pool does unasked.

use std::time::Duration;

use super::view::{View, levels};
use super::{Finding, show};
use crate::records::{Cause, Connection, Time};
use crate::scenario::{Action, FaultKind};

/// The longest pause between dials when nobody waits, with room to spare.
const LONGEST_BACKOFF: Duration = Duration::from_secs(6);

/// The longest that a check, a close and the timers around them may take.
fn chore(view: &View<'_>) -> Duration {
    2 * view.config.connect_timeout + Duration::from_secs(1) + view.slack()
}

/// Whether a leaked lease may have been this connection at that time.
fn is_leaked(view: &View<'_>, connection: &Connection, time: Time) -> bool {
    let borrower = view.last_borrower(connection, time);
    borrower.is_some_and(|request| request.action == Action::Leak && view.released(request) > time)
}

fn leaks(view: &View<'_>, time: Time) -> usize {
    let connections = view.connections.iter();
    connections.filter(|c| is_leaked(view, c, time)).count()
}

pub(super) fn eviction(view: &View<'_>) -> Finding {
    let half_limit = view.scenario.server.wait_timeout.map(|limit| limit / 2);
    let keepalive = view
        .config
        .keepalive?
        .min(half_limit.unwrap_or(Duration::MAX));
    let limit = keepalive + chore(view);
    view.connections.iter().find_map(|connection| {
        let death = connection.death?;
        let closed = connection.closed.unwrap_or(Time::MAX);
        (closed > death.at + limit).then_some(())?;
        view.calms.iter().find_map(|calm| {
            let mut from = calm.span.start.max(death.at);
            // Any request may have held it, and its records would not show that.
            let holders = view.requests.iter().map(|&(_, request)| request);
            let could_hold = from + limit;
            for request in holders.take_while(|request| request.began <= could_hold) {
                from = from.max(request.ended);
            }
            let due = from + limit;
            let kept = due < calm.span.end.min(closed) && !is_leaked(view, connection, due);
            let detail = format!(
                "a connection was still open {} after its death",
                show(limit)
            );
            kept.then_some((due, detail))
        })
    })
}

pub(super) fn refill(view: &View<'_>) -> Finding {
    let limit = view.longest_dial() + LONGEST_BACKOFF + chore(view);
    let pooled = view.connections.iter().filter(|c| c.is_pooled());
    // A leaked lease keeps its place in the pool, whatever has become of its socket.
    let gone = |c: &Connection| c.closed.filter(|&closed| !is_leaked(view, c, closed));
    let levels = levels(pooled.map(|c| (c.opened.unwrap_or_default(), gone(c))));
    let wanted = view.config.min_size.min(view.smallest_size());
    let starts = std::iter::once((Time::ZERO, 0)).chain(levels.iter().copied());
    let ends = levels.iter().map(|&(time, _)| time).chain([Time::MAX]);
    let mut short_since = None;
    for ((start, open), end) in starts.zip(ends) {
        short_since = (open < wanted).then(|| short_since.unwrap_or(start));
        let Some(since) = short_since else { continue };
        for calm in &view.calms {
            let due = since.max(calm.span.start).saturating_add(limit);
            // So does any lease, until its borrower is done.
            if (start..end.min(calm.span.end)).contains(&due)
                && open + view.outstanding(due, due) < wanted
            {
                let detail = format!("the pool stayed below `min_size` for {}", show(limit));
                return Some((due, detail));
            }
        }
    }
    None
}

pub(super) fn retirement(view: &View<'_>) -> Finding {
    let spans = view.records.faults.iter();
    let retire_alls = spans.filter(|span| span.fault.kind == FaultKind::RetireAll);
    let retire_alls: Vec<_> = retire_alls
        .map(|span| (span.fault.at, span.began))
        .collect();
    let lent_late = view.connections.iter().find_map(|connection| {
        let opened = connection.opened?;
        let began = view.records.requests[connection.statements.last()?.request].began;
        // Its age counts from the end of its dial, which is before its first statement.
        let first_used = connection.statements.first()?.began;
        let aged = view.config.max_lifetime.map(|age| first_used + age);
        let retired = retire_alls
            .iter()
            .filter(|&&(due, _)| due > opened)
            .map(|&(_, called)| called)
            .min();
        let reasons = [(aged, "`max_lifetime`"), (retired, "`retire_all`")];
        reasons.into_iter().find_map(|(due, why)| {
            let late = due? + view.slack() < began;
            late.then(|| (began, format!("a connection was lent after {why}")))
        })
    });
    lent_late.or_else(|| idle_too_long(view))
}

fn idle_too_long(view: &View<'_>) -> Finding {
    let limit = view.config.idle_timeout? + view.longest_dial() + chore(view);
    let requests = || view.requests.iter().map(|&(_, request)| request);
    let busy = levels(requests().map(|request| (request.began, Some(request.ended))));
    let next_starts = busy
        .iter()
        .skip(1)
        .map(|&(time, _)| time)
        .chain([Time::MAX]);
    busy.iter()
        .zip(next_starts)
        .find_map(|(&(from, level), next)| {
            let due = from + limit;
            (level == 0 && due < next).then_some(())?;
            view.calm_over(from, due)?;
            let old = |c: &&&Connection| c.is_open_at(from) && c.is_open_at(due);
            let kept = view.connections.iter().filter(old).count();
            let detail = format!("{kept} connections outlived `idle_timeout`");
            (kept > view.config.min_size + leaks(view, due)).then_some((due, detail))
        })
}

pub(super) fn idle_limit(view: &View<'_>) -> Finding {
    let limit = view.scenario.server.wait_timeout?;
    view.connections.iter().find_map(|connection| {
        let death = connection.death.filter(|d| d.cause == Cause::Expired)?;
        // An expiry under a borrower ends a calm, so it does not count here.
        view.calm_over(death.at.saturating_sub(limit), death.at)?;
        let detail = "the server expired a connection that sat idle in the pool";
        Some((death.at, detail.to_owned()))
    })
}
