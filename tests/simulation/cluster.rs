//! The state of the modelled cluster, and the watches that report it to gracedelete.

use std::{
    cell::{RefCell, RefMut},
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use chrono::SubsecRound;
use fastrand::Rng;
use gracedelete::{
    cluster::{
        follow::Change,
        objects::{Kind, Object},
    },
    model::{
        Time,
        budget::Budget,
        node::Node,
        pod::{Owner, Pod},
    },
};
use tokio::time::Instant;

use crate::{
    app::App,
    callers::Job,
    product::{CONTROLLER, Installation},
    scenario::{Ms, NEVER, Scenario},
};

/// How long Kubernetes' controllers take to react.
const REACTION_TIME: Ms = 20;
/// Initial pods run on the first two. Every later pod runs on the last, which is never drained.
pub const NODE_NAMES: [&str; 3] = ["node-0", "node-1", "node-2"];

/// The deletion times of pods, by app and pod number.
pub type DeletionSchedule = BTreeMap<(usize, u32), Ms>;

#[derive(Clone, Copy)]
pub enum Mode<'a> {
    Product(&'a Installation<'a>),
    /// No gracedelete. Pods have a preStop sleep where the design gives them a delay.
    Baseline,
    /// The baseline, in which these pods are deleted at these times, whenever they are requested.
    Replay(&'a DeletionSchedule),
}

/// The cluster, shared by all the tasks of a history.
pub struct World<'a> {
    start: Instant,
    cluster: RefCell<Cluster<'a>>,
}

pub struct Cluster<'a> {
    pub scenario: &'a Scenario,
    pub mode: Mode<'a>,
    pub is_tracing: bool,
    pub now: Ms,
    pub rng: Rng,
    pub apps: Vec<App>,
    pub nodes: [Node; 3],
    pub budget: Option<Budget>,
    /// When the main namespace opted out.
    pub opted_out_at: Ms,
    /// When Kubernetes' controllers run next.
    pub sync_at: Ms,
    pub pending_jobs: Vec<Job>,
    pub outcomes: BTreeSet<&'static str>,
    /// The first promise that was broken.
    pub violation: Option<String>,
    /// The pods whose deletion gracedelete may have moved: a user requested them, the webhook refused their
    /// owner, or the controller deleted them.
    pub requested_pods: BTreeSet<(usize, u32)>,
    /// When a user or a drainer last got a reply.
    pub last_reply_at: Ms,
    /// When one of gracedelete's calls last failed or timed out.
    pub last_failed_call_at: Ms,
    version: u64,
    /// Indexed as [`Scenario::watch_lags`].
    watches: [[Watch; 2]; 3],
}

type Watch = VecDeque<(Ms, Kind, Change<Object>)>;

pub fn to_time(at: Ms) -> Time {
    const START: Ms = 1_800_000_000_000;
    Time::from_timestamp_millis(START + at).unwrap()
}

pub fn to_duration(duration: Ms) -> Duration {
    Duration::from_millis(duration.max(0).unsigned_abs())
}

impl<'a> World<'a> {
    pub fn new(scenario: &'a Scenario, mode: Mode<'a>, is_tracing: bool) -> Self {
        let cluster = Cluster {
            scenario,
            mode,
            is_tracing,
            now: 0,
            rng: Rng::with_seed(!scenario.seed),
            apps: scenario.apps.iter().enumerate().map(|(index, template)| App::new(index, *template)).collect(),
            nodes: NODE_NAMES.map(|name| Node { name: name.into(), ..Node::default() }),
            budget: None,
            opted_out_at: NEVER,
            sync_at: 0,
            pending_jobs: Vec::new(),
            outcomes: BTreeSet::new(),
            violation: None,
            requested_pods: BTreeSet::new(),
            last_reply_at: 0,
            last_failed_call_at: -NEVER,
            version: 0,
            watches: Default::default(),
        };
        Self { start: Instant::now(), cluster: cluster.into() }
    }

    /// The cluster, with its clock advanced.
    pub fn borrow_cluster(&self) -> RefMut<'_, Cluster<'a>> {
        let mut cluster = self.cluster.borrow_mut();
        cluster.now = self.start.elapsed().as_millis() as Ms;
        cluster
    }

    pub fn to_instant(&self, at: Ms) -> Instant {
        self.start + to_duration(at)
    }
}

impl<'a> Cluster<'a> {
    pub fn get_installation(&self) -> Option<&'a Installation<'a>> {
        if let Mode::Product(installation) = self.mode { Some(installation) } else { None }
    }

    /// The time as the API server stores it.
    pub fn get_timestamp(&self) -> Time {
        to_time(self.now).trunc_subsecs(0)
    }

