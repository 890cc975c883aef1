//! Random mixes of writes give every caller what it would get if they ran one by one.

use std::panic::resume_unwind;
use std::path::Path;
use std::sync::Arc;

use fastrand::Rng;
use millpond_sqlite::rusqlite::types::Value;
use millpond_sqlite::rusqlite::{self, Connection};
use millpond_sqlite::{ErrorKind, Pool, Result};
use parking_lot::Mutex;
use tempfile::TempDir;

use crate::support::*;

const SCHEMA: &str = "
    PRAGMA journal_mode = WAL;
    CREATE TABLE parent (id INTEGER PRIMARY KEY, n INTEGER NOT NULL DEFAULT 0 UNIQUE CHECK (n < 9)) STRICT;
    CREATE TABLE child (id INTEGER PRIMARY KEY AUTOINCREMENT, n REFERENCES parent ON DELETE CASCADE);
    CREATE TABLE bound (id PRIMARY KEY, n REFERENCES parent ON UPDATE RESTRICT) WITHOUT ROWID;
    CREATE TABLE late (id INTEGER PRIMARY KEY, n REFERENCES parent DEFERRABLE INITIALLY DEFERRED);
    CREATE TABLE touchy (id UNIQUE ON CONFLICT ROLLBACK, n NOT NULL ON CONFLICT FAIL);
    CREATE TRIGGER picky AFTER INSERT ON touchy BEGIN
        SELECT CASE new.n WHEN 0 THEN raise(ROLLBACK, 'zero') WHEN 1 THEN raise(ABORT, 'one')
            WHEN 2 THEN raise(FAIL, 'two') WHEN 3 THEN raise(IGNORE) END;
    END;
    CREATE TABLE stored (write INTEGER PRIMARY KEY);
    PRAGMA foreign_keys = OFF;
    INSERT INTO late VALUES (10, 1), (11, 2), (12, 2), (13, 3), (14, 4), (15, 5);";
const TABLES: [&str; 6] = ["parent", "parent", "child", "bound", "late", "touchy"];
const CONFLICTS: [&str; 6] = [
    "",
    "OR ABORT",
    "OR FAIL",
    "OR IGNORE",
    "OR REPLACE",
    "OR ROLLBACK",
];
const ODD_STATEMENTS: [&str; 11] = [
    "SAVEPOINT s",
    "RELEASE s",
    "ROLLBACK TO s",
    "COMMIT",
    "ROLLBACK",
    "PRAGMA defer_foreign_keys = ON",
    "PRAGMA ignore_check_constraints = ON",
    "CREATE TEMP TABLE parent (id, n)",
    "CREATE UNIQUE INDEX narrow ON late (n)",
    "DROP INDEX narrow",
    "ALTER TABLE stored ADD COLUMN extra",
];
const WRITES: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    Return,
    Fail,
    Panic,
    /// Its caller gives up on it before it runs.
    Abandoned,
    /// It drops a write's future: its own, or one that has run already.
    Cancel(usize),
}

#[derive(Clone, Debug)]
struct Script {
    statements: Vec<String>,
    ignores_errors: bool,
    ending: Ending,
}

/// What a caller gets: all that its closure saw, or an error.
type Outcome = Result<Vec<String>, (ErrorKind, String)>;
type Futures = Arc<Mutex<Vec<Option<Started<Result<Vec<String>>>>>>>;

fn pick<'a>(random: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[random.usize(..choices.len())]
}

fn random_statement(random: &mut Rng) -> String {
    let (table, or) = (pick(random, &TABLES), pick(random, &CONFLICTS));
    let [a, b, c, d] = [(); 4].map(|()| match random.u8(..24) {
        0 => "NULL".into(),
        1 => "'text'".into(),
        n => (n % 10).to_string(),
    });
    match random.u8(..14) {
        0..4 => format!("INSERT {or} INTO {table} VALUES ({a}, {b})"),
        4 => format!("INSERT {or} INTO {table} VALUES ({a}, {b}), ({c}, {d})"),
        5 => format!("INSERT INTO {table} VALUES ({a}, {b}) ON CONFLICT DO UPDATE SET n = {c}"),
        6 => format!("UPDATE {or} {table} SET n = n + 1 WHERE id > {a}"),
        7 => format!("UPDATE {or} {table} SET id = {a} WHERE id = {b}"),
        8..10 => format!("DELETE FROM {table} WHERE id IN ({a}, {b})"),
        10 => format!("INSERT INTO late (n) VALUES ({a})"),
        11 => format!("INSERT INTO parent VALUES ({a}, {a})"),
        _ => pick(random, &ODD_STATEMENTS).into(),
    }
}

