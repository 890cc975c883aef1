//! Nothing that one caller leaves on a connection reaches the next.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{mem, ptr};

use millpond_sqlite::ErrorKind;
use millpond_sqlite::rusqlite::config::DbConfig;
use millpond_sqlite::rusqlite::functions::FunctionFlags;
use millpond_sqlite::rusqlite::limits::Limit;
use millpond_sqlite::rusqlite::trace::{TraceEvent, TraceEventCodes};
use millpond_sqlite::rusqlite::{self, Connection, ffi};

use crate::support::*;

const STATE: &str = "SELECT format('%d %d %d %d %d %d %d', \
    (SELECT count(*) FROM temp.sqlite_schema), \
    (SELECT count(*) FROM pragma_database_list WHERE name = 'other'), \
    cache_size, defer_foreign_keys, foreign_keys, 'a' LIKE 'A', last_insert_rowid()) \
    FROM pragma_cache_size, pragma_defer_foreign_keys, pragma_foreign_keys";

type Mess = fn(&Connection) -> rusqlite::Result<()>;

/// What a reader can leave behind. The writer can leave `WRITERS_MESSES` too.
const MESSES: [Mess; 6] = [
    |c| c.execute_batch("PRAGMA cache_size = 7"),
    |c| c.execute_batch("PRAGMA case_sensitive_like = ON"),
    |c| c.execute_batch("PRAGMA defer_foreign_keys = ON"),
    |c| c.execute_batch("ATTACH ':memory:' AS other"),
    |c| c.execute("ATTACH ? AS other", [":memory:"]).map(drop),
    |c| {
        c.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_FKEY, false)
            .map(drop)
    },
];
const WRITERS_MESSES: [Mess; 4] = [
    |c| c.execute_batch("CREATE TEMP TABLE scratch (n)"),
    |c| c.execute_batch("CREATE VIEW temp.t AS SELECT 1"),
    |c| c.execute_batch("CREATE TEMP TRIGGER spy AFTER INSERT ON t BEGIN SELECT 1; END"),
    |c| c.execute_batch("INSERT INTO t VALUES (NULL)"),
];

#[tokio::test]
async fn session_state_ends_with_its_closure_or_lease() {
    let db = Db::with(|builder| builder.max_size(1)).await;
    let state = value::<String>(STATE);
    let fresh = db.read(state.clone()).await.unwrap();
    let messy = |mess: Mess| move |c: &Connection| mess(c).and_then(|()| value::<String>(STATE)(c));
    for mess in MESSES {
        assert_ne!(db.read(messy(mess)).await.unwrap(), fresh);
        assert_eq!(db.read(state.clone()).await.unwrap(), fresh);
    }
    for mess in MESSES.into_iter().chain(WRITERS_MESSES) {
        for neighbours in 0..2 {
            let (before, during, after) = together(&db, || {
                let before = (0..neighbours).map(|_| start(db.write(state.clone())));
                let before: Vec<_> = before.collect();
                (
                    before,
                    start(db.write(messy(mess))),
                    start(db.write(state.clone())),
                )
            })
            .await;
            assert_ne!(during.await.unwrap(), fresh);
            for neighbour in before.into_iter().chain([after]) {
                assert_eq!(neighbour.await.unwrap(), fresh);
            }
        }
        let mut lease = db.acquire().await.unwrap();
        lease.run(move |c| mess(c)).await.unwrap();
        drop(lease);
        assert_eq!(db.write(state.clone()).await.unwrap(), fresh);
    }
}

/// Counts the calls of the callbacks in `ADDITIONS`.
static CALLS: AtomicUsize = AtomicUsize::new(0);

fn was_called(connection: &Connection, statement: &str) -> bool {
    let before = CALLS.load(Ordering::Relaxed);
    let _ = connection.execute_batch(statement);
    CALLS.load(Ordering::Relaxed) > before
}

