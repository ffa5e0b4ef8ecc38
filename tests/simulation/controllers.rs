//! The Deployment, ReplicaSet and StatefulSet controllers and the garbage collector, by Kubernetes' own rules.

use std::{cmp::Reverse, sync::Arc};

use gracedelete::{
    cluster::follow::Change,
    model::{
        keys,
        pod::{Owner, OwnerKind, PodPhase},
        workload::ordinal,
    },
};

use crate::{
    api_server::Reply,
    app::{App, Instance, OwnerState, ReplicaSet, count_items},
    callers::Job,
    cluster::{Cluster, to_time},
    scenario::{Kind, Ms, NEVER, Obstacle, SECOND, Template},
};

const MIN_BACKOFF: Ms = SECOND / 4;
const MAX_BACKOFF: Ms = 1000 * SECOND;

/// One object in a controller's work queue. Only a change or a failed call enqueues it again.
#[derive(Default)]
pub struct WorkItem {
    due_at: Ms,
    open_call_count: u32,
    failure_count: u32,
}

/// The sender of a delete.
#[derive(Clone, Copy, Debug)]
pub enum Controller {
    ReplicaSet { revision: u32 },
    StatefulSet,
    GarbageCollector,
}

impl WorkItem {
    pub fn enqueue(&mut self) {
        self.due_at = 0;
    }

    fn dequeue(&mut self, now: Ms) -> bool {
        let is_due = self.open_call_count == 0 && self.due_at <= now;
        self.due_at = if is_due { NEVER } else { self.due_at };
        is_due
    }

    fn record_result(&mut self, has_failed: bool, now: Ms) {
        if has_failed {
            self.due_at = self.due_at.min(now + (MIN_BACKOFF << self.failure_count.min(16)).min(MAX_BACKOFF));
        }
        self.failure_count = if has_failed { self.failure_count + 1 } else { 0 };
    }
}

impl App {
    fn find_work_item(&mut self, controller: Controller, number: u32) -> Option<&mut WorkItem> {
        match controller {
            Controller::ReplicaSet { revision } => {
                self.replica_sets.iter_mut().find(|set| set.revision == revision).map(|set| &mut set.work_item)
            }
            Controller::StatefulSet => Some(&mut self.work_item),
            Controller::GarbageCollector => {
                self.pods.iter_mut().find(|it| it.number == number).map(|it| &mut it.collector_item)
            }
        }
    }

    /// Whether a ReplicaSet of an old revision has replicas or pods, terminating ones included.
    fn is_in_use(&self, set: &ReplicaSet) -> bool {
        set.replicas > 0 || self.pods.iter().any(|it| it.is_controlled_by(&set.id))
    }
}

