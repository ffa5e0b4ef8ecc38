//! Replacements that are started to make room in a disruption budget.
//!
//! They only add healthy pods. The webhook refuses nothing for them, so an eviction passes as soon as its budget allows.

use super::{
    context::ReconcileContext,
    headroom::{self, DisruptionHeadroom},
    replacement,
};
use crate::{
    config::settings::PodSettings,
    model::{
        budget::Budget,
        pod::Pod,
        record::Phase,
        snapshot::{NamespaceSnapshot, Sibling},
        workload::Workload,
    },
};

/// A budget that more pods of this workload could satisfy.
#[derive(Clone, Copy)]
pub struct SurgeCandidate<'a> {
    pub workload: &'a Workload,
    pub budget: &'a Budget,
    headroom: DisruptionHeadroom,
}

/// It reads no other pod and no node, so the webhook can call it.
pub fn find_candidate<'a>(
    pod: &Pod,
    pod_settings: &PodSettings,
    namespace: &'a NamespaceSnapshot,
) -> Option<SurgeCandidate<'a>> {
    let budget = *namespace.list_budgets(pod).first().filter(|_| pod.is_ready())?;
    let workload = replacement::find_detach_target(pod, pod_settings, namespace)?;
    let candidate = SurgeCandidate { workload, budget, headroom: headroom::compute_headroom(pod, workload, namespace) };
    let is_useful = match candidate.headroom {
        DisruptionHeadroom::Never => false,
        DisruptionHeadroom::WithSurge => true,
        DisruptionHeadroom::KeepsOne | DisruptionHeadroom::All => candidate.allows_parallel_surge(namespace),
    };
    is_useful.then_some(candidate)
}

/// Whether the pod stops serving before a load balancer can know of its deletion. Evicted side by side, such pods
/// could be all the endpoints that the balancer knows.
pub fn drops_requests_on_deletion(pod: &Pod, pod_settings: &PodSettings, namespace: &NamespaceSnapshot) -> bool {
    let mut hooks = pod.spec.list_running_containers().filter_map(|container| container.pre_stop.as_ref());
    let is_delayed = pod.spec.sidecar_path.is_some() || hooks.any(|hook| hook.get_leading_sleep().is_some());
    !is_delayed && !pod_settings.drain_delay.is_zero() && namespace.list_services(pod).any(|it| !it.publishes_not_ready)
}

impl SurgeCandidate<'_> {
    /// Under a shared budget, our extra pods would let several pods of another workload be evicted at once.
    pub fn allows_parallel_surge(&self, namespace: &NamespaceSnapshot) -> bool {
        headroom::count_other_replicas(self.budget, self.workload, namespace) == 0
            && !headroom::is_raised_by_detach(self.budget, self.workload, namespace)
    }

    /// The most pods that a drain replaces side by side.
    pub fn get_max_surge(&self) -> u32 {
        self.workload.surge().map_or(0, |update| update.max_surge.rounded_up(self.workload.replicas))
    }

    /// How many of the workload's pods may be detached at a time.
    pub fn count_slots(&self, context: &ReconcileContext) -> u32 {
        let ReconcileContext { pod, namespace, snapshot, timer, .. } = *context;
        let list_siblings = || namespace.list_siblings(pod, self.workload, timer.now()).filter(|it| it.pod.is_active());
        // Templates do not show the bare pods and the operators' pods that the budget covers.
        let covers_only_workload = || {
            let covered = namespace.pods.values().filter(|it| it.is_active() && self.budget.covers(&it.labels));
            covered.count() <= 1 + list_siblings().filter(|other| self.budget.covers(&other.pod.labels)).count()
        };
        let is_parallel = snapshot.nodes.get(&*pod.node).is_some_and(|node| node.draining)
            && !namespace.is_rolling_out(self.workload)
            && self.allows_parallel_surge(namespace)
            && !drops_requests_on_deletion(pod, context.pod_settings, namespace)
            && covers_only_workload();
        if is_parallel { self.get_max_surge() } else { (self.headroom == DisruptionHeadroom::WithSurge).into() }
    }

    /// Whether one more of the workload's pods may be detached.
    pub fn has_free_slot(&self, context: &ReconcileContext) -> bool {
        let ReconcileContext { pod, namespace, timer, .. } = *context;
        let siblings = namespace.list_siblings(pod, self.workload, timer.now()).filter(|it| it.pod.is_active());
        let is_surging =
            |other: &Sibling| other.is_in(Phase::is_awaiting_replacement) || other.pod.former_owner().is_some();
        siblings.filter(is_surging).count() < self.count_slots(context) as usize
    }
}
