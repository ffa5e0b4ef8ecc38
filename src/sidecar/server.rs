//! The port that the kubelet calls. Anyone in the cluster can connect, so callers are bounded in count, size and time.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    pin::pin,
    time::Duration,
};

use axum::serve::Listener;
use futures::{StreamExt, stream::FuturesUnordered};
use hyper::{Method, Request, Response, StatusCode, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use socket2::{Domain, Socket, Type};
use subtle::ConstantTimeEq;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Notify,
    task::yield_now,
};

use super::{
    shutdown::Shutdown,
    slots::{Evict, Slots},
};

/// hyper allocates 16 KiB of buffers for each connection, so these two bound the heap.
const MAX_READING_CONNECTIONS: usize = 16;
const MAX_WAITING_CONNECTIONS: usize = 48;
const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
/// The smallest limit that hyper accepts.
const MAX_HEADER_BYTES: usize = 8192;
const MAX_CONTAINER_NAME_LENGTH: usize = 63;

/// Listens on both families, or on IPv4 alone where the kernel has no IPv6.
pub fn bind(port: u16) -> io::Result<TcpListener> {
    listen((Ipv6Addr::UNSPECIFIED, port).into()).or_else(|error| match error.kind() {
        io::ErrorKind::AddrInUse => Err(error),
        _ => listen((Ipv4Addr::UNSPECIFIED, port).into()),
    })
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(1024)?;
    TcpListener::from_std(socket.into())
}

struct Server<'a> {
    secret_path: &'a str,
    shutdown: &'a Shutdown,
    reading: Slots,
    waiting: Slots,
}

/// Answers `GET /SECRET_PATH/CONTAINER`, with an optional `?extraSeconds=N`. Never returns.
pub async fn serve(mut listener: TcpListener, secret_path: &str, shutdown: &Shutdown) {
    let server = Server {
        secret_path,
        shutdown,
        // The kubelet sends its request at once, so it is never the oldest reader.
        reading: Slots::new(MAX_READING_CONNECTIONS, Evict::Oldest),
        waiting: Slots::new(MAX_WAITING_CONNECTIONS, Evict::Newest),
    };
    let mut connections = FuturesUnordered::new();
    loop {
        tokio::select! {
            biased;
            Some(()) = connections.next() => {}
            (stream, peer) = Listener::accept(&mut listener) => {
                connections.push(server.serve_connection(stream, peer.ip()));
                // A request is read before a backlog of later connections can evict it.
                yield_now().await;
            }
        }
    }
}

impl Server<'_> {
    async fn serve_connection(&self, stream: TcpStream, peer: IpAddr) {
        let request_received = Notify::new();
        let service = service_fn(async |request| {
            request_received.notify_one();
            Response::builder().status(self.handle_request(request, peer).await).body(String::new())
        });
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
        builder.max_buf_size(MAX_HEADER_BYTES).keep_alive(false);
        let connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
        tokio::select! {
            biased;
            _ = connection => {}
            None = self.reading.run(peer, request_received.notified()) => {}
        }
    }

    async fn handle_request(&self, request: Request<Incoming>, peer: IpAddr) -> StatusCode {
        let Some((container, extra_delay)) = self.parse_request(&request) else { return StatusCode::NOT_FOUND };
        match self.waiting.run(peer, self.shutdown.hold_container(container, extra_delay)).await {
            Some(()) => StatusCode::OK,
            None => StatusCode::TOO_MANY_REQUESTS,
        }
    }

    /// Returns the container's name and its extra delay, or `None` if the request is not a hook's.
    fn parse_request<'r>(&self, request: &'r Request<Incoming>) -> Option<(&'r str, Duration)> {
        let (path, container) = request.uri().path().trim_start_matches('/').split_once('/')?;
        let extra_seconds = request.uri().query().map_or(Some("0"), |query| query.strip_prefix("extraSeconds="))?;
        let extra_delay = Duration::from_secs(extra_seconds.parse::<u32>().ok()?.into());
        let is_valid = request.method() == Method::GET
            && bool::from(path.as_bytes().ct_eq(self.secret_path.as_bytes()))
            && (1..=MAX_CONTAINER_NAME_LENGTH).contains(&container.len())
            && container.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        is_valid.then_some((container, extra_delay))
    }
}
