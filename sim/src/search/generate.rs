//! Turns a seed into a scenario.

use std::time::Duration;

use millpond_core::{Limit, Reset, Settings, Validation};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use strum::VariantArray;

use crate::oracle::Rule;
use crate::scenario::{
    Action, Callers, Direction, Expect, FORMAT, Fault, FaultKind, Flavour, Hook, Network, Profile,
    Scenario, Server,
};

/// The scenario of a seed: random settings, callers and faults, in one profile.
pub fn generate(seed: u32) -> Scenario {
    let mut dice = Dice(ChaCha8Rng::seed_from_u64(seed.into()));
    // Other callers and faults often mend what one fault has done, before anybody can meet it.
    let is_sparse = dice.chance(0.3);
    let stormy = dice.time(if is_sparse { 10_000 } else { 3_000 }, 12_000);
    let busy = stormy + dice.time(3_000, 8_000);
    // Upkeep shows only when callers have gone, and a long run is cheap only with long ticks.
    let (quiet, latency) = match dice.chance(0.2) {
        true => (dice.time(15_000, 40_000), dice.pick_time(&[15, 25])),
        false => (Duration::ZERO, dice.pick_time(&[3, 5, 10, 10, 20])),
    };
    let jitter = dice.pick_time(&[0, 0, 10]);
    let hosts = dice.pick(&[1, 1, 1, 1, 2, 3]);
    let mut pool = dice.settings();
    // A pool fills in up to four rounds of dials, and one to MySQL takes eleven round trips.
    let filling = 44 * 2 * (latency + jitter);
    pool.acquire_timeout = pool.acquire_timeout.map(|limit| limit.max(filling));
    if is_sparse && pool.validation.is_none() && dice.chance(0.6) {
        (pool.min_size, pool.trust_window) = (pool.max_size, Some(Duration::from_secs(30)));
    }
    let profile = dice.pick(Profile::VARIANTS);

    let groups = dice.0.random_range(if is_sparse { 0..=0 } else { 1..=4 });
    let mut callers: Vec<_> = (0..groups).map(|_| dice.callers(busy, profile)).collect();
    // Somebody has to be there after the last fault to see the recovery.
    callers.push(Callers {
        every: Some(dice.pick_time(&[100, 300, 700, 1_500])),
        from: stormy * u32::from(is_sparse || dice.chance(0.5)),
        until: Some(busy),
        ..Callers::once(dice.pick(&[Action::Query, Action::Write, Action::Lease]))
    });

    // A few kinds for each seed, so that rare pairs meet again and again.
    let possible = of_profile(FaultKind::VARIANTS, profile, FaultKind::profile);
    let kinds: Vec<_> = (0..3).map(|_| dice.pick(&possible)).collect();
    let count = dice.pick(if is_sparse {
        &[1, 2]
    } else {
        &[0, 1, 1, 2, 2, 3, 4, 6]
    });
    let mut faults: Vec<_> = (0..count)
        .map(|_| {
            let kind = dice.pick(&kinds);
            dice.fault(kind, stormy, hosts)
        })
        .collect();
    faults.sort_by_key(|fault| fault.at);

    callers.extend(faults.iter().flat_map(|fault| dice.witnesses(fault)));

    let has = |kind| faults.iter().any(|fault| fault.kind == kind);
    let cluster = has(FaultKind::NotReady) && !has(FaultKind::Failover) && dice.chance(0.5);
    let standby = !cluster && dice.chance(0.15);
    let flavour = match profile == Profile::Mysql && !has(FaultKind::NotReady) {
        true => dice.pick(Flavour::VARIANTS),
        false => Flavour::default(),
    };

    Scenario {
        format: FORMAT,
        about: format!("Seed {seed}."),
        profile: Some(profile),
        duration: busy + quiet,
        seed,
        hosts,
        server: Server {
            wait_timeout: dice.maybe_time(0.3, &[2_000, 3_000, 6_000]),
            standby,
            cluster,
            flavour,
        },
        network: Network { latency, jitter },
        callers,
        faults,
        expect: Expect {
            waive: given_up_by(&pool),
            ..Expect::default()
        },
        pool,
    }
}

