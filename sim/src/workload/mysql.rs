//! The callers' SQL for MySQL.

use super::Query;

pub(crate) fn sql(query: Query) -> &'static str {
    match query {
        Query::Select { .. } => "SELECT ?, @tenant, SLEEP(?)",
        Query::Insert { .. } => "INSERT INTO sim_rows (request) VALUES (?)",
        Query::SetTenant { .. } => "SET @tenant = ?",
    }
}
