//! The SQL that the simulated server understands: the callers', and the pool's own from
//! `backend-mysql/src/statements.rs`. Anything else panics, which fails the run and names it.

use std::time::Duration;

use itertools::Itertools;
use mysql_common::constants::ColumnType;
use mysql_common::value::Value;
use mysql_common::value::convert::from_value;

use super::expression::{evaluate, split_outside};
use crate::scenario::Flavour;
use crate::workload::mysql::{CALL_BEGINS, CALL_COMMITS, INSERT, LOCK, SELECT, SET_TENANT};
use crate::workload::{Procedure, Query};
use crate::world::session::{End, Refused, Session, Sight};

pub(super) const MAX_PACKET: usize = 16 << 20;

pub(super) const FORGET: &str = "SELECT LAST_INSERT_ID(0) FROM (SELECT 1) AS forget";

const NUMBER: ColumnType = ColumnType::MYSQL_TYPE_LONGLONG;
const TEXT: ColumnType = ColumnType::MYSQL_TYPE_VAR_STRING;

/// An error of the server's.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Code {
    pub(super) number: u16,
    pub(super) state: &'static [u8; 5],
    pub(super) text: &'static str,
}

const fn code(number: u16, state: &'static [u8; 5], text: &'static str) -> Code {
    Code {
        number,
        state,
        text,
    }
}

pub(super) const TOO_MANY_CONNECTIONS: Code = code(1040, b"08004", "too many connections");
pub(super) const ACCESS_DENIED: Code = code(1045, b"28000", "wrong password");
const NOT_READY: Code = code(1047, b"08S01", "the node is not ready");
pub(super) const SHUTTING_DOWN: Code = code(1053, b"08S01", "the server is not up");
const NO_SUCH_SESSION: Code = code(1094, b"HY000", "no such session");
const NOT_OWNER: Code = code(1095, b"HY000", "not your session");
const COMMIT_FAILED: Code = code(1180, b"HY000", "an error during the commit");
const LOCK_TIMEOUT: Code = code(1205, b"HY000", "waited too long for a lock");
const DEADLOCK: Code = code(1213, b"40001", "deadlock");
pub(super) const UNKNOWN_STATEMENT: Code = code(1243, b"HY000", "no such statement");
const READ_ONLY: Code = code(1290, b"HY000", "read-only");
const NO_SUCH_SAVEPOINT: Code = code(1305, b"42000", "no such savepoint");
const INTERRUPTED: Code = code(1317, b"70100", "interrupted");
pub(super) const IDLE_TOO_LONG: Code = code(4031, b"HY000", "idle for too long");

pub(super) enum Reply {
    Done {
        affected: u64,
    },
    Rows {
        columns: Vec<ColumnType>,
        rows: Vec<Vec<Value>>,
    },
}

const DONE: Reply = Reply::Done { affected: 0 };

pub(super) fn unknown(sql: &str) -> ! {
    panic!("the simulated server does not know `{sql}`")
}

/// The statements of a script, with the versioned comments that this server runs.
pub(super) fn split(script: &str, flavour: Flavour) -> Vec<String> {
    let mut parts = script.split("/*");
    let mut plain = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (comment, after) = part.split_once("*/").unwrap_or_else(|| unknown(script));
        let runs = match flavour {
            Flavour::Mariadb => comment.strip_prefix("M!"),
            Flavour::Mysql => comment.strip_prefix('!').and_then(|it| it.get(5..)),
        };
        plain.extend([runs.unwrap_or_default(), after]);
    }
    let plain = plain.split_whitespace().join(" ");
    // MariaDB's compound statement is one, and comes last.
    let (before, block) = plain.split_at(plain.find("BEGIN NOT ATOMIC").unwrap_or(plain.len()));
    let statements = split_outside(before, ';').chain([block]);
    statements
        .filter(|sql| !sql.is_empty())
        .map(Into::into)
        .collect()
}

