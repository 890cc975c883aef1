use millpond_core::{Config, Error, Limit, Settings, Validation};

use crate::{ms, secs};

fn resolve(pairs: &[(&str, &str)]) -> Result<Config, Error> {
    let mut settings = Settings::default();
    for (key, text) in pairs {
        settings.set(key, text)?;
    }
    settings.resolve(ms(25))
}

#[test]
fn the_defaults_are_the_documented_ones() {
    let config = resolve(&[]).unwrap();
    assert_eq!(
        (config.min_size, config.max_size, config.max_waiters),
        (1, 10, 100_000)
    );
    let times = [
        config.acquire_timeout,
        config.connect_timeout,
        config.outage_grace,
    ];
    assert_eq!((times, config.trust_window), ([30, 5, 5].map(secs), ms(25)));
    let limits = [
        config.idle_timeout,
        config.max_lifetime,
        config.keepalive,
        config.leak_warning,
    ];
    assert_eq!(limits, [600, 1_800, 60, 60].map(|s| Some(secs(s))));
    assert_eq!(
        (config.call_timeout, config.validation),
        (None, Validation::TrustWindow)
    );
}

#[test]
fn a_default_gives_way_to_a_value_that_was_set() {
    assert_eq!(resolve(&[("min_size", "20")]).unwrap().max_size, 20);
    assert!(resolve(&[("acquire_timeout", "10ms"), ("max_lifetime", "1s")]).is_ok());
}

#[test]
fn a_bad_value_is_an_error_that_names_its_key() {
    for pairs in [
        &[("max_size", "0")][..],
        &[("max_size", "1000000")],
        &[("max_size", "-1")],
        &[("max_size", "ten")],
        &[("maxsize", "10")],
        &[("min_size", "5"), ("max_size", "4")],
        &[("max_waiters", "0")],
        &[("acquire_timeout", "30")],
        &[("acquire_timeout", "0s")],
        &[("acquire_timeout", "off")],
        &[("idle_timeout", "0s")],
        &[("max_lifetime", "100years")],
        &[("validation", "sometimes")],
        &[("validation", "every 0")],
        &[("validation", "never"), ("trust_window", "1s")],
    ] {
        let error = resolve(pairs).unwrap_err().to_string();
        assert!(
            pairs
                .iter()
                .all(|(key, _)| error.contains(&format!("`{key}`"))),
            "{error}"
        );
    }
}

#[test]
fn a_file_and_the_builder_agree_and_survive_a_round_trip() {
    let file = r#"
        name = 7
        max_size = 20
        min_size = "2"
        acquire_timeout = "1m 30s"
        keepalive = "Off"
        validation = "every 10"
        leak_backtrace = true
        harmless_functions = ["slugify", "app.rank"]
    "#;
    let built = (Settings::default().name("7").max_size(20).min_size(2))
        .acquire_timeout(secs(90))
        .keepalive(Limit::Off)
        .validation(Validation::Every(10))
        .leak_backtrace(true)
        .harmless_functions(["slugify", "app.rank"]);
    assert_eq!(toml::from_str::<Settings>(file).unwrap(), built);
    let json = serde_json::to_string(&built).unwrap();
    assert_eq!(serde_json::from_str::<Settings>(&json).unwrap(), built);
}

#[test]
fn a_mistake_in_a_file_is_reported_with_its_line_and_key() {
    for (line, key) in [
        ("max_sise = 2", "`max_sise`"),
        ("idle_timeout = 600", "`idle_timeout`"),
        ("max_size = 2.5", "`max_size`"),
        ("max_size = { a = 1 }", "`max_size`"),
    ] {
        let error = toml::from_str::<Settings>(&format!("min_size = 1\n{line}")).unwrap_err();
        let error = error.to_string();
        assert!(error.contains("line 2") && error.contains(key), "{error}");
    }
}

#[test]
fn later_settings_win_only_where_they_are_set() {
    let mut settings = Settings::default().min_size(2).max_size(4);
    settings.merge(Settings::default().max_size(8));
    assert_eq!(settings, Settings::default().min_size(2).max_size(8));
}

#[test]
fn variables_behind_a_prefix_are_settings() {
    // Cargo sets these for a test.
    let error = Settings::from_env("CARGO_PKG_").unwrap_err().to_string();
    assert!(
        error.starts_with("CARGO_PKG_") && error.contains("unknown pool setting"),
        "{error}"
    );
    assert_eq!(
        Settings::from_env("NO_SUCH_PREFIX_").unwrap(),
        Settings::default()
    );
}
