//! Applies a scenario's steps to the cluster.

use std::sync::Arc;

use chrono::TimeDelta;
use fastrand::Rng;
use gracedelete::{
    cluster::{
        follow::Change,
        objects::{self, Object},
    },
    model::{
        keys,
        namespace::Namespace,
        pod::Record,
        record::{Client, DeletionRecord, Phase},
    },
};

use crate::{
    api_server::Call,
    app::{MAIN_NAMESPACE, OwnerState},
    callers::Job,
    cluster::{Cluster, NODE_NAMES},
    generator::choose,
    kubelet::HOLD,
    patch,
    scenario::{Action, Caller, DEADLINE, Kind, REPLICA_SET_USER, Retry},
};

impl Cluster<'_> {
    pub fn apply_action(&mut self, app: usize, action: Action) {
        trace!(self, "-- {}: {action:?}", self.apps[app].name);
        let numbers: Vec<_> = self.apps[app].list_active_pods().map(|it| it.number).collect();
        let build_job = |pods| Job::Request { app, caller: action.get_caller().unwrap(), pods };
        match action {
            Action::Request { pod, .. } => self.pending_jobs.push(build_job(vec![pod])),
            Action::RequestAll(_) => self.pending_jobs.extend(numbers.into_iter().map(|pod| build_job(vec![pod]))),
            Action::EvictAny if numbers.is_empty() => {}
            Action::EvictAny => self.pending_jobs.push(build_job(numbers)),
            Action::Cordon => self.update_node(0, |node| node.draining = true),
            Action::Drain { caller, node_count } => (0..node_count as usize).for_each(|it| self.drain_node(it, caller)),
            Action::Scale(_) | Action::RollOut | Action::RollOutAsRecreate | Action::DeleteOwner { .. } => {
                self.update_owner(app, action);
            }
            Action::RemoveHolds => {
                for index in 0..self.apps[app].pods.len() {
                    if !self.apps[app].pods[index].pod.spec.holds.is_empty() {
                        self.update_pod(app, index, |pod| Arc::make_mut(&mut pod.spec).holds.clear());
                    }
                }
            }
            Action::OptOutNamespace => {
                self.opted_out_at = self.opted_out_at.min(self.now);
                let namespace = Namespace { name: MAIN_NAMESPACE.into(), ..Namespace::default() };
                self.publish(objects::Kind::Namespace, |_, _| Some(Change::Seen(Object::Namespace(namespace.clone()))));
            }
            Action::AddHold { pod }
            | Action::FailReadiness { pod, .. }
            | Action::OptOutPod { pod }
            | Action::ForgeReview { pod, .. }
            | Action::ForgeRecord { pod, .. } => {
                if let Some(index) = self.apps[app].find_active_pod(pod) {
                    self.apply_pod_action(app, index, action);
                }
            }
        }
    }

    fn drain_node(&mut self, index: usize, caller: Caller) {
        self.update_node(index, |node| {
            node.draining = true;
            node.consolidating |= caller.retry == Retry::Karpenter;
        });
        for (app, it) in self.apps.iter().enumerate().filter(|(_, app)| app.template.is_in_budget()) {
            let pods = it.list_active_pods().filter(|it| *it.pod.node == *NODE_NAMES[index]);
            self.pending_jobs.extend(pods.map(|it| Job::Request { app, caller, pods: vec![it.number] }));
        }
    }

    fn update_owner(&mut self, app: usize, action: Action) {
        let it = &mut self.apps[app];
        match action {
            _ if it.state != OwnerState::Present => return,
            Action::DeleteOwner { is_foreground } => return self.delete_owner(app, is_foreground),
            Action::Scale(replicas) if replicas < it.template.replicas => {
                (it.template.replicas, it.scaled_down_at) = (replicas, self.now);
            }
            Action::Scale(replicas) => it.template.replicas = replicas,
            Action::RollOutAsRecreate if it.template.kind == Kind::RollingUpdate => {
                (it.template.kind, it.strategy_changed_at) = (Kind::Recreate, self.now);
                it.revision += 1;
            }
            _ => it.revision += 1,
        }
        it.work_item.enqueue();
        let id = it.id.clone();
        self.publish_workload(app, &id, Change::Seen);
    }

    fn apply_pod_action(&mut self, app: usize, index: usize, action: Action) {
        let is_installed = self.get_installation().is_some();
        let it = &mut self.apps[app].pods[index];
        match action {
            Action::AddHold { .. } => {
                it.facts.held_at = self.now;
                self.update_pod(app, index, |pod| Arc::make_mut(&mut pod.spec).holds = vec![HOLD.into()]);
            }
            Action::FailReadiness { duration, .. } => {
                (it.unready_until, self.sync_at) = (self.now + duration, self.now)
            }
            Action::OptOutPod { .. } => {
                it.facts.opted_out_at = it.facts.opted_out_at.min(self.now);
                self.update_pod(app, index, |pod| patch::set_label(pod, keys::ENABLED, Some("false")));
            }
            Action::ForgeReview { user, verb, .. } if is_installed => {
                let call = Call { app, name: it.pod.name.clone(), user, verb, has_uid_precondition: false };
                self.pending_jobs.push(Job::Review(call));
                self.record_outcome("forged review");
            }
            Action::ForgeRecord { seed, .. } if is_installed => {
                it.facts.has_forged_record = true;
                let record = self.forge_record(&mut Rng::with_seed(seed));
                trace!(self, "{record:?}");
                self.update_pod(app, index, |pod| pod.record = Record::Request(record.into()));
                self.record_outcome("forged record");
            }
            _ => {}
        }
    }

    /// A well-formed record, as a user who may write only the pod's status could store it.
    fn forge_record(&self, rng: &mut Rng) -> DeletionRecord {
        let since = self.get_timestamp() - TimeDelta::seconds(choose(rng, [0, 0, 100]));
        let phases = [
            Phase::Requested,
            Phase::AwaitingReplacement { since, until: None, replacement: None },
            Phase::Draining { since },
            Phase::Released { since },
            Phase::Released { since },
        ];
        let client = choose(rng, [None, None, Some(Client::Evict), Some(Client::Delete { since })]);
        DeletionRecord {
            phase: choose(rng, phases),
            client,
            by_owner: client.is_none() || rng.bool(),
            ..DeletionRecord::new(REPLICA_SET_USER, TimeDelta::milliseconds(DEADLINE), since)
        }
    }
}
