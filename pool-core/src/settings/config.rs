//! Settings with their defaults filled in and their ranges checked.

use std::ops::RangeInclusive;
use std::time::Duration;

use humantime::format_duration;

use super::{Limit, Reset, Settings, Validation, invalid};
use crate::Error;

const SIZES: RangeInclusive<usize> = 1..=10_000;
const SHORTEST: Duration = Duration::from_millis(1);
const LONGEST: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// The values that a pool runs with. [`Settings`] describes each, and `None` means off.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are documented once, on `Settings`")]
pub struct Config {
    pub name: String,
    pub min_size: usize,
    pub max_size: usize,
    pub acquire_timeout: Duration,
    pub max_waiters: usize,
    pub connect_timeout: Duration,
    pub idle_timeout: Option<Duration>,
    pub max_lifetime: Option<Duration>,
    pub keepalive: Option<Duration>,
    pub validation: Validation,
    pub trust_window: Duration,
    pub outage_grace: Duration,
    pub leak_warning: Option<Duration>,
    pub leak_backtrace: bool,
    pub call_timeout: Option<Duration>,
    pub reset: Reset,
    pub statement_cache_size: usize,
    pub transaction_retries: usize,
    pub harmless_functions: Vec<String>,
    pub pipeline_reads: bool,
    pub own_runtime: bool,
    pub jitter_seed: u64,
}

impl Config {
    pub(super) fn resolve(set: &Settings, trust_window: Duration) -> Result<Self, Error> {
        let seconds = Duration::from_secs;
        let min_size = count("min_size", set.min_size, 1, 0..=*SIZES.end())?;
        let max_size = Self::checked_max_size(set.max_size.unwrap_or(min_size.max(10)))?;
        if min_size > max_size {
            return Err(invalid(format!(
                "`min_size` ({min_size}) must not be above `max_size` ({max_size})"
            )));
        }
        let validation = set.validation.unwrap_or_default();
        if validation == Validation::Every(0) {
            return Err(invalid("`validation` must be every 1 or more".into()));
        }
        if set.trust_window.is_some() && validation != Validation::TrustWindow {
            return Err(invalid(
                "`trust_window` has no effect with this `validation`; set only one of them".into(),
            ));
        }
        Ok(Self {
            name: set.name.clone().unwrap_or_else(|| "default".into()),
            min_size,
            max_size,
            acquire_timeout: time("acquire_timeout", set.acquire_timeout, seconds(30))?,
            max_waiters: count("max_waiters", set.max_waiters, 100_000, 1..=100_000_000)?,
            connect_timeout: time("connect_timeout", set.connect_timeout, seconds(5))?,
            idle_timeout: limit("idle_timeout", set.idle_timeout, Some(seconds(600)))?,
            max_lifetime: limit("max_lifetime", set.max_lifetime, Some(seconds(1800)))?,
            keepalive: limit("keepalive", set.keepalive, Some(seconds(60)))?,
            validation,
            trust_window: set.trust_window.unwrap_or(trust_window),
            outage_grace: set.outage_grace.unwrap_or(seconds(5)),
            leak_warning: limit("leak_warning", set.leak_warning, Some(seconds(60)))?,
            leak_backtrace: set.leak_backtrace.unwrap_or(false),
            call_timeout: limit("call_timeout", set.call_timeout, None)?,
            reset: set.reset.unwrap_or_default(),
            statement_cache_size: count(
                "statement_cache_size",
                set.statement_cache_size,
                256,
                0..=100_000,
            )?,
            transaction_retries: count(
                "transaction_retries",
                set.transaction_retries,
                10,
                0..=1_000,
            )?,
            harmless_functions: set.harmless_functions.clone().unwrap_or_default().0,
            pipeline_reads: set.pipeline_reads.unwrap_or(true),
            own_runtime: set.own_runtime.unwrap_or(false),
            jitter_seed: set.jitter_seed.unwrap_or_else(|| fastrand::u64(..)),
        })
    }

    pub(crate) fn checked_max_size(size: usize) -> Result<usize, Error> {
        count("max_size", None, size, SIZES)
    }
}

fn count(
    key: &str,
    set: Option<usize>,
    default: usize,
    range: RangeInclusive<usize>,
) -> Result<usize, Error> {
    let value = set.unwrap_or(default);
    if range.contains(&value) {
        return Ok(value);
    }
    let (least, most) = range.into_inner();
    Err(invalid(format!(
        "`{key}` must be from {least} to {most}, not {value}"
    )))
}

fn time(key: &str, set: Option<Duration>, default: Duration) -> Result<Duration, Error> {
    time_in_range(key, set.unwrap_or(default), "")
}

fn limit(
    key: &str,
    set: Option<Limit>,
    default: Option<Duration>,
) -> Result<Option<Duration>, Error> {
    match set.unwrap_or(default.into()) {
        Limit::Off => Ok(None),
        Limit::After(value) => time_in_range(key, value, "off, or ").map(Some),
    }
}

fn time_in_range(key: &str, value: Duration, alternative: &str) -> Result<Duration, Error> {
    if (SHORTEST..=LONGEST).contains(&value) {
        return Ok(value);
    }
    Err(invalid(format!(
        "`{key}` must be {alternative}from 1ms to a year, not {}",
        format_duration(value)
    )))
}
