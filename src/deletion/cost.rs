//! The deletion cost by which a ReplicaSet picks the pods to delete.

use super::{holds, patch::Entries, rejoin};
use crate::model::{Time, keys, pod::Pod, snapshot::NamespaceSnapshot};

/// Sets a deletion cost of ours, and saves the pod's own.
pub fn build_annotations(pod: &Pod, cost: &str) -> Entries {
    let own = pod.annotation(keys::OWN_DELETION_COST).or(pod.annotation(keys::DELETION_COST)).unwrap_or_default();
    vec![(keys::DELETION_COST, Some(cost.into())), (keys::OWN_DELETION_COST, Some(own.into()))]
}

/// The changes that give the pod the cost it should have. A cost that its users set is left alone.
pub fn compute_changes(pod: &Pod, is_protected: bool, namespace: &NamespaceSnapshot, now: Time) -> Entries {
    // A pod that has yet to start keeps the cost that it was created with.
    let is_held = !pod.spec.holds.is_empty() && (!pod.is_running() || holds::is_held(pod, None, now));
    let needs_held_cost = is_protected && is_held && pod.owner_kind().is_some_and(|kind| kind.is_replica_set());
    let is_spare = || {
        let set = namespace.find_replica_set(pod);
        set.is_some_and(|set| rejoin::list_spares(set, namespace, now).iter().any(|spare| spare.uid == pod.uid))
    };
    match (pod.annotation(keys::OWN_DELETION_COST), pod.annotation(keys::DELETION_COST)) {
        (None, None) if needs_held_cost => build_annotations(pod, keys::HELD_COST),
        (None, _) => Vec::new(),
        (Some(_), Some(keys::SPARE_COST)) if is_spare() => Vec::new(),
        (Some(""), Some(keys::HELD_COST)) if needs_held_cost => Vec::new(),
        (Some(own), Some(keys::HELD_COST | keys::SPARE_COST)) => {
            let own = own.parse::<i32>().ok().map(|cost| cost.to_string());
            vec![(keys::DELETION_COST, own), (keys::OWN_DELETION_COST, None)]
        }
        (Some(_), _) => vec![(keys::OWN_DELETION_COST, None)],
    }
}
