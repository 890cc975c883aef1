//! Random SQL that hides effects behind quotes, comments and keywords, or only seems to.

use fastrand::Rng;
use millpond_testkit::Kind;

/// Alternatives for each `<symbol>`, split by ` | `. A dialect's rules add to the common ones.
type Grammar = &'static [(&'static str, &'static str)];

#[rustfmt::skip]
const COMMON: Grammar = &[
    ("sql", "<one> | <one> | <one> | <one> | <one>; | <_><one><_> | <one>;<_><one> | <one>;<_><state>"),
    ("one", "<select> | <select> | <select> | <select> | <write>"),
    ("select", "SELECT <_><e> | select <e>,<_><e> | SELECT <e><_>, <e> <_>, <e> | (SELECT <e>) \
        | SELECT <e> FROM t <_>WHERE n IN (1, 2) ORDER BY (n) | SELECT <e> AS <name>, <e> \
        | WITH c(a) AS (SELECT <e>) SELECT <e> FROM c | SELECT <e> FROM t JOIN (SELECT <e> AS a) d ON (n = 1) \
        | SELECT <e> <_><into>"),
    // The effect is inside a string in one quoting mode, and outside it in another.
    ("select", r"SELECT '\', <effect> /*'*/ | SELECT '\', ', <effect> /*'*/"),
    ("write", "INSERT <_>INTO t (s) VALUES (<text>) | UPDATE t SET s = <text><_>, n = n WHERE n = 1 \
        | DELETE <_>FROM t WHERE n > 1 AND s != <text>"),
    ("text", "<string> | concat(<e>, <e>)"),
    ("e", "<string> | <string> | <string> | <string> | <number> | <number> | <pure> | <pure> | (<e>) \
        | <_><e> | <effect> | CASE WHEN (1 = 1) THEN <e> END | (SELECT <e>)"),
    ("number", "1 | 1. | .5 | 1e1 | 1--1 | 1- -1 | 2*/**/3"),
    ("pure", "concat(<e>, <e>) | coalesce(<e>) | abs<_>(1) | now() | LOWER(<string>) | CAST(1 AS decimal(5, 2))"),
    ("effect", "leak() | LEAK<_>(<_>) | bump() | <id>"),
    ("string", "'<junk>' | '<junk>' | 'a' | '<junk><junk>' | '\\', '<bait>'"),
    ("junk", " | a | é | \\ | \\\\ | \\' | '' | \" | \\\" | ` | ; | ( | ) | -- | # | /* | */ | $$ | \n | \r \
        | <junk><junk> | <junk><junk> | <junk><bait> | <junk><bait>"),
    ("bait", ", <effect> --  | , <effect>,  | ; <state> --  | , <effect> /* | ', <effect>, ' |  <into> -- "),
    ("_", " |  |  |  |  | \n | \t | /**/ | /*<junk>*/ | /* /*<junk>*/<junk>*/ | -- <junk>\n | --<junk>\n"),
    ("name", "a | \"a<junk>\" | a$b$"),
    ("state", "BEGIN | START TRANSACTION"),
];

#[rustfmt::skip]
const POSTGRES: Grammar = &[
    ("string", "E'<junk>' | e'<junk>'<_>\n'<junk>' | $$<junk>$$ | $q$<junk>$q$ | $q$ $$<junk>$q$ \
        | U&'<junk>' | N'<junk>' | text'<junk>' | name'<junk>'"),
    ("pure", "pg_catalog.abs(1) | \"abs\"(1) | 1::numeric(3) | ARRAY(SELECT 1) | 'a' LIKE ('a')"),
    ("effect", "set_config('work_mem', '77kB', <bool>) | pg_advisory_lock(1) | pg_advisory_xact_lock(1) \
        | pg_catalog.\"pg_try_advisory_lock\"<_>(2) | public.leak() | \"leak\"() | U&\"le\\0061k\"() \
        | (1::bigint).pg_advisory_lock | (1).leak | filter(1) | over(1) | set(1) | like(1) | nextval('t_n_seq') \
        | (SELECT g.pg_advisory_lock FROM generate_series(1, 1) g) | (SELECT DISTINCT ON (1) leak())"),
    ("select", "SELECT '\\', E'a'\n'\\', ', <effect> /*'*/"),
    ("bool", "true | false | NOT true | 'f' | true AND false"),
    ("id", "lastval() | currval('t_n_seq')"),
    ("into", "INTO TEMP leaked | into pg_temp.leaked"),
    ("write", "WITH w AS (<write> RETURNING 1) SELECT <e> | WITH c AS (SELECT 1), w(a) AS (<write> RETURNING 1) TABLE w \
        | UPDATE pg_settings SET setting = '99' WHERE name = 'work_mem'"),
    ("state", "SET work_mem = 88 | SET LOCAL work_mem = 88 | LISTEN a | PREPARE p AS SELECT 1 \
        | DECLARE c CURSOR WITH HOLD FOR SELECT 1"),
];

#[rustfmt::skip]
const MYSQL: Grammar = &[
    ("string", "\"<junk>\" | \"<junk>\" | _utf8mb4'<junk>' | N'<junk>' | '<junk>' '<junk>' | \"\\\", '<bait>'"),
    ("number", "1--<effect> | \\N | 0x1f | @unset | @@version | {d '2020-01-01'}"),
    ("_", "#<junk>\n | /*!<code>*/ | /*M!<code>*/ | /*!99999 <junk>*/ | /*!50000<code>*/ | /*+ <junk>*/ | --\t<junk>\n"),
    ("select", r#"SELECT '\'', 1 AS "\", <effect> /*"*/"#),
    ("code", " |  <effect>,  |  ,<effect> | <junk>"),
    ("name", "`a<junk>` | 1a | [a<junk>]"),
    ("effect", "@leak := 1 | @`leak`<_>:=1 | GET_LOCK(DATABASE(), 0) | `get_lock`(DATABASE(), 0) | `leak`() \
        | \"leak\"() | 1abs() | `count`(1) | value(1) | {fn leak()} | LAST_INSERT_ID(5)"),
    ("id", "LAST_INSERT_ID() | @@identity | @@session.<_>last_insert_id | @@`identity` | `last_insert_id`()"),
    ("into", "INTO @leak | into@leak"),
    ("select", "SELECT <number><into> | DO <e>"),
    ("write", "INSERT t (s) VALUE (<text>) | REPLACE INTO t SET s = <text>"),
    ("state", "SET @leak = 1 | SET time_zone = '+01:00' | USE information_schema | SET autocommit = 0"),
];

pub(crate) fn statement(kind: Kind, seed: u64) -> String {
    let grammar = match kind {
        Kind::Postgres => POSTGRES,
        Kind::Mysql => MYSQL,
    };
    let mut sql = String::new();
    expand("<sql>", grammar, &mut Rng::with_seed(seed), 0, &mut sql);
    sql
}

fn expand(mut text: &str, grammar: Grammar, rng: &mut Rng, depth: usize, sql: &mut String) {
    const DEEPEST: usize = 9;
    while let Some((before, rest)) = text.split_once('<') {
        let (symbol, after) = rest.split_once('>').unwrap();
        let rules = COMMON.iter().chain(grammar).filter(|rule| rule.0 == symbol);
        let choices: Vec<_> = rules.flat_map(|rule| rule.1.split(" | ")).collect();
        // Each symbol's first alternative leads to an end.
        let choice = if depth < DEEPEST {
            rng.usize(..choices.len())
        } else {
            0
        };
        sql.push_str(before);
        expand(choices[choice], grammar, rng, depth + 1, sql);
        text = after;
    }
    sql.push_str(text);
}
