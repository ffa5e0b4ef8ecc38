//! Decodes the objects that `plan` and `doctor` read, and lists them from a cluster.

use std::{cell::RefCell, collections::HashMap, sync::Arc};

use futures::future::try_join_all;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::core::params::ListParams;
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};

use super::{
    Cluster, Result, collection,
    objects::{JsonSource, Kind, Object, amount},
};
use crate::{
    config::duration,
    model::{
        Time, keys,
        labels::Labels,
        namespace::Namespace,
        pod::{OwnerKind, Pod},
        record::Startup,
        resources::ResourceRequirements,
        snapshot::ClusterSnapshot,
        workload::{Amount, Workload},
    },
    plan::{
        input::{CreateFailure, PlanInput, ResourceKind, Template},
        placement::Placement,
        resource_defaults::{ContainerResources, complete_limit_range},
    },
};

/// Without one of these, the rules would give wrong results.
const REQUIRED_KINDS: [ResourceKind; 8] = [
    ResourceKind::Deployment,
    ResourceKind::StatefulSet,
    ResourceKind::DaemonSet,
    ResourceKind::ReplicaSet,
    ResourceKind::ReplicationController,
    ResourceKind::Pod,
    ResourceKind::Service,
    ResourceKind::PodDisruptionBudget,
];
/// A cluster may lack these, or the user may not list them.
pub const OPTIONAL_KINDS: [ResourceKind; 6] = [
    ResourceKind::Rollout,
    ResourceKind::CronJob,
    ResourceKind::Job,
    ResourceKind::LimitRange,
    ResourceKind::Event,
    ResourceKind::NodePool,
];
const IMAGE_PULL_REASONS: [&str; 4] = ["ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"];

impl Cluster {
    /// Reads one namespace, or all of them. Also returns those of `optional_kinds` that the user may not list.
    pub async fn load_plan_input(
        &self,
        namespace: Option<&str>,
        optional_kinds: &[ResourceKind],
    ) -> Result<(PlanInput, Vec<ResourceKind>)> {
        let decoder = RefCell::new(PlanDecoder::default());
        let list_kind = async |kind: ResourceKind| {
            let root = if kind.get_api_version() == "v1" { "api" } else { "apis" };
            let (group, plural) = (format!("{root}/{}", kind.get_api_version()), format!("{kind}s").to_lowercase());
            let collection = collection(&group, namespace.filter(|_| kind.is_namespaced()), &plural);
            let field_selector = (kind == ResourceKind::Event).then(|| "reason=FailedCreate".into());
            let filter = ListParams { field_selector, ..ListParams::default() };
            match self.list(&collection, &filter, |json| decoder.borrow_mut().add_object(kind, json)).await {
                Err(error) if optional_kinds.contains(&kind) && error.is_unauthorized() => Ok(Some(kind)),
                Err(error) if optional_kinds.contains(&kind) && error.is_not_found() => Ok(None),
                result => result.map(|_| None),
            }
        };
        let namespace_kind = namespace.is_none().then_some(ResourceKind::Namespace);
        let kinds = REQUIRED_KINDS.into_iter().chain(namespace_kind).chain(optional_kinds.iter().copied());
        let mut forbidden_kinds: Vec<_> = try_join_all(kinds.map(list_kind)).await?.into_iter().flatten().collect();
        let mut input = decoder.into_inner().finish();
        // A user who may not list Namespaces can often still get their own.
        if let Some(name) = namespace {
            match self.object(Kind::Namespace, name).await {
                Ok(Some(Object::Namespace(object))) => add_namespace(&mut input.snapshot, object),
                Err(error) if error.is_unauthorized() => forbidden_kinds.push(ResourceKind::Namespace),
                result => drop(result?),
            }
        }
        Ok((input, forbidden_kinds))
    }
}

/// Builds a [`PlanInput`] from objects in any order.
#[derive(Default)]
pub struct PlanDecoder {
    input: PlanInput,
    /// Rollouts whose template is that of the Deployment with this name.
    referring_rollouts: Vec<(Workload, Box<str>)>,
    /// By namespace and name.
    deployment_uids: HashMap<(Arc<str>, Box<str>), Arc<str>>,
}

