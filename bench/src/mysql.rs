//! Every way to run a query on MySQL.

use std::time::Duration;

use millpond_core::BoxFuture;
use millpond_mysql::Pool;
use millpond_mysql::mysql_async::prelude::Queryable;
use millpond_mysql::mysql_async::{self, Conn, TxOpts};
use millpond_testkit::Kind;
use tokio::sync::Mutex;

use crate::harness::{self, Bench, Case};
use crate::server::{
    CASES, Call, Callers, Database, HEADLINE, Path, SIZE, Shape, figure, kept_by_a_million,
    sqlx_contenders,
};

const ROUND: Duration = Duration::from_millis(100);
const POINT: &str = "SELECT price FROM items WHERE id = ?";
const TABLE: &str = "SELECT price FROM items WHERE id > -1 - ?";
const UPDATE: &str = "UPDATE items SET sold = sold + 1 WHERE id = ?";

sqlx_contenders!(sqlx::MySql);

/// The same select on anything with mysql_async's `exec`.
macro_rules! select {
    ($call:ident, $on:expr) => {
        Box::pin(async move {
            let sql = $call.sql(POINT, TABLE);
            let prices: Vec<i64> = $on.exec(&*sql, ($call.id,)).await.unwrap();
            $call.verify(prices);
        })
    };
}

/// How every contender reaches the server: over TCP, whatever the driver would prefer.
struct Address {
    url: String,
    driver_url: String,
}

impl Address {
    fn new(database: &Database, path: Path) -> Self {
        let (mode, tls) = match path {
            Path::Tls => (
                "REQUIRED",
                "&require_ssl=true&verify_ca=false&verify_identity=false",
            ),
            _ => ("DISABLED", ""),
        };
        let url = database.url(path);
        Self {
            driver_url: format!("{url}?prefer_socket=false&pool_min={SIZE}&pool_max={SIZE}{tls}"),
            url: format!("{url}?ssl-mode={mode}"),
        }
    }

    async fn millpond(&self) -> Pool {
        Pool::builder(&self.url)
            .max_size(SIZE)
            .connect()
            .await
            .unwrap()
    }

    /// Tuned, it does not reset a returning connection.
    async fn drivers_pool(&self, tuned: bool) -> mysql_async::Pool {
        let url = format!("{}&reset_connection={}", self.driver_url, !tuned);
        mysql_async::Pool::from_url(url).unwrap()
    }

    async fn connections(&self) -> Vec<Mutex<Conn>> {
        let mut connections = Vec::new();
        for _ in 0..SIZE {
            connections.push(Mutex::new(Conn::from_url(&self.driver_url).await.unwrap()));
        }
        connections
    }
}

pub fn run(bench: &mut Bench) {
    let runtime = &harness::runtime();
    let _inside = runtime.enter();
    let database = runtime.block_on(Database::start(Kind::Mysql));
    for &(name, shape, count, path) in CASES {
        let (callers, to) = (
            Callers {
                runtime,
                count,
                shape,
            },
            Address::new(&database, path),
        );
        bench.case(name, ROUND, |case| match shape {
            Shape::Transaction => transactions(case, callers, &to),
            Shape::Raw => raw_leases(case, callers, &to),
            _ => selects(case, callers, &to, name == HEADLINE),
        });
    }
    let (count, shape) = (200, Shape::Point);
    let (callers, to) = (
        Callers {
            runtime,
            count,
            shape,
        },
        Address::new(&database, Path::Loopback),
    );
    figure(bench, "mysql: KiB kept after a million calls", || {
        kept_by_a_million(callers.on(to.millpond(), |pool, call| select!(call, pool)))
    });
}

fn on_drivers_pool(pool: &mysql_async::Pool, call: Call) -> BoxFuture<'_, ()> {
    select!(call, pool.get_conn().await.unwrap())
}

fn selects<'a>(case: &mut Case<'a>, callers: Callers<'a>, to: &Address, is_headline: bool) {
    let defaults = &["mysql_async", "sqlx"];
    case.contender(
        "millpond",
        callers.on(to.millpond(), |pool, call| select!(call, pool)),
    )
    .contender(
        "mysql_async",
        callers.on(to.drivers_pool(false), on_drivers_pool),
    )
    .contender(
        "mysql_async, tuned",
        callers.on(to.drivers_pool(true), on_drivers_pool),
    )
    .contender("sqlx", callers.on(open_sqlx(&to.url, false), sqlx_select))
    .contender(
        "sqlx, tuned",
        callers.on(open_sqlx(&to.url, true), sqlx_select),
    )
    .compare("millpond", defaults, is_headline.then_some(2.))
    .compare("millpond", &["mysql_async, tuned", "sqlx, tuned"], None);
    if is_headline || callers.count == SIZE {
        // With as many callers as connections, each caller's ids fall on one connection.
        let one_each = Callers {
            count: SIZE,
            ..callers
        };
        let bare = one_each.on(to.connections(), |connections, call| {
            select!(
                call,
                connections[call.id as usize % SIZE].try_lock().unwrap()
            )
        });
        case.contender("bare connections", bare).compare(
            "millpond",
            &["bare connections"],
            is_headline.then_some(0.95),
        );
    }
    if !is_headline {
        return;
    }
    let read = callers.on(to.millpond(), |pool, call| select!(call, pool.read()));
    let lease = callers.on(to.millpond(), |pool, call| {
        select!(call, pool.acquire().await.unwrap())
    });
    case.contender("millpond read()", read)
        .contender("millpond lease", lease);
    for ours in ["millpond read()", "millpond lease"] {
        case.compare(ours, defaults, Some(2.))
            .compare(ours, &["bare connections"], Some(0.95));
    }
}

fn transactions<'a>(case: &mut Case<'a>, callers: Callers<'a>, to: &Address) {
    let ours = callers.on(to.millpond(), |pool, call| {
        Box::pin(async move {
            let done = pool.transaction(async move |tx| {
                tx.exec_drop(POINT, (call.id,)).await?;
                tx.exec_drop(UPDATE, (call.id,)).await?;
                tx.exec_drop(POINT, (call.id,)).await
            });
            done.await.unwrap();
        })
    });
    let drivers = callers.on(to.drivers_pool(true), |pool, call| {
        Box::pin(async move {
            let mut tx = pool.start_transaction(TxOpts::default()).await.unwrap();
            for sql in [POINT, UPDATE, POINT] {
                tx.exec_drop(sql, (call.id,)).await.unwrap();
            }
            tx.commit().await.unwrap();
        })
    });
    case.contender("millpond", ours)
        .contender("mysql_async, tuned", drivers)
        .contender(
            "sqlx, tuned",
            callers.on(open_sqlx(&to.url, true), sqlx_transaction),
        )
        .compare("millpond", &["mysql_async, tuned", "sqlx, tuned"], Some(1.));
}

/// sqlx has no reset.
fn raw_leases<'a>(case: &mut Case<'a>, callers: Callers<'a>, to: &Address) {
    let ours = callers.on(to.millpond(), |pool, call| {
        select!(call, pool.acquire().await.unwrap().raw())
    });
    case.contender("millpond", ours)
        .contender(
            "mysql_async",
            callers.on(to.drivers_pool(false), on_drivers_pool),
        )
        .compare("millpond", &["mysql_async"], Some(1.));
}
