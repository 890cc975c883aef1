use std::process::Command;

use millpond_postgres::ErrorKind::{Config, Rejected};
use millpond_testkit::{
    Authority, Identity, Kind, Program, Server, eventually, is_second_run, run_again,
};

use crate::{ask, assert_fails};

const ENCRYPTED: &str = "SELECT CASE WHEN ssl THEN 'TLS' ELSE 'plain' END \
                         FROM pg_stat_ssl WHERE pid = pg_backend_pid()";

/// "TLS", "plain" or "refused", after making sure that psql fares the same.
async fn outcome(url: &str) -> String {
    let psql = Command::new(Program::Psql.path())
        .env_clear()
        .env("HOME", "/nonexistent")
        .args(["-XAtw", "-d", url, "-c", ENCRYPTED])
        .output()
        .unwrap();
    let theirs = match psql.status.success() {
        true => String::from_utf8_lossy(&psql.stdout).trim().to_owned(),
        false => "refused".to_owned(),
    };
    let ours = ask(url, ENCRYPTED).await;
    let complaint = String::from_utf8_lossy(&psql.stderr);
    assert_eq!(
        ours.as_deref().unwrap_or("refused"),
        theirs,
        "{url}\n{ours:?}\n{complaint}"
    );
    if let Err(error) = ours {
        assert!(
            matches!(error.kind(), Rejected | Config),
            "{url}: {error:?}"
        );
    }
    theirs
}

async fn start(authority: &Authority, identity: &Identity, rules: &str) -> Server {
    let rules = format!("local all root trust\n{rules}\n");
    let server = authority.server(Kind::Postgres, Some(identity));
    server.file("data/pg_hba.conf", rules).start().await
}