impl PlanDecoder {
    /// An object replaces an earlier one with the same UID, or with the same name if it is not a workload.
    pub fn add_object(&mut self, kind: ResourceKind, json: &(impl JsonSource + ?Sized)) -> serde_json::Result<()> {
        let model_kind = match kind {
            ResourceKind::Event => return self.add_event(json),
            ResourceKind::HorizontalPodAutoscaler => return self.add_autoscaler(json),
            ResourceKind::NodePool => return self.add_node_pool(json),
            ResourceKind::Pod => Kind::Pod,
            ResourceKind::Service => Kind::Service,
            ResourceKind::PodDisruptionBudget => Kind::Budget,
            ResourceKind::LimitRange => Kind::LimitRange,
            ResourceKind::Namespace => Kind::Namespace,
            ResourceKind::Node => Kind::Node,
            _ => Kind::Workload(kind.to_owner_kind()),
        };
        let snapshot = &mut self.input.snapshot;
        match model_kind.read(json)? {
            Object::Workload(workload) => self.add_workload(kind, workload, json)?,
            Object::Pod(pod) => self.add_pod(pod, json)?,
            Object::Service(it) => drop(snapshot.namespace_mut(&it.namespace).services.insert(it.name.clone(), it)),
            Object::Budget(it) => drop(snapshot.namespace_mut(&it.namespace).budgets.insert(it.name.clone(), it)),
            Object::LimitRange(mut it) => {
                complete_limit_range(&mut it);
                snapshot.namespace_mut(&it.namespace).limit_ranges.insert(it.name.clone(), it);
            }
            Object::Namespace(object) => add_namespace(snapshot, object),
            Object::Node(node) => {
                let labels = json.decode::<Partial>()?.metadata.labels;
                let nodes = self.input.schedulable_nodes.get_or_insert_default();
                nodes.extend((!node.draining).then_some((node.name, labels)));
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> PlanInput {
        for (rollout, deployment_name) in self.referring_rollouts {
            let uid = self.deployment_uids.get(&(rollout.namespace.clone(), deployment_name.clone()));
            let templates = self.input.templates.entry(rollout.namespace).or_default();
            if let Some(referenced) = uid.and_then(|uid| templates.get(uid)).cloned() {
                let (kind, id, referenced_deployment) = (ResourceKind::Rollout, rollout.id, Some(deployment_name));
                templates.insert(id.uid.clone(), Template { kind, id, referenced_deployment, ..referenced });
            }
        }
        for (job_uid, controller) in &self.input.job_controllers {
            if let Some(failure) = self.input.create_failures.remove(job_uid) {
                insert_if_later(&mut self.input.create_failures, controller.uid.clone(), failure);
            }
        }
        self.input
    }

    fn add_workload(
        &mut self,
        kind: ResourceKind,
        workload: Workload,
        json: &(impl JsonSource + ?Sized),
    ) -> serde_json::Result<()> {
        let namespace = self.input.snapshot.namespace_mut(&workload.namespace);
        // The webhook watches neither kind, so the rules must not find them here.
        if !matches!(kind, ResourceKind::Job | ResourceKind::CronJob) {
            namespace.workloads.insert(workload.id.uid.clone(), workload.clone());
        }
        if kind == ResourceKind::Deployment {
            self.deployment_uids
                .insert((workload.namespace.clone(), workload.id.name.clone()), workload.id.uid.clone());
        }
        if kind == ResourceKind::ReplicaSet && workload.controller.is_some() {
            return Ok(());
        }
        let Partial { spec, status, .. } = json.decode::<Partial<WorkloadSpec<TemplateDetails>, WorkloadStatus>>()?;
        if status.conditions.iter().any(Condition::is_job_finished) {
            return Ok(());
        }
        if let (ResourceKind::Job, Some(controller)) = (kind, &workload.controller) {
            self.input.job_controllers.insert(workload.id.uid, controller.clone());
            return Ok(());
        }
        if let Some(reference) = &spec.workload_ref {
            self.referring_rollouts.push((workload, reference.name.as_str().into()));
            return Ok(());
        }
        let pod = json.decode::<Partial<WorkloadSpec<Pod>>>()?.spec.into_template();
        let containers = json.decode::<Partial<WorkloadSpec<Partial<ContainerLists>>>>()?.spec.into_template();
        let daemon_batch_size = spec.update_strategy.get_daemon_batch_size();
        let (Some(pod), Some(details)) = (pod, spec.into_template()) else { return Ok(()) };
        let template = Template {
            kind,
            id: workload.id,
            pod,
            placement: details.spec,
            container_resources: containers.unwrap_or_default().spec.list_resources(),
            blocks_scale_down: details.metadata.annotations.safe_to_evict == "false",
            referenced_deployment: None,
            node_count: status.desired_number_scheduled,
            daemon_batch_size,
        };
        self.input.templates.entry(workload.namespace).or_default().insert(template.id.uid.clone(), template);
        Ok(())
    }

    fn add_pod(&mut self, pod: Pod, json: &(impl JsonSource + ?Sized)) -> serde_json::Result<()> {
        if pod.spec.sidecar_path.is_some() && matches!(pod.startup_failure.as_deref(), Some(Startup::Failing(_))) {
            let statuses = json.decode::<Partial<IgnoredAny, PodStatus>>()?.status.init_container_statuses;
            let is_unpulled = |status: &ContainerStatus| {
                status.name == keys::SIDECAR && IMAGE_PULL_REASONS.contains(&&*status.state.waiting.reason)
            };
            if let Some(ContainerStatus { image, state, .. }) = statuses.into_iter().find(is_unpulled) {
                let message = format!("{image}: {}: {}", state.waiting.reason, state.waiting.message);
                self.input.sidecar_pull_failures.insert(pod.uid.clone(), message);
            }
        }
        self.input.snapshot.namespace_mut(&pod.spec.namespace).put_pod(pod);
        Ok(())
    }

    fn add_event(&mut self, json: &(impl JsonSource + ?Sized)) -> serde_json::Result<()> {
        let Event { involved_object, reason, message, last_timestamp, event_time } = json.decode()?;
        if let Some(time) = last_timestamp.or(event_time).filter(|_| reason == "FailedCreate") {
            insert_if_later(
                &mut self.input.create_failures,
                involved_object.uid.into(),
                CreateFailure { time, message },
            );
        }
        Ok(())
    }

    fn add_autoscaler(&mut self, json: &(impl JsonSource + ?Sized)) -> serde_json::Result<()> {
        let Partial::<AutoscalerSpec> { metadata, spec, .. } = json.decode()?;
        if let Ok(kind) = spec.scale_target_ref.kind.parse::<OwnerKind>() {
            let key = (metadata.namespace.into(), kind, spec.scale_target_ref.name.into());
            self.input.min_replicas.insert(key, spec.min_replicas.unwrap_or(1));
        }
        Ok(())
    }

    fn add_node_pool(&mut self, json: &(impl JsonSource + ?Sized)) -> serde_json::Result<()> {
        let Partial::<WorkloadSpec<Partial<NodeClaimSpec>>> { metadata, spec, .. } = json.decode()?;
        let grace_period = spec.template.and_then(|it| duration::parse(&it.spec.termination_grace_period).ok());
        self.input.node_pool_grace_seconds.insert(metadata.name, grace_period.map(duration::seconds));
        Ok(())
    }
}

fn add_namespace(snapshot: &mut ClusterSnapshot, object: Namespace) {
    let namespace = snapshot.namespace_mut(&object.name);
    (namespace.labels, namespace.annotations) = (Some(object.labels), object.annotations);
}

fn insert_if_later(failures: &mut HashMap<Arc<str>, CreateFailure>, uid: Arc<str>, failure: CreateFailure) {
    if failures.get(&uid).is_none_or(|known| known.time <= failure.time) {
        failures.insert(uid, failure);
    }
}

/// The fields of an object that the webhook's model omits.
#[derive(Default, Deserialize)]
#[serde(default, bound = "Spec: Default + DeserializeOwned, Status: Default + DeserializeOwned")]
struct Partial<Spec = IgnoredAny, Status = IgnoredAny> {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

type TemplateDetails = Partial<Placement>;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    namespace: String,
    name: String,
    labels: Labels,
    annotations: Annotations,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Annotations {
    #[serde(rename = "cluster-autoscaler.kubernetes.io/safe-to-evict")]
    safe_to_evict: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", bound = "T: Default + DeserializeOwned")]
struct WorkloadSpec<T> {
    template: Option<T>,
    job_template: Option<Box<Partial<WorkloadSpec<T>>>>,
    workload_ref: Option<ObjectReference>,
    update_strategy: UpdateStrategy,
}

impl<T> WorkloadSpec<T> {
    fn into_template(self) -> Option<T> {
        self.template.or_else(|| self.job_template?.spec.template)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerLists {
    containers: Vec<Container>,
    init_containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    restart_policy: String,
    resources: ResourceRequirements,
}

impl ContainerLists {
    fn list_resources(&self) -> Vec<ContainerResources> {
        let init_containers = self.init_containers.iter().map(|it| (it.resources, it.restart_policy == "Always"));
        let containers = self.containers.iter().map(|it| (it.resources, true)).chain(init_containers);
        containers.map(|(requirements, keeps_running)| ContainerResources { requirements, keeps_running }).collect()
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct UpdateStrategy {
    r#type: String,
    rolling_update: RollingUpdate,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RollingUpdate {
    max_surge: Option<IntOrString>,
    max_unavailable: Option<IntOrString>,
}

impl UpdateStrategy {
    /// A DaemonSet that surges starts each new pod before it deletes the old one.
    fn get_daemon_batch_size(&self) -> Option<Amount> {
        let RollingUpdate { max_surge, max_unavailable } = &self.rolling_update;
        let waits_for_shutdown = self.r#type != "OnDelete" && amount(max_surge.clone()).is_none_or(Amount::is_zero);
        waits_for_shutdown.then(|| amount(max_unavailable.clone()).unwrap_or(Amount::Pods(1)))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WorkloadStatus {
    desired_number_scheduled: Option<u32>,
    conditions: Vec<Condition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
}

impl Condition {
    fn is_job_finished(&self) -> bool {
        matches!(&*self.r#type, "Complete" | "Failed") && self.status == "True"
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ObjectReference {
    kind: String,
    name: String,
    uid: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodStatus {
    init_container_statuses: Vec<ContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContainerStatus {
    name: String,
    image: String,
    state: ContainerState,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContainerState {
    waiting: WaitingState,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WaitingState {
    reason: String,
    message: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Event {
    involved_object: ObjectReference,
    reason: String,
    message: String,
    last_timestamp: Option<Time>,
    event_time: Option<Time>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AutoscalerSpec {
    scale_target_ref: ObjectReference,
    min_replicas: Option<u32>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeClaimSpec {
    termination_grace_period: String,
}
