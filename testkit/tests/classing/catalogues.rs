//! The lists of keywords and built-in functions, against the servers' own.

use millpond_testkit::Kind;

use crate::session::{Session, verdict};

macro_rules! list {
    ($name:literal) => {
        words(include_str!(concat!(
            "../../../pool-core/src/classing/words/",
            $name,
            ".txt"
        )))
    };
}

/// Each word, with the heading that it stands under.
fn words(list: &str) -> Vec<(&str, &str)> {
    let mut heading = "";
    let mut words = Vec::new();
    for line in list.lines() {
        match line.strip_prefix("# ") {
            Some(text) => heading = text,
            None => words.extend(line.split_whitespace().map(|word| (heading, word))),
        }
    }
    assert!(words.len() > 40);
    words
}

async fn postgres() -> (Session, bool) {
    let (_, _, mut session) = Session::fresh(Kind::Postgres).await;
    let version = session.run("SHOW server_version_num").await;
    (session, version[0].parse::<u32>().unwrap() >= 180_000)
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn postgres_has_each_listed_function_and_marks_it_free_of_effects() {
    let (mut session, has_all) = postgres().await;
    let mut wrong = Vec::new();
    for (heading, name) in list!("postgres-functions") {
        let volatility = session
            .run(&format!(
                "SELECT provolatile FROM pg_proc \
                 WHERE proname = '{name}' AND pronamespace = 'pg_catalog'::regnamespace"
            ))
            .await;
        let is_missing = volatility.is_empty() && (has_all || !heading.contains("ewer"));
        let is_volatile = volatility.iter().any(|mark| mark == "v");
        if is_missing || is_volatile && !heading.starts_with("Volatile") {
            wrong.push(name);
        }
    }
    assert_eq!(wrong, [""; 0]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn postgres_lets_no_function_be_called_by_a_listed_keyword() {
    let (mut session, has_all) = postgres().await;
    let reserved = "SELECT word FROM pg_get_keywords() WHERE catcode IN ('R', 'C')";
    let reserved = session.run(reserved).await;
    let mut wrong = list!("postgres-syntax");
    wrong.retain(|(heading, word)| {
        (has_all || !heading.contains("ewer")) && !reserved.iter().any(|known| known == word)
    });
    assert_eq!(wrong, []);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn every_postgres_aggregate_and_window_function_is_plain() {
    let (mut session, _) = postgres().await;
    let mut names = session
        .run("SELECT DISTINCT proname FROM pg_proc WHERE prokind IN ('a', 'w')")
        .await;
    assert!(names.len() > 40);
    names.retain(|name| !verdict(Kind::Postgres, &format!("SELECT {name}(a)")).is_plain());
    assert_eq!(names, [""; 0]);
}

/// MySQL's catalogue omits functions that its grammar handles, so this asks the parser itself:
/// a name that is not built in is looked up as a stored function.
#[tokio::test]
#[ignore = "needs MySQL"]
async fn mysql_takes_no_listed_word_for_a_stored_function() {
    let (server, _, mut session) = Session::fresh(Kind::Mysql).await;
    let other_make = if server.is_mariadb() {
        "MySQL"
    } else {
        "MariaDB"
    };
    let mut words = [list!("mysql-functions"), list!("mysql-syntax")].concat();
    words
        .retain(|(heading, _)| *heading == "MySQL and MariaDB" || !heading.starts_with(other_make));
    words.push(("", "not_built_in"));

    let mut stored = Vec::new();
    for (_, word) in words {
        for arguments in ["", "0", "0, 0", "0, 0, 0"] {
            let outcome = session
                .try_run(&format!("SELECT {word}({arguments})"))
                .await;
            if outcome.is_err_and(|error| error.contains("does not exist")) {
                stored.push(word);
                break;
            }
        }
    }
    assert_eq!(stored, ["not_built_in"]);
}
