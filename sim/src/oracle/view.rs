//! One host's part of the records, arranged for the questions that the rules ask.

use std::ops::Range;
use std::time::Duration;

use millpond_core::Config;

use crate::records::{Audit, Cause, Connection, Outcome, Records, Request, RequestId, Time};
use crate::scenario::{Action, FaultKind, Profile, Scenario};

pub(super) struct View<'a> {
    pub(super) scenario: &'a Scenario,
    pub(super) profile: Profile,
    pub(super) config: &'a Config,
    pub(super) records: &'a Records,
    pub(super) host: usize,
    /// The callers' requests, in the order that they began.
    pub(super) requests: Vec<(RequestId, &'a Request)>,
    pub(super) connections: Vec<&'a Connection>,
    /// The stretches before the audit with no fault in force, in order.
    pub(super) calms: Vec<Calm>,
    /// When each request let go of the pool, in order of time.
    releases: Vec<Time>,
}

/// A stretch of time in which nothing was wrong.
pub(super) struct Calm {
    pub(super) span: Range<Time>,
    pub(super) follows_fault: bool,
}

impl<'a> View<'a> {
    pub(super) fn new(
        scenario: &'a Scenario,
        profile: Profile,
        config: &'a Config,
        records: &'a Records,
        host: usize,
    ) -> Self {
        let requests = records.requests.iter().enumerate();
        let mut view = Self {
            scenario,
            profile,
            config,
            records,
            host,
            requests: requests
                .filter(|(_, r)| r.host == host && !r.audit)
                .collect(),
            connections: records
                .connections
                .iter()
                .filter(|c| c.host == host)
                .collect(),
            calms: Vec::new(),
            releases: Vec::new(),
        };
        view.releases = view
            .requests
            .iter()
            .map(|(_, r)| view.released(r))
            .collect();
        view.releases.sort();
        view.calms = view.find_calms();
        view
    }

    fn find_calms(&self) -> Vec<Calm> {
        let faults = self.records.faults.iter();
        let mut troubles: Vec<_> = faults
            .filter(|span| span.fault.hits(self.host) && !span.fault.kind.is_deliberate())
            // A hook goes by its host's clock, which is finer than the tick that spans are noted at.
            .map(|span| match span.fault.hook {
                Some(_) => (
                    span.fault.at.min(span.began),
                    span.fault.until().max(span.healed),
                ),
                None => (span.began, span.healed),
            })
            .collect();
        // The pool may not touch a lent connection, so one that expires is its borrower's fault.
        troubles.extend(self.connections.iter().filter_map(|connection| {
            let death = connection.death.filter(|d| d.cause == Cause::Expired)?;
            let borrower = self.last_borrower(connection, death.at)?;
            (self.released(borrower) >= death.at).then_some((death.at, death.at))
        }));
        // A moment later, so that a request that ends as the audit begins lies inside a calm.
        let end = self.audit().map_or(self.records.ended, |audit| audit.began) + MOMENT;
        troubles.push((end, end));
        troubles.sort();

        let (mut calms, mut start) = (Vec::new(), Time::ZERO);
        for (index, (began, healed)) in troubles.into_iter().enumerate() {
            if start < began && began <= end {
                let (span, follows_fault) = (start..began, index > 0);
                calms.push(Calm {
                    span,
                    follows_fault,
                });
            }
            start = start.max(healed);
        }
        calms
    }

