//! Where a database is, from a path or from a URL as other tools spell it.

use std::path::{Path, PathBuf};

use millpond_core::Settings;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, percent_encode};

use crate::{Error, ErrorKind, Result};

const MEMORY: &str = ":memory:";
const SCHEMES: [&str; 4] = ["sqlite:", "sqlite3:", "jdbc:sqlite:", "file:"];
const ON: [&str; 4] = ["1", "true", "on", "yes"];
const OFF: [&str; 4] = ["0", "false", "off", "no"];

/// How other drivers and pools tune themselves and map their types.
const WITHOUT_EFFECT: &str = "\
    connect_timeout date_class date_precision date_string_format enable_load_extension \
    hexkey_mode jdbc.explicit_readonly jdbc.get_generated_keys loc mutex parsetime schema \
    shared_cache socket_timeout texttotime time_format time_integer_format timefmt";

/// Prisma's and Go's names for pool settings, and the unit of their numbers.
const FOREIGN_SETTINGS: [(&str, &str, &str); 6] = [
    ("connection_limit", "max_size", ""),
    ("pool", "max_size", ""),
    ("pool_timeout", "acquire_timeout", "s"),
    ("max_connection_lifetime", "max_lifetime", "s"),
    ("max_idle_connection_lifetime", "idle_timeout", "s"),
    ("_stmt_cache_size", "statement_cache_size", ""),
];

/// These take effect only before the first write, and a change of the journal mode is one.
const FIRST_PRAGMAS: [&str; 2] = ["page_size", "auto_vacuum"];

