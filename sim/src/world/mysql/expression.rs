//! The expressions that the pool and the driver select, to learn about a session and its server.

use super::sql::{MAX_PACKET, unknown};
use crate::scenario::Flavour;
use crate::world::session::Session;

/// When the model's clock showed zero, in seconds since 1970.
const EPOCH: u64 = 1_700_000_000;

/// Splits at each `separator` that is outside brackets and quotes.
pub(super) fn split_outside(text: &str, separator: char) -> impl Iterator<Item = &str> {
    let (mut depth, mut quoted) = (0, false);
    let parts = text.split(move |character| {
        quoted ^= character == '\'';
        depth += i32::from(!quoted) * (i32::from(character == '(') - i32::from(character == ')'));
        character == separator && depth == 0 && !quoted
    });
    parts.map(str::trim)
}

/// Its value as text, or `None` for null.
pub(super) fn evaluate(session: &Session, expression: &str) -> Option<String> {
    let expression = expression.strip_suffix(" AS s").unwrap_or(expression);
    let arguments = |function: &str| {
        let list = expression
            .strip_prefix(function)?
            .strip_prefix('(')?
            .strip_suffix(')')?;
        Some(split_outside(list, ',').map(|argument| evaluate(session, argument)))
    };
    if let Some(mut arguments) = arguments("COALESCE") {
        return arguments.find_map(|value| value);
    }
    if let Some(mut arguments) = arguments("CONCAT_WS") {
        let separator = arguments.next()??;
        return Some(arguments.flatten().collect::<Vec<_>>().join(&separator));
    }
    if let Some(text) = expression
        .strip_prefix('\'')
        .and_then(|rest| rest.strip_suffix('\''))
    {
        return Some(text.into());
    }
    let (server, is_mariadb) = (session.identity(), session.flavour() == Flavour::Mariadb);
    let number = match expression {
        _ if expression.parse::<u64>().is_ok() => return Some(expression.into()),
        "0 + 1" => 1,
        "@@wait_timeout" => session
            .wait_timeout()
            .map_or(28_800, |limit| limit.as_secs()),
        "@@max_allowed_packet" => MAX_PACKET as u64,
        "@@global.max_connections" => 100_000,
        "@@global.max_prepared_stmt_count" => 16_382,
        "@@read_only" | "@@global.read_only" => session.is_read_only().into(),
        "@@wsrep_on" => session.is_cluster_node().into(),
        "@@autocommit" | "@@server_id" => 1,
        "@@session.max_user_connections"
        | "@@innodb_read_only"
        | "@@global.innodb_read_only"
        | "@@tx_read_only"
        | "@@transaction_read_only"
        | "@@thread_handling <> 'one-thread-per-connection'" => 0,
        "@@port" => 3306,
        "UUID_SHORT() >> 24 & 4294967295" => EPOCH + server.second,
        "UNIX_TIMESTAMP()" => EPOCH + session.second(),
        // Servers behind a balancer are often alike in all but this.
        "SUBSTRING(UUID(), 20, 4)" => {
            let drawn = 2 * server.second + u64::from(server.is_twin);
            return Some(format!("{drawn:04x}"));
        }
        "@@hostname" | "@@server_uuid" => server.index as u64,
        _ => return text(expression, is_mariadb).map(Into::into),
    };
    Some(number.to_string())
}

fn text(expression: &str, is_mariadb: bool) -> Option<&'static str> {
    Some(match expression {
        "NULL" | "CONCAT('`', REPLACE(CURRENT_ROLE(), '`', '``'), '`')" => return None,
        "CURRENT_ROLE()" if is_mariadb => return None,
        "CURRENT_ROLE()" => "NONE",
        "CURRENT_USER()" => "app@%",
        "DATABASE()" => "sim",
        "QUOTE(DATABASE())" => "'sim'",
        "@@character_set_client" | "@@character_set_results" => "utf8mb4",
        "@@collation_connection" | "@@collation_database" => "utf8mb4_general_ci",
        "@@completion_type" => "NO_CHAIN",
        "@@max_statement_time" => "0.000000",
        "@@sql_mode" => "STRICT_TRANS_TABLES",
        "@@time_zone" => "SYSTEM",
        "@@global.init_connect" => "",
        "@@datadir" => "/data/",
        _ => unknown(expression),
    })
}
