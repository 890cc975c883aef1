//! Connection records from what the relays saw. They hold no statements.

use std::time::Instant;

use millpond_testkit::Link;

use super::director::Director;
use crate::records::{Cause, Connection, Death, Errand, Records, Time};
use crate::scenario::{FaultKind, Scenario};

/// PostgreSQL's Terminate and MySQL's COM_QUIT.
const GOODBYES: [&[u8]; 2] = [b"X\0\0\0\x04", b"\x01\0\0\0\x01"];

/// Bytes that only an errand sends: PostgreSQL's cancel code, and each server's list of sessions.
const ERRANDS: [(&[u8], Errand); 3] = [
    (b"\x04\xd2\x16\x2e", Errand::Cancel),
    (b"pg_stat_activity", Errand::Inquiry),
    (b"PROCESSLIST", Errand::Inquiry),
];

/// Every MySQL connection looks itself up in that list.
const LOOK_AT_SELF: &[u8] = b"IN (CONNECTION_ID())";

/// A server that refuses a login has done so within this many round trips.
const REFUSAL_ROUND_TRIPS: usize = 1;

/// `sessions_left` is how many sessions the server still had in the end.
pub(super) fn connections(
    scenario: &Scenario,
    records: &Records,
    director: &Director<'_>,
    sessions_left: usize,
) -> Vec<Connection> {
    let time =
        |instant: Instant| instant.saturating_duration_since(director.clock.origin.into_std());
    // The server cannot know that a dropped connection has gone.
    let all_ended = sessions_left <= director.dropped.len();
    let mut connections = Vec::new();
    for (host, relay) in director.relays.iter().enumerate() {
        for (index, link) in relay.links().iter().enumerate() {
            let (times, sent) = (link.times(), link.last_sent());
            let has_sent = |bytes: &[u8]| sent.windows(bytes.len()).any(|window| window == bytes);
            let mut connection = Connection {
                host,
                dialled: time(times.accepted),
                opened: (link.round_trips() > REFUSAL_ROUND_TRIPS).then(|| time(times.accepted)),
                errand: ERRANDS
                    .iter()
                    .find(|(bytes, _)| has_sent(bytes) && !has_sent(LOOK_AT_SELF))
                    .map(|&(_, errand)| errand),
                closed: times.client_closed.map(time),
                ended: all_ended.then_some(records.ended),
                replies: times.last_reply.map(time).into_iter().collect(),
                ..Connection::default()
            };
            connection.death = match director.dropped.get(&(host, index)) {
                Some(&at) => Some(Death {
                    at,
                    cause: Cause::Dropped,
                }),
                None => ended_by_server(link)
                    .and_then(|at| death(scenario, records, &connection, time(at))),
            };
            connections.push(connection);
        }
    }
    connections.sort_by_key(|connection| connection.dialled);
    connections
}

/// When the server ended a session that its host had not asked it to end.
fn ended_by_server(link: &Link) -> Option<Instant> {
    let (times, sent) = (link.times(), link.last_sent());
    let said_goodbye = GOODBYES.iter().any(|goodbye| sent.ends_with(goodbye));
    let (server, client) = (times.server_closed?, times.client_closed);
    let margin = super::IMPRECISION / 10;
    match client {
        None => Some(server),
        Some(client) if said_goodbye => (server + margin < client).then_some(server),
        // A host that reads the server's last words may be the first to close.
        Some(client) => (server < client + margin).then_some(server.min(client)),
    }
}

fn death(
    scenario: &Scenario,
    records: &Records,
    connection: &Connection,
    at: Time,
) -> Option<Death> {
    let age = at.saturating_sub(connection.opened?);
    let mut in_force = records
        .faults
        .iter()
        .filter(|s| (s.began..s.healed + records.imprecision).contains(&at));
    let by_fault = in_force.find_map(|span| match span.fault.kind {
        FaultKind::Restart => Some(Cause::Shutdown),
        FaultKind::Crash => Some(Cause::Crash),
        FaultKind::KillSessions => Some(Cause::Killed),
        _ => None,
    });
    let expired = scenario
        .server
        .wait_timeout
        .is_some_and(|limit| age >= limit);
    let cause = by_fault.or(expired.then_some(Cause::Expired))?;
    Some(Death { at, cause })
}
