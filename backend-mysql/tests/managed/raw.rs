use futures_util::{StreamExt, TryStreamExt};
use millpond_mysql::mysql_async::prelude::*;
use millpond_mysql::mysql_async::{self, Opts, OptsBuilder};
use millpond_mysql::{Lease, Pool};
use millpond_testkit::{Kind, Server};
use refinery_core::traits::r#async::{AsyncQuery, AsyncTransaction};
use refinery_core::{AsyncMigrate, Migration, Runner};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use crate::support::{Fixture, INSERT, int, session};

/// refinery knows only the driver's own pool, so it needs this to use a lease.
struct Migrator(Lease);

impl AsyncTransaction for Migrator {
    type Error = mysql_async::Error;

    async fn execute<'a, T: Iterator<Item = &'a str> + Send + 'a>(
        &'a mut self,
        statements: T,
    ) -> Result<usize, Self::Error> {
        let mut tx = self.0.start_transaction(Default::default()).await?;
        let mut count = 0;
        for sql in statements {
            tx.query_drop(sql).await?;
            count += 1;
        }
        tx.commit().await?;
        Ok(count)
    }
}

impl AsyncQuery<Vec<Migration>> for Migrator {
    async fn query<'a>(&'a mut self, sql: &'a str) -> Result<Vec<Migration>, Self::Error> {
        let applied = |(version, name, when, checksum): (_, _, String, _)| {
            let when = OffsetDateTime::parse(&when, &Rfc3339).expect("refinery wrote it");
            Migration::applied(version, name, when, checksum)
        };
        self.0.query_map(sql, applied).await
    }
}

impl AsyncMigrate for Migrator {}

#[tokio::test]
#[ignore = "needs a MySQL server"]
async fn refinery_migrates_through_a_lease() {
    let fixture = Fixture::new().await;
    let db = fixture.pool().await;
    let migrations = [
        Migration::unapplied("V1__orders", "CREATE TABLE orders (id INT)").unwrap(),
        Migration::unapplied("V2__seed", "SET @id = 4; INSERT INTO orders VALUES (@id)").unwrap(),
    ];
    for expected in [2, 0] {
        let mut migrator = Migrator(db.acquire().await.unwrap());
        let report = Runner::new(&migrations)
            .run_async(&mut migrator)
            .await
            .unwrap();
        assert_eq!(report.applied_migrations().len(), expected);
    }
    assert_eq!(int(&db, "SELECT id FROM orders WHERE @id IS NULL").await, 4);
}

#[tokio::test]
#[ignore = "needs a MySQL server"]
async fn batches_and_row_streams_work_through_a_lease_and_a_transaction() {
    let fixture = Fixture::new().await;
    let db = fixture.pool().await;
    let mut tx = db.begin().await.unwrap();
    tx.raw()
        .await
        .unwrap()
        .exec_batch(INSERT, (0..200).map(|n| (n,)))
        .await
        .unwrap();
    assert_eq!(fixture.stored().await, [0; 0]);
    tx.commit().await.unwrap();

    let mut lease = db.acquire().await.unwrap();
    let rows = lease
        .query_stream::<i32, _>("SELECT a.n FROM t a, t b")
        .await
        .unwrap();
    assert_eq!(rows.try_collect::<Vec<_>>().await.unwrap().len(), 40_000);
    let endless = "SELECT REPEAT(a.n, 100000) FROM t a, t b";
    let mut rows = lease.query_stream::<String, _>(endless).await.unwrap();
    rows.next().await.unwrap().unwrap();
    drop(rows);
    drop(lease);
    assert_eq!(int(&db, "SELECT -1").await, -1);
    fixture.until_stopped(endless).await;
}

#[tokio::test]
#[ignore = "needs a MySQL server"]
async fn a_reset_undoes_roles_and_locked_tables_and_repeats_the_drivers_own_setup() {
    let fixture = Fixture::new().await;
    let user = &fixture.account.user;
    let role = format!("CREATE ROLE {user}_role; GRANT {user}_role TO {user}");
    fixture.admin.execute(&role).await;
    let opts = OptsBuilder::from_opts(Opts::from_url(&fixture.account.url()).unwrap());
    let opts = opts
        .init(vec!["SET @init = 1"])
        .setup(vec!["SET @setup = 2"]);
    let db = Pool::builder(opts).max_size(1).connect().await.unwrap();
    let before = session(&db).await;
    let set_role = format!("SET ROLE {user}_role");
    for sql in [
        &set_role,
        "LOCK TABLES t READ",
        "XA START 'left'",
        "SET @init = 0, @setup = 0",
    ] {
        db.acquire().await.unwrap().query_drop(sql).await.unwrap();
        db.exec_drop("DELETE FROM t", ()).await.unwrap();
        let state = "SELECT @init + @setup WHERE COALESCE(CURRENT_ROLE(), 'NONE') = 'NONE'";
        assert_eq!(
            (int(&db, state).await, session(&db).await),
            (3, before),
            "{sql}"
        );
    }
}

#[tokio::test]
#[ignore = "needs a MySQL server"]
async fn a_database_that_a_reset_cannot_leave_costs_the_connection() {
    let fixture = Fixture::new().await;
    let opts = OptsBuilder::from_opts(Opts::from_url(&fixture.account.url()).unwrap());
    let db = Pool::builder(opts.db_name(None::<String>)).max_size(1);
    let db = db.connect().await.unwrap();
    let enter = format!("USE {}", fixture.account.database);
    db.acquire().await.unwrap().query_drop(enter).await.unwrap();
    assert_eq!(int(&db, "SELECT DATABASE() IS NULL").await, 1);
}

#[tokio::test]
#[ignore = "needs a MySQL server"]
async fn a_detached_connection_outlives_the_pool() {
    let fixture = Fixture::new().await;
    let db = fixture.pool().await;
    let lease = db.acquire().await.unwrap();
    let id = lease.id();
    let mut conn = lease.detach();
    db.close(millpond_testkit::PATIENCE).await.unwrap();
    assert_eq!(
        conn.query_first("SELECT CONNECTION_ID()").await.unwrap(),
        Some(id)
    );
}

#[tokio::test]
#[ignore = "needs a MySQL server"]
async fn a_reset_keeps_the_session_as_it_was_when_the_servers_defaults_change() {
    let server = Server::start(Kind::Mysql).await;
    let fixture = Fixture::on(&server).await;
    let probe = "SELECT CONCAT_WS(' ', CONNECTION_ID(), @@autocommit, @@completion_type, \
                 @@sql_mode, @@time_zone, @@character_set_client, @@collation_connection)";
    for (name, value) in [
        ("autocommit", "0"),
        ("completion_type", "'CHAIN'"),
        ("sql_mode", "'ANSI_QUOTES'"),
        ("time_zone", "'+09:00'"),
    ] {
        // A new pool each time, since one that has needed to restore anything goes on doing so.
        let db = fixture.pool().await;
        let before: Option<String> = db.query_first(probe).await.unwrap();
        let change = format!("SET @was = @@global.{name}, GLOBAL {name} = {value}");
        fixture.admin.execute(&change).await;
        db.acquire().await.unwrap().ping().await.unwrap();
        assert_eq!(db.query_first(probe).await.unwrap(), before, "{name}");
        fixture
            .admin
            .execute(&format!("SET GLOBAL {name} = @was"))
            .await;
    }
}
