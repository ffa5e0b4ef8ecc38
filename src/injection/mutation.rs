//! The mutation of a new pod.

use json_patch::PatchOperation;
use serde_json::json;

use super::{
    patch::PodPatch,
    protection::{NoDelayReason, Protection, list_warnings, select_for_original},
    record::restore_original,
    sidecar::inject_sidecar,
    startup_probe::list_missing_startup_probes,
};
use crate::{
    config::{opt_in, settings::Settings},
    model::{
        keys,
        pod::{Gate, OwnerKind, Pod, Spec},
        snapshot::NamespaceSnapshot,
    },
};

#[derive(Debug, Default)]
pub struct Mutation {
    /// `None` for a pod that has opted out.
    pub protection: Option<Protection>,
    pub operations: Vec<PatchOperation>,
    pub warnings: Vec<String>,
}

/// Changes nothing when it is run on its own result. `generate_secret` makes the path of a sidecar's hooks.
pub fn mutate_pod(
    pod: &Pod,
    namespace: &NamespaceSnapshot,
    settings: &Settings,
    generate_secret: impl FnOnce() -> String,
) -> Mutation {
    let original = restore_original(pod);
    let mut patch = PodPatch::new(pod, Spec::clone(&original.pod.spec));
    remove_copied_state(pod, &mut patch);
    if opt_in::is_excluded(pod) {
        remove_label(pod, keys::PROTECTED, &mut patch);
        return Mutation { operations: patch.finish(), ..Mutation::default() };
    }
    add_protected_label(pod, &mut patch);
    raise_deletion_cost(pod, &mut patch);

    let pod_settings = settings.resolve_overrides(pod, namespace);
    if pod_settings.add_startup_probe {
        for probe in list_missing_startup_probes(pod, namespace) {
            patch.add_to_container(&probe.container, "startupProbe", probe.to_json());
        }
    }
    let protection = select_for_original(&original, &pod_settings, namespace, settings);
    match &protection {
        Protection::Sidecar(plan) => inject_sidecar(&mut patch, plan, settings, generate_secret),
        Protection::Delay(delay) => delay.apply(&mut patch.expected),
        Protection::None(reason @ (NoDelayReason::HookNotDelayable { .. } | NoDelayReason::HookEmptied)) => {
            patch.fallback_reasons.push(format!("the shutdown is not delayed: {reason}"));
        }
        Protection::None(_) => {}
    }

    let mut warnings = list_warnings(&original.pod, &pod_settings, namespace, settings);
    if !patch.fallback_reasons.is_empty() {
        patch.expected.set_annotation(keys::FALLBACK_REASON, patch.fallback_reasons.join("; "));
        warnings.append(&mut patch.fallback_reasons);
    }
    Mutation { protection: Some(protection), operations: patch.finish(), warnings }
}

/// A copy of a pod, as a backup tool or `kubectl debug` makes, starts without the state of the original's deletion.
fn remove_copied_state(pod: &Pod, patch: &mut PodPatch) {
    remove_label(pod, keys::TO_DELETE, patch);
    if pod.annotation(keys::HIDDEN).is_some() {
        patch.expected.remove_annotation(keys::DO_NOT_DISRUPT);
    }
    for key in [keys::DELETE_TIMESTAMP, keys::DETACHED, keys::HIDDEN, keys::FALLBACK_REASON] {
        patch.expected.remove_annotation(key);
    }
    // With this reference and no marker, the copy would read as a pod that an earlier release detached.
    if pod.annotation(keys::DETACHED).is_some()
        && pod.spec.owner.is_some()
        && let Some(reference) = pod.get_replica_set_reference()
        && let Some(index) = pod.spec.other_owners.iter().position(|owner| owner == reference)
    {
        let index = index + usize::from(pod.spec.owner_index <= index);
        patch.remove(&["metadata", "ownerReferences", &index.to_string()]);
    }
    for (index, _) in pod.spec.gates.iter().enumerate().rev().filter(|(_, gate)| **gate == Gate::Ours) {
        patch.remove(&["spec", "readinessGates", &index.to_string()]);
    }
}

fn remove_label(pod: &Pod, key: &str, patch: &mut PodPatch) {
    if pod.label(key).is_some() {
        patch.remove(&["metadata", "labels", key]);
    }
}

fn add_protected_label(pod: &Pod, patch: &mut PodPatch) {
    if pod.labels.is_empty() {
        patch.add(&["metadata", "labels"], json!({keys::PROTECTED: "true"}));
    } else if !pod.is_protected() {
        patch.add(&["metadata", "labels", keys::PROTECTED], "true".into());
    }
}

/// Makes a ReplicaSet that scales down pick an idle pod before one that is created with a hold.
fn raise_deletion_cost(pod: &Pod, patch: &mut PodPatch) {
    let has_cost = [keys::OWN_DELETION_COST, keys::DELETION_COST].iter().any(|key| pod.annotation(key).is_some());
    if !has_cost && !pod.spec.holds.is_empty() && pod.owner_kind().is_some_and(OwnerKind::is_replica_set) {
        patch.expected.set_annotation(keys::DELETION_COST, keys::HELD_COST.into());
        patch.expected.set_annotation(keys::OWN_DELETION_COST, String::new());
    }
}