    pub(super) fn audit(&self) -> Option<&'a Audit> {
        self.records.audits.get(&self.host)
    }

    /// The request whose statement a connection had last run by that time.
    pub(super) fn last_borrower(&self, connection: &Connection, time: Time) -> Option<&'a Request> {
        let statement = connection.statements.iter().rfind(|s| s.began <= time)?;
        Some(&self.records.requests[statement.request])
    }

    /// When a request no longer held a connection or waited for one.
    pub(super) fn released(&self, request: &Request) -> Time {
        match (request.action, request.outcome) {
            (Action::Leak, Outcome::Ok) => self.audit().map_or(Time::MAX, |audit| audit.began),
            _ => request.released.unwrap_or(request.ended),
        }
    }

    /// How many requests held a connection or waited for one at some time in `from..=to`.
    pub(super) fn outstanding(&self, from: Time, to: Time) -> usize {
        let begun = self.requests.partition_point(|(_, r)| r.began <= to);
        begun.saturating_sub(self.releases.partition_point(|&released| released < from))
    }

    /// The calm that holds all of `from..=to`.
    pub(super) fn calm_over(&self, from: Time, to: Time) -> Option<&Calm> {
        let next = self.calms.partition_point(|calm| calm.span.start <= from);
        self.calms[..next].last().filter(|calm| to < calm.span.end)
    }

    /// The requests that began and ended in a calm.
    pub(super) fn requests_in(&self, calm: &Calm) -> impl Iterator<Item = &'a Request> {
        let Range { start, end } = calm.span;
        let first = self.requests.partition_point(|(_, r)| r.began < start);
        let later = self.requests[first..].iter().map(|&(_, request)| request);
        later
            .take_while(move |request| request.began < end)
            .filter(move |request| request.ended < end)
    }

    /// The dead connections that the host held at some time in `from..=to` without knowing it.
    pub(super) fn unnoticed_deaths(
        &self,
        from: Time,
        to: Time,
    ) -> impl Iterator<Item = &'a Connection> {
        self.connections.iter().copied().filter(move |connection| {
            let gone = connection.known_gone();
            connection.death.is_some_and(|death| death.at <= to)
                && gone.is_none_or(|gone| gone >= from)
        })
    }

    /// Whether a request failed, and not because the workload asks too much of the settings.
    pub(super) fn let_down(&self, request: &Request) -> bool {
        let timed_out = self.config.call_timeout.is_some_and(|limit| {
            let is_slow = request.action.locks() || request.takes + self.slack() >= limit;
            request.ended - request.began >= limit && is_slow
        });
        let room = self.smallest_size().min(self.config.max_waiters);
        let crowded = || self.outstanding(request.began, request.began) > room;
        match request.outcome {
            Outcome::Busy => !crowded(),
            Outcome::Unavailable => !self.met_full_queue_after_failed_dial(request),
            Outcome::CallTimeout | Outcome::OutcomeUnknown if timed_out => false,
            // Nobody can know what these procedures have stored, and the pool must say so.
            Outcome::OutcomeUnknown if request.action.calls() => false,
            Outcome::Conflict => !request.action.locks(),
            outcome => outcome.is_failure(),
        }
    }

    /// A full queue refuses at once, and from a failed dial until a good one it blames the server.
    fn met_full_queue_after_failed_dial(&self, request: &Request) -> bool {
        let time = request.began;
        let dials = || self.connections.iter().filter(|c| c.errand.is_none());
        let failed = dials().filter(|c| c.statements.is_empty());
        let mended_since = |since| {
            // A dial ends some round trips after its login, unless a fault holds it up.
            let is_over = |login| {
                let end = login + self.slack();
                end < time && self.faults_during(login, end).next().is_none()
            };
            dials().filter(|c| c.dialled >= since).any(|c| {
                let first = c.statements.first();
                first.is_some_and(|first| first.began < time || c.opened.is_some_and(is_over))
            })
        };
        request.ended <= time + self.records.imprecision
            && self.outstanding(time, time) > self.config.max_waiters
            && failed
                .filter_map(|c| c.closed)
                .filter(|&at| at <= time)
                .max()
                .is_some_and(|at| !mended_since(at))
    }

    pub(super) fn smallest_size(&self) -> usize {
        let sizes = self.scenario.sizes(self.config);
        sizes.iter().map(|&(_, size)| size).min().unwrap_or(1)
    }

    pub(super) fn largest_size(&self) -> usize {
        let sizes = self.scenario.sizes(self.config);
        sizes.iter().map(|&(_, size)| size).max().unwrap_or(1)
    }

    /// The kinds of the faults that were in force on the host at some time in `from..=to`.
    pub(super) fn faults_during(&self, from: Time, to: Time) -> impl Iterator<Item = FaultKind> {
        let spans = self
            .records
            .faults
            .iter()
            .filter(move |span| span.began <= to && from <= span.healed);
        let faults = spans
            .map(|span| &span.fault)
            .filter(|fault| fault.hits(self.host));
        faults
            .map(|fault| fault.kind)
            .filter(|kind| !kind.is_deliberate())
    }

    /// Whether the host was frozen at some time in `from..=to`.
    pub(super) fn was_frozen(&self, from: Time, to: Time) -> bool {
        self.faults_during(from, to)
            .any(|kind| kind == FaultKind::Freeze)
    }

    /// Time for the few round trips that any step of the pool's may take.
    pub(super) fn slack(&self) -> Duration {
        10 * self.scenario.network.round_trip() + self.records.imprecision
    }

    /// The longest that one dial may take.
    pub(super) fn longest_dial(&self) -> Duration {
        self.config.connect_timeout * self.scenario.servers() as u32
    }
}

/// The resolution of tokio's timers.
pub(super) const MOMENT: Duration = Duration::from_millis(1);

/// The count of `spans` that are open, after each time that it changes.
pub(super) fn levels(spans: impl Iterator<Item = (Time, Option<Time>)>) -> Vec<(Time, usize)> {
    let mut changes = std::collections::BTreeMap::<Time, isize>::new();
    for (from, to) in spans {
        *changes.entry(from).or_default() += 1;
        *changes
            .entry(to.unwrap_or(Time::MAX).max(from))
            .or_default() -= 1;
    }
    let counted = changes.into_iter().scan(0_usize, |level, (time, change)| {
        *level = level.saturating_add_signed(change);
        Some((time, *level))
    });
    counted.collect()
}
