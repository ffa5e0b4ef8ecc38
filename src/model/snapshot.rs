//! The part of a cluster that the rules look at.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use super::{
    Time,
    budget::Budget,
    labels::{Labels, Selector},
    node::Node,
    pod::{Owner, OwnerKind, Pod},
    record::Phase,
    resources::LimitRange,
    service::Service,
    workload::Workload,
};

#[derive(Debug, Default)]
pub struct ClusterSnapshot {
    pub namespaces: HashMap<Arc<str>, NamespaceSnapshot>,
    pub nodes: HashMap<Arc<str>, Node>,
    /// The namespaces whose deletes are reviewed. `None` once the webhook configuration is gone.
    pub scope: Option<Selector>,
}

#[derive(Debug, Default)]
pub struct NamespaceSnapshot {
    /// `None` until the Namespace itself has been seen.
    pub labels: Option<Labels>,
    /// The Namespace's annotations that start with `gracedelete.io/`.
    pub annotations: Vec<(String, String)>,
    pub pods: BTreeMap<Arc<str>, Arc<Pod>>,
    /// By UID.
    pub workloads: BTreeMap<Arc<str>, Workload>,
    pub services: BTreeMap<Arc<str>, Service>,
    pub budgets: BTreeMap<Arc<str>, Budget>,
    pub limit_ranges: BTreeMap<Arc<str>, LimitRange>,
    /// Phases that are decided and not yet written, each with the pod version that it was decided
    /// on. Siblings count with them at once, so that no two pods leave relying on each other.
    pub pending_phases: BTreeMap<Arc<str>, (u64, Phase)>,
}

static EMPTY: NamespaceSnapshot = NamespaceSnapshot {
    labels: None,
    annotations: Vec::new(),
    pods: BTreeMap::new(),
    workloads: BTreeMap::new(),
    services: BTreeMap::new(),
    budgets: BTreeMap::new(),
    limit_ranges: BTreeMap::new(),
    pending_phases: BTreeMap::new(),
};

/// Another pod of the namespace, which may have been asked for.
#[derive(Clone, Copy)]
pub struct Sibling<'a> {
    pub pod: &'a Pod,
    /// The one on record, and one that is about to be written. That write may fail, so both count.
    phases: [Option<&'a Phase>; 2],
}

impl Sibling<'_> {
    pub fn is_in(&self, phase: impl Fn(&Phase) -> bool) -> bool {
        self.phases.into_iter().flatten().any(phase)
    }

    pub fn is_staying(&self) -> bool {
        self.pod.is_active() && !self.is_in(Phase::is_leaving)
    }
}

/// Why a second copy of a pod must not run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum SurgeObstacle {
    #[strum(to_string = "it does not belong to a Deployment or a Rollout")]
    NoDeployment,
    #[strum(to_string = "its strategy is Recreate, or has a maxSurge of 0")]
    NoSurge,
    #[strum(to_string = "it uses a volume that holds state, a host port or the host's network")]
    Exclusive,
}

impl ClusterSnapshot {
    pub fn namespace(&self, name: &str) -> &NamespaceSnapshot {
        self.namespaces.get(name).unwrap_or(&EMPTY)
    }

    pub fn namespace_mut(&mut self, name: &Arc<str>) -> &mut NamespaceSnapshot {
        self.namespaces.entry(name.clone()).or_default()
    }

    pub fn pods(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.namespaces.values().flat_map(|namespace| namespace.pods.values())
    }

    /// Whether the pod's node is about to stop or was deleted. A node that the watch has not reported yet is neither.
    pub fn loses_node(&self, pod: &Pod) -> bool {
        self.nodes.get(&*pod.node).is_some_and(|node| node.interrupted)
    }
}

impl NamespaceSnapshot {
    /// Stores a pod, which shares what it can with the pods next to it by name.
    pub fn put_pod(&mut self, mut pod: Pod) -> Arc<Pod> {
        let before = self.pods.range(..=pod.name.clone()).next_back();
        for (_, other) in before.into_iter().chain(self.pods.range(pod.name.clone()..).next()) {
            if other.spec == pod.spec {
                pod.spec = other.spec.clone();
            }
            if other.labels == pod.labels {
                pod.labels = other.labels.clone();
            }
        }
        let pod = Arc::new(pod);
        // An insert alone would keep the old key, and with it a second copy of the name.
        self.pods.remove(&pod.name);
        self.pods.insert(pod.name.clone(), pod.clone());
        pod
    }

