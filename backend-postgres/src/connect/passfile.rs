//! libpq's password file: lines of `host:port:database:user:password`.

use std::fs::Metadata;
use std::path::Path;

use millpond_core::Error;
use millpond_core::net::{Endpoint, read_file};

use super::target::SOCKET_FOLDERS;

/// The password on the first line that matches. A file that is missing, or that others can read, has
/// none.
pub(super) async fn look_up(
    path: &Path,
    endpoint: &Endpoint,
    database: &str,
    user: &str,
) -> Result<Option<Vec<u8>>, Error> {
    let metadata = tokio::fs::metadata(path).await;
    if !metadata.is_ok_and(|metadata| metadata.is_file() && is_private(&metadata)) {
        return Ok(None);
    }
    let text = read_file("the password file", path).await?;
    let (host, port) = host_and_port(endpoint);
    Ok(find(&text, [&host, &port, database, user]))
}

/// Completes the sentence "The file …".
pub(super) fn why_unhelpful(path: &Path) -> &'static str {
    match path.metadata() {
        Err(_) => "does not exist",
        Ok(metadata) if !metadata.is_file() => "is not a regular file",
        Ok(metadata) if !is_private(&metadata) => "is ignored until `chmod 600` makes it private",
        Ok(_) => "has no matching line (it is read as UTF-8: host:port:database:user:password)",
    }
}

#[cfg(unix)]
fn is_private(metadata: &Metadata) -> bool {
    std::os::unix::fs::PermissionsExt::mode(&metadata.permissions()) & 0o077 == 0
}

#[cfg(not(unix))]
fn is_private(_: &Metadata) -> bool {
    true
}

fn host_and_port(endpoint: &Endpoint) -> (String, String) {
    match endpoint {
        Endpoint::Tcp { name, address } => (name.clone(), address.port().to_string()),
        Endpoint::Socket(path) => {
            let folder = path.parent().unwrap_or(path).to_string_lossy();
            let is_default = SOCKET_FOLDERS.contains(&&*folder);
            let host = if is_default { "localhost" } else { &folder };
            let port = path.extension().unwrap_or_default().to_string_lossy();
            (host.to_owned(), port.into_owned())
        }
    }
}

pub(super) fn find(text: &[u8], wanted: [&str; 4]) -> Option<Vec<u8>> {
    let lines = text.split(|byte| matches!(byte, b'\n' | b'\r'));
    let mut lines = lines.filter(|line| !line.starts_with(b"#"));
    let password = lines.find_map(|mut line| {
        for wanted in wanted {
            let is_wildcard = line.starts_with(b"*:");
            let (field, rest) = field(line);
            if !is_wildcard && field != wanted.as_bytes() {
                return None;
            }
            line = rest?;
        }
        Some(field(line).0)
    });
    password.filter(|password| !password.is_empty())
}

/// The first field without its backslashes, and what follows its colon.
fn field(line: &[u8]) -> (Vec<u8>, Option<&[u8]>) {
    let mut field = Vec::new();
    let mut bytes = line.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b':' => return (field, Some(bytes.as_slice())),
            b'\\' => field.push(*bytes.next().unwrap_or(byte)),
            _ => field.push(*byte),
        }
    }
    (field, None)
}
