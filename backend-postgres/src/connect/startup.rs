//! The settings that a session starts with.
//!
//! Each is sent twice, since proxies differ in what they pass on. PgBouncer applies a startup
//! parameter or refuses it by name, but may be told to drop `options`. Neon passes on only `options`.

use std::sync::atomic::{AtomicBool, Ordering};

use millpond_core::net::Options;

/// Server settings that other tools accept as options of their own.
const SESSION_SETTINGS: &[&str] = &[
    "datestyle",
    "extra_float_digits",
    "geqo",
    "idle_in_transaction_session_timeout",
    "lock_timeout",
    "statement_timeout",
    "timezone",
];

pub(super) struct Startup {
    /// The settings, as the startup message holds them.
    pub(super) parameters: Vec<u8>,
    /// The settings again, and the URL's own `options`.
    arguments: Vec<String>,
    has_own_arguments: bool,
    arguments_refused: AtomicBool,
}

impl Startup {
    pub(super) fn take(options: &mut Options, behind_pooler: bool) -> Self {
        let (mut parameters, mut arguments) = (Vec::new(), Vec::new());
        let own = options.text(&["options"]);
        let own_settings = own
            .as_deref()
            .unwrap_or_default()
            .to_lowercase()
            .replace('-', "_");
        let mut set = |setting: &str, value: &str, is_needed: bool| {
            // The URL's own `options` have the last word, and a parameter would override them.
            if is_needed && !own_settings.contains(&format!("{setting}=")) {
                // A NUL in the value gets no further than the driver's check of `options`.
                parameters.extend(format!("{setting}\0{value}\0").into_bytes());
            }
            let value = (value.replace('\\', r"\\")).replace(char::is_whitespace, r"\ ");
            arguments.push(format!("-c {setting}={value}"));
        };
        if let Some(schema) = options.text(&["schema"]) {
            // Prisma writes the default schema into every URL, and a pooler would refuse the setting.
            let is_needed = schema != "public";
            if is_needed || !behind_pooler {
                set(
                    "search_path",
                    &format!("\"{}\"", schema.replace('"', "\"\"")),
                    is_needed,
                );
            }
        }
        if let Some(path) = options.text(&["currentSchema", "search_path"]) {
            set("search_path", &path, true);
        }
        for setting in SESSION_SETTINGS {
            let value = options.text(&[setting]);
            if let Some(value) = value.filter(|value| !value.eq_ignore_ascii_case("default")) {
                set(setting, &value, true);
            }
        }
        Self {
            parameters,
            has_own_arguments: own.is_some(),
            arguments: arguments.into_iter().chain(own).collect(),
            arguments_refused: AtomicBool::new(false),
        }
    }

    /// The value of `options` for the next attempt.
    pub(super) fn arguments(&self) -> Option<String> {
        let is_sent = !self.arguments.is_empty() && !self.arguments_refused.load(Ordering::Relaxed);
        is_sent.then(|| self.arguments.join(" "))
    }

    /// Sends no `options` from now on, unless they hold more than the parameters do.
    pub(super) fn give_up_arguments(&self) -> bool {
        let may = !self.has_own_arguments;
        self.arguments_refused.store(may, Ordering::Relaxed);
        may
    }
}