/// What the pool may do with the file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Access {
    #[default]
    Create,
    Existing,
    ReadOnly,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Location {
    /// Absolute, so that a later change of directory cannot split the pool over two files. `None`
    /// for a database in memory.
    pub(crate) path: Option<PathBuf>,
    pub(crate) access: Access,
    /// Pragmas for every connection. Names and values are from fixed lists, or numbers.
    pub(crate) pragmas: Vec<(&'static str, String)>,
    /// Options that SQLite itself reads from a URI.
    native: Vec<(&'static str, String)>,
}

impl Location {
    /// Also returns the settings that a URL gave as `pool_*` options.
    pub(crate) fn parse(target: &Path) -> Result<(Self, Settings)> {
        let mut settings = Settings::default();
        let text = target.to_str().unwrap_or_default().trim();
        // Some readers of `.env` files leave the quotes.
        let unquote = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
        let text = ['"', '\''].into_iter().find_map(unquote).unwrap_or(text);
        let location = match strip_scheme(text) {
            Some((scheme, rest)) => Self::from_url(scheme, rest, &mut settings)?,
            None if text.split('?').next() == Some(MEMORY) => {
                Self::from_url("file:", text, &mut settings)?
            }
            None => {
                refuse_foreign_url(text)?;
                refuse_stray_file(target)?;
                Self {
                    path: Some(absolute(target)?),
                    ..Self::default()
                }
            }
        };
        Ok((location, settings))
    }

    /// The name to give SQLite for a file. Only the `first` connection may create it, so a file that
    /// vanishes is not made again, empty.
    pub(crate) fn uri(&self, first: bool) -> Option<String> {
        let encode = |bytes| percent_encode(bytes, NON_ALPHANUMERIC);
        let mode = match self.access {
            Access::Create if first => "rwc",
            Access::Create | Access::Existing => "rw",
            Access::ReadOnly => "ro",
        };
        let path = encode(self.path.as_ref()?.as_os_str().as_encoded_bytes());
        let mut uri = format!("file:{path}?mode={mode}");
        for (key, value) in &self.native {
            uri += &format!("&{key}={}", encode(value.as_bytes()));
        }
        Some(uri)
    }

    fn from_url(scheme: &str, rest: &str, settings: &mut Settings) -> Result<Self> {
        // Rails and JDBC put one of SQLite's own URIs behind their scheme.
        if scheme != "file:"
            && let Some(("file:", rest)) = strip_scheme(rest.trim_start_matches('/'))
        {
            return Self::from_url("file:", rest, settings);
        }
        if rest.contains(['\n', '\r']) {
            return Err(invalid("the URL has a line break in it; give one line"));
        }
        if rest.starts_with(":resource:") {
            return Err(invalid(
                "JDBC's `:resource:` names a file in a Java archive; give a path",
            ));
        }
        let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
        let path = decode(without_authority(scheme, path)?)?;
        let mut in_memory = path.trim_start_matches('/') == MEMORY;
        let mut location = Self::default();
        for option in query.split('&').filter(|option| !option.is_empty()) {
            let (key, value) = option.split_once('=').unwrap_or((option, ""));
            let (key, value) = (decode(key)?.to_lowercase(), decode(value)?);
            if let Some((_, setting, unit)) =
                FOREIGN_SETTINGS.iter().find(|(name, ..)| *name == key)
            {
                // Elsewhere a time of 0 means "no limit", and every wait here has one.
                if value != "0" || unit.is_empty() {
                    let unit = if value.parse::<u32>().is_ok() {
                        unit
                    } else {
                        ""
                    };
                    settings
                        .set(setting, &format!("{value}{unit}"))
                        .map_err(|error| error.cast())?;
                }
                continue;
            }
            let choice = value.to_lowercase();
            match (key.strip_prefix("pool_"), key.as_str(), choice.as_str()) {
                (Some(key), ..) => settings.set(key, &value).map_err(|error| error.cast())?,
                (_, "mode", "memory") | (_, "vfs", "memdb") => in_memory = true,
                _ => location.set(&key, &value)?,
            }
        }
        let place = |name| FIRST_PRAGMAS.iter().position(|&first| first == name);
        (location.pragmas).sort_by_key(|&(name, _)| place(name).unwrap_or(FIRST_PRAGMAS.len()));
        if !in_memory {
            location.path = Some(absolute(Path::new(&path))?);
        }
        Ok(location)
    }

    fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let choose = |choices: &[&str]| one_of(key, value, choices);
        let flag = || choose(&[ON, OFF].concat());
        // Go's drivers put an underscore before their options.
        let pragma = match key.trim_start_matches('_') {
            "busy_timeout" | "timeout" => ("busy_timeout", milliseconds(key, value)?),
            "cache_size" => ("cache_size", number(key, value)?),
            "journal_size_limit" => ("journal_size_limit", number(key, value)?),
            "mmap_size" => ("mmap_size", number(key, value)?),
            "page_size" => ("page_size", number(key, value)?),
            "wal_autocheckpoint" => ("wal_autocheckpoint", number(key, value)?),
            "case_sensitive_like" | "cslike" => ("case_sensitive_like", flag()?),
            "recursive_triggers" | "rt" => ("recursive_triggers", flag()?),
            "secure_delete" => (
                "secure_delete",
                choose(&[&ON[..], &OFF, &["fast"]].concat())?,
            ),
            "auto_vacuum" | "vacuum" => (
                "auto_vacuum",
                choose(&["none", "full", "incremental", "0", "1", "2"])?,
            ),
            "temp_store" => (
                "temp_store",
                choose(&["default", "file", "memory", "0", "1", "2"])?,
            ),
            "foreign_keys" | "fk" => ("foreign_keys", flag()?),
            "journal_mode" | "journal" => (
                "journal_mode",
                choose(&["wal", "delete", "truncate", "persist", "memory"])?,
            ),
            "synchronous" | "sync" => (
                "synchronous",
                choose(&["off", "normal", "full", "extra", "0", "1", "2", "3"])?,
            ),
            "pragma" => {
                let call = value.trim_end_matches(')');
                let (name, value) = call.split_once(['(', '=']).unwrap_or((call, ""));
                return match name.trim_start_matches('_') {
                    "pragma" => Err(unknown_option(name)),
                    _ => self.set(&name.trim().to_lowercase(), value.trim()),
                };
            }
            "mode" => {
                match choose(&["ro", "rw", "rwc", "memory"])?.as_str() {
                    "ro" => self.access = Access::ReadOnly,
                    "rw" if self.access == Access::Create => self.access = Access::Existing,
                    _ => {}
                }
                return Ok(());
            }
            // JDBC gives the flags of `sqlite3_open_v2`.
            "open_mode" => {
                return match value.parse::<u32>().map(|flags| flags & 0x87) {
                    Ok(1) => self.set("mode", "ro"),
                    Ok(2) => self.set("mode", "rw"),
                    Ok(6) => self.set("mode", "rwc"),
                    _ => choose(&["1", "2", "6"]).map(drop),
                };
            }
            "query_only" => {
                let is_on = ON.contains(&flag()?.as_str());
                return self.set("mode", if is_on { "ro" } else { "rwc" });
            }
            "immutable" => {
                if ON.contains(&flag()?.as_str()) {
                    self.access = Access::ReadOnly;
                    self.native.push(("immutable", "1".into()));
                }
                return Ok(());
            }
            "vfs" => {
                self.native.push(("vfs", value.into()));
                return Ok(());
            }
            // Both work around faults of other pools, and a shared cache would bring table locks.
            "cache" => return choose(&["shared", "private"]).map(drop),
            "txlock" | "transaction_mode" => {
                return choose(&["deferred", "immediate", "exclusive"]).map(drop);
            }
            // An exclusive lock would shut the pool's other connections out.
            "locking_mode" | "locking" => return choose(&["normal"]).map(drop),
            "encoding" => return choose(&["utf-8", "utf8"]).map(drop),
            name if WITHOUT_EFFECT.split_whitespace().any(|known| known == name) => return Ok(()),
            _ => return Err(unknown_option(key)),
        };
        self.pragmas.push(pragma);
        Ok(())
    }
}

fn strip_scheme(text: &str) -> Option<(&'static str, &str)> {
    SCHEMES.into_iter().find_map(|scheme| {
        let (start, rest) = text.split_at_checked(scheme.len())?;
        start.eq_ignore_ascii_case(scheme).then_some((scheme, rest))
    })
}

/// `sqlite://orders.db` names a file, whereas `file://orders.db` names a host.
fn without_authority<'a>(scheme: &str, path: &'a str) -> Result<&'a str> {
    let Some(mut path) = path.strip_prefix("//") else {
        return Ok(path);
    };
    if scheme == "file:" {
        path = path.strip_prefix("localhost").unwrap_or(path);
        if !path.starts_with(['/', '.', ':']) {
            return Err(invalid(
                "a `file://` URL cannot name a host; write `file:name.db` for a relative path, or \
                 `file:///folder/name.db` for an absolute one",
            ));
        }
    }
    if cfg!(windows) && path.get(2..3) == Some(":") {
        path = path.trim_start_matches('/');
    }
    Ok(path)
}

