//! What `kubectl drain` of one node does to a workload, and how long that takes. Pods are taken as they run now.

use chrono::TimeDelta;

use super::{
    forecast::{Forecast, PlanContext},
    inventory::WorkloadGroup,
    risk::find_create_failure,
};
use crate::{
    config::{duration, settings::ReplaceFirst},
    deletion::{
        caller::Verb,
        context::{ReconcileContext, RequeueTimer},
        headroom::DisruptionHeadroom,
        holds, replacement,
    },
    injection::{delay::get_sleep_seconds, protection::Protection},
    model::{
        budget::{self, EvictionRuling},
        keys,
        pod::{OwnerKind, Pod},
        record::{Client, DeletionRecord, Phase, Startup},
        workload::Workload,
    },
};

/// `kubectl drain` repeats a refused eviction at this interval.
const RETRY_INTERVAL_SECONDS: i64 = 5;
/// The start-up time of a workload whose pods do not show theirs.
const DEFAULT_STARTUP_SECONDS: i64 = 10;
/// A pod that turned Ready later than this after its creation has flapped, which says nothing about its start.
const MAX_STARTUP_SECONDS: i64 = 300;

/// The worst comes first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    /// Budgets refuse an eviction until someone intervenes.
    Blocked {
        budgets: Vec<String>,
        cause: BlockCause,
    },
    /// No pod is Ready for a time.
    Down(DownCause),
    /// The pod runs to completion, and is stopped before that.
    Interrupted,
    /// The pod is kept until its holds are lifted or its deadline passes.
    Held,
    ReplacedFirst,
    /// Its budget admits the evictions in several batches.
    Batched {
        batch_size: u32,
        surge_count: u32,
    },
    /// Other pods serve meanwhile, or none was Ready.
    Moved {
        ready_elsewhere_count: usize,
    },
    /// The pod is a DaemonSet's, or a static one.
    Ignored,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BlockCause {
    NoHeadroom,
    /// Too few pods are healthy now.
    Unhealthy,
    NoReplacement(ReplacementObstacle),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DownCause {
    NoReplacement(ReplacementObstacle),
    NoOwner,
    /// The wait for the replacement ends before that has started.
    SlowStartup {
        startup_seconds: i64,
        timeout_seconds: i64,
    },
    Restart,
}

/// Why no replacement starts on another node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReplacementObstacle {
    /// No other schedulable node satisfies the template.
    Pinned,
    CreateFailed,
}

#[derive(Clone, Debug)]
pub struct DrainForecast {
    /// The workload's pods on the node.
    pub pod_count: usize,
    pub outcome: Outcome,
    /// `None` if the drain is blocked.
    pub duration: Option<DrainDuration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DrainDuration {
    /// If holds are lifted at once, the sidecar finds no work, and containers exit on SIGTERM.
    pub seconds: i64,
    /// If holds last until their deadline, and containers use their whole grace period.
    pub max_seconds: i64,
}

impl DrainDuration {
    pub fn take_longer(self, other: Self) -> Self {
        Self { seconds: self.seconds.max(other.seconds), max_seconds: self.max_seconds.max(other.max_seconds) }
    }
}

/// Whether a drain leaves the pod on its node.
pub fn is_ignored_by_drain(pod: &Pod) -> bool {
    pod.owner_kind() == Some(OwnerKind::DaemonSet) || pod.annotation(keys::MIRROR).is_some()
}

/// `None` if the workload has no pod on the node. The snapshot must show the node as draining.
pub fn forecast_drain(node_name: &str, group: &WorkloadGroup, context: PlanContext) -> Option<DrainForecast> {
    let (local_pods, remote_pods): (Vec<_>, Vec<_>) = group.pods.iter().copied().partition(|it| *it.node == *node_name);
    let drain = WorkloadDrain {
        context,
        ready_local_count: local_pods.iter().filter(|pod| pod.is_ready()).count().try_into().unwrap_or(u32::MAX),
        ready_elsewhere_count: remote_pods.iter().filter(|pod| pod.is_ready()).count(),
        obstacle: local_pods.first().and_then(|_| find_obstacle(node_name, group, context)),
        bypasses_scheduler: group.template.is_some_and(|template| template.placement.has_node_name),
        startup_seconds: estimate_startup_seconds(group),
    };
    let forecast_pod = |pod: &Pod| {
        let mut forecast = Forecast::for_running_pod(pod, group, context);
        // All pods on the node are evicted together, so none of them can take over from another.
        forecast.namespace.pods.extend(remote_pods.iter().map(|&pod| (pod.name.clone(), pod.clone())));
        drain.forecast_eviction(&forecast)
    };
    let (outcome, duration) = local_pods.iter().map(|pod| forecast_pod(pod)).reduce(|first, second| {
        (first.0.min(second.0), first.1.zip(second.1).map(|(first, second)| first.take_longer(second)))
    })?;
    Some(DrainForecast { pod_count: local_pods.len(), outcome, duration })
}

fn find_obstacle(node_name: &str, group: &WorkloadGroup, context: PlanContext) -> Option<ReplacementObstacle> {
    let placement = &group.template?.placement;
    let is_pinned = match &context.input.schedulable_nodes {
        Some(nodes) => {
            placement.excludes_all(nodes.iter().map(|(name, labels)| (&**name, labels)).filter(|it| it.0 != node_name))
        }
        None => placement.get_pinned_node().is_some(),
    };
    let create_failure = find_create_failure(group).map(|_| ReplacementObstacle::CreateFailed);
    create_failure.or(is_pinned.then_some(ReplacementObstacle::Pinned))
}

/// The median time from creation to readiness of the workload's pods.
fn estimate_startup_seconds(group: &WorkloadGroup) -> i64 {
    let samples = group.pods.iter().filter_map(|pod| Some(duration::seconds(pod.ready_since()? - pod.created)));
    let mut samples: Vec<_> = samples.filter(|seconds| *seconds <= MAX_STARTUP_SECONDS).collect();
    samples.sort_unstable();
    samples.get(samples.len() / 2).map_or(DEFAULT_STARTUP_SECONDS, |seconds| (*seconds).max(1))
}

/// When the first retry after `seconds` is sent.
fn round_up_to_retry(seconds: i64) -> i64 {
    seconds.saturating_add(RETRY_INTERVAL_SECONDS - 1) / RETRY_INTERVAL_SECONDS * RETRY_INTERVAL_SECONDS
}

struct WorkloadDrain<'a> {
    context: PlanContext<'a>,
    ready_local_count: u32,
    ready_elsewhere_count: usize,
    obstacle: Option<ReplacementObstacle>,
    bypasses_scheduler: bool,
    startup_seconds: i64,
}

