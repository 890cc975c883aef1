//! Every way to run a query on MySQL.

use std::sync::Mutex;

use millpond_core::BoxFuture;
use millpond_mysql::Pool;
use millpond_mysql::mysql_async::prelude::Queryable;
use millpond_mysql::mysql_async::{self, Conn, TxOpts};
use millpond_testkit::Kind;
use tokio::sync::Semaphore;

use crate::harness::{self, Bench, Case};
use crate::server::{
    Call, Callers, Database, Path, SIZE, Shape, each_case, figure, kept_by_a_million,
    sqlx_contenders,
};

const POINT: &str = "SELECT price FROM items WHERE id = ?";
const TABLE: &str = "SELECT price FROM items WHERE id > -1 - ?";
const UPDATE: &str = "UPDATE items SET sold = sold + 1 WHERE id = ?";
const STEPS: [&str; 3] = [POINT, UPDATE, POINT];
const TUNED: &[&str] = &["mysql_async, tuned", "sqlx, tuned"];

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

    async fn connections(&self) -> Vec<Conn> {
        let mut connections = Vec::new();
        for _ in 0..SIZE {
            connections.push(Conn::from_url(&self.driver_url).await.unwrap());
        }
        connections
    }
}

pub fn run(bench: &mut Bench) {
    let runtime = &harness::runtime();
    let _inside = runtime.enter();
    let database = runtime.block_on(Database::start(Kind::Mysql));
    each_case(bench, runtime, |case, callers, path, has_targets| {
        let to = Address::new(&database, path);
        match callers.shape {
            Shape::Transaction => transactions(case, callers, &to, has_targets),
            Shape::Text => texts(case, callers, &to),
            Shape::Raw => raw_leases(case, callers, &to, has_targets),
            _ => selects(case, callers, &to, has_targets),
        }
    });
    let callers = Callers::of_point_selects(runtime, 200);
    let to = Address::new(&database, Path::Loopback);
    figure(bench, "mysql: KiB kept after a million calls", || {
        kept_by_a_million(callers.on(to.millpond(), |pool, call| select!(call, pool)))
    });
}

fn on_drivers_pool(pool: &mysql_async::Pool, call: Call) -> BoxFuture<'_, ()> {
    select!(call, pool.get_conn().await.unwrap())
}

fn add_drivers_pool<'a>(
    case: &mut Case<'a>,
    callers: Callers<'a>,
    to: &Address,
    work: for<'p> fn(&'p mysql_async::Pool, Call) -> BoxFuture<'p, ()>,
) {
    case.contender("mysql_async", callers.on(to.drivers_pool(false), work))
        .contender(
            "mysql_async, tuned",
            callers.on(to.drivers_pool(true), work),
        );
}

fn selects<'a>(case: &mut Case<'a>, callers: Callers<'a>, to: &Address, has_targets: bool) {
    let pool = callers.on(to.millpond(), |pool, call| select!(call, pool));
    let read = callers.on(to.millpond(), |pool, call| select!(call, pool.read()));
    let lease = callers.on(to.millpond(), |pool, call| {
        select!(call, pool.acquire().await.unwrap())
    });
    let target = |ratio| has_targets.then_some(ratio);
    let has_bare = has_targets || callers.count == SIZE;
    for (ours, work) in [
        ("millpond", pool),
        ("millpond read()", read),
        ("millpond lease", lease),
    ] {
        case.contender(ours, work)
            .compare(ours, &["mysql_async", "sqlx"], target(2.))
            .compare(ours, TUNED, None);
        if has_bare {
            case.compare(ours, &["bare connections"], target(0.95));
        }
    }
    add_drivers_pool(case, callers, to, on_drivers_pool);
    add_sqlx(case, callers, &to.url, sqlx_select);
    if has_bare {
        add_bare_connections(case, callers, to);
    }
}

fn add_bare_connections<'a>(case: &mut Case<'a>, callers: Callers<'a>, to: &Address) {
    // With as many callers as connections, each caller's ids fall on one connection.
    let one_each = Callers::of_point_selects(callers.runtime, SIZE);
    let connections = async {
        let each = to.connections().await.into_iter();
        each.map(tokio::sync::Mutex::new).collect::<Vec<_>>()
    };
    let owned = one_each.on(connections, |connections, call| {
        let own = &connections[call.id as usize % SIZE];
        select!(call, own.try_lock().unwrap())
    });
    // The least that sharing can cost: a semaphore and a stack, with no deadline and no guarantee.
    let stack = async { (Semaphore::new(SIZE), Mutex::new(to.connections().await)) };
    let shared = callers.on(stack, |(turns, idle), call| {
        Box::pin(async move {
            let _turn = turns.acquire().await.unwrap();
            let mut connection = idle.lock().unwrap().pop().unwrap();
            let prices: Vec<i64> = connection.exec(POINT, (call.id,)).await.unwrap();
            call.verify(prices);
            idle.lock().unwrap().push(connection);
        })
    });
    case.contender("bare connections", owned)
        .contender("bare connections, shared", shared)
        .compare("bare connections, shared", &["bare connections"], None);
}

fn texts<'a>(case: &mut Case<'a>, callers: Callers<'a>, to: &Address) {
    let ours = callers.on(to.millpond(), |pool, call| {
        Box::pin(async move { call.verify(pool.query::<i64, _>(call.text()).await.unwrap()) })
    });
    case.contender("millpond", ours);
    add_drivers_pool(case, callers, to, |pool, call| {
        Box::pin(async move {
            let mut connection = pool.get_conn().await.unwrap();
            call.verify(connection.query::<i64, _>(call.text()).await.unwrap());
        })
    });
    add_sqlx(case, callers, &to.url, sqlx_text);
    case.compare("millpond", TUNED, None);
}

fn transactions<'a>(case: &mut Case<'a>, callers: Callers<'a>, to: &Address, has_targets: bool) {
    let closure = callers.on(to.millpond(), |pool, call| {
        Box::pin(async move {
            let done = pool.transaction(async move |tx| {
                tx.exec_drop(POINT, (call.id,)).await?;
                tx.exec_drop(UPDATE, (call.id,)).await?;
                tx.exec_drop(POINT, (call.id,)).await
            });
            done.await.unwrap();
        })
    });
    let guard = callers.on(to.millpond(), |pool, call| {
        Box::pin(async move {
            let mut tx = pool.begin().await.unwrap();
            for sql in STEPS {
                tx.exec_drop(sql, (call.id,)).await.unwrap();
            }
            tx.commit().await.unwrap();
        })
    });
    case.contender("millpond", closure)
        .contender("millpond begin()", guard);
    add_drivers_pool(case, callers, to, |pool, call| {
        Box::pin(async move {
            let mut tx = pool.start_transaction(TxOpts::default()).await.unwrap();
            for sql in STEPS {
                tx.exec_drop(sql, (call.id,)).await.unwrap();
            }
            tx.commit().await.unwrap();
        })
    });
    add_sqlx(case, callers, &to.url, sqlx_transaction);
    case.compare("millpond", TUNED, has_targets.then_some(1.))
        .compare("millpond begin()", TUNED, None);
}

/// sqlx has no reset.
fn raw_leases<'a>(case: &mut Case<'a>, callers: Callers<'a>, to: &Address, has_targets: bool) {
    let ours = callers.on(to.millpond(), |pool, call| {
        select!(call, pool.acquire().await.unwrap().raw())
    });
    case.contender("millpond", ours)
        .contender(
            "mysql_async",
            callers.on(to.drivers_pool(false), on_drivers_pool),
        )
        .compare("millpond", &["mysql_async"], has_targets.then_some(1.));
}
