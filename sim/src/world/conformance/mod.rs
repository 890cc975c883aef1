//! A model can be wrong. So one script runs through the real pool against a model and against its
//! real server, and every reply on the wire has to agree.

mod subject;
mod tap;
mod transcript;

use std::rc::Rc;
use std::time::Duration;

use itertools::Itertools;
use millpond_mysql::mysql_async::Conn;
use millpond_mysql::mysql_async::prelude::Queryable;
use millpond_testkit::{Fault, Relay};
use tokio::join;
use tokio::time::sleep;

use self::subject::Subject;
use self::tap::Tap;
use crate::records::{Clock, SharedRecords};
use crate::scenario::{Profile, Scenario};
use crate::workload::{self, Answer, Database, Host, Procedure, Query};

type Lines = Vec<String>;

/// Long enough for a statement to reach the server, and well short of the pool's first look.
const MOMENT: Duration = Duration::from_millis(400);

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn real_postgres_gives_the_same_replies() {
    compare(Profile::Postgres, |url, host| {
        let builder = millpond_postgres::Pool::builder(format!("{url}?sslmode=disable"));
        workload::postgres::pool(builder, host).unwrap()
    })
    .await;
}

#[tokio::test]
#[ignore = "needs MySQL"]
async fn real_mysql_gives_the_same_replies() {
    compare(Profile::Mysql, |url, host| {
        let builder = millpond_mysql::Pool::builder(format!("{url}?ssl-mode=DISABLED"));
        workload::mysql::pool(builder, host).unwrap()
    })
    .await;
}

async fn compare<D: Database>(profile: Profile, build: fn(&str, &Host) -> D) {
    let (model, real) = Subject::pair(profile).await;
    let run = async |subject: Subject| {
        let script = Script {
            tap: Tap::to(subject.account().addr).await,
            subject,
            profile,
            build,
        };
        script.run().await
    };
    let (model, real) = join!(run(model), run(real));
    // What follows the first difference in a step may only be its consequence.
    let mut differences = String::new();
    for ((step, model), (_, real)) in model.iter().zip(&real) {
        let mut lines = model.iter().zip_longest(real).map(|it| it.left_and_right());
        if let Some((model, real)) = lines.find(|(model, real)| model != real) {
            differences += &format!("\n{step}:\n  model: {model:?}\n  real:  {real:?}");
        }
    }
    assert!(differences.is_empty(), "{differences}");
}

struct Script<D> {
    subject: Subject,
    tap: Tap,
    profile: Profile,
    build: fn(&str, &Host) -> D,
}

impl<D: Database> Script<D> {
    /// The name and the transcript of each step.
    async fn run(&self) -> Vec<(&'static str, Lines)> {
        vec![
            ("statements", self.statements().await),
            ("transactions", self.transactions().await),
            ("migration", self.migration().await),
            ("deadlock", self.deadlock().await),
            ("lock timeout", self.lock_timeout().await),
            ("look and cancel", self.look_and_cancel().await),
            ("lost reply", self.lost_reply().await),
            ("mysql's driver", self.mysql_driver().await),
            ("kill", self.kill().await),
            ("wrong password", self.wrong_password().await),
            ("read-only", self.read_only().await),
            // Last, since the limit stays.
            ("idle limit", self.idle_limit().await),
        ]
    }

    async fn statements(&self) -> Lines {
        // Every loan begins with a check.
        let pool = self.pool("trust_window = '0s'");
        let mut answers = vec![pool.read(SELECT).await, pool.call(INSERT).await];
        let mut lease = pool.acquire().await.unwrap();
        for query in [Query::SetTenant { request: 1 }, SELECT, lock(1, 0)] {
            answers.push(D::call_on(&mut lease, query).await);
        }
        // Raw access has to be followed by a reset.
        D::begin_raw(&mut lease, 1).await.unwrap();
        drop(lease);
        answers.push(pool.call(SELECT).await);
        self.transcript([pool], answers).await
    }

