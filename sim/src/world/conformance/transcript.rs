//! A connection's bytes as text, one line for each request and its reply.
//!
//! These are left out:
//! - How a login is proved. The models have only the simplest method.
//! - The names of columns and the wording of errors, which the pool does not read.
//! - The types of columns, but for PostgreSQL's binary ones. The drivers need no others.
//! - MySQL's flags for the use of indexes and for tracked variables.
//! - Values that are particular to one server, such as ids, times and names. See [`value`].

use std::iter::from_fn;

use bytes::Buf;
use itertools::Itertools;
use mysql_common::constants::{Command, StatusFlags};
use mysql_common::io::ParseBuf;

use super::tap::Traffic;
use crate::scenario::Profile;

pub(super) fn lines(profile: Profile, traffic: &Traffic) -> Vec<String> {
    let (requests, replies) = match profile {
        Profile::Postgres => postgres(traffic),
        Profile::Mysql => mysql(traffic),
    };
    let replies = replies.iter().map(|reply| reply.join(", "));
    let exchanges = requests.into_iter().zip_longest(replies);
    let exchanges = exchanges.map(|it| it.or("(unasked)".into(), "(unanswered)".into()));
    exchanges
        .map(|(request, reply)| format!("{request} => {reply}"))
        .collect()
}

/// Each request, and the parts of each reply.
type Exchanges = (Vec<String>, Vec<Vec<String>>);

fn postgres(traffic: &Traffic) -> Exchanges {
    let mut requests = vec!["start".to_owned()];
    let startup = (&traffic.requests[..]).get_u32() as usize;
    let mut request = String::new();
    for (tag, body) in messages(&traffic.requests[startup..]) {
        match tag {
            b'Q' => request += &sql(strings(body).next().unwrap()),
            b'P' => request += &format!("prepare {} ", sql(strings(body).nth(1).unwrap())),
            b'E' => request += "execute ",
            b'C' => request += "close ",
            _ => {}
        }
        if matches!(tag, b'Q' | b'S') {
            requests.push(std::mem::take(&mut request));
        }
    }
    let mut replies = Vec::new();
    let mut reply = Vec::new();
    let mut is_prepared = false;
    for (tag, mut body) in messages(&traffic.replies) {
        reply.push(match tag {
            b'R' | b'K' => continue,
            b'S' => match strings(body).map(text).next_tuple().unwrap() {
                (name, value) if name == "default_transaction_read_only" => {
                    format!("{name} {value}")
                }
                _ => continue,
            },
            b'Z' => format!("ready {}", text(body)),
            b'C' => text(strings(body).next().unwrap()),
            b'E' | b'N' => strings(body)
                .filter(|field| matches!(field.first(), Some(b'V' | b'C')))
                .map(|field| text(&field[1..]))
                .join(" "),
            b't' => {
                let types = (0..body.get_u16()).map(|_| body.get_u32());
                format!("parameters {:?}", types.collect_vec())
            }
            b'T' if is_prepared => {
                let types = (0..body.get_u16()).map(|_| {
                    body.advance(strings(body).next().unwrap().len() + 1);
                    (&body.copy_to_bytes(18)[6..]).get_u32()
                });
                format!("columns {:?}", types.collect_vec())
            }
            b'T' => format!("{} columns", body.get_u16()),
            b'D' => row((0..body.get_u16()).map(|_| {
                let length = usize::try_from(body.get_i32()).ok()?;
                body.split_off(..length)
            })),
            other => char::from(other).into(),
        });
        is_prepared = tag == b't';
        if tag == b'Z' {
            replies.push(std::mem::take(&mut reply));
        }
    }
    replies.extend((!reply.is_empty()).then_some(reply));
    (requests, replies)
}

fn messages(mut bytes: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    from_fn(move || {
        let (tag, length) = (bytes.try_get_u8().ok()?, bytes.get_u32() as usize);
        Some((tag, bytes.split_off(..length - 4)?))
    })
}

fn strings(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split(|&byte| byte == 0)
}

