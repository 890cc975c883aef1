//! Cuts a failing scenario down to what makes it fail.

use std::time::Duration;

use crate::scenario::{Callers, Fault, Network, Scenario, Server};

/// A scenario for which `fails` holds, as it does for the given one, and from which no single part
/// can be taken.
pub fn shrink(mut scenario: Scenario, fails: impl Fn(&Scenario) -> bool) -> Scenario {
    loop {
        let mut candidates = simpler(&scenario).into_iter();
        match candidates.find(|new| *new != scenario && new.validate().is_ok() && fails(new)) {
            Some(simpler) => scenario = simpler,
            None => return scenario,
        }
    }
}

/// Each scenario that is one step simpler, the biggest steps first.
fn simpler(scenario: &Scenario) -> Vec<Scenario> {
    let mut candidates = Vec::new();
    let mut offer = |edit: &dyn Fn(&mut Scenario)| {
        let mut candidate = scenario.clone();
        edit(&mut candidate);
        candidates.push(candidate);
    };
    offer(&|s| {
        s.hosts = 1;
        s.faults.iter_mut().for_each(|fault| fault.host = None);
    });
    for index in 0..scenario.callers.len() {
        offer(&|s| _ = s.callers.remove(index));
    }
    for index in 0..scenario.faults.len() {
        offer(&|s| _ = s.faults.remove(index));
    }
    offer(&|s| end_at(s, half(s.duration)));
    offer(&|s| end_at(s, s.duration.saturating_sub(Duration::from_secs(1))));
    offer(&|s| s.server = Server::default());
    offer(&|s| s.server.standby = false);
    offer(&|s| s.server.cluster = false);
    offer(&|s| s.network = Network::default());
    offer(&|s| s.network.jitter = Duration::ZERO);

    let settings = toml::Table::try_from(&scenario.pool).expect("settings are a table");
    for key in settings.keys() {
        let mut rest = settings.clone();
        rest.remove(key);
        let rest = rest.try_into().expect("any setting may be left out");
        offer(&|s| s.pool.clone_from(&rest));
    }
    for index in 0..scenario.callers.len() {
        for edit in SIMPLER_CALLERS {
            offer(&|s| edit(&mut s.callers[index]));
        }
    }
    for index in 0..scenario.faults.len() {
        for edit in SIMPLER_FAULT {
            offer(&|s| edit(&mut s.faults[index]));
        }
    }
    candidates
}

const SIMPLER_CALLERS: &[fn(&mut Callers)] = &[
    |callers| callers.count /= 2,
    |callers| callers.count -= 1,
    |callers| callers.every = None,
    |callers| callers.gives_up_after = None,
    |callers| callers.gives_up_at_wake = None,
    |callers| callers.takes = Duration::ZERO,
    |callers| callers.bytes = 0,
    |callers| callers.holds = Duration::ZERO,
    |callers| callers.from = Duration::ZERO,
    |callers| callers.until = None,
];

const SIMPLER_FAULT: &[fn(&mut Fault)] = &[
    |fault| fault.lasts = None,
    |fault| fault.lasts = fault.lasts.map(half),
    |fault| fault.blocks = None,
    |fault| fault.sessions = None,
];

fn end_at(scenario: &mut Scenario, end: Duration) {
    scenario.duration = end;
    for callers in &mut scenario.callers {
        callers.until = callers.until.filter(|&until| until < end);
    }
}

fn half(duration: Duration) -> Duration {
    Duration::from_millis(duration.as_millis() as u64 / 2)
}