    async fn transactions(&self) -> Lines {
        let pool = self.pool(TRUSTING);
        let mut answers = vec![
            pool.transact(&[INSERT, lock(2, 0), SELECT], || ()).await,
            pool.abandon(INSERT, async {}).await,
        ];
        if self.profile == Profile::Mysql {
            for procedure in [Procedure::Begins, Procedure::Commits] {
                let call = Query::Call {
                    request: 1,
                    procedure,
                    takes: Duration::ZERO,
                };
                answers.push(pool.call(call).await);
                // Each ends the transaction, and so its mark is gone.
                answers.push(pool.transact(&[INSERT, call], || ()).await);
            }
        }
        self.transcript([pool], answers).await
    }

    async fn migration(&self) -> Lines {
        let pool = self.pool(TRUSTING);
        let mut answers = vec![pool.call(SELECT).await];
        self.subject.add_column("second").await;
        answers.push(pool.call(SELECT).await);
        self.subject.add_column("third").await;
        answers.push(pool.transact(&[INSERT, SELECT], || ()).await);
        self.transcript([pool], answers).await
    }

    async fn deadlock(&self) -> Lines {
        let pools = [self.pool(TRUSTING), self.pool(TRUSTING)];
        let mut first = Self::holding(&pools[0], lock(3, 0)).await;
        let mut second = Self::holding(&pools[1], lock(4, 1)).await;
        let later = async {
            sleep(MOMENT).await;
            D::call_on(&mut second, lock(4, 0)).await
        };
        let (earlier, later) = join!(D::call_on(&mut first, lock(3, 1)), later);
        let mut answers = vec![earlier, later];
        for mut lease in [first, second] {
            // PostgreSQL's victim refuses these.
            answers.push(D::call_on(&mut lease, INSERT).await);
            answers.push(D::call_on(&mut lease, SELECT).await);
        }
        self.transcript(pools, answers).await
    }

    async fn lock_timeout(&self) -> Lines {
        let pools = [self.pool(TRUSTING), self.pool(TRUSTING)];
        let holder = Self::holding(&pools[0], lock(6, 0)).await;
        let answer = pools[1].transact(&[INSERT, lock(7, 0)], || ()).await;
        drop(holder);
        self.transcript(pools, vec![answer]).await
    }

    async fn look_and_cancel(&self) -> Lines {
        // The pool looks after one second, and would look again after two.
        let pool = self.pool(&format!("{TRUSTING}\ncall_timeout = '1800ms'"));
        let answer = pool.call(SLOW_SELECT).await;
        flatten(self.close([pool]).await, vec![answer])
    }

    /// The pool finds the session idle twice, and ends it.
    async fn lost_reply(&self) -> Lines {
        let relay = Relay::to(self.tap.addr);
        let pool = self.pool_at(&self.subject.account().url_via(relay.addr()), TRUSTING);
        let mut answers = vec![pool.call(INSERT).await];
        relay.existing(Fault::HoldReplies);
        answers.push(pool.call(INSERT).await);
        flatten(self.close([pool]).await, answers)
    }

    /// What the pool sends only after a race, or never. The tap has the errors.
    async fn mysql_driver(&self) -> Lines {
        if self.profile == Profile::Mysql {
            let url = self.subject.account().url_via(self.tap.addr) + "?prefer_socket=false";
            let mut conn = Conn::from_url(url).await.unwrap();
            let forgotten = conn.prep(workload::mysql::SET_TENANT).await.unwrap();
            conn.reset().await.unwrap();
            let _ = conn.exec_drop(forgotten, (1,)).await;
            for about in [
                "KILL CONNECTION",
                "/*M! SHOW */ EXPLAIN FOR /*!50700 CONNECTION */",
            ] {
                let _ = conn.query_drop(format!("{about} 999999")).await;
            }
            conn.disconnect().await.unwrap();
        }
        flatten(self.close([]).await, Vec::new())
    }

    async fn kill(&self) -> Lines {
        let pools = [self.pool(TRUSTING), self.pool(TRUSTING)];
        let mut idle = pools[0].acquire().await.unwrap();
        let mut running = pools[1].acquire().await.unwrap();
        let kill = async {
            sleep(MOMENT).await;
            self.subject.kill_sessions().await;
        };
        let (answer, ()) = join!(D::call_on(&mut running, SLOW_SELECT), kill);
        sleep(MOMENT).await;
        let answers = vec![answer, D::call_on(&mut idle, SELECT).await];
        drop((idle, running));
        self.transcript(pools, answers).await
    }