fn mysql(traffic: &Traffic) -> Exchanges {
    let commands = packets(&traffic.requests).filter(|&(sequence, _)| sequence == 0);
    let is_answered = |command: u8| {
        command != Command::COM_STMT_CLOSE as u8 && command != Command::COM_QUIT as u8
    };
    let mut requests = vec!["start".to_owned()];
    for (_, body) in commands.filter(|(_, body)| is_answered(body[0])) {
        requests.push(match body[0] {
            command if command == Command::COM_QUERY as u8 => sql(&body[1..]),
            command if command == Command::COM_STMT_PREPARE as u8 => {
                format!("prepare {}", sql(&body[1..]))
            }
            command if command == Command::COM_STMT_EXECUTE as u8 => "execute".into(),
            command => format!("command {command}"),
        });
    }
    let mut replies: Vec<Vec<&[u8]>> = Vec::new();
    for (sequence, body) in packets(&traffic.replies) {
        replies.extend((sequence <= 1).then(Vec::new));
        replies.last_mut().unwrap().push(body);
    }
    let replies = replies.iter().enumerate().map(|(index, packets)| {
        match requests.get(index).map_or("", String::as_str) {
            "start" => vec![end(packets.last().unwrap())],
            request if request.starts_with("prepare") && packets[0][0] == 0 => {
                let mut counts = &packets[0][5..];
                let (columns, parameters) = (counts.get_u16_le(), counts.get_u16_le());
                vec![format!("{columns} columns, {parameters} parameters")]
            }
            request => results(packets, request == "execute"),
        }
    });
    let replies = replies.collect();
    (requests, replies)
}

fn packets(mut bytes: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    from_fn(move || {
        let (length, sequence) = (bytes.try_get_uint_le(3).ok()?, bytes.get_u8());
        Some((sequence, bytes.split_off(..length as usize)?))
    })
}

fn results(packets: &[&[u8]], is_binary: bool) -> Vec<String> {
    let mut in_rows = false;
    let is_column = |packet: &[u8]| packet.starts_with(b"\x03def");
    let parts = packets.iter().filter(|it| !is_column(it)).map(|packet| {
        match (packet[0], std::mem::replace(&mut in_rows, true)) {
            (0xfe | 0xff, _) | (0, false) => {
                in_rows = false;
                end(packet)
            }
            (count, false) => format!("{count} columns"),
            // Its values show in the caller's answer.
            _ if is_binary => "row".into(),
            _ => {
                let mut values = ParseBuf(packet);
                row(from_fn(|| match values.0.first()? {
                    0xfb => values.checked_eat_u8().map(|_| None),
                    _ => values.checked_eat_lenenc_str().map(Some),
                }))
            }
        }
    });
    parts.collect()
}

/// An OK or an error packet.
fn end(packet: &[u8]) -> String {
    let mut body = ParseBuf(&packet[1..]);
    if packet[0] == 0xff {
        return format!("error {} {}", body.eat_u16_le(), text(body.eat(6)));
    }
    let (affected, insert_id) = (body.eat_lenenc_int(), body.eat_lenenc_int());
    // These tell of the query's plan and of tracked variables, which the pool does not read.
    let ignored = StatusFlags::SERVER_STATUS_NO_INDEX_USED
        | StatusFlags::SERVER_STATUS_NO_GOOD_INDEX_USED
        | StatusFlags::SERVER_SESSION_STATE_CHANGED;
    let status = StatusFlags::from_bits_retain(body.eat_u16_le()) - ignored;
    let warnings = body.eat_u16_le();
    format!("{affected} affected, id {insert_id}, {warnings} warnings, {status:?}")
}

fn row<'a>(values: impl Iterator<Item = Option<&'a [u8]>>) -> String {
    format!("({})", values.map(value).join(" "))
}

/// Only nulls, truth values, marks and levels are the same on every server.
fn value(value: Option<&[u8]>) -> String {
    const SAME: [&str; 9] = ["", "0", "1", "t", "f", "on", "off", "open", "Error"];
    match value.map(text) {
        None => "NULL".into(),
        Some(value) if SAME.contains(&&*value) => format!("'{value}'"),
        Some(_) => "_".into(),
    }
}

/// Without its numbers, which include ids and nonces.
fn sql(bytes: &[u8]) -> String {
    let text = text(bytes).split_whitespace().join(" ");
    let masked = text.replace(|it: char| it.is_ascii_digit() || it == '-', "#");
    masked
        .chars()
        .dedup_by(|a, b| [a, b] == [&'#'; 2])
        .collect()
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}
