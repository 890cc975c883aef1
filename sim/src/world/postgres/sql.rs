//! The SQL that the simulated server understands: the callers', and the pool's own from
//! `backend-postgres/src/statements.rs`. The pool's is known by a telling phrase, so that rewording
//! does no harm. Anything else panics, which fails the run and names the statement.

use std::time::Duration;

use bytes::{Buf, Bytes};
use millpond_postgres::tokio_postgres::types::Type;

use crate::workload::Query;
use crate::workload::postgres::{INSERT, LOCK, SELECT, SET_TENANT};
use crate::world::session::{End, Refused, Session, SessionKey, Sight};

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
    Survey,
    ProcessId,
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
    ("idle_session_timeout", Operation::Survey),
    ("pg_backend_pid", Operation::ProcessId),
    ("set_config('millpond", Operation::Nothing),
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
            verb: sql
                .rsplit("*/")
                .next()
                .and_then(|sql| sql.split_whitespace().next())
                .unwrap_or_default()
                .into(),
        }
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

    /// The types of its columns. Those of a simple query all travel as text.
    pub(super) fn columns(&self) -> Vec<Type> {
        match self.operation {
            Operation::Select => [
                vec![Type::INT8, Type::INT8, Type::TEXT],
                vec![Type::INT8; self.shape],
            ]
            .concat(),
            Operation::Survey => vec![Type::TEXT; 3],
            Operation::ProcessId | Operation::ReadMark | Operation::ProxySettings => {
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
            _ => Vec::new(),
        }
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
            values.into_iter().collect()
        }))
    }

    fn run_for_pool(&self, session: &mut Session, nonce: impl Fn() -> i64) -> Vec<Vec<Value>> {
        let me = session.key();
        if self.operation == Operation::Survey {
            session.keep();
        }
        match self.operation {
            Operation::Survey => return vec![row(survey(session), [number(me.id as usize)])],
            Operation::AfterReset => {
                return vec![row(
                    survey(session),
                    [
                        Value::Number(nonce()),
                        Value::Null,
                        Value::Null,
                        Value::Null,
                    ],
                )];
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
                return vec![row(server(session), [number(me.connection), Value::Null])];
            }
            Operation::Look => return self.look(session),
            Operation::EndSession => {
                let (id, connection) = (self.literals[0], self.literals[self.literals.len() - 1]);
                session.kill(SessionKey {
                    id: id as _,
                    connection: connection as _,
                });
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
            let started = number(session.find(id as _).connection);
            let columns = match session.look(id as _) {
                Sight::Absent => return None,
                Sight::Hidden => [Value::Number(id), Value::Null, Value::Null],
                Sight::Idle => [Value::Number(id), started, Value::Text("t".into())],
                Sight::Running => [Value::Number(id), started, Value::Text("f".into())],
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
    [
        server.started,
        2 * server.index + usize::from(server.is_twin),
    ]
    .map(number)
}

fn row<const N: usize>(head: [Value; 2], tail: [Value; N]) -> Vec<Value> {
    head.into_iter().chain(tail).collect()
}

fn number(number: usize) -> Value {
    Value::Number(number as i64)
}
