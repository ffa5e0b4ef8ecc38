//! The sidecar under test, the kubelet's calls to it, and a stand-in for the application.

use std::{
    fs,
    io::{BufRead, BufReader, ErrorKind, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    process::{Child, Command, Stdio},
    sync::{Arc, mpsc},
    thread::spawn,
    time::Duration,
};

use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};
use tempfile::NamedTempFile;

const TIMEOUT: Duration = Duration::from_secs(60);
/// Long enough for several checks of the work.
pub const OBSERVATION_PERIOD: Duration = Duration::from_millis(1200);
pub const COMPLETED: &str = "Completed after";
pub const DEADLINE_EXCEEDED: &str = "DeadlineExceeded after";

pub fn build_command(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gracedelete"));
    command.env_clear().args(arguments.split_whitespace());
    command
}

pub fn build_wait_command(flags: &str) -> Command {
    let mut command = build_command(&format!("wait {flags}"));
    for (flag, default) in [("--port", "0"), ("--path", "secret"), ("--drain-delay", "0"), ("--deadline", "10m")] {
        if !flags.split(' ').any(|given| given == flag) {
            command.args([flag, default]);
        }
    }
    command
}

pub struct Sidecar {
    process: Child,
    pub port: u16,
    log: mpsc::Receiver<String>,
    termination_log: NamedTempFile,
}

impl Sidecar {
    pub fn start(flags: &str) -> Self {
        let (mut command, termination_log) = (build_wait_command(flags), NamedTempFile::new().unwrap());
        command.arg("--termination-log").arg(termination_log.path()).stderr(Stdio::piped());
        let mut process = command.spawn().unwrap();
        let (stderr, (sender, log)) = (BufReader::new(process.stderr.take().unwrap()), mpsc::channel());
        spawn(move || stderr.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        let mut sidecar = Self { process, port: 0, log, termination_log };
        sidecar.port = sidecar.wait_for_log("listening").rsplit_once("port=").unwrap().1.parse().unwrap();
        sidecar
    }

    /// Starts a sidecar that waits for the connections to a new listener on `ip`.
    pub fn start_for_connections(ip: &str) -> (Self, TcpListener) {
        let listener = TcpListener::bind((ip, 0)).unwrap();
        (Self::start(&format!("--for connections --ports {}", listener.local_addr().unwrap().port())), listener)
    }

    /// Starts a sidecar whose application answers 503 until told otherwise.
    pub fn start_busy(flags: &str) -> (Self, App) {
        let app = App::start("127.0.0.1", format_response(503, ""));
        (Self::start(&format!("--for http://localhost:{}/idle {flags}", app.port)), app)
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) -> String {
        let mut skipped_lines = Vec::new();
        while let Ok(line) = self.log.recv_timeout(TIMEOUT) {
            if line.contains(text) {
                return line;
            }
            skipped_lines.push(line);
        }
        panic!("no {text:?} in {skipped_lines:#?}");
    }

    pub fn connect(&self, source_ip: &str) -> TcpStream {
        connect_from(source_ip, SocketAddr::new(source_ip.parse().unwrap(), self.port))
    }

    pub fn send_get(&self, source_ip: &str, path: &str) -> Call {
        let mut stream = self.connect(source_ip);
        stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: pod\r\n\r\n").as_bytes()).unwrap();
        Call(stream)
    }

    pub fn call_container_hook(&self) -> Call {
        self.send_get("127.0.0.1", "/secret/web")
    }

    pub fn call_own_hook(&self) {
        assert!(build_command(&format!("pre-stop --port {}", self.port)).status().unwrap().success());
    }

    /// Calls both hooks, as the kubelet does for a deleted pod.
    pub fn delete_pod(&self) -> Call {
        self.call_own_hook();
        self.call_container_hook()
    }

    #[track_caller]
    pub fn assert_wait_ends(&self, call: Call, expected_outcome: &str) {
        assert_eq!(call.read_status(), Some(200));
        let line = self.wait_for_log(" after ");
        assert!(line.contains(expected_outcome), "{line}");
    }

    /// Deletes the pod, and asserts that no check finds pending work.
    #[track_caller]
    pub fn assert_idle(&self) {
        assert_eq!(self.delete_pod().read_status(), Some(200));
        self.wait_for_log("the pod is terminating");
        let next_line = self.wait_for_log("");
        assert!(next_line.contains(COMPLETED), "{next_line}");
    }

    /// Sends SIGTERM, and returns the termination message.
    pub fn terminate(&mut self) -> String {
        Command::new("sh").arg("-c").arg(format!("kill -TERM {}", self.process.id())).status().unwrap();
        assert_eq!(self.process.wait().unwrap().code(), Some(0));
        fs::read_to_string(self.termination_log.path()).unwrap()
    }

    /// Returns a number from /proc/PID/status.
    pub fn read_process_status(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse().unwrap()
    }
}

impl Drop for Sidecar {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// A request to the sidecar's port.
pub struct Call(pub TcpStream);

impl Call {
    pub fn is_pending_after(&self, duration: Duration) -> bool {
        self.0.set_read_timeout(Some(duration)).unwrap();
        self.0.peek(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }

    pub fn is_pending(&self) -> bool {
        self.is_pending_after(OBSERVATION_PERIOD)
    }

    /// Returns `None` if the sidecar disconnects without a response.
    #[track_caller]
    pub fn read_status(self) -> Option<u16> {
        assert!(!self.is_pending_after(TIMEOUT), "no response in {TIMEOUT:?}");
        BufReader::new(self.0).lines().next()?.ok()?.split(' ').nth(1)?.parse().ok()
    }
}

/// An HTTP server that gives every request the same response. An empty response leaves the client waiting.
pub struct App {
    pub port: u16,
    response: Arc<Mutex<String>>,
    requests: mpsc::Receiver<Vec<String>>,
}

impl App {
    pub fn start(ip: &str, response: String) -> Self {
        let (listener, (sender, requests)) = (TcpListener::bind((ip, 0)).unwrap(), mpsc::channel());
        let response = Arc::new(Mutex::new(response));
        let app = Self { port: listener.local_addr().unwrap().port(), response: response.clone(), requests };
        spawn(move || {
            // No connection is closed here, so that a test notices a check that leaks one.
            let mut open_streams = Vec::new();
            for mut stream in listener.incoming().flatten().take(500) {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let _ = sender.send(lines.take_while(|line| !line.is_empty()).collect());
                let _ = stream.write_all(response.lock().as_bytes());
                open_streams.push(stream);
            }
        });
        app
    }

