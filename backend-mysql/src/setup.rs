//! What a clean session is, and how to get back to one.

use std::time::Duration;

use millpond_core::sql::{Fault, Survey};
use millpond_core::{ErrorKind, ServerLimits};
use mysql_async::consts::StatusFlags;
use mysql_async::prelude::{FromValue, Queryable};
use mysql_async::{Conn, Row, Value};

use crate::Error;
use crate::fault::{Failure, crossed_reply, failure};
use crate::job::result_sets;
use crate::link::nonce;
use crate::statements::{self, INITIAL_COLUMNS, LIKENESS_COLUMN, STANDING_COLUMNS, SURVEY_COLUMNS};

/// A session as it was when dialled.
pub(crate) struct Baseline {
    /// The `SET` that makes it so again.
    set_up: String,
    /// Whether a reset has been seen to need that `SET`. Under most servers' defaults none does.
    needs_set_up: bool,
    standing: Standing,
    /// The session's likeness when it was last seen to be in order, and its survey then.
    likeness: Option<Value>,
    pub(crate) survey: Survey,
}

/// The columns of a full report.
const FULL: &[&str] = &[LIKENESS_COLUMN, SURVEY_COLUMNS, STANDING_COLUMNS];

#[derive(PartialEq)]
struct Standing {
    user: Option<String>,
    database: Option<String>,
    role: Option<String>,
}

/// A session's answers, read one column after another.
struct Report(std::vec::IntoIter<Value>);

impl Report {
    /// Runs any `first` statement, and reads `columns` in a reply that is proved to be its own.
    async fn after(
        conn: &mut Conn,
        first: Option<&str>,
        columns: &[&str],
    ) -> Result<Self, Failure> {
        let nonce = nonce();
        let select = format!("{}, {}", statements::echo(nonce), columns.join(", "));
        let sql = match first {
            Some(first) => format!("{first}; {select}"),
            None => select,
        };
        let mut sets = result_sets(conn, &sql).await.map_err(failure)?;
        let mut report = Self::of(sets.pop().and_then(|mut rows| rows.pop()));
        if report.next() != Some(nonce) {
            return Err(crossed_reply(Fault::Local));
        }
        Ok(report)
    }

    fn of(row: Option<Row>) -> Self {
        Self(row.map(Row::unwrap).unwrap_or_default().into_iter())
    }

    fn next<T: FromValue>(&mut self) -> Option<T> {
        T::from_value_opt(self.0.next()?).ok()
    }

    fn survey(&mut self) -> Survey {
        let idle = self.next().map(Duration::from_secs);
        let limits = [self.next(), self.next()].into_iter().flatten();
        let statements = self.next();
        let flags: [Option<String>; 3] = [self.next(), self.next(), self.next()];
        Survey {
            limits: ServerLimits::new(idle, limits.filter(|&limit| limit > 0).min()),
            statements,
            // MariaDB 12 answers with words.
            read_only: flags
                .iter()
                .flatten()
                .any(|flag| flag != "0" && flag != "OFF"),
        }
    }

    fn standing(&mut self) -> Standing {
        Standing {
            user: self.next(),
            database: self.next(),
            role: self.next(),
        }
    }
}

pub(crate) async fn survey(conn: &mut Conn) -> Result<Survey, Failure> {
    let row = conn.query_first(format!("SELECT {SURVEY_COLUMNS}")).await;
    let survey = Report::of(row.map_err(failure)?).survey();
    let status = conn.last_ok_packet().map(|reply| reply.status_flags());
    if status.is_some_and(|status| {
        status.contains(StatusFlags::SERVER_STATUS_IN_TRANS)
            || !status.contains(StatusFlags::SERVER_STATUS_AUTOCOMMIT)
    }) {
        let message = "a hook turned autocommit off or left a transaction open, so writes that \
                       were acknowledged could be rolled back; use `transaction` instead";
        return Err(Fault::Refused.because(Error::new(ErrorKind::Config, message)));
    }
    Ok(survey)
}

impl Baseline {
    /// Sets a new session up. `from_url` is the URL's part of that.
    pub(crate) async fn establish(conn: &mut Conn, from_url: &str) -> Result<Self, Failure> {
        let (set_up, columns) = (statements::set_up(from_url), [FULL, &[INITIAL_COLUMNS]]);
        let mut report = Report::after(conn, Some(&set_up), &columns.concat()).await?;
        let (likeness, survey, standing) = (report.next(), report.survey(), report.standing());
        let [sql_mode, time_zone] = [(); 2].map(|()| report.next().unwrap_or(Value::NULL));
        Ok(Self {
            set_up: statements::set_up_again(from_url, [&sql_mode, &time_zone]),
            needs_set_up: false,
            standing,
            likeness,
            survey,
        })
    }

    /// Two round trips, and more if the session then differs from what it was.
    pub(crate) async fn restore(&mut self, conn: &mut Conn) -> Result<Survey, Failure> {
        if !conn.reset().await.map_err(failure)? {
            return Err(beyond_repair("the server is too old to reset a session"));
        }
        run_driver_setup(conn).await.map_err(failure)?;
        let set_up = self.needs_set_up.then_some(&*self.set_up);
        let mut report = Report::after(conn, set_up, &[LIKENESS_COLUMN]).await?;
        if report.next() == self.likeness {
            return Ok(self.survey);
        }
        self.mend(conn).await
    }

    async fn mend(&mut self, conn: &mut Conn) -> Result<Survey, Failure> {
        let mut report = Report::after(conn, Some(&self.set_up), FULL).await?;
        let (likeness, survey, mut standing) = (report.next(), report.survey(), report.standing());
        if standing == self.standing {
            self.needs_set_up |= likeness == self.likeness;
            (self.likeness, self.survey) = (likeness, survey);
        }
        if let Some(role) = &self.standing.role
            && standing.role != self.standing.role
        {
            conn.query_drop(statements::set_role(role))
                .await
                .map_err(failure)?;
            standing.role = Some(role.clone());
        }
        if let Some(database) = &self.standing.database
            && standing.database != self.standing.database
        {
            let back = statements::use_database(database);
            conn.query_drop(back).await.map_err(failure)?;
            standing.database = Some(database.clone());
        }
        if standing != self.standing {
            return Err(beyond_repair(
                "a borrower changed the user, or chose a database",
            ));
        }
        Ok(survey)
    }
}

/// What the driver's options ask for on a new connection, and the driver skips after a reset.
async fn run_driver_setup(conn: &mut Conn) -> mysql_async::Result<()> {
    let opts = conn.opts().clone();
    if let Some(callback) = opts.after_connect() {
        callback(conn).await?;
    }
    // In the driver's own order.
    for sql in opts.init().iter().rev() {
        conn.query_drop(sql).await?;
    }
    Ok(())
}

fn beyond_repair(reason: &str) -> Failure {
    Fault::Refused.because(Error::new(ErrorKind::Unavailable, reason))
}
