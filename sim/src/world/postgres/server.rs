//! PostgreSQL's protocol in front of a [`Session`].

use std::collections::BTreeMap;

use bytes::{BufMut, Bytes, BytesMut};
use millpond_postgres::tokio_postgres::error::SqlState;
use millpond_postgres::tokio_postgres::types::Type;
use pgwire::messages::data::{
    DataRow, FieldDescription, NoData, ParameterDescription, RowDescription,
};
use pgwire::messages::extendedquery::{
    BindComplete, CloseComplete, ParseComplete, TARGET_TYPE_BYTE_STATEMENT,
};
use pgwire::messages::response::{
    CommandComplete, EmptyQueryResponse, ErrorResponse, NoticeResponse, ReadyForQuery,
    TransactionStatus,
};
use pgwire::messages::startup::{Authentication, BackendKeyData, ParameterStatus, SecretKey};
use pgwire::messages::{
    DecodeContext, Message, PgWireFrontendMessage as Frontend, ProtocolVersion,
};

use super::sql::{Operation, Plan, Value};
use crate::records::{Cause, Refusal};
use crate::world::session::{End, Refused, Session, SessionKey};

/// A pooler announces a number of its own, which no process could have.
const MADE_UP: i32 = 1 << 30;

pub(in crate::world) async fn serve(session: Session) {
    let mut context = DecodeContext::new(ProtocolVersion::PROTOCOL3_0);
    context.awaiting_frontend_ssl = false;
    let mut server = Server {
        session,
        context,
        received: BytesMut::new(),
        unsent: BytesMut::new(),
        statements: BTreeMap::new(),
        portal: None,
        skipping: false,
        aborted: false,
        reported_read_only: None,
    };
    match server.converse().await {
        Err(End::Died(Cause::Shutdown | Cause::Killed)) => {
            server.complain(
                "FATAL",
                &SqlState::ADMIN_SHUTDOWN,
                "terminated by an administrator",
            );
        }
        Err(End::Died(Cause::Expired)) => {
            server.complain(
                "FATAL",
                &SqlState::IDLE_SESSION_TIMEOUT,
                "idle for too long",
            );
        }
        Err(End::Died(_)) => return,
        Err(End::Finished) | Ok(()) => {}
    }
    server.flush().await;
}

struct Server {
    session: Session,
    context: DecodeContext,
    received: BytesMut,
    unsent: BytesMut,
    statements: BTreeMap<Option<String>, Plan>,
    /// The driver binds one statement at a time.
    portal: Option<(Plan, Vec<Option<Bytes>>)>,
    /// An error makes the server ignore everything up to the next Sync.
    skipping: bool,
    /// A statement has failed in the open transaction.
    aborted: bool,
    reported_read_only: Option<bool>,
}

#[derive(Clone, Copy)]
enum Format {
    Text = 0,
    Binary = 1,
}

impl Server {
    async fn converse(&mut self) -> Result<(), End> {
        self.start_up().await?;
        loop {
            let message = self.next().await?;
            if !matches!(message, Frontend::Terminate(_)) {
                self.session.await_pooler().await?;
            }
            match message {
                Frontend::Terminate(_) => return Ok(()),
                Frontend::Sync(_) => self.ready().await,
                _ if self.skipping => {}
                Frontend::Query(query) => self.simple_query(&query.query).await?,
                message => self.extended_query(message).await?,
            }
        }
    }

