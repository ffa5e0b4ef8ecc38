//! What can still go wrong for a workload that has opted in.

use std::collections::BTreeSet;

use super::{
    forecast::{Forecast, PlanContext},
    inventory::WorkloadGroup,
    node_drain::is_ignored_by_drain,
};
use crate::{
    config::{duration, opt_in, settings::ReplaceFirst},
    deletion::headroom::DisruptionHeadroom,
    injection::{
        delay::get_effective_delay,
        protection::{self, NoDelayReason, Protection},
        sidecar::{SidecarObstacle, list_sidecar_warnings, plan_sidecar},
        startup_probe::StartupProbe,
        traffic::list_traffic_services,
    },
    model::{keys, pod::Pod, snapshot::SurgeObstacle},
};

/// The default of cluster-autoscaler's `--max-graceful-termination-sec`, which replaces any longer grace period.
pub const AUTOSCALER_MAX_GRACE_SECONDS: i64 = 600;
const NODE_POOL_LABEL: &str = "karpenter.sh/nodepool";

#[derive(Clone, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Risk {
    /// The workload is down whenever its pod is deleted. Without an obstacle, replace first is turned off.
    SoleReplica(Option<SurgeObstacle>),
    /// The only replica can run on one node alone, so a drain of that node cannot replace it.
    PinnedReplica {
        node_name: String,
    },
    /// No pod is ever evicted. With several budgets, the API server refuses every eviction.
    BudgetBlocksDrains {
        budgets: Vec<String>,
    },
    /// The budget allows only an eviction that is already being requested.
    BudgetStopsKarpenter {
        budgets: Vec<String>,
    },
    /// These containers receive traffic before they listen.
    NoReadinessProbe(Vec<StartupProbe>),
    /// The pod gets no delay because of this container's preStop hook.
    OwnHook {
        container: String,
        may_fail_over: bool,
        delay_seconds: i64,
    },
    /// A Service sends traffic to a pod that gets no delay.
    NoSleep(NoDelayReason),
    /// The pod's node allows less than `drainDelay`.
    ShortSleep {
        seconds: i64,
    },
    /// Running pods have less delay than a new one would get, or lack its sidecar.
    NoSleepYet {
        pod_names: Vec<String>,
        current_seconds: i64,
    },
    /// Running pods relied on the readiness gate of a release before 0.3.0.
    GateRemoved {
        pod_names: Vec<String>,
    },
    /// Running pods got less than their template shows, as when another webhook added a container.
    ReducedProtection {
        pod_names: Vec<String>,
        reason: String,
    },
    /// An eviction stops the pod before it completes.
    CutShort,
    NoSidecar(SidecarObstacle),
    /// An admission policy rejects the pod with the sidecar.
    SidecarRefused {
        message: String,
    },
    SidecarImagePull {
        pod_names: Vec<String>,
        message: String,
    },
    PodsNotCreated {
        message: String,
    },
    /// cluster-autoscaler shortens the grace period that the sidecar's deadline needs.
    AutoscalerCutsDeadline {
        required_seconds: i64,
    },
    /// Karpenter terminates the node before the deadline and the grace period have passed.
    KarpenterCutsDeadline {
        node_pool: String,
        limit_seconds: i64,
        required_seconds: i64,
    },
    Annotation(String),
}

/// `next` is the forecast for the group's next pod.
pub fn list_risks(group: &WorkloadGroup, next: &Forecast, context: PlanContext) -> Vec<Risk> {
    let mut risks = Vec::from_iter(check_budget(next));
    risks.extend(check_pod_creation(group, next));
    if next.protection.is_some() {
        let is_unguarded_job = next.pod.spec.runs_to_completion && next.list_holds().is_empty() && !has_sidecar(next);
        risks.extend(check_sole_replica(group, next));
        risks.extend(check_delay(next));
        risks.extend(check_probes(next));
        risks.extend(is_unguarded_job.then_some(Risk::CutShort));
        risks.extend(check_deadline(group, next, context));
        risks.extend(check_running_pods(group, next, context));
        risks.extend(check_annotations(group, next, context));
    }
    risks
}

fn has_sidecar(next: &Forecast) -> bool {
    matches!(next.protection, Some(Protection::Sidecar(_)))
}

fn has_traffic(next: &Forecast) -> bool {
    list_traffic_services(&next.pod, &next.namespace).next().is_some()
}

