//! What the backends' own tests expect of an error.

use millpond_core::{Error, ErrorKind};

#[track_caller]
pub fn assert_fails<T, E>(result: Result<T, Error<E>>, kind: ErrorKind, words: &str) {
    let Err(error) = result else {
        panic!("it succeeded");
    };
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "{error:?}"
    );
}

/// `build` must refuse a URL with this `key=value`, naming the key and never the password `hunter2`.
#[track_caller]
pub fn assert_names_option<T, E>(
    scheme: &str,
    option: &str,
    build: impl FnOnce(String) -> Result<T, Error<E>>,
) {
    let (key, _) = option.split_once('=').expect("an option has a value");
    let built = build(format!("{scheme}://u:hunter2@h/d?{option}"));
    let message = built.as_ref().err().map(ToString::to_string);
    assert!(!message.unwrap_or_default().contains("hunter2"), "{option}");
    assert_fails(built, ErrorKind::Config, key);
}
