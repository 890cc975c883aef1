//! Runs one test again in a process of its own, for its environment or its network.

use std::ffi::OsStr;
use std::process::Command;
use std::{env, fs};

use crate::Program;

/// Set in the second run, to the first run's network namespace.
const MARK: &str = "MILLPOND_SECOND_RUN";

/// Whether this process was started by [`run_again`] or [`OwnNetwork::enter`].
pub fn is_second_run() -> bool {
    env::var_os(MARK).is_some()
}

/// Runs the ignored test with this full name again, with further environment variables.
pub fn run_again(test: &str, variables: &[(&str, &str)]) {
    let mut command = Command::new(this_program());
    command.envs(variables.iter().copied());
    finish(command, test);
}

/// Proof that this process is in a network namespace of its own, with nothing but loopback.
#[derive(Debug)]
pub struct OwnNetwork(());

impl OwnNetwork {
    /// The first run of the ignored test with this full name runs it again in a new namespace, and
    /// gets `None`. The second gets the network.
    pub fn enter(test: &str) -> Option<Self> {
        let Some(outer) = env::var_os(MARK) else {
            let mut command = Command::new("unshare");
            command.arg("--net").arg(this_program());
            finish(command, test);
            return None;
        };
        let is_apart = outer.to_string_lossy().starts_with("net:") && outer != namespace();
        assert!(is_apart, "this is not a network namespace of our own");
        succeed(Command::new(Program::Ip.path()).args(["link", "set", "lo", "up"]));
        Some(Self(()))
    }

    /// From now on every packet to or from `port` vanishes on arrival, unknown to its sender.
    pub fn lose_packets(&self, port: u16) {
        succeed(Command::new(Program::Nft.path()).arg(format!(
            "table inet loss {{ chain arrival {{ type filter hook input priority 0; \
             tcp dport {port} drop; tcp sport {port} drop; }}; }}"
        )));
    }

    /// Ends the loss.
    pub fn mend(&self) {
        succeed(Command::new(Program::Nft.path()).arg("delete table inet loss"));
    }

    /// Sets one of this namespace's `net.ipv4` parameters.
    pub fn set(&self, parameter: &str, value: u32) {
        let path = format!("/proc/sys/net/ipv4/{parameter}");
        fs::write(path, value.to_string()).expect("set a network parameter");
    }
}

fn this_program() -> impl AsRef<OsStr> {
    env::current_exe().expect("find the test program")
}

fn namespace() -> std::ffi::OsString {
    fs::read_link("/proc/self/ns/net")
        .unwrap_or_default()
        .into()
}

fn finish(mut command: Command, test: &str) {
    command.args([test, "--exact", "--ignored", "--nocapture"]);
    let printed = succeed(command.env(MARK, namespace()));
    assert!(printed.contains(" 1 passed"), "there is no test {test}");
    // Indented, so that the second run's lines do not read as results of the first.
    printed.lines().for_each(|line| println!("    {line}"));
}

fn succeed(command: &mut Command) -> String {
    let output = command.output().expect("start a program");
    let printed = [output.stdout, output.stderr].concat();
    let printed = String::from_utf8_lossy(&printed).into_owned();
    assert!(output.status.success(), "{command:?} failed:\n{printed}");
    printed
}
