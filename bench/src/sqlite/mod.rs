//! Reads and durable writes on a SQLite file in the temporary folder.

mod pools;
mod tenants;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use millpond_sqlite::rusqlite::Connection;
use tempfile::TempDir;
use tokio::runtime::Runtime;

use self::pools::{Deadpool, Millpond, Pool, R2d2, Sqlx, insert, select};
use crate::callers;
use crate::harness::{self, Bench, Case, Round};

const ROUND: Duration = Duration::from_millis(200);
const SIZE: usize = 10;
const ROWS: i64 = 10_000;
const HISTORY: usize = 100_000;
const POINT: &str = "SELECT price FROM items WHERE id = ?";
const RANGE: &str = "SELECT coalesce(sum(price), 0) FROM items WHERE id BETWEEN ?1 AND ?1 + 2000";
const JOIN: &str = "SELECT max(a.id, count(*), sum(b.price), coalesce(sum(c.price + e.n), 0)) \
                    FROM items a JOIN items b ON b.id BETWEEN a.id AND a.id + 3 \
                    LEFT JOIN items c ON c.id = b.price LEFT JOIN events e ON e.id = c.id \
                    WHERE a.id = ? AND a.price IN (SELECT price FROM items WHERE id = a.id) \
                    GROUP BY a.id ORDER BY 1 DESC LIMIT 1";
const SLOW: &str = "WITH RECURSIVE up(n) AS (SELECT ? UNION ALL SELECT n + 1 FROM up LIMIT 100000) \
                    SELECT max(n) FROM up";

