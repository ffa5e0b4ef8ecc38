//! The workloads of a namespace, and the objects that affect each of them.
//!
//! The rules search a whole namespace for one pod. Calling them for every workload would take quadratic time, so they
//! get a snapshot with only the objects that they could find.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use super::{
    input::{CreateFailure, PlanInput, ResourceKind, Template},
    selector_index::SelectorIndex,
};
use crate::model::{
    Time,
    budget::Budget,
    keys,
    labels::Labels,
    pod::{Owner, OwnerKind, Pod},
    service::Service,
    snapshot::NamespaceSnapshot,
    workload::{Strategy, Workload},
};

/// The object that a user edits, with everything that it controls.
pub struct WorkloadGroup<'a> {
    pub namespace: &'a Arc<str>,
    /// `None` for a custom resource whose template is unknown.
    pub kind: Option<ResourceKind>,
    pub name: &'a str,
    pub template: Option<&'a Template>,
    /// `None` for a kind that has no replicas or strategy.
    pub workload: Option<&'a Workload>,
    pub replica_sets: Vec<&'a Workload>,
    /// The pods that are neither terminating nor finished.
    pub pods: Vec<&'a Arc<Pod>>,
    /// When its latest pod was created, even if that has finished.
    pub last_pod_creation: Option<Time>,
    pub last_create_failure: Option<&'a CreateFailure>,
}

impl<'a> WorkloadGroup<'a> {
    pub fn get_kind_name(&self) -> &'static str {
        self.kind.map_or("Custom", Into::into)
    }

    /// The pod that is most like the next one.
    pub fn get_newest_pod(&self) -> Option<&'a Pod> {
        self.pods.iter().max_by_key(|pod| (!pod.is_detached(), pod.created)).map(|pod| &***pod)
    }

    /// How many pods its controller keeps, if that is a fixed number.
    pub fn get_desired_pod_count(&self) -> Option<u32> {
        match self.kind? {
            ResourceKind::DaemonSet => self.template?.node_count,
            _ => self.workload.map(|workload| workload.replicas),
        }
    }
}

/// What one budget selects.
#[derive(Default)]
struct BudgetCoverage<'a> {
    replica_count: u32,
    pod_count: u32,
    /// The template labels of one of the workloads.
    sample_labels: Option<&'a Labels>,
}

pub struct Inventory<'a> {
    input: &'a PlanInput,
    name: &'a Arc<str>,
    namespace: &'a NamespaceSnapshot,
    services: SelectorIndex<'a, &'a Service>,
    budgets: SelectorIndex<'a, &'a Budget>,
    /// By the budget's name.
    coverages: HashMap<&'a str, BudgetCoverage<'a>>,
}

impl<'a> Inventory<'a> {
    pub fn new(input: &'a PlanInput, name: &'a Arc<str>) -> Self {
        let namespace = input.snapshot.namespace(name);
        let services = SelectorIndex::new(namespace.services.values().map(|it| (it.selector.as_ref(), it)));
        let budgets = SelectorIndex::new(namespace.budgets.values().map(|it| (it.selector.as_ref(), it)));
        let mut coverages = HashMap::<&str, BudgetCoverage>::new();
        for workload in namespace.workloads.values().filter(|workload| !workload.template.is_empty()) {
            for budget in budgets.list_matches(&workload.template) {
                let coverage = coverages.entry(&budget.name).or_default();
                coverage.replica_count = coverage.replica_count.saturating_add(workload.replicas);
                coverage.sample_labels = Some(&workload.template);
            }
        }
        for pod in namespace.pods.values().filter(|pod| pod.is_active()) {
            for budget in budgets.list_matches(&pod.labels) {
                coverages.entry(&budget.name).or_default().pod_count += 1;
            }
        }
        Self { input, name, namespace, services, budgets, coverages }
    }

