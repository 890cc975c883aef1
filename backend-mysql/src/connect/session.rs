//! What a URL asks of the session: its character set and time zone.

use millpond_core::Error;
use millpond_core::net::{Entry, Options};

/// The arguments of one `SET`.
pub(super) fn take_setup(options: &mut Options) -> Result<String, Error> {
    let charset = options.take(&["charset", "characterEncoding", "encoding"]);
    let charset = charset.as_ref().map(utf8_charset).transpose()?;
    let mut setup = match options.take(&["collation", "connectionCollation"]) {
        None => format!("NAMES {}", charset.unwrap_or("utf8mb4")),
        Some(entry) => {
            let collation = entry.value().to_lowercase();
            let is_word = collation
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || c == '_');
            match collation.split_once('_').filter(|_| is_word) {
                Some((charset @ ("utf8mb4" | "utf8mb3" | "utf8"), _)) => {
                    format!("NAMES {charset} COLLATE {collation}")
                }
                _ => return Err(entry.must_be("a collation of utf8mb4 or utf8mb3")),
            }
        }
    };
    if let Some(entry) = options.take(&["time_zone"]) {
        // Go's driver has the value in quotes, and Node's writes UTC as Z.
        let zone = match entry.value().trim_matches('\'') {
            "Z" | "UTC" => "+00:00",
            zone => zone,
        };
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "+-:/_".contains(c);
        if zone.is_empty() || !zone.chars().all(is_allowed) {
            return Err(entry.must_be("an offset such as +01:00, or a zone's name"));
        }
        setup += &format!(", time_zone = '{zone}'");
    }
    Ok(setup)
}

/// The driver converts nothing, so under any other character set a Rust string would be stored as
/// other letters. Columns may have any: the server converts.
fn utf8_charset(entry: &Entry) -> Result<&'static str, Error> {
    // Go's driver takes a list, the best first.
    let first = entry.value().split(',').next().unwrap_or_default();
    match first.trim().to_lowercase().as_str() {
        "utf8mb4" | "utf-8" => Ok("utf8mb4"),
        "utf8mb3" | "utf8" => Ok("utf8"),
        _ => Err(entry.must_be("utf8mb4 or utf8mb3, since Rust's strings are UTF-8")),
    }
}