/// The rules whose promises these settings turn off.
fn given_up_by(pool: &Settings) -> Vec<Rule> {
    let is_unchecked = matches!(
        pool.validation,
        Some(Validation::Never | Validation::Every(_))
    );
    let first_request = is_unchecked.then_some(Rule::FirstRequest);
    let idle_limit = (pool.keepalive == Some(Limit::Off)).then_some(Rule::IdleLimit);
    first_request.into_iter().chain(idle_limit).collect()
}

fn of_profile<T: Copy>(all: &[T], profile: Profile, only: fn(T) -> Option<Profile>) -> Vec<T> {
    let fits = |&thing: &T| only(thing).is_none_or(|only| only == profile);
    all.iter().copied().filter(fits).collect()
}

struct Dice(ChaCha8Rng);

impl Dice {
    fn settings(&mut self) -> Settings {
        let mut pool = Settings::default();
        let max_size = self.pick(&[1, 2, 2, 3, 4, 6, 10]);
        pool.max_size = Some(max_size);
        pool.min_size = self.chance(0.7).then(|| self.0.random_range(0..=max_size));
        // Many seeds keep the other defaults, for which the guarantees are made.
        if self.chance(0.3) {
            return pool;
        }
        pool.acquire_timeout = self.maybe_time(0.3, &[1_000, 3_000, 15_000]);
        pool.connect_timeout = self.maybe_time(0.5, &[1_000, 2_000]);
        pool.outage_grace = self.maybe_time(0.4, &[0, 500, 2_000]);
        pool.idle_timeout = self.maybe_limit(0.4, &[500, 2_000, 5_000]);
        pool.max_lifetime = self.maybe_limit(0.3, &[1_000, 3_000, 8_000]);
        pool.keepalive = self.maybe_limit(0.6, &[300, 1_000, 3_000]);
        pool.leak_warning = self.maybe_limit(0.1, &[500]);
        pool.call_timeout = self.maybe_limit(0.15, &[2_000, 4_000]);
        let modes = [Validation::Always, Validation::Every(3), Validation::Never];
        pool.validation = self.maybe(0.2, &modes);
        if pool.validation.is_none() {
            // Under a long window, only suspicion keeps dead connections from callers.
            pool.trust_window = self.maybe_time(0.4, &[0, 100, 1_000, 5_000, 30_000]);
        }
        pool.reset = self.maybe(0.1, &[Reset::Always]);
        pool.max_waiters = self.maybe(0.05, &[2, 5]);
        pool.statement_cache_size = self.maybe(0.1, &[0, 1]);
        pool
    }

    fn callers(&mut self, end: Duration, profile: Profile) -> Callers {
        let does = self.pick(&of_profile(Action::VARIANTS, profile, Action::profile));
        let mut callers = Callers::once(does);
        callers.from = self.time(0, 2_000);
        if does == Action::Leak {
            return callers;
        }
        callers.count = self.pick(&[1, 1, 2, 3, 6, 12]);
        let beat = self.pick_time(&[30, 100, 250, 700, 2_000]);
        callers.every = Some(beat.max(Duration::from_millis(25) * callers.count as u32));
        // Callers that stop early leave the pool at rest.
        let early = (callers.from + self.time(100, 4_000)).min(end);
        callers.until = Some(self.pick(&[end, end, early]));
        if does.selects() {
            callers.takes = self.pick_time(&[0, 0, 0, 50, 400, 3_000]);
        }
        if does.holds() {
            callers.holds = self.pick_time(&[0, 20, 100, 600]);
        }
        if does.is_sized() && callers.count <= 2 {
            callers.bytes = self.pick(&[0, 0, 0, 0, 3_000, 40_000]);
        }
        let longest = self.pick(&[60, 200, 1_500]);
        callers.gives_up_after = self.chance(0.3).then(|| self.time(1, longest));
        callers.gives_up_at_wake = self.maybe(0.15, &[1, 1, 2, 3, 4, 5]);
        callers
    }

