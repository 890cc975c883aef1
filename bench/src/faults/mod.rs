//! Every pool, with its defaults, under the same faults. It records behaviour, not speed.

mod hand_over;
mod pools;
mod recovery;
mod trial;

use futures_util::future::{LocalBoxFuture, join, join_all};
use millpond_testkit::{Kind, Server};
use tokio::sync::Barrier;

use self::pools::Contender;
use self::trial::Trial;
use crate::harness::{self, Bench};

/// Puts one pool through a fault, and says in a few words how it did.
type Case = for<'a> fn(&'a Trial<'a>) -> LocalBoxFuture<'a, String>;

macro_rules! cases {
    ($($name:literal => $case:path,)+) => {
        const CASES: &[(&str, Case)] = &[$(($name, |trial| Box::pin($case(trial)))),+];
    };
}

cases! {
    "Restart" => recovery::restart,
    "Server killed" => recovery::kill,
    "Sessions killed" => recovery::kill_sessions,
    "Idle timeout" => recovery::idle_timeout,
    "Silent drop" => recovery::silent_drop,
    "Cut on next use" => recovery::cut_on_next_use,
    "10 s outage, port closed" => recovery::closed_port,
    "10 s outage, dials cut" => recovery::cut_dials,
    "Read-only failover" => recovery::failover,
    "Wrong password" => recovery::wrong_password,
    "Raw BEGIN" => hand_over::raw_begin,
    "Cancelled transaction" => hand_over::cancelled_transaction,
    "Abandoned query" => hand_over::abandoned_query,
    "Session state" => hand_over::session_state,
}

pub fn run(bench: &mut Bench) {
    let runtime = harness::runtime();
    let titles = pools::POSTGRES.iter().chain(pools::MYSQL);
    let titles: Vec<_> = titles.map(|contender| contender.name).collect();
    let mut table = tabled::builder::Builder::new();
    table.push_record(["Fault"].iter().chain(&titles).copied());
    for &(name, case) in CASES.iter().filter(|(name, _)| bench.includes(name)) {
        eprintln!("faults: {name}");
        let (postgres, mysql) = runtime.block_on(join(
            side_by_side(Kind::Postgres, pools::POSTGRES, case),
            side_by_side(Kind::Mysql, pools::MYSQL, case),
        ));
        let cells = postgres.into_iter().chain(mysql);
        if bench.options.json {
            let results: serde_json::Map<_, _> = (titles.iter().zip(cells))
                .map(|(&title, cell)| (title.to_owned(), cell.into()))
                .collect();
            let row = serde_json::json!({ "suite": "faults", "case": name, "results": results });
            println!("{row}");
        } else {
            table.push_record([name.to_owned()].into_iter().chain(cells));
        }
    }
    if table.count_records() > 1 {
        println!(
            "\n{}",
            table.build().with(tabled::settings::Style::markdown())
        );
    }
}

/// Runs a case for each contender at once, on one fresh server.
async fn side_by_side(kind: Kind, contenders: &[Contender], case: Case) -> Vec<String> {
    let (server, everyone) = (Server::start(kind).await, Barrier::new(contenders.len()));
    let mut trials = Vec::new();
    for &contender in contenders {
        trials.push(Trial::new(contender, &server, &everyone).await);
    }
    join_all(trials.iter().map(case)).await
}
