//! One run as a story.
//!
//! Like events between two changes of the faults share a line. Times are whole seconds, and waits
//! and failed dials are given as round upper bounds, so a round trip more or less changes little.

use std::time::Duration;

use itertools::Itertools;

use super::table::summary;
use crate::Run;
use crate::records::{Cause, Connection, Errand, Outcome, Refusal, Time};
use crate::scenario::{Action, Profile};

/// A wait up to this long is not worth a word.
const UNREMARKABLE: Duration = Duration::from_millis(500);

/// Like events that are this far apart, or a tenth of a long run, get separate lines.
const PAUSE: Duration = Duration::from_secs(8);

/// What a line tells, in the order that lines of the same second come.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Died(Cause),
    Inquired,
    Failed(Action, Outcome),
    Evicted,
    Refused(Refusal),
    Unanswered,
    PassedOver { server: usize },
    Opened { server: usize },
    Requested(Action, Outcome),
    Cancelled,
    Undone,
    Retired,
}

struct Line {
    event: Event,
    first: Time,
    last: Time,
    count: usize,
    longest_wait: Duration,
}

/// The timeline of a run, and the oracle's verdict.
pub fn timeline(run: &Run) -> String {
    let records = &run.records;
    // (when, whether it is a beginning, text)
    let mut changes = Vec::new();
    for span in &records.faults {
        let mark = if span.fault.kind.is_deliberate() {
            "CALL"
        } else {
            "FAULT"
        };
        changes.push((span.began, true, format!("{mark} {}", span.fault)));
        if span.fault.lasts.is_some() {
            changes.push((span.healed, false, format!("HEALED {}", span.fault.kind)));
        }
    }
    changes.sort_by_key(|&(time, begins, _)| (time, begins));

    let mut phases: Vec<Vec<Line>> = Vec::new();
    phases.resize_with(changes.len() + 1, Vec::new);
    for (time, event, wait) in events(run).sorted() {
        let lines = &mut phases[changes.partition_point(|&(change, ..)| change <= time)];
        let is_routine = matches!(
            event,
            Event::Requested(..) | Event::Failed(..) | Event::Inquired
        );
        let pause = PAUSE.max(run.scenario.duration / 10);
        match lines.iter_mut().rfind(|line| line.event == event) {
            Some(line) if is_routine || time < line.last + pause => {
                (line.last, line.count) = (time, line.count + 1);
                line.longest_wait = line.longest_wait.max(wait);
            }
            _ => lines.push(Line {
                event,
                first: time,
                last: time,
                count: 1,
                longest_wait: wait,
            }),
        }
    }

    let mut rows = vec![format!("{} on {}", run.name, run.profile)];
    let mut row = |when: String, text: &str| rows.push(format!("  {when:12} {text}"));
    for (index, phase) in phases.iter().enumerate() {
        for line in phase
            .iter()
            .sorted_by_key(|line| (line.first.as_secs(), line.event))
        {
            let when = [line.first, line.last]
                .map(clock)
                .into_iter()
                .dedup()
                .join("-");
            row(when, &format!("  {}", tell(line, run.scenario.servers())));
        }
        if let Some((time, _, text)) = changes.get(index) {
            row(clock(*time), text);
        }
    }
    for violation in &run.verdict.violations {
        let text = format!("VIOLATION {}: {}", violation.rule, violation.detail);
        row(clock(violation.at), &text);
    }
    let stored: usize = records.stored.values().sum();
    let (requests, failed) = (records.workload().count(), records.failed());
    row(
        "in all".into(),
        &format!(
            "{}, {failed} failed, {} stored",
            some(requests, "request"),
            some(stored, "row")
        ),
    );
    if let Some(requests) = run.verdict.requests_to_recover() {
        row("recovery".into(), &format!("at request {requests}"));
    }
    row("verdict".into(), &summary(&run.verdict));
    rows.join("\n") + "\n"
}

/// Everything before the audit, each with the wait that it meant for a caller.
fn events(run: &Run) -> impl Iterator<Item = (Time, Event, Duration)> {
    let records = &run.records;
    let requests = records.workload().map(|request| {
        let wait = (request.ended - request.began).saturating_sub(request.takes + request.holds);
        let event = match request.outcome.is_failure() {
            true => Event::Failed(request.action, request.outcome),
            false => Event::Requested(request.action, request.outcome),
        };
        (request.ended, event, wait)
    });
    let connections = records.connections.iter().flat_map(|connection| {
        let end = records.audit_began(connection.host);
        let events = life(connection, run).into_iter();
        events.filter_map(move |(time, event)| {
            Some((time.filter(|&t| t < end)?, event, Duration::ZERO))
        })
    });
    requests.chain(connections)
}

