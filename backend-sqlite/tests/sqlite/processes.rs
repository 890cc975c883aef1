//! Sharing the file with other processes.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use millpond_sqlite::rusqlite::Connection;
use millpond_sqlite::{ErrorKind, Pool};
use tempfile::TempDir;

use crate::support::*;

const CHILD_DATABASE: &str = "MILLPOND_TEST_CHILD_DATABASE";

/// The running test, again, in a process of its own. There, [`as_child`] gives it the database.
pub(crate) struct OtherProcess(Child);

impl OtherProcess {
    /// `limits` are shell commands to run first.
    pub(crate) fn start(database: &Path, limits: &str) -> Self {
        let test = std::thread::current();
        let child = Command::new("sh")
            .args(["-c", &format!("{limits}\nexec \"$@\""), "sh"])
            .arg(std::env::current_exe().unwrap())
            .args(["--exact", "--nocapture", test.name().unwrap()])
            .env(CHILD_DATABASE, database)
            .stdout(Stdio::piped())
            .spawn();
        Self(child.unwrap())
    }

    /// The numbers that it prints, one a line, behind `>`.
    pub(crate) fn reports(&mut self) -> impl Iterator<Item = i64> + use<> {
        let lines = BufReader::new(self.0.stdout.take().unwrap()).lines();
        lines.filter_map(|line| line.unwrap().split_once('>')?.1.parse().ok())
    }

    pub(crate) fn kill(&mut self) {
        self.0.kill().unwrap();
    }

    pub(crate) fn succeeds(mut self) -> bool {
        self.0.wait().unwrap().success()
    }
}

impl Drop for OtherProcess {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub(crate) fn as_child() -> Option<PathBuf> {
    std::env::var_os(CHILD_DATABASE).map(PathBuf::from)
}

async fn increment_in_fifty_tasks(path: &Path) {
    let pool = Pool::open(path).await.unwrap();
    let create = "CREATE TABLE IF NOT EXISTS counter AS SELECT 0 AS n";
    pool.write(sql(create)).await.unwrap();
    let caller = async |pool: Pool| {
        for _ in 0..40 {
            let increment = pool.write(|tx| {
                let n = value::<i64>("SELECT n FROM counter")(tx)?;
                tx.execute("UPDATE counter SET n = ?", [n + 1])
            });
            increment.await.unwrap();
        }
    };
    let callers: Vec<_> = (0..50)
        .map(|_| tokio::spawn(caller(pool.clone())))
        .collect();
    for caller in callers {
        caller.await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn three_processes_that_start_together_lose_no_increment() {
    if let Some(path) = as_child() {
        return increment_in_fifty_tasks(&path).await;
    }
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("shared.db");
    let others = [(); 2].map(|()| OtherProcess::start(&path, ""));
    increment_in_fifty_tasks(&path).await;
    assert!(others.into_iter().all(OtherProcess::succeeds));
    let total = value::<i64>("SELECT n FROM counter")(&Connection::open(&path).unwrap());
    assert_eq!(total.unwrap(), 3 * 50 * 40);
}

/// In the child, holds a lock until it is killed.
fn hold_lock(path: &Path, begin: &str) {
    let connection = Connection::open(path).unwrap();
    connection.execute_batch(begin).unwrap();
    println!(">1");
    std::thread::sleep(AGES);
}

#[tokio::test]
async fn every_write_behind_another_process_is_told_so_within_one_deadline() {
    if let Some(path) = as_child() {
        return hold_lock(&path, "BEGIN IMMEDIATE");
    }
    let db = Db::with(|builder| builder.acquire_timeout(Duration::from_secs(1))).await;
    let mut other = OtherProcess::start(&db.path, "");
    other.reports().next().unwrap();
    let began = Instant::now();
    let writes: Vec<_> = (0..10).map(|n| start(db.write(insert(n)))).collect();
    let cause = format!("{} is locked by another process", db.path.display());
    for write in writes {
        fails(write.await, ErrorKind::Busy, &cause);
    }
    assert!(began.elapsed() < Duration::from_secs(5));
    assert_eq!(db.read(rows).await.unwrap(), [0; 0]);
    drop(other);
    db.write(insert(1)).await.unwrap();
}

#[tokio::test]
async fn a_file_that_another_process_has_locked_is_named_on_opening() {
    if let Some(path) = as_child() {
        return hold_lock(&path, "BEGIN EXCLUSIVE");
    }
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("taken.db");
    let mut other = OtherProcess::start(&path, "");
    other.reports().next().unwrap();
    let pool = Pool::builder(&path).connect_timeout(Duration::from_secs(2));
    let cause = format!("{} is locked by another process", path.display());
    fails(
        pool.outage_grace(Duration::ZERO).open().await,
        ErrorKind::Unavailable,
        &cause,
    );
}

#[tokio::test]
async fn a_busy_timeout_from_setup_shortens_the_wait() {
    let db =
        Db::with(|builder| builder.after_connect(|c| c.busy_timeout(Duration::from_millis(20))))
            .await;
    let outsider = db.outsider();
    outsider.execute_batch("BEGIN IMMEDIATE").unwrap();
    let write = tokio::time::timeout(AGES, db.write(insert(1))).await;
    fails(write.unwrap(), ErrorKind::Busy, "is locked");
}

#[cfg(target_os = "linux")]
#[test]
fn an_idle_pool_uses_no_cpu() {
    let Some(path) = as_child() else {
        let folder = TempDir::new().unwrap();
        return assert!(OtherProcess::start(&folder.path().join("idle.db"), "").succeeds());
    };
    let pool = Pool::open_blocking(path).unwrap();
    pool.write_blocking(sql(TABLE)).unwrap();
    let reads = (0..200).map(|_| start(pool.read(rows))).collect();
    let all = futures_util::future::try_join_all::<Vec<_>>(reads);
    millpond_core::block_on("the test", all).unwrap().unwrap();
    // Each of the pool's threads' time on a CPU, and how often it was given one.
    let usage = || {
        let read = |thread: &Path, file| std::fs::read_to_string(thread.join(file)).unwrap();
        let threads = std::fs::read_dir("/proc/self/task").unwrap();
        let threads = threads.map(|thread| thread.unwrap().path());
        let ours = threads.filter(|thread| read(thread, "comm").starts_with("millpond"));
        let counts = ours.map(|thread| {
            let (status, stat) = (read(&thread, "status"), read(&thread, "stat"));
            let switches = status.lines().filter(|line| line.contains("ctxt_switches"));
            switches.chain(stat.split(' ').skip(13).take(2)).collect()
        });
        counts.collect::<Vec<String>>()
    };
    let is_still = || {
        let before = usage();
        std::thread::sleep(Duration::from_millis(300));
        before.len() >= 3 && usage() == before
    };
    assert!((0..10).any(|_| is_still()));
}
