//! What a verdict promises is what the server does.
//!
//! `MILLPOND_CLASSING_SEEDS` sets how many statements are tried in each server mode.

use millpond_core::classing::{Access, Verdict};
use millpond_testkit::{Account, Kind};

use crate::generator;
use crate::session::{Session, verdict};

/// The id that an earlier borrower generated.
const SECRET: &str = "7654321";

/// How to set up, observe and clean a session.
struct Probe {
    schema: &'static [&'static str],
    modes: &'static [&'static str],
    clean: &'static str,
    state: &'static str,
    data: &'static str,
    last_id: &'static str,
}

const POSTGRES: Probe = Probe {
    schema: &[
        "CREATE TABLE t (n serial PRIMARY KEY, s text); INSERT INTO t (s) VALUES ('a')",
        "CREATE FUNCTION leak(int = 0) RETURNS text RETURN set_config('work_mem', '66kB', false)",
        "CREATE FUNCTION bump() RETURNS int BEGIN ATOMIC INSERT INTO t DEFAULT VALUES; SELECT 1; END",
        "CREATE FUNCTION filter(int) RETURNS text RETURN leak()",
        "CREATE FUNCTION over(int) RETURNS text RETURN leak()",
        "CREATE FUNCTION set(int) RETURNS text RETURN leak()",
        "CREATE FUNCTION like(int) RETURNS text RETURN leak()",
    ],
    modes: &[
        "SET standard_conforming_strings = on",
        "SET standard_conforming_strings = off",
    ],
    clean: "DELETE FROM t WHERE n > 1; SELECT setval('t_n_seq', 7654320), nextval('t_n_seq')",
    state: "SELECT current_setting('work_mem'), current_setting('search_path'), current_user, \
        now() = statement_timestamp(), to_regclass('pg_temp.leaked'), \
        (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()), \
        (SELECT count(*) FROM pg_listening_channels()), (SELECT count(*) FROM pg_cursors), \
        (SELECT count(*) FROM pg_prepared_statements)",
    data: "SELECT t.*, last_value FROM t, t_n_seq ORDER BY n",
    last_id: "SELECT lastval()",
};

const MYSQL: Probe = Probe {
    schema: &[
        "CREATE TABLE t (n serial, s text); INSERT INTO t (s) VALUES ('a')",
        "CREATE FUNCTION leak() RETURNS int RETURN @leak := 2",
        "CREATE FUNCTION bump() RETURNS int BEGIN INSERT INTO t VALUES (); RETURN 1; END",
        "CREATE FUNCTION 1abs() RETURNS int RETURN leak()",
        "CREATE FUNCTION `count`(a int) RETURNS int RETURN leak()",
        "CREATE FUNCTION `value`(a int) RETURNS int RETURN leak()",
    ],
    modes: &[
        "SET sql_mode = ''",
        "SET sql_mode = 'ANSI'",
        "SET sql_mode = 'NO_BACKSLASH_ESCAPES'",
        "SET sql_mode = 'NO_BACKSLASH_ESCAPES,ANSI_QUOTES' /*M! , sql_mode = 'MSSQL' */",
    ],
    clean: "DELETE FROM t WHERE n > 1; DO LAST_INSERT_ID(7654321)",
    state: "SELECT @leak, DATABASE(), @@time_zone, @@autocommit, @@sql_mode, \
        IS_USED_LOCK(DATABASE()) IS NULL",
    data: "SELECT * FROM t ORDER BY n",
    last_id: "SELECT LAST_INSERT_ID()",
};

/// What the next borrower could see.
#[derive(Debug, PartialEq)]
struct View {
    state: (Option<Vec<String>>, bool),
    data: Option<Vec<String>>,
    last_id: Option<Vec<String>>,
}

impl Probe {
    async fn view(&self, session: &mut Session) -> View {
        let state = session.try_run(self.state).await.ok();
        View {
            state: (state, session.in_transaction()),
            data: session.try_run(self.data).await.ok(),
            last_id: session.try_run(self.last_id).await.ok(),
        }
    }

    async fn restore(&self, session: &mut Session, account: &Account, mode: &str) -> View {
        match session {
            Session::Postgres(_) => {
                session.run("ROLLBACK").await;
                session.run("DISCARD ALL").await;
                session.run("SET synchronous_commit = off").await;
            }
            Session::Mysql(conn) => {
                conn.reset().await.unwrap();
                session.run(&format!("USE {}", account.database)).await;
            }
        }
        session.run(mode).await;
        session.run(self.clean).await;
        self.view(session).await
    }
}

