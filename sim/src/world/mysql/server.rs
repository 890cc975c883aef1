//! MySQL's protocol in front of a [`Session`].

use std::collections::BTreeMap;

use bytes::{BufMut, BytesMut};
use mysql_common::constants::{CapabilityFlags, ColumnFlags, ColumnType, Command, StatusFlags};
use mysql_common::io::{BufMutExt, ParseBuf};
use mysql_common::packets::{
    Column, ErrPacket, HandshakePacket, HandshakeResponse, NullBitmap, ServerError, SqlState,
};
use mysql_common::proto::MySerialize;
use mysql_common::proto::codec::PacketCodec;
use mysql_common::scramble::scramble_native;
use mysql_common::value::{BinValue, ServerSide, Value, ValueDeserializer};

use super::sql::{self, Code, Prepared, Reply};
use crate::records::{Cause, Refusal};
use crate::scenario::Flavour;
use crate::world::session::{End, Session};

const NONCE: &[u8; 20] = b"twenty bytes of salt";
const UTF8MB4: u8 = 45;
const CAPABILITIES: CapabilityFlags = CapabilityFlags::CLIENT_PROTOCOL_41
    .union(CapabilityFlags::CLIENT_LONG_PASSWORD)
    .union(CapabilityFlags::CLIENT_SECURE_CONNECTION)
    .union(CapabilityFlags::CLIENT_PLUGIN_AUTH)
    .union(CapabilityFlags::CLIENT_CONNECT_WITH_DB)
    .union(CapabilityFlags::CLIENT_TRANSACTIONS)
    .union(CapabilityFlags::CLIENT_MULTI_STATEMENTS)
    .union(CapabilityFlags::CLIENT_MULTI_RESULTS)
    .union(CapabilityFlags::CLIENT_PS_MULTI_RESULTS)
    .union(CapabilityFlags::CLIENT_DEPRECATE_EOF);

/// The first bytes of packets.
const OK: u8 = 0x00;
const NULL: u8 = 0xfb;
const END_OF_ROWS: u8 = 0xfe;

pub(in crate::world) async fn serve(session: Session) {
    let mut codec = PacketCodec::default();
    codec.max_allowed_packet = sql::MAX_PACKET;
    let mut server = Server {
        session,
        codec,
        received: BytesMut::new(),
        unsent: BytesMut::new(),
        statements: BTreeMap::new(),
        last_statement: 0,
        last_error: None,
    };
    // Otherwise it closes the socket without a word, and so does MariaDB for an idle session.
    if let Err(End::Died(Cause::Expired)) = server.converse().await
        && server.session.flavour() == Flavour::Mysql
    {
        server.codec.reset_seq_id();
        server.put_error(sql::IDLE_TOO_LONG);
    }
    server.flush().await;
}

struct Server {
    session: Session,
    codec: PacketCodec,
    received: BytesMut,
    unsent: BytesMut,
    statements: BTreeMap<u32, Prepared>,
    last_statement: u32,
    /// What `SHOW WARNINGS` lists.
    last_error: Option<Code>,
}

/// What the end of a reply says of its statement.
#[derive(Clone, Copy, Default)]
struct Remarks {
    more_results: bool,
    columns_changed: bool,
    warnings: u16,
}

#[derive(Clone, Copy)]
enum Format {
    Text,
    Binary,
}

impl Server {
    async fn converse(&mut self) -> Result<(), End> {
        self.log_in().await?;
        loop {
            self.flush().await;
            self.codec.reset_seq_id();
            let packet = self.next().await?;
            let mut body = ParseBuf(&packet);
            let text = || String::from_utf8_lossy(&packet[1..]);
            match body.eat_u8() {
                command if command == Command::COM_QUIT as u8 => return Ok(()),
                command if command == Command::COM_PING as u8 => self.put_ok(),
                command if command == Command::COM_QUERY as u8 => self.query(&text()),
                command if command == Command::COM_STMT_PREPARE as u8 => self.prepare(&text()),
                command if command == Command::COM_STMT_EXECUTE as u8 => self.execute(body).await?,
                command if command == Command::COM_STMT_CLOSE as u8 => {
                    self.statements.remove(&body.eat_u32_le());
                }
                command if command == Command::COM_RESET_CONNECTION as u8 => {
                    self.session.roll_back();
                    self.session.clear_tenant();
                    self.statements.clear();
                    self.last_error = None;
                    self.put_ok();
                }
                command => panic!("the simulated server does not know the command {command}"),
            }
        }
    }

