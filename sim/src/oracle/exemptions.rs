//! Every way in which the oracle lets a recovery off. Each follows from the promise itself.

use serde::Serialize;
use strum::{Display, VariantArray};

use super::Rule;
use super::view::{Calm, View};
use crate::records::{Connection, Outcome, Request};
use crate::scenario::FaultKind;

/// A reason for which a failed request does not count against the promise of recovery.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, PartialOrd, Ord, Serialize, VariantArray)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Exemption {
    /// Only a write can find that a server has turned read-only, so one is refused.
    RefusedWrite,
    /// Only a statement can find that a migration has made it stale, and that fails its transaction.
    StaleStatement,
    /// The scenario waives `first_request`. The search does so only where `validation` is `never` or
    /// `every N`, which asks the pool to lend an idle connection unchecked.
    Unchecked,
    /// The caller timed out before `connect_timeout` had freed a slot from a hook that hung in the
    /// fault, or from the pool's only dial. Cutting those short would never let a slow one finish.
    HungSlot,
}

impl Exemption {
    /// Whether a failure is of a kind that is counted on its own. A second of that kind still breaks
    /// the promise.
    pub(super) fn sets_apart(self, failure: &Request) -> bool {
        match self {
            Self::RefusedWrite => failure.outcome == Outcome::ReadOnly,
            Self::StaleStatement => failure.outcome == Outcome::Stale,
            Self::Unchecked | Self::HungSlot => false,
        }
    }

    /// Whether a failure in this calm is not counted at all.
    pub(super) fn excuses(self, view: &View<'_>, calm: &Calm, failure: &Request) -> bool {
        let (healed, limit) = (calm.span.start, view.longest_dial() + view.slack());
        let is_hung = |c: &&&Connection| {
            // A dial goes on after its login.
            let is_unused = c.errand.is_none() && c.statements.is_empty();
            let is_cut = c.death.is_some() || c.opened.is_none_or(|at| at > failure.began);
            is_unused && is_cut && c.dialled <= healed && c.is_open_at(failure.began)
        };
        let mut faults = view.faults_during(failure.began.saturating_sub(limit), healed);
        self == Self::HungSlot
            && failure.ended - failure.began >= view.config.acquire_timeout
            && failure.began < healed + limit
            && (faults.any(|kind| kind == FaultKind::HookHangs)
                || view.connections.iter().filter(is_hung).count() == 1)
    }

    /// Whether the first request to a pool at rest may fail in this way.
    pub(super) fn excuses_first(self, view: &View<'_>, failure: &Request) -> bool {
        match self {
            Self::Unchecked => view.scenario.expect.waive.contains(&Rule::FirstRequest),
            _ => self.sets_apart(failure),
        }
    }
}
