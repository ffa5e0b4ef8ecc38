//! The return of a detached pod to its ReplicaSet, and the pod that makes room for it.
//!
//! A ReplicaSet with a pod too many deletes an unready one first, and then the one with the lowest deletion cost.
//! Without a cost it may take any sibling, which nobody has asked to delete.

use std::cmp::Reverse;

use crate::model::{Time, pod::Pod, snapshot::NamespaceSnapshot, workload::Workload};

/// The ReplicaSet that could take the pod back. One at zero would delete what may be the workload's last good pod.
pub fn find_target<'a>(pod: &Pod, namespace: &'a NamespaceSnapshot) -> Option<&'a Workload> {
    pod.is_detached().then(|| namespace.find_replica_set(pod))?.filter(|set| set.replicas > 0)
}

/// Whether the pod is detached, and its request has ended or has abandoned the replacement.
pub fn is_returning(pod: &Pod, now: Time) -> bool {
    pod.is_detached()
        && pod.request(now).is_none_or(|it| it.has_abandoned_replacement() && pod.former_owner().is_some())
}

/// The pods that `set` has no room for once all have returned. They are the youngest, as replacements are.
pub fn list_spares<'a>(set: &Workload, namespace: &'a NamespaceSnapshot, now: Time) -> Vec<&'a Pod> {
    let is_member = |pod: &&Pod| {
        pod.spec.owner.as_ref() == Some(&set.id) || is_returning(pod, now) && pod.created_by() == Some(&set.id.name)
    };
    let mut pods: Vec<_> =
        namespace.pods.values().map(|pod| &**pod).filter(|pod| pod.is_active()).filter(is_member).collect();
    // Creation timestamps are whole seconds.
    pods.sort_by_key(|pod| Reverse((pod.created, pod.is_spare(), !pod.is_detached())));
    pods.truncate(pods.len().saturating_sub(set.replicas as usize));
    pods
}