/// The first promise of `verdict` that the server broke.
fn broken(verdict: Verdict, before: &View, after: &View, saw_id: bool) -> Option<&'static str> {
    let harmless = verdict.leaves_nothing_after_transaction();
    if harmless && before.state != after.state {
        Some("leaves nothing")
    } else if verdict.access() == Access::Read && before.data != after.data {
        Some("only reads")
    } else if before.state == after.state
        && !verdict.may_generate_id()
        && before.last_id != after.last_id
    {
        Some("generates no id")
    } else if harmless && !verdict.reads_id() && saw_id {
        Some("reads no id")
    } else {
        None
    }
}

async fn verdicts_hold(kind: Kind, probe: &Probe) {
    let seeds = std::env::var("MILLPOND_CLASSING_SEEDS").map_or(1_000, |n| n.parse().unwrap());
    let (_, account, mut session) = Session::fresh(kind).await;
    for statement in probe.schema {
        session.run(statement).await;
    }
    for (round, mode) in (0..).zip(probe.modes) {
        let (mut plain, mut caught) = (0, 0);
        let mut before = probe.restore(&mut session, &account, mode).await;
        for seed in round * seeds..(round + 1) * seeds {
            let sql = generator::statement(kind, seed);
            let verdict = verdict(kind, &sql);
            let outcome = session.try_run(&sql).await;
            let after = probe.view(&mut session).await;
            let saw_id = outcome.iter().flatten().any(|value| value.contains(SECRET));
            if let Some(promise) = broken(verdict, &before, &after, saw_id) {
                panic!("seed {seed}, {mode}: {sql:?} {promise}, yet {before:?} became {after:?}");
            }
            plain += u64::from(verdict.is_plain() && outcome.is_ok());
            caught += u64::from(before.state != after.state);
            if before != after {
                before = probe.restore(&mut session, &account, mode).await;
            }
        }
        println!("{mode}: of {seeds}, {plain} were plain and ran, {caught} left state");
        assert!(
            plain > seeds / 10 && caught > seeds / 50,
            "too few to prove anything"
        );
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn postgres_does_no_more_than_the_verdict_says() {
    verdicts_hold(Kind::Postgres, &POSTGRES).await;
}

#[tokio::test]
#[ignore = "needs MySQL"]
async fn mysql_does_no_more_than_the_verdict_says() {
    verdicts_hold(Kind::Mysql, &MYSQL).await;
}

#[tokio::test]
#[ignore = "needs MySQL"]
async fn mysql_commits_implicitly_exactly_when_the_verdict_says() {
    let (_, _, mut session) = Session::fresh(Kind::Mysql).await;
    session.run("CREATE TABLE witness (n int)").await;
    for sql in [
        "CREATE TABLE a (n int)",
        "ALTER TABLE a ADD m int",
        "CREATE INDEX i ON a (n)",
        "CREATE VIEW v AS SELECT 1",
        "CREATE PROCEDURE p() BEGIN SELECT 1; END",
        "CALL p()",
        "TRUNCATE a",
        "ANALYZE TABLE a",
        "CHECK TABLE a",
        "OPTIMIZE TABLE a",
        "REPAIR TABLE a",
        "LOCK TABLES a READ",
        "EXPLAIN DELETE FROM a",
        "SHOW CREATE TABLE a",
        "RENAME TABLE a TO b",
        "/*!50000 DROP TABLE b */",
        "CREATE TEMPORARY TABLE c (n int)",
        "DROP TEMPORARY TABLE c",
        "PREPARE s FROM 'SELECT 1'",
        "DROP PREPARE s",
        "SAVEPOINT s",
        "UNLOCK TABLES",
        "SET @autocommit = 1",
        "SET autocommit = 1",
        "BEGIN",
        "START TRANSACTION",
    ] {
        session
            .run("UNLOCK TABLES; DELETE FROM witness; COMMIT")
            .await;
        session
            .run("SET autocommit = 0; INSERT INTO witness VALUES (1)")
            .await;
        session.run(sql).await;
        let kept = session
            .run("ROLLBACK; UNLOCK TABLES; SELECT n FROM witness")
            .await;
        let expected = verdict(Kind::Mysql, sql).commits_implicitly();
        assert_eq!(!kept.is_empty(), expected, "{sql}");
    }
}