/// Names only the scheme, because the rest may hold a password.
fn refuse_foreign_url(text: &str) -> Result<()> {
    match text.split_once("://") {
        Some((scheme, _)) if scheme.len() > 1 && !scheme.contains(['/', '\\']) => {
            Err(invalid(format!(
                "expected a path, or a `sqlite:` or `file:` URL, but this is a `{scheme}:` URL"
            )))
        }
        _ => Ok(()),
    }
}

/// A path that was likely meant otherwise is taken literally only if that file exists.
fn refuse_stray_file(path: &Path) -> Result<()> {
    let text = path.to_string_lossy();
    let problem = if text.contains(['\n', '\r']) {
        "has a line break in it"
    } else if text
        .split_once('?')
        .is_some_and(|(_, query)| query.contains('='))
    {
        "seems to end in options; put `file:` before it to make it a URL"
    } else {
        return Ok(());
    };
    match path.exists() {
        true => Ok(()),
        false => Err(invalid(format!("the database path {problem}"))),
    }
}

fn absolute(path: &Path) -> Result<PathBuf> {
    // SQLite would make a temporary database, and an unset variable would lose every write.
    if path.to_str().is_some_and(|text| text.trim().is_empty()) {
        return Err(invalid(
            "the database path is empty; write `:memory:` for a database in memory",
        ));
    }
    if path.as_os_str().as_encoded_bytes().contains(&0) {
        return Err(invalid("the database path holds a NUL byte"));
    }
    std::path::absolute(path)
        .map_err(|cause| invalid(format!("cannot resolve {}", path.display())).with_cause(cause))
}

fn decode(text: &str) -> Result<String> {
    let decoded = percent_decode_str(text).decode_utf8();
    Ok(decoded
        .map_err(|_| invalid("a %-escape in the URL is not UTF-8"))?
        .into_owned())
}

/// SQLite takes a misspelt pragma value for "off" or "normal" without a word.
fn one_of(key: &str, value: &str, choices: &[&str]) -> Result<String> {
    let choice = value.to_lowercase();
    if choices.contains(&choice.as_str()) {
        return Ok(choice);
    }
    let choices = choices.join(", ");
    Err(invalid(format!(
        "`{key}` must be one of {choices}, not {value:?}"
    )))
}

fn milliseconds(key: &str, value: &str) -> Result<String> {
    match value.parse::<i32>() {
        Ok(count @ 0..) => Ok(count.to_string()),
        _ => Err(invalid(format!(
            "`{key}` must be a number of milliseconds, not {value:?}"
        ))),
    }
}

fn number(key: &str, value: &str) -> Result<String> {
    let number = value.parse::<i64>().map(|number| number.to_string());
    number.map_err(|_| invalid(format!("`{key}` must be a whole number, not {value:?}")))
}