    /// Callers that are sure to meet a fault which most would pass unharmed.
    fn witnesses(&mut self, fault: &Fault) -> Vec<Callers> {
        use Action::*;
        use FaultKind::*;
        let millis = Duration::from_millis;
        let first = |does| Callers {
            from: fault.at,
            ..Callers::once(does)
        };
        let witnesses = match fault.kind {
            NarrowLink => vec![Callers {
                bytes: 600_000,
                ..first(self.pick(&[Write, Write, Transaction, Read]))
            }],
            HiddenSessions | Balancer => vec![Callers {
                takes: millis(3_000),
                ..first(self.pick(&[Query, Lease, Transaction]))
            }],
            CommitError | PoolerPause => vec![first(self.pick(&[Write, Transaction]))],
            Failover => vec![Callers {
                every: Some(millis(10)),
                until: Some(fault.at + millis(1_000)),
                ..first(RawBegin)
            }],
            // The second comes while the first keeps its dead lease, or still awaits a reply.
            DropConnections | KillSessions | Crash | PowerLoss | Restart => vec![
                Callers {
                    from: fault.until(),
                    holds: self.pick_time(&[0, 600, 3_000, 3_000]),
                    ..Callers::once(KeepDead)
                },
                Callers {
                    from: fault.until() + self.pick_time(&[400, 1_200, 1_200]),
                    ..Callers::once(Lease)
                },
            ],
            _ => Vec::new(),
        };
        if self.chance(0.8) {
            witnesses
        } else {
            Vec::new()
        }
    }

    fn fault(&mut self, kind: FaultKind, end: Duration, hosts: usize) -> Fault {
        let at = self.time(0, end.as_millis() as u64 - 1);
        let mut fault = Fault::new(at, kind);
        let (needed, optional) = kind.keys();
        let wanted: Vec<_> = optional.iter().filter(|_| self.chance(0.4)).collect();
        for &key in needed.iter().chain(wanted) {
            match key {
                "lasts" => {
                    // Some do harm only once the pool has waited a while.
                    let longest = match kind {
                        FaultKind::NarrowLink
                        | FaultKind::HiddenSessions
                        | FaultKind::Balancer
                        | FaultKind::PoolerPause => 12_000,
                        _ => self.pick(&[100, 1_500, 8_000]),
                    };
                    fault.lasts = Some(self.time(1, longest).min(end - at));
                }
                "delay" => fault.delay = Some(self.pick_time(&[50, 300, 700, 1_500])),
                "blocks" => {
                    fault.blocks = Some(self.pick(&[Direction::Requests, Direction::Replies]))
                }
                "host" => fault.host = Some(self.0.random_range(1..=hosts)),
                "sessions" => fault.sessions = Some(self.0.random_range(0..=4)),
                "size" => fault.size = Some(self.0.random_range(1..=8)),
                "rate" => fault.rate = Some(self.pick(&[100_000, 250_000])),
                "hook" => fault.hook = Some(self.pick(Hook::VARIANTS)),
                _ => unreachable!("the generator does not know the key `{key}`"),
            }
        }
        fault
    }

    fn chance(&mut self, probability: f64) -> bool {
        self.0.random_bool(probability)
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.0).expect("there is a choice")
    }

    fn maybe<T: Copy>(&mut self, probability: f64, choices: &[T]) -> Option<T> {
        self.chance(probability).then(|| self.pick(choices))
    }

    fn time(&mut self, least_millis: u64, most_millis: u64) -> Duration {
        Duration::from_millis(self.0.random_range(least_millis..=most_millis))
    }

    fn pick_time(&mut self, millis: &[u64]) -> Duration {
        Duration::from_millis(self.pick(millis))
    }

    fn maybe_time(&mut self, probability: f64, millis: &[u64]) -> Option<Duration> {
        self.maybe(probability, millis).map(Duration::from_millis)
    }

    fn maybe_limit(&mut self, probability: f64, millis: &[u64]) -> Option<Limit> {
        let time = self.maybe_time(probability, millis)?;
        Some(self.chance(0.9).then_some(time).into())
    }
}