/// rusqlite 0.40 lets a closure do this in safe code.
#[expect(unsafe_code, reason = "later versions ask for `&mut Connection`")]
fn trace(connection: &Connection) {
    extern "C" fn count(_: c_uint, _: *mut c_void, _: *mut c_void, _: *mut c_void) -> c_int {
        CALLS.fetch_add(1, Ordering::Relaxed);
        0
    }
    let event = ffi::SQLITE_TRACE_STMT;
    // SAFETY: the handle is open, and the callback follows no pointer.
    unsafe { ffi::sqlite3_trace_v2(connection.handle(), event, Some(count), ptr::null_mut()) };
}

type Shows = fn(&Connection) -> bool;

/// What is added without a statement, and how it shows.
const ADDITIONS: [(Mess, Shows); 10] = [
    (
        |c| c.create_scalar_function("one", 0, FunctionFlags::default(), |_| Ok(1)),
        |c| c.prepare("SELECT one()").is_ok(),
    ),
    (
        |c| c.create_scalar_function("abs", 1, FunctionFlags::default(), |_| Ok(7)),
        |c| value("SELECT abs(1)")(c) == Ok(7),
    ),
    (
        |c| c.create_scalar_function("abs", -1, FunctionFlags::default(), |_| Ok(7)),
        |c| value("SELECT abs(1)")(c) == Ok(7),
    ),
    (
        |c| c.create_collation("backwards", |a, b| b.cmp(a)),
        |c| c.prepare("SELECT 'a' < 'b' COLLATE backwards").is_ok(),
    ),
    (
        |c| c.collation_needed(|_, _| Ok(_ = CALLS.fetch_add(1, Ordering::Relaxed))),
        |c| was_called(c, "SELECT 'a' < 'b' COLLATE unknown"),
    ),
    (
        |c| c.create_scalar_function("max", 2, FunctionFlags::default(), |_| Ok(7)),
        |c| value("SELECT max(1, 2)")(c) == Ok(7),
    ),
    (
        |c| c.create_collation("nocase", |a, b| b.cmp(a)),
        |c| value("SELECT 'a' > 'b' COLLATE nocase")(c) == Ok(true),
    ),
    (
        |c| {
            trace(c);
            Ok(())
        },
        |c| was_called(c, "SELECT 1"),
    ),
    (
        |c| c.set_limit(Limit::SQLITE_LIMIT_COLUMN, 5).map(drop),
        |c| c.prepare("SELECT 1, 2, 3, 4, 5, 6").is_err(),
    ),
    (
        |c| c.set_limit(Limit::SQLITE_LIMIT_WORKER_THREADS, 2).map(drop),
        |c| c.limit(Limit::SQLITE_LIMIT_WORKER_THREADS) == Ok(2),
    ),
];

#[tokio::test]
async fn what_a_closure_adds_without_a_statement_ends_with_it() {
    let db = Db::with(|builder| builder.max_size(1)).await;
    for (n, (add, shows)) in ADDITIONS.into_iter().enumerate() {
        let look = move |c: &Connection| Ok(shows(c));
        assert!(db.read(move |c| add(c).and(look(c))).await.unwrap(), "{n}");
        assert!(!db.read(look).await.unwrap(), "{n}");
        db.read(add).await.unwrap();
        assert!(!db.read(look).await.unwrap(), "{n}");
        let add = db.joining(add).await;
        let queue = || (start(db.write(look)), start(add), start(db.write(look)));
        let (before, added, after) = together(&db, queue).await;
        added.await.unwrap();
        assert!(!before.await.unwrap() && !after.await.unwrap(), "{n}");
    }
}

