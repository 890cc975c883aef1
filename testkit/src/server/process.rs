//! A server process and its temporary folder, which both go when the test does.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};

use crate::{eventually, is_root};

/// The user and group `nobody`, which runs the servers when the tests run as root.
const NOBODY: u32 = 65534;

/// Reads the server's current process ids until its input closes, then cleans up. The input
/// closes however the test ends, so this covers Ctrl-C, `kill -9` and statics as well as drops.
const JANITOR: &str = r#"
trap '' INT TERM HUP
while read -r line; do pids=$line; done
if [ -n "$pids" ]; then kill -s "$2" $pids; kill -s CONT $pids; sleep 1; fi
rm -rf -- "$1"
"#;

#[derive(Debug)]
pub(super) struct Process {
    folder: PathBuf,
    /// Ends the server at once, yet leaves nothing outside the folder.
    quit: Signal,
    janitor: Mutex<Child>,
    child: Mutex<Option<Child>>,
}

impl Process {
    pub(super) fn new(quit: Signal) -> Self {
        let folder = tempfile::Builder::new()
            .prefix("millpond-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir()
            .expect("create a temporary folder")
            .keep();
        hand_over(&folder);
        let janitor = Command::new("sh")
            .args(["-c", JANITOR, "janitor"])
            .arg(&folder)
            .arg(quit.as_raw().to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .expect("start sh");
        Self {
            folder,
            quit,
            janitor: Mutex::new(janitor),
            child: Mutex::new(None),
        }
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    /// Writes a file that only the server's user can read.
    pub(super) fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.folder.join(name);
        fs::write(&path, contents).expect("write into the server's folder");
        fs::set_permissions(&path, Permissions::from_mode(0o600)).expect("make the file private");
        hand_over(&path);
        path
    }

    /// A command that runs in the folder, as the server's user, untouched by `PG*` and the like.
    pub(super) fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command
            .current_dir(&self.folder)
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        if is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    pub(super) fn log(&self) -> String {
        let bytes = fs::read(self.folder.join("log")).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Starts the server and waits until it logs `ready`.
    pub(super) async fn start(&self, mut command: Command, ready: &str) {
        assert!(!self.is_running(), "the server is already running");
        let earlier = self.log().len();
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.folder.join("log"))
            .expect("open the log");
        let child = command
            .stdin(Stdio::null())
            .stdout(log.try_clone().expect("share the log"))
            .stderr(log)
            .process_group(0)
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        self.tell_janitor(&[Pid::from_child(&child)]);
        *self.child.lock() = Some(child);
        eventually("the server is ready", async || {
            assert!(self.is_running(), "{command:?} ended:\n{}", self.log());
            self.log()[earlier..].contains(ready)
        })
        .await;
    }

    /// Sends `signal` to the main process and waits for it to end.
    pub(super) async fn stop(&self, signal: Signal) {
        send(self.pid().as_slice(), signal);
        eventually("the server has stopped", async || !self.is_running()).await;
    }

    /// Stops every process of the server where it stands, and returns their ids.
    pub(super) fn freeze(&self) -> Vec<Pid> {
        // The parent first, so that it starts no more children.
        send(self.pid().as_slice(), Signal::STOP);
        let family = self.family();
        self.tell_janitor(&family);
        send(&family, Signal::STOP);
        family
    }

    pub(super) fn thaw(&self) {
        send(&self.family(), Signal::CONT);
        self.tell_janitor(self.pid().as_slice());
    }

    pub(super) async fn kill(&self) {
        let family = self.freeze();
        send(&family, Signal::KILL);
        eventually("the killed server is gone", async || {
            !self.is_running() && !living().iter().any(|(pid, _)| family.contains(pid))
        })
        .await;
    }

    fn pid(&self) -> Option<Pid> {
        self.child.lock().as_ref().map(Pid::from_child)
    }

    /// The main process and its children. PostgreSQL's leave their process group.
    fn family(&self) -> Vec<Pid> {
        let Some(main) = self.pid() else {
            return Vec::new();
        };
        let children = living().into_iter().filter(|&(_, parent)| parent == main);
        children.map(|(pid, _)| pid).chain([main]).collect()
    }

    fn is_running(&self) -> bool {
        let mut child = self.child.lock();
        if child
            .take_if(|child| child.try_wait().expect("poll the server").is_some())
            .is_some()
        {
            self.tell_janitor(&[]);
        }
        child.is_some()
    }

    fn tell_janitor(&self, pids: &[Pid]) {
        let line: String = pids
            .iter()
            .map(|pid| format!("{} ", pid.as_raw_pid()))
            .collect();
        if let Some(input) = &mut self.janitor.lock().stdin {
            // Without a janitor only the clean-up is lost, and a drop must not panic.
            let _ = writeln!(input, "{line}");
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.thaw();
        send(self.pid().as_slice(), self.quit);
        if let Some(mut child) = self.child.get_mut().take() {
            let _ = child.wait();
        }
        self.tell_janitor(&[]);
        // Waiting closes the janitor's input, upon which it removes the folder.
        let _ = self.janitor.get_mut().wait();
    }
}

/// Runs a command to its end, off the async threads.
pub(super) async fn run(mut command: Command) -> String {
    let task = tokio::task::spawn_blocking(move || {
        let output = command
            .output()
            .unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        let printed = String::from_utf8_lossy(&output.stdout).into_owned();
        assert!(
            output.status.success(),
            "{command:?} failed:\n{printed}{}",
            String::from_utf8_lossy(&output.stderr)
        );
        printed
    });
    task.await.expect("the command succeeds")
}

/// Gives a file to the server's user.
pub(super) fn hand_over(path: &Path) {
    if is_root() {
        chown(path, Some(NOBODY), Some(NOBODY)).expect("give a file to the server's user");
    }
}

fn send(pids: &[Pid], signal: Signal) {
    for &pid in pids {
        // A process may just have ended by itself.
        let _ = kill_process(pid, signal);
    }
}

/// Every process that has not ended, with its parent.
fn living() -> Vec<(Pid, Pid)> {
    let listing = Command::new("ps")
        .args(["-A", "-o", "pid=", "-o", "ppid=", "-o", "stat="])
        .output()
        .expect("run ps");
    let parse = |line: &str| {
        let mut fields = line.split_whitespace();
        let mut pid = || Pid::from_raw(fields.next()?.parse().ok()?);
        let pair = (pid()?, pid()?);
        (!fields.next()?.starts_with('Z')).then_some(pair)
    };
    String::from_utf8_lossy(&listing.stdout)
        .lines()
        .filter_map(parse)
        .collect()
}
