//! Whether a pod must wait for a replacement, and for how long.

use chrono::TimeDelta;

use super::{
    caller::Verb,
    context::{ReconcileContext, RequeueTimer},
    headroom::{self, DisruptionHeadroom},
    ownership::has_at_least,
};
use crate::{
    config::settings::{PodSettings, ReplaceFirst},
    model::{
        Time,
        pod::Pod,
        record::{CRASH_LOOP, Client, DeletionRecord, Phase, Replacement, SkipCause, Startup},
        snapshot::{NamespaceSnapshot, Sibling},
        workload::Workload,
    },
};

/// How long a delete waits for an unschedulable replacement. An eviction leaves the autoscaler its `deadline`.
const UNSCHEDULABLE_TIMEOUT: TimeDelta = TimeDelta::seconds(3);
/// cluster-autoscaler gives up on a pod after two minutes, and retries every 10 s.
const AUTOSCALER_TIMEOUT: TimeDelta = TimeDelta::seconds(100);

/// The Deployment or the Rollout that may become the pod's controller, so that its ReplicaSet starts another pod.
pub fn find_detach_target<'a>(
    pod: &Pod,
    pod_settings: &PodSettings,
    namespace: &'a NamespaceSnapshot,
) -> Option<&'a Workload> {
    let workload =
        namespace.find_surging_workload(pod).ok().filter(|_| pod_settings.replace_first != ReplaceFirst::Never)?;
    let can_rejoin = || namespace.find_replica_set(pod).is_some_and(|set| Some(&*set.id.name) == pod.created_by());
    let blocks_budget =
        namespace.list_budgets(pod).iter().any(|budget| headroom::is_blocked_by_detach(budget, workload, namespace));
    (!blocks_budget && (pod.is_detached() || can_rejoin())).then_some(workload)
}

/// How many other pods must be available before a request for this one is allowed.
#[derive(Clone, Copy, Debug)]
pub struct Requirement<'a> {
    pub workload: &'a Workload,
    pub pod_count: u32,
    /// The budget refuses until they are, so the wait has no deadline.
    pub is_for_budget: bool,
}

/// It reads no other pod, so the webhook can tell by itself that a request need not wait.
pub fn find_requirement<'a>(
    pod: &Pod,
    verb: Verb,
    pod_settings: &PodSettings,
    namespace: &'a NamespaceSnapshot,
) -> Option<Requirement<'a>> {
    let workload = find_detach_target(pod, pod_settings, namespace)?;
    let headroom = match verb {
        Verb::Evict => headroom::compute_headroom(pod, workload, namespace),
        Verb::Delete | Verb::DeleteCollection => DisruptionHeadroom::All,
    };
    let shares_budget =
        || namespace.list_budgets(pod).iter().any(|it| headroom::count_other_replicas(it, workload, namespace) > 0);
    let pod_count = match headroom {
        DisruptionHeadroom::Never => 0,
        _ if pod_settings.replace_first == ReplaceFirst::Always => workload.replicas,
        // The budget alone would ignore minReadySeconds, or count another workload's extra pod.
        DisruptionHeadroom::WithSurge if workload.replicas == 1 || shares_budget() => workload.replicas,
        // The API server keeps a Ready pod by itself.
        DisruptionHeadroom::WithSurge | DisruptionHeadroom::KeepsOne => 0,
        DisruptionHeadroom::All => workload.replicas.min(namespace.list_services(pod).next().is_some().into()),
    };
    let is_for_budget = headroom == DisruptionHeadroom::WithSurge;
    (pod_count > 0).then_some(Requirement { workload, pod_count, is_for_budget })
}

impl Requirement<'_> {
    /// A canary's pod does not stand in for a stable one. A pod of the same ReplicaSet always does, because a Service
    /// may select on a label that pods get later, such as a leader's.
    pub fn is_met(&self, pod: &Pod, namespace: &NamespaceSnapshot, timer: &RequeueTimer) -> bool {
        let services: Vec<_> = namespace.list_services(pod).collect();
        let min_ready = if pod.is_detached() { self.workload.min_ready() } else { TimeDelta::zero() };
        let can_take_over = |other: &Sibling| {
            other.is_staying()
                && other
                    .pod
                    .ready_since()
                    .is_some_and(|since| min_ready.is_zero() || timer.has_reached(since + min_ready))
                && (other.pod.created_by() == pod.created_by() || services.iter().all(|it| it.selects(other.pod)))
        };
        has_at_least(self.pod_count, namespace.list_siblings(pod, self.workload, timer.now()).filter(can_take_over))
    }
}