impl Script {
    fn random(random: &mut Rng, index: usize) -> Self {
        Self {
            statements: (0..random.usize(1..5))
                .map(|_| random_statement(random))
                .collect(),
            ignores_errors: random.bool(),
            ending: match random.u8(..20) {
                0 => Ending::Fail,
                1 => Ending::Panic,
                2 => Ending::Abandoned,
                3..5 => Ending::Cancel(index.saturating_sub(random.usize(..3))),
                _ => Ending::Return,
            },
        }
    }

    /// `execute` runs one statement.
    fn run(
        &self,
        index: usize,
        connection: &Connection,
        mut execute: impl FnMut(&str) -> rusqlite::Result<usize>,
    ) -> rusqlite::Result<Vec<String>> {
        let mut seen = vec![connection.last_insert_rowid().to_string()];
        execute(&format!("INSERT INTO stored (write) VALUES ({index})"))?;
        for statement in &self.statements {
            let result = match execute(statement) {
                Err(error) if !self.ignores_errors => return Err(error),
                result => result.map_err(|error| message(&error)),
            };
            seen.push(format!("{result:?} {}", connection.last_insert_rowid()));
            // Were it to carry on, its own error and `RolledBack` would both be right.
            if self.ending == Ending::Fail && connection.is_autocommit() {
                break;
            }
        }
        match self.ending {
            Ending::Fail => Err(rusqlite::Error::QueryReturnedNoRows),
            _ => Ok(seen),
        }
    }

    fn in_pool(
        &self,
        index: usize,
        tx: &Connection,
        futures: &Futures,
    ) -> rusqlite::Result<Vec<String>> {
        let result = self.run(index, tx, |statement| {
            tx.prepare_cached(statement)?.execute([])
        });
        match self.ending {
            // Unlike `panic!`, this prints nothing.
            Ending::Panic => resume_unwind(Box::new("scripted")),
            Ending::Cancel(victim) => drop(futures.lock()[victim].take()),
            _ => {}
        }
        result
    }

    /// The model: a transaction of its own, on a connection of its own.
    fn alone(&self, index: usize, path: &Path) -> Outcome {
        let connection = Connection::open(path).unwrap();
        let begin = "PRAGMA foreign_keys = ON; PRAGMA synchronous = OFF; BEGIN IMMEDIATE";
        connection.execute_batch(begin).unwrap();
        let mut refused = false;
        let result = self.run(index, &connection, |statement| {
            let ends_transaction = matches!(statement, "COMMIT" | "ROLLBACK");
            if connection.is_autocommit() || ends_transaction {
                refused |= !connection.is_autocommit();
                return Err(rusqlite::Error::InvalidQuery);
            }
            connection.execute(statement, [])
        });
        let database = |error| (ErrorKind::Database, message(&error));
        match result {
            _ if self.ending == Ending::Panic => Err((ErrorKind::Panic, String::new())),
            _ if refused => Err((ErrorKind::Misuse, String::new())),
            Ok(_) if connection.is_autocommit() => Err((ErrorKind::RolledBack, String::new())),
            Ok(seen) => connection
                .execute_batch("COMMIT")
                .map(|()| seen)
                .map_err(database),
            Err(error) => Err(database(error)),
        }
    }
}

/// Without the place in the SQL, which only a statement that was not cached has.
fn message(error: &rusqlite::Error) -> String {
    let text = error.to_string();
    text.split(" in ").take(1).collect()
}

