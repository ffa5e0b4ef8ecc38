//! The gauges that count pods by phase, and pods that lack protection by namespace.

use std::{collections::BTreeMap, time::Duration};

use strum::VariantNames;

use super::publisher::NamespaceLabels;
use crate::{
    cluster::{api::Api, cache::Cache},
    config::{opt_in, settings::Settings},
    injection::protection,
    model::{Time, record::Phase, snapshot::ClusterSnapshot},
    telemetry::metrics::Metrics,
};

const UPDATE_INTERVAL: Duration = Duration::from_secs(5);
/// The `phase` label of a pod with no record.
const SERVING: &str = "Serving";

/// Runs until it is dropped.
pub async fn run(api: &impl Api, cache: &Cache, settings: &Settings, metrics: &Metrics) {
    let mut interval = tokio::time::interval(UPDATE_INTERVAL);
    loop {
        interval.tick().await;
        update_phase_gauge(&cache.view(), metrics, api.now());
        update_unprotected_gauge(&cache.view(), settings, metrics);
    }
}

fn update_phase_gauge(snapshot: &ClusterSnapshot, metrics: &Metrics, now: Time) {
    let mut pod_counts: BTreeMap<_, _> = Phase::VARIANTS.iter().chain(&[SERVING]).map(|name| (*name, 0)).collect();
    for pod in snapshot.pods().filter(|pod| pod.is_active() && pod.is_protected()) {
        *pod_counts.entry(pod.request(now).map_or(SERVING, |record| record.phase.name())).or_default() += 1;
    }
    for (phase, pod_count) in pod_counts {
        metrics.pods.get_or_create(&[("phase", phase)]).set(pod_count);
    }
}

fn update_unprotected_gauge(snapshot: &ClusterSnapshot, settings: &Settings, metrics: &Metrics) {
    let (mut pod_counts, mut labels) = (BTreeMap::new(), NamespaceLabels::default());
    for pod in snapshot.pods().filter(|pod| pod.is_active()) {
        let lacks_protection = protection::lacks_protection(pod, snapshot.namespace(pod.namespace()), settings);
        if lacks_protection && opt_in::is_opted_in(pod, snapshot) == Some(true) {
            *pod_counts.entry(labels.get_label(pod.namespace())).or_default() += 1;
        }
    }
    // A zero distinguishes a fully protected namespace from one that has not opted in.
    for (name, _) in snapshot.namespaces.iter().filter(|(_, it)| it.pods.values().any(|pod| pod.is_protected())) {
        pod_counts.entry(labels.get_label(name)).or_insert(0);
    }
    metrics.unprotected_pods.clear();
    for (namespace, pod_count) in pod_counts {
        metrics.unprotected_pods.get_or_create(&[("pod_namespace", namespace)]).set(pod_count);
    }
}
