//! Whether a pod's owner would delete it. That alone lets gracedelete delete a pod.

use super::context::RequeueTimer;
use crate::model::{
    Time, keys,
    pod::{OwnerKind, Pod},
    record::DeletionRecord,
    snapshot::NamespaceSnapshot,
    workload::{StatefulSet, Strategy, Workload, ordinal},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ownership {
    Needed,
    /// Its owner may be done with it, but we cannot read that owner, or other pods must be replaced first.
    Undecided,
    /// Its owner would delete it now, or is gone.
    Surplus,
}

/// Whether we can read the pod's owner, and so can tell that it is gone.
pub fn is_owner_readable(pod: &Pod) -> bool {
    pod.owner_kind().is_some_and(|kind| !matches!(kind, OwnerKind::Job | OwnerKind::Other))
}

/// `owner` is the pod's controller, or `None` if that is gone. A record can only narrow the result: an attached pod
/// that its controller has not tried to delete is needed.
pub fn compute_ownership(
    pod: &Pod,
    record: Option<&DeletionRecord>,
    owner: Option<&Workload>,
    namespace: &NamespaceSnapshot,
    timer: &RequeueTimer,
) -> Ownership {
    let is_owner_request = record.is_some_and(|record| record.by_owner);
    if !is_owner_request && !pod.is_detached() {
        return Ownership::Needed;
    }
    let has_other_owner = pod.spec.other_owners.len() > pod.former_owner().iter().count();
    match owner.filter(|owner| !owner.deleting) {
        None if is_owner_readable(pod) && !has_other_owner => Ownership::Surplus,
        None => Ownership::Undecided,
        Some(owner) if pod.is_detached() => compute_for_detached_pod(pod, is_owner_request, owner, namespace, timer),
        Some(owner @ Workload { strategy: Strategy::StatefulSet(set), .. }) => {
            compute_for_stateful_pod(pod, set, owner, namespace, timer.now())
        }
        Some(owner) if owner.id.kind.is_replica_set() && is_surplus_replica(pod, owner, namespace, timer.now()) => {
            Ownership::Surplus
        }
        Some(_) => Ownership::Needed,
    }
}

pub(super) fn has_at_least<T>(count: u32, items: impl Iterator<Item = T>) -> bool {
    items.take(count as usize).count() == count as usize
}

/// A ReplicaSet deletes its unready pods first, and then its spares. So neither of those can make a Ready pod surplus.
fn is_surplus_replica(pod: &Pod, set: &Workload, namespace: &NamespaceSnapshot, now: Time) -> bool {
    let is_deleted_first = |other: &Pod| pod.is_ready() && (!other.is_ready() || other.is_spare() && !pod.is_spare());
    let siblings = namespace.list_siblings(pod, set, now);
    has_at_least(set.replicas, siblings.filter(|other| other.is_staying() && !is_deleted_first(other.pod)))
}

/// The Deployment controller does not see a detached pod, so its strategy is applied here.
fn compute_for_detached_pod(
    pod: &Pod,
    is_owner_request: bool,
    workload: &Workload,
    namespace: &NamespaceSnapshot,
    timer: &RequeueTimer,
) -> Ownership {
    let set = namespace.find_replica_set(pod);
    let can_rejoin = set.is_some_and(|set| set.replicas > 0);
    let is_recreate = workload.strategy == Strategy::Recreate;
    // Under Recreate the new ReplicaSet is created only after the old one has been scaled to zero.
    let is_outdated = workload.id.kind == OwnerKind::Deployment
        && !workload.paused
        && (is_recreate && !can_rejoin
            || namespace.list_replica_sets(workload).any(|it| Some(it.revision) > set.map(|own| own.revision)));
    let max_unavailable = workload.rolling_update().map_or(0, |update| update.max_unavailable);
    let min_available = match () {
        () if is_outdated && is_recreate => 0,
        () if is_outdated => workload.replicas.saturating_sub(max_unavailable),
        () if can_rejoin && pod.former_owner().is_some() => return Ownership::Needed,
        () if can_rejoin && !is_owner_request => workload.replicas,
        // A ReplicaSet at zero proves nothing, as a Deployment scales down one whose pods are all unready.
        () => workload.replicas.saturating_sub(max_unavailable).max(workload.replicas.min(1)),
    };
    let available = namespace.list_siblings(pod, workload, timer.now()).filter(|other| {
        let is_available = |since| timer.has_reached(since + workload.min_ready());
        other.is_staying() && !other.pod.is_detached() && other.pod.ready_since().is_some_and(is_available)
    });
    if has_at_least(min_available, available) { Ownership::Surplus } else { Ownership::Undecided }
}

/// A scale-down and a rolling update both go from the highest ordinal down.
fn compute_for_stateful_pod(
    pod: &Pod,
    set: &StatefulSet,
    owner: &Workload,
    namespace: &NamespaceSnapshot,
    now: Time,
) -> Ownership {
    let Some(own) = ordinal(&pod.name) else { return Ownership::Undecided };
    let list_higher = || namespace.list_siblings(pod, owner, now).filter(|other| ordinal(&other.pod.name) > Some(own));
    let is_updated = |pod: &Pod| pod.label(keys::REVISION_HASH) == set.update_revision.as_deref();
    let is_next = if !set.ordinals.contains(&own) {
        set.parallel || list_higher().all(|other| ordinal(&other.pod.name).is_some_and(|it| set.ordinals.contains(&it)))
    } else if set.updates_from.is_none_or(|from| own < from) || is_updated(pod) {
        return Ownership::Needed;
    } else {
        let updated = list_higher().filter(|other| is_updated(other.pod) && other.pod.is_ready());
        set.update_revision.is_some() && has_at_least(set.ordinals.end - own - 1, updated)
    };
    if is_next { Ownership::Surplus } else { Ownership::Undecided }
}
