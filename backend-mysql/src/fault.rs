//! What the driver's errors mean.

use millpond_core::ErrorKind;
use millpond_core::sql::Fault;
use mysql_async::{DriverError, Error};

pub(crate) type Failure = millpond_core::sql::Failure<Error>;

pub(crate) fn failure(error: Error) -> Failure {
    let fault = match &error {
        Error::Server(reply) => Fault::of_mysql(reply.code),
        // The driver closes the connection after any other error.
        _ => Fault::Lost,
    };
    fault.because(error)
}

/// An error that is found before anything is sent.
pub(crate) fn local(error: DriverError) -> Failure {
    Fault::Local.because(Error::Driver(error))
}

/// The server has answered a request of the pool's own with something else.
pub(crate) fn crossed_reply(fault: Fault) -> Failure {
    let message = "the connection is out of step: a reply belonged to an earlier request";
    fault.because(crate::Error::new(ErrorKind::Disconnected, message))
}
