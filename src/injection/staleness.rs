//! Whether a snapshot is too old to decide a new pod's protection.

use crate::{
    config::{
        opt_in,
        settings::{DrainBy, Settings},
    },
    model::{
        pod::{OwnerKind, Pod},
        snapshot::NamespaceSnapshot,
    },
};

/// Whether the pod's creation proves a change that `namespace` lacks, and on which the pod's protection depends.
pub fn is_snapshot_stale(pod: &Pod, namespace: &NamespaceSnapshot, settings: &Settings) -> bool {
    // The API server sends only pods that have opted in, apart from the rare copy with a readiness gate.
    let is_opt_in_cached =
        namespace.labels.as_ref().is_some_and(|labels| opt_in::is_enabled(labels) || opt_in::is_enabled(&pod.labels));
    let needs_workload = || settings.resolve_overrides(pod, namespace).drain_by == DrainBy::Auto;
    (!is_opt_in_cached || is_workload_missing(pod, namespace) && needs_workload()) && !opt_in::is_excluded(pod)
}

fn is_workload_missing(pod: &Pod, namespace: &NamespaceSnapshot) -> bool {
    let has_replicas = pod.owner_kind().is_some_and(|kind| kind.is_replica_set() || kind == OwnerKind::StatefulSet);
    let controller = namespace.find_owner(pod).and_then(|owner| owner.controller.as_ref());
    let is_unwatched = controller.is_some_and(|controller| !controller.kind.has_replica_sets());
    // A workload with 0 replicas creates no pod, so it has been scaled up.
    has_replicas && !is_unwatched && namespace.find_workload(pod).is_none_or(|workload| workload.replicas == 0)
}