#[tokio::test]
async fn the_callbacks_of_after_connect_stay() {
    static SEEN: [AtomicUsize; 3] = [const { AtomicUsize::new(0) }; 3];
    fn see(which: usize) {
        SEEN[which].fetch_add(1, Ordering::SeqCst);
    }
    let setup = |c: &mut Connection| {
        c.update_hook(Some(|_, _: &str, _: &str, _| see(0)))?;
        c.wal_hook(Some(|_: &mut _, _| Ok(()).inspect(|()| see(1))))?;
        c.trace_v2(
            TraceEventCodes::SQLITE_TRACE_ROW,
            Some(|_: TraceEvent<'_>| see(2)),
        )?;
        c.collation_needed(|c, name| c.create_collation(name, |a, b| b.cmp(a)))
    };
    let db = Db::with(|builder| builder.after_connect(setup)).await;
    for n in 0..6 {
        let before = SEEN.each_ref().map(|seen| seen.load(Ordering::SeqCst));
        db.write(insert(n)).await.unwrap();
        db.read(rows).await.unwrap();
        assert!(
            SEEN.iter()
                .zip(before)
                .all(|(seen, before)| seen.load(Ordering::SeqCst) > before)
        );
        if n % 2 == 1 {
            db.write(sql("SELECT 'a' < 'b' COLLATE any")).await.unwrap();
        }
    }
}

#[tokio::test]
async fn no_neighbour_inherits_a_cached_statement_that_is_running() {
    let first = |leaks: bool| {
        move |c: &Connection| {
            let mut statement = c.prepare_cached("VALUES (1), (2), (3)")?;
            let mut rows = statement.query([])?;
            let first = rows.next()?.map(|row| row.get::<_, i64>(0)).transpose();
            if leaks {
                mem::forget(rows);
            }
            first
        }
    };
    let db = Db::with(|builder| builder.max_size(1)).await;
    let calls = |n: usize| {
        [
            start(db.read(first(n % 7 == 3))),
            start(db.write(first(n % 7 == 3))),
        ]
    };
    for call in together(&db, || (0..50).flat_map(calls).collect::<Vec<_>>()).await {
        assert_eq!(call.await.unwrap(), Some(1));
    }
}

#[tokio::test]
async fn ordinary_work_costs_no_reset() {
    let opened = Arc::new(AtomicUsize::new(0));
    let counter = opened.clone();
    let db = Db::with(|builder| {
        builder.max_size(1).after_connect(move |_| {
            counter.fetch_add(1, Ordering::Relaxed);
            Ok(())
        })
    })
    .await;
    let search = "CREATE VIRTUAL TABLE words USING fts5(w); INSERT INTO words VALUES ('pond');
        CREATE VIRTUAL TABLE old_words USING fts4(w);
        CREATE VIRTUAL TABLE places USING rtree(id, west, east)";
    db.outsider().execute_batch(search).unwrap();
    let before = opened.load(Ordering::Relaxed);
    for statement in [
        "SELECT * FROM words('pond')",
        "PRAGMA table_info(t); PRAGMA foreign_keys",
        "SELECT * FROM json_each('[1]'), json_tree('[1]'), jsonb_each('[1]')",
        "SELECT * FROM pragma_table_info('t')",
        "SELECT * FROM dbstat",
        "SELECT * FROM old_words, places",
        "PRAGMA integrity_check; PRAGMA foreign_key_check",
        "SAVEPOINT mine; SELECT * FROM t ORDER BY -n; RELEASE mine",
    ] {
        db.read(sql(statement)).await.unwrap();
        db.write(sql(statement)).await.unwrap();
    }
    let duplicate = db.write(sql("INSERT INTO t VALUES (1), (1)")).await;
    fails(duplicate, ErrorKind::Database, "UNIQUE");
    db.write(sql(
        "INSERT INTO words VALUES ('mill'); INSERT INTO places VALUES (1, 2, 3)",
    ))
    .await
    .unwrap();
    assert_eq!(opened.load(Ordering::Relaxed), before);
}

#[tokio::test]
async fn a_transaction_left_on_a_lease_is_rolled_back_at_once() {
    let db = Db::new().await;
    for (n, last) in [(1, "SELECT 1"), (2, "SELECT * FROM missing")] {
        let mut lease = db.acquire().await.unwrap();
        let begin = sql("BEGIN; INSERT INTO t VALUES (99)");
        lease.run(move |c| begin(c)).await.unwrap();
        let ended = lease.run(|c| c.execute_batch(last)).await;
        assert_eq!(ended.is_ok(), n == 1);
        drop(lease);
        // An outsider gets the lock without the pool being asked for anything.
        db.outsider()
            .execute_batch("BEGIN IMMEDIATE; COMMIT")
            .unwrap();
        db.write(insert(n)).await.unwrap();
    }
    assert_eq!(db.stored(), [1, 2]);
}

#[tokio::test]
async fn a_lease_keeps_its_session_and_may_do_what_a_write_cannot() {
    let db = Db::new().await;
    let mut lease = db.acquire().await.unwrap();
    for statement in ["BEGIN", "INSERT INTO t VALUES (1)", "COMMIT", "VACUUM"] {
        lease.run(|c| c.execute_batch(statement)).await.unwrap();
    }
    fails(db.try_acquire().await, ErrorKind::Busy, "taken");
    assert_eq!(db.read(rows).await.unwrap(), [1]);
}

#[tokio::test]
async fn a_leaked_statement_keeps_no_snapshot_and_no_lock() {
    let db = Db::with(|builder| builder.max_size(1)).await;
    db.write(sql("INSERT INTO t VALUES (1), (2)"))
        .await
        .unwrap();
    let leak = |text: &'static str| {
        move |c: &Connection| {
            let mut statement = c.prepare(text)?;
            let mut rows = statement.query([])?;
            rows.next()?;
            mem::forget(rows);
            mem::forget(statement);
            Ok(())
        }
    };
    db.read(leak("SELECT n FROM t")).await.unwrap();
    db.write(leak("SELECT n FROM t")).await.unwrap();
    let unfinished = db
        .write(leak("INSERT INTO t VALUES (8), (9) RETURNING n"))
        .await;
    fails(unfinished, ErrorKind::Database, "in progress");
    insert(3)(&db.outsider()).unwrap();
    db.write(insert(4)).await.unwrap();
    assert_eq!(db.read(rows).await.unwrap(), [1, 2, 3, 4]);
}

