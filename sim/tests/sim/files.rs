use std::fs;
use std::time::Duration;

use millpond_sim::scenario::{Action, Direction, Scenario};

const FORMAT_1: &str = include_str!("format-1.toml");

fn complaint(text: &str) -> String {
    format!("{:#}", Scenario::parse(text).unwrap_err())
}

#[test]
fn a_file_of_format_1_opens() {
    let scenario = Scenario::parse(FORMAT_1).unwrap();
    assert_eq!((scenario.callers.len(), scenario.faults.len()), (9, 17));
    assert_eq!(scenario.pool.max_size, Some(3));
    assert_eq!(scenario.callers[0].holds, Duration::from_millis(40));
    assert_eq!(scenario.faults[0].blocks, Some(Direction::Replies));
    assert_eq!(Scenario::parse(&scenario.to_toml()).unwrap(), scenario);
}

#[test]
fn an_action_reads_in_any_letter_case() {
    for does in ["write", "WRITE", "Write"] {
        let scenario = Scenario::parse(&format!("duration = '1s'\n[[callers]]\ndoes = '{does}'"));
        assert_eq!(scenario.unwrap().callers[0].does, Action::Write);
    }
}

#[test]
fn the_example_in_the_manual_opens() {
    let manual = include_str!("../../../docs/simulation.md");
    let example = manual
        .split("```toml\n")
        .nth(1)
        .unwrap()
        .split("```")
        .next();
    assert_eq!(Scenario::parse(example.unwrap()).unwrap().faults.len(), 1);
}

#[test]
fn a_later_format_is_named_as_the_cause_and_not_its_new_keys() {
    assert_eq!(
        complaint("novelty = true\nformat = 2\nduration = '1s'"),
        "line 2: `format` is 2, but this release reads formats up to 1"
    );
}

#[test]
fn a_mistake_is_told_with_its_line_and_its_key() {
    let fault = "[[faults]]\nat = '1s'\n";
    for (text, line, words) in [
        ("hots = 2", 2, "unknown field `hots`"),
        ("hosts = 0", 2, "`hosts` must be from 1 to 32, not 0"),
        ("[pool]\nmax_sise = 2", 3, "max_sise"),
        ("[pool]\nidle_timeout = 600", 3, "`idle_timeout` must be"),
        (
            "[pool]\nmax_size = 2\nmin_size = 3",
            4,
            "`min_size` (3) must not be above",
        ),
        (
            "[pool]\nmax_size = 5000",
            3,
            "`max_size` must be from 1 to 1000",
        ),
        (
            "[pool]\nown_runtime = true",
            3,
            "`own_runtime` cannot be simulated",
        ),
        ("[server]\nwait_timeout = 60", 3, "wait_timeout"),
        (
            "[network]\nlatency = '1500us'",
            3,
            "`latency` must be whole milliseconds",
        ),
        ("[[callers]]\ndoes = 'wrte'", 3, "unknown variant `wrte`"),
        (
            "[[callers]]\ndoes = 'write'\nholds = '1s'",
            4,
            "`holds` does not apply to `write`",
        ),
        (
            "[[callers]]\ndoes = 'write'\nevery = '0s'",
            4,
            "`every` must be from 1ms",
        ),
        (
            "[[callers]]\ndoes = 'write'\nfrom = '9s'",
            4,
            "`from` must be from 0s to 4s 999ms",
        ),
        (
            "[[callers]]\ndoes = 'write'\ncount = 9999999999",
            4,
            "`count` must be from 1 to 10000",
        ),
        (
            "[[callers]]\ndoes = 'write'\ncount = 999\nevery = '1ms'",
            5,
            "`every` brings the requests",
        ),
        (
            &format!("{fault}kind = 'restart'"),
            2,
            "`lasts` is needed by a `restart`",
        ),
        (
            &format!("{fault}kind = 'restart'\nlasts = '5s'"),
            5,
            "`lasts` runs past",
        ),
        (
            &format!("{fault}kind = 'failover'\n{fault}kind = 'failover'\nsize = 1"),
            8,
            "`size` does not apply",
        ),
        (
            &format!("{fault}kind = 'drop_connections'\nhost = 2"),
            5,
            "`host` must be from 1 to 1",
        ),
        (
            &format!("{fault}kind = 'not_ready'\nlasts = '1s'"),
            4,
            "add `profile = \"mysql\"`",
        ),
        (
            "[[callers]]\ndoes = 'write'\nbytes = 9000000",
            4,
            "`bytes` must be from 0 to 8000000",
        ),
        (
            "[expect]\nviolations = ['speed']",
            3,
            "unknown variant `speed`",
        ),
    ] {
        let complaint = complaint(&format!("duration = '5s'\n{text}"));
        assert!(complaint.contains(words), "{text}: {complaint}");
        assert!(
            complaint.contains(&format!("line {line}")),
            "{text}: {complaint}"
        );
    }
}

#[test]
fn an_absurd_duration_is_refused() {
    assert!(complaint("duration = '100years'").contains("must be from 1ms to 7days"));
    assert!(complaint("duration = '6days'").contains("times the network's `latency`"));
}

#[test]
fn files_open_however_an_editor_saved_them() {
    let folder = tempfile::tempdir().unwrap();
    let windows = format!("\u{feff}{}", FORMAT_1.replace('\n', "\r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin1 = [b"# caf\xe9\n", FORMAT_1.as_bytes()].concat();
    for bytes in [windows.into_bytes(), utf16, latin1] {
        let file = folder.path().join("saved.toml");
        fs::write(&file, bytes).unwrap();
        assert_eq!(
            Scenario::load(&file).unwrap(),
            Scenario::parse(FORMAT_1).unwrap()
        );
    }
}
