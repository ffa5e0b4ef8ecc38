//! What the rules need to know of a pod, and no more.

use std::sync::Arc;

use super::{
    Time,
    container::Container,
    keys,
    labels::Labels,
    record::{DeletionRecord, Startup},
    record_format,
    resources::PodResources,
};

/// What the API server gives a pod that sets no grace period.
const DEFAULT_GRACE_SECONDS: i64 = 30;

/// A pod as the rules see it. It deserializes from the API's JSON and skips the rest unread.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    pub name: Arc<str>,
    pub uid: Box<str>,
    /// The resource version, which only grows. Every write of ours is conditional on it.
    pub version: u64,
    pub created: Time,
    /// When the kubelet admitted it.
    pub start_time: Option<Time>,
    /// Its deletion timestamp, which is the end of its grace period.
    pub terminating: Option<Time>,
    /// `deletionGracePeriodSeconds`, or 0 if it is not set.
    pub deletion_grace_seconds: u32,
    pub node: Box<str>,
    pub labels: Labels,
    pub spec: Arc<Spec>,
    pub phase: PodPhase,
    pub ready: Option<Condition>,
    /// The condition of our readiness gate.
    pub gate: Option<Condition>,
    /// What keeps it from starting, if that is known.
    pub startup_failure: Option<Box<Startup>>,
    /// None of its containers runs, and they are waiting to be restarted.
    pub crashed: bool,
    pub taint_evicted: bool,
    pub record: Record,
    /// The termination message of our sidecar, once that has exited.
    pub sidecar_message: Option<Box<str>>,
}

/// The part of a pod that its siblings mostly have too, and so can share.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Spec {
    pub namespace: Arc<str>,
    pub generate_name: String,
    /// The owner that controls the pod.
    pub owner: Option<Owner>,
    /// The index of `owner` in `ownerReferences`.
    pub owner_index: usize,
    pub other_owners: Vec<Owner>,
    /// Only the annotations that the rules read, holds apart.
    pub annotations: Vec<(String, String)>,
    pub has_annotations: bool,
    pub holds: Vec<String>,
    pub gates: Vec<Gate>,
    pub containers: Vec<Container>,
    pub init_containers: Vec<Container>,
    /// The secret part of the path that our injected sidecar answers on.
    pub sidecar_path: Option<String>,
    pub grace_seconds: Option<i64>,
    /// Its `restartPolicy` is not `Always`.
    pub runs_to_completion: bool,
    pub host_network: bool,
    /// It uses a volume, a host port or the host's network, which a second copy would share or conflict with.
    pub exclusive: bool,
    pub windows: bool,
    /// It selects or tolerates GKE's spot nodes.
    pub gke_spot: bool,
    pub resources: PodResources,
    /// The pod or one of its containers sets `seccompProfile`.
    pub has_seccomp_profile: bool,
    /// The pod's `runAsUser` is 0.
    pub runs_as_root: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Owner {
    pub kind: OwnerKind,
    pub name: Box<str>,
    pub uid: Arc<str>,
}

/// The kinds of owner that we know. A custom resource of the same name is `Other`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::EnumString, strum::IntoStaticStr)]
pub enum OwnerKind {
    ReplicaSet,
    ReplicationController,
    Deployment,
    StatefulSet,
    DaemonSet,
    Job,
    /// Argo Rollouts' counterpart of a Deployment.
    Rollout,
    Other,
}

impl OwnerKind {
    pub fn parse(api_version: &str, kind: &str) -> Self {
        kind.parse().ok().filter(|kind: &Self| kind.api_version() == api_version).unwrap_or(Self::Other)
    }

