//! Every way to run a query on PostgreSQL.

use std::sync::Arc;

use bb8_postgres::PostgresConnectionManager;
use deadpool_postgres::{Manager, ManagerConfig, RecyclingMethod};
use millpond_core::BoxFuture;
use millpond_postgres::Pool;
use millpond_postgres::tokio_postgres::types::Type;
use millpond_postgres::tokio_postgres::{Client, Config, NoTls, Row};
use millpond_testkit::Kind;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::harness::{self, Bench, Case};
use crate::server::{
    Call, Callers, Database, Path, ROUND, SIZE, Shape, each_case, figure, kept_by_a_million,
    sqlx_contenders,
};

const POINT: &str = "SELECT price FROM items WHERE id = $1";
const TABLE: &str = "SELECT price FROM items WHERE id > -1 - $1::int8";
const UPDATE: &str = "UPDATE items SET sold = sold + 1 WHERE id = $1";
const STEPS: [&str; 3] = [POINT, UPDATE, POINT];
const TUNED: &[&str] = &["deadpool, tuned", "sqlx, tuned"];

sqlx_contenders!(sqlx::Postgres);

/// The same select on anything with tokio-postgres's `query`.
macro_rules! select {
    ($call:ident, $on:expr) => {
        Box::pin(async move {
            let (sql, on) = ($call.sql(POINT, TABLE), $on);
            $call.verify(prices(on.query(&*sql, &[&$call.id]).await.unwrap()));
        })
    };
}

/// How every contender reaches the server.
struct Address {
    url: String,
    tls: MakeRustlsConnect,
}

impl Address {
    fn new(database: &Database, path: Path) -> Self {
        let mode = if path == Path::Tls {
            "require"
        } else {
            "disable"
        };
        let mut roots = rustls::RootCertStore::empty();
        let root = CertificateDer::from_pem_file(database.authority.root_file());
        roots.add(root.unwrap()).unwrap();
        #[expect(deprecated, reason = "every contender uses ring")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = rustls::ClientConfig::builder_with_provider(provider);
        let tls = tls.with_safe_default_protocol_versions().unwrap();
        Self {
            url: format!("{}?sslmode={mode}", database.url(path)),
            tls: MakeRustlsConnect::new(tls.with_root_certificates(roots).with_no_client_auth()),
        }
    }

    async fn millpond(&self) -> Pool {
        Pool::builder(&self.url)
            .max_size(SIZE)
            .connect()
            .await
            .unwrap()
    }

    async fn deadpool(&self, recycling_method: RecyclingMethod) -> deadpool_postgres::Pool {
        let config = ManagerConfig { recycling_method };
        let manager = Manager::from_config(self.url.parse().unwrap(), self.tls.clone(), config);
        deadpool_postgres::Pool::builder(manager)
            .max_size(SIZE)
            .build()
            .unwrap()
    }

    async fn bb8(&self) -> bb8::Pool<PostgresConnectionManager<NoTls>> {
        let manager = PostgresConnectionManager::new(self.url.parse().unwrap(), NoTls);
        bb8::Pool::builder()
            .max_size(SIZE as u32)
            .build(manager)
            .await
            .unwrap()
    }
}

pub fn run(bench: &mut Bench) {
    let runtime = &harness::runtime();
    let _inside = runtime.enter();
    let database = runtime.block_on(Database::start(Kind::Postgres));
    runtime.block_on(database.server.admin().execute("VACUUM ANALYZE items"));
    each_case(bench, runtime, |case, callers, path, has_targets| {
        let to = Address::new(&database, path);
        match callers.shape {
            Shape::Transaction => transactions(case, callers, &to, has_targets),
            Shape::Text => texts(case, callers, &to),
            Shape::Raw => raw_leases(case, callers, &to, has_targets),
            _ => selects(case, callers, &to, has_targets),
        }
    });
    let callers = Callers::of_point_selects(runtime, 100);
    let to = Address::new(&database, Path::Tls);
    bench.case("against no pool, with TLS, 100 callers", ROUND, |case| {
        let direct = async { (to.url.parse::<Config>().unwrap(), to.tls.clone()) };
        let unpooled = callers.on(direct, |(config, tls), call| {
            Box::pin(async move {
                let (client, connection) = config.connect(tls.clone()).await.unwrap();
                tokio::spawn(connection);
                select_typed(&client, call).await;
            })
        });
        // The callers never pause, so the ratio of throughputs is that of mean latencies too.
        case.contender("millpond", callers.on(to.millpond(), on_pool))
            .contender("a connection a query", unpooled)
            .compare("millpond", &["a connection a query"], Some(25.));
    });

    let callers = Callers::of_point_selects(runtime, 200);
    let to = Address::new(&database, Path::Loopback);
    figure(bench, "postgres: KiB kept after a million calls", || {
        kept_by_a_million(callers.on(to.millpond(), |pool, call| match call.id % 8 {
            0 => on_pool(pool, call),
            _ => select!(call, pool.read()),
        }))
    });
    for (name, seconds) in [("alone", 0.), ("beside a 5 s read", 5.)] {
        let name = format!("postgres: ms for the slowest of 200 callers' quick reads, {name}");
        figure(bench, &name, || slowest_neighbour(callers, &to, seconds));
    }
}

