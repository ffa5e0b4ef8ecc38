//! Which protection a new pod gets.

use super::{
    delay::{Delay, compute_delay, get_effective_delay},
    record::{OriginalPod, restore_original},
    sidecar::{SidecarPlan, list_sidecar_warnings, plan_sidecar},
    traffic::{list_serving_containers, receives_traffic},
};
use crate::{
    config::{
        duration,
        settings::{DrainBy, PodSettings, Settings},
    },
    model::{
        container::Container,
        keys,
        pod::{OwnerKind, Pod},
        snapshot::{NamespaceSnapshot, SurgeObstacle},
        workload::{Strategy, Workload, ordinal},
    },
};

/// GKE gives a spot node's pods 15 s in all.
const GKE_SPOT_MAX_DELAY_SECONDS: i64 = 5;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Protection {
    /// A hook in each container that calls the sidecar.
    Sidecar(Box<SidecarPlan>),
    Delay(Delay),
    /// The shutdown stays as written. Holds and replace first still apply.
    None(NoDelayReason),
}

#[derive(Clone, Debug, PartialEq, Eq, strum::Display)]
pub enum NoDelayReason {
    #[strum(to_string = "the pod runs to completion")]
    RunsToCompletion,
    #[strum(to_string = "terminationGracePeriodSeconds is 0 or 1")]
    ShortGracePeriod,
    #[strum(to_string = "the pod has no owner")]
    NoOwner,
    /// SIGTERM may start a failover there.
    #[strum(to_string = "an operator's resource owns the pod")]
    OperatorOwner,
    #[strum(to_string = "the Deployment's strategy is Recreate")]
    RecreateStrategy,
    #[strum(to_string = "the pod is a sole replica that cannot be replaced first: {0}")]
    SoleReplica(SurgeObstacle),
    #[strum(to_string = "the pod receives no traffic")]
    NoTraffic,
    #[strum(to_string = "drainDelay is 0")]
    ZeroDrainDelay,
    #[strum(to_string = "the preStop hook of container {container} may start a StatefulSet's failover")]
    FailoverHook { container: String },
    #[strum(to_string = "the preStop hook of container {container} is neither a sleep nor an exec in an image that \
                         is known to have a shell; start the hook with a sleep, or add the image to shellImages")]
    HookNotDelayable { container: String },
    #[strum(to_string = "another mutating webhook removes the sleep field from preStop hooks, which makes the pod \
                         invalid; upgrade it to the API types of Kubernetes 1.29 or later")]
    HookEmptied,
}

/// The protection that the pod gets at its creation. A running pod is judged as its author wrote it.
pub fn select_protection(
    pod: &Pod,
    pod_settings: &PodSettings,
    namespace: &NamespaceSnapshot,
    settings: &Settings,
) -> Protection {
    select_for_original(&restore_original(pod), pod_settings, namespace, settings)
}

pub(super) fn select_for_original(
    original: &OriginalPod,
    pod_settings: &PodSettings,
    namespace: &NamespaceSnapshot,
    settings: &Settings,
) -> Protection {
    match plan_sidecar(&original.pod, pod_settings, namespace, settings) {
        Some(Ok(plan)) => Protection::Sidecar(plan.into()),
        _ => select_delay(original, pod_settings, namespace, settings).map_or_else(Protection::None, Protection::Delay),
    }
}