    /// One group for each template, and one for the active pods of each other owner, sorted by name.
    pub fn list_groups(&self) -> Vec<WorkloadGroup<'a>> {
        let mut groups = BTreeMap::new();
        for template in self.input.templates.get(self.name).into_iter().flat_map(BTreeMap::values) {
            let group = self.create_group(Some(template.kind), &template.id.name, &template.id.uid);
            groups.insert(&*template.id.uid, WorkloadGroup { template: Some(template), ..group });
        }
        for pod in self.namespace.pods.values() {
            // A static pod's owner is its node, which does not make all of those one workload.
            let owner = pod.spec.owner.as_ref().filter(|_| pod.annotation(keys::MIRROR).is_none());
            let (kind, name, uid) = match owner.map(|owner| self.resolve_root_owner(owner)) {
                Some(owner) => (<&str>::from(owner.kind).parse().ok(), &*owner.name, &*owner.uid),
                None => (Some(ResourceKind::Pod), &*pod.name, &*pod.uid),
            };
            let group = groups.entry(uid).or_insert_with(|| self.create_group(kind, name, uid));
            group.last_pod_creation = group.last_pod_creation.max(Some(pod.created));
            group.pods.extend(pod.is_active().then_some(pod));
        }
        for replica_set in self.namespace.workloads.values().filter(|it| it.id.kind == OwnerKind::ReplicaSet) {
            if let Some(group) = replica_set.controller.as_ref().and_then(|owner| groups.get_mut(&*owner.uid)) {
                group.replica_sets.push(replica_set);
            }
        }
        let mut groups: Vec<_> =
            groups.into_values().filter(|it| it.template.is_some() || !it.pods.is_empty()).collect();
        groups.sort_by_key(|group| (group.name, group.kind));
        groups
    }

    fn create_group(&self, kind: Option<ResourceKind>, name: &'a str, uid: &str) -> WorkloadGroup<'a> {
        WorkloadGroup {
            namespace: self.name,
            kind,
            name,
            template: None,
            workload: self.namespace.workloads.get(uid),
            replica_sets: Vec::new(),
            pods: Vec::new(),
            last_pod_creation: None,
            last_create_failure: self.input.create_failures.get(uid),
        }
    }

    /// The Deployment of a ReplicaSet or the CronJob of a Job, and otherwise `owner` itself.
    fn resolve_root_owner(&self, owner: &'a Owner) -> &'a Owner {
        let controller = match owner.kind {
            OwnerKind::ReplicaSet => self.namespace.workload(owner).and_then(|set| set.controller.as_ref()),
            _ => self.input.job_controllers.get(&owner.uid),
        };
        controller.unwrap_or(owner)
    }

    /// A snapshot without pods in which the rules decide about `pod` as they would in the whole namespace.
    pub fn build_snapshot(&self, pod: &Pod, group: &WorkloadGroup) -> NamespaceSnapshot {
        let workloads = group.workload.iter().chain(&group.replica_sets);
        let services = self.services.list_matches(&pod.labels).into_iter();
        let mut snapshot = NamespaceSnapshot {
            annotations: self.namespace.annotations.clone(),
            limit_ranges: self.namespace.limit_ranges.clone(),
            services: services.map(|service| (service.name.clone(), service.clone())).collect(),
            workloads: workloads.map(|&workload| (workload.id.uid.clone(), workload.clone())).collect(),
            ..NamespaceSnapshot::default()
        };
        for budget in self.budgets.list_matches(&pod.labels) {
            snapshot.budgets.insert(budget.name.clone(), budget.clone());
            // Only the sum of the other workloads' replicas matters, so one placeholder represents them all.
            if let Some(BudgetCoverage { replica_count, sample_labels: Some(labels), .. }) =
                self.coverages.get(&*budget.name)
            {
                let own_count = group.workload.filter(|it| budget.covers(&it.template)).map_or(0, |it| it.replicas);
                let others = self.build_placeholder("others", replica_count.saturating_sub(own_count), labels);
                snapshot.workloads.insert(others.id.uid.clone(), others);
            }
        }
        snapshot
    }

    /// For a pod whose owner states no replicas: a workload of all such pods under its budget.
    pub fn build_implicit_workload(&self, pod: &Pod) -> Workload {
        let coverage = self.budgets.list_matches(&pod.labels).first().and_then(|it| self.coverages.get(&*it.name));
        let pod_count = coverage.map_or(0, |coverage| coverage.pod_count.saturating_sub(coverage.replica_count));
        self.build_placeholder("implicit", pod_count.max(1), &Labels::default())
    }

    fn build_placeholder(&self, uid: &str, replicas: u32, template_labels: &Labels) -> Workload {
        Workload {
            namespace: self.name.clone(),
            id: Owner { kind: OwnerKind::Other, name: "".into(), uid: uid.into() },
            controller: None,
            deleting: false,
            replicas,
            template: template_labels.clone(),
            strategy: Strategy::InPlace,
            paused: false,
            revision: 0,
            replica_failure: None,
        }
    }
}
