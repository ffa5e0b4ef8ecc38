//! The patch that removes a risk, in a form that `kubectl patch` takes.

use serde::Serialize;
use serde_json::{Value, json};

use super::{
    forecast::Forecast,
    input::{ResourceKind, Template},
    inventory::WorkloadGroup,
    placement::HOSTNAME_LABEL,
    risk::Risk,
};
use crate::{
    injection::{delay::DEFAULT_SHELL, protection::NoDelayReason},
    model::{
        Time,
        container::{Container, Shell},
        hook::PreStop,
        keys,
        snapshot::SurgeObstacle,
    },
};

pub const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
/// The annotation that `kubectl rollout restart` sets.
const RESTARTED_AT: &str = "kubectl.kubernetes.io/restartedAt";
/// The delay for a workload whose `drainDelay` is 0.
const SUGGESTED_DRAIN_DELAY: &str = "15s";

/// A strategic merge patch would be shorter, but custom resources do not accept one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum PatchType {
    Merge,
    Json,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Patch {
    pub kind: ResourceKind,
    pub name: String,
    pub patch_type: PatchType,
    pub body: Value,
}

impl Patch {
    fn merge(kind: ResourceKind, name: &str, body: Value) -> Self {
        Self { kind, name: name.into(), patch_type: PatchType::Merge, body }
    }
}

