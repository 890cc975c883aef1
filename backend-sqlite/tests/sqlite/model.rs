//! Random mixes of writes give every caller what it would get if they ran one by one.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};
use std::panic::resume_unwind;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use millpond_sqlite::rusqlite::functions::FunctionFlags;
use millpond_sqlite::rusqlite::limits::Limit;
use millpond_sqlite::rusqlite::types::Value;
use millpond_sqlite::rusqlite::{self, Connection, ffi};
use millpond_sqlite::{ErrorKind, Pool, Result};
use parking_lot::Mutex;
use tempfile::TempDir;

use crate::disk::Faults;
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
const ODD_STATEMENTS: [&str; 16] = [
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
    "CREATE TABLE spare (n REFERENCES parent DEFERRABLE INITIALLY DEFERRED)",
    "INSERT INTO spare VALUES (3)",
    "DROP TABLE spare",
    "ANALYZE main",
    "PRAGMA foreign_keys = OFF",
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

/// What a closure does besides its statements.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Extra {
    None,
    Sleeps(Duration),
    SetsHook,
    SetsLimit,
    ShadowsFunction,
    LeaksStatement,
    /// It is a `write_once`.
    Once,
}

/// What the pool's setup and its disk do.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Trouble {
    None,
    DiskFills,
    WalHookFails,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    Ran(usize),
    /// SQLite has rolled back, or the disk was full.
    Rollback,
}

type Events = Arc<Mutex<Vec<Event>>>;

thread_local!(static UPDATES: Cell<usize> = const { Cell::new(0) });

#[expect(
    unsafe_code,
    reason = "only older versions of rusqlite allow it in safe code"
)]
fn count_updates(connection: &Connection) {
    extern "C" fn count(_: *mut c_void, _: c_int, _: *const c_char, _: *const c_char, _: i64) {
        UPDATES.set(UPDATES.get() + 1);
    }
    // SAFETY: the handle is open, and the callback follows no pointer.
    unsafe { ffi::sqlite3_update_hook(connection.handle(), Some(count), std::ptr::null_mut()) };
}

/// What a closure can tell of its connection. It may leave the statement running.
fn look(connection: &Connection, leaks: bool) -> rusqlite::Result<String> {
    let lower: Value = connection.query_row("SELECT lower('A')", [], |row| row.get(0))?;
    let limit = connection.limit(Limit::SQLITE_LIMIT_LIKE_PATTERN_LENGTH)?;
    let columns = connection
        .prepare_cached("SELECT * FROM stored")?
        .column_count();
    let mut statement = connection.prepare_cached("VALUES (1), (2)")?;
    let mut rows = statement.query([])?;
    let first = rows.next()?.map(|row| row.get::<_, i64>(0));
    if leaks {
        std::mem::forget(rows);
    }
    Ok(format!(
        "{lower:?} {limit} {columns} {first:?} {}",
        connection.last_insert_rowid()
    ))
}