    async fn log_in(&mut self) -> Result<(), End> {
        self.session.await_turn().await?;
        let version = match self.session.flavour() {
            Flavour::Mariadb => "5.5.5-10.11.0-MariaDB",
            Flavour::Mysql => "8.4.0",
        };
        let (first, rest) = NONCE.split_first_chunk().expect("the nonce is longer");
        self.put(&HandshakePacket::new(
            10,
            version.as_bytes(),
            self.session.key().id,
            *first,
            Some([rest, &[0]].concat()),
            CAPABILITIES,
            UTF8MB4,
            StatusFlags::SERVER_STATUS_AUTOCOMMIT,
            Some(&b"mysql_native_password"[..]),
        ));
        self.flush().await;
        let packet = self.next().await?;
        let response: HandshakeResponse<'_> =
            (ParseBuf(&packet).parse(())).expect("the driver speaks the protocol");
        let proves = |password: &str| {
            scramble_native(NONCE, password.as_bytes())
                .is_some_and(|it| it == response.scramble_buf())
        };
        if let Err(refusal) = self.session.log_in(proves) {
            self.put_error(match refusal {
                Refusal::WrongPassword => sql::ACCESS_DENIED,
                Refusal::TooManySessions => sql::TOO_MANY_CONNECTIONS,
                Refusal::StartingUp | Refusal::PortClosed => sql::SHUTTING_DOWN,
            });
            return Err(End::Finished);
        }
        self.put_ok();
        Ok(())
    }

    fn query(&mut self, script: &str) {
        if script.contains("CONNECTION_ID()") {
            self.session.keep();
        }
        let flavour = self.session.flavour();
        let statements = sql::split(script, flavour);
        for (index, statement) in statements.iter().enumerate() {
            let diagnosis = sql::diagnose(statement, self.last_error, flavour);
            // MariaDB keeps it until a statement reads a table.
            if diagnosis.is_none() && (flavour == Flavour::Mysql || statement == sql::FORGET) {
                self.last_error = None;
            }
            let reply = diagnosis.map_or_else(|| sql::run(&mut self.session, statement), Ok);
            let is_deprecated = flavour == Flavour::Mysql && statement.contains("PROCESSLIST");
            let remarks = Remarks {
                more_results: index + 1 < statements.len(),
                warnings: is_deprecated.into(),
                ..Remarks::default()
            };
            let failed = reply.is_err();
            self.put_reply(reply, Format::Text, remarks);
            if failed {
                break;
            }
        }
    }

    fn prepare(&mut self, sql: &str) {
        let prepared = match Prepared::of(&self.session, sql) {
            Ok(prepared) => prepared,
            Err(code) => return self.put_error(code),
        };
        self.last_statement += 1;
        let columns = prepared.columns(&self.session);
        let mut packet = vec![OK];
        packet.put_u32_le(self.last_statement);
        packet.put_u16_le(columns.len() as u16);
        packet.put_u16_le(prepared.parameters as u16);
        // A filler, and no warnings.
        packet.put_bytes(0, 3);
        self.put_bytes(&packet);
        let parameters = vec![ColumnType::MYSQL_TYPE_VAR_STRING; prepared.parameters];
        (parameters.into_iter().chain(columns)).for_each(|kind| self.put(&Column::new(kind)));
        self.statements.insert(self.last_statement, prepared);
    }

