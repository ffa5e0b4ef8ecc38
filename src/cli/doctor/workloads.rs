//! The checks of opted-in pods and workloads. They report those of `plan`'s risks that the install causes.

use chrono::Utc;

use super::{Finding, Install, ok, warn};
use crate::{
    cli::{count, plan::risk_message::describe_risk, some_of},
    cluster::{Result, plan_input::OPTIONAL_KINDS},
    config::{opt_in, settings::Settings},
    model::{keys, pod::Pod},
    plan::{
        forecast::{Forecast, visit_workloads},
        input::PlanInput,
        risk::{Risk, list_risks},
    },
};

/// More findings than this would bury the other checks.
const MAX_WORKLOAD_FINDINGS: usize = 20;

impl Install<'_> {
    /// Checks one namespace, or all of them.
    pub(super) async fn check_workloads(&self, namespace: Option<&str>, settings: &Settings) -> Result<Vec<Finding>> {
        let (mut input, _) = self.cluster.load_plan_input(namespace, &OPTIONAL_KINDS).await?;
        input.snapshot.scope = self.configurations.iter().find_map(|(_, configuration)| configuration.scope());
        let (mut outdated_pods, mut gated_pods, mut workload_findings) = (Vec::new(), Vec::new(), Vec::new());
        let mut has_opted_in_workload = false;
        visit_workloads(&input, settings, Utc::now(), |group, context| {
            let Some(next) = Forecast::for_next_pod(group, context).filter(|it| it.is_opted_in(context)) else {
                return;
            };
            has_opted_in_workload = true;
            let qualify = |name: &String| format!("{}/{name}", group.namespace);
            for risk in list_risks(group, &next, context) {
                let check = match &risk {
                    Risk::NoSleepYet { pod_names, .. } => {
                        outdated_pods.extend(pod_names.iter().map(qualify));
                        continue;
                    }
                    Risk::GateRemoved { pod_names } => {
                        gated_pods.extend(pod_names.iter().map(qualify));
                        continue;
                    }
                    Risk::NoSidecar(_) | Risk::SidecarRefused { .. } | Risk::SidecarImagePull { .. } => "sidecar",
                    Risk::ReducedProtection { .. } | Risk::OwnHook { .. } => "delay",
                    _ => continue,
                };
                let (message, fix) = describe_risk(&risk);
                let workload =
                    format!("{}/{} in {}", group.get_kind_name().to_lowercase(), group.name, group.namespace);
                workload_findings.push(Finding::new(check, warn(format!("{workload}: {message}"), fix)));
            }
        });
        // A pod that cannot start matters more than one without a delay.
        workload_findings.sort_by_key(|finding| finding.check != "sidecar");
        let opted_in_count = list_opted_in_pods(&input).count();
        if opted_in_count == 0 && !has_opted_in_workload {
            return Ok(vec![build_opt_in_finding(namespace)]);
        }
        let mut findings = self.check_pods(&input, outdated_pods, gated_pods);
        let omitted_count = workload_findings.len().saturating_sub(MAX_WORKLOAD_FINDINGS);
        findings.extend(workload_findings.into_iter().take(MAX_WORKLOAD_FINDINGS));
        if omitted_count > 0 {
            let message = format!("{} not shown", count(omitted_count, "more warning"));
            findings.push(Finding::new("pods", warn(message, "run gracedelete plan -A".into())));
        }
        if findings.is_empty() {
            let pods = count(opted_in_count, "pod");
            findings
                .push(Finding::new("pods", ok(format!("every opted-in pod has what a new one would get ({pods})"))));
        }
        Ok(findings)
    }

    fn check_pods(&self, input: &PlanInput, outdated_pods: Vec<String>, gated_pods: Vec<String>) -> Vec<Finding> {
        let opted_in_count = list_opted_in_pods(input).count();
        let unlabelled_pods = list_opted_in_pods(input).filter(|pod| !pod.is_protected());
        let problems = [
            (
                "pods",
                unlabelled_pods.map(|pod| format!("{}/{}", pod.namespace(), pod.name)).collect(),
                "no protected label yet",
                format!(
                    "the controller labels running pods; if this persists: {}",
                    self.format_log_command("controller")
                ),
            ),
            (
                "pods",
                outdated_pods,
                "less delay than a new pod gets",
                "the delay comes with the next rollout; holds and replace first apply already".into(),
            ),
            (
                "gate",
                gated_pods,
                "no delay, as the readiness gate of 0.2.0 is no longer closed,",
                "restart their workloads at a time of low traffic; that one rollout can drop requests".into(),
            ),
        ];
        let build_finding = |(check, mut pod_names, problem, fix): (_, Vec<String>, &str, String)| {
            pod_names.sort();
            let share = format!("{} of {}", pod_names.len(), count(opted_in_count, "opted-in pod"));
            Finding::new(check, warn(format!("{problem} on {share}: {}", some_of(pod_names)), fix))
        };
        problems.into_iter().filter(|(_, pod_names, ..)| !pod_names.is_empty()).map(build_finding).collect()
    }
}

fn build_opt_in_finding(namespace: Option<&str>) -> Finding {
    let (scope, name) = (namespace.map(|name| format!(" in the namespace {name}")), namespace.unwrap_or("NAME"));
    let message = format!("no pod{} has opted in, so none is protected", scope.unwrap_or_default());
    let fix = format!("see gracedelete plan -n {name}, then: kubectl label namespace {name} {}=true", keys::ENABLED);
    Finding::new("pods", warn(message, fix))
}

fn list_opted_in_pods(input: &PlanInput) -> impl Iterator<Item = &Pod> {
    let pods = input.snapshot.pods().map(|pod| &**pod);
    pods.filter(|pod| pod.is_active() && opt_in::is_opted_in(pod, &input.snapshot) == Some(true))
}
