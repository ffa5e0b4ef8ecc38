//! Whether one delete or eviction must wait.
//!
//! It reads no other pod. A request that depends on those is recorded, for the controller to decide.

use chrono::TimeDelta;

use super::{
    caller::{AdmissionAttributes, Caller, Verb},
    expiry, holds,
    message::{self, Waiting},
    outcome::{self, Cause, OVERDUE_DELAY},
    patch::{PodPatch, PodWrite},
    replacement, surge,
    throttle::{self, TimestampState},
    verdict::{Code, MAX_RETRY_AFTER, Reason, SideEffect, Verdict, Wait, Writes},
};
use crate::{
    config::{
        opt_in,
        settings::{PodSettings, ReplaceFirst, Settings},
    },
    model::{
        Time, keys,
        pod::Pod,
        record::{Client, DeletionRecord, MAX_CALL_DURATION, Phase, SkipCause, Waiver},
        snapshot::NamespaceSnapshot,
    },
};

/// After each [`MAX_CALL_DURATION`], a delete is answered at once for this long.
const CALL_GAP: TimeDelta = TimeDelta::seconds(2);
/// How long a call waits for the first reconcile of a new record.
const DECISION_TIMEOUT: TimeDelta = TimeDelta::seconds(3);

/// Why a request is allowed whatever its pod could wait for. An eviction's review carries no pod.
pub fn find_exemption(attributes: &AdmissionAttributes, caller: Caller, pod: Option<&Pod>) -> Option<Reason> {
    // The API server fills in a delete's grace period from the pod, so a zero there may not be the caller's. Such a
    // delete must not skip a hold.
    let is_ambiguous =
        |pod: &Pod| attributes.verb != Verb::Evict && pod.spec.grace_seconds == Some(0) && !pod.spec.holds.is_empty();
    let is_forced = attributes.grace_seconds == Some(0) && !caller.is_owner() && !pod.is_some_and(is_ambiguous);
    let reasons = [
        (matches!(caller, Caller::Itself | Caller::PassThrough | Caller::System), Reason::Exempt),
        (attributes.dry_run, Reason::DryRun),
        (pod.is_some_and(|pod| !pod.is_protected()), Reason::Unprotected),
        (pod.is_some_and(|pod| !pod.is_running()), Reason::NotRunning),
        (is_forced, Reason::Forced),
        (pod.zip(attributes.uid).is_some_and(|(pod, uid)| *uid != *pod.uid), Reason::OtherPod),
    ];
    reasons.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
}

/// Whether the request waits unless the controller finds enough other pods that are available.
pub fn needs_replacement(pod: &Pod, caller: Caller, pod_settings: &PodSettings, namespace: &NamespaceSnapshot) -> bool {
    let verb = match caller {
        Caller::Client => Verb::Delete,
        Caller::Evictor => Verb::Evict,
        _ => return false,
    };
    pod.is_ready() && replacement::find_requirement(pod, verb, pod_settings, namespace).is_some()
}

pub fn admit_deletion(
    pod: &Pod,
    attributes: &AdmissionAttributes,
    namespace: &NamespaceSnapshot,
    now: Time,
    settings: &Settings,
) -> Verdict {
    let verdict = compute_verdict(pod, attributes, namespace, now, settings);
    let (Some(record), None) = (pod.request(now), &verdict.refusal) else { return verdict };
    let cutoffs = match (verdict.reason, verdict.wait) {
        // The verdict applies only if no release has come by the end of the call.
        (Reason::CallTimeout, Some(_)) => outcome::list_cutoffs(pod, record, record.get_call_deadline().unwrap_or(now)),
        (Reason::CallTimeout | Reason::Overdue | Reason::Released | Reason::Forced | Reason::Exempt, _) => {
            outcome::list_cutoffs(pod, record, now)
        }
        // What is still on record was awaited for another caller, or is no longer needed.
        (Reason::NoWait, _) => {
            outcome::list_cutoffs(pod, record, now).into_iter().filter(|it| it.cause != Cause::Bypassed).collect()
        }
        _ => Vec::new(),
    };
    Verdict { cutoff_warnings: cutoffs.into_iter().map(|it| message::format_cutoff(pod, it)).collect(), ..verdict }
}

/// The verdict for a delete that the webhook has no permit to keep open. The cause is recorded for the controller's
/// Event, and for the API server's second review of the same delete.
pub fn admit_without_permit(pod: &Pod, record: &DeletionRecord, now: Time) -> Verdict {
    let record = record.waive_waits(Waiver::OpenCallLimit, now);
    let record = DeletionRecord { skip_cause: record.skip_cause.or(Some(SkipCause::Deadline)), ..record };
    let cutoffs = outcome::list_cutoffs(pod, &record, now);
    let writes = Writes { first: PodWrite::Status(PodPatch::from_record(record)), fallback: None };
    Verdict {
        side_effect: SideEffect::WriteRecord(writes),
        cutoff_warnings: cutoffs.into_iter().map(|cutoff| message::format_cutoff(pod, cutoff)).collect(),
        ..Verdict::allow(Caller::Client, Reason::OpenCallLimit)
    }
}