    pub fn record_outcome(&mut self, outcome: &'static str) {
        self.outcomes.insert(outcome);
    }

    pub fn schedule_sync(&mut self, at: Ms) {
        if at > self.now {
            self.sync_at = self.sync_at.min(at);
        }
    }

    pub fn allocate_version(&mut self) -> u64 {
        self.version += 1;
        self.version
    }

    /// The app and the index of a pod. Names are unique across namespaces.
    pub fn find_pod(&self, name: &str) -> Option<(usize, usize)> {
        self.apps.iter().enumerate().find_map(|(index, app)| Some((index, app.find_pod(name)?)))
    }

    pub fn is_namespace_opted_out(&self, app: usize) -> bool {
        self.opted_out_at <= self.now && !self.apps[app].template.is_isolated
    }

    pub fn update_pod(&mut self, app: usize, index: usize, update: impl FnOnce(&mut Pod)) {
        let version = self.allocate_version();
        let it = &mut self.apps[app];
        let was_protected = it.pods[index].pod.is_protected();
        // A change of owner enqueues both the old one and the new one.
        it.enqueue_owner_of(index);
        update(&mut it.pods[index].pod);
        it.pods[index].pod.version = version;
        it.enqueue_owner_of(index);
        self.publish(Kind::Pod, |cluster, replica| {
            let pod = &cluster.apps[app].pods[index].pod;
            // A webhook watches only protected pods.
            match replica == CONTROLLER || pod.is_protected() {
                true => Some(Change::Seen(Object::Pod(pod.clone()))),
                false => was_protected.then(|| Change::Left(Object::Pod(pod.clone()))),
            }
        });
    }

    pub fn remove_pod(&mut self, app: usize, index: usize) {
        self.apps[app].enqueue_owner_of(index);
        let pod = self.apps[app].pods.remove(index).pod;
        self.publish(Kind::Pod, |_, replica| {
            (replica == CONTROLLER || pod.is_protected()).then(|| Change::Left(Object::Pod(pod.clone())))
        });
    }

    /// Reports a change of the app's workload, or of one of its ReplicaSets.
    pub fn publish_workload(&mut self, app: usize, id: &Owner, to_change: fn(Object) -> Change<Object>) {
        self.publish(Kind::Workload(id.kind), |cluster, _| {
            Some(to_change(Object::Workload(cluster.apps[app].build_workload(id)?)))
        });
    }

    pub fn update_node(&mut self, index: usize, update: impl FnOnce(&mut Node)) {
        update(&mut self.nodes[index]);
        self.publish(Kind::Node, |cluster, replica| {
            (replica == CONTROLLER).then(|| Change::Seen(Object::Node(cluster.nodes[index].clone())))
        });
    }

    /// Queues the watch event that `build_change` returns for each replica.
    pub fn publish(&mut self, kind: Kind, build_change: impl Fn(&Self, usize) -> Option<Change<Object>>) {
        self.schedule_sync(self.now + REACTION_TIME);
        self.observe_apps();
        let class = usize::from(kind != Kind::Pod);
        for replica in 0..self.get_installation().map_or(0, |installation| installation.caches.len()) {
            // The initial objects arrive with the first list.
            let at = if self.now == 0 { 0 } else { self.now + self.scenario.watch_lags[replica][class] };
            let event = build_change(self, replica).map(|change| (at, kind, change));
            self.watches[replica][class].extend(event);
        }
    }

    /// Applies the watch events that are due to the caches, and returns whether there were any.
    pub fn deliver_events(&mut self) -> bool {
        let (Some(installation), now) = (self.get_installation(), self.now) else { return false };
        let mut has_delivered = false;
        for (replica, cache) in installation.caches.iter().enumerate() {
            for class in 0..2 {
                while let Some((_, kind, change)) = self.watches[replica][class].pop_front_if(|(at, ..)| *at <= now) {
                    let is_detached = matches!(&change, Change::Seen(Object::Pod(pod)) if pod.is_detached());
                    cache.apply(kind, change);
                    // The controller lists a namespace that has opted out once it finds a detached pod there.
                    if is_detached && replica == CONTROLLER && self.opted_out_at <= now {
                        let pods = self.apps.iter().flat_map(|app| &app.pods);
                        let unknown = pods.filter(|it| cache.pod(it.pod.namespace(), &it.pod.name).is_none());
                        unknown.for_each(|it| cache.put(Object::Pod(it.pod.clone())));
                    }
                    has_delivered = true;
                }
            }
        }
        has_delivered
    }

    pub fn get_next_event_time(&self) -> Ms {
        self.watches.iter().flatten().filter_map(|watch| Some(watch.front()?.0)).min().unwrap_or(NEVER)
    }
}
