//! The `mysql` profile. mysql_async cannot run on turmoil, so a model stands in for the driver and
//! its protocol. Every decision above the driver is the real backend's.

mod database;
mod driver;
mod server;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(super) use self::database::pool;
pub(super) use self::server::serve;
use super::session::SessionKey;
use crate::workload::{Query, Row};

/// What the model's client sends, as one line of JSON.
#[derive(Debug, Serialize, Deserialize)]
enum Ask {
    Greet,
    LogIn {
        password: String,
    },
    /// A ping, a prepare, or anything else that only takes a round trip.
    Nothing,
    Survey,
    Reset,
    Begin,
    Commit,
    Rollback,
    Run(Query),
    /// Looks at each session, and then kills those marked `true`.
    Visit(Vec<(SessionKey, bool)>),
    Quit,
}

/// The server's one reply to an [`Ask`]: a [`Said`], or a MySQL error code.
type Response = Result<Said, u16>;

#[derive(Debug, Default, Serialize, Deserialize)]
struct Said {
    session: SessionKey,
    wait_timeout: Option<Duration>,
    read_only: bool,
    in_transaction: bool,
    row: Option<Row>,
    /// For each session of a visit that exists, whether it is running a statement.
    running: Vec<Option<bool>>,
}

const TOO_MANY_CONNECTIONS: u16 = 1040;
const ACCESS_DENIED: u16 = 1045;
const SERVER_SHUTDOWN: u16 = 1053;
const READ_ONLY: u16 = 1290;
const QUERY_INTERRUPTED: u16 = 1317;

fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).expect("messages are plain data");
    line.push(b'\n');
    line
}

/// Takes the first message off `buffer`, if all of it has arrived.
fn decode<T: serde::de::DeserializeOwned>(buffer: &mut bytes::BytesMut) -> Option<T> {
    let line = buffer.split_to(buffer.iter().position(|&byte| byte == b'\n')? + 1);
    Some(serde_json::from_slice(&line).expect("both ends speak the same protocol"))
}
