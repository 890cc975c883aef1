//! Splits a connection string into [`Options`].
//!
//! A general URL parser does not serve: these URLs list several hosts, and their passwords often
//! come unescaped. No error here quotes the text, since any part of a broken URL may be a password.

use percent_encoding::percent_decode_str;

use super::host::is_host_name;
use super::options::is_secret;
use super::{Options, invalid};
use crate::Error;

const LONGEST: usize = 64 << 10;
/// How many `?` are tried as the start of the query.
const MOST_QUESTION_MARKS: usize = 64;

/// Removes what pasting and `.env` files leave around a connection string: white space, a byte
/// order mark and quotes.
pub fn unwrap_pasted(text: &str) -> &str {
    let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    ['"', '\'']
        .into_iter()
        .find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote))
        .map_or(text, str::trim)
}

/// What stands between `://` and the query.
struct Location<'a> {
    login: Option<&'a str>,
    hosts: Vec<(String, &'a str)>,
    database: &'a str,
}

impl Options {
    /// Parses a URL whose scheme is one of `schemes`, with or without JDBC's prefix and a driver's
    /// suffix (`jdbc:mysql`, `mysql+pymysql`). `None` means that the text is no URL at all.
    pub fn from_url(text: &str, schemes: &[&str]) -> Result<Option<Self>, Error> {
        if text.is_empty() {
            return Err(invalid("the URL is empty"));
        }
        if text.len() > LONGEST {
            return Err(invalid("the URL is longer than 64 KiB"));
        }
        let Some((scheme, rest)) = text.split_once("://").filter(|(s, _)| !s.contains('=')) else {
            return Ok(None);
        };
        let scheme = scheme.to_lowercase();
        let scheme = scheme.strip_prefix("jdbc:").unwrap_or(&scheme);
        if !schemes.contains(&scheme.split_once('+').map_or(scheme, |(name, _)| name)) {
            let schemes = schemes.join(":// or ");
            return Err(invalid(format!("the URL must begin with {schemes}://")));
        }
        let (location, query) = split_query(rest)?;
        let mut options = location.into_options();
        options.push_query(query)?;
        Ok(Some(options))
    }

    /// Parses libpq's other form: `host=db user='a b'`.
    pub fn from_keywords(text: &str) -> Result<Self, Error> {
        let mut options = Self::default();
        let (mut after_secret, mut has_secret) = (false, false);
        let mut rest = text.trim_start();
        while !rest.is_empty() {
            let (key, tail) = (rest.split_once('='))
                .filter(|(key, _)| is_key(key.trim_end()))
                .ok_or_else(|| {
                    invalid(
                        "expected a URL or key=value pairs; put a value with spaces in 'quotes'",
                    )
                })?;
            let key = key.trim_end();
            let (value, tail) = keyword_value(tail.trim_start())?;
            let maybe_secret = after_secret || has_secret && value.contains('@');
            options.push_parsed(key.to_owned(), value, maybe_secret);
            after_secret = is_secret(key);
            has_secret |= after_secret;
            rest = tail.trim_start();
        }
        Ok(options)
    }

    fn push_query(&mut self, query: &str) -> Result<(), Error> {
        let mut before_at = query
            .rfind('@')
            .map_or(0, |at| query[..at].split('&').count());
        let (mut after_secret, mut has_secret) = (false, false);
        for pair in query.split('&') {
            let maybe_secret = after_secret || before_at > 0;
            before_at = before_at.saturating_sub(1);
            let (key, value) = match pair.split_once('=') {
                Some(pair) => pair,
                None if pair.is_empty() => continue,
                None if is_key(pair) && !maybe_secret && !has_secret => {
                    return Err(invalid(format!("the option `{pair}` has no value")));
                }
                None => {
                    return Err(invalid(
                        "an option has no value; write an `&` in one as %26",
                    ));
                }
            };
            // A URL that is copied from a page's source has `&amp;`.
            let key = decode(key.strip_prefix("amp;").unwrap_or(key));
            after_secret = is_secret(&key);
            has_secret |= after_secret;
            self.push_parsed(key, decode(value), maybe_secret);
        }
        Ok(())
    }
}

