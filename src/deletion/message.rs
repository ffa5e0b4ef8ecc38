//! The texts of refusals, admission warnings and Events about a recorded request.

use std::fmt;

use chrono::SubsecRound;

use super::{
    holds,
    outcome::{Cause, Cutoff, OVERDUE_DELAY, WaitKind},
};
use crate::{
    config::duration,
    model::{
        Time, keys,
        pod::Pod,
        record::{DeletionRecord, MAX_CALL_DURATION, Phase, Replacement, Startup},
    },
};

const MAX_LISTED_HOLDS: usize = 5;

/// What a pod waits for at `now`. It displays as the text of a refusal or an Event.
#[derive(Clone, Copy)]
pub struct Waiting<'a> {
    pub pod: &'a Pod,
    pub request: &'a DeletionRecord,
    pub now: Time,
}

impl Waiting<'_> {
    fn list_holds(&self) -> &[String] {
        holds::list_active(self.pod, Some(self.request), self.now)
    }

    /// When the request is allowed at the latest, by whichever limit applies first. `None` if it has no limit.
    pub fn compute_latest_end(&self) -> Option<Time> {
        let Self { request, now, .. } = *self;
        let phase_end = match request.phase {
            Phase::AwaitingReplacement { until, .. } => until.into_iter().chain(request.get_call_deadline()).min()?,
            Phase::AwaitingBudget { .. } => return None,
            Phase::Requested | Phase::Draining { .. } | Phase::Released { .. } => now,
        };
        Some(if self.list_holds().is_empty() { phase_end } else { phase_end.max(request.compute_deadline(now)) })
    }

    /// One short text for each thing that is awaited.
    pub fn list_awaited(&self) -> Vec<String> {
        let phase = match &self.request.phase {
            Phase::AwaitingReplacement { replacement: Some(replacement), .. } => {
                Some(format!("replacement: {}", format_replacement(replacement, self.now)))
            }
            Phase::AwaitingReplacement { .. } => Some("replacement".into()),
            Phase::AwaitingBudget { why, .. } => Some(why.clone()),
            Phase::Released { .. } if self.list_holds().is_empty() => Some("the caller's next retry".into()),
            _ => None,
        };
        self.list_holds().iter().take(MAX_LISTED_HOLDS).cloned().chain(phase).collect()
    }
}

impl fmt::Display for Waiting<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (name, holds) = (&self.pod.name, self.list_holds());
        match &self.request.phase {
            Phase::Released { .. } if holds.is_empty() => {
                return write!(f, "{name} is released; the next retry of the request is allowed");
            }
            Phase::Draining { .. } if !holds.is_empty() => write!(f, "{name}")?,
            Phase::Requested | Phase::Draining { .. } | Phase::Released { .. } => {
                write!(f, "{name} is not released yet")?;
            }
            Phase::AwaitingReplacement { replacement, .. } => {
                write!(f, "{name} keeps serving until its replacement is available")?;
                replacement.iter().try_for_each(|it| write!(f, " ({})", format_replacement(it, self.now)))?;
            }
            Phase::AwaitingBudget { why, .. } => write!(f, "{name} keeps serving until it can be evicted ({why})")?,
        }
        if !holds.is_empty() {
            let conjunction = if self.request.phase.is_draining() { "" } else { ", and" };
            write!(f, "{conjunction} is held by {}", format_holds(holds))?;
        }
        match self.compute_latest_end().filter(|end| *end > self.now) {
            Some(end) => {
                let (seconds_left, time) = (duration::seconds(end - self.now), end.trunc_subsecs(0).time());
                write!(f, "; the wait ends in {seconds_left}s at the latest, at {time}Z")
            }
            None => Ok(()),
        }
    }
}

pub fn format_replacement(Replacement { name, startup }: &Replacement, now: Time) -> String {
    match startup {
        Startup::Unschedulable(reason) => format!("{name} is Unschedulable: {}", reason.trim_end_matches('.')),
        Startup::Failing(reason) => format!("{name} is in {reason}"),
        Startup::Starting => format!("{name} is starting"),
        Startup::Ready { since, available } => {
            let ready_seconds = (now.min(*available) - *since).num_seconds().max(0);
            format!("{name} is Ready for {ready_seconds}s of {}s", (*available - *since).num_seconds())
        }
    }
}

pub fn format_holds(holds: &[String]) -> String {
    match holds.split_at_checked(MAX_LISTED_HOLDS) {
        Some((listed, others @ [_, ..])) => format!("{} and {} more", listed.join(", "), others.len()),
        _ => holds.join(", "),
    }
}

/// The text has no value that changes with time. The API server may review one delete twice, and then returns each
/// distinct warning.
pub fn format_cutoff(pod: &Pod, Cutoff { wait, cause }: Cutoff) -> String {
    let awaited = match wait {
        WaitKind::Replacement => "a replacement".into(),
        WaitKind::Hold => format_holds(&pod.spec.holds),
        WaitKind::WaitFor => format!("the work in {}", keys::WAIT_FOR),
    };
    let explanation: &str = match cause {
        Cause::Deadline => &format!("its deadline has passed; set {} on the pod to wait longer", keys::DEADLINE),
        Cause::CallTimeout => &format!(
            "a delete call waits for at most {}s; evict the pod, or set {} on it, to wait longer",
            MAX_CALL_DURATION.num_seconds(),
            keys::DEADLINE
        ),
        Cause::Overdue => &format!(
            "the controller had not released it {}s after its deadline; run `gracedelete doctor`",
            OVERDUE_DELAY.num_seconds()
        ),
        Cause::Unschedulable => "the replacement is Unschedulable",
        Cause::NodeInterrupted => &format!("node {} has an interruption taint or was deleted", pod.node),
        Cause::GracePeriod => "its grace period ended before its deadline",
        Cause::OpenCallLimit => {
            "the webhook has reached its limit of open delete calls; evict pods, or delete fewer at once"
        }
        Cause::ManualRelease => "it was released with `gracedelete release`",
        Cause::CreateFailed => "its ReplicaSet cannot create pods (ReplicaFailure); check the ResourceQuota",
        Cause::CrashLoop => "the replacement is in CrashLoopBackOff",
        Cause::DetachDenied => "another admission policy denied the change of its ownerReferences",
        Cause::RemovalDenied => "another admission policy denied gracedelete's dry run or delete of it",
        Cause::PodFailed => "the pod itself is not Ready",
        Cause::Bypassed => "a request bypassed the wait (a grace period of 0, an exempt caller or a fail-open)",
    };
    format!("{} stops waiting for {awaited}: {explanation}", pod.name)
}
