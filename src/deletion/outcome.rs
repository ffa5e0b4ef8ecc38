//! How a recorded request ends. Admission warnings, Events, metrics and the history all take it from here.

use chrono::TimeDelta;

use super::{expiry::CLIENT_IDLE_TIMEOUT, holds, ownership::has_at_least, throttle};
use crate::model::{
    Time,
    pod::{OwnerKind, Pod},
    record::{DeletionRecord, Phase, SkipCause, Waiver},
    snapshot::NamespaceSnapshot,
};

/// A controller that is this late with a release is not waited for.
pub const OVERDUE_DELAY: TimeDelta = TimeDelta::seconds(8);
/// The webhook that ends a call and the controller that reports it may run on different nodes.
const CLOCK_SKEW: TimeDelta = TimeDelta::seconds(1);

/// A wait that can be cut short. It is a metric label.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum WaitKind {
    Replacement,
    Hold,
    /// The sidecar's, after the delete.
    #[strum(serialize = "work")]
    WaitFor,
}

/// Why a wait was cut short. It is a metric label, and is stored in the history.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Cause {
    Deadline,
    CallTimeout,
    Overdue,
    Unschedulable,
    NodeInterrupted,
    GracePeriod,
    OpenCallLimit,
    ManualRelease,
    CreateFailed,
    CrashLoop,
    DetachDenied,
    RemovalDenied,
    /// The pod itself turned unready or crashed.
    PodFailed,
    /// The pod was deleted while its record still waited.
    Bypassed,
}

/// A wait that ended before what it waited for had happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cutoff {
    pub wait: WaitKind,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Replaced,
    HoldLifted,
    BudgetAllowed,
    CutShort(Cutoff),
    /// The request ended without a deletion: its caller stopped retrying, or else it was cancelled.
    Restored {
        has_expired: bool,
    },
}

impl From<SkipCause> for Cause {
    fn from(cause: SkipCause) -> Self {
        match cause {
            SkipCause::DetachDenied => Self::DetachDenied,
            SkipCause::RemovalDenied => Self::RemovalDenied,
            SkipCause::CreateFailed => Self::CreateFailed,
            SkipCause::CrashLoop => Self::CrashLoop,
            SkipCause::Unschedulable => Self::Unschedulable,
            SkipCause::Deadline => Self::Deadline,
            SkipCause::NodeInterrupted => Self::NodeInterrupted,
        }
    }
}

impl From<Waiver> for Cause {
    fn from(waiver: Waiver) -> Self {
        match waiver {
            Waiver::ManualRelease => Self::ManualRelease,
            Waiver::OpenCallLimit => Self::OpenCallLimit,
            Waiver::NodeInterrupted => Self::NodeInterrupted,
        }
    }
}

impl Cause {
    /// Whether a time limit ended the wait.
    pub fn is_timeout(self) -> bool {
        use Cause::*;
        matches!(self, Deadline | CallTimeout | Overdue | Unschedulable | NodeInterrupted | GracePeriod)
    }

    /// Whether the wait is cut short only if the pod is deleted before the controller releases it.
    pub fn requires_deletion(self) -> bool {
        matches!(self, Self::CallTimeout | Self::Overdue | Self::Bypassed)
    }
}

impl Outcome {
    pub fn get_name(self) -> &'static str {
        match self {
            Self::Replaced => "replaced",
            Self::HoldLifted => "hold_lifted",
            Self::BudgetAllowed => "budget_allowed",
            Self::CutShort(Cutoff { wait: WaitKind::Replacement, .. }) => "not_replaced",
            Self::CutShort(Cutoff { wait: WaitKind::Hold, .. }) => "hold_cut_short",
            Self::CutShort(Cutoff { wait: WaitKind::WaitFor, .. }) => "wait_for_cut_short",
            Self::Restored { .. } => "restored",
        }
    }

    pub fn get_cause(self) -> Option<&'static str> {
        match self {
            Self::CutShort(cutoff) => Some(cutoff.cause.into()),
            Self::Restored { has_expired } => Some(if has_expired { "expired" } else { "cancelled" }),
            Self::Replaced | Self::HoldLifted | Self::BudgetAllowed => None,
        }
    }
}

