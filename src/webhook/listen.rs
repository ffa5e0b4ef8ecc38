//! Connections: how many, for how long, who gets in, and how they end.

use std::{
    net::SocketAddr,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Context;
use axum::{
    Router,
    http::{HeaderValue, Request, StatusCode, header::CONNECTION},
    response::{IntoResponse, Response},
    serve::Listener,
};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::BufReader,
    net::{TcpListener, TcpSocket, TcpStream},
    sync::Semaphore,
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tower::ServiceExt;

use super::{Role, Server, api};
use crate::telemetry::metrics::count;

/// An API server runs at most 600 requests at once by default. Further connections wait their turn.
const MOST_CONNECTIONS: usize = 1024;
/// A connection that has not shown the token by then is closed.
const STRANGER_LIFE: Duration = Duration::from_secs(5);
/// Longer than the API server's own 90 s, so that it never sends a review into a closing connection.
const IDLE: Duration = Duration::from_secs(120);
/// The most that a request's headers may take.
const BUFFER: usize = 32 * 1024;
const TLS_RECORD: usize = 17 * 1024;
/// The webhook's timeout. A delete that is being held open would fail open if it were cut.
const LAST_REVIEWS: Duration = Duration::from_secs(30);

struct Acceptor {
    server: Arc<Server>,
    router: Router,
    tls: TlsAcceptor,
    role: Role,
    stop: CancellationToken,
    closing: CancellationToken,
}

pub async fn serve(
    server: Arc<Server>,
    role: Role,
    address: SocketAddr,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    let mut listener = bind(address).with_context(|| format!("cannot listen on {address}"))?;
    tracing::info!(%address, ?role, "serving reviews");
    let tls = Arc::new(server.install.credentials.clone().server_config()?).into();
    let acceptor = Arc::new(Acceptor {
        router: api::router(server.clone()),
        server,
        tls,
        role,
        stop,
        closing: CancellationToken::new(),
    });
    let (slots, connections) = (Arc::new(Semaphore::new(MOST_CONNECTIONS)), TaskTracker::new());
    let accept = async {
        while let Ok(slot) = slots.clone().acquire_owned().await {
            let (stream, acceptor) = (Listener::accept(&mut listener).await.0, acceptor.clone());
            connections.spawn(async move {
                acceptor.converse(stream).await;
                drop(slot);
            });
        }
    };
    // The Service still sends reviews here for a moment after SIGTERM, and a refused one fails open.
    let drained = async {
        acceptor.stop.cancelled().await;
        tracing::info!(delay = ?acceptor.server.options.shutdown_delay, "shutting down");
        sleep(acceptor.server.options.shutdown_delay).await;
    };
    tokio::select! {
        () = accept => {}
        () = drained => {}
    }
    drop(listener);
    acceptor.closing.cancel();
    connections.close();
    let _ = timeout(LAST_REVIEWS, connections.wait()).await;
    Ok(())
}

fn bind(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    // The main server and the standby share the port.
    socket.set_reuseport(true)?;
    socket.set_nodelay(true)?;
    socket.bind(address)?;
    socket.listen(4096)
}

impl Acceptor {
    async fn converse(&self, stream: TcpStream) {
        let show_token_by = Instant::now() + STRANGER_LIFE;
        // rustls asks for 4 kB at a time, which would be a system call each.
        let stream = BufReader::with_capacity(TLS_RECORD, stream);
        let Ok(Ok(stream)) = timeout_at(show_token_by, self.tls.accept(stream)).await else { return };
        let known = AtomicBool::new(false);
        let service = service_fn(|request| self.answer(request, &known));
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(IDLE).max_buf_size(BUFFER);
        let mut connection = pin!(http.serve_connection(TokioIo::new(stream), service));
        let turn_away = async {
            sleep_until(show_token_by).await;
            if known.load(Relaxed) {
                std::future::pending::<()>().await;
            }
        };
        tokio::select! {
            biased;
            _ = &mut connection => return,
            () = turn_away => return,
            () = self.closing.cancelled() => connection.as_mut().graceful_shutdown(),
        }
        let _ = connection.await;
    }

    /// A review can disturb a pod, so one without the token is turned away before its body is read.
    async fn answer(&self, request: Request<Incoming>, known: &AtomicBool) -> Result<Response, !> {
        let token = request.uri().path().split('/').nth(1).unwrap_or_default();
        let admitted = self.server.install.credentials.admits(token);
        let mut response = if admitted {
            known.store(true, Relaxed);
            self.router.clone().oneshot(request).await?
        } else {
            count(&self.server.metrics.rejected, "cause", "path");
            (StatusCode::NOT_FOUND, "no such path\n").into_response()
        };
        // Asking the API server to reconnect moves it to another server without losing a review.
        if !admitted || self.role == Role::Standby || self.stop.is_cancelled() {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        Ok(response)
    }
}