fn unknown_option(key: &str) -> Error {
    invalid(format!(
        "unknown URL option `{key}`; the options are mode, immutable, vfs, pool_* and common \
         pragmas such as journal_mode, and other pragmas go in `after_connect`"
    ))
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Config, message)
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    fn parse(text: &str) -> Location {
        Location::parse(Path::new(text)).expect(text).0
    }

    #[test]
    fn every_spelling_finds_the_same_file() {
        let relative = [
            "a b.db",
            "./a b.db",
            "sqlite:a b.db",
            "sqlite://a%20b.db",
            " SQLite://./a b.db?mode=rwc\n",
            "sqlite3:a b.db",
            "jdbc:sqlite:file:a b.db",
            "file:./a b.db?cache=shared&_txlock=immediate",
        ];
        let absolute = [
            "/d/a.db",
            "sqlite:/d/a.db",
            "sqlite:///d/a.db",
            "sqlite:////d/a.db",
            "file:/d/a.db",
            "file:///d/a.db",
            "file://localhost/d/a.db",
        ];
        let here = std::env::current_dir().unwrap().join("a b.db");
        for text in relative {
            assert_eq!(parse(text).path.unwrap(), here, "{text}");
        }
        for text in absolute {
            assert_eq!(parse(text).path.unwrap(), Path::new("/d/a.db"), "{text}");
        }
    }

    #[test]
    fn every_spelling_of_memory_needs_no_file() {
        for text in [
            ":memory:",
            ":memory:\n",
            "sqlite::memory:",
            "sqlite://:memory:",
            "sqlite:///:memory:",
            "sqlite://?mode=memory",
            "file::memory:?cache=shared",
            "file:x?mode=memory&cache=shared",
            "file:/x?vfs=memdb",
            ":memory:?cache=shared",
            "jdbc:sqlite::memory:",
        ] {
            assert_eq!(parse(text), Location::default(), "{text}");
        }
    }

    #[test]
    fn a_plain_path_is_taken_literally() {
        let path = parse("/d/50%25 off?.db").path.unwrap();
        assert_eq!(path, Path::new("/d/50%25 off?.db"));
    }

    #[test]
    fn only_one_file_scheme_is_removed() {
        let path = parse(&format!("sqlite:file:/{}", "file:".repeat(100_000))).path;
        assert!(path.unwrap().to_str().unwrap().starts_with("/file:file:"));
    }

    #[test]
    fn options_become_access_pragmas_and_settings() {
        let url =
            "file:/a?mode=ro&_fk=0&_pragma=busy_timeout(250)&synchronous=NORMAL&pool_max_size=3";
        let (location, settings) = Location::parse(Path::new(url)).unwrap();
        assert_eq!(location.access, Access::ReadOnly);
        let pragmas = location.pragmas.iter().map(|(k, v)| format!("{k}={v}"));
        assert_eq!(
            pragmas.collect::<Vec<_>>(),
            ["foreign_keys=0", "busy_timeout=250", "synchronous=normal"]
        );
        assert_eq!(settings.max_size, Some(3));
    }

    #[test]
    fn a_bad_target_is_refused_with_its_cause() {
        for (text, cause) in [
            ("", "path is empty"),
            ("sqlite://", "path is empty"),
            ("file:a%00b", "NUL"),
            ("file:a%ff", "not UTF-8"),
            ("file://host/a.db", "cannot name a host"),
            ("postgres://ann:secret@host/db", "a `postgres:` URL"),
            ("sqlite:a?synchronous=fulll", "`synchronous` must be one of"),
            ("sqlite:a?journal_mode=off", "`journal_mode` must be one of"),
            ("sqlite:a?_fk=1;DROP TABLE t", "`_fk` must be one of"),
            ("sqlite:a?busy_timeout=5s", "milliseconds"),
            ("sqlite:a\nTOKEN=secret", "line break"),
            ("jdbc:sqlite::resource:a.db", "Java archive"),
            ("file:a?_locking=EXCLUSIVE", "`_locking` must be one of"),
            ("file:a?_cache_size=1;DROP TABLE t", "whole number"),
            ("sqlite:a?key=secret", "unknown URL option `key`"),
            ("sqlite:a?pool_size=3", "unknown pool setting `size`"),
        ] {
            let error = Location::parse(Path::new(text)).unwrap_err();
            let message = error.to_string();
            assert_eq!(error.kind(), ErrorKind::Config);
            assert!(message.contains(cause), "{text}: {message}");
            assert!(!message.contains("secret"), "{message}");
        }
    }
}
