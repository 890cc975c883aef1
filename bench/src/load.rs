//! A read-mostly service on MySQL, with and without the pool, as the server sees it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use millpond_mysql::Pool;
use millpond_mysql::mysql_async::prelude::Queryable;
use millpond_mysql::mysql_async::{self, Conn};
use millpond_testkit::Kind;
use serde_json::json;

use crate::harness::{self, Bench, Round};
use crate::server::{Callers, Database, Path};

const ROUND: Duration = Duration::from_millis(750);
const SELECT: &str = "SELECT price FROM items WHERE id = ?";
const UPDATE: &str = "UPDATE items SET sold = sold + 1 WHERE id = ?";
static FAILURES: AtomicU64 = AtomicU64::new(0);

/// One call in ten writes.
fn statement(id: i64) -> &'static str {
    if id / 200 % 10 == 0 { UPDATE } else { SELECT }
}

pub fn run(bench: &mut Bench) {
    let runtime = &harness::runtime();
    let _inside = runtime.enter();
    let database = runtime.block_on(Database::start(Kind::Mysql));
    let url = database.url(Path::Loopback);

    let most_sessions = Arc::new(AtomicUsize::new(0));
    let (admin, most) = (database.server.admin(), Arc::clone(&most_sessions));
    let sampler = runtime.spawn(async move {
        loop {
            most.fetch_max(admin.sessions().await.len(), Relaxed);
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    });
    let rounds = if bench.options.quick { 1 } else { 5 };
    let measure = |name, count, mut work: Box<dyn FnMut(Duration) -> Round + '_>| {
        work(ROUND);
        most_sessions.store(0, Relaxed);
        let rounds = (0..rounds).map(|_| Figures::of(work(ROUND))).collect();
        print(bench, name, count, rounds, most_sessions.load(Relaxed));
    };
    for count in [50, 200] {
        let callers = Callers::of_point_selects(runtime, count);
        let builder = Pool::builder(format!("{url}?ssl-mode=DISABLED"));
        let pool = async { builder.min_size(20).max_size(50).connect().await.unwrap() };
        let pooled = callers.on(pool, |pool, call| {
            Box::pin(async move {
                let done = pool.exec_drop(statement(call.id), (call.id,)).await;
                FAILURES.fetch_add(done.is_err().into(), Relaxed);
            })
        });
        measure("pooled", count, pooled);
        // Its tail is what the server and the scheduler give any pool.
        let options = "prefer_socket=false&pool_min=20&pool_max=50&reset_connection=false";
        let drivers = async { mysql_async::Pool::from_url(format!("{url}?{options}")).unwrap() };
        let peer = callers.on(drivers, |pool, call| {
            Box::pin(async move {
                let mut connection = pool.get_conn().await.unwrap();
                let done = connection.exec_drop(statement(call.id), (call.id,)).await;
                FAILURES.fetch_add(done.is_err().into(), Relaxed);
            })
        });
        measure("mysql_async, tuned", count, peer);
        let unpooled = callers.on(
            async { format!("{url}?prefer_socket=false") },
            |url, call| {
                Box::pin(async move {
                    let done = async {
                        let mut connection = Conn::from_url(url).await?;
                        connection.exec_drop(statement(call.id), (call.id,)).await?;
                        connection.disconnect().await
                    };
                    FAILURES.fetch_add(done.await.is_err().into(), Relaxed);
                })
            },
        );
        measure("unpooled", count, unpooled);
    }
    sampler.abort();
}

struct Figures {
    per_second: f64,
    mean: Duration,
    p99: Duration,
}

impl Figures {
    fn of(mut round: Round) -> Self {
        round.latencies.sort_unstable();
        let calls = round.latencies.len();
        Self {
            per_second: round.per_second(),
            mean: round.latencies.iter().sum::<Duration>() / calls as u32,
            p99: round.latencies[calls * 99 / 100],
        }
    }

    fn tail(&self) -> f64 {
        self.p99.div_duration_f64(self.mean)
    }
}

/// Prints the round with the median tail, and the worst tail.
fn print(bench: &Bench, name: &str, callers: usize, mut rounds: Vec<Figures>, sessions: usize) {
    rounds.sort_by(|a, b| a.tail().total_cmp(&b.tail()));
    let (median, worst) = (&rounds[rounds.len() / 2], rounds[rounds.len() - 1].tail());
    let (per_second, mean, p99) = (median.per_second, median.mean, median.p99);
    let failures = FAILURES.swap(0, Relaxed);
    if bench.options.json {
        let (mean, p99) = (mean.as_secs_f64(), p99.as_secs_f64());
        let row = json!({
            "suite": "load", "case": name, "callers": callers, "per_second": per_second,
            "mean_seconds": mean, "p99_seconds": p99, "worst_p99_over_mean": worst,
            "most_sessions": sessions, "failures": failures,
        });
        return println!("{row}");
    }
    println!(
        "load: {callers:>3} callers, {name:18} {per_second:>7.0}/s  mean {mean:>7.1?}  p99 {p99:>7.1?} \
         ({:.1}x the mean, at worst {worst:.1}x)  at most {sessions:>3} sessions  {failures} failed",
        median.tail(),
    );
}