    pub fn api_version(self) -> &'static str {
        match self {
            Self::ReplicaSet | Self::Deployment | Self::StatefulSet | Self::DaemonSet => "apps/v1",
            Self::ReplicationController => "v1",
            Self::Job => "batch/v1",
            Self::Rollout => "argoproj.io/v1alpha1",
            Self::Other => "",
        }
    }

    /// Whether it keeps a number of pods that are all alike.
    pub fn is_replica_set(self) -> bool {
        matches!(self, Self::ReplicaSet | Self::ReplicationController)
    }

    /// Whether it runs its pods through ReplicaSets.
    pub fn has_replica_sets(self) -> bool {
        matches!(self, Self::Deployment | Self::Rollout)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PodPhase {
    #[default]
    Pending,
    Running,
    Finished,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    Ours,
    KusionStack,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Condition {
    pub is_true: bool,
    pub since: Option<Time>,
}

/// What the `delete-requested` condition says.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Record {
    #[default]
    None,
    /// Unreadable, or copied from another pod.
    Invalid,
    Request(Box<DeletionRecord>),
}

impl Spec {
    pub fn get_annotation(&self, key: &str) -> Option<&str> {
        self.annotations.iter().find_map(|(name, value)| (name == key).then_some(&**value))
    }

    pub fn set_annotation(&mut self, key: &str, value: String) {
        self.remove_annotation(key);
        self.annotations.push((key.to_owned(), value));
    }

    pub fn remove_annotation(&mut self, key: &str) {
        self.annotations.retain(|(name, _)| name != key);
    }

    /// `terminationGracePeriodSeconds`, defaulted and not negative.
    pub fn get_grace_seconds(&self) -> i64 {
        self.grace_seconds.unwrap_or(DEFAULT_GRACE_SECONDS).max(0)
    }

    /// The containers that run until the pod shuts down: the ordinary ones, then the native sidecars.
    pub fn list_running_containers(&self) -> impl Iterator<Item = &Container> + Clone {
        self.containers.iter().chain(self.init_containers.iter().filter(|container| container.is_native_sidecar))
    }

    pub fn list_running_containers_mut(&mut self) -> impl Iterator<Item = &mut Container> {
        let native_sidecars = self.init_containers.iter_mut().filter(|container| container.is_native_sidecar);
        self.containers.iter_mut().chain(native_sidecars)
    }

    /// Adds `seconds` to the pod's grace period and to each probe's own, so that no container loses time after SIGTERM.
    pub fn grow_grace_periods(&mut self, seconds: i64) {
        self.grace_seconds = Some(self.get_grace_seconds().saturating_add(seconds));
        for grace_seconds in self.list_running_containers_mut().flat_map(Container::list_probe_grace_periods_mut) {
            *grace_seconds = grace_seconds.saturating_add(seconds);
        }
    }
}

impl Pod {
    pub fn namespace(&self) -> &str {
        &self.spec.namespace
    }

    /// The request on record, if it can be believed.
    pub fn request(&self, now: Time) -> Option<&DeletionRecord> {
        match &self.record {
            Record::Request(request) if record_format::is_plausible(request, now) => Some(request),
            _ => None,
        }
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.spec.get_annotation(key)
    }

    /// The seconds that our hook added to the grace period, going by the annotation.
    pub fn sleep_added(&self) -> Option<i64> {
        self.annotation(keys::SLEEP_ADDED)?.parse().ok()
    }

    pub fn is_protected(&self) -> bool {
        self.label(keys::PROTECTED) == Some("true")
    }

    pub fn is_spare(&self) -> bool {
        self.annotation(keys::DELETION_COST) == Some(keys::SPARE_COST)
    }

    pub fn has_gate(&self) -> bool {
        self.spec.gates.contains(&Gate::Ours)
    }

    pub fn is_gated_shut(&self) -> bool {
        self.has_gate() && !self.gate.is_some_and(|gate| gate.is_true)
    }

    /// Whether its owner counts it as one of its replicas.
    pub fn is_active(&self) -> bool {
        self.terminating.is_none() && self.phase != PodPhase::Finished
    }

    pub fn is_running(&self) -> bool {
        self.terminating.is_none() && self.phase == PodPhase::Running
    }

    pub fn is_ready(&self) -> bool {
        self.is_running() && self.ready.is_some_and(|ready| ready.is_true)
    }

    pub fn ready_since(&self) -> Option<Time> {
        self.ready.filter(|_| self.is_ready()).map(|ready| ready.since.unwrap_or(self.created))
    }

    pub fn owner_kind(&self) -> Option<OwnerKind> {
        self.spec.owner.as_ref().map(|owner| owner.kind)
    }

    /// The name of the ReplicaSet that created the pod, which outlives its owner reference.
    pub fn created_by(&self) -> Option<&str> {
        self.spec.generate_name.strip_suffix('-')
    }

    /// Whether gracedelete has moved the pod from its ReplicaSet to its Deployment or Rollout. Anyone can create a pod
    /// with such an owner, so the owner alone proves nothing.
    pub fn is_detached(&self) -> bool {
        let is_marked = || match self.annotation(keys::DETACHED) {
            Some(uid) => *uid == *self.uid,
            // Releases before 0.3.0 wrote no marker.
            None => {
                self.get_replica_set_reference().is_some()
                    || matches!(&self.record, Record::Request(request) if request.timeout.is_none())
            }
        };
        self.created_by().is_some() && self.owner_kind().is_some_and(OwnerKind::has_replica_sets) && is_marked()
    }

    /// The ReplicaSet that a detached pod rejoins if its request expires. A pod that its ReplicaSet gave up has no
    /// such reference. Write access to the pod's status is not enough to change it.
    pub fn former_owner(&self) -> Option<&Owner> {
        self.get_replica_set_reference().filter(|_| self.is_detached())
    }

    /// Its reference to the ReplicaSet that created it, if that no longer controls it.
    pub fn get_replica_set_reference(&self) -> Option<&Owner> {
        let is_creator =
            |owner: &&Owner| owner.kind == OwnerKind::ReplicaSet && Some(&*owner.name) == self.created_by();
        self.spec.other_owners.iter().find(is_creator)
    }
}
