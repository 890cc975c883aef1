//! Refuses scenarios that contradict themselves or are absurdly large.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use humantime::format_duration;
use millpond_core::Settings;

use super::{Callers, Fault, FaultKind, Flavour, Profile, Scenario};

const MILLISECOND: Duration = Duration::from_millis(1);
const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const HOSTS: RangeInclusive<usize> = 1..=32;
const POOL_SIZES: RangeInclusive<usize> = 1..=1_000;
const MOST_CALLERS: usize = 10_000;
const MOST_FAULTS: usize = 1_000;
const MOST_REQUESTS: u128 = 1_000_000;
const LARGEST_VALUE: usize = 8_000_000;
const MOST_BYTES: u128 = 10_000_000_000;
const MOST_TICKS: u128 = 20_000_000;

/// What is wrong with one key.
#[derive(Debug)]
pub(crate) struct Mistake {
    /// Table names, array indexes and the key, joined by dots.
    pub(super) path: String,
    problem: String,
}

impl Mistake {
    pub(super) fn new(path: &str, problem: impl Into<String>) -> Self {
        Self {
            path: path.into(),
            problem: problem.into(),
        }
    }

    fn within(mut self, array: &str, index: usize) -> Self {
        self.path = format!("{array}.{index}.{}", self.path);
        self
    }
}

impl fmt::Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = self.path.rsplit('.').next().unwrap_or_default();
        write!(f, "`{key}` {}", self.problem)
    }
}

type Checked = Result<(), Mistake>;

impl Scenario {
    pub(crate) fn validate(&self) -> Checked {
        time("duration", self.duration, MILLISECOND..=7 * DAY)?;
        count("hosts", self.hosts, HOSTS)?;
        let second = Duration::from_secs(1);
        time(
            "network.latency",
            self.network.latency,
            MILLISECOND..=second,
        )?;
        time(
            "network.jitter",
            self.network.jitter,
            Duration::ZERO..=second,
        )?;
        if let Some(limit) = self.server.wait_timeout {
            time("server.wait_timeout", limit, second..=7 * DAY)?;
            let whole = limit.subsec_nanos() == 0;
            require(whole, "server.wait_timeout", "must be whole seconds")?;
        }
        let has_standby = self.server.standby || self.has(FaultKind::Failover);
        require(
            !(self.server.cluster && has_standby),
            "server.cluster",
            "has two writable servers, and so no standby and no failover",
        )?;
        let ticks = self.duration.as_millis() / self.network.latency.as_millis();
        require(
            ticks <= MOST_TICKS,
            "duration",
            format!("is over {MOST_TICKS} times the network's `latency`; shorten it or raise that"),
        )?;
        validate_pool(&self.pool)?;
        self.validate_workload()?;
        let few = self.faults.len() <= MOST_FAULTS;
        require(few, "faults", format!("may number {MOST_FAULTS} at most"))?;
        for (index, fault) in self.faults.iter().enumerate() {
            self.validate_fault(fault)
                .map_err(|mistake| mistake.within("faults", index))?;
        }
        let expect = &self.expect;
        let apart = !expect.waive.iter().any(|r| expect.violations.contains(r));
        require(
            apart,
            "expect.waive",
            "names a rule that is in `violations`",
        )
    }

    fn validate_workload(&self) -> Checked {
        let (mut tasks, mut requests, mut bytes) = (0, 0, 0);
        for (index, callers) in self.callers.iter().enumerate() {
            let mut check = || {
                self.validate_callers(callers)?;
                let span = callers.until.unwrap_or(self.duration) - callers.from;
                let beats = callers
                    .every
                    .map_or(1, |every| span.as_millis().div_ceil(every.as_millis()));
                tasks += self.hosts * callers.count;
                requests += (self.hosts * callers.count) as u128 * beats;
                bytes += (self.hosts * callers.count * callers.bytes) as u128 * beats;
                let problem = format!("brings all requests to {bytes}; the most is {MOST_BYTES}");
                require(bytes <= MOST_BYTES, "bytes", problem)?;
                require(
                    tasks <= MOST_CALLERS,
                    "count",
                    format!(
                        "brings the callers on all hosts to {tasks}; the most is {MOST_CALLERS}"
                    ),
                )?;
                require(
                    requests <= MOST_REQUESTS,
                    "every",
                    format!("brings the requests to {requests}; the most is {MOST_REQUESTS}"),
                )
            };
            check().map_err(|mistake| mistake.within("callers", index))?;
        }
        Ok(())
    }

