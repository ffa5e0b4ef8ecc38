//! One pod of gracedelete's Deployment, as two processes, and the Service in front of such pods.

use std::{
    io::{Read, Write},
    path::Path,
    sync::Arc,
};

use parking_lot::Mutex;
use serde_json::Value;
use tokio::net::{TcpListener, TcpStream};

use super::{
    RUNTIME,
    api::{items, text},
    chart,
    process::{Process, free_port},
};

pub const WEBHOOK: usize = 0;
pub const CONTROLLER: usize = 1;

pub struct Replica {
    pub name: String,
    pub port: u16,
    admin_ports: [u16; 2],
    /// `None` while that container is down.
    pub processes: [Option<Process>; 2],
    launch: Box<dyn Fn(usize) -> Process + Send>,
}

impl Replica {
    /// Runs the rendered containers with their own arguments and environment, on ports of their own.
    pub fn start(name: String, binary: &Path, containers: &[Value], extra: Vec<(String, String)>, logs: &Path) -> Self {
        let (port, admin_ports) = (free_port(), [free_port(), free_port()]);
        let (binary, containers, log, pod) =
            (binary.to_owned(), containers.to_vec(), logs.join(format!("{name}.log")), name.clone());
        let launch = move |container: usize| {
            let args: Vec<_> = items(&containers[container]["args"]).iter().map(|arg| text(arg).to_owned()).collect();
            let mut env = chart::environment(&containers[container], &pod);
            env.push(("GRACEDELETE_PORT".into(), port.to_string()));
            env.push(("GRACEDELETE_ADMIN_PORT".into(), admin_ports[container].to_string()));
            env.extend(extra.iter().cloned());
            Process::start(&binary, &args, &env, &log)
        };
        Self {
            name,
            port,
            admin_ports,
            processes: [WEBHOOK, CONTROLLER].map(|container| Some(launch(container))),
            launch: Box::new(launch),
        }
    }

    pub fn restart(&mut self, container: usize) {
        self.processes[container] = None;
        self.processes[container] = Some((self.launch)(container));
    }

    pub fn process(&mut self, container: usize) -> &mut Process {
        self.processes[container].as_mut().unwrap()
    }

    /// The whole response from a container's plain port, or nothing if it is down.
    pub fn admin(&self, container: usize, path: &str) -> String {
        let mut response = String::new();
        if let Ok(mut stream) = std::net::TcpStream::connect(("127.0.0.1", self.admin_ports[container])) {
            let _ = write!(stream, "GET {path} HTTP/1.0\r\n\r\n").and_then(|()| stream.read_to_string(&mut response));
        }
        response
    }

    pub fn is_ready(&self) -> bool {
        [WEBHOOK, CONTROLLER].iter().all(|container| self.admin(*container, "/readyz").contains(" 200 OK"))
    }

    /// The sum of the series, in both containers, whose name and labels contain all of `parts`.
    pub fn metric(&self, parts: &[&str]) -> f64 {
        let both = self.admin(WEBHOOK, "/metrics") + &self.admin(CONTROLLER, "/metrics");
        let series = both
            .lines()
            .filter(|line| line.starts_with("gracedelete_") && parts.iter().all(|part| line.contains(part)));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }
}

/// Hands each new connection to the next endpoint, and like kube-proxy does not retry a dead one.
pub struct Service {
    pub port: u16,
    pub endpoints: Arc<Mutex<Vec<u16>>>,
}

impl Service {
    pub fn start() -> Self {
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let service = Self { port: listener.local_addr().unwrap().port(), endpoints: Arc::default() };
        let endpoints = service.endpoints.clone();
        RUNTIME.spawn(async move {
            for turn in (0..60).cycle() {
                let Ok((mut front, _)) = listener.accept().await else { continue };
                let Some(port) = endpoints.lock().iter().cycle().nth(turn).copied() else { continue };
                tokio::spawn(async move {
                    let mut back = TcpStream::connect(("127.0.0.1", port)).await?;
                    front.set_nodelay(true).and(back.set_nodelay(true))?;
                    tokio::io::copy_bidirectional(&mut front, &mut back).await
                });
            }
        });
        service
    }
}
