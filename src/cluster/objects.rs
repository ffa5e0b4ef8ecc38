//! The kinds of object that the rules look at, and how each is read from the API's JSON.

use std::collections::BTreeMap;

use chrono::TimeDelta;
use k8s_openapi::{
    api::policy::v1::{PodDisruptionBudgetSpec, PodDisruptionBudgetStatus},
    apimachinery::pkg::{apis::meta::v1::OwnerReference, util::intstr::IntOrString},
};
use kube::core::Request;
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};

use super::collection;
use crate::model::{
    budget::{self, Limit},
    container::Protocol,
    labels::{Labels, Selector},
    namespace::Namespace,
    node,
    pod::{Owner, OwnerKind, Pod},
    resources, service,
    workload::{self, Amount, StatefulSet, Strategy},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Pod,
    Workload(OwnerKind),
    Service,
    Budget,
    LimitRange,
    Node,
    Namespace,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Object {
    Pod(Pod),
    Workload(workload::Workload),
    Service(service::Service),
    Budget(budget::Budget),
    LimitRange(resources::LimitRange),
    Node(node::Node),
    Namespace(Namespace),
}

impl Object {
    /// Its namespace, and what tells it from the others of its kind there.
    pub(super) fn key(&self) -> (&str, &str) {
        match self {
            Self::Pod(pod) => (pod.namespace(), &pod.uid),
            Self::Workload(workload) => (&workload.namespace, &workload.id.uid),
            Self::Service(service) => (&service.namespace, &service.name),
            Self::Budget(budget) => (&budget.namespace, &budget.name),
            Self::LimitRange(range) => (&range.namespace, &range.name),
            Self::Node(node) => ("", &node.name),
            Self::Namespace(namespace) => (&namespace.name, ""),
        }
    }
}

impl Kind {
    pub(super) const ROLLOUT: Self = Self::Workload(OwnerKind::Rollout);

    /// Whether a cluster may lack it.
    pub(super) fn is_custom(self) -> bool {
        self == Self::ROLLOUT
    }

    pub(super) fn collection(self, namespace: Option<&str>) -> Request {
        match self {
            Self::Pod => collection("api/v1", namespace, "pods"),
            Self::Service => collection("api/v1", namespace, "services"),
            Self::Budget => collection("apis/policy/v1", namespace, "poddisruptionbudgets"),
            Self::LimitRange => collection("api/v1", namespace, "limitranges"),
            Self::Node => collection("api/v1", None, "nodes"),
            Self::Namespace => collection("api/v1", None, "namespaces"),
            Self::Workload(kind) => {
                let root = if kind.api_version() == "v1" { "api" } else { "apis" };
                let plural = format!("{}s", <&str>::from(kind).to_lowercase());
                collection(&format!("{root}/{}", kind.api_version()), namespace, &plural)
            }
        }
    }

    pub fn read(self, json: &(impl JsonSource + ?Sized)) -> serde_json::Result<Object> {
        Ok(match self {
            Self::Pod => Object::Pod(json.decode()?),
            Self::Workload(kind) => Object::Workload(json.decode::<Workload>()?.read(kind)),
            Self::Service => Object::Service(json.decode::<Service>()?.read()),
            Self::Budget => Object::Budget(json.decode::<Budget>()?.read()),
            Self::LimitRange => {
                let Any::<LimitRangeSpec> { metadata, spec, .. } = json.decode()?;
                let (namespace, name) = (metadata.namespace.into(), metadata.name.into());
                Object::LimitRange(resources::LimitRange { namespace, name, items: spec.limits.unwrap_or_default() })
            }
            Self::Node => Object::Node(json.decode::<Node>()?.read()),
            Self::Namespace => Object::Namespace(json.decode()?),
        })
    }
}

/// An object as the API's JSON text, or as the parsed document of a manifest.
pub trait JsonSource {
    fn decode<T: DeserializeOwned>(&self) -> serde_json::Result<T>;
}

impl JsonSource for str {
    fn decode<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        serde_json::from_str(self)
    }
}