#[tokio::test]
async fn a_panic_is_rolled_back_and_reaches_the_caller() {
    let db = Db::with(|builder| builder.max_size(1)).await;
    let boom =
        |c: &Connection| -> rusqlite::Result<()> { panic!("boom at {:?}", insert(1)(c).is_ok()) };
    fails(db.read(boom).await, ErrorKind::Panic, "boom at false");
    fails(db.write(boom).await, ErrorKind::Panic, "boom at true");
    let mut lease = db.acquire().await.unwrap();
    lease.run(|c| c.execute_batch("BEGIN")).await.unwrap();
    fails(
        lease.run(move |c| boom(c)).await,
        ErrorKind::Panic,
        "boom at true",
    );
    let alone = lease.run(|c| insert(2)(c)).await;
    fails(alone, ErrorKind::Misuse, "earlier closure");
    drop(lease);
    db.write(insert(3)).await.unwrap();
    assert_eq!(db.read(rows).await.unwrap(), [3]);
}

#[tokio::test]
async fn a_discarded_or_detached_writer_is_replaced() {
    let db = Db::new().await;
    db.acquire().await.unwrap().discard();
    let own = db.acquire().await.unwrap().detach().await.unwrap();
    own.execute_batch("BEGIN; INSERT INTO t VALUES (1); COMMIT")
        .unwrap();
    db.write(insert(2)).await.unwrap();
    assert_eq!(db.stored(), [1, 2]);
    let closed = db.stats().totals.closed;
    assert_eq!((closed.discarded, closed.detached), (1, 1));
}
