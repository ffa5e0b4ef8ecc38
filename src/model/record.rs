//! The record of a delete or an eviction that waits, and its progress.

use chrono::{SubsecRound, TimeDelta};

use super::Time;

/// What a requested pod waits for. Phases that do not apply are skipped.
#[derive(Clone, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::VariantNames)]
pub enum Phase {
    /// Recorded by the webhook, and not yet reconciled.
    Requested,
    /// The pod is detached, and serves until others can take over. `until` is `None` if its budget would refuse anyway.
    AwaitingReplacement { since: Time, until: Option<Time>, replacement: Option<Replacement> },
    /// Its budget or another webhook refuses the eviction, for the reason `why`.
    AwaitingBudget { since: Time, why: String },
    /// The pod has the `to-delete` label, and waits for its holds.
    Draining { since: Time },
    /// The caller's next request is allowed.
    Released { since: Time },
}

/// The new pod that is closest to being available.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Replacement {
    pub name: String,
    pub startup: Startup,
}

/// The progress of a new pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Startup {
    /// With the scheduler's message.
    Unschedulable(String),
    /// With the kubelet's reason, such as `ImagePullBackOff`.
    Failing(String),
    Starting,
    /// Ready, but not yet for `minReadySeconds`.
    Ready {
        since: Time,
        available: Time,
    },
}

/// The request of a caller other than the pod's owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Client {
    Evict,
    Delete { since: Time },
}

/// Why a pod does not wait for a replacement. The serialized names are stored in records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr)]
pub enum SkipCause {
    /// Another admission policy denied the change of owner.
    #[strum(serialize = "Detach")]
    DetachDenied,
    /// Another admission policy denied our delete or dry run, and will probably deny the caller too.
    #[strum(serialize = "Removal")]
    RemovalDenied,
    /// The ReplicaSet cannot create a pod, as when the quota is full.
    CreateFailed,
    CrashLoop,
    Unschedulable,
    Deadline,
    NodeInterrupted,
}

/// Why a record's deadline was brought forward. The names are stored in records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr)]
pub enum Waiver {
    /// `gracedelete release`, or `release-all --force`.
    ManualRelease,
    /// The webhook had no permit left to keep the delete call open.
    OpenCallLimit,
    NodeInterrupted,
}

/// Who asked for the pod's deletion, and how far that request has got.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeletionRecord {
    pub phase: Phase,
    /// The user who made the first request.
    pub by: String,
    /// The first request, in whole seconds.
    pub since: Time,
    /// The latest request, where the timestamp annotation does not have it.
    pub last_requested: Option<Time>,
    pub client: Option<Client>,
    /// The pod's controller or the garbage collector has asked.
    pub by_owner: bool,
    pub skip_cause: Option<SkipCause>,
    /// The pod has been in `Draining`.
    pub was_held: bool,
    /// The pod has waited for its budget.
    pub was_queued: bool,
    /// Its client's delete is allowed after [`MAX_CALL_DURATION`], unless the pod is held.
    pub is_call_limited: bool,
    pub waiver: Option<Waiver>,
    pub deadline: Time,
    /// The pod's `deadline` setting that `deadline` was computed from. Releases before 0.3.0 stored none.
    pub timeout: Option<TimeDelta>,
}

/// How long a delete is kept open. The API server gives it 34 s in all.
pub const MAX_CALL_DURATION: TimeDelta = TimeDelta::seconds(25);
/// The kubelet's reason for a container that keeps exiting.
pub const CRASH_LOOP: &str = "CrashLoopBackOff";
const MAX_TEXT_BYTES: usize = 200;

/// Truncates a name or a reason to a length that suits a condition.
pub fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT_BYTES)]
}

impl Phase {
    pub fn name(&self) -> &'static str {
        self.into()
    }

    pub fn since(&self) -> Option<Time> {
        match self {
            Self::Requested => None,
            Self::AwaitingReplacement { since, .. }
            | Self::AwaitingBudget { since, .. }
            | Self::Draining { since }
            | Self::Released { since } => Some(*since),
        }
    }

    pub fn is_awaiting_replacement(&self) -> bool {
        matches!(self, Self::AwaitingReplacement { .. })
    }

    pub fn is_draining(&self) -> bool {
        matches!(self, Self::Draining { .. })
    }

    pub fn is_released(&self) -> bool {
        matches!(self, Self::Released { .. })
    }

    /// Whether its siblings can no longer count on the pod.
    pub fn is_leaving(&self) -> bool {
        self.is_draining() || self.is_released()
    }

    /// The start of a wait for a budget. Such a wait has no deadline.
    pub fn queued_since(&self) -> Option<Time> {
        match *self {
            Self::AwaitingBudget { since, .. } | Self::AwaitingReplacement { since, until: None, .. } => Some(since),
            _ => None,
        }
    }
}

