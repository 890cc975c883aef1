//! The SQL that the simulated server understands: the callers', and the pool's own from
//! `backend-postgres/src/statements.rs`. The pool's is known by a telling phrase, so that rewording
//! does no harm. Anything else panics, which fails the run and names the statement.

use std::time::Duration;

use bytes::{Buf, Bytes};
use millpond_postgres::tokio_postgres::types::Type;

use crate::workload::Query;
use crate::workload::postgres::{INSERT, LOCK, SELECT, SET_TENANT};
use crate::world::session::{End, Refused, Session, SessionKey, Sight};

/// Added to the model's start times, which only count dials, to make microseconds since 1970.
const EPOCH: usize = 1_700_000_000_000_000;
const MAX_CONNECTIONS: usize = 100_000;

/// What a statement does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Operation {
    Select,
    Insert,
    SetTenant,
    Lock,
    Begin,
    Commit,
    Rollback,
    ResetAll,
    /// It changes nothing that the model has.
    Nothing,
    Survey {
        with_id: bool,
    },
    ProcessId,
    SetMark,
    ReadMark,
    Identify,
    AfterReset,
    Look,
    EndSession,
    ProxySettings,
    /// It shows a setting that only Pgpool-II has.
    NoSuchSetting,
}

/// The first entry whose phrase a statement contains is its meaning.
const PHRASES: &[(&str, Operation)] = &[
    (SELECT, Operation::Select),
    (INSERT, Operation::Insert),
    (SET_TENANT, Operation::SetTenant),
    (LOCK, Operation::Lock),
    ("SHOW pool_version", Operation::NoSuchSetting),
    ("source = 'session'", Operation::ProxySettings),
    ("pg_terminate_backend", Operation::EndSession),
    ("pg_stat_activity", Operation::Look),
    ("pg_stat_get_activity", Operation::Identify),
    ("pg_advisory_unlock_all", Operation::AfterReset),
    (
        "idle_session_timeout', true), pg_catalog.pg_backend_pid",
        Operation::Survey { with_id: true },
    ),
    ("idle_session_timeout", Operation::Survey { with_id: false }),
    ("pg_backend_pid", Operation::ProcessId),
    ("set_config('millpond", Operation::SetMark),
    ("set_config('role'", Operation::Nothing),
    ("current_setting('millpond", Operation::ReadMark),
    ("SHOW millpond", Operation::ReadMark),
    ("BEGIN", Operation::Begin),
    ("COMMIT", Operation::Commit),
    ("ROLLBACK", Operation::Rollback),
    ("RESET ALL", Operation::ResetAll),
    ("SET ", Operation::Nothing),
    ("DISCARD ", Operation::Nothing),
    ("CLOSE ALL", Operation::Nothing),
    ("UNLISTEN ", Operation::Nothing),
    ("SELECT 1", Operation::Nothing),
];

/// A value in a row.
pub(super) enum Value {
    Null,
    Number(i64),
    Text(String),
}

/// A parsed statement.
#[derive(Clone)]
pub(super) struct Plan {
    pub(super) operation: Operation,
    /// How many parameters it takes.
    parameters: usize,
    /// The whole numbers after its last `pid`, which is how errands name their sessions.
    literals: Vec<i64>,
    /// The columns of the table that migrations widen, when it was parsed.
    shape: usize,
    /// The start of its command tag.
    verb: String,
}

impl Plan {
    pub(super) fn of(sql: &str, session: &Session) -> Self {
        let known = PHRASES.iter().find(|(phrase, _)| sql.contains(phrase));
        let Some(&(_, operation)) = known else {
            panic!("the simulated server does not know `{sql}`");
        };
        let tail = sql.rsplit_once(" pid ").map_or("", |(_, tail)| tail);
        let words = tail.split([' ', ',', '(', ')']);
        Self {
            operation,
            parameters: (1..).take_while(|n| sql.contains(&format!("${n}"))).count(),
            literals: words.filter_map(|word| word.parse().ok()).collect(),
            shape: session.shape(),
            verb: verb(sql).into(),
        }
    }

    pub(super) fn ends_transaction(&self) -> bool {
        matches!(self.operation, Operation::Commit | Operation::Rollback)
    }

    pub(super) fn is_stale(&self, session: &Session) -> bool {
        self.operation == Operation::Select && self.shape != session.shape()
    }

    pub(super) fn tag(&self, rows: usize) -> String {
        match (self.operation, &*self.verb) {
            (Operation::Insert, _) => "INSERT 0 1".into(),
            (Operation::Lock, _) => "UPDATE 1".into(),
            (Operation::Rollback, _) => "ROLLBACK".into(),
            (_, "SELECT") => format!("SELECT {rows}"),
            (_, verb) => verb.into(),
        }
    }

    pub(super) fn parameter_types(&self) -> Vec<Type> {
        match self.operation {
            Operation::AfterReset => vec![Type::INT8, Type::FLOAT8],
            Operation::Insert => vec![Type::INT8, Type::TEXT],
            _ => vec![Type::INT8; self.parameters],
        }
    }

    /// The types of its columns, if it returns rows. Those of a simple query all travel as text.
    pub(super) fn columns(&self) -> Option<Vec<Type>> {
        Some(match self.operation {
            Operation::SetTenant => Vec::new(),
            Operation::Select => [
                vec![Type::INT8, Type::INT8, Type::TEXT],
                vec![Type::INT8; self.shape],
            ]
            .concat(),
            Operation::Survey { with_id } => vec![Type::TEXT; 2 + usize::from(with_id)],
            Operation::ProcessId
            | Operation::EndSession
            | Operation::SetMark
            | Operation::ReadMark
            | Operation::ProxySettings => {
                vec![Type::TEXT]
            }
            Operation::Identify => vec![Type::TEXT; 4],
            Operation::Look => vec![Type::TEXT; 5],
            Operation::AfterReset => {
                vec![
                    Type::TEXT,
                    Type::TEXT,
                    Type::INT8,
                    Type::TEXT,
                    Type::VOID,
                    Type::VOID,
                ]
            }
            _ => return None,
        })
    }

