//! What the suites for real servers share: the server, the workloads and the callers.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use millpond_core::BoxFuture;
use millpond_testkit::{Authority, Fault, Kind, Relay, Server};
use tokio::runtime::Runtime;

use crate::callers;
use crate::harness::Round;

/// Every pool's size.
pub const SIZE: usize = 8;
pub const ROWS: i64 = 100_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    /// One row by its key.
    Point,
    /// The same, in SQL that is never repeated.
    Fresh,
    /// The same, sent as text with no parameter.
    Text,
    /// The whole table.
    Table,
    /// A select, an update and a select.
    Transaction,
    /// One row through the driver's own connection, which is then reset.
    Raw,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Path {
    Loopback,
    /// Through the relay, which adds at least 1 ms to each reply.
    Delayed,
    Tls,
}

/// The name of each case, and what it does.
#[cfg(any(feature = "mysql", feature = "postgres"))]
const CASES: &[(&str, Shape, usize, Path)] = &[
    ("point select, 1 caller", Shape::Point, 1, Path::Loopback),
    ("point select, 8 callers", Shape::Point, 8, Path::Loopback),
    (HEADLINE, Shape::Point, 200, Path::Loopback),
    (
        "point select, 5,000 callers",
        Shape::Point,
        5_000,
        Path::Loopback,
    ),
    (
        "1 ms of delay, 200 callers",
        Shape::Point,
        200,
        Path::Delayed,
    ),
    ("TLS, 200 callers", Shape::Point, 200, Path::Tls),
    (
        "never-repeated SQL, 200 callers",
        Shape::Fresh,
        200,
        Path::Loopback,
    ),
    ("SQL as text, 200 callers", Shape::Text, 200, Path::Loopback),
    ("100,000 rows, 2 callers", Shape::Table, 2, Path::Loopback),
    (
        "transaction, 200 callers",
        Shape::Transaction,
        200,
        Path::Loopback,
    ),
    (
        "raw lease and reset, 200 callers",
        Shape::Raw,
        200,
        Path::Loopback,
    ),
    (
        "transaction, 1 ms of delay, 16 callers",
        Shape::Transaction,
        16,
        Path::Delayed,
    ),
    (
        "raw lease and reset, 1 ms of delay, 16 callers",
        Shape::Raw,
        16,
        Path::Delayed,
    ),
];
const HEADLINE: &str = "point select, 200 callers";
pub const ROUND: Duration = Duration::from_millis(100);

/// Runs every case. `enter` adds the contenders, and is told whether the case has targets.
#[cfg(any(feature = "mysql", feature = "postgres"))]
pub fn each_case<'a>(
    bench: &mut crate::harness::Bench,
    runtime: &'a Runtime,
    enter: impl Fn(&mut crate::harness::Case<'a>, Callers<'a>, Path, bool),
) {
    for &(name, shape, count, path) in CASES {
        let callers = Callers {
            shape,
            ..Callers::of_point_selects(runtime, count)
        };
        bench.case(name, ROUND, |case| {
            let is_whole_use = matches!(shape, Shape::Transaction | Shape::Raw);
            let has_targets = name == HEADLINE || (is_whole_use && path == Path::Loopback);
            enter(case, callers, path, has_targets);
        });
    }
}

/// One call to make.
#[derive(Clone, Copy)]
pub struct Call {
    shape: Shape,
    pub id: i64,
}

impl Call {
    /// A select of prices with one parameter, given the dialect's select of one row and of all.
    pub fn sql(self, point: &'static str, table: &'static str) -> Cow<'static, str> {
        static ISSUED: AtomicU64 = AtomicU64::new(0);
        match self.shape {
            Shape::Table => table.into(),
            Shape::Fresh => {
                format!("{point} AND id <> -{}", 1 + ISSUED.fetch_add(1, Relaxed)).into()
            }
            _ => point.into(),
        }
    }

    pub fn text(self) -> String {
        format!("SELECT price FROM items WHERE id = {}", self.id)
    }

    /// A contender that skipped its work would show here.
    pub fn verify(self, prices: impl IntoIterator<Item = i64>) {
        let expected = match self.shape {
            Shape::Table => 3 * ROWS * (ROWS - 1) / 2,
            _ => 3 * self.id,
        };
        assert_eq!(prices.into_iter().sum::<i64>(), expected);
    }
}

/// A throwaway server with the table, which takes both plain and encrypted connections.
pub struct Database {
    pub server: Server,
    pub authority: Authority,
    relay: Relay,
}

impl Database {
    pub async fn start(kind: Kind) -> Self {
        let authority = Authority::new("benchmark");
        let identity = authority.issue("127.0.0.1", &["127.0.0.1"]);
        let server = authority.server(kind, Some(&identity)).start().await;
        let admin = server.admin();
        let table = "CREATE TABLE items (id bigint PRIMARY KEY, price bigint, sold bigint)";
        admin.execute_as_owner(table).await;
        admin.execute("INSERT INTO items VALUES (0, 0, 0)").await;
        for have in (0..=ROWS.ilog2()).map(|doublings| 1 << doublings) {
            let more = format!("SELECT id + {have}, 3 * (id + {have}), 0 FROM items");
            let insert = format!("INSERT INTO items {more} WHERE id + {have} < {ROWS}");
            admin.execute(&insert).await;
        }
        let relay = Relay::to(server.addr());
        relay.all(Fault::Delay(Duration::from_millis(1)));
        Self {
            server,
            authority,
            relay,
        }
    }

