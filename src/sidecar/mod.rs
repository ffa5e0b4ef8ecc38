//! `gracedelete wait`: the sidecar that answers a pod's preStop hooks once its work is done.

mod connections;
mod flags;
#[cfg(target_os = "linux")]
mod half_closed;
mod localhost;
mod metric;
mod own_hook;
pub mod report;
mod server;
mod shutdown;
mod slots;
mod work;

use std::fs;

use anyhow::{Context, Result, ensure};
use futures::future::join3;
use tokio::signal::unix::{SignalKind, signal};

use self::shutdown::Shutdown;
pub use self::{
    flags::{Flags, PreStopFlags},
    own_hook::call_own_hook,
};
use crate::{config::wait_for::Work, telemetry::log};

/// Answers hooks until SIGTERM or SIGINT, and then writes the termination message.
pub async fn run(flags: Flags) -> Result<()> {
    // The kernel drops a signal that PID 1 has no handler for.
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    log::init(tracing::Level::INFO, log::Format::Text);
    let work = flags.work.unwrap_or_default();
    ensure!(!work.contains(&Work::Connections) || !flags.ports.is_empty(), "--for connections needs --ports");

    let listener = server::bind(flags.port).with_context(|| format!("cannot listen on port {}", flags.port))?;
    let port = listener.local_addr()?.port();
    let own_hook_listener = own_hook::bind(port).context("cannot listen for the sidecar's own preStop hook")?;
    tracing::info!(port, "listening for preStop hooks");

    let shutdown = Shutdown::new(flags.drain_delay.to_std()?, flags.deadline.to_std()?);
    let notify_urls = flags.notify.unwrap_or_default();
    let tasks = join3(
        server::serve(listener, &flags.path, &shutdown),
        own_hook::serve(own_hook_listener, &shutdown),
        shutdown.run(&notify_urls, &work, &flags.ports),
    );
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        _ = tasks => {}
    }
    if let Some(report) = shutdown.build_report()
        && let Err(error) = fs::write(&flags.termination_log, report.to_string())
    {
        tracing::warn!("cannot write the termination message to {}: {error}", flags.termination_log.display());
    }
    Ok(())
}