/// The delay of a pod that gets no sidecar.
pub fn select_delay(
    original: &OriginalPod,
    pod_settings: &PodSettings,
    namespace: &NamespaceSnapshot,
    settings: &Settings,
) -> Result<Delay, NoDelayReason> {
    let pod = &*original.pod;
    if pod.spec.runs_to_completion {
        return Err(NoDelayReason::RunsToCompletion);
    }
    if pod_settings.drain_by == DrainBy::Auto {
        check_delay_is_useful(pod, namespace)?;
    }
    let seconds = get_delay_seconds(pod, pod_settings);
    if seconds == 0 {
        return Err(NoDelayReason::ZeroDrainDelay);
    }
    // After the undo, only the recorded reason shows that a native sleep would be emptied again.
    let was_undone =
        get_fallback_reason(pod).is_some_and(|reason| reason.ends_with(&NoDelayReason::HookEmptied.to_string()));
    if original.has_emptied_hook || was_undone {
        return Err(NoDelayReason::HookEmptied);
    }
    let is_recorded = |container: &&Container| original.serving_containers.contains(&container.name);
    let mut serving_containers: Vec<_> = pod.spec.list_running_containers().filter(is_recorded).collect();
    if serving_containers.is_empty() {
        serving_containers = list_serving_containers(pod, namespace);
    }
    compute_delay(pod, &serving_containers, seconds, &settings.shell_images)
}

/// `drainDelay` in whole seconds, limited to what the pod's node allows.
pub fn get_delay_seconds(pod: &Pod, pod_settings: &PodSettings) -> i64 {
    let seconds = duration::seconds(pod_settings.drain_delay);
    if pod.spec.gke_spot { seconds.min(GKE_SPOT_MAX_DELAY_SECONDS) } else { seconds }
}

/// The rules of `drainBy: auto`: a pod is delayed only if traffic reaches it and has somewhere else to go.
fn check_delay_is_useful(pod: &Pod, namespace: &NamespaceSnapshot) -> Result<(), NoDelayReason> {
    let workload = namespace.find_workload(pod);
    match (pod.owner_kind(), workload) {
        _ if pod.spec.get_grace_seconds() <= 1 => Err(NoDelayReason::ShortGracePeriod),
        (None, _) => Err(NoDelayReason::NoOwner),
        (Some(OwnerKind::Other | OwnerKind::Job), _) => Err(NoDelayReason::OperatorOwner),
        (_, Some(Workload { strategy: Strategy::Recreate, .. })) => Err(NoDelayReason::RecreateStrategy),
        (_, Some(workload))
            if is_sole_replica(pod, workload)
                && let Err(obstacle) = namespace.find_surging_workload(pod) =>
        {
            Err(NoDelayReason::SoleReplica(obstacle))
        }
        _ if !receives_traffic(pod, namespace) => Err(NoDelayReason::NoTraffic),
        _ => Ok(()),
    }
}

fn is_sole_replica(pod: &Pod, workload: &Workload) -> bool {
    // An ordinal outside the range shows a scale-up that the watch has not reported yet.
    let is_in_range = match &workload.strategy {
        Strategy::StatefulSet(set) => ordinal(&pod.name).is_some_and(|ordinal| set.ordinals.contains(&ordinal)),
        _ => true,
    };
    workload.replicas == 1 && is_in_range
}

/// Whether a running pod has less than a new one would get, as when it is older than the opt-in or than `drainDelay`.
pub fn lacks_protection(pod: &Pod, namespace: &NamespaceSnapshot, settings: &Settings) -> bool {
    !pod.is_protected()
        || pod.spec.sidecar_path.is_none()
            && match select_protection(pod, &settings.resolve_overrides(pod, namespace), namespace, settings) {
                Protection::Sidecar(_) => true,
                Protection::Delay(delay) => get_effective_delay(pod, namespace) < delay.seconds,
                Protection::None(_) => false,
            }
}

/// One line for each annotation of the pod or its namespace that is not applied as written.
pub fn list_warnings(
    pod: &Pod,
    pod_settings: &PodSettings,
    namespace: &NamespaceSnapshot,
    settings: &Settings,
) -> Vec<String> {
    let sidecar_warnings = list_sidecar_warnings(&restore_original(pod).pod, pod_settings, namespace, settings);
    pod_settings.warnings.iter().cloned().chain(sidecar_warnings).collect()
}

/// Why the pod was created with less protection than it would otherwise get. The controller reports it in an Event.
pub fn get_fallback_reason(pod: &Pod) -> Option<&str> {
    pod.annotation(keys::FALLBACK_REASON)
}
