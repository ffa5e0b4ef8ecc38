//! The sidecar. Its leader moves pods through their phases and repairs drift.

pub mod actions;
mod argo;
mod certificates;
pub mod health;
pub mod labeller;
mod leader;
pub mod reconcile;
mod report;

use std::{cell::Cell, time::Duration};

use chrono::TimeDelta;
use tokio_util::sync::CancellationToken;

use self::{actions::PodReconciler, health::Health, leader::Election, reconcile::Reconciler};
use crate::{
    cluster::{Cluster, cache::Cache, mirror::until},
    config::settings::Settings,
    telemetry::metrics::Metrics,
};

/// Each resync comes up to this share of the interval early or late.
const JITTER: f64 = 0.05;

pub struct Options {
    /// The namespace of the install.
    pub namespace: String,
    /// This replica's name in the Lease.
    pub identity: String,
    /// `None` in KusionStack mode, where pods are not ours to move.
    pub policy: Option<Settings>,
    /// Zero means on events only.
    pub reconcile_interval: Duration,
    pub resync_period: Duration,
    pub certificate_lifetime: TimeDelta,
    /// A Secret whose certificate is served instead of one of our own.
    pub certificate_source: Option<String>,
}

/// Leads whenever it can, until `stop`. Every replica keeps its cache up to date, so a new leader starts at once.
pub async fn run(cluster: &Cluster, cache: &Cache, options: &Options, metrics: &Metrics, stop: &CancellationToken) {
    if stop.run_until_cancelled(until(|| cache.is_synced())).await.is_none() {
        return;
    }
    let is_leader = &Cell::new(false);
    let report = async {
        let Some(settings) = &options.policy else { return };
        report::run(cluster, &options.namespace, report::Context { cache, settings, metrics, is_leader }, stop).await;
    };
    tokio::join!(report, run_election(cluster, cache, options, metrics, is_leader, stop));
}

async fn run_election(
    cluster: &Cluster,
    cache: &Cache,
    options: &Options,
    metrics: &Metrics,
    is_leader: &Cell<bool>,
    stop: &CancellationToken,
) {
    let mut election = Election::new(cluster, &options.namespace, &options.identity);
    while stop.run_until_cancelled(election.win()).await.is_some() {
        tracing::info!(identity = options.identity, "leading");
        metrics.leader.set(1);
        is_leader.set(true);
        let health = Health::new(cache);
        let pods = async {
            let Some(policy) = &options.policy else { return };
            let pods = PodReconciler { api: cluster, cache, settings: policy, health: &health, metrics };
            let reconciler = Reconciler::new(&pods);
            tokio::join!(
                report::run_leader_reports(cluster, cache, policy, metrics),
                reconciler.run(),
                labeller::run(cluster, cache),
                argo::run(cluster, cache),
                resync(cluster, cache, options.reconcile_interval),
            );
        };
        // All work is in these futures and none is spawned, so losing the Lease stops it at once.
        tokio::select! {
            biased;
            () = stop.cancelled() => {}
            why = election.keep(&health) => tracing::warn!("no longer leading: {why}"),
            _ = futures::future::join(pods, certificates::run(cluster, options, metrics)) => {}
        }
        metrics.leader.set(0);
        // A leader that is shutting down still publishes its last reports.
        if !stop.is_cancelled() {
            is_leader.set(false);
        }
        metrics.pods.clear();
        metrics.unprotected_pods.clear();
        metrics.configuration_present.clear();
        election.resign().await;
    }
}

/// Lists all pods every `interval`, in case the watch has missed a change.
async fn resync(cluster: &Cluster, cache: &Cache, interval: Duration) {
    while !interval.is_zero() {
        let pause = interval.mul_f64(1.0 + JITTER * (2.0 * fastrand::f64() - 1.0));
        tracing::debug!(seconds = pause.as_secs_f64(), "next resync");
        tokio::time::sleep(pause).await;
        if let Err(error) = cluster.resync(cache, None).await {
            tracing::warn!(error = error.to_string(), "a resync failed");
        }
    }
}