    async fn start_up(&mut self) -> Result<(), End> {
        let first = self.next().await?;
        self.context.awaiting_frontend_startup = false;
        self.session.await_turn().await?;
        if let Frontend::CancelRequest(cancel) = first {
            let (id, connection) = (
                (cancel.pid & !MADE_UP) as _,
                cancel.secret_key.as_i32().unwrap_or(-1) as _,
            );
            self.session.cancel(SessionKey { id, connection });
            return Err(End::Finished);
        }
        self.put(Authentication::CleartextPassword);
        self.flush().await;
        let Frontend::PasswordMessageFamily(password) = self.next().await? else {
            return Err(End::Finished);
        };
        let password = password.into_password().expect("a password was asked for");
        if let Err(refusal) = self.session.log_in(|known| known == password.password) {
            let code = match refusal {
                Refusal::WrongPassword => SqlState::INVALID_PASSWORD,
                Refusal::TooManySessions => SqlState::TOO_MANY_CONNECTIONS,
                Refusal::StartingUp | Refusal::PortClosed => SqlState::CANNOT_CONNECT_NOW,
            };
            self.complain("FATAL", &code, &refusal.to_string());
            return Err(End::Finished);
        }
        self.put(Authentication::Ok);
        for (name, value) in [("server_version", "15.0"), ("in_hot_standby", "off")] {
            self.put(ParameterStatus::new(name.into(), value.into()));
        }
        let SessionKey { id, connection } = self.session.key();
        self.put(BackendKeyData::new(
            id as i32 | (i32::from(self.session.has_pooler()) * MADE_UP),
            SecretKey::I32(connection as i32),
        ));
        self.ready().await;
        Ok(())
    }

    async fn simple_query(&mut self, script: &str) -> Result<(), End> {
        let statements = script
            .split(';')
            .map(str::trim)
            .filter(|sql| !sql.is_empty());
        if statements.clone().next().is_none() {
            self.put(EmptyQueryResponse::new());
        }
        for sql in statements {
            if !self.skipping {
                self.run(Plan::of(sql, &self.session), &[], Format::Text)
                    .await?;
            }
        }
        self.ready().await;
        Ok(())
    }

    async fn extended_query(&mut self, message: Frontend) -> Result<(), End> {
        match message {
            Frontend::Parse(parse) => {
                let plan = Plan::of(&parse.query, &self.session);
                if self.admit(&plan) {
                    self.statements.insert(parse.name, plan);
                    self.put(ParseComplete::new());
                }
            }
            Frontend::Describe(describe) if describe.target_type == TARGET_TYPE_BYTE_STATEMENT => {
                let plan = self.statements[&describe.name].clone();
                let types = plan.parameter_types();
                self.put(ParameterDescription::new(
                    types.iter().map(Type::oid).collect(),
                ));
                self.describe(&plan, Format::Binary);
            }
            Frontend::Bind(bind) => {
                let plan = self.statements[&bind.statement_name].clone();
                if !self.admit(&plan) {
                    return Ok(());
                }
                if plan.is_stale(&self.session) {
                    let message = "cached plan must not change result type";
                    self.fail(&SqlState::FEATURE_NOT_SUPPORTED, message);
                } else {
                    self.portal = Some((plan, bind.parameters));
                    self.put(BindComplete::new());
                }
            }
            Frontend::Execute(_) => {
                let (plan, arguments) = self.portal.take().expect("Bind comes before Execute");
                self.run(plan, &arguments, Format::Binary).await?;
            }
            Frontend::Close(close) => {
                self.statements.remove(&close.name);
                self.put(CloseComplete::new());
            }
            other => panic!("the simulated server does not know {other:?}"),
        }
        Ok(())
    }

    async fn run(
        &mut self,
        mut plan: Plan,
        arguments: &[Option<Bytes>],
        format: Format,
    ) -> Result<(), End> {
        if !self.admit(&plan) {
            return Ok(());
        }
        if self.aborted {
            (self.aborted, plan.operation) = (false, Operation::Rollback);
        }
        if plan.operation == Operation::Begin && self.session.in_transaction() {
            let code = SqlState::ACTIVE_SQL_TRANSACTION;
            self.put(NoticeResponse::new(fields(
                "WARNING",
                &code,
                "already begun",
            )));
        }
        if plan.operation == Operation::NoSuchSetting {
            self.fail(&SqlState::UNDEFINED_OBJECT, "no such setting");
            return Ok(());
        }
        match plan.run(&mut self.session, arguments).await? {
            Ok(rows) => {
                if matches!(format, Format::Text) && plan.columns().is_some() {
                    self.describe(&plan, format);
                }
                let tag = plan.tag(rows.len());
                rows.into_iter().for_each(|row| self.put_row(row, format));
                self.put(CommandComplete::new(tag));
            }
            Err(Refused::ReadOnly) => self.fail(&SqlState::READ_ONLY_SQL_TRANSACTION, "read-only"),
            Err(Refused::Cancelled) => self.fail(&SqlState::QUERY_CANCELED, "cancelled on request"),
            Err(Refused::Deadlock) => self.fail(&SqlState::T_R_DEADLOCK_DETECTED, "deadlock"),
            Err(Refused::LockTimeout) => self.fail(&SqlState::LOCK_NOT_AVAILABLE, "lock timeout"),
            Err(Refused::CommitFailed) => {
                self.fail(
                    &SqlState::T_R_STATEMENT_COMPLETION_UNKNOWN,
                    "an error during the commit",
                );
            }
        }
        Ok(())
    }

