//! One write to a pod.

use chrono::SecondsFormat;
use serde_json::{Map, Value, json};

use super::karpenter;
use crate::model::{
    Time, keys,
    pod::{Owner, OwnerKind, Pod, Record},
    record::{DeletionRecord, Phase},
    record_format,
};

/// Changes to labels or annotations. `None` removes the key.
pub type Entries = Vec<(&'static str, Option<String>)>;

#[derive(Clone, Debug, PartialEq)]
pub enum PodWrite {
    /// The status subresource takes labels, annotations and conditions in one patch.
    Status(PodPatch),
    /// Labels and annotations on the pod itself, where kuperator's webhooks expect them.
    Metadata(PodPatch),
    /// Makes the workload `to` the pod's controller, so that its ReplicaSet starts another pod. Every label stays.
    /// With `may_rejoin` the ReplicaSet remains one of its owners.
    Detach { to: Owner, may_rejoin: bool, annotations: Entries },
    /// Makes this ReplicaSet the pod's controller again.
    Rejoin(Owner),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodPatch {
    /// `None` leaves the record alone, and an inner `None` removes it.
    pub record: Option<Option<DeletionRecord>>,
    /// Sets the condition of the readiness gate that releases before 0.3.0 added.
    pub open_gate: bool,
    pub labels: Entries,
    pub annotations: Entries,
}

impl PodPatch {
    /// The difference between the pod and its expected state under `record`. It is `None` when there is none, which
    /// is why the controller's writes cause no further writes.
    pub fn compute_diff(pod: &Pod, record: Option<&DeletionRecord>) -> Option<Self> {
        let is_stored = match (&pod.record, record) {
            (Record::Request(stored), Some(record)) => **stored == *record,
            (stored, record) => *stored == Record::None && record.is_none(),
        };
        let mut patch =
            Self { record: (!is_stored).then(|| record.cloned()), open_gate: pod.is_gated_shut(), ..Self::default() };
        let to_delete = match record.map(|record| &record.phase) {
            Some(Phase::Draining { .. }) => Some("true"),
            // A pod that had no hold is spared the change of label.
            Some(Phase::Released { .. }) => pod.label(keys::TO_DELETE),
            _ => None,
        };
        if pod.label(keys::TO_DELETE) != to_delete {
            patch.labels.push((keys::TO_DELETE, to_delete.map(String::from)));
        }
        if record.is_none() {
            patch.annotations.extend(pod.annotation(keys::DELETE_TIMESTAMP).map(|_| (keys::DELETE_TIMESTAMP, None)));
            patch.annotations.extend(karpenter::build_unhide_annotations(pod));
        }
        (patch != Self::default()).then_some(patch)
    }

    pub fn from_record(record: DeletionRecord) -> Self {
        Self { record: Some(Some(record)), ..Self::default() }
    }

    pub fn from_annotations(annotations: Entries) -> Self {
        Self { annotations, ..Self::default() }
    }

    pub fn from_protected_label(is_protected: bool) -> Self {
        Self { labels: vec![(keys::PROTECTED, is_protected.then(|| "true".into()))], ..Self::default() }
    }

    fn to_json(&self, pod: &Pod, now: Time) -> Value {
        let format_time = |time: Time| time.to_rfc3339_opts(SecondsFormat::Secs, true);
        let mut patch = json!({"metadata": {"resourceVersion": pod.version.to_string()}});
        for (field, entries) in [("labels", &self.labels), ("annotations", &self.annotations)] {
            if !entries.is_empty() {
                let entries: Map<_, _> = entries.iter().map(|(key, value)| (key.to_string(), json!(value))).collect();
                patch["metadata"][field] = entries.into();
            }
        }
        let record = self.record.as_ref().map(|record| match record {
            None => json!({"type": keys::DELETE_REQUESTED, "$patch": "delete"}),
            Some(record) => json!({
                "type": keys::DELETE_REQUESTED,
                "status": "True",
                "reason": record.phase.name(),
                "lastTransitionTime": format_time(record.since),
                "message": record_format::encode(record, &pod.uid),
            }),
        });
        let gate = self
            .open_gate
            .then(|| json!({"type": keys::SERVING, "status": "True", "lastTransitionTime": format_time(now)}));
        let conditions: Vec<_> = record.into_iter().chain(gate).collect();
        if !conditions.is_empty() {
            patch["status"] = json!({"conditions": conditions});
        }
        patch
    }
}

/// The annotation without which a pod is not treated as detached.
pub fn build_detach_marker(pod: &Pod) -> Entries {
    vec![(keys::DETACHED, Some(pod.uid.to_string()))]
}

impl PodWrite {
    /// A strategic merge patch that is conditional on the version of the pod that was read. Conditions merge by type
    /// and owners by UID, so those of other writers stay as they are.
    pub fn to_json(&self, pod: &Pod, now: Time) -> Value {
        let build_reference = |owner: &Owner| {
            let (version, kind) = (owner.kind.api_version(), <&str>::from(owner.kind));
            json!({
                "apiVersion": version, "kind": kind, "name": owner.name, "uid": *owner.uid, "controller": true,
                // Where owner references are enforced this needs a permission on the owner, and we have none on a Rollout.
                "blockOwnerDeletion": owner.kind != OwnerKind::Rollout,
            })
        };
        let old_uid = pod.spec.owner.as_ref().map(|owner| &*owner.uid);
        let removed = json!({"uid": old_uid, "$patch": "delete"});
        let (patch, owners) = match self {
            Self::Status(patch) | Self::Metadata(patch) => return patch.to_json(pod, now),
            Self::Detach { to, may_rejoin, annotations } => {
                let set = if *may_rejoin { json!({"uid": old_uid, "controller": false}) } else { removed };
                (PodPatch::from_annotations(annotations.clone()), [set, build_reference(to)])
            }
            Self::Rejoin(set) => {
                // Release 0.1.0 removed this label from the pods that it detached.
                let lacks_hash =
                    pod.owner_kind() == Some(OwnerKind::Deployment) && pod.label(keys::TEMPLATE_HASH).is_none();
                let hash = lacks_hash.then(|| (keys::TEMPLATE_HASH, set.name.rsplit('-').next().map(String::from)));
                let patch = PodPatch::from_annotations(vec![(keys::DETACHED, None)]);
                (PodPatch { labels: Vec::from_iter(hash), ..patch }, [removed, build_reference(set)])
            }
        };
        let mut json = patch.to_json(pod, now);
        json["metadata"]["ownerReferences"] = owners.into();
        json
    }
}
