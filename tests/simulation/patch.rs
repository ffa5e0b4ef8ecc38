//! Applies a write to a pod in memory. `tests/parsers.rs` uses it too.

use std::sync::Arc;

use chrono::SubsecRound;
use gracedelete::{
    deletion::patch::{Entries, PodPatch, PodWrite},
    model::{
        Time, keys,
        pod::{Condition, Pod, Record},
        record_format,
    },
};

/// The effect of `PodWrite::to_json` on the stored pod, without the cost of encoding the pod.
pub fn apply_write(write: &PodWrite, pod: &mut Pod, now: Time) {
    match write {
        PodWrite::Status(patch) | PodWrite::Metadata(patch) => apply_patch(patch, pod, now),
        PodWrite::Detach { to, may_rejoin, annotations } => {
            set_annotations(pod, annotations);
            let spec = Arc::make_mut(&mut pod.spec);
            spec.other_owners.extend(spec.owner.replace(to.clone()).filter(|_| *may_rejoin));
        }
        PodWrite::Rejoin(set) => {
            let spec = Arc::make_mut(&mut pod.spec);
            spec.remove_annotation(keys::DETACHED);
            spec.other_owners.retain(|owner| owner.uid != set.uid);
            spec.owner = Some(set.clone());
        }
    }
}

fn apply_patch(patch: &PodPatch, pod: &mut Pod, now: Time) {
    if let Some(record) = &patch.record {
        pod.record = record.as_ref().map_or(Record::None, |record| {
            let message = record_format::encode(record, &pod.uid);
            let decoded = record_format::read(&pod.uid, record.since.trunc_subsecs(0), record.phase.name(), &message);
            decoded.map_or(Record::Invalid, |record| Record::Request(record.into()))
        });
    }
    if patch.open_gate {
        pod.gate = Some(Condition { is_true: true, since: Some(now.trunc_subsecs(0)) });
    }
    patch.labels.iter().for_each(|(key, value)| set_label(pod, key, value.as_deref()));
    set_annotations(pod, &patch.annotations);
}

pub fn set_label(pod: &mut Pod, key: &str, value: Option<&str>) {
    let others = pod.labels.iter().filter(|(name, _)| *name != key);
    pod.labels = others.chain(value.map(|value| (key, value))).collect();
}

fn set_annotations(pod: &mut Pod, annotations: &Entries) {
    for (key, value) in annotations {
        match value {
            Some(value) => Arc::make_mut(&mut pod.spec).set_annotation(key, value.clone()),
            None => Arc::make_mut(&mut pod.spec).remove_annotation(key),
        }
    }
}