/// How a budget paces the evictions. Each batch after the first waits for the previous one's replacements.
#[derive(Default)]
struct Pacing {
    batch_size: u32,
    surge_count: u32,
    wait_count: u32,
}

impl WorkloadDrain<'_> {
    fn forecast_eviction(&self, forecast: &Forecast) -> (Outcome, Option<DrainDuration>) {
        let (pod, now) = (&forecast.pod, self.context.now);
        if is_ignored_by_drain(pod) {
            return (Outcome::Ignored, Some(DrainDuration::default()));
        }
        let timer = RequeueTimer::new(now);
        let reconcile = ReconcileContext {
            pod,
            namespace: &forecast.namespace,
            snapshot: &self.context.input.snapshot,
            pod_settings: &forecast.pod_settings,
            settings: self.context.settings,
            timer: &timer,
        };
        let pacing = match self.compute_pacing(forecast, &reconcile) {
            Ok(pacing) => pacing,
            Err(cause) => return (Outcome::Blocked { budgets: forecast.list_budget_names(), cause }, None),
        };
        let requirement =
            forecast.find_requirement(Verb::Evict).filter(|it| !it.is_met(pod, &forecast.namespace, &timer));
        let (replacement_seconds, replacement_failure) = match requirement {
            Some(requirement) => self.await_replacement(&reconcile, requirement.workload, requirement.is_for_budget),
            None => (0, Some(self.obstacle.map_or(DownCause::Restart, DownCause::NoReplacement))),
        };
        let is_held = forecast.protection.is_some()
            && holds::is_held(pod, None, now)
            && !self.context.input.snapshot.loses_node(pod);
        let keeps_ready_pod = self.ready_elsewhere_count > 0 || !pod.is_ready() || pacing.wait_count > 0;
        let outcome = match replacement_failure {
            _ if pod.spec.runs_to_completion && !is_held => Outcome::Interrupted,
            _ if pod.spec.runs_to_completion => Outcome::Held,
            _ if pod.spec.owner.is_none() => Outcome::Down(DownCause::NoOwner),
            Some(cause) if !keeps_ready_pod => Outcome::Down(cause),
            _ if is_held => Outcome::Held,
            None => Outcome::ReplacedFirst,
            _ if pacing.wait_count > 0 => {
                Outcome::Batched { batch_size: pacing.batch_size, surge_count: pacing.surge_count }
            }
            _ => Outcome::Moved { ready_elsewhere_count: self.ready_elsewhere_count },
        };
        let hold_seconds = if is_held { duration::seconds(forecast.pod_settings.deadline) } else { 0 };
        let compute_seconds = |hold_seconds: i64, shutdown_seconds: i64| {
            // A StatefulSet creates a replacement only once the old pod is gone.
            let serial_seconds = if pod.owner_kind() == Some(OwnerKind::StatefulSet) { shutdown_seconds } else { 0 };
            let batch_seconds = round_up_to_retry(serial_seconds.saturating_add(hold_seconds + self.startup_seconds));
            let budget_seconds = batch_seconds.saturating_mul(pacing.wait_count.into());
            let wait_seconds = budget_seconds.saturating_add(hold_seconds).max(replacement_seconds);
            round_up_to_retry(wait_seconds).saturating_add(shutdown_seconds)
        };
        let duration = DrainDuration {
            seconds: compute_seconds(0, get_min_shutdown_seconds(forecast)),
            max_seconds: compute_seconds(hold_seconds, pod.spec.get_grace_seconds()),
        };
        (outcome, Some(duration))
    }

    fn compute_pacing(&self, forecast: &Forecast, reconcile: &ReconcileContext) -> Result<Pacing, BlockCause> {
        let pod = &forecast.pod;
        let allowed_count = match budget::evaluate_eviction(&forecast.namespace.list_budgets(pod), pod) {
            _ if !pod.is_running() => return Ok(Pacing::default()),
            EvictionRuling::Free => return Ok(Pacing::default()),
            EvictionRuling::Disrupts(budget) => budget.allowed.unsigned_abs(),
            EvictionRuling::Refused(_) => 0,
        };
        let surge_count = match forecast.find_surge_candidate() {
            Some(_) if forecast.pod_settings.replace_first == ReplaceFirst::Always => self.ready_local_count,
            Some(candidate) => candidate.count_slots(reconcile),
            None => 0,
        };
        let batch_size = allowed_count.saturating_add(surge_count);
        let waiting_count = self.ready_local_count.max(1).saturating_sub(allowed_count);
        let is_unhealthy = matches!(forecast.headroom, DisruptionHeadroom::KeepsOne | DisruptionHeadroom::All);
        match self.obstacle.filter(|_| waiting_count > 0 && !self.bypasses_scheduler) {
            _ if batch_size == 0 && is_unhealthy => Err(BlockCause::Unhealthy),
            _ if batch_size == 0 => Err(BlockCause::NoHeadroom),
            Some(obstacle) => Err(BlockCause::NoReplacement(obstacle)),
            None => Ok(Pacing { batch_size, surge_count, wait_count: waiting_count.div_ceil(batch_size) }),
        }
    }

    /// How long the eviction waits for a replacement, and why that leaves none on another node.
    fn await_replacement(
        &self,
        reconcile: &ReconcileContext,
        workload: &Workload,
        is_for_budget: bool,
    ) -> (i64, Option<DownCause>) {
        let now = self.context.now;
        let record = DeletionRecord {
            phase: Phase::AwaitingReplacement { since: now, until: None, replacement: None },
            client: Some(Client::Evict),
            ..DeletionRecord::new("", reconcile.pod_settings.deadline, now)
        };
        let compute_timeout_seconds = |startup: Startup| {
            let (until, _) = replacement::compute_timeout(reconcile, &record, workload, Some(&startup));
            duration::seconds((until - now).max(TimeDelta::zero()))
        };
        let startup_seconds = self.startup_seconds + duration::seconds(workload.min_ready());
        let timeout_seconds = compute_timeout_seconds(Startup::Starting);
        let failure = self.obstacle.map(DownCause::NoReplacement);
        match self.obstacle {
            Some(ReplacementObstacle::CreateFailed) => (0, failure),
            Some(ReplacementObstacle::Pinned) if self.bypasses_scheduler => (startup_seconds, failure),
            Some(ReplacementObstacle::Pinned) => {
                (compute_timeout_seconds(Startup::Unschedulable(String::new())), failure)
            }
            None if is_for_budget || startup_seconds <= timeout_seconds => (startup_seconds, None),
            None => (timeout_seconds, Some(DownCause::SlowStartup { startup_seconds, timeout_seconds })),
        }
    }
}

/// How long the preStop hooks of a running pod take at least.
fn get_min_shutdown_seconds(forecast: &Forecast) -> i64 {
    let spec = &forecast.pod.spec;
    let grace_seconds = spec.get_grace_seconds();
    match &forecast.protection {
        Some(Protection::Sidecar(plan)) if spec.sidecar_path.is_some() => plan.drain_delay_seconds.min(grace_seconds),
        _ => spec.list_running_containers().map(|it| get_sleep_seconds(it, grace_seconds)).max().unwrap_or(0),
    }
}