impl Cluster<'_> {
    pub fn sync_controllers(&mut self, app: usize) {
        match self.apps[app].template.kind {
            _ if self.apps[app].state != OwnerState::Present => self.collect_garbage(app),
            Kind::RollingUpdate | Kind::Recreate => self.sync_deployment(app),
            Kind::StatefulSet { is_parallel } => self.sync_stateful_set(app, !is_parallel),
            Kind::ForeignPod { .. } if self.apps[app].deletion_times.is_empty() => {
                self.create_pod(app, self.apps[app].id.clone(), 1, None);
            }
            Kind::ForeignPod { .. } => {}
        }
        let it = &self.apps[app];
        let items = it.replica_sets.iter().map(|set| &set.work_item).chain(it.pods.iter().map(|it| &it.collector_item));
        let retry_at = items.chain([&it.work_item]).map(|item| item.due_at).filter(|at| *at > self.now).min();
        self.schedule_sync(retry_at.unwrap_or(NEVER));
    }

    fn send_delete(&mut self, app: usize, controller: Controller, number: u32) {
        let it = &mut self.apps[app];
        it.find_work_item(controller, number).unwrap().open_call_count += 1;
        let name = it.pods.iter().find(|it| it.number == number).unwrap().pod.name.clone();
        self.pending_jobs.push(Job::ControllerDelete { app, controller, number, name });
    }

    /// A 404 counts as a success, so the controller does not retry it.
    pub fn handle_reply(&mut self, app: usize, controller: Controller, number: u32, reply: Reply) {
        let Some(item) = self.apps[app].find_work_item(controller, number) else { return };
        item.open_call_count -= 1;
        item.record_result(!matches!(reply, Reply::Success | Reply::NotFound), self.now);
        let due_at = item.due_at.max(self.now + 10);
        self.schedule_sync(due_at);
    }

    fn scale_replica_set(&mut self, app: usize, set: usize, replicas: u32) {
        let it = &mut self.apps[app].replica_sets[set];
        if std::mem::replace(&mut it.replicas, replicas) != replicas {
            it.work_item.enqueue();
            let id = it.id.clone();
            trace!(self, "{} is scaled to {replicas}", id.name);
            self.publish_workload(app, &id, Change::Seen);
        }
    }

    fn sync_deployment(&mut self, app: usize) {
        match self.apps[app].template.kind {
            Kind::Recreate => self.sync_recreate(app),
            _ => self.sync_rolling_update(app),
        }
        (0..self.apps[app].replica_sets.len()).for_each(|set| self.sync_replica_set(app, set));
        if !self.apps[app].template.keeps_history {
            self.prune_replica_sets(app);
        }
    }

    /// Returns the index of the current revision's ReplicaSet, which is the last.
    fn ensure_new_replica_set(&mut self, app: usize) -> usize {
        let it = &mut self.apps[app];
        if it.replica_sets.last().is_none_or(|set| set.revision != it.revision) {
            let name = format!("{}-r{}", it.name, it.revision);
            let id = Owner { kind: OwnerKind::ReplicaSet, uid: name.as_str().into(), name: name.into() };
            let (revision, work_item) = (it.revision, WorkItem::default());
            it.replica_sets.push(ReplicaSet { id: id.clone(), revision, replicas: 0, is_over_quota: false, work_item });
            self.publish_workload(app, &id, Change::Seen);
        }
        self.apps[app].replica_sets.len() - 1
    }

    fn sync_recreate(&mut self, app: usize) {
        let it = &self.apps[app];
        let old_count = it.replica_sets.iter().filter(|set| set.revision != it.revision).count();
        let has_old_pods = it.replica_sets[..old_count].iter().any(|set| it.is_in_use(set));
        (0..old_count).for_each(|set| self.scale_replica_set(app, set, 0));
        if !has_old_pods {
            let new = self.ensure_new_replica_set(app);
            self.scale_replica_set(app, new, self.apps[app].template.replicas);
        }
    }

    fn sync_rolling_update(&mut self, app: usize) {
        let (now, new) = (self.now, self.ensure_new_replica_set(app));
        let it = &self.apps[app];
        let Template { replicas, max_surge, max_unavailable, min_ready, .. } = it.template;
        let total = it.replica_sets.iter().map(|set| set.replicas).sum::<u32>();
        let count_available = |it: &App, set: usize| {
            count_items(it.list_pods_of(&it.replica_sets[set].id).filter(|it| it.is_available(min_ready, now)))
        };
        let unavailable = it.list_active_pods().filter(|it| !it.is_available(min_ready, now));
        let ready_offset = unavailable.filter_map(|it| Some((it.pod.ready_since()? - to_time(now)).num_milliseconds()));
        let available_at = ready_offset.min().map_or(NEVER, |offset| now + offset + min_ready);
        let new_replicas = it.replica_sets[new].replicas;
        let surged_replicas = (new_replicas + (replicas + max_surge).saturating_sub(total)).min(replicas);
        self.schedule_sync(available_at);
        if surged_replicas != new_replicas {
            return self.scale_replica_set(app, new, surged_replicas);
        }

        let it = &self.apps[app];
        let min_available = replicas.saturating_sub(max_unavailable);
        let mut max_cleanup = (total + count_available(it, new)).saturating_sub(min_available + new_replicas);
        if max_cleanup == 0 || new == 0 {
            return;
        }
        let mut excess = (0..=new).map(|set| count_available(it, set)).sum::<u32>().saturating_sub(min_available);
        for set in 0..new {
            let replicas = self.apps[app].replica_sets[set].replicas;
            let unhealthy_count = replicas.saturating_sub(count_available(&self.apps[app], set)).min(max_cleanup);
            max_cleanup -= unhealthy_count;
            self.scale_replica_set(app, set, replicas - unhealthy_count);
            if unhealthy_count > 0 {
                self.record_outcome("unhealthy ReplicaSet scaled down");
            }
        }
        for set in 0..new {
            let replicas = self.apps[app].replica_sets[set].replicas;
            self.scale_replica_set(app, set, replicas.saturating_sub(excess));
            excess = excess.saturating_sub(replicas);
        }
    }

    /// What a `revisionHistoryLimit` of 0 does, and the garbage collector after it.
    fn prune_replica_sets(&mut self, app: usize) {
        let it = &self.apps[app];
        let is_unused = |set: &ReplicaSet| set.revision != it.revision && !it.is_in_use(set);
        let Some(set) = it.replica_sets.iter().position(is_unused) else { return };
        let id = it.replica_sets[set].id.clone();
        self.publish_workload(app, &id, Change::Left);
        self.apps[app].replica_sets.remove(set);
        for index in 0..self.apps[app].pods.len() {
            if self.apps[app].pods[index].pod.spec.other_owners.contains(&id) {
                self.update_pod(app, index, |pod| Arc::make_mut(&mut pod.spec).other_owners.clear());
            }
        }
    }

    fn has_quota(&self, app: usize) -> bool {
        let Some(Obstacle::Quota { extra_pods }) = self.scenario.get_obstacle_at(self.now) else { return true };
        count_items(self.apps[app].pods.iter()) < self.scenario.apps[app].replicas + extra_pods
    }

    fn sync_replica_set(&mut self, app: usize, set: usize) {
        let it = &mut self.apps[app].replica_sets[set];
        // The end of the obstacle cuts the back-off short, which keeps histories short.
        if it.is_over_quota && self.scenario.get_obstacle_at(self.now).is_none() {
            it.work_item.enqueue();
        }
        if !it.work_item.dequeue(self.now) {
            return;
        }
        let (id, revision, replicas) = (it.id.clone(), it.revision, it.replicas);
        let mut pods: Vec<_> = self.apps[app].list_pods_of(&id).collect();
        pods.sort_by_key(|Instance { pod, number, .. }| {
            let cost = pod.annotation(keys::DELETION_COST).and_then(|cost| cost.parse::<i32>().ok()).unwrap_or(0);
            (pod.phase == PodPhase::Running, pod.is_ready(), cost, Reverse((pod.ready_since(), *number)))
        });
        let pod_count = count_items(pods.iter());
        let excess: Vec<_> =
            pods.iter().take(pod_count.saturating_sub(replicas) as usize).map(|it| it.number).collect();
        excess.into_iter().for_each(|number| self.send_delete(app, Controller::ReplicaSet { revision }, number));
        let mut is_over_quota = false;
        for _ in pod_count..replicas {
            is_over_quota = !self.has_quota(app);
            if !is_over_quota {
                self.create_pod(app, id.clone(), revision, None);
            }
        }
        let it = &mut self.apps[app].replica_sets[set];
        if pod_count <= replicas {
            it.work_item.record_result(is_over_quota, self.now);
        }
        if std::mem::replace(&mut it.is_over_quota, is_over_quota) != is_over_quota {
            trace!(self, "{} is over its quota: {is_over_quota}", id.name);
            self.publish_workload(app, &id, Change::Seen);
        }
    }

    fn sync_stateful_set(&mut self, app: usize, is_ordered: bool) {
        if !self.apps[app].work_item.dequeue(self.now) {
            return;
        }
        let replicas = self.apps[app].template.replicas;
        let get_ordinal = |it: &Instance| ordinal(&it.pod.name).unwrap();
        for own in 0..replicas {
            let it = &self.apps[app];
            match it.pods.iter().find(|it| get_ordinal(it) == own) {
                Some(it) if it.pod.is_ready() => continue,
                Some(_) => {}
                None if self.has_quota(app) => self.create_pod(app, it.id.clone(), it.revision, Some(own)),
                None => self.apps[app].work_item.enqueue(),
            }
            if is_ordered && self.now > 0 {
                return;
            }
        }
        let it = &self.apps[app];
        let mut condemned: Vec<_> = it.pods.iter().filter(|it| get_ordinal(it) >= replicas).collect();
        condemned.sort_by_key(|it| Reverse(get_ordinal(it)));
        let first_unhealthy = condemned.iter().rev().find(|it| !it.pod.is_ready()).map(|it| it.number);
        let is_update_blocked = is_ordered && !condemned.is_empty();
        if is_ordered {
            condemned.truncate(1);
            condemned.retain(|it| it.pod.is_ready() || Some(it.number) == first_unhealthy);
        }
        let mut descending = (0..replicas).rev().map(|own| it.pods.iter().find(|it| get_ordinal(it) == own));
        let next = descending.find(|pod| pod.is_none_or(|pod| pod.revision != it.revision || !pod.pod.is_ready()));
        let outdated = next.flatten().filter(|pod| pod.revision != it.revision && !is_update_blocked);
        let excess = condemned.into_iter().chain(outdated).filter(|it| it.pod.is_active());
        let excess: Vec<_> = excess.map(|it| it.number).collect();
        excess.into_iter().for_each(|number| self.send_delete(app, Controller::StatefulSet, number));
    }

    /// A background deletion removes the owners at once, and a foreground deletion after their pods.
    pub fn delete_owner(&mut self, app: usize, is_foreground: bool) {
        let it = &mut self.apps[app];
        let owners: Vec<_> = [&it.id].into_iter().chain(it.replica_sets.iter().map(|set| &set.id)).cloned().collect();
        it.state = OwnerState::Deleting;
        let to_change = if is_foreground { Change::Seen } else { Change::Left };
        owners.iter().for_each(|id| self.publish_workload(app, id, to_change));
        self.apps[app].state = if is_foreground { OwnerState::Deleting } else { OwnerState::Deleted };
    }

    /// A change of a pod does not cut its back-off short.
    fn collect_garbage(&mut self, app: usize) {
        for index in 0..self.apps[app].pods.len() {
            let it = &mut self.apps[app].pods[index];
            if it.pod.is_active() && it.collector_item.dequeue(self.now) {
                let number = it.number;
                self.send_delete(app, Controller::GarbageCollector, number);
            }
        }
        if self.apps[app].state == OwnerState::Deleting && self.apps[app].pods.is_empty() {
            self.delete_owner(app, false);
        }
    }
}
