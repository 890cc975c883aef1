//! Tells a function call from other uses of a name, and knows the built-in functions.

use std::collections::HashSet;
use std::sync::LazyLock;

use super::lexer::Token;
use super::statement::{Lower, Statement};
use super::{Dialect, Facts, Rules, mysql, postgres};

struct Vocabulary {
    /// Keywords that can stand before `(` and cannot name a user's function.
    syntax: HashSet<&'static str>,
    /// Built-in functions that change nothing.
    pure: HashSet<&'static str>,
}

impl Vocabulary {
    fn of(dialect: Dialect) -> &'static Self {
        static POSTGRES: LazyLock<Vocabulary> = LazyLock::new(|| Vocabulary {
            syntax: words(include_str!("words/postgres-syntax.txt")),
            pure: words(include_str!("words/postgres-functions.txt")),
        });
        static MYSQL: LazyLock<Vocabulary> = LazyLock::new(|| Vocabulary {
            syntax: words(include_str!("words/mysql-syntax.txt")),
            pure: words(include_str!("words/mysql-functions.txt")),
        });
        match dialect {
            Dialect::Postgres => &POSTGRES,
            Dialect::MySql => &MYSQL,
        }
    }
}

fn words(list: &'static str) -> HashSet<&'static str> {
    let lines = list.lines().filter(|line| !line.starts_with('#'));
    lines.flat_map(str::split_whitespace).collect()
}

/// What the name at `at` does, if it calls a function.
pub(super) fn class(rules: Rules<'_>, statement: Statement<'_>, at: usize) -> Facts {
    let is_dotted = statement.before(at) == Token::Dot;
    if !matches!(statement.token(at + 1), Token::Open(_)) {
        return if is_dotted {
            field(rules.dialect, statement, at)
        } else {
            Facts::empty()
        };
    }
    let mut start = at;
    while statement.before(start) == Token::Dot && statement.name(start.wrapping_sub(2)).is_some() {
        start -= 2;
    }
    if !can_start_call(statement, start) || is_syntax(rules.dialect, statement, at) {
        return Facts::empty();
    }

    if let Some(name) = built_in_name(rules.dialect, statement, start, at) {
        if let Some(facts) = with_effects(rules.dialect, name.as_str(), statement, at) {
            return facts;
        }
        // MySQL finds a stored function under some built-in names once they are quoted.
        let may_be_stored =
            rules.dialect == Dialect::MySql && matches!(statement.token(at), Token::Quoted(_));
        if !may_be_stored && Vocabulary::of(rules.dialect).pure.contains(name.as_str()) {
            return Facts::empty();
        }
    }
    let path = &statement.0[start..=at];
    let mut harmless = rules.harmless_functions.iter();
    if harmless.any(|name| spells(rules.dialect, path, name)) {
        return Facts::MAY_GENERATE_ID;
    }
    // MySQL's functions cannot change the database, and PostgreSQL plans afresh by itself when
    // the search path has changed.
    Facts::DOUBT - Facts::MAY_CHANGE_NAMESPACE
}

/// PostgreSQL reads `x.f` as `f(x)` if `x` has no such field, and MariaDB has `sequence.nextval`.
fn field(dialect: Dialect, statement: Statement<'_>, at: usize) -> Facts {
    let name = Lower::new(statement.name(at).unwrap_or_default());
    match with_effects(dialect, name.as_str(), statement, at) {
        Some(facts) => facts.as_suspicions(),
        None if matches!(statement.before(at - 1), Token::Close(_)) => Facts::DOUBT,
        None => Facts::empty(),
    }
}

fn with_effects(
    dialect: Dialect,
    name: &str,
    statement: Statement<'_>,
    at: usize,
) -> Option<Facts> {
    let arguments = match statement.token(at + 1) {
        Token::Open(length) => &statement.0[at + 2..at + 1 + length],
        _ => &[],
    };
    match dialect {
        Dialect::Postgres => postgres::function_with_effects(name, Statement(arguments)),
        Dialect::MySql => mysql::function_with_effects(name, Statement(arguments)),
    }
}

/// After `AS` or `::` comes an alias or a type, and after a value comes a keyword or an alias.
fn can_start_call(statement: Statement<'_>, start: usize) -> bool {
    match statement.before(start) {
        Token::Cast | Token::Text(_) | Token::Value => false,
        Token::Close(length) => {
            let open = (start - 1).saturating_sub(length);
            open >= 2 && statement.phrase_at(open - 2, &["distinct", "on"])
        }
        _ => !statement.follows(start, &["as"]),
    }
}

fn is_syntax(dialect: Dialect, statement: Statement<'_>, at: usize) -> bool {
    let after = |keywords| statement.follows(at, keywords);
    match statement.keyword(at).as_str() {
        word if Vocabulary::of(dialect).syntax.contains(word) => true,
        // These could also name a user's function, but not in these places.
        "by" => after(&["order", "group", "partition"]),
        "conflict" => after(&["on"]) && is_conflict_target(statement, at + 1),
        "first" | "next" => after(&["fetch"]),
        "insert" => after(&["then"]) && statement.is(statement.step_over(at + 1), &["values"]),
        "of" => after(&["member"]),
        "sets" => after(&["grouping"]),
        "varying" => after(&["character", "char", "bit"]),
        "zone" => after(&["time"]),
        "cube" | "rollup" => at >= 2 && statement.phrase_at(at - 2, &["group", "by"]),
        "bernoulli" | "system" => after(&["tablesample"]),
        "any" | "some" => statement.is(at + 2, &["select"]),
        "value" => is_insert_value(statement, at),
        "ilike" | "join" | "like" | "set" => follows_operand(statement, at),
        _ => false,
    }
}

fn is_conflict_target(statement: Statement<'_>, group: usize) -> bool {
    let mut next = statement.step_over(group);
    if statement.is(next, &["where"]) {
        // The predicate of a partial index is short.
        let mut ahead = next..next + 64;
        next = ahead.find(|&at| statement.is(at, &["do"])).unwrap_or(next);
    }
    statement.is(next, &["do"])
}

/// MySQL's `INSERT INTO table VALUE (..)`.
fn is_insert_value(statement: Statement<'_>, at: usize) -> bool {
    let sources = ["value", "values", "select", "set", "with"];
    at < 8 && statement.is(0, &["insert", "replace"]) && statement.find(&sources) == Some(at)
}

/// Whether the word at `at` stands between operands, where no function can.
fn follows_operand(statement: Statement<'_>, at: usize) -> bool {
    const BEFORE_EXPRESSION: &[&str] = &[
        "all",
        "and",
        "asymmetric",
        "between",
        "both",
        "by",
        "case",
        "content",
        "default",
        "distinct",
        "document",
        "else",
        "escape",
        "first",
        "for",
        "from",
        "groups",
        "having",
        "ilike",
        "in",
        "join",
        "lateral",
        "leading",
        "like",
        "limit",
        "next",
        "offset",
        "on",
        "or",
        "passing",
        "path",
        "placing",
        "range",
        "returning",
        "rows",
        "select",
        "similar",
        "symmetric",
        "then",
        "to",
        "trailing",
        "using",
        "value",
        "variadic",
        "version",
        "when",
        "where",
        "zone",
    ];
    // NOT stands before an expression too, but not after a name.
    let at = if statement.follows(at, &["not"]) {
        at - 1
    } else {
        at
    };
    let is_operand = statement.name(at.wrapping_sub(1)).is_some() || !can_start_call(statement, at);
    is_operand && !statement.follows(at, BEFORE_EXPRESSION) && !statement.follows(at, &["not"])
}

/// The name as a built-in function would have it, if the call can reach one.
fn built_in_name(
    dialect: Dialect,
    statement: Statement<'_>,
    start: usize,
    at: usize,
) -> Option<Lower> {
    let name = Lower::new(statement.name(at)?);
    let reaches = match &statement.0[start..=at] {
        [_] => true,
        [schema, _, _] => dialect == Dialect::Postgres && is_named(dialect, *schema, "pg_catalog"),
        _ => false,
    };
    (reaches && is_named(dialect, statement.token(at), name.as_str())).then_some(name)
}

/// Whether `path` is the dotted `name`, part for part.
fn spells(dialect: Dialect, path: &[Token<'_>], name: &str) -> bool {
    let mut parts = name
        .split('.')
        .map(|part| part.trim().trim_matches(['"', '`']));
    let mut tokens = path.iter().step_by(2);
    tokens.all(|token| {
        parts
            .next()
            .is_some_and(|part| is_named(dialect, *token, part))
    }) && parts.next().is_none()
}

fn is_named(dialect: Dialect, token: Token<'_>, name: &str) -> bool {
    match token {
        Token::Quoted(quoted) if dialect == Dialect::Postgres => quoted == name,
        Token::Quoted(word) | Token::Word(word) => word.eq_ignore_ascii_case(name),
        _ => false,
    }
}