/// The query begins at the first `?` that is not part of the password.
fn split_query(text: &str) -> Result<(Location<'_>, &str), Error> {
    let marks = text.match_indices('?');
    let splits = marks.map(|(at, _)| (&text[..at], &text[at + 1..]));
    for (head, query) in splits.chain([(text, "")]).take(MOST_QUESTION_MARKS) {
        let has_at = query.contains('@');
        if has_at && !query.split_once('=').is_some_and(|(key, _)| is_key(key)) {
            continue;
        }
        if let Some(location) = Location::find(head)? {
            return Ok((location, query));
        }
        // To read on after a mistyped host would send the login to whatever follows the query's `@`.
        let has_login =
            head.contains('@') || query.contains("user=") || query.contains("password=");
        if !has_at || has_login {
            break;
        }
    }
    Err(invalid(
        "the URL has a bad host or port; its form is scheme://user:password@host:port/database",
    ))
}

impl<'a> Location<'a> {
    /// The login ends at the last `@` before the first `/`, unless the password holds a `/`.
    fn find(text: &'a str) -> Result<Option<Self>, Error> {
        let slash = text.find('/').unwrap_or(text.len());
        let by_the_book = Self::parse(text, text[..slash].rfind('@'));
        let in_password = |&at: &usize| at > slash && text[..slash].contains(':');
        let Some(last_at) = text.rfind('@').filter(in_password) else {
            return Ok(by_the_book);
        };
        match by_the_book {
            Some(location) if !location.database.contains('/') => Err(invalid(
                "the URL can be read in two ways; write a `/` in the password as %2F, or an `@` in \
                 the database's name as %40",
            )),
            _ => Ok(Self::parse(text, Some(last_at))),
        }
    }

    fn parse(text: &'a str, at: Option<usize>) -> Option<Self> {
        let rest = at.map_or(text, |at| &text[at + 1..]);
        let (hosts, database) = rest.split_once('/').unwrap_or((rest, ""));
        Some(Self {
            login: at.map(|at| &text[..at]),
            hosts: hosts.split(',').map(host_and_port).collect::<Option<_>>()?,
            database,
        })
    }

    fn into_options(self) -> Options {
        let login = self.login.unwrap_or_default();
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let (hosts, ports): (Vec<_>, Vec<_>) = self.hosts.into_iter().unzip();
        let has_port = ports.iter().any(|port| !port.is_empty());
        let parts = [
            ("user", decode(user)),
            ("password", decode(password)),
            ("host", hosts.join(",")),
            ("port", if has_port { ports.join(",") } else { "".into() }),
            ("dbname", decode(self.database)),
        ];
        let mut options = Options::default();
        for (key, value) in parts.into_iter().filter(|(_, value)| !value.is_empty()) {
            options.push(key, value);
        }
        options
    }
}

fn host_and_port(text: &str) -> Option<(String, &str)> {
    let text = text.trim();
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !text.ends_with(']') => (host, port),
        _ => (text, ""),
    };
    let host = decode(host);
    let is_bare_ipv6 = host.contains(':') && !host.starts_with('[');
    let good_host =
        host.is_empty() || host.starts_with('/') || (is_host_name(&host) && !is_bare_ipv6);
    let good_port = port.is_empty() || port.parse::<u16>().is_ok();
    (good_host && good_port).then_some((host, port))
}

/// A value, quoted or not, and the text after it.
fn keyword_value(text: &str) -> Result<(String, &str), Error> {
    let quoted = text.starts_with('\'');
    let mut chars = text[usize::from(quoted)..].chars();
    let mut value = String::new();
    loop {
        match chars.next() {
            Some('\\') => value.extend(chars.next()),
            Some('\'') if quoted => break,
            Some(c) if quoted || !c.is_whitespace() => value.push(c),
            None if quoted => return Err(invalid("a quoted value has no closing quote")),
            _ => break,
        }
    }
    Ok((value, chars.as_str()))
}

fn is_key(text: &str) -> bool {
    let is_letter = |c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '-');
    !text.is_empty() && text.chars().all(is_letter)
}

/// Text whose escapes do not spell UTF-8 was never escaped: its `%` is its own.
fn decode(text: &str) -> String {
    let decoded = percent_decode_str(text).decode_utf8();
    decoded.map_or_else(|_| text.to_owned(), Into::into)
}
