//! The controller's next action on one pod.

use chrono::TimeDelta;

use super::{
    api_results::{ApiResults, Backoff},
    caller::Verb,
    context::{ReconcileContext, RequeueTimer},
    cost,
    expiry::{self, Requester},
    karpenter::{self, Visibility},
    ownership::{self, Ownership},
    patch::{self, Entries, PodPatch, PodWrite},
    phase::{self, Transition},
    rejoin, replacement,
};
use crate::{
    config::{opt_in, settings::Settings},
    model::{
        Time, keys,
        pod::{Pod, Record},
        record::{DeletionRecord, Phase, SkipCause, Waiver},
        snapshot::ClusterSnapshot,
    },
};

/// A release wakes the pod's controller, which usually repeats its own delete within this time.
const OWNER_RETRY_DELAY: TimeDelta = TimeDelta::seconds(1);
/// Pods and their owners arrive by different watches, which for a moment can show a surplus that never existed.
const WATCH_SKEW: TimeDelta = TimeDelta::seconds(1);

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Nothing until an object changes, or until `requeue_at`.
    None {
        requeue_at: Option<Time>,
    },
    Write(Box<PodWrite>),
    /// Changes annotations of this pod, or of the one that makes room for it.
    Annotate(Box<Pod>, Entries),
    /// Siblings count with the phase `next` meanwhile, so that they do not compete for the same slot.
    DryRun {
        verb: Verb,
        next: Phase,
    },
    SetSurplusSince(Option<Time>),
    /// Reads the pod's owner from the API server, because no pod is deleted on the evidence of a cache.
    ReadOwner,
    Delete,
    /// Repeats the eviction that our `do-not-disrupt` annotation keeps Karpenter from retrying.
    Evict,
}

/// Whether the pod's next action can change with other objects.
pub fn depends_on_other_objects(pod: &Pod) -> bool {
    pod.terminating.is_none() && (pod.record != Record::None || pod.is_detached() || pod.is_spare())
}

pub fn reconcile_pod(
    pod: &Pod,
    snapshot: &ClusterSnapshot,
    results: &ApiResults,
    now: Time,
    settings: &Settings,
) -> Action {
    if pod.terminating.is_some() {
        return Action::None { requeue_at: None };
    }
    let (namespace, timer) = (snapshot.namespace(pod.namespace()), &RequeueTimer::new(now));
    let pod_settings = &settings.resolve_overrides(pod, namespace);
    let context = ReconcileContext { pod, namespace, snapshot, pod_settings, settings, timer };
    let rules = Rules { context, results, now };
    let action = rules.migrate_detach_marker().or_else(|| rules.reconcile_request()).or_else(|| rules.reconcile_cost());
    action.unwrap_or_else(|| Action::None { requeue_at: timer.requeue_at() })
}

struct Rules<'a> {
    context: ReconcileContext<'a>,
    results: &'a ApiResults,
    now: Time,
}