/// Runs one of the pool's or the driver's statements.
pub(super) fn run(session: &mut Session, sql: &str) -> Result<Reply, Code> {
    let is_mariadb = session.flavour() == Flavour::Mariadb;
    let asks_only = ["SET ", "SHOW ", "ROLLBACK"]
        .iter()
        .any(|it| sql.starts_with(it))
        || sql.starts_with("SELECT ") && (sql.contains("PROCESSLIST") || !sql.contains(" FROM "));
    if !session.is_ready() && !asks_only {
        return Err(NOT_READY);
    }
    match sql {
        "BEGIN" | "START TRANSACTION" => begin(session)?,
        "BEGIN NOT ATOMIC START TRANSACTION; SAVEPOINT millpond; END" if is_mariadb => {
            begin(session)?;
            session.set_savepoint(true);
        }
        "SAVEPOINT millpond" => _ = session.set_savepoint(true),
        "RELEASE SAVEPOINT millpond" if session.set_savepoint(false) => {}
        "RELEASE SAVEPOINT millpond" => return Err(NO_SUCH_SAVEPOINT),
        "COMMIT" => session.commit().map_err(refusal)?,
        "ROLLBACK" => session.roll_back(),
        "DO 0" => {}
        _ if sql.starts_with("SET ") => keep_settings(session, sql),
        FORGET => return Ok(rows(1, [vec![Some("0".into())]])),
        // Every table is transactional.
        _ if sql.contains("WHERE TRANSACTIONS = 'NO'") => {
            session.note_inquiry();
            return Ok(rows(1, []));
        }
        _ => return run_on_sessions(session, sql).unwrap_or_else(|| Ok(select(session, sql))),
    }
    Ok(DONE)
}

/// Answers a statement that reads the last error, and so does not clear it.
pub(super) fn diagnose(sql: &str, error: Option<Code>, flavour: Flavour) -> Option<Reply> {
    let row = |level: &str, Code { number, text, .. }| {
        [level.into(), number.to_string(), text.into()]
            .map(Some)
            .into()
    };
    let is_from_engine = |error: &Code| [DEADLOCK, LOCK_TIMEOUT].contains(error);
    let cause = error.filter(|error| flavour == Flavour::Mariadb && is_from_engine(error));
    Some(match sql {
        "SHOW WARNINGS" => rows(3, error.into_iter().chain(cause).map(|it| row("Error", it))),
        "SHOW COUNT(*) ERRORS" => rows(1, [vec![Some(error.iter().count().to_string())]]),
        "SHOW ERRORS LIMIT 0" => rows(3, []),
        _ => return None,
    })
}

/// No caller changes a setting, so the pool can only assign each the value that it has.
fn keep_settings(session: &Session, sql: &str) {
    for assignment in split_outside(&sql["SET ".len()..], ',') {
        let is_kept = match assignment.split_once(" = ") {
            Some(("max_statement_time", value)) => value == "0",
            Some((name, value)) => {
                evaluate(session, &format!("@@{name}")) == evaluate(session, value)
            }
            None => assignment == "NAMES utf8mb4",
        };
        if !is_kept {
            unknown(sql);
        }
    }
}

/// MySQL's `BEGIN` commits whatever was open.
fn begin(session: &mut Session) -> Result<(), Code> {
    session.commit().map_err(refusal)?;
    session.begin();
    Ok(())
}

fn run_on_sessions(session: &mut Session, sql: &str) -> Option<Result<Reply, Code>> {
    const LOOK: &str = "SELECT ID, COMMAND = 'Sleep' OR STATE IN ('Writing to net', \
        'Sending to client') FROM information_schema.PROCESSLIST WHERE ID IN (";
    let id = |text: &str| text.trim().parse().unwrap_or_else(|_| unknown(sql));
    let row = |id: u32, is_idle| vec![Some(id.to_string()), Some(u8::from(is_idle).to_string())];
    if let Some(ids) = sql
        .strip_prefix(LOOK)
        .and_then(|rest| rest.strip_suffix(')'))
    {
        if ids == "CONNECTION_ID()" {
            return Some(Ok(rows(2, [row(session.key().id, false)])));
        }
        let listed = ids
            .split(',')
            .map(id)
            .filter_map(|id| match session.look(id) {
                Sight::Absent | Sight::Hidden => None,
                sight => Some(row(id, sight == Sight::Idle)),
            });
        return Some(Ok(rows(2, listed)));
    }
    let explain = match session.flavour() {
        Flavour::Mariadb => "SHOW EXPLAIN FOR ",
        Flavour::Mysql => "EXPLAIN FOR CONNECTION ",
    };
    let sight = match (
        sql.strip_prefix("KILL CONNECTION "),
        sql.strip_prefix(explain),
    ) {
        (Some(other), _) => session.kill(session.find(id(other))),
        (_, Some(other)) => session.look(id(other)),
        _ => return None,
    };
    Some(match sight {
        Sight::Absent => Err(NO_SUCH_SESSION),
        Sight::Hidden => Err(NOT_OWNER),
        Sight::Idle | Sight::Running => Ok(DONE),
    })
}

