//! The rules on failed requests. They apply in every calm, not only after the last fault.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use strum::VariantArray;

use super::view::{Calm, View};
use super::{Exemption, Finding};
use crate::records::{Connection, Outcome, Request, Time};
use crate::scenario::FaultKind;

const ALL: &[Exemption] = Exemption::VARIANTS;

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
    /// The exemptions that it needed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub excused_by: Vec<Exemption>,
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
            requests: failures_in_a_row(view, calm, ALL).len() + 1,
            excused_by: excuses(view, calm),
            took: successes.map(|success| success.ended - first.began).min(),
        })
    });
    recoveries.collect()
}

/// The most failures in a calm of which each began after the pool knew of the one before.
fn failures_in_a_row<'a>(
    view: &View<'a>,
    calm: &Calm,
    exemptions: &[Exemption],
) -> Vec<&'a Request> {
    let mut failures: Vec<_> = view
        .requests_in(calm)
        .filter(|r| view.let_down(r) && !exemptions.iter().any(|it| it.excuses(view, calm, r)))
        .collect();
    let known = |failure: &Request| failure.overdue.unwrap_or(failure.ended);
    failures.sort_by_key(|failure| known(failure));
    let mut rows = BTreeMap::<_, Vec<&Request>>::new();
    for failure in failures {
        // Such a failure may come long after another request has met a later fault.
        let row = rows
            .entry(exemptions.iter().find(|it| it.sets_apart(failure)))
            .or_default();
        if row.last().is_none_or(|last| known(last) < failure.began) {
            row.push(failure);
        }
    }
    rows.into_values().max_by_key(Vec::len).unwrap_or_default()
}

/// The request that breaks the promise of recovery in this calm, if only `exemptions` are made.
fn second_failure<'a>(
    view: &View<'a>,
    calm: &Calm,
    exemptions: &[Exemption],
) -> Option<&'a Request> {
    failures_in_a_row(view, calm, exemptions).get(1).copied()
}

/// The same for the promise to a pool at rest.
fn first_failure<'a>(
    view: &View<'a>,
    calm: &Calm,
    exemptions: &[Exemption],
) -> Option<&'a Request> {
    let first = view.requests_in(calm).next()?;
    let is_excused = exemptions
        .iter()
        .any(|it| it.excuses_first(view, first) || it.excuses(view, calm, first));
    (view.let_down(first) && was_at_rest(view, first.began) && !is_excused).then_some(first)
}

/// The exemptions without which this recovery would break a rule.
fn excuses(view: &View<'_>, calm: &Calm) -> Vec<Exemption> {
    let is_needed = |exemption: &Exemption| {
        let others: Vec<_> = ALL.iter().copied().filter(|it| it != exemption).collect();
        (first_failure(view, calm, &others).or(second_failure(view, calm, &others))).is_some()
    };
    let holds = first_failure(view, calm, ALL)
        .or(second_failure(view, calm, ALL))
        .is_none();
    ALL.iter()
        .copied()
        .filter(|it| holds && is_needed(it))
        .collect()
}

pub(super) fn second_request(view: &View<'_>) -> Finding {
    let mut after_faults = view.calms.iter().filter(|calm| calm.follows_fault);
    after_faults.find_map(|calm| {
        let second = second_failure(view, calm, ALL)?;
        finding(second, "although it began after the first failure")
    })
}

pub(super) fn first_request(view: &View<'_>) -> Finding {
    let mut after_faults = view.calms.iter().filter(|calm| calm.follows_fault);
    after_faults.find_map(|calm| {
        finding(
            first_failure(view, calm, ALL)?,
            "although the pool was at rest",
        )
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

/// A fault that leaves a connection and its server working fails no call on it. One that only makes
/// the pool wait is no outage either.
pub(super) fn healthy_call(view: &View<'_>) -> Finding {
    use FaultKind::*;
    view.requests.iter().find_map(|&(_, request)| {
        let mut faults = view
            .faults_during(
                request.began.saturating_sub(view.longest_dial()),
                request.ended,
            )
            .peekable();
        faults.peek()?;
        let is_slow = |kind| {
            matches!(
                kind,
                NarrowLink | HiddenSessions | Balancer | PoolerPause | Migration
            )
        };
        let stops_dials = |kind| {
            matches!(
                kind,
                SlowHandshake
                    | SilentHandshake
                    | ConnectionLimit
                    | PasswordChange
                    | HookFails
                    | HookHangs
                    | HookPanics
            )
        };
        let took = request.ended - request.began;
        let is_unharmed = match request.outcome {
            Outcome::Disconnected | Outcome::OutcomeUnknown | Outcome::OtherError => {
                faults.all(|kind| is_slow(kind) || stops_dials(kind))
            }
            // An outage refuses callers early. One that waits in vain has only met its own limit.
            Outcome::Unavailable => took < view.config.acquire_timeout && faults.all(is_slow),
            _ => false,
        };
        let timed_out = view.config.call_timeout.is_some_and(|limit| took >= limit);
        let mut deaths =
            view.unnoticed_deaths(request.leased.unwrap_or(request.began), request.ended);
        (is_unharmed && view.let_down(request) && !timed_out && deaths.next().is_none())
            .then_some(())?;
        finding(
            request,
            "although its connection and its server were working",
        )
    })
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
        Outcome::Stale => request.action.transacts() && view.scenario.has(FaultKind::Migration),
        Outcome::Hook | Outcome::Conflict => false,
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
