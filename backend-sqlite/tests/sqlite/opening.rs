//! Opening, setting up and closing.

use std::fs;
use std::time::Duration;

use millpond_sqlite::rusqlite::functions::FunctionFlags;
use millpond_sqlite::rusqlite::{self, Connection};
use millpond_sqlite::{Builder, ErrorKind, Pool};
use tempfile::TempDir;

use crate::support::*;

const PRAGMAS: &str = "SELECT journal_mode || ' ' || synchronous || ' ' || foreign_keys \
                       FROM pragma_journal_mode, pragma_synchronous, pragma_foreign_keys";

#[tokio::test]
async fn the_defaults_are_wal_full_and_foreign_keys() {
    let db = Db::new().await;
    assert_eq!(db.read(value::<String>(PRAGMAS)).await.unwrap(), "wal 2 1");
    assert_eq!(db.write(value::<String>(PRAGMAS)).await.unwrap(), "wal 2 1");
}

#[tokio::test]
async fn a_url_overrides_the_defaults_and_the_builder_overrides_the_url() {
    let folder = TempDir::new().unwrap();
    let url = format!(
        "sqlite://{}/a%20b.db?journal_mode=delete&_sync=normal&_fk=0&pool_max_size=3&pool_name=url",
        folder.path().display()
    );
    let pool = Pool::builder(url).name("code").open().await.unwrap();
    let pragmas = pool.write(value::<String>(PRAGMAS)).await.unwrap();
    assert_eq!(pragmas, "delete 1 0");
    assert!(folder.path().join("a b.db").exists());
    let stats = pool.stats();
    assert_eq!((stats.name.as_str(), stats.max_size), ("code", 4));
}

#[tokio::test]
async fn setup_reaches_every_connection_and_survives_a_reset() {
    let db = Db::with(|builder| {
        builder
            .after_connect(|c| {
                c.execute_batch("PRAGMA page_size = 8192; PRAGMA synchronous = NORMAL")
            })
            .after_connect(|c| c.create_collation("backwards", |a, b| b.cmp(a)))
            .after_connect(|c| {
                c.create_scalar_function("seven", 0, FunctionFlags::default(), |_| Ok(7))
            })
    })
    .await;
    let probe = value::<String>(
        "SELECT format('%d %d %d %d', seven(), 'b' < 'a' COLLATE backwards, page_size, synchronous) \
         FROM pragma_page_size, pragma_synchronous",
    );
    for _ in 0..2 {
        assert_eq!(db.read(probe.clone()).await.unwrap(), "7 1 8192 1");
        assert_eq!(db.write(probe.clone()).await.unwrap(), "7 1 8192 1");
        let mut lease = db.acquire().await.unwrap();
        lease.run(|c| c.remove_function("seven", 0)).await.unwrap();
        db.read(|c| c.remove_function("seven", 0)).await.unwrap();
    }
}

#[tokio::test]
async fn a_bad_setup_fails_the_open_with_its_cause() {
    let folder = TempDir::new().unwrap();
    let open = |hook: fn(&mut Connection) -> rusqlite::Result<()>| {
        Pool::builder(folder.path().join("a.db"))
            .after_connect(hook)
            .open()
    };
    let typo = open(|c| c.execute_batch("PRAGMMA")).await;
    fails(typo, ErrorKind::Hook, "syntax error");
    fails(open(|_| panic!("no key")).await, ErrorKind::Panic, "no key");
    let unfinished = open(|c| c.execute_batch("BEGIN")).await;
    fails(unfinished, ErrorKind::Misuse, "leave a transaction open");
    let hooked = open(|c| c.commit_hook(Some(|| false))).await;
    fails(hooked, ErrorKind::Misuse, "the commit hook");
    let unheard = open(|c| c.rollback_hook(Some(|| ()))).await;
    fails(unheard, ErrorKind::Misuse, "the rollback hook");
    let unsafe_journal = open(|c| c.execute_batch("PRAGMA journal_mode = OFF")).await;
    fails(unsafe_journal, ErrorKind::Misuse, "journal off");
}