#[tokio::test]
#[ignore = "needs PostgreSQL and psql"]
async fn every_mode_fares_as_psql_does_with_every_certificate() {
    let authority = Authority::new("authority");
    let servers = authority.four_servers(Kind::Postgres).await;
    let root = format!("&sslrootcert={}", authority.root_file());
    // Against a good, a wrong-name and an untrusted certificate, and no TLS.
    let table = [
        ("disable", "", "plain plain plain plain"),
        ("allow", "", "plain plain plain plain"),
        ("prefer", "", "TLS TLS TLS plain"),
        ("require", "", "TLS TLS TLS refused"),
        ("verify-ca", "", "refused refused refused refused"),
        ("verify-full", "", "refused refused refused refused"),
        ("disable", &root, "plain plain plain plain"),
        ("allow", &root, "plain plain plain plain"),
        ("prefer", &root, "TLS TLS plain plain"),
        ("require", &root, "TLS TLS refused refused"),
        ("verify-ca", &root, "TLS TLS refused refused"),
        ("verify-full", &root, "TLS refused refused refused"),
    ];
    for (mode, root, expected) in table {
        let mut found = Vec::new();
        for (_, server) in &servers {
            found.push(outcome(&format!("{}?sslmode={mode}{root}", server.url())).await);
        }
        assert_eq!(found.join(" "), expected, "{mode}{root}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL and psql"]
async fn allow_and_prefer_follow_the_servers_rules() {
    let authority = Authority::new("authority");
    let identity = authority.issue("server", &["127.0.0.1"]);
    for (rule, expected) in [("hostssl", "TLS"), ("hostnossl", "plain")] {
        let rules = format!("{rule} all all all scram-sha-256");
        let server = start(&authority, &identity, &rules).await;
        for mode in ["allow", "prefer"] {
            assert_eq!(
                outcome(&format!("{}?sslmode={mode}", server.url())).await,
                expected
            );
        }
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL and psql"]
async fn home_made_certificates_fare_as_with_psql() {
    let (authority, own) = (Authority::new("authority"), Authority::new("127.0.0.1"));
    let (root, own_root) = (authority.root_file(), own.root_file());
    let other_own_root = authority.file(
        "other.pem",
        Authority::new("127.0.0.1").identity().certificate,
    );
    let cases = [
        (own.identity(), "verify-full", &own_root, "TLS"),
        (own.identity(), "verify-ca", &other_own_root, "refused"),
        (authority.identity(), "verify-full", &root, "refused"),
        (
            authority.issue("127.0.0.1", &[]),
            "verify-full",
            &root,
            "TLS",
        ),
        (
            authority.issue("127.0.0.1", &["127.0.0.2"]),
            "verify-full",
            &root,
            "refused",
        ),
        (
            authority.issue_expired("127.0.0.1"),
            "verify-ca",
            &root,
            "refused",
        ),
        (
            own.identity().as_version_1(),
            "require",
            &String::new(),
            "TLS",
        ),
    ];
    for (identity, mode, root, expected) in cases {
        let server = authority
            .server(Kind::Postgres, Some(&identity))
            .start()
            .await;
        let url = format!("{}?sslmode={mode}&sslrootcert={root}", server.url());
        assert_eq!(outcome(&url).await, expected, "{url}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL and psql"]
async fn names_revocations_versions_and_channel_binding_fare_as_with_psql() {
    let authority = Authority::new("authority");
    let identity = authority.issue("*.db.invalid", &[]);
    let server = authority
        .server(Kind::Postgres, Some(&identity))
        .start()
        .await;
    let url = format!("{}?sslrootcert={}", server.url(), authority.root_file());
    let named = "sslmode=verify-full&hostaddr=127.0.0.1&host";
    let list = |name, revokes| authority.file(name, authority.revocation_list(revokes));
    let cases = [
        (format!("{named}=a.db.invalid"), "TLS"),
        (format!("{named}=a.b.db.invalid"), "refused"),
        (
            format!("sslmode=verify-ca&sslcrl={}", list("none", false)),
            "TLS",
        ),
        (
            format!("sslmode=verify-ca&sslcrl={}", list("all", true)),
            "refused",
        ),
        ("channel_binding=require".into(), "TLS"),
        ("channel_binding=require&sslmode=disable".into(), "refused"),
    ];
    for (options, expected) in cases {
        assert_eq!(
            outcome(&format!("{url}&{options}")).await,
            expected,
            "{options}"
        );
    }
    let version = "SELECT version FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
    assert_eq!(ask(&url, version).await.unwrap(), "TLSv1.3");
    let older = format!("{url}&ssl_max_protocol_version=TLSv1.2");
    assert_eq!(ask(older, version).await.unwrap(), "TLSv1.2");

    let direct = format!("{url}&sslmode=require&sslnegotiation=direct");
    let knows_direct = server.admin().int("SHOW server_version_num").await >= 170_000;
    assert_eq!(ask(direct, "1").await.is_ok(), knows_direct);
}

#[tokio::test]
#[ignore = "needs PostgreSQL and psql"]
async fn a_client_certificate_logs_in() {
    let authority = Authority::new("authority");
    let identity = authority.issue("server", &["127.0.0.1"]);
    let server = start(&authority, &identity, "hostssl all all all cert").await;
    let url = format!("postgres://app@{}/app?sslmode=require", server.addr());
    let with = |client: Identity| {
        let certificate = authority.file("client.crt", client.certificate);
        let key = authority.file("client.key", client.key);
        format!("{url}&sslcert={certificate}&sslkey={key}")
    };
    assert_eq!(outcome(&url).await, "refused");
    assert_eq!(
        outcome(&with(authority.issue("other", &[]))).await,
        "refused"
    );
    assert_eq!(
        outcome(&with(Authority::new("stranger").issue("app", &[]))).await,
        "refused"
    );

    let client = authority.issue("app", &[]);
    let good = with(client.clone());
    assert_eq!(outcome(&good).await, "TLS");
    // A certificate proves no knowledge of the password, which is what the binding is for.
    assert_eq!(
        outcome(&format!("{good}&channel_binding=require")).await,
        "refused"
    );

    let from_windows = |pem: &str| format!("\u{feff}{}", pem.replace('\n', "\r\n"));
    let both = authority.file(
        "both.pem",
        from_windows(&(client.certificate + &client.key)),
    );
    assert_eq!(
        ask(format!("{url}&sslcert={both}"), "user").await.unwrap(),
        "app"
    );

    let root = authority.root_file();
    let (text, missing) = (authority.file("notes", "notes"), format!("{root}.missing"));
    let mistakes = [
        (format!("sslcert={root}"), "holds no private key"),
        (format!("sslrootcert={text}"), "neither PEM nor DER"),
        (format!("sslrootcert={missing}"), "cannot read sslrootcert"),
    ];
    for (option, words) in mistakes {
        assert_fails(ask(format!("{url}&{option}"), "1").await, Config, words);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn an_abandoned_query_is_cancelled_over_tls() {
    let authority = Authority::new("authority");
    let identity = authority.issue("server", &["127.0.0.1"]);
    let server = start(&authority, &identity, "hostssl all all all scram-sha-256").await;
    let url = format!(
        "{}?sslmode=verify-full&sslrootcert={}",
        server.url(),
        authority.root_file()
    );
    let (pool, admin) = (
        millpond_postgres::Pool::connect(url).await.unwrap(),
        server.admin(),
    );
    let sleeps = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
    tokio::select! {
        outcome = pool.execute("SELECT pg_sleep(600)", &[]) => panic!("{outcome:?}"),
        () = eventually("the query runs", async || admin.int(sleeps).await == 1) => {}
    }
    eventually("the query has stopped", async || {
        admin.int(sleeps).await == 0
    })
    .await;
    assert!(
        server
            .log()
            .contains("canceling statement due to user request")
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_systems_roots_and_the_home_folders_files_are_used() {
    if is_second_run() {
        assert_eq!(
            ask("postgres://?sslrootcert=system", "user").await.unwrap(),
            "app"
        );
        // The home folder's root is a stranger's, and having one turns on verification.
        assert_fails(
            ask("postgres://?sslmode=require", "1").await,
            Rejected,
            "UnknownIssuer",
        );
        return;
    }
    let authority = Authority::new("authority");
    let identity = authority.issue("server", &["127.0.0.1"]);
    let server = start(&authority, &identity, "hostssl all all all cert").await;
    let client = authority.issue("app", &[]);
    authority.file(".postgresql/postgresql.crt", client.certificate);
    authority.file(".postgresql/postgresql.key", client.key);
    authority.file(
        ".postgresql/root.crt",
        Authority::new("stranger").identity().certificate,
    );
    run_again(
        "tls::the_systems_roots_and_the_home_folders_files_are_used",
        &[
            ("HOME", authority.folder().to_str().unwrap()),
            ("SSL_CERT_FILE", &authority.root_file()),
            ("PGHOST", "127.0.0.1"),
            ("PGPORT", &server.addr().port().to_string()),
            ("PGUSER", "app"),
        ],
    );
}