    async fn execute(&mut self, mut body: ParseBuf<'_>) -> Result<(), End> {
        let Some(prepared) = self.statements.get_mut(&body.eat_u32_le()) else {
            self.put_error(sql::UNKNOWN_STATEMENT);
            return Ok(());
        };
        // The cursor's flags and the count of runs. No argument is null, and the types always come.
        body.skip(5);
        let count = prepared.parameters;
        body.skip(count.div_ceil(8) + count.min(1));
        let kinds = body.eat(2 * count);
        let argument = |kind: &[u8]| {
            let kind = ColumnType::try_from(kind[0]).ok()?;
            let value = body.parse::<ValueDeserializer<BinValue>>((kind, ColumnFlags::empty()));
            Some(value.ok()?.0)
        };
        let arguments: Option<Vec<_>> = kinds.chunks(2).map(argument).collect();
        let arguments = arguments.expect("the driver speaks the protocol");
        let remarks = Remarks {
            columns_changed: prepared.prepare_again(&self.session),
            ..Remarks::default()
        };
        self.last_error = None;
        let reply = prepared.run(&mut self.session, &arguments).await?;
        self.put_reply(reply, Format::Binary, remarks);
        Ok(())
    }

    fn put_reply(&mut self, reply: Result<Reply, Code>, format: Format, remarks: Remarks) {
        match reply {
            Err(code) => self.put_error(code),
            Ok(Reply::Done { affected }) => self.put_end(OK, affected, remarks),
            Ok(Reply::Rows { columns, rows }) => {
                let mut count = Vec::new();
                count.put_lenenc_int(columns.len() as u64);
                self.put_bytes(&count);
                (columns.into_iter()).for_each(|kind| self.put(&Column::new(kind)));
                rows.iter().for_each(|row| self.put_row(row, format));
                self.put_end(END_OF_ROWS, 0, remarks);
            }
        }
    }

    fn put_row(&mut self, row: &[Value], format: Format) {
        let mut packet = Vec::new();
        if let Format::Binary = format {
            let mut nulls = NullBitmap::<ServerSide>::new(row.len());
            for (index, value) in row.iter().enumerate() {
                nulls.set(index, *value == Value::NULL);
            }
            packet.put_u8(OK);
            packet.put_slice(nulls.as_ref());
        }
        for value in row {
            match (format, value) {
                (Format::Text, Value::NULL) => packet.put_u8(NULL),
                _ => value.serialize(&mut packet),
            }
        }
        self.put_bytes(&packet);
    }

    fn put_ok(&mut self) {
        self.put_end(OK, 0, Remarks::default());
    }

    /// The packet that ends a reply, and carries the session's status.
    fn put_end(&mut self, header: u8, affected: u64, remarks: Remarks) {
        let mut status = StatusFlags::SERVER_STATUS_AUTOCOMMIT;
        status.set(
            StatusFlags::SERVER_STATUS_IN_TRANS,
            self.session.in_transaction(),
        );
        status.set(
            StatusFlags::SERVER_MORE_RESULTS_EXISTS,
            remarks.more_results,
        );
        status.set(
            StatusFlags::SERVER_STATUS_METADATA_CHANGED,
            remarks.columns_changed,
        );
        let mut packet = vec![header];
        packet.put_lenenc_int(affected);
        // No insert id.
        packet.put_lenenc_int(0);
        packet.put_u16_le(status.bits());
        packet.put_u16_le(remarks.warnings);
        self.put_bytes(&packet);
    }

    fn put_error(&mut self, code: Code) {
        self.last_error = Some(code);
        let state = Some(SqlState::new(*code.state));
        let error = ServerError::new(code.number, state, code.text.as_bytes());
        self.put(&ErrPacket::Error(error));
    }

    fn put(&mut self, packet: &impl MySerialize) {
        let mut bytes = Vec::new();
        packet.serialize(&mut bytes);
        self.put_bytes(&bytes);
    }

    fn put_bytes(&mut self, mut packet: &[u8]) {
        (self.codec.encode(&mut packet, &mut self.unsent)).expect("sizes are validated");
    }

    async fn next(&mut self) -> Result<Vec<u8>, End> {
        let mut packet = Vec::new();
        loop {
            match self.codec.decode(&mut self.received, &mut packet) {
                Ok(true) => return Ok(packet),
                Ok(false) => self.session.receive(&mut self.received).await?,
                // The driver says goodbye in the middle of a login, and a real server hangs up too.
                Err(_) => return Err(End::Finished),
            }
        }
    }

    async fn flush(&mut self) {
        if !self.unsent.is_empty() {
            self.session.send(&self.unsent.split()).await;
        }
    }
}