#[tokio::test]
async fn a_path_that_cannot_be_opened_is_named_with_the_cause() {
    let folder = TempDir::new().unwrap();
    let root = folder.path().display();
    let notes = "These notes are no database.\n".repeat(50);
    fs::write(folder.path().join("notes.txt"), &notes).unwrap();
    for (target, cause) in [
        (
            format!("{root}/no/a.db"),
            format!("the folder {root}/no does not exist"),
        ),
        (
            format!("{root}/notes.txt"),
            "notes.txt: file is not a database".into(),
        ),
        (format!("{root}"), "it is a folder".into()),
        (
            format!("file:{root}/a.db?mode=rw"),
            "a.db: the file does not exist".into(),
        ),
    ] {
        let error = fails(Pool::open(target).await, ErrorKind::Rejected, &cause);
        assert!(error.to_string().contains(&format!("cannot open {root}")));
    }
    assert_eq!(
        fs::read_to_string(folder.path().join("notes.txt")).unwrap(),
        notes
    );
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[tokio::test]
async fn a_read_only_database_serves_reads_and_names_itself_to_writes() {
    let db = Db::new().await;
    db.write(insert(1)).await.unwrap();
    db.close(AGES).await.unwrap();
    let before = fs::read(&db.path).unwrap();
    for option in ["immutable=1", "mode=ro"] {
        let url = format!("file:{}?{option}", db.path.display());
        let pool = Pool::open(url).await.unwrap();
        assert_eq!(pool.read(rows).await.unwrap(), [1]);
        fails(
            pool.write(insert(2)).await,
            ErrorKind::Database,
            "test.db is read-only",
        );
        pool.close(AGES).await.unwrap();
    }
    assert!(fs::read(&db.path).unwrap() == before);
}

#[tokio::test]
async fn a_lazy_pool_opens_for_its_first_caller_or_gives_it_the_error() {
    let folder = TempDir::new().unwrap();
    let lazy = |name| Builder::lazy(Pool::builder(folder.path().join(name)).min_size(0)).unwrap();
    let pragmas = lazy("a.db").read(value::<String>(PRAGMAS)).await;
    assert_eq!(pragmas.unwrap(), "wal 2 1");
    let missing = lazy("no/a.db").write(sql(TABLE)).await;
    fails(missing, ErrorKind::Rejected, "does not exist");
}

#[tokio::test]
async fn close_finishes_the_work_in_hand_and_leaves_one_file() {
    let db = Db::with(|builder| builder.min_size(6)).await;
    let pause = Pause::default();
    let running = start(db.write(pause.after(insert(1))));
    pause.reached.raised().await;
    let queued = start(db.write(insert(2)));
    let pool = Pool::clone(&db);
    let closing = start(async move { pool.close(AGES).await });
    fails(queued.await, ErrorKind::Closed, "closed");
    pause.resume.raise();
    closing.await.unwrap();
    assert_eq!(db.files(), ["test.db"]);
    running.await.unwrap();
    assert_eq!(db.stored(), [1]);
    fails(db.read(rows).await, ErrorKind::Closed, "closed");
}

#[tokio::test]
async fn dropping_the_last_handle_leaves_one_file_too() {
    let folder = TempDir::new().unwrap();
    let files = || fs::read_dir(folder.path()).unwrap().count();
    let pool = Pool::builder(folder.path().join("a.db")).min_size(4);
    let pool = pool.open().await.unwrap();
    pool.write(sql(TABLE)).await.unwrap();
    assert_eq!(files(), 3);
    drop(pool);
    until("the log is gone", || files() == 1).await;
}

#[test]
fn plain_threads_need_no_runtime() {
    let folder = TempDir::new().unwrap();
    let pool = Pool::open_blocking(folder.path().join("a.db")).unwrap();
    let mut lease = pool.acquire_blocking().unwrap();
    lease.run_blocking(|c| c.execute_batch(TABLE)).unwrap();
    drop(lease);
    std::thread::scope(|scope| {
        for n in 0..8 {
            let pool = &pool;
            scope.spawn(move || pool.write_blocking(insert(n)).unwrap());
        }
    });
    let mut seen = Vec::new();
    pool.read_blocking(|c| rows(c).map(|rows| seen.extend(rows)))
        .unwrap();
    assert_eq!(seen, [0, 1, 2, 3, 4, 5, 6, 7]);
    pool.close_blocking(AGES).unwrap();
}

#[tokio::test]
async fn blocking_calls_are_refused_on_an_async_thread_and_work_in_spawn_blocking() {
    let db = Db::new().await;
    fails(db.read_blocking(rows), ErrorKind::Misuse, "`read_blocking`");
    fails(
        db.write_blocking(insert(1)),
        ErrorKind::Misuse,
        "`write_blocking`",
    );
    let refused = db.acquire().await.unwrap().run_blocking(|c| rows(c));
    fails(refused, ErrorKind::Misuse, "`run_blocking`");
    let work = move || {
        db.write_blocking(insert(2))
            .and_then(|()| db.read_blocking(rows))
    };
    assert_eq!(
        tokio::task::spawn_blocking(work).await.unwrap().unwrap(),
        [2]
    );
}

#[test]
fn a_pool_works_while_the_runtime_that_opened_it_is_stopped_or_gone() {
    let runtime = || {
        tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .build()
            .unwrap()
    };
    let first = runtime();
    let db = first.block_on(Db::with(|builder| {
        builder.acquire_timeout(Duration::from_secs(10))
    }));
    db.retire_all();
    runtime().block_on(db.write(insert(1))).unwrap();
    drop(first);
    db.retire_all();
    assert_eq!(runtime().block_on(db.read(rows)).unwrap(), [1]);
}

#[tokio::test]
async fn the_urls_of_jdbc_prisma_and_go_open_their_file() {
    let cases = [
        (
            "jdbc:sqlite:{}?date_class=TEXT&transaction_mode=IMMEDIATE&cache_size=-500",
            "cache_size",
            -500,
        ),
        (
            "jdbc:sqlite:{}?open_mode=6&temp_store=MEMORY&shared_cache=false",
            "temp_store",
            2,
        ),
        (
            "jdbc:sqlite:{}?journal_mode=WAL&page_size=8192",
            "page_size",
            8192,
        ),
        (
            "\"file:{}?connection_limit=1&socket_timeout=5&pool_timeout=0\"",
            "foreign_keys",
            1,
        ),
        (
            "file:{}?_loc=auto&_mutex=full&_timeout=5000&_rt=true",
            "recursive_triggers",
            1,
        ),
        (
            "file:{}?_journal=WAL&_vacuum=incremental&_locking=NORMAL",
            "auto_vacuum",
            2,
        ),
        (
            "file:{}?_time_format=sqlite&_pragma=secure_delete%20%3D%20on",
            "secure_delete",
            1,
        ),
    ];
    for (url, pragma, expected) in cases {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("a.db");
        let pool = Pool::open(url.replace("{}", path.to_str().unwrap()))
            .await
            .expect(url);
        let ask = move |c: &Connection| c.pragma_query_value(None, pragma, |r| r.get::<_, i64>(0));
        pool.write(|c| c.execute_batch("CREATE TABLE t (n)"))
            .await
            .unwrap();
        assert_eq!(pool.write(ask).await.unwrap(), expected, "{url}");
        assert_eq!(pool.read(ask).await.unwrap(), expected, "{url}");
        assert!(path.exists(), "{url}");
    }
}

#[tokio::test]
async fn other_tools_ways_to_say_read_only_are_kept() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("a.db");
    Connection::open(&path)
        .unwrap()
        .execute_batch("CREATE TABLE t (n)")
        .unwrap();
    for option in ["open_mode=1", "_query_only=true", "_pragma=query_only(1)"] {
        let pool = Pool::open(format!("file:{}?{option}", path.display()))
            .await
            .unwrap();
        assert_eq!(
            pool.read(value::<i64>("SELECT count(*) FROM t"))
                .await
                .unwrap(),
            0
        );
        let written = pool
            .write(|c| c.execute("INSERT INTO t VALUES (1)", []))
            .await;
        assert!(written.is_err(), "{option}");
    }
}

#[cfg(unix)]
#[tokio::test]
async fn a_path_that_was_meant_otherwise_makes_no_stray_file() {
    let folder = TempDir::new().unwrap();
    for (name, words) in [("a.db?_fk=1", "`file:`"), ("a.db\n", "line break")] {
        let path = folder.path().join(name);
        let error = Pool::open(&path).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Config && error.to_string().contains(words),
            "{error}"
        );
        assert!(!path.exists());
        fs::write(&path, "").unwrap();
        Pool::open(&path).await.unwrap();
    }
}
