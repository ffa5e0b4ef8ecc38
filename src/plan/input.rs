//! The objects that a plan is computed from, whether they come from a cluster or from manifests.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use super::{placement::Placement, resource_defaults::ContainerResources};
use crate::model::{
    Time,
    labels::Labels,
    pod::{Owner, OwnerKind, Pod},
    snapshot::ClusterSnapshot,
    workload::Amount,
};

/// The kinds of object that a plan reads.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString, strum::IntoStaticStr,
)]
#[strum(ascii_case_insensitive)]
pub enum ResourceKind {
    Deployment,
    Rollout,
    StatefulSet,
    DaemonSet,
    ReplicaSet,
    ReplicationController,
    CronJob,
    Job,
    Pod,
    Service,
    PodDisruptionBudget,
    LimitRange,
    HorizontalPodAutoscaler,
    Event,
    Namespace,
    Node,
    /// Karpenter's.
    NodePool,
}

impl ResourceKind {
    pub fn get_api_version(self) -> &'static str {
        match self {
            Self::Deployment | Self::StatefulSet | Self::DaemonSet | Self::ReplicaSet => "apps/v1",
            Self::Rollout => OwnerKind::Rollout.api_version(),
            Self::CronJob | Self::Job => "batch/v1",
            Self::PodDisruptionBudget => "policy/v1",
            Self::HorizontalPodAutoscaler => "autoscaling/v2",
            Self::NodePool => "karpenter.sh/v1",
            _ => "v1",
        }
    }

    pub fn is_namespaced(self) -> bool {
        !matches!(self, Self::Namespace | Self::Node | Self::NodePool)
    }

    pub fn has_template(self) -> bool {
        self == Self::CronJob || self.to_owner_kind() != OwnerKind::Other
    }

    pub fn to_owner_kind(self) -> OwnerKind {
        OwnerKind::parse(self.get_api_version(), self.into())
    }

    /// The fields that lead from the object to its pod template.
    pub fn get_template_path(self) -> &'static [&'static str] {
        match self {
            Self::CronJob => &["spec", "jobTemplate", "spec", "template"],
            _ => &["spec", "template"],
        }
    }
}

/// A workload's pod template.
#[derive(Clone, Debug)]
pub struct Template {
    pub kind: ResourceKind,
    pub id: Owner,
    /// The template's metadata and spec. It has no name and no owner.
    pub pod: Pod,
    pub placement: Placement,
    pub container_resources: Vec<ContainerResources>,
    /// The template has `cluster-autoscaler.kubernetes.io/safe-to-evict: "false"`.
    pub blocks_scale_down: bool,
    /// The Deployment that holds the template of a Rollout with a `workloadRef`.
    pub referenced_deployment: Option<Box<str>>,
    /// A DaemonSet's `desiredNumberScheduled`. A manifest has none.
    pub node_count: Option<u32>,
    /// How many pods a DaemonSet's rollout stops at a time. `None` if it waits for no shutdown.
    pub daemon_batch_size: Option<Amount>,
}

/// The latest `FailedCreate` Event of a controller.
#[derive(Debug)]
pub struct CreateFailure {
    pub time: Time,
    pub message: String,
}

#[derive(Debug, Default)]
pub struct PlanInput {
    pub snapshot: ClusterSnapshot,
    /// By namespace, then by UID.
    pub templates: BTreeMap<Arc<str>, BTreeMap<Arc<str>, Template>>,
    /// The controllers of unfinished Jobs, by the Job's UID.
    pub job_controllers: HashMap<Arc<str>, Owner>,
    /// The `minReplicas` of each HorizontalPodAutoscaler, by the namespace, kind and name of its target.
    pub min_replicas: HashMap<(Arc<str>, OwnerKind, Box<str>), u32>,
    /// By the controller's UID.
    pub create_failures: HashMap<Arc<str>, CreateFailure>,
    /// Why the sidecar's image cannot be pulled, by the pod's UID.
    pub sidecar_pull_failures: HashMap<Box<str>, String>,
    /// The labels of each schedulable node, by its name. `None` if nodes were not read.
    pub schedulable_nodes: Option<BTreeMap<Arc<str>, Labels>>,
    /// The `terminationGracePeriod` of each NodePool in seconds, by its name.
    pub node_pool_grace_seconds: BTreeMap<String, Option<i64>>,
}
