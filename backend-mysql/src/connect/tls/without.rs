//! Stands in for the driver's TLS when the `tls` feature is off.

use millpond_core::{Error, ErrorKind};
use mysql_async::SslOpts;

pub(super) async fn load(_: &super::Tls) -> Result<Option<SslOpts>, Error> {
    Ok(None)
}

pub(crate) fn failure(_: &mysql_async::Error) -> Option<(ErrorKind, &'static str)> {
    None
}