    /// A URL with no options.
    pub fn url(&self, path: Path) -> String {
        match path {
            Path::Delayed => self.server.account().url_via(self.relay.addr()),
            Path::Loopback | Path::Tls => self.server.url(),
        }
    }
}

/// Callers that each make one call after another.
#[derive(Clone, Copy)]
pub struct Callers<'a> {
    pub runtime: &'a Runtime,
    pub count: usize,
    pub shape: Shape,
}

impl<'a> Callers<'a> {
    pub fn of_point_selects(runtime: &'a Runtime, count: usize) -> Self {
        let shape = Shape::Point;
        Self {
            runtime,
            count,
            shape,
        }
    }

    /// The work of one contender: `call` on the pool that `open` gives.
    pub fn on<P: Send + Sync + 'static>(
        self,
        open: impl Future<Output = P>,
        call: for<'p> fn(&'p P, Call) -> BoxFuture<'p, ()>,
    ) -> Box<dyn FnMut(Duration) -> Round + 'a> {
        let Self {
            runtime,
            count,
            shape,
        } = self;
        let pool = Arc::new(runtime.block_on(open));
        Box::new(move |length| {
            // Callers keep to different rows, so that none waits for another's lock.
            let finish = callers::start(runtime, &pool, count, length, move |pool, turn| {
                let id = turn * 7_919 % ROWS;
                call(pool, Call { shape, id })
            });
            finish()
        })
    }
}

/// Measures and prints one figure that has no peer.
#[cfg(any(feature = "mysql", feature = "postgres"))]
pub fn figure(bench: &crate::harness::Bench, name: &str, measure: impl FnOnce() -> f64) {
    if bench.includes(name) && !bench.options.targets {
        match bench.options.json {
            true => println!(
                "{}",
                serde_json::json!({ "case": name, "value": measure() })
            ),
            false => println!("\n{name}: {:.1}", measure()),
        }
    }
}

/// The KiB that a million calls leave on the heap, once the pool is warm.
#[cfg(any(feature = "mysql", feature = "postgres"))]
pub fn kept_by_a_million(mut work: impl FnMut(Duration) -> Round) -> f64 {
    let round = Duration::from_millis(500);
    work(2 * round);
    let mut calls = 0;
    let (_, kept) = crate::memory::growth_during(|| {
        while calls < 1_000_000 {
            calls += work(round).operations;
        }
    });
    kept as f64 / 1_024.
}

/// An sqlx pool and its workloads, which are the same for both servers.
#[cfg(any(feature = "mysql", feature = "postgres"))]
macro_rules! sqlx_contenders {
    ($database:ty) => {
        type Sqlx = sqlx::Pool<$database>;

        /// Tuned, it does not ping before each loan.
        async fn open_sqlx(url: &str, tuned: bool) -> Sqlx {
            let options = sqlx::pool::PoolOptions::new().max_connections(SIZE as u32);
            options
                .test_before_acquire(!tuned)
                .connect(url)
                .await
                .unwrap()
        }

        fn add_sqlx<'a>(
            case: &mut Case<'a>,
            callers: Callers<'a>,
            url: &str,
            work: for<'p> fn(&'p Sqlx, Call) -> BoxFuture<'p, ()>,
        ) {
            case.contender("sqlx", callers.on(open_sqlx(url, false), work))
                .contender("sqlx, tuned", callers.on(open_sqlx(url, true), work));
        }

        fn sqlx_select(pool: &Sqlx, call: Call) -> BoxFuture<'_, ()> {
            Box::pin(async move {
                let query = sqlx::query_scalar(sqlx::AssertSqlSafe(call.sql(POINT, TABLE)));
                call.verify(query.bind(call.id).fetch_all(pool).await.unwrap());
            })
        }

        fn sqlx_text(pool: &Sqlx, call: Call) -> BoxFuture<'_, ()> {
            Box::pin(async move {
                let rows = sqlx::raw_sql(sqlx::AssertSqlSafe(call.text())).fetch_all(pool);
                call.verify(rows.await.unwrap().iter().map(|row| sqlx::Row::get(row, 0)));
            })
        }

        fn sqlx_transaction(pool: &Sqlx, call: Call) -> BoxFuture<'_, ()> {
            Box::pin(async move {
                let mut tx = pool.begin().await.unwrap();
                for sql in STEPS {
                    sqlx::query(sql)
                        .bind(call.id)
                        .execute(&mut *tx)
                        .await
                        .unwrap();
                }
                tx.commit().await.unwrap();
            })
        }
    };
}
#[cfg(any(feature = "mysql", feature = "postgres"))]
pub(crate) use sqlx_contenders;