    pub(super) async fn run(
        &self,
        session: &mut Session,
        parameters: &[Option<Bytes>],
    ) -> Result<Result<Vec<Vec<Value>>, Refused>, End> {
        let parameter = |index: usize| parameters[index].clone().unwrap_or_default().get_i64();
        let request = || parameter(0) as usize;
        let query = match self.operation {
            Operation::Select => {
                let takes = Duration::from_millis(parameter(1) as u64);
                Query::Select {
                    request: request(),
                    takes,
                    bytes: parameter(2) as usize,
                }
            }
            Operation::Insert => Query::Insert {
                request: request(),
                bytes: parameters[1].as_ref().map_or(0, Bytes::len),
            },
            Operation::Lock => Query::Lock {
                request: request(),
                row: parameter(1) as usize,
            },
            Operation::Commit => return Ok(session.commit().map(|()| Vec::new())),
            Operation::SetTenant => Query::SetTenant { request: request() },
            _ => return Ok(Ok(self.run_for_pool(session, || parameter(0)))),
        };
        let row = session.run(query).await?;
        Ok(row.map(|row| {
            let values = row.map(|row| {
                let tenant = row.tenant.map_or(Value::Null, number);
                let head = [
                    number(row.request),
                    tenant,
                    Value::Text("x".repeat(row.bytes)),
                ];
                head.into_iter()
                    .chain((0..self.shape).map(|_| Value::Null))
                    .collect()
            });
            let empty = (self.operation == Operation::SetTenant).then(Vec::new);
            values.or(empty).into_iter().collect()
        }))
    }

    fn run_for_pool(&self, session: &mut Session, nonce: impl Fn() -> i64) -> Vec<Vec<Value>> {
        let me = session.key();
        match self.operation {
            Operation::Survey { with_id } => {
                session.keep();
                let id = with_id.then(|| number(me.id as usize));
                return vec![survey(session).into_iter().chain(id).collect()];
            }
            Operation::SetMark => return vec![vec![Value::Text("open".into())]],
            Operation::AfterReset => {
                let empty = || Value::Text(String::new());
                let rest = [Value::Number(nonce()), empty(), empty(), empty()];
                return vec![row(survey(session), rest)];
            }
            Operation::ProcessId => return vec![vec![number(me.id as usize)]],
            Operation::ProxySettings => {
                let role = "SELECT pg_catalog.set_config('role', 'none', false)";
                return vec![vec![Value::Text(role.into())]];
            }
            Operation::ReadMark => {
                let mark = if session.in_transaction() { "open" } else { "" };
                return vec![vec![Value::Text(mark.into())]];
            }
            Operation::Identify => {
                let rest = [time(me.connection), number(MAX_CONNECTIONS)];
                return vec![row(server(session), rest)];
            }
            Operation::Look => return self.look(session),
            Operation::EndSession => {
                let (id, started) = (self.literals[0], self.literals[self.literals.len() - 1]);
                let other = SessionKey {
                    id: id as _,
                    connection: started as usize - EPOCH,
                };
                let exists = session.find(other.id) == other;
                if session.kill(other) != Sight::Hidden && exists {
                    return vec![vec![Value::Text("t".into())]];
                }
            }
            Operation::Begin => session.begin(),
            Operation::Rollback => session.roll_back(),
            Operation::ResetAll => session.clear_tenant(),
            _ => {}
        }
        Vec::new()
    }

    fn look(&self, session: &Session) -> Vec<Vec<Value>> {
        let sessions = self.literals.iter().filter_map(|&id| {
            let started = || time(session.find(id as _).connection);
            let columns = match session.look(id as _) {
                Sight::Absent => return None,
                Sight::Hidden => [Value::Number(id), Value::Null, Value::Null],
                Sight::Idle => [Value::Number(id), started(), Value::Text("t".into())],
                Sight::Running => [Value::Number(id), started(), Value::Text("f".into())],
            };
            Some(row(server(session), columns))
        });
        let none = || row(server(session), [Value::Null, Value::Null, Value::Null]);
        itertools::Itertools::pad_using(sessions, 1, |_| none()).collect()
    }
}

fn survey(session: &Session) -> [Value; 2] {
    let read_only = if session.is_read_only() { "on" } else { "off" };
    let limit = session
        .wait_timeout()
        .map(|limit| format!("{}s", limit.as_secs()));
    [read_only.into(), limit.unwrap_or("0".into())].map(Value::Text)
}

/// When the server started, and where it listens.
fn server(session: &Session) -> [Value; 2] {
    let server = session.identity();
    let address = format!("10.0.{}.{}", u8::from(server.is_twin), server.index);
    [time(server.started), Value::Text(address)]
}

fn time(dials: usize) -> Value {
    number(EPOCH + dials)
}

fn verb(sql: &str) -> &str {
    match sql.rsplit("*/").next().unwrap_or_default().trim() {
        "CLOSE ALL" => "CLOSE CURSOR ALL",
        sql if sql.starts_with("DISCARD ") => sql,
        sql => sql.split_whitespace().next().unwrap_or_default(),
    }
}

fn row<const N: usize>(head: [Value; 2], tail: [Value; N]) -> Vec<Value> {
    head.into_iter().chain(tail).collect()
}

fn number(number: usize) -> Value {
    Value::Number(number as i64)
}