/// The slow read is the same statement as the quick ones, so the pool cannot see it coming.
fn slowest_neighbour(callers: Callers<'_>, to: &Address, seconds: f64) -> f64 {
    const SLEEP: &str = "SELECT 1 FROM pg_sleep($1)";
    let pool = callers.runtime.block_on(to.millpond());
    let mut quick = callers.on(async { pool.clone() }, |pool, _| {
        Box::pin(async move { drop(pool.read().query_one(SLEEP, &[&0_f64]).await.unwrap()) })
    });
    quick(ROUND);
    let slow = callers.runtime.spawn(async move {
        tokio::time::sleep(ROUND).await;
        pool.read().query_one(SLEEP, &[&seconds]).await.unwrap();
    });
    let slowest = quick(5 * ROUND).latencies.into_iter().max();
    callers.runtime.block_on(slow).unwrap();
    slowest.unwrap().as_secs_f64() * 1_000.
}

fn prices(rows: Vec<Row>) -> impl Iterator<Item = i64> {
    rows.into_iter().map(|row| row.get(0))
}

fn on_pool(pool: &Pool, call: Call) -> BoxFuture<'_, ()> {
    select!(call, pool)
}

/// One round trip, with nothing prepared.
async fn select_typed(client: &Client, call: Call) {
    let sql = call.sql(POINT, TABLE);
    let rows = client.query_typed(&sql, &[(&call.id, Type::INT8)]).await;
    call.verify(prices(rows.unwrap()));
}

fn typed_on_deadpool(pool: &deadpool_postgres::Pool, call: Call) -> BoxFuture<'_, ()> {
    Box::pin(async move { select_typed(&pool.get().await.unwrap(), call).await })
}

fn cached_on_deadpool(pool: &deadpool_postgres::Pool, call: Call) -> BoxFuture<'_, ()> {
    Box::pin(async move {
        let client = pool.get().await.unwrap();
        let statement = client
            .prepare_cached(&call.sql(POINT, TABLE))
            .await
            .unwrap();
        call.verify(prices(client.query(&statement, &[&call.id]).await.unwrap()));
    })
}

fn selects<'a>(case: &mut Case<'a>, callers: Callers<'a>, to: &Address, has_targets: bool) {
    let deadpool = || to.deadpool(RecyclingMethod::Fast);
    let tuned = match callers.shape {
        Shape::Fresh => typed_on_deadpool,
        _ => cached_on_deadpool,
    };
    let target = |ratio| has_targets.then_some(ratio);
    case.contender(
        "millpond read()",
        callers.on(to.millpond(), |pool, call| select!(call, pool.read())),
    )
    .contender("millpond", callers.on(to.millpond(), on_pool))
    .contender(
        "deadpool",
        callers.on(deadpool(), |pool, call| {
            select!(call, pool.get().await.unwrap())
        }),
    )
    .contender("deadpool, tuned", callers.on(deadpool(), tuned));
    add_sqlx(case, callers, &to.url, sqlx_select);
    case.compare("millpond read()", TUNED, target(2.))
        .compare("millpond", &["deadpool", "sqlx"], target(2.))
        .compare("millpond", TUNED, target(0.95));
    if callers.shape == Shape::Fresh {
        let typed = callers.on(to.millpond(), |pool, call| {
            Box::pin(async move {
                let sql = call.sql(POINT, TABLE);
                let rows = pool.query_typed(&sql, &[(&call.id, Type::INT8)]).await;
                call.verify(prices(rows.unwrap()));
            })
        });
        case.contender("millpond query_typed", typed)
            .compare("millpond query_typed", TUNED, None);
    }
    let lease = callers.on(to.millpond(), |pool, call| {
        select!(call, pool.acquire().await.unwrap())
    });
    case.contender("millpond lease", lease)
        .compare("millpond lease", &["deadpool", "sqlx"], target(2.))
        .compare("millpond lease", TUNED, target(0.95));
    if has_targets {
        let bb8 = callers.on(to.bb8(), |pool, call| {
            select!(call, pool.get().await.unwrap())
        });
        case.contender("bb8", bb8);
    }
}

