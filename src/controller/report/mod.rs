//! Turns changes of pods into log lines, Events, metrics and the history.
//!
//! Every replica builds the same [`Report`] from its own watch, and the leader publishes it. A follower keeps the
//! recent ones, so that it can add what the previous leader has missed when it takes over.

mod event_queue;
mod gauges;
mod history_writer;
mod publisher;
mod requests;
mod settings;

use std::{cell::Cell, time::Duration};

use futures::future::join;
use tokio_util::sync::CancellationToken;

use self::{event_queue::EventQueue, history_writer::HistoryWriter, publisher::Publisher, requests::Report};
use crate::{
    cluster::{Cluster, api::Api, cache::Cache, changes::Changed},
    config::settings::Settings,
    telemetry::metrics::Metrics,
};

/// How long a replica that is shutting down tries to store its last entries and Events.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub cache: &'a Cache,
    pub settings: &'a Settings,
    pub metrics: &'a Metrics,
    pub is_leader: &'a Cell<bool>,
}

/// Reports requests and waits until `stop`, and then flushes. `namespace` is the install's.
pub async fn run(cluster: &Cluster, namespace: &str, context: Context<'_>, stop: &CancellationToken) {
    let Context { cache, settings, metrics, is_leader } = context;
    let (events, send_events) = EventQueue::start(cluster);
    let report = async move {
        let publisher = Publisher::new(events, metrics);
        let writer = HistoryWriter::new(cluster, namespace, settings.interval, &publisher, is_leader);
        let handle_change = |changed: Changed| {
            let (snapshot, now) = (cache.view(), cluster.now());
            let reconstruct = |pod| requests::reconstruct_reports(pod, &snapshot, now);
            let reports: Vec<Report> = match &changed {
                Changed::Pod { before: Some(before), pod } => {
                    requests::build_reports(before, Some(pod), &snapshot, now)
                }
                Changed::PodGone(pod) => requests::build_reports(pod, None, &snapshot, now),
                Changed::Pod { before: None, pod } => return reconstruct(pod).for_each(|it| writer.defer_report(it)),
                Changed::Overflow => {
                    return snapshot.pods().flat_map(reconstruct).for_each(|it| writer.defer_report(it));
                }
                Changed::Within(_) | Changed::Node(_) | Changed::OptIn => return,
            };
            reports.into_iter().for_each(|report| writer.submit_report(report));
        };
        let mut changes = cache.subscribe();
        handle_change(Changed::Overflow);
        let observe = async {
            loop {
                handle_change(changes.receive().await);
            }
        };
        stop.run_until_cancelled(join(observe, writer.run())).await;
        changes.drain().for_each(handle_change);
        writer.flush().await;
    };
    let flush_timeout = async {
        stop.cancelled().await;
        tokio::time::sleep(FLUSH_TIMEOUT).await;
    };
    tokio::select! {
        _ = join(report, send_events) => {}
        () = flush_timeout => tracing::warn!("cannot store the last history entries and Events in {FLUSH_TIMEOUT:?}"),
    }
}

/// Reports the state of running pods, which a new leader can read again. Runs until it is dropped.
pub async fn run_leader_reports(api: &impl Api, cache: &Cache, settings: &Settings, metrics: &Metrics) {
    let (events, send_events) = EventQueue::start(api);
    tokio::join!(send_events, settings::run(api, cache, settings, &events), gauges::run(api, cache, settings, metrics));
}