fn select(session: &Session, sql: &str) -> Reply {
    let list = sql.strip_prefix("SELECT ").unwrap_or_else(|| unknown(sql));
    let row: Vec<_> = split_outside(list, ',')
        .map(|it| evaluate(session, it))
        .collect();
    rows(row.len(), [row])
}

fn rows(width: usize, rows: impl IntoIterator<Item = Vec<Option<String>>>) -> Reply {
    let row = |row: Vec<Option<String>>| row.into_iter().map(Value::from).collect();
    Reply::Rows {
        columns: vec![TEXT; width],
        rows: rows.into_iter().map(row).collect(),
    }
}

fn refusal(refused: Refused) -> Code {
    match refused {
        Refused::ReadOnly => READ_ONLY,
        Refused::Cancelled => INTERRUPTED,
        Refused::Deadlock => DEADLOCK,
        Refused::LockTimeout => LOCK_TIMEOUT,
        Refused::CommitFailed => COMMIT_FAILED,
    }
}

/// A caller's statement, or the one that the pool prepares and never runs.
#[derive(Clone, Copy)]
pub(super) struct Prepared {
    sql: &'static str,
    pub(super) parameters: usize,
    /// How many columns the client was last told of.
    width: usize,
}

impl Prepared {
    pub(super) fn of(session: &Session, text: &str) -> Result<Self, Code> {
        let known = [
            SELECT,
            INSERT,
            SET_TENANT,
            LOCK,
            CALL_BEGINS,
            CALL_COMMITS,
            "DO 0",
        ];
        let sql = known.into_iter().find(|sql| *sql == text.trim_end());
        let sql = sql.unwrap_or_else(|| unknown(text));
        let parameters = sql.matches('?').count();
        let mut prepared = Self {
            sql,
            parameters,
            width: 0,
        };
        prepared.prepare_again(session);
        session.is_ready().then_some(prepared).ok_or(NOT_READY)
    }

    /// Says whether a migration has changed its columns since the last time.
    pub(super) fn prepare_again(&mut self, session: &Session) -> bool {
        let width = self.columns(session).len();
        std::mem::replace(&mut self.width, width) != width
    }

    /// After a migration the server prepares a statement again by itself, so these may change.
    pub(super) fn columns(self, session: &Session) -> Vec<ColumnType> {
        match self.sql {
            SELECT => [
                vec![NUMBER, NUMBER, NUMBER, TEXT],
                vec![NUMBER; session.shape()],
            ]
            .concat(),
            _ => Vec::new(),
        }
    }

    pub(super) async fn run(
        self,
        session: &mut Session,
        arguments: &[Value],
    ) -> Result<Result<Reply, Code>, End> {
        if !session.is_ready() {
            return Ok(Err(NOT_READY));
        }
        let number = |index: usize| from_value::<usize>(arguments[index].clone());
        let takes = || {
            let millis = from_value::<f64>(arguments[1].clone()) * 1000.0;
            Duration::from_millis(millis.round() as u64)
        };
        let (request, columns) = (number(0), self.columns(session));
        let call = |procedure| Query::Call {
            request,
            procedure,
            takes: takes(),
        };
        let query = match self.sql {
            SELECT => Query::Select {
                request,
                takes: takes(),
                bytes: number(2),
            },
            INSERT => Query::Insert {
                request,
                bytes: from_value::<Vec<u8>>(arguments[1].clone()).len(),
            },
            SET_TENANT => Query::SetTenant { request },
            LOCK => Query::Lock {
                request,
                row: number(1),
            },
            CALL_BEGINS => call(Procedure::Begins),
            CALL_COMMITS => call(Procedure::Commits),
            sql => unknown(sql),
        };
        let outcome = session.run(query).await?;
        if outcome == Err(Refused::Deadlock) {
            session.roll_back();
        }
        // MariaDB counts all of a procedure's statements, and Oracle's server only the last.
        let counts_insert = self.sql == CALL_BEGINS && session.flavour() == Flavour::Mariadb;
        Ok(outcome.map_err(refusal).map(|row| match row {
            None => Reply::Done {
                affected: query.affected() + u64::from(counts_insert),
            },
            Some(row) => {
                let mut values = vec![
                    row.request.into(),
                    row.tenant.into(),
                    0.into(),
                    vec![b'x'; row.bytes].into(),
                ];
                values.resize(columns.len(), Value::NULL);
                Reply::Rows {
                    columns,
                    rows: vec![values],
                }
            }
        }))
    }
}