    async fn wrong_password(&self) -> Lines {
        let mut account = self.subject.account();
        account.password = "wrong".into();
        let pool = self.pool_at(&account.url_via(self.tap.addr), TRUSTING);
        let answer = pool.call(SELECT).await;
        self.transcript([pool], vec![answer]).await
    }

    async fn read_only(&self) -> Lines {
        let pool = self.pool(TRUSTING);
        let mut answers = vec![pool.call(INSERT).await];
        self.subject.demote().await;
        answers.push(pool.call(INSERT).await);
        answers.push(pool.transact(&[SELECT, lock(8, 0)], || ()).await);
        self.transcript([pool], answers).await
    }

    async fn idle_limit(&self) -> Lines {
        self.subject.limit_idling_to_a_second().await;
        let pool = self.pool(TRUSTING);
        let mut lease = pool.acquire().await.unwrap();
        sleep(Duration::from_secs(1) + 2 * MOMENT).await;
        let answer = D::call_on(&mut lease, SELECT).await;
        drop(lease);
        self.transcript([pool], vec![answer]).await
    }

    /// A lease with an open transaction that has taken `lock`.
    async fn holding(pool: &D, lock: Query) -> D::Lease {
        let mut lease = pool.acquire().await.unwrap();
        D::begin_raw(&mut lease, lock.request()).await.unwrap();
        D::call_on(&mut lease, lock).await.unwrap();
        lease
    }

    fn pool(&self, settings: &str) -> D {
        self.pool_at(&self.subject.account().url_via(self.tap.addr), settings)
    }

    /// With one connection, so that everything happens in one order.
    fn pool_at(&self, url: &str, settings: &str) -> D {
        let fixed = "min_size = 0\nmax_size = 1\ntransaction_retries = 0";
        let scenario = format!("duration = '1s'\n[pool]\n{fixed}\n{settings}");
        let scenario: Rc<Scenario> = Rc::new(toml::from_str(&scenario).unwrap());
        let records = SharedRecords::default();
        let host = Host::new(0, Clock::start(), scenario, self.profile, records);
        (self.build)(url, &host)
    }

    /// Leaves out the spare connections, whose looks race with the end of any long statement.
    async fn transcript<const N: usize>(&self, pools: [D; N], answers: Vec<Answer>) -> Lines {
        let mut connections = self.close(pools).await;
        connections.retain(|lines| !is_spare(lines));
        flatten(connections, answers)
    }

    /// What has passed on each connection of these pools.
    async fn close<const N: usize>(&self, pools: [D; N]) -> Vec<Lines> {
        for pool in pools {
            // This waits for the last reset.
            drop(pool.acquire().await);
            pool.close(workload::CLOSE_DEADLINE).await;
        }
        let connections = self.tap.take().await;
        let lines = |traffic| transcript::lines(self.profile, traffic);
        connections.iter().map(lines).collect()
    }
}

/// It got past the login, and never asked for its own id.
fn is_spare(lines: &Lines) -> bool {
    let asks = |line: &String| line.contains("CONNECTION_ID()") || line.contains("pg_backend_pid");
    lines.len() > 1 && !lines.iter().any(asks)
}

fn flatten(connections: Vec<Lines>, answers: Vec<Answer>) -> Lines {
    let answers = answers.into_iter().map(|it| it.map_err(|it| it.outcome));
    let answers = answers.map(|answer| format!("{answer:?}"));
    connections.into_iter().flatten().chain(answers).collect()
}

/// Whether the pool checks a connection must not depend on how busy the machine is.
const TRUSTING: &str = "trust_window = '1h'";

const INSERT: Query = Query::Insert {
    request: 1,
    bytes: 3,
};
const SELECT: Query = select(Duration::ZERO);
const SLOW_SELECT: Query = select(Duration::from_secs(20));

const fn select(takes: Duration) -> Query {
    Query::Select {
        request: 1,
        takes,
        bytes: 3,
    }
}

/// Each `request` is new to its row, as in a run. MySQL counts only the rows that change.
fn lock(request: usize, row: usize) -> Query {
    Query::Lock { request, row }
}
