//! The rules that keep borrowers apart, and writes exact.

use std::time::Duration;

use super::view::{MOMENT, View};
use super::{Finding, show};
use crate::records::{Outcome, Statement, Time};
use crate::scenario::Action;

/// How soon what a borrower left must be undone, beyond the round trips that it takes.
const PROMPTLY: Duration = Duration::from_secs(1);

/// Each two statements of different requests that one session ran one after the other.
fn handovers<'a>(view: &View<'a>) -> impl Iterator<Item = (&'a Statement, &'a Statement)> {
    let pairs = view
        .connections
        .iter()
        .flat_map(|c| c.statements.windows(2));
    pairs
        .map(|pair| (&pair[0], &pair[1]))
        .filter(|(earlier, later)| earlier.request != later.request)
}

pub(super) fn lent_twice(view: &View<'_>) -> Finding {
    handovers(view).find_map(|(earlier, later)| {
        let holder = &view.records.requests[earlier.request];
        // A call on the pool may be retried elsewhere, so only a lease has a known extent.
        let held = holder.leased.is_some() && later.began < view.released(holder);
        let detail = || {
            format!(
                "a statement ran on a connection that a {} held",
                holder.action
            )
        };
        held.then(|| (later.began, detail()))
    })
}

pub(super) fn clean_session(view: &View<'_>) -> Finding {
    let mut statements = view.connections.iter().flat_map(|c| &c.statements);
    let inherited = statements.find(|statement| statement.inherited).map(|s| {
        let detail = "a statement ran with another request's transaction or variable";
        (s.began, detail.to_owned())
    });
    // Had its sender waited for the reply, the later statement would have come a while after.
    // Only reads may share a connection in that way.
    let is_read = |s: &Statement| view.records.requests[s.request].action == Action::Read;
    let queued = handovers(view)
        .filter(|(earlier, later)| !(is_read(earlier) && is_read(later)))
        .find(|(earlier, later)| {
            earlier
                .ended
                .is_none_or(|ended| later.began < ended + MOMENT)
        })
        .map(|(_, later)| {
            (
                later.began,
                "a statement waited behind another request's".to_owned(),
            )
        });
    let mut requests = view.requests.iter().map(|&(_, request)| request);
    let crossed = requests
        .find(|request| request.outcome == Outcome::WrongAnswer)
        .map(|request| {
            (
                request.ended,
                format!("a {} {}", request.action, request.error),
            )
        });
    [inherited, queued, crossed].into_iter().flatten().min()
}

pub(super) fn prompt_cleanup(view: &View<'_>) -> Finding {
    // Cancels take turns on the one spare connection.
    let turns = 3 * view.scenario.network.round_trip() * view.largest_size() as u32;
    let limit = PROMPTLY + view.slack() + turns;
    let sound = view.connections.iter().filter(|c| c.death.is_none());
    let remains = sound.flat_map(|connection| {
        let statements = connection.statements.iter();
        let leftovers = connection.leftovers.iter();
        let running = statements.map(|s| (s.request, s.ended, "its statement was still running"));
        running.chain(leftovers.map(|l| (l.request, l.cleared, "the server still held its state")))
    });
    let late = remains.filter_map(|(request, undone, what)| {
        let request = &view.records.requests[request];
        let due = view.released(request).checked_add(limit)?;
        (undone.unwrap_or(Time::MAX) > due).then_some(())?;
        // Errands from a fault may tie up the spare for a while after it.
        view.calm_over(request.began.saturating_sub(2 * view.longest_dial()), due)?;
        let detail = format!("{} after a {} ended, {what}", show(limit), request.action);
        Some((due, detail))
    });
    late.min()
}

pub(super) fn cancel_target(view: &View<'_>) -> Finding {
    let statements = view.connections.iter().flat_map(|c| &c.statements);
    statements.filter(|s| s.cancelled).find_map(|statement| {
        let request = &view.records.requests[statement.request];
        // A caller that got a retry's answer, or any other error, was not waiting for this one.
        let hit = request.outcome == Outcome::OtherError && Some(request.ended) >= statement.ended;
        let detail = || {
            format!(
                "a cancel stopped a {} whose caller was waiting",
                request.action
            )
        };
        hit.then(|| (request.ended, detail()))
    })
}

pub(super) fn exactly_once(view: &View<'_>) -> Finding {
    view.requests.iter().find_map(|&(id, request)| {
        let stored = view.records.stored.get(&id).copied().unwrap_or(0);
        let all = request.action.rows();
        let right = match request.outcome {
            Outcome::Ok | Outcome::WrongAnswer => stored == all,
            Outcome::OutcomeUnknown | Outcome::GaveUp | Outcome::Hung => {
                [0, all].contains(&stored) || request.action.calls() && stored < all
            }
            _ => stored == 0,
        };
        let (action, outcome) = (request.action, request.outcome);
        let detail =
            || format!("a {action} ended as {outcome}, and {stored} of its rows are stored");
        (!right).then(|| (request.ended, detail()))
    })
}
