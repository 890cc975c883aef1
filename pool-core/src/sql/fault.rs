//! What a driver's error means for the call and for its connection.

use crate::{BoxError, Error};

/// A driver's error with its meaning.
#[derive(Debug)]
pub struct Failure<E> {
    /// What it means.
    pub fault: Fault,
    /// What the caller is told.
    pub error: Error<E>,
}

/// The meaning of a driver's error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The driver refused the request, and sent nothing.
    Local,
    /// The parameters do not fit the prepared statement, which may be out of date. Nothing was sent.
    Mistyped,
    /// The server refused the statement, for a reason not listed here.
    Refused,
    /// A serialization failure or a deadlock: the transaction may succeed if run again.
    Conflict,
    /// A write was refused, perhaps because the server has been demoted.
    ReadOnly,
    /// The server found a prepared statement out of date, and did not start it.
    Stale,
    /// The server has no room for another prepared statement.
    NoRoom,
    /// The connection is broken, or the server is about to close it.
    Lost,
}

impl Fault {
    /// The meaning of a MySQL or MariaDB error code.
    pub fn of_mysql(code: u16) -> Self {
        match code {
            // A deadlock, MariaDB's snapshot conflict, Group Replication's failed certification.
            1213 | 1020 | 3101 => Self::Conflict,
            1290 | 1792 | 1836 => Self::ReadOnly,
            // An unknown handle, and "needs to be re-prepared".
            1243 | 1615 => Self::Stale,
            1461 => Self::NoRoom,
            // Shutdown, network errors as the server saw them, and MariaDB's "was killed".
            1053 | 1152..=1161 | 1184 | 1927 => Self::Lost,
            _ => Self::Refused,
        }
    }

    /// Pairs it with the error that the caller is told.
    pub fn because<E: Into<BoxError>>(self, error: impl Into<Error<E>>) -> Failure<E> {
        Failure {
            fault: self,
            error: error.into(),
        }
    }

    /// Whether the error came from the server, over a connection that still works.
    pub(super) fn is_reply(self) -> bool {
        !matches!(self, Self::Local | Self::Mistyped | Self::Lost)
    }
}