fn compute_verdict(
    pod: &Pod,
    attributes: &AdmissionAttributes,
    namespace: &NamespaceSnapshot,
    now: Time,
    settings: &Settings,
) -> Verdict {
    let caller = Caller::classify(attributes, Some(pod), settings);
    if let Some(reason) = find_exemption(attributes, caller, Some(pod)) {
        return Verdict::allow(caller, reason);
    }
    // The controller would remove the record, and so cancel the request at each retry.
    if opt_in::has_opted_out(pod, namespace) {
        return Verdict::allow(caller, Reason::Unprotected);
    }
    // A ReplicaSet never observes the deletion of a pod that it no longer controls, and would wait 5 min for it.
    if caller == Caller::ReplicaSet && pod.is_detached() {
        let message = format!("{} is detached from its ReplicaSet, and gracedelete deletes it", pod.name);
        return Verdict::refuse(caller, Reason::OtherPod, Code::NotFound, message);
    }
    let (stored, pod_settings) = (pod.request(now), &settings.resolve_overrides(pod, namespace));
    let last_write = stored.and_then(|stored| throttle::get_last_write_time(pod, stored, now));
    let timestamp = TimestampState::new(last_write, now, settings.interval);
    let is_held = holds::is_held(pod, stored, now);
    let admission = Admission { pod, pod_settings, stored, caller, user: attributes.user, timestamp, is_held, now };
    let has_wait = is_held || needs_replacement(pod, caller, pod_settings, namespace);
    let needs_surge = || surge::find_candidate(pod, pod_settings, namespace).is_some_and(|it| it.budget.is_exhausted());
    match stored {
        // The API server enforces the budget. The record lets the controller start a replacement that makes room in it.
        _ if !has_wait && caller == Caller::Evictor && needs_surge() => admission.allow_and_record(Reason::Budget),
        Some(stored) if !is_held && is_released_for(stored, caller) => admission.allow(Reason::Released),
        _ if !has_wait => admission.allow(Reason::NoWait),
        Some(stored) if stored.compute_latest_release().is_some_and(|latest| now >= latest + OVERDUE_DELAY) => {
            admission.allow(Reason::Overdue)
        }
        _ => admission.defer_request(),
    }
}

/// Each kind of caller waits for different things, so a release applies only to the kinds that are recorded.
fn is_released_for(record: &DeletionRecord, caller: Caller) -> bool {
    let is_recorded = match record.client {
        _ if caller.is_owner() => record.by_owner,
        Some(Client::Evict) => caller == Caller::Evictor,
        Some(Client::Delete { .. }) => caller != Caller::Evictor,
        None => false,
    };
    record.phase.is_released() && is_recorded
}

struct Admission<'a> {
    pod: &'a Pod,
    pod_settings: &'a PodSettings,
    stored: Option<&'a DeletionRecord>,
    caller: Caller,
    user: &'a str,
    timestamp: TimestampState,
    is_held: bool,
    now: Time,
}