    /// Fails any statement in an aborted transaction but one that ends it.
    fn admit(&mut self, plan: &Plan) -> bool {
        let is_admitted = !self.aborted || plan.ends_transaction();
        if !is_admitted {
            let code = SqlState::IN_FAILED_SQL_TRANSACTION;
            self.fail(&code, "the transaction is aborted");
        }
        is_admitted
    }

    fn describe(&mut self, plan: &Plan, format: Format) {
        let field = |kind: Type| {
            FieldDescription::new("?column?".into(), 0, 0, kind.oid(), -1, -1, format as i16)
        };
        match plan.columns() {
            None => self.put(NoData::new()),
            Some(columns) => self.put(RowDescription::new(
                columns.into_iter().map(field).collect(),
            )),
        }
    }

    fn put_row(&mut self, row: Vec<Value>, format: Format) {
        let (mut data, columns) = (BytesMut::new(), row.len() as i16);
        for value in row {
            let bytes = match (value, format) {
                (Value::Null, _) => None,
                (Value::Text(text), _) => Some(text.into_bytes()),
                (Value::Number(number), Format::Text) => Some(number.to_string().into_bytes()),
                (Value::Number(number), Format::Binary) => Some(number.to_be_bytes().into()),
            };
            data.put_i32(bytes.as_ref().map_or(-1, |bytes| bytes.len() as i32));
            data.put_slice(&bytes.unwrap_or_default());
        }
        self.put(DataRow::new(data, columns));
    }

    fn fail(&mut self, code: &SqlState, message: &str) {
        (self.skipping, self.aborted) = (true, self.session.in_transaction());
        self.session.unlock();
        self.complain("ERROR", code, message);
    }

    fn complain(&mut self, severity: &str, code: &SqlState, message: &str) {
        self.put(ErrorResponse::new(fields(severity, code, message)));
    }

    async fn ready(&mut self) {
        self.skipping = false;
        let is_read_only = self.session.is_read_only();
        if self.reported_read_only.replace(is_read_only) != Some(is_read_only) {
            let name = "default_transaction_read_only";
            let value = if is_read_only { "on" } else { "off" };
            self.put(ParameterStatus::new(name.into(), value.into()));
        }
        self.put(ReadyForQuery::new(match self.session.in_transaction() {
            true if self.aborted => TransactionStatus::Error,
            true => TransactionStatus::Transaction,
            false => TransactionStatus::Idle,
        }));
        self.flush().await;
    }

    async fn next(&mut self) -> Result<Frontend, End> {
        loop {
            let decoded = Frontend::decode(&mut self.received, &self.context);
            match decoded.expect("the driver speaks the protocol") {
                Some(message) => return Ok(message),
                None => self.session.receive(&mut self.received).await?,
            }
        }
    }

    fn put(&mut self, message: impl Message) {
        message
            .encode(&mut self.unsent)
            .expect("the messages are small");
    }

    async fn flush(&mut self) {
        self.session.send(&self.unsent.split()).await;
    }
}

fn fields(severity: &str, code: &SqlState, message: &str) -> Vec<(u8, String)> {
    let fields = [
        (b'S', severity),
        (b'V', severity),
        (b'C', code.code()),
        (b'M', message),
    ];
    fields.map(|(tag, text)| (tag, text.to_owned())).into()
}