    pub fn is_empty(&self) -> bool {
        let objects = self.pods.len() + self.workloads.len() + self.services.len() + self.budgets.len();
        self.labels.is_none() && objects == 0 && self.limit_ranges.is_empty()
    }

    pub fn workload(&self, owner: &Owner) -> Option<&Workload> {
        self.workloads.get(&owner.uid)
    }

    /// The workload that controls the pod directly.
    pub fn find_owner(&self, pod: &Pod) -> Option<&Workload> {
        self.workload(pod.spec.owner.as_ref()?)
    }

    /// The workload that people think of as the pod's: its Deployment rather than its ReplicaSet.
    pub fn find_workload(&self, pod: &Pod) -> Option<&Workload> {
        let owner = self.find_owner(pod)?;
        match &owner.controller {
            Some(controller) if owner.id.kind == OwnerKind::ReplicaSet => self.workload(controller),
            _ => Some(owner),
        }
    }

    /// The Deployment or the Rollout that could run a second copy of the pod.
    pub fn find_surging_workload(&self, pod: &Pod) -> Result<&Workload, SurgeObstacle> {
        let workload = self.find_workload(pod).filter(|it| it.id.kind.has_replica_sets() && !it.deleting);
        match workload.ok_or(SurgeObstacle::NoDeployment)? {
            workload if workload.surge().is_none() => Err(SurgeObstacle::NoSurge),
            _ if pod.spec.exclusive => Err(SurgeObstacle::Exclusive),
            workload => Ok(workload),
        }
    }

    /// The ReplicaSet that the pod belongs to or was detached from, unless that is being deleted.
    pub fn find_replica_set(&self, pod: &Pod) -> Option<&Workload> {
        let created_it = |set: &&Workload| set.controller == pod.spec.owner && Some(&*set.id.name) == pod.created_by();
        let set = if pod.is_detached() { self.workloads.values().find(created_it) } else { self.find_owner(pod) };
        set.filter(|set| set.id.kind.is_replica_set() && !set.deleting)
    }

    pub fn list_replica_sets<'a>(&'a self, workload: &'a Workload) -> impl Iterator<Item = &'a Workload> {
        self.workloads.values().filter(|set| set.controller.as_ref() == Some(&workload.id))
    }

    /// Whether the workload runs more than one template, and so may be using its `maxSurge` itself.
    pub fn is_rolling_out(&self, workload: &Workload) -> bool {
        self.list_replica_sets(workload).filter(|set| set.replicas > 0).count() > 1
    }

    /// Every pod but this one.
    pub fn list_other_pods<'a>(&'a self, pod: &'a Pod, now: Time) -> impl Iterator<Item = Sibling<'a>> {
        self.list_other_pods_where(pod, now, |_| true)
    }

    /// The workload's other pods, whether it controls them directly or through its ReplicaSets.
    pub fn list_siblings<'a>(&'a self, pod: &'a Pod, of: &'a Workload, now: Time) -> impl Iterator<Item = Sibling<'a>> {
        let mut owners = vec![&of.id.uid];
        if of.id.kind.has_replica_sets() {
            owners.extend(self.list_replica_sets(of).map(|set| &set.id.uid));
        }
        let is_replica = move |other: &Pod| {
            let owner = other.spec.owner.as_ref().filter(|owner| owners.contains(&&owner.uid));
            owner.is_some_and(|owner| !owner.kind.has_replica_sets() || other.is_detached())
        };
        self.list_other_pods_where(pod, now, is_replica)
    }

    fn list_other_pods_where<'a>(
        &'a self,
        pod: &'a Pod,
        now: Time,
        is_included: impl Fn(&Pod) -> bool,
    ) -> impl Iterator<Item = Sibling<'a>> {
        self.pods.values().filter(move |other| is_included(other) && other.name != pod.name).map(move |pod| {
            let pending_phases = self.pending_phases.get(&pod.name).filter(|(version, _)| *version == pod.version);
            Sibling { pod, phases: [pod.request(now).map(|it| &it.phase), pending_phases.map(|(_, phase)| phase)] }
        })
    }

    pub fn list_services<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Service> {
        self.services.values().filter(|service| service.selects(pod))
    }

    pub fn list_budgets(&self, pod: &Pod) -> Vec<&Budget> {
        self.budgets.values().filter(|budget| budget.covers(&pod.labels)).collect()
    }
}
