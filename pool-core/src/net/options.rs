//! The keys and values of a URL. Each is either taken by someone who knows it, or refused.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use super::invalid;
use crate::settings::Value;
use crate::{Error, ErrorKind, Settings};

/// Other tools' names for a pool setting, and the unit of their bare numbers.
const FOREIGN_SETTINGS: &[(&[&str], &str, &str)] = &[
    (
        &["pool", "pool_max", "pool_max_conns", "connection_limit"],
        "max_size",
        "",
    ),
    (&["pool_min", "pool_min_conns"], "min_size", ""),
    (&["pool_timeout"], "acquire_timeout", "s"),
    (&["connect_timeout"], "connect_timeout", "s"),
    (
        &["pool_max_conn_lifetime", "abs_conn_ttl"],
        "max_lifetime",
        "s",
    ),
    (
        &["pool_max_conn_idle_time", "inactive_connection_ttl"],
        "idle_timeout",
        "s",
    ),
    (
        &[
            "statement_cache_size",
            "statement_cache_capacity",
            "stmt_cache_size",
        ],
        "statement_cache_size",
        "",
    ),
];

/// The options of one URL, in order. Its parts are options too: `user`, `password`, `host`, `port`
/// and `dbname`.
///
/// Keys match whatever their case, hyphens and underscores. The last of a repeated key wins.
#[derive(Clone, Debug, Default)]
pub struct Options(Vec<Entry>);

/// One option. Its `Debug` form is blank, since even a key may be a piece of a password.
#[derive(Clone)]
pub struct Entry {
    key: String,
    value: String,
    /// The environment variable that gave it.
    variable: Option<&'static str>,
    /// It may be the rest of a password that was not escaped, so no error may quote it.
    maybe_secret: bool,
}

impl Options {
    /// Adds an option.
    pub fn push(&mut self, key: impl Into<String>, value: impl Into<String>) {
        self.push_parsed(key.into(), value.into(), false);
    }

    pub(super) fn push_parsed(&mut self, key: String, value: String, maybe_secret: bool) {
        self.0.push(Entry {
            key,
            value,
            variable: None,
            maybe_secret,
        });
    }

    /// Adds the options of `later`, which win.
    pub fn extend(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    /// Adds the value of an environment variable as the first of `keys`, unless one of them is set.
    pub fn fill(&mut self, keys: &[&str], variable: &'static str, value: String) {
        if !self.0.iter().any(|entry| entry.is(keys)) {
            self.0.push(Entry {
                key: keys[0].to_owned(),
                value,
                variable: Some(variable),
                maybe_secret: false,
            });
        }
    }

    /// Removes the option that goes by any of `keys`.
    pub fn take(&mut self, keys: &[&str]) -> Option<Entry> {
        let entry = self.0.extract_if(.., |entry| entry.is(keys)).last()?;
        // A key that someone knows is no chance piece of a password.
        Some(Entry {
            maybe_secret: false,
            ..entry
        })
    }

    /// Takes an option's text. An empty one counts as absent.
    pub fn text(&mut self, keys: &[&str]) -> Option<String> {
        let value = self.take(keys)?.value;
        (!value.is_empty()).then_some(value)
    }

    /// Takes an option that is one of `choices`.
    pub fn choice<T: Copy>(
        &mut self,
        keys: &[&str],
        choices: &[(&str, T)],
    ) -> Result<Option<T>, Error> {
        self.take(keys).map(|e| e.choice(choices)).transpose()
    }

    /// Takes an option that is true or false.
    pub fn flag(&mut self, keys: &[&str]) -> Result<Option<bool>, Error> {
        self.take(keys).map(|entry| entry.flag()).transpose()
    }

    /// Takes an option that is a whole number.
    pub fn number<T: FromStr>(&mut self, keys: &[&str]) -> Result<Option<T>, Error> {
        self.take(keys).map(|entry| entry.number()).transpose()
    }

    /// Takes an option that is a whole number of `unit`s.
    pub fn time(&mut self, keys: &[&str], unit: Duration) -> Result<Option<Duration>, Error> {
        Ok(self.number::<u32>(keys)?.map(|count| unit * count))
    }

    /// Fails if any of `keys` is set. It is for options that cannot be honoured.
    pub fn refuse(&mut self, keys: &[&str], advice: &str) -> Result<(), Error> {
        match self.take(keys).filter(|entry| !entry.value.is_empty()) {
            Some(entry) => Err(invalid(format!("{entry} is not supported; {advice}"))),
            None => Ok(()),
        }
    }

    /// Takes the `pool_*` options, and those that other tools have for the same settings.
    pub fn take_settings(&mut self) -> Result<Settings, Error> {
        let mut settings = Settings::default();
        for &(keys, setting, unit) in FOREIGN_SETTINGS {
            let Some(entry) = self.take(keys) else {
                continue;
            };
            match entry.value.trim().parse::<i64>() {
                // Elsewhere this means "no limit", and every wait here has one.
                Ok(..=0) if !unit.is_empty() => {}
                Ok(count) => entry.assign(&mut settings, setting, &format!("{count}{unit}"))?,
                Err(_) => entry.assign(&mut settings, setting, &entry.value)?,
            }
        }
        for setting in Settings::KEYS {
            if let Some(entry) = self.take(&[&format!("pool_{setting}")]) {
                entry.assign(&mut settings, setting, &entry.value)?;
            }
        }
        // What is left is misspelt, and this error lists the right names.
        for entry in &self.0 {
            if let Some(unknown) = entry.key.to_lowercase().strip_prefix("pool_") {
                entry.assign(&mut settings, unknown, &entry.value)?;
            }
        }
        Ok(settings)
    }

    /// Fails if a password has ended up inside another option, where a later error or the server's
    /// log would show it. A wrong separator does that.
    pub fn refuse_stray_passwords(&self) -> Result<(), Error> {
        let is_stray = |entry: &&Entry| {
            let value = entry.value.to_lowercase();
            let has_url = value.contains("://") && value.contains('@');
            let has_option = value.contains("password=") || value.contains("pwd=");
            (has_url || has_option) && !is_secret(&entry.key) && !entry.is(&["options"])
        };
        match self.0.iter().find(is_stray) {
            Some(entry) => Err(invalid(format!(
                "{entry} seems to hold a password; check how the options are separated"
            ))),
            None => Ok(()),
        }
    }

    /// Fails if an option is left that nobody took.
    pub fn finish(self) -> Result<(), Error> {
        match self.0.first() {
            Some(entry) => Err(invalid(format!("{entry} is unknown"))),
            None => Ok(()),
        }
    }
}

impl Entry {
    /// The key, as it was spelled.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The decoded value.
    pub fn value(&self) -> &str {
        &self.value
    }