impl JsonSource for serde_json::Value {
    /// Tracking the field's path allocates for each key, so it is done only to explain an error.
    fn decode<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        T::deserialize(self).or_else(|_| serde_path_to_error::deserialize(self).map_err(serde::de::Error::custom))
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Any<Spec: Default, Status: Default = IgnoredAny> {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    namespace: String,
    name: String,
    uid: String,
    resource_version: String,
    generation: i64,
    deletion_timestamp: Option<IgnoredAny>,
    finalizers: Vec<String>,
    labels: Labels,
    owner_references: Vec<OwnerReference>,
    annotations: Annotations,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Annotations {
    #[serde(rename = "deployment.kubernetes.io/revision")]
    revision: String,
}

pub(super) type Workload = Any<WorkloadSpec, WorkloadStatus>;
pub(super) type Budget = Any<PodDisruptionBudgetSpec, BudgetStatus>;
type Service = Any<ServiceSpec>;
type Node = Any<NodeSpec>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct WorkloadSpec {
    replicas: Option<i64>,
    template: Option<Any<IgnoredAny>>,
    paused: bool,
    min_ready_seconds: i32,
    progress_deadline_seconds: Option<i32>,
    #[serde(alias = "updateStrategy")]
    strategy: WorkloadStrategy,
    pod_management_policy: String,
    ordinals: BTreeMap<String, u32>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WorkloadStrategy {
    r#type: String,
    #[serde(alias = "canary")]
    rolling_update: Option<RollingUpdate>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RollingUpdate {
    max_surge: Option<IntOrString>,
    max_unavailable: Option<IntOrString>,
    partition: u32,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct WorkloadStatus {
    /// A Rollout has a string here.
    observed_generation: serde_json::Value,
    update_revision: Option<String>,
    conditions: Vec<WorkloadCondition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WorkloadCondition {
    r#type: String,
    reason: String,
    message: String,
}

/// The default of `maxSurge` and `maxUnavailable`.
const DEFAULT_ROLLING_LIMIT: Amount = Amount::Percent(25);

pub(super) fn amount(amount: Option<IntOrString>) -> Option<Amount> {
    match amount? {
        IntOrString::Int(pods) => pods.try_into().ok().map(Amount::Pods),
        IntOrString::String(text) => match text.strip_suffix('%') {
            Some(percent) => percent.parse().ok().map(Amount::Percent),
            None => text.parse().ok().map(Amount::Pods),
        },
    }
}

impl Workload {
    pub(super) fn read(self, kind: OwnerKind) -> workload::Workload {
        let Self { metadata, spec, status } = self;
        let unstated = (kind != OwnerKind::DaemonSet).into();
        let replicas = spec.replicas.map_or(unstated, |replicas| replicas.try_into().unwrap_or(0));
        let rolling = spec.strategy.rolling_update.unwrap_or_default();
        let strategy = if kind == OwnerKind::StatefulSet {
            let start = spec.ordinals.get("start").copied().unwrap_or(0);
            Strategy::StatefulSet(Box::new(StatefulSet {
                ordinals: start..start.saturating_add(replicas),
                parallel: spec.pod_management_policy == "Parallel",
                updates_from: (spec.strategy.r#type != "OnDelete").then(|| start.saturating_add(rolling.partition)),
                update_revision: status.update_revision.filter(|_| status.observed_generation == metadata.generation),
            }))
        } else if spec.strategy.r#type == "Recreate" {
            Strategy::Recreate
        } else if kind.has_replica_sets() {
            let max_surge = amount(rolling.max_surge).unwrap_or(DEFAULT_ROLLING_LIMIT);
            let default_unavailable =
                if kind == OwnerKind::Deployment { DEFAULT_ROLLING_LIMIT } else { Amount::Pods(0) };
            let max_unavailable = amount(rolling.max_unavailable).unwrap_or(default_unavailable).rounded_down(replicas);
            Strategy::RollingUpdate(Box::new(workload::RollingUpdate {
                max_surge,
                // The Deployment controller allows one unavailable pod when both limits resolve to zero.
                max_unavailable: max_unavailable.max(max_surge.is_zero().into()),
                min_ready: TimeDelta::seconds(spec.min_ready_seconds.into()),
                progress_deadline: TimeDelta::seconds(spec.progress_deadline_seconds.unwrap_or(600).into()),
            }))
        } else {
            Strategy::InPlace
        };
        let controller = metadata.owner_references.into_iter().find(|owner| owner.controller == Some(true));
        let controller = controller.map(|owner| Owner {
            kind: OwnerKind::parse(&owner.api_version, &owner.kind),
            name: owner.name.into(),
            uid: owner.uid.into(),
        });
        let speaks_for_itself = kind != OwnerKind::ReplicaSet || controller.is_none();
        let failure =
            status.conditions.into_iter().find(|it| it.r#type == "ReplicaFailure" && it.reason == "FailedCreate");
        workload::Workload {
            namespace: metadata.namespace.into(),
            id: Owner { kind, name: metadata.name.into(), uid: metadata.uid.into() },
            controller,
            deleting: metadata.deletion_timestamp.is_some() && !metadata.finalizers.iter().any(|name| name == "orphan"),
            replicas,
            template: spec.template.filter(|_| speaks_for_itself).map(|it| it.metadata.labels).unwrap_or_default(),
            strategy,
            paused: spec.paused,
            revision: metadata.annotations.revision.parse().unwrap_or(0),
            replica_failure: failure.map(|failure| failure.message.into()),
        }
    }
}

#[derive(Default, Deserialize)]
pub(super) struct BudgetStatus(PodDisruptionBudgetStatus);

impl Budget {
    pub(super) fn read(self) -> budget::Budget {
        let Self { metadata, spec, status: BudgetStatus(status) } = self;
        let number = |count: Option<i32>| count.unwrap_or(0);
        let least = || Limit::MinAvailable(amount(spec.min_available).unwrap_or(Amount::Pods(0)));
        budget::Budget {
            namespace: metadata.namespace.into(),
            name: metadata.name.into(),
            version: metadata.resource_version.parse().unwrap_or(0),
            selector: spec.selector.and_then(Selector::new),
            limit: amount(spec.max_unavailable).map_or_else(least, Limit::MaxUnavailable),
            always_allows_unready: spec.unhealthy_pod_eviction_policy.as_deref() == Some("AlwaysAllow"),
            stale: status.observed_generation < Some(metadata.generation),
            allowed: number(status.disruptions_allowed.into()),
            healthy: number(status.current_healthy.into()),
            desired: number(status.desired_healthy.into()),
            admitted_evictions: 0,
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ServiceSpec {
    r#type: String,
    selector: Labels,
    publish_not_ready_addresses: bool,
    #[serde(rename = "clusterIP")]
    cluster_ip: String,
    ports: Vec<ServicePort>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ServicePort {
    name: String,
    protocol: Protocol,
    port: u16,
    target_port: Option<IntOrString>,
}

impl ServicePort {
    fn into_model(self) -> service::ServicePort {
        let target = match self.target_port {
            Some(IntOrString::String(name)) if !name.is_empty() => service::TargetPort::Name(name.into()),
            Some(IntOrString::Int(number @ 1..=65_535)) => service::TargetPort::Number(number as u16),
            _ => service::TargetPort::Number(self.port),
        };
        service::ServicePort { is_metrics: self.name.contains("metrics"), protocol: self.protocol, target }
    }
}

impl Service {
    fn read(self) -> service::Service {
        let Self { metadata, spec, .. } = self;
        service::Service {
            namespace: metadata.namespace.into(),
            name: metadata.name.into(),
            selector: (!spec.selector.is_empty() && spec.r#type != "ExternalName").then(|| (&spec.selector).into()),
            publishes_not_ready: spec.publish_not_ready_addresses,
            is_headless: spec.cluster_ip == "None",
            ports: spec.ports.into_iter().map(ServicePort::into_model).collect(),
        }
    }
}

#[derive(Default, Deserialize)]
struct LimitRangeSpec {
    limits: Option<Vec<resources::LimitRangeItem>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeSpec {
    unschedulable: bool,
    taints: Vec<Taint>,
}

#[derive(Deserialize)]
struct Taint {
    key: String,
}

impl Node {
    fn read(self) -> node::Node {
        let taints: Vec<_> = self.spec.taints.iter().map(|taint| taint.key.as_str()).collect();
        node::Node::new(self.metadata.name.into(), &self.metadata.labels, &taints, self.spec.unschedulable)
    }
}
