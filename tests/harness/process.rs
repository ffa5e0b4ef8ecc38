//! Child processes and scratch folders that cannot outlive us, however we end.
//!
//! A small shell watches a pipe that only we hold. The pipe closes when we exit, panic or are
//! killed, and the shell then cleans up.

use std::{
    fs,
    io::{BufRead, BufReader},
    net::TcpListener,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicU16, Ordering},
};

/// Its own process group keeps Ctrl-C from ending the shell before it has cleaned up.
fn guard(script: &str) -> Command {
    let mut command = Command::new("sh");
    command
        .args(["-c", script, "guard"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .process_group(0);
    command
}

pub struct Process {
    shell: Child,
    pub pid: u32,
}

impl Process {
    pub fn start(program: &Path, args: &[String], env: &[(String, String)], log: &Path) -> Self {
        let script = r#"log=$1; shift; exec 3<&0
            "$@" >>"$log" 2>&1 </dev/null 3<&- & child=$!
            echo $child
            { read -r _ <&3; kill -KILL $child; } & watcher=$!
            wait $child; code=$?; kill $watcher; exit $code"#;
        let mut shell = guard(script).arg(log).arg(program).args(args).envs(env.iter().cloned()).spawn().unwrap();
        let pid = BufReader::new(shell.stdout.take().unwrap()).lines().next().unwrap().unwrap().parse().unwrap();
        Self { shell, pid }
    }

    pub fn signal(&self, name: &str) {
        assert!(
            Command::new("sh").args(["-c", "kill -s $0 $1", name, &self.pid.to_string()]).status().unwrap().success()
        );
    }

    /// The exit code, once it has ended.
    pub fn exit_code(&mut self) -> Option<i32> {
        self.shell.try_wait().unwrap().and_then(|status| status.code())
    }

    /// A line of `/proc/PID/status`, such as `RssAnon`, in MiB.
    pub fn memory(&self, field: &str) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid)).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
    }

    pub fn cpu_seconds(&self) -> f64 {
        let stat = fs::read_to_string(format!("/proc/{}/schedstat", self.pid)).unwrap();
        stat.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9
    }
}

impl Drop for Process {
    /// Kills it. `wait` closes the pipe first.
    fn drop(&mut self) {
        let _ = self.shell.wait();
    }
}

pub struct Scratch {
    shell: Child,
    pub path: PathBuf,
}

impl Scratch {
    pub fn new() -> Self {
        let path = tempfile::Builder::new().prefix("gracedelete-").tempdir().unwrap().keep();
        // The pause lets processes that are being killed stop writing there.
        Self { shell: guard(r#"read -r _; sleep 0.3; rm -rf "$1""#).arg(&path).spawn().unwrap(), path }
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        let path = self.path.join(name);
        fs::write(&path, contents).unwrap();
        path.display().to_string()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = self.shell.wait();
    }
}

/// A free port below the range that the kernel hands to outgoing connections.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    let first = 12_000 + (std::process::id() % 16) as u16 * 1000;
    let ports = std::iter::repeat_with(|| first + TAKEN.fetch_add(1, Ordering::Relaxed));
    ports.take(1000).find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}
