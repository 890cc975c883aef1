//! The model's protocol in front of a [`Session`]. Like MariaDB, it ends a session without a word.

use bytes::BytesMut;

use super::{
    ACCESS_DENIED, Ask, QUERY_INTERRUPTED, READ_ONLY, Response, SERVER_SHUTDOWN, Said,
    TOO_MANY_CONNECTIONS, decode, encode,
};
use crate::records::Refusal;
use crate::world::session::{End, Refused, Session};

pub(in crate::world) async fn serve(mut session: Session) {
    let _ = converse(&mut session).await;
}

async fn converse(session: &mut Session) -> Result<(), End> {
    let mut received = BytesMut::new();
    loop {
        let Some(ask) = decode(&mut received) else {
            session.receive(&mut received).await?;
            continue;
        };
        let is_login = matches!(ask, Ask::LogIn { .. });
        let response = respond(session, ask).await?;
        session.send(&encode(&response)).await;
        if is_login && response.is_err() {
            return Ok(());
        }
    }
}

async fn respond(session: &mut Session, ask: Ask) -> Result<Response, End> {
    let mut said = Said::default();
    match ask {
        Ask::Greet => session.await_turn().await?,
        Ask::LogIn { password } => match session.log_in(&password) {
            Ok(()) => {}
            Err(Refusal::WrongPassword) => return Ok(Err(ACCESS_DENIED)),
            Err(Refusal::TooManySessions) => return Ok(Err(TOO_MANY_CONNECTIONS)),
            Err(Refusal::StartingUp | Refusal::PortClosed) => return Ok(Err(SERVER_SHUTDOWN)),
        },
        Ask::Nothing => {}
        Ask::Survey => session.surveyed = true,
        Ask::Reset => {
            session.roll_back();
            session.clear_tenant();
        }
        Ask::Begin => {
            // MySQL's BEGIN commits whatever was open.
            session.commit();
            session.begin();
        }
        Ask::Commit => session.commit(),
        Ask::Rollback => session.roll_back(),
        Ask::Run(query) => match session.run(query).await? {
            Ok(row) => said.row = row,
            Err(Refused::ReadOnly) => return Ok(Err(READ_ONLY)),
            Err(Refused::Cancelled) => return Ok(Err(QUERY_INTERRUPTED)),
        },
        Ask::Visit(errands) => {
            let visit = errands
                .into_iter()
                .map(|(key, kill)| session.visit(key, kill));
            said.running = visit.collect();
        }
        Ask::Quit => return Err(End::Finished),
    }
    Ok(Ok(Said {
        session: session.key(),
        wait_timeout: session.wait_timeout(),
        read_only: session.is_read_only(),
        in_transaction: session.in_transaction(),
        ..said
    }))
}