impl Rules<'_> {
    /// Gives the marker to a pod that an earlier release detached.
    fn migrate_detach_marker(&self) -> Option<Action> {
        self.lacks_detach_marker()
            .then(|| self.annotate(self.context.pod, patch::build_detach_marker(self.context.pod)))?
    }

    fn lacks_detach_marker(&self) -> bool {
        self.context.pod.is_detached() && self.context.pod.annotation(keys::DETACHED).is_none()
    }

    fn reconcile_request(&self) -> Option<Action> {
        let ReconcileContext { pod, namespace, snapshot, pod_settings, settings, timer } = self.context;
        let stored = pod.request(self.now);
        let needs_owner =
            (pod.is_detached() || stored.is_some_and(|it| it.by_owner)) && ownership::is_owner_readable(pod);
        let owner = match (namespace.find_owner(pod), &self.results.owner) {
            // An owner that is missing from the cache counts as gone only once a read has confirmed it.
            (None, None | Some((_, Some(_)))) if needs_owner => match self.results.get_owner(timer) {
                None => return Some(Action::ReadOwner),
                Some(owner) => owner,
            },
            (cached, _) => cached,
        };
        let ownership = ownership::compute_ownership(pod, stored, owner, namespace, timer);
        let is_surplus = ownership == Ownership::Surplus;
        if is_surplus != self.results.surplus_since.is_some() {
            return Some(Action::SetSurplusSince(is_surplus.then_some(self.now)));
        }
        let record = match stored {
            _ if opt_in::is_managed(pod, snapshot) == Some(false) => None,
            // Without the webhook configuration, a client's retry no longer waits for a release.
            Some(stored) if is_surplus || snapshot.scope.is_some() => Some(self.refresh_record(stored)),
            // No other controller would delete a detached pod.
            None if is_surplus => {
                let record = DeletionRecord::new(&settings.own_user, pod_settings.deadline, self.now);
                Some(DeletionRecord { by_owner: true, ..record })
            }
            _ => None,
        };
        match record.and_then(|record| Some((expiry::find_requester(&self.context, &record, ownership)?, record))) {
            None => self.restore_pod(),
            Some((requester, record)) => {
                let rejoin = stored.filter(|_| !is_surplus).and_then(|_| self.rejoin_replica_set());
                rejoin.or_else(|| self.advance_request(record, requester, is_surplus))
            }
        }
    }

    /// Applies what has changed since the record was written.
    fn refresh_record(&self, stored: &DeletionRecord) -> DeletionRecord {
        let ReconcileContext { pod, snapshot, pod_settings, .. } = self.context;
        let mut record = stored.clone();
        record.skip_cause = self.results.denial.or(stored.skip_cause.filter(|cause| cause.is_final()));
        let follows_setting = match stored.timeout {
            Some(_) => pod_settings.own_deadline && !stored.phase.is_released(),
            // Until it has the marker, an earlier release's detached pod is known by this missing field.
            None => !self.lacks_detach_marker(),
        };
        if follows_setting {
            record.set_timeout(pod_settings.deadline);
        }
        // The webhook does not watch nodes, so it learns from the deadline that the holds have ended.
        if snapshot.loses_node(pod) {
            record.deadline = record.deadline.min(record.phase.queued_since().unwrap_or(self.now));
            record.waiver.get_or_insert(Waiver::NodeInterrupted);
        }
        record
    }

    fn advance_request(&self, mut record: DeletionRecord, requester: Requester, is_surplus: bool) -> Option<Action> {
        let ReconcileContext { pod, namespace, .. } = self.context;
        let record = match phase::compute_next_phase(&self.context, &record, requester, self.results) {
            Transition::Enter(phase) => record.enter_phase(phase, self.now),
            Transition::DryRun { verb, next } => return Some(Action::DryRun { verb, next }),
            Transition::Restore => return self.restore_pod(),
            Transition::RetryReplacement => DeletionRecord { skip_cause: None, ..record.restart(self.now) },
            Transition::SkipReplacement(cause) => {
                record.skip_cause = Some(cause);
                // A final cause is written by itself, so that the pod rejoins its ReplicaSet before it is released.
                if !cause.is_final() {
                    return self.advance_request(record, requester, is_surplus);
                }
                record
            }
        };
        let write = PodPatch::compute_diff(pod, Some(&record)).and_then(|patch| self.write_status(patch));
        let has_stopped_serving = || !pod.is_ready() && namespace.list_services(pod).next().is_some();
        write.or_else(|| self.reconcile_visibility(&record, requester)).or_else(|| match (&record.phase, requester) {
            (Phase::AwaitingReplacement { .. }, Requester::Client(_)) => self.detach_pod(&record, requester),
            (Phase::Draining { .. }, Requester::Client(_)) if has_stopped_serving() => {
                self.detach_pod(&record, requester)
            }
            // The rollout need not wait for the hold.
            (Phase::Draining { .. }, Requester::Owner) if is_surplus => self.detach_pod(&record, requester),
            (Phase::Released { since }, _) if is_surplus => self.delete_pod(&record, *since),
            _ => None,
        })
    }

    fn detach_pod(&self, record: &DeletionRecord, requester: Requester) -> Option<Action> {
        let ReconcileContext { pod, namespace, pod_settings, .. } = self.context;
        if pod.is_detached() || record.skip_cause.is_some() || pod.request(self.now) != Some(record) {
            return None;
        }
        let to = replacement::find_detach_target(pod, pod_settings, namespace)?.id.clone();
        let mut annotations = patch::build_detach_marker(pod);
        if karpenter::is_evicting(&self.context, requester) {
            annotations.extend(karpenter::build_hide_annotations(pod, self.now));
        }
        let may_rejoin = requester != Requester::Owner;
        Some(Action::Write(Box::new(PodWrite::Detach { to, may_rejoin, annotations })))
    }

    fn reconcile_visibility(&self, record: &DeletionRecord, requester: Requester) -> Option<Action> {
        let ReconcileContext { pod, timer, .. } = self.context;
        match karpenter::compute_visibility(&self.context, record, requester) {
            Visibility::Hidden if !timer.has_reached(karpenter::compute_renewal_time(pod)) => None,
            Visibility::Hidden => self.annotate(pod, karpenter::build_hide_annotations(pod, self.now)),
            _ if !karpenter::is_hidden(pod) => None,
            Visibility::HiddenUntilEvicted if self.results.eviction_backoff.allows_call(timer) => Some(Action::Evict),
            // The request gets a whole idle timeout for Karpenter to resume its retries.
            Visibility::HiddenUntilEvicted | Visibility::Visible => self.write_status(PodPatch {
                annotations: karpenter::build_unhide_annotations(pod),
                ..PodPatch::from_record(DeletionRecord { last_requested: Some(self.now), ..record.clone() })
            }),
        }
    }

    /// Deletes a released pod that is surplus to its owner.
    fn delete_pod(&self, record: &DeletionRecord, released_at: Time) -> Option<Action> {
        let ReconcileContext { pod, namespace, timer, .. } = self.context;
        let owner_may_retry = !pod.is_detached() && pod.request(self.now).is_some_and(|it| it.phase.is_released());
        if record.skip_cause == Some(SkipCause::RemovalDenied)
            || owner_may_retry && !timer.has_reached(released_at + OWNER_RETRY_DELAY)
            || !timer.has_reached(self.results.surplus_since? + WATCH_SKEW)
        {
            return None;
        }
        let Some(owner) = self.results.get_owner(timer) else { return Some(Action::ReadOwner) };
        let ownership = ownership::compute_ownership(pod, Some(record), owner, namespace, timer);
        (ownership == Ownership::Surplus).then_some(Action::Delete)
    }

    /// Removes the record and its marks, and then returns a detached pod to its ReplicaSet.
    fn restore_pod(&self) -> Option<Action> {
        match PodPatch::compute_diff(self.context.pod, None) {
            Some(patch) => self.write_status(patch),
            None => self.rejoin_replica_set(),
        }
    }

    fn rejoin_replica_set(&self) -> Option<Action> {
        let ReconcileContext { pod, namespace, .. } = self.context;
        let set = rejoin::find_target(pod, namespace).filter(|_| rejoin::is_returning(pod, self.now))?;
        let unmarked = rejoin::list_spares(set, namespace, self.now).into_iter().find(|spare| !spare.is_spare());
        let mark = unmarked.and_then(|spare| self.annotate(spare, cost::build_annotations(spare, keys::SPARE_COST)));
        mark.or_else(|| self.write_after(self.results.rejoin_backoff, PodWrite::Rejoin(set.id.clone())))
    }

    fn reconcile_cost(&self) -> Option<Action> {
        let ReconcileContext { pod, namespace, snapshot, .. } = self.context;
        let is_protected =
            pod.is_protected() && snapshot.scope.is_some() && opt_in::is_managed(pod, snapshot) != Some(false);
        self.annotate(pod, cost::compute_changes(pod, is_protected, namespace, self.now))
    }

    fn write_status(&self, patch: PodPatch) -> Option<Action> {
        self.write_after(self.results.status_backoff, PodWrite::Status(patch))
    }

    fn write_after(&self, backoff: Backoff, write: PodWrite) -> Option<Action> {
        backoff.allows_call(self.context.timer).then(|| Action::Write(Box::new(write)))
    }

    fn annotate(&self, pod: &Pod, annotations: Entries) -> Option<Action> {
        let is_due = !annotations.is_empty() && self.results.annotation_backoff.allows_call(self.context.timer);
        is_due.then(|| Action::Annotate(Box::new(pod.clone()), annotations))
    }
}