#[derive(Clone, Debug)]
struct Script {
    extra: Extra,
    /// It adds a row to the attached file.
    audits: bool,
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
    fn random(random: &mut Rng, index: usize, has_audit: bool) -> Self {
        Self {
            extra: match random.u16(..400) {
                0 => Extra::Sleeps(Duration::from_millis(300)),
                1..8 => Extra::Sleeps(Duration::from_millis(11)),
                8..16 => Extra::SetsHook,
                16..24 => Extra::SetsLimit,
                24..32 => Extra::ShadowsFunction,
                32..40 => Extra::LeaksStatement,
                40..60 => Extra::Once,
                _ => Extra::None,
            },
            audits: has_audit && random.bool(),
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
        let (mut seen, updates) = (vec![look(connection, false)?], UPDATES.get());
        match self.extra {
            Extra::SetsHook => count_updates(connection),
            Extra::SetsLimit => {
                _ = connection.set_limit(Limit::SQLITE_LIMIT_LIKE_PATTERN_LENGTH, 9)?
            }
            Extra::ShadowsFunction => {
                connection
                    .create_scalar_function("lower", -1, FunctionFlags::default(), |_| Ok(7))?;
            }
            _ => {}
        }
        execute(&format!("INSERT INTO stored (write) VALUES ({index})"))?;
        seen.push((UPDATES.get() - updates).to_string());
        if self.audits {
            execute(&format!("INSERT INTO audit.log VALUES ({index})"))?;
        }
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
        if self.extra == Extra::LeaksStatement && !connection.is_autocommit() {
            look(connection, true)?;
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
        (futures, events): &(Futures, Events),
    ) -> rusqlite::Result<Vec<String>> {
        events.lock().push(Event::Ran(index));
        let result = self.run(index, tx, |statement| {
            let was_open = !tx.is_autocommit();
            let changed = tx.prepare_cached(statement)?.execute([]);
            events
                .lock()
                .extend((was_open && tx.is_autocommit()).then_some(Event::Rollback));
            changed
        });
        if let Extra::Sleeps(time) = self.extra {
            std::thread::sleep(time);
        }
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
        let begin = "PRAGMA foreign_keys = ON; PRAGMA synchronous = OFF;
            ATTACH ':memory:' AS audit; CREATE TABLE audit.log (write INTEGER PRIMARY KEY); BEGIN IMMEDIATE";
        connection.execute_batch(begin).unwrap();
        let mut refused = false;
        let result = self.run(index, &connection, |statement| {
            let is_refused = matches!(
                statement,
                "COMMIT" | "ROLLBACK" | "PRAGMA foreign_keys = OFF"
            );
            if connection.is_autocommit() || is_refused {
                refused |= !connection.is_autocommit();
                return Err(rusqlite::Error::InvalidQuery);
            }
            connection.execute(statement, [])
        });
        connection.flush_prepared_statement_cache();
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
async fn compare(seed: u64) -> String {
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
    let mut random = Rng::with_seed(seed);
    let troubles = [
        Trouble::None,
        Trouble::None,
        Trouble::DiskFills,
        Trouble::WalHookFails,
    ];
    let (trouble, has_audit) = (troubles[random.usize(..4)], random.bool());
    let audit = folder.path().join("audit.db");
    let log = Connection::open(&audit).unwrap();
    sql("PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL; CREATE TABLE log (write INTEGER PRIMARY KEY)")(&log)
        .unwrap();
    let mut builder = Pool::builder(format!("sqlite:{}?synchronous=off", paths[0].display()));
    if has_audit {
        let unsynced = |c: &mut Connection| c.execute_batch("PRAGMA audit.synchronous = OFF");
        builder = builder
            .after_connect(attach(&audit, "audit"))
            .after_connect(unsynced);
    }
    if trouble == Trouble::WalHookFails {
        builder = builder.after_connect(|c| {
            c.wal_hook(Some(|_: &mut _, frames| match frames % 3 {
                0 => Err(rusqlite::Error::SqliteFailure(
                    ffi::Error::new(ffi::SQLITE_FULL),
                    None,
                )),
                _ => Ok(()),
            }))
        });
    }
    let pool = builder.open().await.unwrap();
    let scripts: Vec<_> = (0..WRITES)
        .map(|index| Script::random(&mut random, index, has_audit))
        .collect();

    let (futures, events) = (Futures::default(), Events::default());
    let (place, noted) = (folder.path().canonicalize().unwrap(), Arc::clone(&events));
    let random = Mutex::new(random);
    let disk = (trouble == Trouble::DiskFills).then(|| {
        Faults::new(move |file| {
            let is_log = file.starts_with(&place) && file.to_string_lossy().ends_with("-wal");
            let is_full = is_log && random.lock().u8(..25) == 0;
            is_full
                .then(|| noted.lock().push(Event::Rollback))
                .and(Some(libc::ENOSPC))
        })
    });
    let last = together(&pool, || {
        for (index, script) in scripts.iter().cloned().enumerate() {
            let wanted = script.ending != Ending::Abandoned;
            let shared = (Arc::clone(&futures), Arc::clone(&events));
            let write = match script.extra {
                Extra::Once => start(pool.write_once(move |tx| script.in_pool(index, tx, &shared))),
                _ => start(pool.write(move |tx| script.in_pool(index, tx, &shared))),
            };
            futures.lock().push(wanted.then_some(write));
        }
        start(pool.write_once(|_| Ok(())))
    });
    last.await.await.unwrap();
    drop(disk);

    let (futures, events) = (std::mem::take(&mut *futures.lock()), events.lock().clone());
    let mut compared = String::new();
    for (index, (script, future)) in scripts.iter().zip(futures).enumerate() {
        let context = format!("MILLPOND_SEED={seed}, {trouble:?}, write {index}: {script:#?}");
        let count = |connection: &Connection, table| -> i64 {
            let marked = format!("SELECT count(*) FROM {table} WHERE write = {index}");
            connection.query_row(&marked, [], |row| row.get(0)).unwrap()
        };
        let (stored, audited) = (count(&real, "stored") == 1, count(&log, "log"));
        assert!(audited <= i64::from(stored), "{context}");

        let between_runs: Vec<_> = events.split(|&event| event == Event::Ran(index)).collect();
        let runs = between_runs.len() - 1;
        assert!(
            runs <= if script.extra == Extra::Once { 1 } else { 3 },
            "{context}"
        );
        for between in between_runs.iter().take(runs).skip(1) {
            assert!(
                between.contains(&Event::Rollback),
                "it ran again: {context}"
            );
        }
        compared += &format!("ran {runs} times, ");

        let got = match future {
            Some(future) => Some(outcome(future.await)),
            None => None,
        };
        compared += &format!("{got:?}");
        match got {
            Some(Err((ErrorKind::Database, text))) if text.contains("disk is full") => {
                assert!(trouble == Trouble::DiskFills && !stored, "{context}");
            }
            None | Some(Err((ErrorKind::OutcomeUnknown, _))) => {
                // A write that uses the temporary database is the last of its batch.
                let uses_temp = |sql: &String| sql.contains("TEMP") || sql.contains("ALTER");
                let mut later = scripts[index..]
                    .iter()
                    .flat_map(|script| &script.statements);
                let may_be_unknown = trouble == Trouble::WalHookFails
                    || trouble == Trouble::DiskFills && (has_audit || later.any(uses_temp));
                assert!(got.is_none() || may_be_unknown, "{context}");
                if stored {
                    // Only a neighbour's cancel can have come after the closure returned.
                    let own_doing = [Ending::Abandoned, Ending::Cancel(index)];
                    assert!(!own_doing.contains(&script.ending), "{context}");
                    script.alone(index, &paths[1]).expect(&context);
                }
            }
            Some(got) => {
                assert_eq!(got, script.alone(index, &paths[1]), "{context}");
                assert_eq!(
                    audited,
                    i64::from(script.audits && got.is_ok()),
                    "{context}"
                );
            }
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
        outcomes += &compare(seed).await;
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
        "OutcomeUnknown",
        "disk is full",
        "ran 2 times",
    ] {
        assert!(outcomes.contains(kind), "no write ended in {kind}");
    }
}
