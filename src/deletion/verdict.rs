//! The webhook's answer to one delete or eviction, and the write that precedes it.

use chrono::TimeDelta;

use super::{caller::Caller, patch::PodWrite};
use crate::{config::duration, model::Time};

/// client-go follows Retry-After ten times.
pub const MAX_RETRY_AFTER: TimeDelta = TimeDelta::seconds(10);

#[derive(Debug, PartialEq)]
pub struct Verdict {
    pub caller: Caller,
    pub reason: Reason,
    pub side_effect: SideEffect,
    /// `None` allows the request.
    pub refusal: Option<Refusal>,
    /// The call may stay open for a release, and gets the answer above if none comes.
    pub wait: Option<Wait>,
    /// About the pod's settings. They are returned even if a later verdict replaces this one.
    pub warnings: Vec<String>,
    /// About the waits that this verdict cuts short.
    pub cutoff_warnings: Vec<String>,
}

/// Why a request was allowed or refused. It is a metric label.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Reason {
    Exempt,
    DryRun,
    Forced,
    Unprotected,
    NotRunning,
    OtherPod,
    NoWait,
    Released,
    CallTimeout,
    OpenCallLimit,
    Overdue,
    NoController,
    InternalError,
    Undecided,
    Replacement,
    Budget,
    Hold,
    Cancelled,
    OpsLifecycle,
}

#[derive(Debug, PartialEq)]
pub enum SideEffect {
    None,
    /// The timestamp is younger than `interval`, so nothing is written.
    Throttled,
    /// The request is recorded, and only the timestamp is due.
    WriteTimestamp(Writes),
    /// The verdict holds only once this has been written.
    WriteRecord(Writes),
}

#[derive(Debug, PartialEq)]
pub struct Writes {
    pub first: PodWrite,
    /// For a pod that has no room for another annotation: the same, with the timestamp inside the record.
    pub fallback: Option<PodWrite>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// For the first reconcile, which takes milliseconds.
    Decision { until: Time },
    /// For the release. That occupies a seat of API Priority and Fairness.
    Release { until: Time },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub code: Code,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    /// 404, which the caller takes as done.
    NotFound,
    /// 403, which the caller retries by its own rules.
    Forbidden,
    /// 429, with Retry-After if there are seconds.
    TooManyRequests { retry_after: Option<i64> },
}

impl Code {
    /// Makes `caller` retry after `delay`, without putting a controller's or a drainer's worker to sleep.
    pub fn for_retry(caller: Caller, delay: TimeDelta) -> Self {
        match caller {
            Caller::ReplicaSet | Caller::Controller => Self::Forbidden,
            Caller::Client => {
                Self::TooManyRequests { retry_after: Some(duration::seconds(delay.min(MAX_RETRY_AFTER)).max(1)) }
            }
            _ => Self::TooManyRequests { retry_after: None },
        }
    }
}

impl Verdict {
    pub fn allow(caller: Caller, reason: Reason) -> Self {
        let (warnings, cutoff_warnings) = Default::default();
        Self { caller, reason, side_effect: SideEffect::None, refusal: None, wait: None, warnings, cutoff_warnings }
    }

    pub fn refuse(caller: Caller, reason: Reason, code: Code, message: String) -> Self {
        Self { refusal: Some(Refusal { code, message }), ..Self::allow(caller, reason) }
    }
}
