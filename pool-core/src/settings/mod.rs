//! What a user may set, under the same names in the builder, in serde and in a URL.

mod config;
mod value;

use std::fmt;
use std::time::Duration;

use serde::de::{self, DeserializeSeed, MapAccess, Visitor};
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub use self::config::Config;
use self::value::Scalar;
pub(crate) use self::value::Value;
pub use self::value::{Limit, Names, Reset, Validation};
use crate::{Error, ErrorKind};

/// The one list of settings. It calls `$then!` with every setting's documentation, name, stored
/// type and argument type.
#[doc(hidden)]
#[macro_export]
macro_rules! with_settings {
    ($($then:ident)::+ { $($extra:tt)* }) => {
        $($then)::+! { { $($extra)* }
            /// What errors, logs and metrics call this pool. Default: `"default"`.
            name: String = impl Into<String>,
            /// Connections opened at the start and kept open. Default: 1.
            min_size: usize = usize,
            /// The most connections in any state, from 1 to 10,000. Default: 10, or `min_size` if
            /// that is larger.
            max_size: usize = usize,
            /// One deadline over queueing, checking and dialling. Default: 30 s.
            acquire_timeout: ::std::time::Duration = ::std::time::Duration,
            /// The most callers that may wait. The next one fails at once. Default: 100,000.
            max_waiters: usize = usize,
            /// Bounds the dial of each host, and each check, reset and close. Default: 5 s.
            connect_timeout: ::std::time::Duration = ::std::time::Duration,
            /// Closes connections above `min_size` that go unused this long. Default: 10 min.
            idle_timeout: $crate::Limit = impl Into<$crate::Limit>,
            /// Retires a connection at this age, less up to 20% jitter. Default: 30 min.
            max_lifetime: $crate::Limit = impl Into<$crate::Limit>,
            /// Checks an idle connection after this much silence, or after half the server's idle
            /// limit if that is shorter. Default: 60 s.
            keepalive: $crate::Limit = impl Into<$crate::Limit>,
            /// When a connection is checked before a loan. Default: after the trust window.
            validation: $crate::Validation = $crate::Validation,
            /// How long a reply from the server vouches for a connection. Default: the backend's.
            trust_window: ::std::time::Duration = ::std::time::Duration,
            /// How much of an outage callers wait out before they fail fast. Default: 5 s.
            outage_grace: ::std::time::Duration = ::std::time::Duration,
            /// Logs the call site of a lease that is held this long. Default: 60 s.
            leak_warning: $crate::Limit = impl Into<$crate::Limit>,
            /// Records a full backtrace for each lease, at some microseconds a loan. Default: off.
            leak_backtrace: bool = bool,
            /// A deadline for each managed call. Default: off.
            call_timeout: $crate::Limit = impl Into<$crate::Limit>,
            /// When a returning connection is reset. Default: when it may hold session state.
            reset: $crate::Reset = $crate::Reset,
            /// Prepared statements kept on each connection, up to 100,000. Default: 256.
            statement_cache_size: usize = usize,
            /// How often a transaction is run again after a deadlock or a serialization failure, up
            /// to 1,000. Default: 10.
            transaction_retries: usize = usize,
            /// Your own SQL functions that leave no session state. Default: none.
            harmless_functions: $crate::Names = impl Into<$crate::Names>,
            /// Lets quick `read()` calls share a PostgreSQL connection when they would otherwise
            /// queue. Default: on.
            pipeline_reads: bool = bool,
            /// Runs the pool's upkeep and connections on a thread of their own, for a pool that is
            /// shared between runtimes. Default: off.
            own_runtime: bool = bool,
            /// Fixes the random jitter, so that a simulated run repeats exactly. Default: random.
            jitter_seed: u64 = u64,
        }
    };
}

