//! Parses the command line and wires up one command.

use std::{process::ExitCode, sync::Arc};

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::{
    cli::{
        self,
        flags::{Cli, Command, Mode, Service},
    },
    cluster::{Cluster, cache::Cache},
    controller, sidecar,
    telemetry::{self, admin, metrics::Metrics},
    webhook,
};

/// Runs the command that the process was started with.
pub fn main() -> ExitCode {
    let cli = cli::invocation::parse();
    // One thread is enough for far more reviews than an API server sends, and takes the least memory.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    match runtime.context("cannot start").and_then(|runtime| runtime.block_on(run(cli))) {
        Ok(code) => code,
        // `status | head` closes the pipe, which is no failure.
        Err(error)
            if error.downcast_ref::<std::io::Error>().is_some_and(|e| e.kind() == std::io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {}", cli::explain(&error));
            ExitCode::FAILURE
        }
    }
}

async fn run(Cli { command, kubeconfig, context }: Cli) -> Result<ExitCode> {
    let connect = async || Cluster::connect(kubeconfig.as_deref(), context.clone()).await;
    match command {
        Command::Webhook(flags) => {
            let (metrics, stop) = start(&flags.service)?;
            let (cluster, service) = (connect().await?, &flags.service);
            let cache = cache(service, Cache::for_webhook);
            let options = webhook_options(service, flags.cert_dir);
            let server = webhook::Server::new(cluster.clone(), cache.clone(), options, metrics.clone());
            let probes = admin::serve(flags.service.all_addresses(flags.admin_port), metrics, server.readiness());
            tokio::select! {
                done = server.run(webhook::Role::Main, (flags.service.host, flags.service.port).into(), stop) => done?,
                done = probes => done?,
                () = cluster.mirror(&cache) => {}
            }
        }
        Command::Controller(flags) => {
            let (metrics, stop) = start(&flags.service)?;
            let (cluster, service) = (connect().await?, &flags.service);
            let cache = cache(service, Cache::for_controller);
            let options = controller::Options {
                namespace: service.namespace.clone(),
                identity: flags.identity.clone().unwrap_or_else(|| format!("local-{:08x}", fastrand::u32(..))),
                policy: (service.mode == Mode::Standalone).then(|| service.policy()),
                reconcile_interval: flags.reconcile_interval.to_std()?,
                resync_period: service.resync_period.to_std()?,
                certificate_lifetime: flags.certificate_lifetime,
                certificate_source: flags.certificate_source.clone(),
            };
            let standby = async {
                if !flags.standby {
                    return Ok(());
                }
                let server = webhook::Server::new(
                    cluster.clone(),
                    cache.clone(),
                    webhook_options(service, None),
                    metrics.clone(),
                );
                server.run(webhook::Role::Standby, service.all_addresses(service.port), stop.clone()).await
            };
            let control = async {
                controller::run(&cluster, &cache, &options, &metrics, &stop).await;
                Ok(())
            };
            let synced = cache.clone();
            let probes =
                admin::serve(service.all_addresses(flags.admin_port), metrics.clone(), move || synced.is_synced());
            tokio::select! {
                done = futures::future::try_join(control, standby) => drop(done?),
                done = probes => done?,
                () = cluster.mirror(&cache) => {}
            }
        }
        Command::Wait(flags) => sidecar::run(flags).await?,
        Command::PreStop(flags) => sidecar::call_own_hook(flags).await?,
        Command::Plan(flags) => return cli::plan::run(connect, &flags).await,
        Command::Status(flags) => return cli::status::run(&connect().await?, &flags).await,
        Command::History(flags) => cli::history::run(&connect().await?, &flags).await?,
        Command::Cancel(flags) => return cli::intervene::cancel(&connect().await?, &flags).await,
        Command::Release(flags) => return cli::intervene::release(&connect().await?, &flags).await,
        Command::Doctor(flags) => return cli::doctor::run(&connect().await?, &flags).await,
        Command::ReleaseAll(flags) => cli::release_all::run(&connect().await?, &flags).await?,
        Command::Completions { shell } => cli::invocation::print_completions(shell)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Starts the logs, and returns the metrics and a token that SIGTERM or SIGINT cancels.
fn start(service: &Service) -> Result<(Arc<Metrics>, CancellationToken)> {
    telemetry::log::init(service.log_level, service.log_format);
    let stop = CancellationToken::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let (mut signal, stop) = (signal(kind)?, stop.clone());
        tokio::spawn(async move {
            signal.recv().await;
            stop.cancel();
        });
    }
    Ok((Arc::new(Metrics::new()), stop))
}

/// KusionStack's rule looks at nothing but the pod under review.
fn cache(service: &Service, standalone: fn() -> Cache) -> Arc<Cache> {
    Arc::new(if service.mode == Mode::Standalone { standalone() } else { Cache::new(&[], |_, _| false) })
}

fn webhook_options(service: &Service, cert_dir: Option<std::path::PathBuf>) -> webhook::Options {
    webhook::Options {
        namespace: service.namespace.clone(),
        policy: service.policy(),
        kusionstack: service.mode == Mode::Kusionstack,
        shutdown_delay: service.shutdown_delay.to_std().unwrap_or_default(),
        cert_dir,
    }
}