fn outcome(result: Result<Vec<String>>) -> Outcome {
    result.map_err(|error| match error.kind() {
        ErrorKind::Database => (ErrorKind::Database, message(error.driver().unwrap())),
        kind => (kind, String::new()),
    })
}

fn dump(connection: &Connection) -> Vec<Vec<Value>> {
    let tables = TABLES
        .iter()
        .chain(&["stored", "sqlite_sequence", "sqlite_schema"]);
    let mut all = Vec::new();
    for table in tables {
        let mut select = connection
            .prepare(&format!("SELECT * FROM {table}"))
            .unwrap();
        let columns = select.column_count();
        let rows = select.query_map([], |row| (0..columns).map(|at| row.get(at)).collect());
        all.extend(rows.unwrap().map(Result::unwrap));
    }
    all
}

/// Returns the outcomes that were compared.
async fn compare(seed: u64) -> Vec<Outcome> {
    let folder = TempDir::new().unwrap();
    let paths = ["pool.db", "model.db"].map(|name| folder.path().join(name));
    let [real, model] = paths.each_ref().map(|path| {
        let connection = Connection::open(path).unwrap();
        connection
            .execute_batch("PRAGMA synchronous = OFF")
            .unwrap();
        connection.execute_batch(SCHEMA).unwrap();
        connection
    });
    let url = format!("sqlite:{}?synchronous=off", paths[0].display());
    let pool = Pool::open(url).await.unwrap();
    let mut random = Rng::with_seed(seed);
    let scripts: Vec<_> = (0..WRITES)
        .map(|index| Script::random(&mut random, index))
        .collect();

    let futures = Futures::default();
    let last = together(&pool, || {
        for (index, script) in scripts.iter().cloned().enumerate() {
            let (wanted, others) = (script.ending != Ending::Abandoned, Arc::clone(&futures));
            let write = start(pool.write(move |tx| script.in_pool(index, tx, &others)));
            futures.lock().push(wanted.then_some(write));
        }
        start(pool.write(|_| Ok(())))
    });
    last.await.await.unwrap();

    let futures = std::mem::take(&mut *futures.lock());
    let mut compared = Vec::new();
    for (index, (script, future)) in scripts.iter().zip(futures).enumerate() {
        let context = format!("MILLPOND_SEED={seed}, write {index}: {script:#?}");
        let marked = "SELECT count(*) FROM stored WHERE write = ?";
        let stored: bool = real
            .query_row(marked, [index as i64], |row| row.get(0))
            .unwrap();
        if let Some(future) = future {
            let got = outcome(future.await);
            assert_eq!(got, script.alone(index, &paths[1]), "{context}");
            compared.push(got);
        } else if stored {
            // Only a neighbour's cancel can have come after the commit.
            let own_doing = [Ending::Abandoned, Ending::Cancel(index)];
            assert!(!own_doing.contains(&script.ending), "{context}");
            script.alone(index, &paths[1]).expect(&context);
        }
    }
    assert_eq!(dump(&real), dump(&model), "MILLPOND_SEED={seed}");
    pool.close(AGES).await.unwrap();
    compared
}

/// `MILLPOND_SEED` repeats one seed, and `MILLPOND_SEEDS` sets how many are tried.
#[tokio::test]
async fn shared_commits_match_running_the_writes_one_by_one() {
    let number = |name| {
        std::env::var(name)
            .ok()
            .map(|text| text.parse::<u64>().expect(name))
    };
    if let Some(seed) = number("MILLPOND_SEED") {
        compare(seed).await;
        return;
    }
    let mut outcomes = String::new();
    for seed in 0..number("MILLPOND_SEEDS").unwrap_or(100) {
        outcomes += &format!("{:?}", compare(seed).await);
    }
    for kind in [
        "Ok([",
        "UNIQUE",
        "NOT NULL",
        "CHECK",
        "FOREIGN KEY",
        "cannot store TEXT",
        "\"zero\"",
        "\"two\"",
        "Panic",
        "Misuse",
        "RolledBack",
    ] {
        assert!(outcomes.contains(kind), "no write ended in {kind}");
    }
}