/// Gives a builder one chainable method for each setting. The argument is the path from `self` to
/// its [`Settings`].
///
/// ```
/// struct Builder {
///     settings: millpond_core::Settings,
/// }
///
/// impl Builder {
///     millpond_core::settings_methods!(settings);
/// }
/// ```
#[doc(hidden)]
#[macro_export]
macro_rules! settings_methods {
    ($($field:tt).+) => {
        /// Takes every value that `settings` sets, and keeps the others.
        #[must_use = "this returns the changed value"]
        pub fn settings(mut self, settings: $crate::Settings) -> Self {
            self.$($field).+.merge(settings);
            self
        }

        $crate::with_settings!($crate::setters { [$(.$field)+] });
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! setters {
    ({ $path:tt } $($(#[$doc:meta])* $key:ident: $stored:ty = $argument:ty,)+) => {
        $($crate::setters!(@one $path $(#[$doc])* $key $argument);)+
    };
    (@one [$($path:tt)*] $(#[$doc:meta])* $key:ident $argument:ty) => {
        $(#[$doc])*
        #[must_use = "this returns the changed value"]
        pub fn $key(mut self, value: $argument) -> Self {
            self $($path)*.$key = Some(value.into());
            self
        }
    };
}

macro_rules! define_settings {
    ({} $($(#[$doc:meta])* $key:ident: $stored:ty = $argument:ty,)+) => {
        /// The settings that a user chose. `None` leaves one at its default.
        ///
        /// With serde, durations are text such as `"5s"`, a [`Limit`] may be `"off"`, and an unknown
        /// key is an error.
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Settings {
            $($(#[$doc])* pub $key: Option<$stored>,)+
        }

        impl Settings {
            pub(crate) const KEYS: &[&str] = &[$(stringify!($key)),+];

            /// Takes every value that `other` sets, and keeps the others.
            pub fn merge(&mut self, other: Self) {
                $(self.$key = other.$key.or(self.$key.take());)+
            }

            /// Sets one value from its text, as a URL or an environment variable gives it.
            pub fn set(&mut self, key: &str, text: &str) -> Result<(), Error> {
                let bad_value = |wanted| invalid(format!("`{key}` must be {wanted}, not {text:?}"));
                match key {
                    $(stringify!($key) => {
                        self.$key = Some(Value::parse(text.trim()).map_err(bad_value)?);
                    })+
                    _ => return Err(unknown_key(key)),
                }
                Ok(())
            }
        }

        impl Serialize for Settings {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let mut map = serializer.serialize_map(None)?;
                $(if let Some(value) = &self.$key {
                    map.serialize_entry(stringify!($key), &value.to_scalar())?;
                })+
                map.end()
            }
        }
    };
}

crate::with_settings!(define_settings {});

impl Settings {
    crate::with_settings!(crate::setters { [] });

    /// Reads the environment variables that are a setting's name in capitals behind `prefix`, such
    /// as `POOL_MAX_SIZE` for the prefix `POOL_`. Any other variable with that prefix is an error.
    pub fn from_env(prefix: &str) -> Result<Self, Error> {
        let mut settings = Self::default();
        for (variable, text) in std::env::vars_os() {
            let variable = variable.to_string_lossy();
            if let Some(key) = variable.strip_prefix(prefix) {
                settings
                    .set(&key.to_lowercase(), &text.to_string_lossy())
                    .map_err(|error| error.reframe(ErrorKind::Config, &variable))?;
            }
        }
        Ok(settings)
    }

    /// Fills in the defaults and refuses absurd or contradictory values. `trust_window` is the
    /// backend's default for that setting.
    #[doc(hidden)]
    pub fn resolve(&self, trust_window: Duration) -> Result<Config, Error> {
        Config::resolve(self, trust_window)
    }
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::Config, message)
}

fn unknown_key(key: &str) -> Error {
    let known = Settings::KEYS.join(", ");
    invalid(format!(
        "unknown pool setting `{key}`; the settings are {known}"
    ))
}

impl<'de> Deserialize<'de> for Settings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Table)
    }
}

// Keys and values fail inside their own deserializers, so that a format can point at their line.
struct Table;
struct Key;
struct Assign<'a>(&'a mut Settings, &'a str);

impl<'de> Visitor<'de> for Table {
    type Value = Settings;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table of pool settings")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Settings, A::Error> {
        let mut settings = Settings::default();
        while let Some(key) = map.next_key_seed(Key)? {
            map.next_value_seed(Assign(&mut settings, &key))?;
        }
        Ok(settings)
    }
}

impl<'de> DeserializeSeed<'de> for Key {
    type Value = String;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<String, D::Error> {
        let key = String::deserialize(deserializer)?;
        if Settings::KEYS.contains(&key.as_str()) {
            Ok(key)
        } else {
            Err(de::Error::custom(unknown_key(&key)))
        }
    }
}

impl<'de> DeserializeSeed<'de> for Assign<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        let Self(settings, key) = self;
        let scalar = Option::<Scalar>::deserialize(deserializer).map_err(|_: D::Error| {
            de::Error::custom(format!("`{key}` must be text, a number or a list of names"))
        })?;
        scalar
            .map_or(Ok(()), |scalar| settings.set(key, &scalar.into_text()))
            .map_err(de::Error::custom)
    }
}
