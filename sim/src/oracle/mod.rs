//! Judges a run by its [`Records`], without asking the pool anything.

mod bounds;
mod exemptions;
mod isolation;
mod recovery;
mod upkeep;
mod view;

use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

pub use self::exemptions::Exemption;
pub use self::recovery::Recovery;
use self::view::View;
use crate::records::{Records, Time};
use crate::scenario::{Profile, Scenario};

/// Something that must hold in every run. `docs/simulation.md` gives each in full.
#[derive(
    Clone,
    Copy,
    Debug,
    Display,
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
pub enum Rule {
    /// After a fault, a request that begins after one has failed succeeds.
    SecondRequest,
    /// If the pool was at rest, the first one succeeds.
    FirstRequest,
    /// No request fails unless a fault, a dead connection or a full pool explains it.
    NeedlessFailure,
    /// Nor does a call fail under a fault that leaves its connection and its server working.
    HealthyCall,
    /// A connection that is known to be dead is not lent.
    LentDead,
    /// No connection serves two borrowers at once.
    LentTwice,
    /// No borrower meets another's transaction, variable, statement or reply.
    CleanSession,
    /// What a borrower leaves behind is undone without waiting for the next one.
    PromptCleanup,
    /// A cancel stops only a statement whose caller has gone.
    CancelTarget,
    /// An acknowledged write is stored once, a refused one never, and none twice or by half.
    ExactlyOnce,
    /// Waiters are served in arrival order.
    Order,
    /// Dead connections are closed.
    Eviction,
    /// The pool goes back up to `min_size`.
    Refill,
    /// Connections go when `idle_timeout`, `max_lifetime` or `retire_all` says so.
    Retirement,
    /// The server never has to expire an idle connection.
    IdleLimit,
    /// There are never more than `max_size` connections and one spare.
    Size,
    /// In the end, `max_size` working leases can be held at once.
    Capacity,
    /// Failing dials back off.
    DialRate,
    /// Every wait and every call ends in time.
    Deadline,
    /// `close` returns in time, and leaves no socket, session or task.
    Close,
    /// Nothing panics by accident.
    NoPanic,
    /// The limits in the scenario's `[expect]` table hold.
    Expectation,
}

/// The first time that a rule was broken.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Violation {
    /// The rule.
    pub rule: Rule,
    /// When.
    #[serde(serialize_with = "crate::records::seconds")]
    pub at: Time,
    /// What was seen.
    pub detail: String,
}

/// The oracle's findings.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Verdict {
    /// Whether exactly the rules that the scenario expects to be broken were broken.
    pub passed: bool,
    /// The rules that were broken.
    pub violations: Vec<Violation>,
    /// The rules that a control was to break, and did not.
    pub unbroken: Vec<Rule>,
    /// How each host came back from each fault that a request followed.
    pub recoveries: Vec<Recovery>,
}

impl Verdict {
    /// The most requests that any host needed to recover.
    pub fn requests_to_recover(&self) -> Option<usize> {
        self.recoveries.iter().map(|r| r.requests).max()
    }

    /// The rules that were broken.
    pub fn broken(&self) -> impl Iterator<Item = Rule> {
        self.violations.iter().map(|violation| violation.rule)
    }
}

/// When a rule was first broken on a host, and how.
type Finding = Option<(Time, String)>;

/// Applies every rule that the scenario does not waive.
pub fn judge(scenario: &Scenario, profile: Profile, records: &Records) -> Verdict {
    let config = scenario.config(profile);
    let views =
        (0..scenario.hosts).map(|host| View::new(scenario, profile, &config, records, host));
    let views: Vec<_> = views.collect();
    let expect = &scenario.expect;
    let rules = Rule::VARIANTS.iter().filter(|r| !expect.waive.contains(r));
    let violations: Vec<_> = rules
        .filter_map(|&rule| {
            let (at, detail) = views.iter().filter_map(|view| apply(rule, view)).min()?;
            Some(Violation { rule, at, detail })
        })
        .collect();
    let mut unbroken = expect.violations.clone();
    unbroken.retain(|&rule| violations.iter().all(|v| v.rule != rule));
    let expected = |violation: &Violation| expect.violations.contains(&violation.rule);
    Verdict {
        passed: unbroken.is_empty() && violations.iter().all(expected),
        violations,
        unbroken,
        recoveries: views.iter().flat_map(recovery::recoveries).collect(),
    }
}

fn apply(rule: Rule, view: &View<'_>) -> Finding {
    match rule {
        Rule::SecondRequest => recovery::second_request(view),
        Rule::FirstRequest => recovery::first_request(view),
        Rule::NeedlessFailure => recovery::needless_failure(view),
        Rule::HealthyCall => recovery::healthy_call(view),
        Rule::LentDead => recovery::lent_dead(view),
        Rule::LentTwice => isolation::lent_twice(view),
        Rule::CleanSession => isolation::clean_session(view),
        Rule::PromptCleanup => isolation::prompt_cleanup(view),
        Rule::CancelTarget => isolation::cancel_target(view),
        Rule::ExactlyOnce => isolation::exactly_once(view),
        Rule::Order => bounds::order(view),
        Rule::Eviction => upkeep::eviction(view),
        Rule::Refill => upkeep::refill(view),
        Rule::Retirement => upkeep::retirement(view),
        Rule::IdleLimit => upkeep::idle_limit(view),
        Rule::Size => bounds::size(view),
        Rule::Capacity => bounds::capacity(view),
        Rule::DialRate => bounds::dial_rate(view),
        Rule::Deadline => bounds::deadline(view),
        Rule::Close => bounds::close(view),
        Rule::NoPanic => Some((view.records.ended, view.records.panics.first()?.clone())),
        Rule::Expectation => expectation(view),
    }
}

fn expectation(view: &View<'_>) -> Finding {
    let (expect, records) = (&view.scenario.expect, view.records);
    for (what, count, most) in [
        ("requests failed", records.failed(), expect.max_failed),
        ("dials were made", records.dials(), expect.max_dials),
    ] {
        if let Some(most) = most.filter(|&most| count > most) {
            let detail = format!("{count} {what}, and {most} may be");
            return Some((view.scenario.duration, detail));
        }
    }
    let limit = expect.recover_within?;
    let slow = |r: &Recovery| r.took.is_none_or(|took| took > limit + records.imprecision);
    let late = recovery::recoveries(view).into_iter().find(slow)?;
    let detail = format!("no request succeeded within {}", show(limit));
    Some((late.healed, detail))
}

fn show(duration: Duration) -> String {
    format!("{:.1} s", duration.as_secs_f64())
}
