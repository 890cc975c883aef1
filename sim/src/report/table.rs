//! Many runs at a glance.

use itertools::Itertools;

use crate::Run;
use crate::oracle::Verdict;
use crate::search::Findings;

/// One row for each run.
pub fn table(runs: &[Run]) -> String {
    let names = runs.iter().map(|run| run.name.len());
    let width = names.chain(["scenario".len()]).max().unwrap_or_default();
    let row = |[name, profile, requests, failed, dials, recovery, verdict]: [String; 7]| {
        format!(
            "{name:width$}  {profile:8}  {requests:>8}  {failed:>6}  {dials:>5}  {recovery:>10}  {verdict}\n"
        )
    };
    let head = [
        "scenario",
        "profile",
        "requests",
        "failed",
        "dials",
        "to recover",
        "verdict",
    ];
    let rows = runs.iter().map(|run| {
        let recovery = run.verdict.requests_to_recover();
        row([
            run.name.clone(),
            run.profile.to_string(),
            run.records.workload().count().to_string(),
            run.records.failed().to_string(),
            run.records.dials().to_string(),
            recovery.map_or_else(|| "-".to_owned(), |requests| requests.to_string()),
            summary(&run.verdict),
        ])
    });
    row(head.map(String::from)) + &rows.collect::<String>()
}

pub(super) fn summary(verdict: &Verdict) -> String {
    let broken = verdict.broken().join(", ");
    match (
        verdict.passed,
        broken.is_empty(),
        verdict.unbroken.is_empty(),
    ) {
        (true, true, _) => "pass".to_owned(),
        (true, false, _) => format!("pass: a control, which breaks {broken}"),
        (false, _, true) => format!("FAIL: breaks {broken}"),
        (false, _, false) => format!(
            "FAIL: does not break {}",
            verdict.unbroken.iter().join(", ")
        ),
    }
}

/// How often the seeds reached each fault, outcome and transition.
pub fn coverage(findings: &Findings) -> String {
    let topics = findings.coverage.iter().map(|(topic, counts)| {
        let cells = counts
            .iter()
            .map(|(thing, count)| format!("{count:>10} {thing:22}"));
        let rows = cells.chunks(3);
        let mut rows = rows
            .into_iter()
            .map(|mut row| row.join("").trim_end().to_owned());
        format!("{topic}\n{}\n", rows.join("\n"))
    });
    topics.collect()
}