fn check_budget(next: &Forecast) -> Option<Risk> {
    match next.headroom {
        _ if is_ignored_by_drain(&next.pod) => None,
        _ if next.is_never_evicted() => Some(Risk::BudgetBlocksDrains { budgets: next.list_budget_names() }),
        DisruptionHeadroom::WithSurge => Some(Risk::BudgetStopsKarpenter { budgets: next.list_budget_names() }),
        _ => None,
    }
}

/// Why the workload's controller cannot create pods. Only replica sets have a condition for that; others have Events.
pub fn find_create_failure<'a>(group: &WorkloadGroup<'a>) -> Option<&'a str> {
    let mut workloads = group.replica_sets.iter().chain(&group.workload).filter(|workload| workload.replicas > 0);
    let lacks_pods = group.pods.len() < group.get_desired_pod_count().unwrap_or(1) as usize;
    let event = group.last_create_failure.filter(|it| lacks_pods && Some(it.time) >= group.last_pod_creation);
    workloads.find_map(|workload| workload.replica_failure.as_deref()).or(event.map(|event| &*event.message))
}

fn check_pod_creation(group: &WorkloadGroup, next: &Forecast) -> Option<Risk> {
    let message = find_create_failure(group)?.to_owned();
    // A policy need not name the container that it rejects.
    let lowercase_message = message.to_lowercase();
    let may_concern_sidecar = [keys::SIDECAR, "image", "registr"].iter().any(|word| lowercase_message.contains(word));
    Some(match has_sidecar(next) && may_concern_sidecar {
        true => Risk::SidecarRefused { message },
        false => Risk::PodsNotCreated { message },
    })
}

fn check_sole_replica(group: &WorkloadGroup, next: &Forecast) -> Option<Risk> {
    group.workload.filter(|workload| workload.replicas == 1)?;
    match next.namespace.find_surging_workload(&next.pod) {
        Err(obstacle) => Some(Risk::SoleReplica(Some(obstacle))),
        Ok(_) if next.pod_settings.replace_first == ReplaceFirst::Never => {
            (!next.namespace.services.is_empty()).then_some(Risk::SoleReplica(None))
        }
        Ok(_) => Some(Risk::PinnedReplica { node_name: group.template?.placement.get_pinned_node()?.into() }),
    }
}

/// Whether requests can still arrive after SIGTERM.
fn check_delay(next: &Forecast) -> Option<Risk> {
    let delay_seconds = protection::get_delay_seconds(&next.pod, &next.pod_settings);
    match next.protection.as_ref().filter(|_| has_traffic(next))? {
        Protection::None(NoDelayReason::HookNotDelayable { container }) => {
            Some(Risk::OwnHook { container: container.clone(), may_fail_over: false, delay_seconds })
        }
        Protection::None(NoDelayReason::FailoverHook { container }) => {
            Some(Risk::OwnHook { container: container.clone(), may_fail_over: true, delay_seconds })
        }
        Protection::None(
            reason @ (NoDelayReason::NoOwner
            | NoDelayReason::OperatorOwner
            | NoDelayReason::ZeroDrainDelay
            | NoDelayReason::ShortGracePeriod),
        ) => Some(Risk::NoSleep(reason.clone())),
        Protection::None(_) => None,
        Protection::Delay(_) | Protection::Sidecar(_) => {
            let is_shortened = delay_seconds < duration::seconds(next.pod_settings.drain_delay);
            is_shortened.then_some(Risk::ShortSleep { seconds: delay_seconds })
        }
    }
}

fn check_probes(next: &Forecast) -> Option<Risk> {
    let probes = next.list_missing_probes();
    (!probes.is_empty() && !next.pod_settings.add_startup_probe).then_some(Risk::NoReadinessProbe(probes))
}

