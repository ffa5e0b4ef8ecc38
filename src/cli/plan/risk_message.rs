//! The message, the fix and the `kubectl patch` command of each risk.

use serde::Serialize;
use serde_json::Value;

use crate::{
    cli::{count, some_of},
    injection::protection::NoDelayReason,
    model::{
        Time,
        keys::{DEADLINE, DRAIN_BY, DRAIN_DELAY, REPLACE_FIRST, WAIT_FOR},
        snapshot::SurgeObstacle,
    },
    plan::{
        forecast::Forecast,
        inventory::WorkloadGroup,
        patch::{Patch, PatchType, build_patch},
        risk::{AUTOSCALER_MAX_GRACE_SECONDS, Risk},
    },
};

#[derive(Serialize)]
pub struct RiskEntry {
    pub id: &'static str,
    pub message: String,
    pub fix: String,
    pub patch: Option<PatchEntry>,
}

#[derive(Serialize)]
pub struct PatchEntry {
    kind: &'static str,
    name: String,
    r#type: PatchType,
    body: Value,
    pub command: String,
}

impl RiskEntry {
    pub fn build(risk: &Risk, group: &WorkloadGroup, next: &Forecast, now: Time) -> Self {
        let (message, fix) = describe_risk(risk);
        let patch = build_patch(risk, group, next, now).map(|patch| PatchEntry::build(patch, group.namespace));
        Self { id: risk.into(), message, fix, patch }
    }
}

