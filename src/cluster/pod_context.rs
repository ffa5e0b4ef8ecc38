//! Reads the objects that decide a new pod's protection, bypassing the cache.

use super::{
    Cluster, Result,
    api::Api,
    objects::{Kind, Object},
};
use crate::model::{
    pod::{OwnerKind, Pod},
    snapshot::NamespaceSnapshot,
    workload::Workload,
};

impl Cluster {
    /// A snapshot with the pod's Namespace, the Services in it, and the workloads that control the pod.
    pub async fn read_pod_context(&self, pod: &Pod) -> Result<NamespaceSnapshot> {
        let (object, mut snapshot, workloads) = tokio::try_join!(
            self.object(Kind::Namespace, pod.namespace()),
            self.load(&[Kind::Service], Some(pod.namespace())),
            self.read_controlling_workloads(pod),
        )?;
        let mut namespace = snapshot.namespaces.remove(pod.namespace()).unwrap_or_default();
        if let Some(Object::Namespace(object)) = object {
            (namespace.labels, namespace.annotations) = (Some(object.labels), object.annotations);
        }
        namespace.workloads.extend(workloads.into_iter().map(|workload| (workload.id.uid.clone(), workload)));
        Ok(namespace)
    }

    /// The pod's owner, and that one's Deployment or Rollout.
    async fn read_controlling_workloads(&self, pod: &Pod) -> Result<Vec<Workload>> {
        let owner = pod.spec.owner.as_ref().filter(|owner| !matches!(owner.kind, OwnerKind::Job | OwnerKind::Other));
        let Some(owner) = owner else { return Ok(Vec::new()) };
        let Some(owner) = self.workload(&pod.spec.namespace, owner).await? else { return Ok(Vec::new()) };
        let controller = match owner.controller.as_ref().filter(|controller| controller.kind.has_replica_sets()) {
            Some(controller) => self.workload(&pod.spec.namespace, controller).await?,
            None => None,
        };
        Ok(controller.into_iter().chain([owner]).collect())
    }
}
