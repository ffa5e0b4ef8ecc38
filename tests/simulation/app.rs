//! One modelled workload, with its ReplicaSets and its pods.

use std::sync::Arc;

use chrono::TimeDelta;
use gracedelete::model::{
    labels::Labels,
    pod::{Owner, OwnerKind, Pod},
    service::Service,
    workload::{Amount, RollingUpdate, StatefulSet, Strategy, Workload},
};

use crate::{
    cluster::to_time,
    controllers::WorkItem,
    promises::PodFacts,
    scenario::{Kind, Ms, NEVER, Template},
    traffic::TrafficLog,
};

const NAMES: [&str; 4] = ["web", "api", "cache", "queue"];
pub const MAIN_NAMESPACE: &str = "shop";
pub const BUDGET_LABEL: (&str, &str) = ("tier", "front");

pub struct App {
    pub namespace: Arc<str>,
    pub name: &'static str,
    /// Steps change its `replicas` and its `kind`.
    pub template: Template,
    pub id: Owner,
    pub revision: u32,
    pub state: OwnerState,
    pub scaled_down_at: Ms,
    /// When `template.kind` changed.
    pub strategy_changed_at: Ms,
    pub work_item: WorkItem,
    pub replica_sets: Vec<ReplicaSet>,
    pub pods: Vec<Instance>,
    /// When each pod that was ever created was deleted, by its number.
    pub deletion_times: Vec<Ms>,
    pub traffic: TrafficLog,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OwnerState {
    Present,
    Deleting,
    Deleted,
}

pub struct ReplicaSet {
    pub id: Owner,
    pub revision: u32,
    pub replicas: u32,
    pub is_over_quota: bool,
    pub work_item: WorkItem,
}

/// A stored pod, and the state of its process.
pub struct Instance {
    pub pod: Pod,
    /// Counts the app's pods in order of creation.
    pub number: u32,
    pub revision: u32,
    /// When its container first starts.
    pub runs_at: Ms,
    /// When its application starts to serve. That is `NEVER` until it has its lock.
    pub serves_at: Ms,
    pub restarts_at: Ms,
    pub crash_count: u32,
    pub unready_until: Ms,
    /// When the kubelet reports a change of status that it has noticed.
    pub reports_at: Ms,
    pub pre_stop_duration: Ms,
    pub sigterm_at: Ms,
    pub collector_item: WorkItem,
    pub facts: PodFacts,
}

pub fn count_items<T>(items: impl Iterator<Item = T>) -> u32 {
    items.count() as u32
}

impl App {
    pub fn new(index: usize, template: Template) -> Self {
        let is_stateful = matches!(template.kind, Kind::StatefulSet { .. });
        let kind = if is_stateful { OwnerKind::StatefulSet } else { OwnerKind::Deployment };
        let owner_name = NAMES[if template.is_foreign() { 0 } else { index }];
        Self {
            namespace: if template.is_isolated { "bank" } else { MAIN_NAMESPACE }.into(),
            name: NAMES[index],
            template,
            id: Owner { kind, name: owner_name.into(), uid: owner_name.into() },
            revision: 1,
            state: OwnerState::Present,
            scaled_down_at: -NEVER,
            strategy_changed_at: -NEVER,
            work_item: WorkItem::default(),
            replica_sets: Vec::new(),
            pods: Vec::new(),
            deletion_times: Vec::new(),
            traffic: TrafficLog::default(),
        }
    }

    pub fn find_pod(&self, name: &str) -> Option<usize> {
        self.pods.iter().position(|it| *it.pod.name == *name)
    }

    pub fn find_active_pod(&self, number: u32) -> Option<usize> {
        self.pods.iter().position(|it| it.number == number && it.pod.is_active())
    }

    pub fn list_active_pods(&self) -> impl Iterator<Item = &Instance> + Clone {
        self.pods.iter().filter(|it| it.pod.is_active())
    }

    /// The active pods that `owner` controls.
    pub fn list_pods_of<'a>(&'a self, owner: &'a Owner) -> impl Iterator<Item = &'a Instance> + Clone {
        self.list_active_pods().filter(move |it| it.is_controlled_by(owner))
    }

    pub fn get_desired_replicas(&self) -> u32 {
        if self.state == OwnerState::Present { self.template.replicas } else { 0 }
    }

    pub fn enqueue_owner_of(&mut self, index: usize) {
        let set = self.replica_sets.iter_mut().find(|set| self.pods[index].is_controlled_by(&set.id));
        set.map_or(&mut self.work_item, |set| &mut set.work_item).enqueue();
    }

    pub fn list_template_labels(&self) -> impl Iterator<Item = (&'static str, &'static str)> + use<> {
        [("app", self.name)].into_iter().chain(self.template.is_in_budget().then_some(BUDGET_LABEL))
    }

    pub fn build_service(&self) -> Option<Service> {
        self.template.has_service.then(|| Service {
            namespace: self.namespace.clone(),
            name: self.name.into(),
            selector: Some((&Labels::from_iter([("app", self.name)])).into()),
            ..Service::default()
        })
    }

    /// The app's workload or ReplicaSet `id`, as gracedelete would decode it.
    pub fn build_workload(&self, id: &Owner) -> Option<Workload> {
        let Template { kind, replicas, max_surge, max_unavailable, min_ready, .. } = self.template;
        let strategy = match kind {
            _ if self.state == OwnerState::Deleted => return None,
            Kind::ForeignPod { .. } => return None,
            _ if *id != self.id => Strategy::InPlace,
            Kind::Recreate => Strategy::Recreate,
            Kind::RollingUpdate => Strategy::RollingUpdate(Box::new(RollingUpdate {
                max_surge: Amount::Pods(max_surge),
                max_unavailable,
                min_ready: TimeDelta::milliseconds(min_ready),
                progress_deadline: TimeDelta::minutes(10),
            })),
            Kind::StatefulSet { is_parallel } => Strategy::StatefulSet(Box::new(StatefulSet {
                ordinals: 0..replicas,
                parallel: is_parallel,
                updates_from: Some(0),
                update_revision: Some(self.revision.to_string()),
            })),
        };
        let set = if *id == self.id { None } else { Some(self.replica_sets.iter().find(|set| set.id == *id)?) };
        Some(Workload {
            namespace: self.namespace.clone(),
            id: id.clone(),
            controller: set.map(|_| self.id.clone()),
            deleting: self.state == OwnerState::Deleting,
            replicas: set.map_or(replicas, |set| set.replicas),
            template: self.list_template_labels().filter(|_| set.is_none()).collect(),
            strategy,
            paused: false,
            revision: set.map_or(0, |set| set.revision),
            replica_failure: set.filter(|set| set.is_over_quota).map(|_| "exceeded quota".into()),
        })
    }
}

impl Instance {
    pub fn is_controlled_by(&self, owner: &Owner) -> bool {
        self.pod.spec.owner.as_ref().is_some_and(|own| own.uid == owner.uid)
    }

    /// Whether a Deployment controls it directly, whatever marks it has.
    pub fn is_detached(&self) -> bool {
        self.pod.owner_kind() == Some(OwnerKind::Deployment)
    }

    /// Whether the application would answer a request that reached it.
    pub fn is_serving(&self, now: Ms) -> bool {
        (self.serves_at.max(self.unready_until)..self.sigterm_at).contains(&now)
    }

    pub fn is_available(&self, min_ready: Ms, now: Ms) -> bool {
        self.pod.ready_since().is_some_and(|since| min_ready == 0 || since <= to_time(now - min_ready))
    }
}