/// A hold that outlasts cluster-autoscaler's retries only cancels the scale-down, so it is not cut.
fn check_deadline(group: &WorkloadGroup, next: &Forecast, context: PlanContext) -> Option<Risk> {
    let node_pools = &context.input.node_pool_grace_seconds;
    let is_held = !next.list_holds().is_empty();
    if node_pools.is_empty() {
        let is_cut = has_sidecar(next)
            && next.grace_seconds > AUTOSCALER_MAX_GRACE_SECONDS
            && !group.template.is_some_and(|template| template.blocks_scale_down);
        return is_cut.then_some(Risk::AutoscalerCutsDeadline { required_seconds: next.grace_seconds });
    }
    let required_pool = group.template.and_then(|template| template.placement.get_required_value(NODE_POOL_LABEL));
    let eligible_pools = node_pools.iter().filter(|(name, _)| required_pool.is_none_or(|required| required == *name));
    let (limit_seconds, node_pool) = eligible_pools.filter_map(|(name, seconds)| Some(((*seconds)?, name))).min()?;
    let hold_seconds = if is_held { duration::seconds(next.pod_settings.deadline) } else { 0 };
    let required_seconds = next.grace_seconds.saturating_add(hold_seconds);
    let is_cut = (is_held || has_sidecar(next)) && required_seconds > limit_seconds;
    is_cut.then(|| Risk::KarpenterCutsDeadline { node_pool: node_pool.clone(), limit_seconds, required_seconds })
}

/// Compares the running pods with what a new one would get. Before the opt-in they all have less, which is not listed.
fn check_running_pods(group: &WorkloadGroup, next: &Forecast, context: PlanContext) -> Vec<Risk> {
    let PlanContext { input, settings, .. } = context;
    let is_opted_in = |pod: &&Pod| opt_in::is_opted_in(pod, &input.snapshot).unwrap_or(pod.is_protected());
    let list_pods = || group.pods.iter().map(|pod| &***pod).filter(is_opted_in);
    let list_names = |pods: &[&Pod]| pods.iter().map(|pod| pod.name.to_string()).collect::<Vec<_>>();
    let get_delay = |pod: &Pod| get_effective_delay(pod, &next.namespace);
    let has_own_hook_risk = matches!(check_delay(next), Some(Risk::OwnHook { .. }));
    let is_outdated = |pod: &&Pod| {
        pod.spec.sidecar_path.is_none()
            && match &next.protection {
                Some(Protection::Sidecar(_)) => true,
                Some(Protection::Delay(delay)) => get_delay(pod) < delay.seconds,
                _ => has_own_hook_risk && pod.has_gate(),
            }
    };
    // A rollout does not help a pod whose own mutation fell back, because its successor's would too.
    let get_fallback_reason = |pod: &'_ Pod| {
        protection::get_fallback_reason(pod)
            .filter(|_| !protection::lacks_protection(pod, &next.namespace, settings))
            .map(String::from)
    };
    let (reduced, outdated): (Vec<_>, Vec<_>) =
        list_pods().filter(is_outdated).partition(|pod| get_fallback_reason(pod).is_some());
    let (gated, outdated): (Vec<_>, Vec<_>) = outdated.into_iter().partition(|pod| pod.has_gate());
    let unpulled: Vec<_> = list_pods().filter(|pod| input.sidecar_pull_failures.contains_key(&pod.uid)).collect();
    let pull_failure = unpulled.first().and_then(|pod| input.sidecar_pull_failures.get(&pod.uid));
    let risks = [
        pull_failure
            .map(|message| Risk::SidecarImagePull { pod_names: list_names(&unpulled), message: message.clone() }),
        (!gated.is_empty()).then(|| Risk::GateRemoved { pod_names: list_names(&gated) }),
        (outdated.iter().map(|pod| get_delay(pod)).min())
            .map(|current_seconds| Risk::NoSleepYet { pod_names: list_names(&outdated), current_seconds }),
        (reduced.first().and_then(|pod| get_fallback_reason(pod)))
            .map(|reason| Risk::ReducedProtection { pod_names: list_names(&reduced), reason }),
    ];
    risks.into_iter().flatten().collect()
}

fn check_annotations(group: &WorkloadGroup, next: &Forecast, context: PlanContext) -> Vec<Risk> {
    let Forecast { pod, pod_settings, namespace, .. } = next;
    let settings = context.settings;
    let mut warnings = BTreeSet::from_iter(pod_settings.warnings.iter().cloned());
    let mut risks = Vec::new();
    match plan_sidecar(pod, pod_settings, namespace, settings) {
        Some(Err(obstacle)) => risks.push(Risk::NoSidecar(obstacle)),
        _ => warnings.extend(list_sidecar_warnings(pod, pod_settings, namespace, settings)),
    }
    // A running pod may have been annotated after its creation.
    warnings.extend(group.pods.iter().flat_map(|pod| settings.resolve_overrides(pod, namespace).warnings));
    risks.extend(warnings.into_iter().map(Risk::Annotation));
    risks
}