impl SkipCause {
    /// Whether the replacement is abandoned, so that a detached pod rejoins its ReplicaSet. The other causes are
    /// timeouts, which are evaluated again at each reconcile.
    pub fn is_final(self) -> bool {
        matches!(self, Self::DetachDenied | Self::RemovalDenied | Self::CreateFailed | Self::CrashLoop)
    }
}

/// The stored format has milliseconds, and a record must equal its stored form.
fn truncate_to_milliseconds(duration: TimeDelta) -> TimeDelta {
    TimeDelta::milliseconds(duration.num_milliseconds())
}

impl DeletionRecord {
    /// The record of a first request. The caller sets `client` or `by_owner`.
    pub fn new(user: &str, timeout: TimeDelta, now: Time) -> Self {
        Self {
            phase: Phase::Requested,
            by: clip(user).into(),
            since: now.trunc_subsecs(0),
            last_requested: None,
            client: None,
            by_owner: false,
            skip_cause: None,
            was_held: false,
            was_queued: false,
            is_call_limited: false,
            waiver: None,
            deadline: now + timeout,
            timeout: Some(truncate_to_milliseconds(timeout)),
        }
    }

    /// The kinds of request that are recorded: `delete`, `eviction` or both.
    pub fn kinds(&self) -> Vec<&'static str> {
        let is_delete = self.by_owner || matches!(self.client, Some(Client::Delete { .. }));
        let kinds = [(is_delete, "delete"), (self.client == Some(Client::Evict), "eviction")];
        kinds.into_iter().filter_map(|(is_recorded, name)| is_recorded.then_some(name)).collect()
    }

    pub fn has_abandoned_replacement(&self) -> bool {
        self.skip_cause.is_some_and(SkipCause::is_final)
    }

    /// The end of the waits for holds and replacements. Time spent waiting for a budget does not count, because the
    /// holders have not been told yet.
    pub fn compute_deadline(&self, now: Time) -> Time {
        self.deadline
            + self.phase.queued_since().map_or(TimeDelta::zero(), |since| (now - since).max(TimeDelta::zero()))
    }

    /// The latest time at which the controller releases the pod. `None` if it has, or if the wait has no deadline.
    pub fn compute_latest_release(&self) -> Option<Time> {
        match self.phase {
            Phase::Requested => Some(self.deadline),
            Phase::AwaitingReplacement { until, .. } => Some(until?.max(self.deadline)),
            Phase::Draining { since } => Some(self.deadline.max(since)),
            Phase::AwaitingBudget { .. } | Phase::Released { .. } => None,
        }
    }

    /// When the webhook allows the client's delete, whether or not the replacement is available.
    pub fn get_call_deadline(&self) -> Option<Time> {
        match self.client {
            Some(Client::Delete { since }) if self.is_call_limited => Some(since + MAX_CALL_DURATION),
            _ => None,
        }
    }

    /// Moves the deadline by the change of the pod's `deadline` setting.
    pub fn set_timeout(&mut self, timeout: TimeDelta) {
        let timeout = truncate_to_milliseconds(timeout);
        self.deadline += timeout - self.timeout.replace(timeout).unwrap_or(timeout);
    }

    /// The record with the pod in `phase`.
    pub fn enter_phase(&self, phase: Phase, now: Time) -> Self {
        let is_same_wait = phase.queued_since() == self.phase.queued_since();
        let deadline = if is_same_wait { self.deadline } else { self.compute_deadline(now) };
        let was_queued = self.was_queued || phase.queued_since().is_some();
        Self { was_held: self.was_held || phase.is_draining(), was_queued, phase, deadline, ..self.clone() }
    }

    /// The record for the controller to evaluate from the start. It is not overdue, and its holds get no more time.
    pub fn restart(&self, now: Time) -> Self {
        Self { phase: Phase::Requested, deadline: self.compute_deadline(now).max(now), ..self.clone() }
    }

    /// The record with its deadline brought forward to `now`, which ends its waits.
    pub fn waive_waits(&self, waiver: Waiver, now: Time) -> Self {
        // The controller would write the same cause, but the caller's next request may come first.
        let lacks_replacement = matches!(self.phase, Phase::AwaitingReplacement { until: Some(_), .. });
        Self {
            phase: Phase::Released { since: now },
            deadline: self.deadline.min(now),
            skip_cause: self.skip_cause.or(lacks_replacement.then_some(SkipCause::Deadline)),
            waiver: Some(waiver),
            ..self.clone()
        }
    }
}