fn life(connection: &Connection, run: &Run) -> Vec<(Option<Time>, Event)> {
    let (dialled, server) = (Some(connection.dialled), connection.server);
    match (connection.errand, connection.refused, connection.opened) {
        (Some(Errand::Inquiry), ..) => return vec![(dialled, Event::Inquired)],
        (Some(Errand::Cancel), ..) => return Vec::new(),
        (_, Some(refusal), _) => return vec![(dialled, Event::Refused(refusal))],
        (_, _, None) => return vec![(dialled, Event::Unanswered)],
        (_, _, Some(opened)) => {
            let is_unused = connection.statements.is_empty() && connection.death.is_none();
            let round_trips = match run.profile {
                Profile::Postgres => 2,
                Profile::Mysql => 4,
            };
            let asked_its_role = opened + round_trips * run.scenario.network.round_trip();
            if run.scenario.servers() > 1 && is_unused && !connection.is_open_at(asked_its_role) {
                return vec![(dialled, Event::PassedOver { server })];
            }
        }
    }
    let mut events = vec![(connection.opened, Event::Opened { server })];
    match connection.death {
        Some(death) => events.extend([
            (Some(death.at), Event::Died(death.cause)),
            (connection.closed, Event::Evicted),
        ]),
        None => events.push((connection.closed, Event::Retired)),
    }
    let cancelled = connection.statements.iter().filter(|s| s.cancelled);
    events.extend(cancelled.map(|statement| (statement.ended, Event::Cancelled)));
    let left = connection.leftovers.iter().filter(|leftover| {
        let request = &run.records.requests[leftover.request];
        request.action != Action::Transaction
            && connection
                .death
                .is_none_or(|d| leftover.cleared < Some(d.at))
    });
    events.extend(left.map(|leftover| (leftover.cleared, Event::Undone)));
    events
}

fn tell(line: &Line, servers: usize) -> String {
    let count = line.count;
    let connections = some(count, "connection");
    match line.event {
        Event::Died(Cause::Dropped) => format!("the network loses {connections}"),
        Event::Died(cause) => format!("the server ends {}: {cause}", some(count, "session")),
        Event::Inquired => "the pool asks the server about its overdue calls".to_owned(),
        Event::Evicted => format!("the pool evicts {}", some(count, "dead connection")),
        Event::Refused(why) => format!("up to {} dials are refused: {why}", round_up(count, 10)),
        Event::Unanswered => format!("up to {} dials come to nothing", round_up(count, 10)),
        Event::PassedOver { server } => {
            format!("the pool tries db{}, and passes it over", server + 1)
        }
        Event::Opened { server } if servers > 1 => {
            format!("the pool opens {connections} to db{}", server + 1)
        }
        Event::Opened { .. } => format!("the pool opens {connections}"),
        Event::Requested(action, outcome) | Event::Failed(action, outcome) => {
            let outcome = if outcome.is_failure() {
                format!("FAILED, {outcome}")
            } else {
                outcome.to_string()
            };
            let seconds = round_up(line.longest_wait.as_secs_f64().ceil() as usize, 1);
            let wait =
                (line.longest_wait > UNREMARKABLE).then(|| format!(", after up to {seconds} s"));
            format!("{count} x {action}: {outcome}{}", wait.unwrap_or_default())
        }
        Event::Cancelled => format!("the pool stops {} on the server", some(count, "statement")),
        Event::Undone => format!("the pool undoes what {} left", some(count, "borrower")),
        Event::Retired => format!("the pool retires {connections}"),
    }
}

/// The next of 1, 2, 5, 10, 20, 50 and so on, times `least`.
fn round_up(number: usize, least: usize) -> usize {
    let mut steps =
        (0..).flat_map(|power| [1, 2, 5].map(|step| least * step * 10_usize.pow(power)));
    steps.find(|&step| step >= number).unwrap_or(number)
}

fn some(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn clock(time: Time) -> String {
    format!("{}:{:02}", time.as_secs() / 60, time.as_secs() % 60)
}