/// `None` if the fix needs a decision or knowledge that the objects do not contain.
pub fn build_patch(risk: &Risk, group: &WorkloadGroup, next: &Forecast, now: Time) -> Option<Patch> {
    // The template of a Job is immutable.
    let editor = group.template.filter(|template| template.kind != ResourceKind::Job).map(TemplateEditor);
    let patch_spec = |spec: Value| Some(Patch::merge(group.template?.kind, group.name, json!({"spec": spec})));
    match risk {
        Risk::BudgetBlocksDrains { budgets } | Risk::BudgetStopsKarpenter { budgets } => {
            // The disruption controller resolves maxUnavailable only for pods whose owner has replicas.
            let [budget] = &budgets[..] else { return None };
            group.workload?;
            let spec = json!({"spec": {"minAvailable": null, "maxUnavailable": 1}});
            Some(Patch::merge(ResourceKind::PodDisruptionBudget, budget, spec))
        }
        Risk::KarpenterCutsDeadline { node_pool, required_seconds, .. } => {
            let template = json!({"spec": {"terminationGracePeriod": format!("{required_seconds}s")}});
            Some(Patch::merge(ResourceKind::NodePool, node_pool, json!({"spec": {"template": template}})))
        }
        Risk::SoleReplica(Some(SurgeObstacle::NoSurge)) if !next.pod.spec.exclusive => match group.kind? {
            ResourceKind::Deployment => {
                patch_spec(json!({"strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1}}}))
            }
            _ => patch_spec(json!({"strategy": {"canary": {"maxSurge": 1}}})),
        },
        Risk::SoleReplica(None) => Some(editor?.annotate(keys::REPLACE_FIRST, "auto")),
        Risk::PinnedReplica { .. } => editor?.unpin(),
        Risk::NoReadinessProbe(probes) => {
            let fields = probes.iter().map(|probe| (&*probe.container, "startupProbe", probe.to_json()));
            Some(editor?.set_container_fields(fields, None))
        }
        Risk::OwnHook { delay_seconds, .. } => editor?.delay_hooks(*delay_seconds),
        Risk::NoSleep(NoDelayReason::ZeroDrainDelay) => {
            Some(editor?.annotate(keys::DRAIN_DELAY, SUGGESTED_DRAIN_DELAY))
        }
        Risk::NoSleep(_) => Some(editor?.annotate(keys::DRAIN_BY, "sleep")),
        Risk::CutShort => Some(editor?.annotate(&format!("{}running", keys::HOLD_PREFIX), "")),
        Risk::AutoscalerCutsDeadline { .. } => Some(editor?.annotate(SAFE_TO_EVICT, "false")),
        Risk::NoSleepYet { .. } | Risk::GateRemoved { .. } => {
            use ResourceKind::{DaemonSet, Deployment, Rollout, StatefulSet};
            let editor = editor.filter(|it| matches!(it.0.kind, Deployment | Rollout | StatefulSet | DaemonSet))?;
            Some(editor.annotate(RESTARTED_AT, &now.to_rfc3339_opts(chrono::SecondsFormat::Secs, true)))
        }
        Risk::SoleReplica(Some(_))
        | Risk::ShortSleep { .. }
        | Risk::ReducedProtection { .. }
        | Risk::NoSidecar(_)
        | Risk::SidecarRefused { .. }
        | Risk::SidecarImagePull { .. }
        | Risk::PodsNotCreated { .. }
        | Risk::Annotation(_) => None,
    }
}

#[derive(Clone, Copy)]
struct TemplateEditor<'a>(&'a Template);

impl TemplateEditor<'_> {
    fn build_patch(self, patch_type: PatchType, body: Value) -> Patch {
        let (kind, name) = match &self.0.referenced_deployment {
            Some(name) => (ResourceKind::Deployment, name),
            None => (self.0.kind, &self.0.id.name),
        };
        Patch { kind, name: name.to_string(), patch_type, body }
    }

    fn merge_into_template(self, changes: Value) -> Patch {
        let body = self.0.kind.get_template_path().iter().rfold(changes, |inner, field| json!({*field: inner}));
        self.build_patch(PatchType::Merge, body)
    }

    fn annotate(self, key: &str, value: &str) -> Patch {
        self.merge_into_template(json!({"metadata": {"annotations": {key: value}}}))
    }

    /// A required affinity may hold other constraints too, so it is left to the user.
    fn unpin(self) -> Option<Patch> {
        let placement = &self.0.placement;
        let mut spec = serde_json::Map::new();
        spec.extend(placement.has_node_name.then(|| ("nodeName".into(), Value::Null)));
        spec.extend(placement.has_hostname_selector.then(|| ("nodeSelector".into(), json!({HOSTNAME_LABEL: null}))));
        (!spec.is_empty()).then(|| self.merge_into_template(json!({"spec": spec})))
    }

    /// Starts each `exec` hook `seconds` later. An `httpGet` hook cannot be delayed without a client in the image.
    fn delay_hooks(self, seconds: i64) -> Option<Patch> {
        let spec = &self.0.pod.spec;
        let mut fields = Vec::new();
        for container in &spec.containers {
            let command = match &container.pre_stop {
                None => continue,
                Some(hook) if hook.get_leading_sleep().is_some_and(|sleep| sleep.is_whole_hook) => continue,
                Some(PreStop::Exec { command }) => command,
                Some(_) => return None,
            };
            let shell = match &container.shell {
                Some(Shell::Command(shell)) => shell.clone(),
                _ => vec![DEFAULT_SHELL.to_owned()],
            };
            fields.push((
                &*container.name,
                "lifecycle/preStop",
                json!(PreStop::wrap_command(&shell, seconds, command)),
            ));
        }
        Some(self.set_container_fields(fields.into_iter(), Some(spec.get_grace_seconds().saturating_add(seconds))))
    }

    /// Each field is a container's name, a path inside it and a value. The patch fails if the container has moved.
    fn set_container_fields<'f>(
        self,
        fields: impl Iterator<Item = (&'f str, &'f str, Value)>,
        grace_seconds: Option<i64>,
    ) -> Patch {
        let (spec, spec_path) = (&self.0.pod.spec, format!("/{}/spec", self.0.kind.get_template_path().join("/")));
        let mut operations = Vec::new();
        for (name, field, value) in fields {
            let find_path = |list: &str, containers: &[Container]| {
                let index = containers.iter().position(|container| container.name == name)?;
                Some(format!("{spec_path}/{list}/{index}"))
            };
            if let Some(path) =
                find_path("containers", &spec.containers).or_else(|| find_path("initContainers", &spec.init_containers))
            {
                operations.push(json!({"op": "test", "path": format!("{path}/name"), "value": name}));
                operations.push(json!({"op": "add", "path": format!("{path}/{field}"), "value": value}));
            }
        }
        let grace_path = format!("{spec_path}/terminationGracePeriodSeconds");
        operations.extend(grace_seconds.map(|seconds| json!({"op": "add", "path": grace_path, "value": seconds})));
        self.build_patch(PatchType::Json, operations.into())
    }
}
