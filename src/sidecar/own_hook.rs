//! The sidecar's own preStop hook, which distinguishes a pod's deletion from one container's restart.
//!
//! It is an `exec` hook, because Istio serves a rewritten `httpGet` hook to any caller. It connects to an abstract
//! Unix socket, which needs no volume and is reachable only from the pod's network namespace.

use std::io;

use anyhow::{Context, Result};
use axum::serve::Listener;
use tokio::net::{UnixListener, UnixStream};

use super::{PreStopFlags, shutdown::Shutdown};

fn format_socket_name(port: u16) -> String {
    format!("\0gracedelete-wait-{port}")
}

pub fn bind(port: u16) -> io::Result<UnixListener> {
    UnixListener::bind(format_socket_name(port))
}

/// Treats each connection as a call of the hook. Never returns.
pub async fn serve(mut listener: UnixListener, shutdown: &Shutdown) {
    loop {
        Listener::accept(&mut listener).await;
        shutdown.mark_pod_terminating();
    }
}

/// Runs `gracedelete pre-stop`. It need not block: the kubelet stops a native sidecar after the other containers.
pub async fn call_own_hook(PreStopFlags { port }: PreStopFlags) -> Result<()> {
    let connection = UnixStream::connect(format_socket_name(port)).await;
    connection.map(drop).with_context(|| format!("cannot reach the sidecar with --port={port}"))
}