/// The waits that are cut short if the pod is deleted at `now`.
pub fn list_cutoffs(pod: &Pod, record: &DeletionRecord, now: Time) -> Vec<Cutoff> {
    let causes = [
        (WaitKind::Replacement, find_replacement_cutoff(pod, record, now)),
        (WaitKind::Hold, find_hold_cutoff(pod, record, now)),
    ];
    causes.into_iter().filter_map(|(wait, cause)| Some(Cutoff { wait, cause: cause? })).collect()
}

fn find_replacement_cutoff(pod: &Pod, record: &DeletionRecord, now: Time) -> Option<Cause> {
    // An owner's request never waits for a replacement, although it can have a skip cause.
    if record.client.is_none() || !pod.is_detached() && pod.owner_kind() != Some(OwnerKind::ReplicaSet) {
        return None;
    }
    let find_timeout = || {
        let has_passed = |time: Time| now + CLOCK_SKEW >= time;
        let overdue_at = record.compute_latest_release().map(|latest| (latest + OVERDUE_DELAY, Cause::Overdue));
        let limits = [overdue_at, record.get_call_deadline().map(|time| (time, Cause::CallTimeout))];
        let passed = limits.into_iter().flatten().filter(|(time, _)| has_passed(*time));
        passed.min_by_key(|(time, _)| *time).map(|(_, cause)| cause)
    };
    match (record.skip_cause, &record.phase) {
        (Some(cause), _) => Some(record.waiver.filter(|_| !cause.is_final()).map_or(cause.into(), Cause::from)),
        // A holder may take its pod out of traffic on purpose.
        _ if pod.is_detached() && !pod.is_ready() && !record.was_held => Some(Cause::PodFailed),
        (None, Phase::AwaitingReplacement { until: Some(_), .. }) => find_timeout().or(Some(Cause::Bypassed)),
        (None, Phase::Requested) if pod.spec.holds.is_empty() => find_timeout(),
        _ => None,
    }
}

fn find_hold_cutoff(pod: &Pod, record: &DeletionRecord, now: Time) -> Option<Cause> {
    match () {
        () if pod.spec.holds.is_empty() || !pod.is_running() => None,
        () if holds::is_held(pod, Some(record), now) => Some(Cause::Bypassed),
        () if pod.crashed => Some(Cause::PodFailed),
        () => Some(record.waiver.map_or(Cause::Deadline, Cause::from)),
    }
}

/// The outcome of a request whose pod was deleted at `now`, or `None` if it waited for nothing. `pod` is its last
/// version that was not terminating.
pub fn classify_deletion(
    pod: &Pod,
    record: &DeletionRecord,
    namespace: &NamespaceSnapshot,
    now: Time,
) -> Option<Outcome> {
    // A budget can allow the eviction before the pod's own replacement is Ready.
    let is_workload_complete = || {
        namespace.find_owner(pod).is_some_and(|workload| {
            let ready = namespace.list_siblings(pod, workload, now).filter(|other| other.pod.is_ready());
            has_at_least(workload.replicas, ready)
        })
    };
    let is_replaced = record.client.is_some()
        && pod.is_detached()
        && pod.is_ready()
        && (record.phase.is_released() || is_workload_complete());
    match list_cutoffs(pod, record, now).first() {
        Some(cutoff) => Some(Outcome::CutShort(*cutoff)),
        None if is_replaced => Some(Outcome::Replaced),
        None if record.was_held => Some(Outcome::HoldLifted),
        None => record.was_queued.then_some(Outcome::BudgetAllowed),
    }
}

/// The outcome of a request whose record was removed from `pod` at `now`, or `None` if it waited for nothing.
pub fn classify_restore(pod: &Pod, record: &DeletionRecord, now: Time) -> Option<Outcome> {
    let has_waited = !matches!(record.phase, Phase::Requested | Phase::Released { .. })
        || record.was_held
        || record.was_queued
        || record.skip_cause.is_some()
        || pod.is_detached();
    let has_expired = now >= throttle::get_last_request_time(pod, record, now) + CLIENT_IDLE_TIMEOUT;
    has_waited.then_some(Outcome::Restored { has_expired })
}
