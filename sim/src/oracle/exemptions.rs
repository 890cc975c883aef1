//! Every way in which the oracle lets a recovery off. Each follows from the promise itself.

use serde::Serialize;
use strum::{Display, VariantArray};

use super::Rule;
use super::view::View;
use crate::records::{Outcome, Request};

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
}

impl Exemption {
    /// Whether a failure is of a kind that is counted on its own. A second of that kind still breaks
    /// the promise.
    pub(super) fn sets_apart(self, failure: &Request) -> bool {
        match self {
            Self::RefusedWrite => failure.outcome == Outcome::ReadOnly,
            Self::StaleStatement => failure.outcome == Outcome::Stale,
            Self::Unchecked => false,
        }
    }

    /// Whether the first request to a pool at rest may fail in this way.
    pub(super) fn excuses_first(self, view: &View<'_>, failure: &Request) -> bool {
        match self {
            Self::Unchecked => view.scenario.expect.waive.contains(&Rule::FirstRequest),
            _ => self.sets_apart(failure),
        }
    }
}
