//! What `gracedelete wait` costs a pod, and how soon it answers. It needs no control plane.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    process::{Child, ChildStderr, Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use socket2::SockRef;

const CONNECTIONS: usize = 50_000;
/// Both ends of this many connections fit under a limit of 1,024 open files.
const BATCH: usize = 400;
/// One port has too few client ports to go with it.
const PORTS: usize = 8;
const RUNS: usize = 20;
const WATCH: Duration = Duration::from_secs(10);

/// A process that ends when it is dropped.
struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

struct Sidecar {
    process: Process,
    port: u16,
    _log: BufReader<ChildStderr>,
}

impl Sidecar {
    /// Returns once it listens.
    fn start(listeners: &[TcpListener]) -> Self {
        let ports: Vec<_> = listeners.iter().map(|one| one.local_addr().unwrap().port().to_string()).collect();
        let mut child = Command::new(env!("CARGO_BIN_EXE_gracedelete"))
            .args("wait --port 0 --path bench --for connections --drain-delay 0 --deadline 5m --ports".split(' '))
            .arg(ports.join(","))
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let (mut log, mut line) = (BufReader::new(child.stderr.take().unwrap()), String::new());
        log.read_line(&mut line).unwrap();
        Self { process: Process(child), port: line.trim().rsplit_once("port=").unwrap().1.parse().unwrap(), _log: log }
    }

    /// Calls both hooks, as the kubelet does for a deleted pod. A sidecar waits once.
    fn start_shutdown(&self) -> TcpStream {
        let own_hook = Command::new(env!("CARGO_BIN_EXE_gracedelete"))
            .args(["pre-stop", "--port", &self.port.to_string()])
            .status();
        assert!(own_hook.unwrap().success());
        let mut call = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
        call.write_all(b"GET /bench/web HTTP/1.1\r\n\r\n").unwrap();
        call
    }

    /// The first number after `label` in a file of the process.
    fn number(&self, file: &str, label: &str) -> f64 {
        let text = fs::read_to_string(format!("/proc/{}/{file}", self.process.0.id())).unwrap();
        text.split_once(label).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    }

    fn report_cost(&self, when: &str) {
        let (before, start) = (self.number("schedstat", ""), Instant::now());
        sleep(WATCH);
        let millicores = (self.number("schedstat", "") - before) / 1e6 / start.elapsed().as_secs_f64();
        let (heap, resident) = (self.number("status", "RssAnon:"), self.number("status", "VmRSS:"));
        println!("  {when}: {millicores:.2} millicores, {heap} KiB of heap, {resident} KiB resident");
    }
}

/// How long the answer takes from now.
fn lag(mut call: TcpStream) -> Duration {
    let (start, mut answer) = (Instant::now(), String::new());
    call.read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.1 200"));
    start.elapsed()
}

fn report(what: &str, mut times: Vec<Duration>) {
    times.sort();
    println!(
        "  {what}: median {:.1?}, longest {:.1?} of {}",
        times[times.len() / 2],
        times[times.len() - 1],
        times.len()
    );
}

fn listeners(count: usize) -> Vec<TcpListener> {
    (0..count).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).collect()
}

fn pair(listener: &TcpListener) -> [TcpStream; 2] {
    [TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0]
}

/// Opens a batch of connections and leaves them to a child, which has a limit of open files of its own.
fn hold_batch(listener: &TcpListener) -> Process {
    let ends: Vec<_> = (0..BATCH).flat_map(|_| pair(listener)).collect();
    ends.iter().for_each(|end| SockRef::from(end).set_cloexec(false).unwrap());
    Process(Command::new("cat").stdin(Stdio::piped()).spawn().unwrap())
}

pub fn run() {
    let quiet = listeners(1);
    let start = |_| {
        let (start, _sidecar) = (Instant::now(), Sidecar::start(&quiet));
        start.elapsed()
    };
    report("from exec to listening", (0..RUNS).map(start).collect());

    let sidecar = Sidecar::start(&quiet);
    sleep(Duration::from_secs(1));
    sidecar.report_cost("at rest");
    let end_of_work = |run| {
        let sidecar = Sidecar::start(&quiet);
        let (open, call) = (pair(&quiet[0]), sidecar.start_shutdown());
        // The work ends at different moments between two checks.
        sleep(Duration::from_millis(600 + 37 * run as u64));
        drop(open);
        lag(call)
    };
    report("from the end of the work to the answer", (0..RUNS).map(end_of_work).collect());
    let (open, call) = (pair(&quiet[0]), sidecar.start_shutdown());
    sidecar.report_cost("waiting for 1 connection");

    let busy = listeners(PORTS);
    let held: Vec<_> = busy.iter().cycle().take(CONNECTIONS / BATCH).map(hold_batch).collect();
    sidecar.report_cost(&format!("waiting for 1 connection among {CONNECTIONS} to other ports"));
    drop(open);
    println!("  from its end to the answer: {:.0?}", lag(call));

    let sidecar = Sidecar::start(&busy);
    let call = sidecar.start_shutdown();
    sidecar.report_cost(&format!("waiting for {CONNECTIONS} connections"));
    drop(held);
    println!("  from the end of the last to the answer: {:.0?}", lag(call));
}
