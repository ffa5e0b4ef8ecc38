//! The calls that the webhook and the controller make about one pod.

use std::sync::Arc;

use chrono::Utc;
use kube::core::{
    Request,
    params::{DeleteParams, Patch, PatchParams, PostParams, Preconditions},
};
use serde::de::IgnoredAny;
use serde_json::json;

use super::{
    Cluster, Error, NAME, Result, body, collection,
    events::Event,
    objects::{self, Kind},
};
use crate::{
    deletion::{api_results::DryRunResult, caller::Verb, patch::PodWrite},
    model::{
        Time, keys,
        pod::{Owner, OwnerKind, Pod},
        workload::Workload,
    },
};

/// All that the loops around the rules need of a cluster, so that the simulation can drive them too.
#[expect(async_fn_in_trait, reason = "every future is awaited at a concrete type")]
pub trait Api {
    fn now(&self) -> Time;
    async fn pod(&self, namespace: &str, name: &str) -> Result<Option<Pod>>;
    async fn workload(&self, namespace: &Arc<str>, owner: &Owner) -> Result<Option<Workload>>;
    /// Makes one write, if the pod is still the version that was read, and returns the result.
    async fn write(&self, pod: &Pod, write: &PodWrite) -> Result<Pod>;
    /// Deletes this very version of this very pod, with its own grace period.
    async fn delete(&self, pod: &Pod) -> Result<()>;
    /// Evicts the pod with this UID, subject to its budget.
    async fn evict(&self, pod: &Pod) -> Result<()>;
    /// Has the API server judge a delete or an eviction without making it.
    async fn dry_run(&self, pod: &Pod, verb: Verb) -> Result<DryRunResult>;
    async fn publish(&self, event: Event) -> Result<()>;
}

fn pods(namespace: &str) -> Request {
    Kind::Pod.collection(Some(namespace))
}

pub(super) fn as_us() -> PatchParams {
    PatchParams { field_manager: Some(NAME.into()), ..Default::default() }
}

impl Api for Cluster {
    fn now(&self) -> Time {
        Utc::now()
    }

    async fn pod(&self, namespace: &str, name: &str) -> Result<Option<Pod>> {
        self.get(pods(namespace), name).await
    }

    async fn workload(&self, namespace: &Arc<str>, owner: &Owner) -> Result<Option<Workload>> {
        let collection = Kind::Workload(owner.kind).collection(Some(namespace));
        let found: Option<objects::Workload> = self.get(collection, &owner.name).await?;
        Ok(found.map(|found| found.read(owner.kind)).filter(|found| found.id == *owner))
    }

    async fn write(&self, pod: &Pod, write: &PodWrite) -> Result<Pod> {
        let (pods, patch) = (pods(pod.namespace()), Patch::Strategic(write.to_json(pod, self.now())));
        match write {
            PodWrite::Status(_) => self.call(pods.patch_subresource("status", &pod.name, &as_us(), &patch)).await,
            _ => self.call(pods.patch(&pod.name, &as_us(), &patch)).await,
        }
    }

    async fn delete(&self, pod: &Pod) -> Result<()> {
        let only = Preconditions { uid: Some(pod.uid.to_string()), resource_version: Some(pod.version.to_string()) };
        let options = DeleteParams { preconditions: Some(only), ..Default::default() };
        self.send_removal(pod.namespace(), &pod.name, Verb::Delete, options).await
    }

    async fn evict(&self, pod: &Pod) -> Result<()> {
        let preconditions = Some(Preconditions { uid: Some(pod.uid.to_string()), resource_version: None });
        self.send_removal(pod.namespace(), &pod.name, Verb::Evict, DeleteParams { preconditions, ..Default::default() })
            .await
    }

    async fn dry_run(&self, pod: &Pod, verb: Verb) -> Result<DryRunResult> {
        let Err(error) = self.send_dry_run(pod.namespace(), &pod.name, verb).await else {
            return Ok(DryRunResult::Accepted);
        };
        let Error::Api(status) = &error else { return Err(error) };
        // These come as 429, 403 and 500, and only some versions name the cause in a field.
        let budget_words = ["disruption budget", "PodDisruptionBudget", "poddisruptionbudget"];
        match error.denial() {
            _ if budget_words.iter().any(|words| status.message.contains(words)) => Ok(DryRunResult::OverBudget),
            Some(denial) if verb == Verb::Evict && denial.code == 429 => {
                Ok(DryRunResult::Deferred(denial.message.clone()))
            }
            Some(denial) => Ok(DryRunResult::Denied(denial.message.clone())),
            None => Err(error),
        }
    }

    async fn publish(&self, event: Event) -> Result<()> {
        let events = collection("api/v1", Some(&event.namespace), "events");
        self.call::<IgnoredAny>(events.create(&PostParams::default(), body(&event.object))).await.map(drop)
    }
}

impl Cluster {
    /// Notes the pod on the ReplicaSet that created it. Through the status, no right on its spec is needed.
    pub async fn touch_replica_set(&self, pod: &Pod) -> Result<()> {
        let patch = Patch::Merge(json!({"metadata": {"annotations": {keys::REPLACED: *pod.name}}}));
        let sets = Kind::Workload(OwnerKind::ReplicaSet).collection(Some(pod.namespace()));
        let request = sets.patch_subresource("status", pod.created_by().unwrap_or_default(), &as_us(), &patch);
        self.call::<IgnoredAny>(request).await.map(drop)
    }

    pub async fn send_dry_run(&self, namespace: &str, name: &str, verb: Verb) -> Result<()> {
        self.send_removal(namespace, name, verb, DeleteParams::default().dry_run()).await
    }

    async fn send_removal(&self, namespace: &str, name: &str, verb: Verb, options: DeleteParams) -> Result<()> {
        let request = if verb == Verb::Evict {
            let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}, "deleteOptions": options});
            let params = PostParams { dry_run: options.dry_run, field_manager: None };
            pods(namespace).create_subresource("eviction", name, &params, body(&eviction))
        } else {
            pods(namespace).delete(name, &options)
        };
        self.call::<IgnoredAny>(request).await.map(drop)
    }
}