    pub fn set_response(&self, response: String) {
        *self.response.lock() = response;
    }

    /// Returns the next request's request line and headers.
    pub fn wait_for_request(&self) -> Vec<String> {
        self.requests.recv_timeout(TIMEOUT).unwrap()
    }

    pub fn count_unread_requests(&self) -> usize {
        self.requests.try_iter().count()
    }
}

pub fn format_response(status: u16, body: &str) -> String {
    format!("HTTP/1.1 {status} X\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

pub fn connect_from(source_ip: &str, destination: SocketAddr) -> TcpStream {
    let socket = Socket::new(Domain::for_address(destination), Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::new(source_ip.parse().unwrap(), 0).into()).unwrap();
    socket.connect(&destination.into()).unwrap();
    socket.into()
}

/// Returns the client's end and the server's.
pub fn open_connection(listener: &TcpListener) -> (TcpStream, TcpStream) {
    (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0)
}

/// Returns 127.0.0.1, and ::1 if this machine has it.
pub fn list_loopback_ips() -> Vec<&'static str> {
    ["127.0.0.1", "::1"].into_iter().filter(|ip| TcpListener::bind((*ip, 0)).is_ok()).collect()
}

/// Returns a port that refuses connections for as long as the socket lives.
pub fn reserve_closed_port() -> (Socket, u16) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let port = socket.local_addr().unwrap().as_socket().unwrap().port();
    (socket, port)
}
