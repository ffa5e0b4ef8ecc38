//! Events about settings that were not applied. An admission warning at a pod's creation goes to its controller,
//! where no user sees it.

use super::event_queue::EventQueue;
use crate::{
    cluster::{
        api::Api,
        cache::Cache,
        changes::Changed,
        events::{Event, Severity},
    },
    config::settings::Settings,
    injection::protection,
    model::{
        Time,
        pod::{OwnerKind, Pod},
        snapshot::ClusterSnapshot,
    },
};

/// The pod's author can write the annotation that has the cause.
const MAX_CAUSE_CHARS: usize = 1024;

/// Runs until it is dropped.
pub async fn run(api: &impl Api, cache: &Cache, settings: &Settings, events: &EventQueue) {
    let (mut changes, mut changed) = (cache.subscribe(), Changed::Overflow);
    loop {
        match changed {
            Changed::Pod { before, pod }
                if before.as_ref().is_none_or(|it| it.spec != pod.spec || !it.is_protected()) =>
            {
                report_pod(&pod, &cache.view(), settings, events, api.now());
            }
            Changed::Overflow => {
                let snapshot = cache.view();
                let annotated_pods = snapshot.pods().filter(|pod| !pod.spec.annotations.is_empty());
                annotated_pods.for_each(|pod| report_pod(pod, &snapshot, settings, events, api.now()));
            }
            _ => {}
        }
        changed = changes.receive().await;
    }
}

fn report_pod(pod: &Pod, snapshot: &ClusterSnapshot, settings: &Settings, events: &EventQueue, now: Time) {
    if !pod.is_protected() || !pod.is_active() {
        return;
    }
    let namespace = snapshot.namespace(pod.namespace());
    let warnings = protection::list_warnings(pod, &settings.resolve_overrides(pod, namespace), namespace, settings);
    let fallback = protection::get_fallback_reason(pod)
        .map(|cause| ("ReducedProtection", cause.chars().take(MAX_CAUSE_CHARS).collect()));
    for (reason, warning) in warnings.into_iter().map(|warning| ("IgnoredAnnotation", warning)).chain(fallback) {
        let workload = namespace.find_workload(pod).map(|workload| &workload.id);
        let workload = workload.or(pod.spec.owner.as_ref()).filter(|owner| owner.kind != OwnerKind::Other);
        if events.push(Event::new(pod, workload, &warning, (Severity::Warning, reason, &warning), now)) {
            let (namespace, pod) = (pod.namespace(), &*pod.name);
            tracing::warn!(namespace, pod, reason, warning, "a setting was not applied");
        }
    }
}