#[derive(Clone, Copy)]
enum Call {
    Read(&'static str),
    /// A point read in SQL that is never repeated.
    Fresh,
    /// Every row of the long table.
    Table,
    Stream,
    /// A read that is prepared each time.
    Unprepared(&'static str),
    Write,
    WriteOnce,
    WriteOnLease,
}

/// So many tasks that each repeat a call.
#[derive(Clone, Copy)]
struct Tasks(usize, Call);

/// The tasks that are measured, and those that run beside them.
type Load = (Tasks, Tasks);

pub fn run(bench: &mut Bench) {
    let runtime = &harness::runtime();
    let [point, range, slow] = [POINT, RANGE, SLOW].map(|sql| move |n| Tasks(n, Call::Read(sql)));
    let alone = |count, call| (Tasks(count, call), Tasks(0, call));
    let (only, unprepared) = (|Tasks(count, call)| alone(count, call), Call::Unprepared);
    for (name, load, target) in [
        ("point read, 64 tasks", only(point(64)), Some(3.)),
        ("point read, 1 task", only(point(1)), Some(2.)),
        ("point read, 8 tasks", only(point(8)), Some(2.)),
        ("point read, 200 tasks", only(point(200)), None),
        ("point read, 5,000 tasks", only(point(5_000)), None),
        ("never-repeated SQL, 64 tasks", alone(64, Call::Fresh), None),
        (
            "unprepared point read, 64 tasks",
            alone(64, unprepared(POINT)),
            None,
        ),
        (
            "unprepared join, 64 tasks",
            alone(64, unprepared(JOIN)),
            None,
        ),
        ("100,000 rows, 2 tasks", alone(2, Call::Table), None),
        (
            "stream of 100,000 rows, 1 task",
            alone(1, Call::Stream),
            None,
        ),
        (
            "point read, 60 tasks beside 4 slow ones",
            (point(60), slow(4)),
            None,
        ),
        (
            "slow read, 4 tasks beside 60 quick ones",
            (slow(4), point(60)),
            None,
        ),
        (
            "point read, 1 task beside 1 slow one",
            (point(1), slow(1)),
            None,
        ),
        (
            "range read of 2,000 rows, 64 tasks",
            only(range(64)),
            Some(1.),
        ),
        ("durable write, 64 tasks", alone(64, Call::Write), Some(30.)),
        ("durable write, 1 task", alone(1, Call::Write), Some(1.)),
        ("write_once, 1 task", alone(1, Call::WriteOnce), Some(1.)),
        (
            "write on a lease, 1 task",
            alone(1, Call::WriteOnLease),
            None,
        ),
    ] {
        // deadpool-sqlite can be dropped only inside a runtime.
        let _inside = runtime.enter();
        bench.case(name, ROUND, |case| {
            // With more than one connection, the peers' writers would sleep on each other's locks.
            let writes = matches!(load.0.1, Call::Write | Call::WriteOnce | Call::WriteOnLease);
            let size = if writes { 1 } else { SIZE };
            // Four is deadpool's default size on two cores.
            case.contender("millpond", on_tasks::<Millpond>(runtime, SIZE, load))
                .contender("deadpool-sqlite", on_tasks::<Deadpool>(runtime, size, load))
                .contender(
                    "deadpool-sqlite, 4",
                    on_tasks::<Deadpool>(runtime, size.min(4), load),
                )
                .contender("sqlx", on_tasks::<Sqlx>(runtime, size, load))
                .contender("r2d2", on_tasks::<R2d2>(runtime, size, load))
                .compare(
                    "millpond",
                    &["deadpool-sqlite", "deadpool-sqlite, 4", "sqlx", "r2d2"],
                    target,
                );
        });
    }
    bench.case("point read, blocking", ROUND, |case| {
        blocking(runtime, case)
    });
    bench.case("durable write, blocking", ROUND, |case| {
        write_blocking(runtime, case)
    });
    tenants::run(bench, runtime);
}

fn blocking(runtime: &Runtime, case: &mut Case<'_>) {
    let ours = on_this_thread(|path| {
        let pool = Millpond::open_blocking(path).unwrap();
        move |id| {
            assert_eq!(
                pool.read_blocking(|c| select(c, POINT, id)).unwrap(),
                3 * id
            )
        }
    });
    let bare = on_this_thread(|path| {
        let connection = Connection::open(path).unwrap();
        move |id| assert_eq!(select(&connection, POINT, id), Ok(3 * id))
    });
    // What `read` promises: one snapshot, however many statements the closure runs.
    let snapshot = on_this_thread(|path| {
        let connection = Connection::open(path).unwrap();
        move |id| {
            let run = |sql| connection.prepare_cached(sql).unwrap().execute([]).unwrap();
            run("BEGIN");
            assert_eq!(select(&connection, POINT, id), Ok(3 * id));
            run("COMMIT");
        }
    });
    let r2d2 = on_this_thread(|path| {
        let pool = runtime.block_on(<R2d2 as Pool>::open(path, SIZE));
        move |id| assert_eq!(select(&pool.get().unwrap(), POINT, id), Ok(3 * id))
    });
    case.contender("millpond", ours)
        .contender("rusqlite", bare)
        .contender("rusqlite, in BEGIN", snapshot)
        .contender("r2d2", r2d2)
        .compare("millpond", &["rusqlite"], Some(0.9))
        .compare("millpond", &["rusqlite, in BEGIN"], None)
        .compare("millpond", &["r2d2"], None);
}

fn write_blocking(runtime: &Runtime, case: &mut Case<'_>) {
    let ours = on_this_thread(|path| {
        let pool = Millpond::open_blocking(path).unwrap();
        move |id| pool.write_blocking(move |tx| insert(tx, id)).unwrap()
    });
    let r2d2 = on_this_thread(|path| {
        let pool = runtime.block_on(<R2d2 as Pool>::open(path, 1));
        move |id| insert(&pool.get().unwrap(), id).unwrap()
    });
    case.contender("millpond", ours)
        .contender("r2d2", r2d2)
        .compare("millpond", &["r2d2"], None);
}

/// Each contender gets a file of its own.
fn database() -> (TempDir, PathBuf) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("bench.db");
    let schema = format!(
        "PRAGMA journal_mode = WAL;
         CREATE TABLE events (id INTEGER PRIMARY KEY, n);
         CREATE TABLE items (id INTEGER PRIMARY KEY, price);
         WITH RECURSIVE up(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM up LIMIT {ROWS})
         INSERT INTO items SELECT n, 3 * n FROM up;
         CREATE TABLE history AS SELECT a.id AS n FROM items a, items b LIMIT {HISTORY};"
    );
    Connection::open(&path)
        .unwrap()
        .execute_batch(&schema)
        .unwrap();
    (folder, path)
}

fn id_for(turn: i64) -> i64 {
    turn * 7919 % ROWS
}

fn on_tasks<P: Pool>(
    runtime: &Runtime,
    size: usize,
    (measured, beside): Load,
) -> impl FnMut(Duration) -> Round {
    let (folder, path) = database();
    let pool = Arc::new(runtime.block_on(P::open(&path, size)));
    move |length| {
        let _kept = &folder;
        let start = |Tasks(count, call)| {
            callers::start(runtime, &pool, count, length, move |pool, turn| {
                Box::pin(make(pool, call, id_for(turn)))
            })
        };
        let finish_beside = start(beside);
        let round = start(measured)();
        finish_beside();
        round
    }
}

async fn make(pool: &impl Pool, call: Call, id: i64) {
    static ISSUED: AtomicU64 = AtomicU64::new(1);
    match call {
        Call::Read(sql) => assert!(pool.select(sql.into(), id).await >= id),
        Call::Fresh => {
            let sql = format!("{POINT} AND id <> -{}", ISSUED.fetch_add(1, Relaxed));
            assert_eq!(pool.select(sql.into(), id).await, 3 * id);
        }
        Call::Table => assert_eq!(pool.select_all().await.len(), HISTORY),
        Call::Stream => assert_eq!(pool.stream_all().await, HISTORY),
        Call::Unprepared(sql) => assert!(pool.select_unprepared(sql, id).await >= id),
        Call::Write => pool.insert(id).await,
        Call::WriteOnce => pool.insert_once(id).await,
        Call::WriteOnLease => pool.insert_on_lease(id).await,
    }
}

fn on_this_thread<R: FnMut(i64) + 'static>(
    open: impl FnOnce(&Path) -> R,
) -> Box<dyn FnMut(Duration) -> Round> {
    const BETWEEN_CLOCK_READS: usize = 100;
    let (folder, path) = database();
    let mut call = open(&path);
    Box::new(move |length| {
        let _kept = &folder;
        let (began, mut round, mut ids) = (Instant::now(), Round::default(), (0..).map(id_for));
        while round.elapsed < length {
            ids.by_ref().take(BETWEEN_CLOCK_READS).for_each(&mut call);
            round.operations += BETWEEN_CLOCK_READS as u64;
            round.elapsed = began.elapsed();
        }
        round
    })
}
