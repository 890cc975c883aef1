//! The rules on failed requests. They apply in every calm, not only after the last fault.

use std::time::Duration;

use serde::Serialize;

use super::Finding;
use super::view::{Calm, View};
use crate::records::{Connection, Outcome, Request, Time};
use crate::scenario::Action;

/// The limits that `docs/guarantees.md` states for raw writes.
const RAW_GRACE: Duration = Duration::from_secs(5);
const BACKGROUND_PACE: Duration = Duration::from_secs(1);

/// How one host came back from a fault.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Recovery {
    /// The application host's index.
    pub host: usize,
    /// When the fault was over.
    #[serde(serialize_with = "crate::records::seconds")]
    pub healed: Time,
    /// 1 if no request failed afterwards, 2 if none failed that began after the first failure, and
    /// so on.
    pub requests: usize,
    /// From the start of the first request to the first success.
    #[serde(serialize_with = "crate::records::maybe_seconds")]
    pub took: Option<Duration>,
}

pub(super) fn recoveries(view: &View<'_>) -> Vec<Recovery> {
    let after_faults = view.calms.iter().filter(|calm| calm.follows_fault);
    let recoveries = after_faults.filter_map(|calm| {
        let first = view.requests_in(calm).next()?;
        let successes = view.requests_in(calm).filter(|r| r.outcome == Outcome::Ok);
        Some(Recovery {
            host: view.host,
            healed: calm.span.start,
            requests: failures_in_a_row(view, calm).len() + 1,
            took: successes.map(|success| success.ended - first.began).min(),
        })
    });
    recoveries.collect()
}

/// The most failures in a calm of which each began after the one before had ended.
///
/// Only a write can find out that a server is read-only, and it may come long after another request
/// has met a later fault. So those failures form a row of their own.
fn failures_in_a_row<'a>(view: &View<'a>, calm: &Calm) -> Vec<&'a Request> {
    let mut failures: Vec<_> = view
        .requests_in(calm)
        .filter(|r| view.let_down(r))
        .collect();
    failures.sort_by_key(|failure| failure.ended);
    let (mut refused, mut others) = (Vec::<&Request>::new(), Vec::new());
    for failure in failures {
        let row = match failure.outcome {
            Outcome::ReadOnly => &mut refused,
            _ => &mut others,
        };
        if row
            .last()
            .is_none_or(|last| known_to_pool(view, last) < failure.began)
        {
            row.push(failure);
        }
    }
    std::cmp::max_by_key(refused, others, Vec::len)
}

/// The pool does not see a raw write refused. It learns of the demotion from the reset that follows.
/// Once it has long found no writable server, it learns of one from a search in the background.
fn known_to_pool(view: &View<'_>, failure: &Request) -> Time {
    if (failure.action, failure.outcome) != (Action::RawBegin, Outcome::ReadOnly) {
        return failure.ended;
    }
    let earlier = view.requests.iter().rev().map(|&(_, request)| request);
    let searching = earlier
        .filter(|request| request.ended <= failure.ended)
        .take_while(|request| request.outcome != Outcome::Ok || request.action.rows() == 0)
        .filter(|r| {
            r.action == Action::RawBegin && r.outcome != Outcome::Ok
                || r.outcome == Outcome::ReadOnly
        });
    match searching.last() {
        Some(first) if first.ended + RAW_GRACE <= failure.ended => {
            failure.ended + BACKGROUND_PACE + view.longest_dial()
        }
        _ => failure.ended + 4 * view.scenario.network.round_trip(),
    }
}

pub(super) fn second_request(view: &View<'_>) -> Finding {
    let mut after_faults = view.calms.iter().filter(|calm| calm.follows_fault);
    after_faults.find_map(|calm| {
        let second = *failures_in_a_row(view, calm).get(1)?;
        finding(second, "although it began after the first failure")
    })
}

pub(super) fn first_request(view: &View<'_>) -> Finding {
    let mut after_faults = view.calms.iter().filter(|calm| calm.follows_fault);
    after_faults.find_map(|calm| {
        let first = view.requests_in(calm).next()?;
        let promised = first.outcome != Outcome::ReadOnly && was_at_rest(view, first.began);
        (promised && view.let_down(first)).then_some(())?;
        finding(first, "although the pool was at rest")
    })
}

/// Whether no earlier request was under way, and no dead connection had a reply to vouch for it.
fn was_at_rest(view: &View<'_>, time: Time) -> bool {
    let mut earlier = view.requests.iter().take_while(|(_, r)| r.began < time);
    let window = view
        .config
        .trust_window
        .saturating_add(view.records.imprecision);
    let trusted = |connection: &Connection| {
        let last_reply = connection.replies.last();
        last_reply.is_some_and(|&reply| reply.saturating_add(window) >= time)
    };
    earlier.all(|(_, request)| view.released(request) < time)
        && !view.unnoticed_deaths(time, time).any(trusted)
}

pub(super) fn lent_dead(view: &View<'_>) -> Finding {
    let request = unexplained_failures(view).find(|request| met_known_death(view, request))?;
    finding(
        request,
        "on a connection whose end the host had already read",
    )
}

pub(super) fn needless_failure(view: &View<'_>) -> Finding {
    let request = unexplained_failures(view).find(|request| !met_known_death(view, request))?;
    finding(request, "although nothing was wrong")
}

fn met_known_death(view: &View<'_>, request: &Request) -> bool {
    let known =
        |c: &&Connection| c.death.is_some() && c.known_gone().is_some_and(|at| at < request.ended);
    matches!(
        request.outcome,
        Outcome::Disconnected | Outcome::OutcomeUnknown
    ) && view.connections.iter().any(known)
}

fn unexplained_failures<'a>(view: &View<'a>) -> impl Iterator<Item = &'a Request> {
    view.calms.iter().flat_map(move |calm| {
        let requests = view.requests_in(calm);
        requests.filter(move |request| view.let_down(request) && !is_explained(view, calm, request))
    })
}

fn is_explained(view: &View<'_>, calm: &Calm, request: &Request) -> bool {
    let from = request.leased.unwrap_or(request.began);
    let held_dead = || view.unnoticed_deaths(from, request.ended).next().is_some();
    let still_dialling = calm.follows_fault && from < calm.span.start + view.longest_dial();
    match request.outcome {
        Outcome::Disconnected | Outcome::OutcomeUnknown | Outcome::CallTimeout => held_dead(),
        Outcome::Busy | Outcome::Unavailable => held_dead() || still_dialling,
        Outcome::ReadOnly => calm.follows_fault && view.scenario.servers() > 1,
        // Other rules report these.
        Outcome::WrongAnswer | Outcome::Hung => true,
        Outcome::Ok | Outcome::GaveUp | Outcome::Rejected | Outcome::OtherError => false,
    }
}

fn finding(request: &Request, circumstance: &str) -> Finding {
    let Request {
        action, outcome, ..
    } = request;
    let detail = format!("a {action} failed as {outcome} {circumstance}");
    Some((request.began, detail))
}