    fn validate_callers(&self, callers: &Callers) -> Checked {
        count("count", callers.count, 1..=MOST_CALLERS)?;
        let until = callers.until.unwrap_or(self.duration);
        time("until", until, MILLISECOND..=self.duration)?;
        time("from", callers.from, Duration::ZERO..=until - MILLISECOND)?;
        for (key, value) in [
            ("every", callers.every),
            ("gives_up_after", callers.gives_up_after),
        ] {
            value.map_or(Ok(()), |value| time(key, value, MILLISECOND..=7 * DAY))?;
        }
        count(
            "gives_up_at_wake",
            callers.gives_up_at_wake.unwrap_or(1),
            1..=1_000,
        )?;
        let does = callers.does;
        self.require_profile(does.profile(), "does")?;
        count("bytes", callers.bytes, 0..=LARGEST_VALUE)?;
        let problem = format!("does not apply to `{does}` callers");
        require(does.is_sized() || callers.bytes == 0, "bytes", problem)?;
        for (key, value, applies) in [
            ("takes", callers.takes, does.selects()),
            ("holds", callers.holds, does.holds()),
        ] {
            time(key, value, Duration::ZERO..=DAY)?;
            let problem = format!("does not apply to `{does}` callers");
            require(applies || value.is_zero(), key, problem)?;
        }
        Ok(())
    }

    fn require_profile(&self, only: Option<Profile>, key: &str) -> Checked {
        only.map_or(Ok(()), |only| {
            let problem = format!("is only for one profile; add `profile = \"{only}\"`");
            require(self.profile == Some(only), key, problem)
        })
    }

    fn validate_fault(&self, fault: &Fault) -> Checked {
        let kind = fault.kind;
        self.require_profile(kind.profile(), "kind")?;
        let is_galera = kind != FaultKind::NotReady || self.server.flavour == Flavour::Mariadb;
        require(is_galera, "kind", "needs the `mariadb` flavour")?;
        let (needed, optional) = kind.keys();
        for key in needed {
            let present = fault.keys().any(|has| has == *key);
            require(present, key, format!("is needed by a `{kind}` fault"))?;
        }
        for key in fault.keys() {
            let applies = needed.contains(&key) || optional.contains(&key);
            require(applies, key, format!("does not apply to a `{kind}` fault"))?;
        }
        time("at", fault.at, Duration::ZERO..=self.duration)?;
        if let Some(lasts) = fault.lasts {
            require(
                fault.until() <= self.duration,
                "lasts",
                "runs past the scenario's `duration`, but every fault must heal",
            )?;
            time("lasts", lasts, MILLISECOND..=self.duration)?;
        }
        if let Some(delay) = fault.delay {
            time("delay", delay, MILLISECOND..=Duration::from_secs(60))?;
        }
        for (key, value, range) in [
            ("host", fault.host, 1..=self.hosts),
            ("size", fault.size, POOL_SIZES),
            ("sessions", fault.sessions, 0..=1_000_000),
            ("rate", fault.rate, 1_000..=1_000_000_000),
        ] {
            value.map_or(Ok(()), |value| count(key, value, range))?;
        }
        Ok(())
    }
}

fn validate_pool(pool: &Settings) -> Checked {
    let config = pool.resolve(Duration::ZERO).map_err(|error| {
        // The core's messages begin with the key in backticks.
        let message = error.to_string();
        let mut parts = message.splitn(3, '`').skip(1).map(str::trim);
        match (parts.next(), parts.next()) {
            (Some(key), Some(problem)) => Mistake::new(&format!("pool.{key}"), problem),
            _ => Mistake::new("pool", format!("is not valid: {message}")),
        }
    })?;
    count("pool.min_size", config.min_size, 0..=*POOL_SIZES.end())?;
    count("pool.max_size", config.max_size, POOL_SIZES)?;
    // The closing audit waits these out.
    for (key, value) in [
        ("pool.acquire_timeout", config.acquire_timeout),
        ("pool.connect_timeout", config.connect_timeout),
    ] {
        time(key, value, MILLISECOND..=Duration::from_secs(60 * 60))?;
    }
    require(
        !config.own_runtime,
        "pool.own_runtime",
        "cannot be simulated, since its thread would run on the real clock; leave it out",
    )
}

fn require(holds: bool, path: &str, problem: impl Into<String>) -> Checked {
    if holds {
        Ok(())
    } else {
        Err(Mistake::new(path, problem))
    }
}

fn count(path: &str, value: usize, range: RangeInclusive<usize>) -> Checked {
    let (least, most) = (range.start(), range.end());
    let problem = format!("must be from {least} to {most}, not {value}");
    require(range.contains(&value), path, problem)
}

fn time(path: &str, value: Duration, range: RangeInclusive<Duration>) -> Checked {
    let [least, most, given] = [*range.start(), *range.end(), value].map(format_duration);
    let problem = format!("must be from {least} to {most}, not {given}");
    require(range.contains(&value), path, problem)?;
    let whole = value.subsec_nanos().is_multiple_of(1_000_000);
    require(whole, path, "must be whole milliseconds")
}