    /// The value's meaning among `choices`, which match as keys do.
    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T, Error> {
        let found = choices.iter().find(|(name, _)| same(name, &self.value));
        found.map(|&(_, choice)| choice).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
            self.must_be(&format!("one of {}", names.join(", ")))
        })
    }

    /// The value as true or false.
    pub fn flag(&self) -> Result<bool, Error> {
        bool::parse(self.value.trim()).map_err(|wanted| self.must_be(wanted))
    }

    /// The value as a whole number.
    pub fn number<T: FromStr>(&self) -> Result<T, Error> {
        (self.value.trim().parse()).map_err(|_| self.must_be("a whole number"))
    }

    /// The error for a bad value.
    pub fn must_be(&self, wanted: &str) -> Error {
        if self.maybe_secret {
            return invalid(format!("{self} must be {wanted}"));
        }
        invalid(format!("{self} must be {wanted}, not {:?}", self.value))
    }

    fn is(&self, keys: &[&str]) -> bool {
        keys.iter().any(|key| same(key, &self.key))
    }

    fn assign(&self, settings: &mut Settings, setting: &str, text: &str) -> Result<(), Error> {
        settings.set(setting, text).map_err(|error| {
            if self.maybe_secret {
                return self.must_be("a valid pool setting");
            }
            error.reframe(ErrorKind::Config, self)
        })
    }
}

/// Names the option in an error.
impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.variable {
            Some(variable) => write!(f, "the environment variable {variable}"),
            None if self.maybe_secret => f.write_str(
                "an option that follows the password or precedes an `@` (not shown, as it may be \
                 part of a password that needs escaping)",
            ),
            None => write!(f, "the option `{}`", self.key.escape_debug()),
        }
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Entry").finish_non_exhaustive()
    }
}

pub(super) fn is_secret(key: &str) -> bool {
    ["password", "sslpassword"].iter().any(|s| same(s, key))
}

fn same(a: &str, b: &str) -> bool {
    fn letters(text: &str) -> impl Iterator<Item = u8> {
        let kept = text.trim().bytes().filter(|b| !matches!(b, b'-' | b'_'));
        kept.map(|b| b.to_ascii_lowercase())
    }
    letters(a).eq(letters(b))
}
