//! Seeded random runs of the machine alone, with its invariants checked after every step.

use std::collections::BTreeMap;

use super::world::World;

const SEEDS: u64 = 600;
const STEPS: usize = 400;

/// Names the seed of a run that panics.
struct Replay(u64);

impl Drop for Replay {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the failing seed is {}", self.0);
        }
    }
}

#[test]
fn random_runs_keep_the_invariants_then_recover_and_close() {
    let mut reached = BTreeMap::<_, u64>::new();
    for seed in 0..SEEDS {
        let _replay = Replay(seed);
        let mut world = World::new(seed);
        for _ in 0..STEPS {
            world.random_step();
        }
        if seed % 2 == 0 {
            world.recover();
        }
        world.close();
        for (from, to, count) in world.machine.slots.transitions().iter() {
            *reached.entry((from, to)).or_default() += count;
        }
    }
    reached.retain(|_, count| *count == 0);
    assert!(reached.is_empty(), "never reached: {reached:?}");
}
