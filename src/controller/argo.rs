//! Tells Argo Rollouts that one of its detached pods has gone.
//!
//! After an eviction Argo waits for a change of the ReplicaSet before it calls a restart done. A
//! detached pod's end brings none, and the Rollout would stay `Progressing` until Argo's next resync.

use crate::{
    cluster::{Cluster, cache::Cache, changes::Changed},
    model::pod::OwnerKind,
};

pub async fn run(cluster: &Cluster, cache: &Cache) {
    let mut changes = cache.subscribe();
    loop {
        if let Changed::PodGone(pod) = changes.receive().await
            && pod.is_detached()
            && pod.owner_kind() == Some(OwnerKind::Rollout)
            && let Err(error) = cluster.touch_replica_set(&pod).await
        {
            tracing::debug!(namespace = pod.namespace(), error = error.to_string(), "cannot wake the Rollout");
        }
    }
}
