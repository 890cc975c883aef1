//! The types of settings, and their forms as text.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A time limit that can be switched off. A [`Duration`] or an `Option` of one converts into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    /// No limit: `"off"`.
    Off,
    /// This long: `"90s"`, `"10min"`.
    After(Duration),
}

impl From<Duration> for Limit {
    fn from(duration: Duration) -> Self {
        Self::After(duration)
    }
}

impl From<Option<Duration>> for Limit {
    fn from(duration: Option<Duration>) -> Self {
        duration.map_or(Self::Off, Self::After)
    }
}

/// When an idle connection is checked before a loan. A suspect one is checked in every mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Validation {
    /// When its last reply is older than the trust window: `"trust_window"`.
    #[default]
    TrustWindow,
    /// Before every loan: `"always"`.
    Always,
    /// Before every Nth loan of that connection: `"every 10"`.
    Every(u32),
    /// Never: `"never"`.
    Never,
}

/// When a returning connection is reset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reset {
    /// When it may hold session state: `"when_needed"`.
    #[default]
    WhenNeeded,
    /// After every loan, for schemas whose triggers or views set session state: `"always"`.
    Always,
}

/// A list of names. An array or a `Vec` of strings converts into it; as text it is `"a, b"`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Names(pub Vec<String>);

impl<S: Into<String>, const N: usize> From<[S; N]> for Names {
    fn from(names: [S; N]) -> Self {
        Vec::from(names).into()
    }
}

impl<S: Into<String>> From<Vec<S>> for Names {
    fn from(names: Vec<S>) -> Self {
        Self(names.into_iter().map(Into::into).collect())
    }
}

/// A value as a configuration file holds it.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Scalar {
    Flag(bool),
    Count(u64),
    Number(f64),
    Text(String),
    List(Vec<String>),
}

impl Scalar {
    pub(super) fn into_text(self) -> String {
        match self {
            Self::Flag(flag) => flag.to_string(),
            Self::Count(count) => count.to_string(),
            Self::Number(number) => number.to_string(),
            Self::Text(text) => text,
            Self::List(names) => names.join(","),
        }
    }
}

pub(crate) trait Value: Sized {
    /// The error says what was wanted.
    fn parse(text: &str) -> Result<Self, &'static str>;
    fn to_scalar(&self) -> Scalar;
}

impl Value for String {
    fn parse(text: &str) -> Result<Self, &'static str> {
        Ok(text.to_owned())
    }

    fn to_scalar(&self) -> Scalar {
        Scalar::Text(self.clone())
    }
}

impl Value for usize {
    fn parse(text: &str) -> Result<Self, &'static str> {
        text.parse().map_err(|_| "a whole number, 0 or more")
    }

    fn to_scalar(&self) -> Scalar {
        Scalar::Count(*self as u64)
    }
}

impl Value for u64 {
    fn parse(text: &str) -> Result<Self, &'static str> {
        text.parse().map_err(|_| "a whole number, 0 or more")
    }

    fn to_scalar(&self) -> Scalar {
        Scalar::Count(*self)
    }
}

impl Value for bool {
    fn parse(text: &str) -> Result<Self, &'static str> {
        match text.to_lowercase().as_str() {
            "true" | "on" | "yes" | "1" => Ok(true),
            "false" | "off" | "no" | "0" => Ok(false),
            _ => Err("true or false"),
        }
    }

    fn to_scalar(&self) -> Scalar {
        Scalar::Flag(*self)
    }
}

impl Value for Duration {
    fn parse(text: &str) -> Result<Self, &'static str> {
        humantime::parse_duration(text).map_err(|_| "a time with its unit, such as 500ms or 5s")
    }

    fn to_scalar(&self) -> Scalar {
        Scalar::Text(humantime::format_duration(*self).to_string())
    }
}

impl Value for Limit {
    fn parse(text: &str) -> Result<Self, &'static str> {
        match text.to_lowercase().as_str() {
            "off" | "none" | "never" | "false" => Ok(Self::Off),
            _ => Duration::parse(text)
                .map(Self::After)
                .map_err(|_| "off, or a time with its unit, such as 90s or 10min"),
        }
    }

    fn to_scalar(&self) -> Scalar {
        match self {
            Self::Off => Scalar::Text("off".into()),
            Self::After(duration) => duration.to_scalar(),
        }
    }
}

impl Value for Validation {
    fn parse(text: &str) -> Result<Self, &'static str> {
        match text.to_lowercase().as_str() {
            "trust_window" => Ok(Self::TrustWindow),
            "always" => Ok(Self::Always),
            "never" => Ok(Self::Never),
            other => other
                .strip_prefix("every")
                .and_then(|n| n.trim_start_matches([' ', '_', '+']).parse().ok())
                .map(Self::Every)
                .ok_or("trust_window, always, never, or every N"),
        }
    }

    fn to_scalar(&self) -> Scalar {
        Scalar::Text(match self {
            Self::TrustWindow => "trust_window".into(),
            Self::Always => "always".into(),
            Self::Every(n) => format!("every {n}"),
            Self::Never => "never".into(),
        })
    }
}

impl Value for Reset {
    fn parse(text: &str) -> Result<Self, &'static str> {
        match text.to_lowercase().as_str() {
            "when_needed" => Ok(Self::WhenNeeded),
            "always" => Ok(Self::Always),
            _ => Err("when_needed or always"),
        }
    }

    fn to_scalar(&self) -> Scalar {
        Scalar::Text(match self {
            Self::WhenNeeded => "when_needed".into(),
            Self::Always => "always".into(),
        })
    }
}

impl Value for Names {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let names = text.split(',').map(str::trim);
        Ok(names.filter(|n| !n.is_empty()).collect::<Vec<_>>().into())
    }

    fn to_scalar(&self) -> Scalar {
        Scalar::List(self.0.clone())
    }
}
