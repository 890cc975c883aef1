//! Finding a session again from another connection.
//!
//! Session ids start over when the server does, so an id alone could name a stranger's session.

use millpond_core::net::Endpoint;
use millpond_core::sql::{Activity, Errand};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Error, Row, from_row_opt};

use crate::job::result_sets;
use crate::statements;

#[derive(Clone)]
pub(crate) struct Identity {
    pub(crate) endpoint: Endpoint,
    /// Missing behind a proxy that shares sessions, and where the server does not show them.
    pub(crate) thread: Option<Thread>,
}

#[derive(Clone)]
pub(crate) struct Thread {
    id: u64,
    /// The client's address and port, as the server sees them.
    client: String,
    server: Server,
}

#[derive(Clone, PartialEq)]
struct Server {
    address: (String, u16),
    start: u64,
    /// Whose sessions are visible.
    user: String,
}

/// The reply to [`statements::look`].
struct Census {
    server: Server,
    /// Each session's id, client, and whether it waits for that client.
    sessions: Vec<(u64, String, Option<bool>)>,
}

impl Census {
    async fn take(conn: &mut Conn, sql: &str) -> Result<Option<Self>, Error> {
        match result_sets(conn, sql).await {
            Ok(sets) => Ok(Self::from_sets(sets)),
            Err(Error::Server(_)) => Ok(None),
            Err(broken) => Err(broken),
        }
    }

    fn from_sets(sets: Vec<Vec<Row>>) -> Option<Self> {
        let [mut server, sessions] = sets.try_into().ok()?;
        let (host, port, start, user) = from_row_opt(server.pop()?).ok()?;
        let address = (host, port);
        let sessions = sessions.into_iter().map(from_row_opt);
        Some(Self {
            server: Server {
                address,
                start,
                user,
            },
            sessions: sessions.collect::<Result<_, _>>().ok()?,
        })
    }

    fn activity(&self, thread: &Thread) -> Activity {
        let mut sessions = self.sessions.iter();
        let found = sessions.find(|(id, client, _)| *id == thread.id && *client == thread.client);
        match found {
            // A load balancer has led elsewhere, and the session may be hard at work.
            _ if self.server.address != thread.server.address => Activity::Unknown,
            Some((_, _, Some(true))) => Activity::Idle,
            Some(_) => Activity::Running,
            None if self.server.user == thread.server.user => Activity::Gone,
            None => Activity::Unknown,
        }
    }
}

impl Thread {
    pub(crate) async fn of(conn: &mut Conn) -> Result<Option<Self>, Error> {
        let census = Census::take(conn, &statements::look_at_self()).await?;
        Ok(census.and_then(|mut census| {
            let ((id, client, _), server) = (census.sessions.pop()?, census.server);
            // The handshake has room for 32 bits of the id. A proxy announces one of its own.
            let is_direct = id & u64::from(u32::MAX) == u64::from(conn.id());
            is_direct.then_some(Self { id, client, server })
        }))
    }
}

/// Runs `errands` over `conn`.
pub(crate) async fn visit(
    conn: &mut Conn,
    errands: &[(Errand, Identity)],
) -> Result<Vec<Activity>, Error> {
    let threads = || errands.iter().map(|(_, session)| session.thread.as_ref());
    let ids: Vec<_> = threads().flatten().map(|it| it.id.to_string()).collect();
    let census = Census::take(conn, &statements::look(&ids.join(", "))).await?;
    let mut activities = Vec::new();
    for ((errand, _), thread) in errands.iter().zip(threads()) {
        let Some((census, thread)) = census.as_ref().zip(thread) else {
            activities.push(Activity::Unknown);
            continue;
        };
        let activity = census.activity(thread);
        // A restart since the census would have closed `conn`.
        if *errand == Errand::End
            && matches!(activity, Activity::Idle | Activity::Running)
            && census.server.start == thread.server.start
        {
            match conn.query_drop(statements::end_session(thread.id)).await {
                // It may have ended by itself meanwhile.
                Ok(()) | Err(Error::Server(_)) => {}
                Err(broken) => return Err(broken),
            }
        }
        activities.push(activity);
    }
    Ok(activities)
}
