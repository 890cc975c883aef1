//! Tells whether a commit would fail on a deferred foreign key, without committing.
//!
//! SQLite counts violations, and reports only whether the count is above zero. A write that adopts
//! old orphans can take it below, which would offset a neighbour's violation. So the pool adds a
//! violation of its own, in a temporary table, and looks whether that shows. A database with no
//! deferred key is spared both the table and the work.

use rusqlite::{Connection, ffi};

use crate::connect::pragma;
use crate::native::{Control, Native, failure};

/// Its rows reach neither `last_insert_rowid` nor an update hook, since they have no rowid.
const CREATE_PROBE: &str = "CREATE TEMP TABLE millpond_keys (id INTEGER PRIMARY KEY, \
    parent REFERENCES millpond_keys DEFERRABLE INITIALLY DEFERRED) WITHOUT ROWID";
pub(crate) const ADD_ORPHAN: &str = "INSERT INTO temp.millpond_keys VALUES (1, 2)";
pub(crate) const REMOVE_ORPHAN: &str = "DELETE FROM temp.millpond_keys";

/// The foreign keys that a connection's writes are subject to.
pub(crate) enum Keys {
    Unenforced,
    /// None is deferred, as long as each schema is at this version.
    Immediate(Vec<(String, i64)>),
    /// Some may be deferred, and the connection has the temporary table.
    Deferred,
}

impl Keys {
    /// Sets up a new writer, outside any transaction.
    pub(crate) fn prepare(connection: &Connection, schemas: &[String]) -> rusqlite::Result<Self> {
        if !pragma::<bool>(connection, "foreign_keys")? || pragma(connection, "query_only")? {
            return Ok(Self::Unenforced);
        }
        let unsearched = |name: &String| (name.replace('"', "\"\""), i64::MIN);
        let mut keys = Self::Immediate(schemas.iter().map(unsearched).collect());
        if keys.have_become_deferred(connection)? {
            connection.execute_batch(CREATE_PROBE)?;
            keys = Self::Deferred;
        }
        Ok(keys)
    }

    /// Whether a schema has gained a deferred key. If so, only a new connection can share commits.
    pub(crate) fn have_become_deferred(
        &mut self,
        connection: &Connection,
    ) -> rusqlite::Result<bool> {
        let Self::Immediate(schemas) = self else {
            return Ok(false);
        };
        for (schema, searched) in schemas {
            let ask = format!(r#"PRAGMA "{schema}".schema_version"#);
            let version = connection.query_row(&ask, [], |row| row.get(0))?;
            if version != *searched {
                let search = format!(
                    r#"SELECT 1 FROM "{schema}".sqlite_schema WHERE instr(lower(sql), 'deferred')"#
                );
                if connection.prepare(&search)?.exists([])? {
                    return Ok(true);
                }
                *searched = version;
            }
        }
        Ok(false)
    }

    /// Fails if the count is above zero, as a commit would. Otherwise returns whether it is zero.
    /// Below that, whether a commit fails depends on SQLite's version.
    pub(crate) fn are_balanced(&self, native: &mut Native) -> rusqlite::Result<bool> {
        if native.counts_violations() {
            let code = ffi::SQLITE_CONSTRAINT_FOREIGNKEY;
            return Err(failure(code, "FOREIGN KEY constraint failed"));
        }
        if !matches!(self, Self::Deferred) {
            return Ok(true);
        }
        native.run(Control::BeginProbe)?;
        native.run(Control::AddOrphan)?;
        let balanced = native.counts_violations();
        // Only a rollback restores a count below zero, but after a change of schema it is costly.
        native.run(match balanced {
            true => Control::RemoveOrphan,
            false => Control::UndoProbe,
        })?;
        native.run(Control::EndProbe)?;
        Ok(balanced)
    }
}
