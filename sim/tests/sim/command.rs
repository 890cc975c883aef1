use std::fs;
use std::process::Command;

use crate::named;

/// The exit code, the output and the error output.
fn sim(arguments: &[&str]) -> (i32, String, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_millpond-sim"))
        .args(arguments)
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (
        output.status.code().unwrap(),
        text(output.stdout),
        text(output.stderr),
    )
}

#[test]
fn seeds_print_the_same_in_any_process_on_any_number_of_threads() {
    let on = |threads| sim(&["--seeds", "16", "--start", "100", "--threads", threads]);
    let (alone, together) = (on("1"), on("3"));
    assert_eq!(alone.0, 0, "{}", alone.1);
    assert!(
        alone
            .1
            .contains("seeds 100 to 115: 0 of 16 failed, digest ")
    );
    assert_eq!(alone.1, together.1);
}

#[test]
fn a_violation_is_shown_and_fails_the_command() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("mine.toml");
    let mut scenario = named("control_no_validation");
    scenario.expect.violations.clear();
    fs::write(&file, scenario.to_toml()).unwrap();
    let (code, output, _) = sim(&["failover", file.to_str().unwrap(), "--profile", "mysql"]);
    assert_eq!(code, 1);
    assert!(output.contains("FAIL: breaks first_request"), "{output}");
    assert!(
        output.contains("mine on mysql") && !output.contains("failover on"),
        "{output}"
    );
}

#[test]
fn json_holds_the_verdict_and_the_records() {
    let (code, output, _) = sim(&["failover", "--json"]);
    let runs: serde_json::Value = serde_json::from_str(&output).unwrap();
    assert_eq!(code, 0);
    assert_eq!(runs[1]["profile"], "mysql");
    assert_eq!(runs[1]["verdict"]["recoveries"][0]["requests"], 2);
    assert_eq!(runs[1]["records"]["faults"][0]["began"], 3.0);
}

#[test]
fn a_wrong_command_is_explained() {
    for (arguments, words) in [
        (
            &["restrat"][..],
            "`restrat` is neither a file nor a scenario",
        ),
        (&["--svg", "x.svg"], "`--svg` draws one scenario"),
        (&["--seeds", "0"], "--seeds"),
        (&["--seeds", "9", "--start", "4294967295"], "seeds end at"),
        (&["restart", "--start", "5"], "--start"),
        (
            &["control_unchecked_after_freeze", "--profile", "postgres"],
            "nothing that was chosen",
        ),
    ] {
        let (code, _, error) = sim(arguments);
        assert_eq!(code, 2, "{arguments:?}");
        assert!(error.contains(words), "{error}");
    }
}