/// `batch_execute` returns no rows to verify.
fn texts<'a>(case: &mut Case<'a>, callers: Callers<'a>, to: &Address) {
    let ours = callers.on(to.millpond(), |pool, call| {
        Box::pin(async move { pool.batch_execute(&call.text()).await.unwrap() })
    });
    let deadpool = callers.on(to.deadpool(RecyclingMethod::Fast), |pool, call| {
        Box::pin(async move {
            let client = pool.get().await.unwrap();
            client.batch_execute(&call.text()).await.unwrap();
        })
    });
    case.contender("millpond", ours)
        .contender("deadpool", deadpool);
    add_sqlx(case, callers, &to.url, sqlx_text);
    case.compare("millpond", &["deadpool", "sqlx", "sqlx, tuned"], None);
}

fn transactions<'a>(case: &mut Case<'a>, callers: Callers<'a>, to: &Address, has_targets: bool) {
    let ours = callers.on(to.millpond(), |pool, call| {
        Box::pin(async move {
            let done = pool.transaction(async move |tx| {
                tx.execute(POINT, &[&call.id]).await?;
                tx.execute(UPDATE, &[&call.id]).await?;
                tx.execute(POINT, &[&call.id]).await
            });
            done.await.unwrap();
        })
    });
    let deadpool = callers.on(to.deadpool(RecyclingMethod::Fast), |pool, call| {
        Box::pin(async move {
            let mut client = pool.get().await.unwrap();
            let tx = client.transaction().await.unwrap();
            for sql in STEPS {
                let statement = tx.prepare_cached(sql).await.unwrap();
                tx.execute(&statement, &[&call.id]).await.unwrap();
            }
            tx.commit().await.unwrap();
        })
    });
    let uncached = callers.on(to.deadpool(RecyclingMethod::Fast), |pool, call| {
        Box::pin(async move {
            let mut client = pool.get().await.unwrap();
            let tx = client.transaction().await.unwrap();
            for sql in STEPS {
                tx.execute(sql, &[&call.id]).await.unwrap();
            }
            tx.commit().await.unwrap();
        })
    });
    let guard = callers.on(to.millpond(), |pool, call| {
        Box::pin(async move {
            let tx = pool.begin().await.unwrap();
            for sql in STEPS {
                tx.execute(sql, &[&call.id]).await.unwrap();
            }
            tx.commit().await.unwrap();
        })
    });
    case.contender("millpond", ours)
        .contender("millpond begin()", guard)
        .contender("deadpool", uncached)
        .contender("deadpool, tuned", deadpool);
    add_sqlx(case, callers, &to.url, sqlx_transaction);
    case.compare("millpond", TUNED, has_targets.then_some(1.))
        .compare("millpond begin()", TUNED, None);
}

/// sqlx and bb8 have no reset.
fn raw_leases<'a>(case: &mut Case<'a>, callers: Callers<'a>, to: &Address, has_targets: bool) {
    let ours = callers.on(to.millpond(), |pool, call| {
        Box::pin(async move { select_typed(&pool.acquire().await.unwrap(), call).await })
    });
    let deadpool = callers.on(to.deadpool(RecyclingMethod::Clean), typed_on_deadpool);
    case.contender("millpond", ours)
        .contender("deadpool, reset on", deadpool)
        .compare(
            "millpond",
            &["deadpool, reset on"],
            has_targets.then_some(1.),
        );
}