/// The workload's new pod that is closest to being available.
pub fn find_replacement(context: &ReconcileContext, workload: &Workload) -> Option<Replacement> {
    let ReconcileContext { pod, namespace, timer, .. } = *context;
    let get_startup = |other: &Pod| match other.ready_since() {
        Some(since) => {
            let available = since + workload.min_ready();
            (!timer.has_reached(available)).then_some(Startup::Ready { since, available })
        }
        None => Some(other.startup_failure.as_deref().cloned().unwrap_or(Startup::Starting)),
    };
    let rank_progress = |startup: &Startup| match startup {
        Startup::Ready { available, .. } => (3, timer.now() - *available),
        Startup::Starting => (2, TimeDelta::zero()),
        Startup::Failing(_) => (1, TimeDelta::zero()),
        Startup::Unschedulable(_) => (0, TimeDelta::zero()),
    };
    let attached = namespace
        .list_siblings(pod, workload, timer.now())
        .filter(|other| other.is_staying() && !other.pod.is_detached());
    let candidates = attached.filter_map(|other| Some((other.pod, get_startup(other.pod)?)));
    let (best, startup) = candidates.max_by_key(|(other, startup)| (rank_progress(startup), other.created))?;
    Some(Replacement { name: best.name.to_string(), startup })
}

/// Why the pod's own replacement is not going to become available.
pub fn find_failure(context: &ReconcileContext, startup: Option<&Startup>) -> Option<SkipCause> {
    let ReconcileContext { pod, namespace, timer, .. } = *context;
    let set = namespace.find_replica_set(pod)?;
    let attached_count = namespace.list_siblings(pod, set, timer.now()).filter(|other| other.pod.is_active()).count();
    let missing_count = (set.replicas as usize).saturating_sub(attached_count);
    if set.replica_failure.is_some() {
        // Of the detached pods, only as many give up as the ReplicaSet failed to replace.
        let is_ahead = |other: &&std::sync::Arc<Pod>| {
            other.name < pod.name && other.is_active() && other.former_owner() == Some(&set.id)
        };
        let has_no_replacement = !pod.is_detached() || namespace.pods.values().filter(is_ahead).count() < missing_count;
        return has_no_replacement.then_some(SkipCause::CreateFailed);
    }
    // While a pod is missing, the one that crashes is an older sibling.
    let is_crashing = matches!(startup, Some(Startup::Failing(reason)) if reason == CRASH_LOOP);
    (is_crashing && pod.is_detached() && missing_count == 0).then_some(SkipCause::CrashLoop)
}

/// When the wait ends although the requirement is not met, and for what cause.
pub fn compute_timeout(
    context: &ReconcileContext,
    record: &DeletionRecord,
    workload: &Workload,
    startup: Option<&Startup>,
) -> (Time, SkipCause) {
    let ReconcileContext { pod, snapshot, timer, .. } = *context;
    let deadline = record.compute_deadline(timer.now());
    match (record.client, startup, &record.phase) {
        _ if snapshot.loses_node(pod) => (timer.now(), SkipCause::NodeInterrupted),
        (Some(Client::Delete { since }), Some(Startup::Unschedulable(_)), _) => {
            (deadline.min(since + UNSCHEDULABLE_TIMEOUT), SkipCause::Unschedulable)
        }
        // A replacement that the watch has not reported yet is assumed to be starting.
        (
            Some(Client::Evict),
            None | Some(Startup::Starting | Startup::Ready { .. }),
            Phase::AwaitingReplacement { since, .. },
        ) => (deadline.max(*since + compute_startup_allowance(context, workload)), SkipCause::Deadline),
        (_, Some(Startup::Unschedulable(_)), _) => (deadline, SkipCause::Unschedulable),
        _ => (deadline, SkipCause::Deadline),
    }
}

/// How long an eviction waits for a replacement that is starting: twice the time that the old pod took.
fn compute_startup_allowance(context: &ReconcileContext, workload: &Workload) -> TimeDelta {
    let ReconcileContext { pod, namespace, snapshot, pod_settings, settings, .. } = *context;
    let node = snapshot.nodes.get(&*pod.node);
    if pod_settings.own_deadline || node.is_some_and(|node| node.spot) {
        return TimeDelta::zero();
    }
    let progress_deadline = workload.rolling_update().map_or(TimeDelta::zero(), |update| update.progress_deadline);
    // A later transition of Ready is a flap, and says nothing about the start.
    let startup_time = pod.ready_since().map(|since| since - pod.created).filter(|time| *time * 2 < progress_deadline);
    let allowance =
        (startup_time.unwrap_or_default() * 2 + workload.min_ready()).min(progress_deadline).min(settings.max_deadline);
    let is_autoscaler_limited = node.is_some_and(|node| node.scaling_down) && namespace.list_budgets(pod).is_empty();
    if is_autoscaler_limited { allowance.min(AUTOSCALER_TIMEOUT) } else { allowance }
}