impl PatchEntry {
    fn build(Patch { kind, name, patch_type, body }: Patch, namespace: &str) -> Self {
        let target = format!("{kind}").to_lowercase() + "/" + &name;
        let namespace_flag =
            if kind.is_namespaced() { format!(" -n {}", quote_word(namespace)) } else { String::new() };
        let (target, quoted_body) = (quote_word(&target), quote_word(&body.to_string()));
        let command = format!("kubectl patch{namespace_flag} {target} --type={patch_type} -p {quoted_body}");
        Self { kind: kind.into(), name, r#type: patch_type, body, command }
    }
}

/// Makes `word` one literal argument in a POSIX shell. Nothing has validated the names in a manifest.
pub fn quote_word(word: &str) -> String {
    match !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-./".contains(&byte)) {
        true => word.into(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}

pub fn describe_blocking_budgets(budgets: &[String]) -> String {
    match budgets {
        [budget] => format!("budget {budget} allows no eviction even when every pod is healthy"),
        _ => format!("Kubernetes evicts no pod that has several budgets ({})", some_of(budgets.to_vec())),
    }
}

fn describe_pods(pod_names: &[String]) -> String {
    format!("{} ({})", count(pod_names.len(), "running pod"), some_of(pod_names.to_vec()))
}

/// The message and the fix.
pub fn describe_risk(risk: &Risk) -> (String, String) {
    match risk {
        Risk::SoleReplica(obstacle) => {
            let cause = obstacle.map_or("replaceFirst is false".into(), |obstacle| obstacle.to_string());
            let fix = match obstacle {
                Some(SurgeObstacle::NoDeployment) => "run a second replica, or schedule the outage".into(),
                Some(SurgeObstacle::NoSurge) => {
                    "if two pods may run at once, use RollingUpdate with maxSurge: 1".into()
                }
                Some(SurgeObstacle::Exclusive) => "remove that volume or host port, or schedule the outage".into(),
                None => format!("if two pods may run at once, annotate the template with {REPLACE_FIRST}: auto"),
            };
            (format!("the only replica cannot be replaced first: {cause}"), fix)
        }
        Risk::PinnedReplica { node_name } => (
            format!("the only replica can run only on node {node_name}, so a drain of that node takes it down"),
            "remove the nodeName, nodeSelector or node affinity that names the node".into(),
        ),
        Risk::BudgetBlocksDrains { budgets } => (
            format!("{}, so a drain never ends", describe_blocking_budgets(budgets)),
            match budgets.len() {
                1 => "give the budget maxUnavailable: 1, or remove it".into(),
                _ => "narrow the selectors until one budget covers the pod".into(),
            },
        ),
        Risk::BudgetStopsKarpenter { budgets } => (
            format!("budget {} allows no disruption, so Karpenter never consolidates the node", budgets.join(", ")),
            "give the budget maxUnavailable: 1; the last Ready pod behind a Service is still replaced first".into(),
        ),
        Risk::NoReadinessProbe(probes) => {
            let names: Vec<_> = probes.iter().map(|probe| probe.container.clone()).collect();
            let ports: Vec<_> = probes.iter().map(|probe| probe.port.to_string()).collect();
            (
                format!(
                    "container {} has no readiness or startup probe, so a new pod receives requests before it listens",
                    some_of(names)
                ),
                format!("add a probe for port {}, or set addStartupProbe", some_of(ports)),
            )
        }
        Risk::OwnHook { container, may_fail_over, delay_seconds } => {
            let (cause, condition) = match may_fail_over {
                true => ("may start a failover", "if the failover can wait and the image has a shell"),
                false => ("is not a sleep, and cannot be wrapped in one", "if it is an exec and the image has /bin/sh"),
            };
            (
                format!("the pod gets no delay, because the preStop hook of container {container} {cause}"),
                format!(
                    "{condition}, start the hook with sleep {delay_seconds}; otherwise check that the hook keeps the \
                     pod serving for {delay_seconds}s"
                ),
            )
        }
        Risk::NoSleep(reason) => (
            format!(
                "requests can arrive after SIGTERM: a Service selects the pod, and it gets no delay because {reason}"
            ),
            match reason {
                NoDelayReason::ZeroDrainDelay => format!("annotate the template with {DRAIN_DELAY}: 15s"),
                NoDelayReason::NoOwner => format!("run it in a Deployment, or create it with {DRAIN_BY}: sleep"),
                _ => format!("unless it must stop at once, annotate its pods or namespace with {DRAIN_BY}: sleep"),
            },
        ),
        Risk::ShortSleep { seconds } => (
            format!("the delay is limited to {seconds}s, because the pod may run on GKE's spot nodes"),
            format!("if the load balancer takes over {seconds}s to deregister a pod, keep the pods off spot nodes"),
        ),
        Risk::NoSleepYet { pod_names, current_seconds } => (
            format!("the delay is {current_seconds}s, less than a new pod gets, on {}", describe_pods(pod_names)),
            "restart the workload; the pods predate the opt-in or the current settings".into(),
        ),
        Risk::GateRemoved { pod_names } => (
            format!(
                "the readiness gate of 0.2.0 is no longer closed, which leaves no delay on {}",
                describe_pods(pod_names)
            ),
            "restart the workload at a time of low traffic; that one rollout can drop requests".into(),
        ),
        Risk::ReducedProtection { pod_names, reason } => (
            format!("{} got less than the template would: {reason}", describe_pods(pod_names)),
            "remove that cause, which another webhook or a default may have added, and restart the workload".into(),
        ),
        Risk::CutShort => (
            "an eviction stops the pod before it completes".into(),
            format!("annotate the template with a hold or {WAIT_FOR}, and set {DEADLINE} to the longest run"),
        ),
        Risk::NoSidecar(obstacle) => (format!("the pod gets no sidecar: {obstacle}"), obstacle.get_fix().into()),
        Risk::SidecarRefused { message } => (
            format!("its pods get the sidecar and are rejected: {message}"),
            format!(
                "allow the sidecar's image in that policy, set the chart's sidecar.image to a copy in an allowed \
                 registry, or remove {WAIT_FOR}"
            ),
        ),
        Risk::SidecarImagePull { pod_names, message } => (
            format!("the sidecar's image cannot be pulled for {}: {message}", count(pod_names.len(), "pod")),
            "set the chart's sidecar.image to a copy that the nodes can pull, or add an imagePullSecret to the \
             workload; then delete the pods"
                .into(),
        ),
        Risk::PodsNotCreated { message } => (
            format!("its controller cannot create pods, so no deleted pod is replaced: {message}"),
            "correct the template, quota or policy that the message names".into(),
        ),
        Risk::AutoscalerCutsDeadline { required_seconds } => (
            format!(
                "the deadline needs a grace period of {required_seconds}s, and cluster-autoscaler allows \
                 {AUTOSCALER_MAX_GRACE_SECONDS}s by default"
            ),
            format!("mark the pods as not safe to evict, raise --max-graceful-termination-sec, or lower {DEADLINE}"),
        ),
        Risk::KarpenterCutsDeadline { node_pool, limit_seconds, required_seconds } => (
            format!(
                "the deadline and the grace period need {required_seconds}s, and Karpenter terminates the nodes of \
                 NodePool {node_pool} after {limit_seconds}s"
            ),
            format!("raise the NodePool's terminationGracePeriod, which replaces its nodes, or lower {DEADLINE}"),
        ),
        Risk::Annotation(warning) => (warning.clone(), "correct or remove the annotation".into()),
    }
}
