//! What a pod's disruption budget allows when every replica is healthy.

use crate::model::{
    budget::Budget,
    pod::{OwnerKind, Pod},
    snapshot::NamespaceSnapshot,
    workload::Workload,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DisruptionHeadroom {
    /// No eviction, whatever we do.
    Never,
    /// An eviction only while an extra pod runs.
    WithSurge,
    /// Some evictions, but not that of the workload's last Ready pod.
    KeepsOne,
    All,
}

fn list_other_workloads<'a>(
    budget: &'a Budget,
    workload: &'a Workload,
    namespace: &'a NamespaceSnapshot,
) -> impl Iterator<Item = &'a Workload> {
    let others = namespace.workloads.values().filter(|other| !other.template.is_empty() && other.id != workload.id);
    others.filter(|other| budget.covers(&other.template))
}

/// The replicas of the other workloads that `budget` covers.
pub fn count_other_replicas(budget: &Budget, workload: &Workload, namespace: &NamespaceSnapshot) -> u32 {
    list_other_workloads(budget, workload, namespace).fold(0, |sum, other| sum.saturating_add(other.replicas))
}

fn count_expected_pods(budget: &Budget, workload: &Workload, namespace: &NamespaceSnapshot) -> u32 {
    workload.replicas.saturating_add(count_other_replicas(budget, workload, namespace))
}

pub fn compute_headroom(pod: &Pod, workload: &Workload, namespace: &NamespaceSnapshot) -> DisruptionHeadroom {
    let budget = match namespace.list_budgets(pod)[..] {
        [] => return DisruptionHeadroom::All,
        [budget] if !budget.means_never() => budget,
        _ => return DisruptionHeadroom::Never,
    };
    let expected = count_expected_pods(budget, workload, namespace);
    // The API server goes by the budget's status, which lags a change of scale.
    let enforced = u32::try_from(budget.desired).unwrap_or(0);
    // Each other workload that the budget does not protect may get a replacement, which makes room for one more eviction.
    let count_max_evictions = |spare: u32| {
        let is_replaced_first = |other: &&Workload| other.surge().is_some() && (1..=spare).contains(&other.replicas);
        let replacement_count = list_other_workloads(budget, workload, namespace).filter(is_replaced_first).count();
        spare.max(expected.saturating_sub(enforced)).saturating_add(replacement_count as u32)
    };
    match expected.checked_sub(budget.compute_desired_healthy(expected)) {
        None => DisruptionHeadroom::Never,
        Some(0) => DisruptionHeadroom::WithSurge,
        Some(spare) if count_max_evictions(spare) < workload.replicas => DisruptionHeadroom::KeepsOne,
        Some(_) => DisruptionHeadroom::All,
    }
}

/// The healthy pods that `budget` demands before and after one of the workload's pods is detached. The disruption
/// controller resolves a Deployment's ReplicaSets to the Deployment, but counts a Rollout and its ReplicaSets apart.
fn compute_desired_healthy(budget: &Budget, workload: &Workload, namespace: &NamespaceSnapshot) -> (u32, u32) {
    let expected = count_expected_pods(budget, workload, namespace);
    let counted_twice = if workload.id.kind == OwnerKind::Rollout { workload.replicas } else { 0 };
    (budget.compute_desired_healthy(expected), budget.compute_desired_healthy(expected.saturating_add(counted_twice)))
}

/// Whether a detach makes `budget` demand more healthy pods.
pub fn is_raised_by_detach(budget: &Budget, workload: &Workload, namespace: &NamespaceSnapshot) -> bool {
    let (before, after) = compute_desired_healthy(budget, workload, namespace);
    after > before
}

/// Whether a detach makes `budget` demand more healthy pods than there are replicas.
pub fn is_blocked_by_detach(budget: &Budget, workload: &Workload, namespace: &NamespaceSnapshot) -> bool {
    let (before, after) = compute_desired_healthy(budget, workload, namespace);
    after > before && after > count_expected_pods(budget, workload, namespace)
}