impl Admission<'_> {
    /// The API server may still refuse an eviction that we allow, and then its record must not expire.
    fn allow(&self, reason: Reason) -> Verdict {
        let needs_renewal = |stored: &DeletionRecord| {
            let last_request = throttle::get_last_request_time(self.pod, stored, self.now);
            stored.client != Some(Client::Evict) || self.now >= last_request + expiry::CLIENT_IDLE_TIMEOUT / 2
        };
        if self.caller == Caller::Evictor && self.stored.is_some_and(needs_renewal) {
            self.allow_and_record(reason)
        } else {
            Verdict::allow(self.caller, reason)
        }
    }

    fn allow_and_record(&self, reason: Reason) -> Verdict {
        Verdict { side_effect: self.plan_writes(self.merge_request()), ..Verdict::allow(self.caller, reason) }
    }

    fn defer_request(&self) -> Verdict {
        let Self { pod, pod_settings, caller, now, .. } = *self;
        let record = self.merge_request();
        let waiting = Waiting { pod, request: &record, now };
        let reason = match record.phase {
            Phase::AwaitingReplacement { .. } => Reason::Replacement,
            Phase::AwaitingBudget { .. } => Reason::Budget,
            _ if self.is_held => Reason::Hold,
            _ => Reason::Undecided,
        };
        let code = match caller {
            Caller::ReplicaSet => Code::NotFound,
            _ => Code::for_retry(caller, waiting.compute_latest_end().map_or(MAX_RETRY_AFTER, |latest| latest - now)),
        };
        let mut verdict = Verdict::refuse(caller, reason, code, waiting.to_string());
        verdict.wait = (reason == Reason::Undecided && !caller.is_owner())
            .then(|| Wait::Decision { until: now + DECISION_TIMEOUT });
        if let (Caller::Client, Some(Client::Delete { since })) = (caller, record.client) {
            verdict = self.keep_call_open(verdict, since);
        }
        if verdict.refusal.is_none() && verdict.wait.is_none() {
            // The rest of the call's time may not be enough for a write.
            return verdict;
        }
        let warnings = if self.stored.is_none() { pod_settings.warnings.clone() } else { Vec::new() };
        Verdict { side_effect: self.plan_writes(record), warnings, ..verdict }
    }

    /// Keeps a client's delete waiting, and then allows it unless the pod's settings ask for a longer wait.
    ///
    /// The API server reviews a delete again if the pod has changed, whatever we answered. Counting from the record's
    /// `since`, and not from the call, lets that second review fall into the gap.
    fn keep_call_open(&self, mut verdict: Verdict, since: Time) -> Verdict {
        let Self { caller, now, .. } = *self;
        let outlasts_call = self.is_held || !self.is_call_limited();
        let period = MAX_CALL_DURATION + CALL_GAP;
        let period_count =
            if outlasts_call { (now - since).num_milliseconds().max(0) / period.num_milliseconds() } else { 0 };
        let until = since + period * i32::try_from(period_count).unwrap_or(0) + MAX_CALL_DURATION;
        let wait = match verdict.wait {
            Some(Wait::Decision { .. }) if now < since + DECISION_TIMEOUT => {
                Some(Wait::Decision { until: since + DECISION_TIMEOUT })
            }
            _ => (now < until).then_some(Wait::Release { until }),
        };
        match &mut verdict.refusal {
            _ if !outlasts_call => verdict = Verdict::allow(caller, Reason::CallTimeout),
            // Keep Retry-After short: a retry names the pod without a UID, so it could hit a recreated StatefulSet pod.
            Some(refusal) if wait.is_none() => refusal.code = Code::for_retry(caller, CALL_GAP),
            _ => {}
        }
        Verdict { wait, ..verdict }
    }

    /// A pod with its own `deadline`, or with `replace-first: "true"`, has asked for a wait that outlasts a call.
    fn is_call_limited(&self) -> bool {
        !self.pod_settings.own_deadline && self.pod_settings.replace_first != ReplaceFirst::Always
    }

    /// The record with this caller added. A delete replaces an eviction at once. An eviction replaces a delete with the
    /// next timestamp, or it could keep alive a delete that nobody is waiting for.
    fn merge_request(&self) -> DeletionRecord {
        let Self { caller, now, .. } = *self;
        let mut record =
            self.stored.cloned().unwrap_or_else(|| DeletionRecord::new(self.user, self.pod_settings.deadline, now));
        let was_released = is_released_for(&record, caller);
        match (caller, record.client) {
            _ if caller.is_owner() => record.by_owner = true,
            (Caller::Evictor, Some(_)) if self.timestamp == TimestampState::Fresh => {}
            // That call may still be open, and would restart its wait.
            (Caller::Evictor, Some(Client::Delete { since })) if now < since + MAX_CALL_DURATION + CALL_GAP => {}
            (Caller::Evictor, _) => record.client = Some(Client::Evict),
            (_, Some(Client::Delete { .. })) => {}
            _ => record.client = Some(Client::Delete { since: now }),
        }
        if caller == Caller::Client {
            record.is_call_limited = self.is_call_limited();
        }
        if !was_released && is_released_for(&record, caller) { record.restart(now) } else { record }
    }

    fn plan_writes(&self, record: DeletionRecord) -> SideEffect {
        let has_changed = self.stored != Some(&record);
        let writes = match self.timestamp {
            TimestampState::Fresh if !has_changed => return SideEffect::Throttled,
            TimestampState::Fresh => Writes { first: PodWrite::Status(PodPatch::from_record(record)), fallback: None },
            TimestampState::Due => {
                let timestamp = vec![(keys::DELETE_TIMESTAMP, Some(throttle::format_timestamp(self.now)))];
                let first = PodPatch {
                    record: has_changed.then(|| Some(record.clone())),
                    ..PodPatch::from_annotations(timestamp)
                };
                let fallback = PodPatch::from_record(DeletionRecord { last_requested: Some(self.now), ..record });
                Writes { first: PodWrite::Status(first), fallback: Some(PodWrite::Status(fallback)) }
            }
        };
        if has_changed { SideEffect::WriteRecord(writes) } else { SideEffect::WriteTimestamp(writes) }
    }
}
