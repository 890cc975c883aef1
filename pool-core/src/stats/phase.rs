//! The states of a connection's slot, and the moves between them.

/// The state of one connection's slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[doc(hidden)]
pub enum Phase {
    /// No connection.
    Vacant,
    /// Being dialled.
    Opening,
    /// Waiting for a borrower.
    Idle,
    /// In a borrower's hands.
    Lent,
    /// In a borrower's hands, and known to be dead.
    LentDead,
    /// Under a check or the `before_loan` hook.
    Checking,
    /// Under a reset or the `after_return` hook.
    Resetting,
    /// Being closed.
    Closing,
}

impl Phase {
    pub(crate) const COUNT: usize = 8;
    const ALL: [Self; Self::COUNT] = [
        Self::Vacant,
        Self::Opening,
        Self::Idle,
        Self::Lent,
        Self::LentDead,
        Self::Checking,
        Self::Resetting,
        Self::Closing,
    ];

    /// The state diagram.
    pub(crate) fn leads_to(self, next: Self) -> bool {
        use Phase::{Checking, Closing, Idle, Lent, LentDead, Opening, Resetting, Vacant};
        match self {
            Vacant => next == Opening,
            Opening | Checking | Resetting => {
                matches!(next, Idle | Lent | Checking | Closing | Vacant)
            }
            Idle => matches!(next, Lent | Checking | Closing),
            Lent => next != Opening,
            LentDead => matches!(next, Closing | Vacant),
            Closing => next == Vacant,
        }
    }
}

/// How often each change of state has happened. The simulation reports its coverage from this.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[doc(hidden)]
pub struct Transitions([[u64; Phase::COUNT]; Phase::COUNT]);

impl Transitions {
    /// Every possible change as `(from, to, count)`, those that never happened included.
    pub fn iter(&self) -> impl Iterator<Item = (Phase, Phase, u64)> {
        (Phase::ALL.into_iter())
            .flat_map(|from| Phase::ALL.map(|to| (from, to)))
            .filter(|&(from, to)| from.leads_to(to))
            .map(|(from, to)| (from, to, self.0[from as usize][to as usize]))
    }

    #[inline]
    pub(crate) fn count(&mut self, from: Phase, to: Phase) {
        self.0[from as usize][to as usize] += 1;
    }

    pub(crate) fn total(&self) -> u64 {
        self.0.as_flattened().iter().sum()
    }

    pub(crate) fn entries(&self, to: Phase) -> u64 {
        self.0.iter().map(|from| from[to as usize]).sum()
    }

    pub(super) fn merge(&mut self, other: &Self) {
        let theirs = other.0.as_flattened();
        for (mine, theirs) in self.0.as_flattened_mut().iter_mut().zip(theirs) {
            *mine += theirs;
        }
    }
}
