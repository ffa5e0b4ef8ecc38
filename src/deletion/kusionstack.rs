//! The rule of KusionStack mode, where kuperator's own controllers do the draining.

use super::{
    caller::{AdmissionAttributes, Caller, Verb},
    patch::{PodPatch, PodWrite},
    throttle::{self, TimestampState},
    verdict::{Code, Reason, SideEffect, Verdict, Writes},
};
use crate::{
    config::settings::Settings,
    model::{
        Time,
        keys::{KUSIONSTACK_HOLD_PREFIX, KUSIONSTACK_TIMESTAMP},
        pod::{Gate, Pod},
    },
};

const CONTROL: &str = "kusionstack.io/control";
const TO_DELETE: &str = "collaset.kusionstack.io/to-delete";
const OPERATING: &str = "operating.podopslifecycle.kusionstack.io/pod-delete";
const OPERATE: &str = "operate.podopslifecycle.kusionstack.io/pod-delete";
const OPERATION_TYPE: &str = "operation-type.podopslifecycle.kusionstack.io/pod-delete";

/// Refuses a delete until the pod's operations lifecycle has reached its `operate` stage.
pub fn decide(pod: &Pod, ask: &AdmissionAttributes, now: Time, policy: &Settings) -> Verdict {
    let caller = Caller::classify(ask, Some(pod), policy);
    let managed = pod.label(CONTROL) == Some("true") && pod.spec.gates.contains(&Gate::KusionStack);
    let operable = pod.label(OPERATING).and(pod.label(OPERATE)).and(pod.label(OPERATION_TYPE)) == Some("delete");
    let allowed = [
        (!managed || ask.verb == Verb::Evict, Reason::Unprotected),
        (caller == Caller::PassThrough, Reason::Exempt),
        // kuperator ignores a terminating pod, so nothing would ever release it.
        (pod.terminating.is_some(), Reason::NotRunning),
        (ask.uid.is_some_and(|uid| *uid != *pod.uid), Reason::OtherPod),
        (operable, Reason::Released),
    ];
    if let Some((_, reason)) = allowed.into_iter().find(|(applies, _)| *applies) {
        return Verdict::allow(caller, reason);
    }

    let due = TimestampState::new(
        throttle::parse_timestamp(pod.annotation(KUSIONSTACK_TIMESTAMP), now),
        now,
        policy.interval,
    ) == TimestampState::Due;
    let entry = |is_set: bool, key| is_set.then(|| (key, Some(throttle::format_timestamp(now)))).into_iter().collect();
    let unlabelled = pod.label(TO_DELETE).is_none();
    let edit = PodPatch {
        labels: entry(unlabelled, TO_DELETE),
        annotations: entry(due, KUSIONSTACK_TIMESTAMP),
        ..PodPatch::default()
    };
    let writes = Writes { first: PodWrite::Metadata(edit), fallback: None };
    let action = match (unlabelled, due) {
        _ if ask.dry_run => SideEffect::None,
        (true, _) => SideEffect::WriteRecord(writes),
        (false, true) => SideEffect::WriteTimestamp(writes),
        (false, false) => SideEffect::Throttled,
    };
    let mut message = format!("pod deletion process is underway: {} waits for its PodOpsLifecycle", pod.name);
    for (i, finalizer) in pod.spec.holds.iter().filter(|hold| hold.starts_with(KUSIONSTACK_HOLD_PREFIX)).enumerate() {
        message += if i == 0 { "; held by " } else { ", " };
        message += finalizer;
    }
    Verdict { side_effect: action, ..Verdict::refuse(caller, Reason::OpsLifecycle, Code::Forbidden, message) }
}
