//! What there is to report about one change of a pod. No I/O and no clock.

use std::{
    mem::{Discriminant, discriminant},
    sync::Arc,
};

use chrono::{SubsecRound, TimeDelta};

use crate::{
    deletion::{
        message::{self, Waiting},
        outcome::{self, Cause, Cutoff, Outcome, WaitKind},
    },
    model::{
        Time,
        history::Entry,
        pod::{Condition, OwnerKind, Pod, PodPhase},
        record::{DeletionRecord, Phase, Startup, clip},
        snapshot::{ClusterSnapshot, NamespaceSnapshot},
    },
    sidecar::report::{WaitOutcome, WaitReport},
};

pub struct Report {
    pub pod: Arc<Pod>,
    pub time: Time,
    pub events: Vec<PodEvent>,
    pub request_end: Option<RequestEnd>,
    /// `None` unless a wait has ended.
    pub entry: Option<Entry>,
}

pub struct PodEvent {
    pub reason: &'static str,
    pub message: String,
    /// Makes it a Warning.
    pub cutoff: Option<Cutoff>,
    pub occasion: Occasion,
}

/// A pod gets one Event for each reason and occasion.
#[derive(Hash)]
pub enum Occasion {
    /// The time of the request, and the state of its replacement.
    Progress(Time, Option<Discriminant<Startup>>),
    Cutoff(Option<Time>, WaitKind),
}

#[derive(Clone, Copy)]
pub enum RequestEnd {
    Deleted { duration: TimeDelta, has_timed_out: bool },
    Restored,
}

/// `after` is the pod's next version, or `None` if it is gone.
pub fn build_reports(
    before: &Arc<Pod>,
    after: Option<&Arc<Pod>>,
    snapshot: &ClusterSnapshot,
    now: Time,
) -> Vec<Report> {
    let build_reporter = |pod| Reporter { pod, namespace: snapshot.namespace(before.namespace()), now };
    let old_record = before.request(now);
    let request_report = match after {
        _ if before.terminating.is_some() => None,
        Some(after) if after.terminating.is_none() => match (old_record, after.request(now)) {
            (Some(old), None) => Some(build_reporter(before).report_restore(old)),
            (Some(old), Some(new)) if old != new => Some(build_reporter(after).report_progress(old, new)),
            _ => None,
        },
        _ => {
            let record = after.and_then(|after| after.request(now)).or(old_record);
            record.map(|record| build_reporter(before).report_deletion(record))
        }
    };
    let with_new_message = after.filter(|after| after.sidecar_message != before.sidecar_message);
    request_report.into_iter().chain(with_new_message.and_then(|pod| build_reporter(pod).report_sidecar())).collect()
}

/// The reports of a pod that was already terminating when this replica first saw it.
pub fn reconstruct_reports(
    pod: &Arc<Pod>,
    snapshot: &ClusterSnapshot,
    now: Time,
) -> impl Iterator<Item = Report> + use<> {
    let namespace = snapshot.namespace(pod.namespace());
    let deletion = pod.terminating.zip(pod.request(now)).map(|(grace_end, record)| {
        let grace_period = TimeDelta::seconds(pod.spec.get_grace_seconds().min(i32::MAX.into()));
        let deleted_at = (grace_end - grace_period).max(record.phase.since().unwrap_or(record.since)).min(now);
        // Its status now describes the shutdown, so assume that it was healthy until the delete.
        let ready = Some(Condition { is_true: true, since: None });
        let pod = Pod { terminating: None, phase: PodPhase::Running, ready, crashed: false, ..(**pod).clone() };
        Reporter { pod: &Arc::new(pod), namespace, now: deleted_at }.report_deletion(record)
    });
    deletion.into_iter().chain(Reporter { pod, namespace, now }.report_sidecar())
}

struct Reporter<'a> {
    pod: &'a Arc<Pod>,
    namespace: &'a NamespaceSnapshot,
    now: Time,
}

