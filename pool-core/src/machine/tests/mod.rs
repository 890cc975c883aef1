//! The machine alone: driven by hand on a [`rig`], and at random in a [`world`].

mod census;
mod checks;
mod dialling;
mod invariants;
mod loans;
mod random_runs;
mod rig;
mod upkeep;
mod world;

use std::num::NonZeroU64;
use std::panic::Location;

use super::{Caller, Owner, Patience, Request};

fn request(patience: Patience) -> Request {
    let caller = Caller {
        site: Location::caller(),
        owner: Owner::Other(NonZeroU64::MIN),
    };
    Request { caller, patience }
}
