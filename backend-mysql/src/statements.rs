//! Every statement that the pool itself sends. Versioned comments tell MySQL from MariaDB.

use std::borrow::Cow;

use millpond_core::sql::Command;
use mysql_async::Value;

/// The idle limit, two limits on connections, the limit on statements, and three ways to be
/// read-only. Aurora's replicas use only the second.
pub(crate) const SURVEY_COLUMNS: &str = "@@session.wait_timeout, @@global.max_connections, \
    @@session.max_user_connections, @@global.max_prepared_stmt_count, \
    @@global.read_only, @@global.innodb_read_only, \
    COALESCE(NULL /*M! , @@session.tx_read_only */ /*!50720 , @@session.transaction_read_only */, 0)";

/// What a reset does not restore: the user, the database and the role.
pub(crate) const STANDING_COLUMNS: &str = "CURRENT_USER(), DATABASE(), \
    COALESCE(NULL /*M! , CONCAT('`', REPLACE(CURRENT_ROLE(), '`', '``'), '`') */ \
    /*!80000 , CURRENT_ROLE() */, 'NONE')";

/// What the server's `init_connect` commonly sets. A reset does not run that again.
pub(crate) const INITIAL_COLUMNS: &str = "@@session.sql_mode, @@session.time_zone";

/// In one value, all that may differ after a reset and matters. The server's time goes mostly by
/// the column.
pub(crate) const LIKENESS_COLUMN: &str = "CONCAT_WS(' ', CURRENT_USER(), QUOTE(DATABASE()), \
    @@character_set_client, @@character_set_results, @@collation_connection, @@autocommit, \
    @@completion_type, @@sql_mode, @@time_zone, @@wait_timeout, @@read_only, @@innodb_read_only \
    /*M! , @@tx_read_only, CURRENT_ROLE() */ /*!50720 , @@transaction_read_only */ \
    /*!80000 , CURRENT_ROLE() */) AS s";

/// Tells one server from another, and from itself after a restart. The high bits of a short UUID
/// are the second in which the server started.
const SERVER_COLUMNS: &str = "@@hostname, @@port, UUID_SHORT() >> 24, CURRENT_USER()";

/// Reading a table clears the warnings on MariaDB too.
const FORGET: &str = "SELECT LAST_INSERT_ID(0) FROM (SELECT 1) AS forget";

/// See [`Fuse`](crate::link::Fuse).
pub(crate) const FUSE: &str = "DO 0";

/// Managed calls rely on these two, whatever the server's defaults.
pub(crate) fn set_up(from_url: &str) -> String {
    format!("SET {from_url}, autocommit = 1, completion_type = 'NO_CHAIN'")
}

/// As [`set_up`], with what [`INITIAL_COLUMNS`] once gave.
pub(crate) fn set_up_again(from_url: &str, [sql_mode, time_zone]: [&Value; 2]) -> String {
    let (sql_mode, time_zone) = (sql_mode.as_sql(true), time_zone.as_sql(true));
    let set = set_up(from_url);
    format!("{set}, sql_mode = {sql_mode}, time_zone = {time_zone}")
}

pub(crate) fn use_database(name: &str) -> String {
    format!("USE `{}`", name.replace('`', "``"))
}

/// `role` is as [`STANDING_COLUMNS`] quotes it.
pub(crate) fn set_role(role: &str) -> String {
    format!("SET ROLE {role}")
}

pub(crate) fn echo(nonce: u64) -> String {
    format!("SELECT {nonce}")
}

/// The server, then the id, the client's address and the waiting of each session in `ids`.
pub(crate) fn look(ids: &str) -> String {
    format!(
        "SELECT {SERVER_COLUMNS}; \
         SELECT ID, HOST, COMMAND = 'Sleep' OR STATE IN ('Writing to net', 'Sending to client') \
         FROM information_schema.PROCESSLIST WHERE ID IN ({ids})"
    )
}

pub(crate) fn look_at_self() -> String {
    look("CONNECTION_ID()")
}

pub(crate) fn end_session(id: u64) -> String {
    format!("KILL CONNECTION {id}")
}

pub(crate) fn command(command: Command) -> Cow<'static, str> {
    let (options, forget) = match command {
        Command::Commit => return "COMMIT AND NO CHAIN NO RELEASE".into(),
        Command::Rollback => return "ROLLBACK AND NO CHAIN NO RELEASE".into(),
        Command::Forget => return FORGET.into(),
        Command::Begin { options, forget } => (options, forget),
    };
    let mut sql = String::new();
    if forget {
        sql.extend([FORGET, "; "]);
    }
    if let Some(level) = options.isolation {
        sql.extend(["SET TRANSACTION ISOLATION LEVEL ", level.as_sql(), "; "]);
    }
    sql.push_str("START TRANSACTION");
    if options.read_only {
        sql.push_str(" READ ONLY");
    }
    sql.into()
}

/// The text to prepare for a managed call. The driver's cache must not answer with a statement that
/// raw access prepared, perhaps in another database, or with another managed call's.
pub(crate) fn distinct(positional_sql: &[u8], names: &[Vec<u8>]) -> Vec<u8> {
    const END: &[u8] = b"\n\t \n";
    if names.is_empty() {
        return [positional_sql, END].concat();
    }
    [b"/* ", &*names.join(&b' '), b" */ ", positional_sql, END].concat()
}