impl Reporter<'_> {
    fn report_progress(&self, old: &DeletionRecord, new: &DeletionRecord) -> Report {
        let Self { pod, now, .. } = *self;
        let cutoffs = outcome::list_cutoffs(pod, new, now).into_iter().filter(|it| !it.cause.requires_deletion());
        let mut events: Vec<_> = cutoffs.map(|cutoff| self.build_request_warning(old, cutoff)).collect();
        // Each Event is an API call, so the steps that every replaced pod takes get as few as possible.
        let (is_worth_an_event, startup) = match (&old.phase, &new.phase) {
            (Phase::Requested, Phase::Released { .. }) => (false, None),
            // The record of a parallel surge names no replacement that is merely starting.
            (_, Phase::AwaitingReplacement { until: None, replacement: None, .. }) => {
                (self.namespace.find_workload(pod).is_some_and(|workload| workload.replicas > 1), None)
            }
            (_, Phase::AwaitingReplacement { replacement, .. }) => {
                (replacement.is_some(), replacement.as_ref().map(|it| discriminant(&it.startup)))
            }
            (old, new) => (old.name() != new.name(), None),
        };
        events.extend(is_worth_an_event.then(|| PodEvent {
            reason: new.phase.name(),
            message: format!("{}: {}", format_request(new), Waiting { pod, request: new, now }),
            cutoff: None,
            occasion: Occasion::Progress(new.since, startup),
        }));
        self.build_report(events, None, None)
    }

    fn report_deletion(&self, record: &DeletionRecord) -> Report {
        let Self { pod, namespace, now } = *self;
        let cutoffs = outcome::list_cutoffs(pod, record, now);
        let details: Vec<_> = cutoffs.iter().filter_map(|cutoff| self.format_awaited(record, cutoff.wait)).collect();
        let entry = outcome::classify_deletion(pod, record, namespace, now).map(|outcome| Entry {
            detail: (!details.is_empty()).then(|| clip(&details.join("; ")).into()),
            ..self.build_entry("deleted", Some(record), outcome)
        });
        let duration = (now - record.since).max(TimeDelta::zero());
        let end = RequestEnd::Deleted { duration, has_timed_out: cutoffs.iter().any(|it| it.cause.is_timeout()) };
        let events = cutoffs.into_iter().map(|cutoff| self.build_request_warning(record, cutoff)).collect();
        self.build_report(events, Some(end), entry)
    }

    fn report_restore(&self, record: &DeletionRecord) -> Report {
        let Self { pod, now, .. } = *self;
        let entry = outcome::classify_restore(pod, record, now)
            .map(|outcome| self.build_entry(&record.since.timestamp().to_string(), Some(record), outcome));
        let event = PodEvent {
            reason: "PutBack",
            message: format!(
                "{}: the request ended without a deletion, and {} is restored",
                format_request(record),
                pod.name
            ),
            cutoff: None,
            occasion: Occasion::Progress(record.since, None),
        };
        self.build_report(vec![event], Some(RequestEnd::Restored), entry)
    }

    /// `None` unless the sidecar's termination message says that its wait ran out.
    fn report_sidecar(&self) -> Option<Report> {
        let Self { pod, now, .. } = *self;
        let report = WaitReport::parse(pod.sidecar_message.as_deref().filter(|_| pod.is_protected())?)?;
        let cause = match report.get_actual_outcome(pod.deletion_grace_seconds) {
            WaitOutcome::Completed => return None,
            WaitOutcome::DeadlineExceeded => Cause::Deadline,
            WaitOutcome::GracePeriodExpired => Cause::GracePeriod,
        };
        let cutoff = Cutoff { wait: WaitKind::WaitFor, cause };
        // The pod's author controls this text.
        let pending_work = clip(&report.pending_work?).replace(|c: char| !c.is_ascii_graphic(), " ");
        let detail = format!("after {}s, still busy: {pending_work}", report.elapsed_seconds);
        let entry = Entry {
            seconds_waited: report.elapsed_seconds.min(u32::MAX.into()),
            detail: Some(pending_work),
            ..self.build_entry("wait-for", pod.request(now), Outcome::CutShort(cutoff))
        };
        Some(self.build_report(vec![self.build_warning(None, cutoff, Some(detail))], None, Some(entry)))
    }

    /// The holds or the replacement that `record` still waits for.
    fn format_awaited(&self, record: &DeletionRecord, wait: WaitKind) -> Option<String> {
        match (wait, &record.phase) {
            (WaitKind::Hold, _) => Some(message::format_holds(&self.pod.spec.holds)),
            (_, Phase::AwaitingReplacement { replacement: Some(replacement), .. }) => {
                Some(message::format_replacement(replacement, self.now))
            }
            _ => None,
        }
    }

    fn build_request_warning(&self, record: &DeletionRecord, cutoff: Cutoff) -> PodEvent {
        let detail = self.format_awaited(record, cutoff.wait).filter(|_| cutoff.wait == WaitKind::Replacement);
        self.build_warning(Some(record.since), cutoff, detail)
    }

    fn build_warning(&self, requested_at: Option<Time>, cutoff: Cutoff, detail: Option<String>) -> PodEvent {
        let detail = detail.map(|detail| format!(" ({detail})")).unwrap_or_default();
        PodEvent {
            reason: if cutoff.cause.is_timeout() { "DeadlineExceeded" } else { "WaitAborted" },
            message: message::format_cutoff(self.pod, cutoff) + &detail,
            cutoff: Some(cutoff),
            occasion: Occasion::Cutoff(requested_at, cutoff.wait),
        }
    }

    /// `id_suffix` distinguishes the entries of one pod.
    fn build_entry(&self, id_suffix: &str, record: Option<&DeletionRecord>, outcome: Outcome) -> Entry {
        let Self { pod, namespace, now } = *self;
        let workload = match namespace.find_workload(pod).map(|workload| &workload.id).or(pod.spec.owner.as_ref()) {
            Some(owner) if owner.kind == OwnerKind::Other => clip(&owner.name).into(),
            Some(owner) => format!("{}/{}", <&str>::from(owner.kind).to_lowercase(), clip(&owner.name)),
            None => format!("pod/{}", pod.name),
        };
        Entry {
            id: format!("{}/{id_suffix}", pod.uid),
            time: now.trunc_subsecs(3),
            namespace: pod.namespace().into(),
            workload,
            pod: pod.name.to_string(),
            request: record.iter().flat_map(|record| record.kinds()).map(String::from).collect(),
            by: record.map(|record| clip(&record.by).into()).unwrap_or_default(),
            seconds_waited: record.and_then(|record| (now - record.since).num_seconds().try_into().ok()).unwrap_or(0),
            outcome: outcome.get_name().into(),
            cause: outcome.get_cause().map(String::from),
            detail: None,
        }
    }

    fn build_report(&self, events: Vec<PodEvent>, request_end: Option<RequestEnd>, entry: Option<Entry>) -> Report {
        Report { pod: self.pod.clone(), time: self.now, events, request_end, entry }
    }
}

/// As in `eviction by admin`.
fn format_request(record: &DeletionRecord) -> String {
    format!("{} by {}", record.kinds().join(" and "), record.by)
}
