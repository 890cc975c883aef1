//! What a pragma does inside the transaction of `read` or `write`.

use rusqlite::Connection;
use rusqlite::types::ValueRef;

/// Their argument changes nothing, or only what the transaction covers.
const HARMLESS: [&str; 13] = [
    "application_id",
    "foreign_key_check",
    "foreign_key_list",
    "incremental_vacuum",
    "index_info",
    "index_list",
    "index_xinfo",
    "integrity_check",
    "quick_check",
    "table_info",
    "table_list",
    "table_xinfo",
    "user_version",
];

/// A new connection would not undo these, and one keeps a reader from writing.
const RESERVED: [&str; 6] = [
    "data_store_directory",
    "hard_heap_limit",
    "journal_mode",
    "query_only",
    "soft_heap_limit",
    "temp_store_directory",
];

/// In a transaction, SQLite accepts these and does nothing.
const IGNORED: [&str; 4] = ["auto_vacuum", "encoding", "foreign_keys", "page_size"];

/// A connection's values of the pragmas that a transaction ignores. A closure may repeat them, as
/// many a schema file does.
pub(crate) struct Fixed(Vec<(&'static str, String)>);

impl Fixed {
    pub(crate) fn of(connection: &Connection) -> rusqlite::Result<Self> {
        let value = |name| {
            connection.pragma_query_value(None, name, |row| match row.get_ref(0)? {
                ValueRef::Integer(number) => Ok((name, plain(&number.to_string()))),
                text => Ok((name, plain(text.as_str()?))),
            })
        };
        IGNORED
            .into_iter()
            .map(value)
            .collect::<Result<_, _>>()
            .map(Self)
    }
}

/// One spelling for each value. A transaction can change between the two kinds of `auto_vacuum`.
fn plain(value: &str) -> String {
    match value.to_ascii_lowercase().replace("utf-", "utf").as_str() {
        "0" | "off" | "no" | "false" | "none" => "off",
        "1" | "2" | "on" | "yes" | "true" | "full" | "incremental" => "on",
        other => other,
    }
    .into()
}

/// Whether the pragma changes the connection, or else why it is refused.
pub(super) fn leaves_state(
    name: &str,
    value: Option<&str>,
    fixed: Option<&Fixed>,
) -> Result<bool, String> {
    let name = &*name.to_ascii_lowercase();
    // It fails once the transaction has its snapshot.
    if name == "wal_checkpoint" {
        let refusal = "a checkpoint cannot run in the transaction of `read` or `write`; run it on \
                       a lease from `acquire`";
        return Err(refusal.into());
    }
    let Some(value) = value else {
        return Ok(false);
    };
    if RESERVED.contains(&name) {
        return Err(format!(
            "`read` and `write` cannot set `PRAGMA {name}`; set it in `after_connect`"
        ));
    }
    let mut fixed = fixed.into_iter().flat_map(|fixed| &fixed.0);
    match fixed.find(|(ignored, _)| *ignored == name) {
        Some((_, now)) if *now == plain(value) => Ok(false),
        Some(_) => Err(format!(
            "SQLite would ignore `PRAGMA {name} = {value}` in the transaction of `read` or \
             `write`; run it on a lease from `acquire`, before any BEGIN, or in `after_connect`"
        )),
        None => Ok(!HARMLESS.contains(&name)),
    }
}
