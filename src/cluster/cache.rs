//! A [`View`] that is kept up to date, and tells its subscribers what has changed.

use std::{
    collections::{HashMap, HashSet},
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use super::{
    changes::{Changed, Notifier, PodSubscription, Subscription},
    follow::Change,
    objects::{Kind, Object},
};
use crate::{
    config::opt_in,
    model::{
        labels::Selector,
        namespace::Namespace,
        node::Node,
        pod::Pod,
        record::Phase,
        snapshot::{ClusterSnapshot, NamespaceSnapshot},
    },
};

/// How long a workload counts as new after the watch has reported its creation.
const NEW_WORKLOAD_TTL: Duration = Duration::from_secs(10);

/// Which pods a cache lists and watches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodSelection {
    /// It also follows the webhook's scope, and lists a namespace's pods again when that opts in.
    All,
    Protected,
}

#[derive(Default)]
struct Watch {
    /// A hash for each object that the list under way has named.
    listed: Option<HashSet<u64>>,
    synced: bool,
    current: bool,
}

pub struct Cache {
    view: RwLock<ClusterSnapshot>,
    pub(super) pod_selection: PodSelection,
    /// Which pods are worth their memory.
    keeps: fn(&Pod, &ClusterSnapshot) -> bool,
    watches: Mutex<HashMap<Kind, Watch>>,
    notifier: Notifier,
    /// Namespaces whose pods were listed, and not kept, before [`opt_in::needs_all_pods`] became true.
    unlisted_namespaces: Mutex<HashSet<Arc<str>>>,
    /// When the watch reported the creation of each new workload, by UID.
    new_workloads: Mutex<HashMap<Arc<str>, Instant>>,
    hasher: RandomState,
}

impl Cache {
    /// It is whole once each of `kinds` has been listed.
    pub fn new(kinds: &[Kind], keeps: fn(&Pod, &ClusterSnapshot) -> bool) -> Self {
        let watches = Mutex::new(kinds.iter().map(|kind| (*kind, Watch::default())).collect());
        Self {
            view: RwLock::default(),
            pod_selection: PodSelection::All,
            keeps,
            watches,
            notifier: Notifier::default(),
            unlisted_namespaces: Mutex::default(),
            new_workloads: Mutex::default(),
            hasher: RandomState::new(),
        }
    }

    pub fn with_pod_selection(self, pod_selection: PodSelection) -> Self {
        Self { pod_selection, ..self }
    }

    pub fn view(&self) -> RwLockReadGuard<'_, ClusterSnapshot> {
        self.view.read()
    }

    pub fn into_view(self) -> ClusterSnapshot {
        self.view.into_inner()
    }

    pub fn pod(&self, namespace: &str, name: &str) -> Option<Arc<Pod>> {
        self.view().namespace(namespace).pods.get(name).cloned()
    }

    pub(super) fn kinds(&self) -> Vec<Kind> {
        self.watches.lock().keys().copied().collect()
    }

    pub(super) fn has_listed(&self, kind: Kind) -> bool {
        self.watches.lock().get(&kind).is_none_or(|watch| watch.synced)
    }

    /// Whether every kind has been listed once.
    pub fn is_synced(&self) -> bool {
        self.watches.lock().values().all(|watch| watch.synced)
    }

    /// Whether every watch is running. One for a custom resource may come and go with its definition.
    pub fn is_current(&self) -> bool {
        self.watches.lock().iter().all(|(kind, watch)| watch.current || kind.is_custom())
    }

    pub fn is_workload_new(&self, uid: &str) -> bool {
        self.new_workloads.lock().get(uid).is_some_and(|time| time.elapsed() < NEW_WORKLOAD_TTL)
    }

    pub fn subscribe(&self) -> Subscription {
        self.notifier.subscribe()
    }

    pub fn subscribe_to_pod(&self, uid: &str) -> PodSubscription {
        self.notifier.subscribe_to_pod(uid)
    }

    fn request_pod_list(&self, namespace: Arc<str>) {
        if self.pod_selection == PodSelection::All {
            self.unlisted_namespaces.lock().insert(namespace);
        }
    }

    pub(super) fn take_unlisted_namespaces(&self) -> HashSet<Arc<str>> {
        std::mem::take(&mut self.unlisted_namespaces.lock())
    }

    /// Takes in what a list or a watch of `kind` reports.
    pub fn apply(&self, kind: Kind, change: Change<Object>) {
        let mut watches = self.watches.lock();
        let watch = watches.entry(kind).or_insert_with(|| Watch { synced: true, ..Watch::default() });
        match change {
            Change::Listing => watch.listed = Some(HashSet::new()),
            Change::Current(current) => watch.current = current,
            Change::Left(object) => self.remove(object),
            Change::Seen(object) => {
                let listed = watch.listed.as_mut().map(|listed| listed.insert(self.hasher.hash_one(object.key())));
                // After a restore of etcd versions go back, and only a list can show it.
                self.store(object, listed.is_some());
            }
            Change::Listed => {
                let listed = watch.listed.take().unwrap_or_default();
                self.remove_all(kind, |object| !listed.contains(&self.hasher.hash_one(object)));
                watch.synced = true;
            }
        }
    }

    /// Takes in the answer to a call, unless the watch has brought a later version.
    pub fn put(&self, object: Object) {
        self.store(object, false);
    }

    /// Takes in a new version of a pod that is known, and so cannot bring back one that has just gone.
    pub fn update(&self, pod: Pod) {
        if self.pod(pod.namespace(), &pod.name).is_some_and(|known| known.uid == pod.uid) {
            self.put(Object::Pod(pod));
        }
    }

    /// Takes in what a read found under the name of `known`, unless that has changed meanwhile.
    pub fn correct(&self, known: &Pod, found: Option<Pod>) {
        let unchanged = self.pod(known.namespace(), &known.name).is_some_and(|now| now.version == known.version);
        match found {
            Some(pod) if unchanged => self.store(Object::Pod(pod), true),
            None if unchanged => self.remove(Object::Pod(known.clone())),
            _ => {}
        }
    }

    pub fn set_scope(&self, scope: Option<Selector>) {
        if std::mem::replace(&mut self.view.write().scope, scope.clone()) != scope {
            self.notifier.publish(Changed::OptIn);
        }
    }

    /// Lets siblings count with a phase that is about to be written. With `None` that write has failed.
    pub fn set_pending_phase(&self, pod: &Pod, phase: Option<Phase>) {
        let mut view = self.view.write();
        let pending_phases = &mut view.namespace_mut(&pod.spec.namespace).pending_phases;
        match phase {
            Some(phase) => pending_phases.insert(pod.name.clone(), (pod.version, phase)),
            None => pending_phases.remove(&pod.name),
        };
    }

    /// Counts an eviction of `pod` that the webhook has allowed against its budgets, until their next version.
    pub fn note_admitted_eviction(&self, pod: &Pod) {
        if let Some(namespace) = self.view.write().namespaces.get_mut(pod.namespace()) {
            let covering = namespace.budgets.values_mut().filter(|budget| budget.covers(&pod.labels));
            covering.for_each(|budget| budget.admitted_evictions = budget.admitted_evictions.saturating_add(1));
        }
    }

    fn store(&self, object: Object, authoritative: bool) {
        let mut view = self.view.write();
        let changed = match object {
            Object::Pod(pod) => return self.store_pod(&mut view, pod, authoritative),
            Object::Node(new) => {
                let old = view.nodes.insert(new.name.clone(), new.clone());
                (old.as_ref() != Some(&new)).then_some(Changed::Node(new.name))
            }
            Object::Namespace(Namespace { name, labels, annotations }) => {
                let namespace = view.namespace_mut(&name);
                let old = namespace.labels.replace(labels.clone());
                if namespace.annotations != annotations {
                    namespace.annotations = annotations;
                    self.notifier.publish(Changed::Within(name.clone()));
                }
                let has_opted_in =
                    opt_in::is_enabled(&labels) && old.as_ref().is_some_and(|old| !opt_in::is_enabled(old));
                if has_opted_in {
                    self.request_pod_list(name);
                }
                (old != Some(labels)).then_some(Changed::OptIn)
            }
            Object::Workload(new) => {
                let old = view.namespace_mut(&new.namespace).workloads.insert(new.id.uid.clone(), new.clone());
                if old.is_none() && !authoritative {
                    let mut new_workloads = self.new_workloads.lock();
                    // Pruning only before the map grows keeps a bulk creation linear.
                    if new_workloads.len() == new_workloads.capacity() {
                        new_workloads.retain(|_, time| time.elapsed() < NEW_WORKLOAD_TTL);
                    }
                    new_workloads.insert(new.id.uid.clone(), Instant::now());
                }
                (old.as_ref() != Some(&new)).then_some(Changed::Within(new.namespace))
            }
            Object::Service(new) => {
                let old = view.namespace_mut(&new.namespace).services.insert(new.name.clone(), new.clone());
                (old.as_ref() != Some(&new)).then_some(Changed::Within(new.namespace))
            }
            Object::LimitRange(new) => {
                view.namespace_mut(&new.namespace).limit_ranges.insert(new.name.clone(), new);
                None
            }
            Object::Budget(new) => {
                let budgets = &mut view.namespace_mut(&new.namespace).budgets;
                let newer = authoritative || budgets.get(&new.name).is_none_or(|old| old.version < new.version);
                newer.then(|| budgets.insert(new.name.clone(), new.clone())).map(|_| Changed::Within(new.namespace))
            }
        };
        changed.into_iter().for_each(|changed| self.notifier.publish(changed));
    }

    fn store_pod(&self, view: &mut ClusterSnapshot, pod: Pod, authoritative: bool) {
        let known = view.namespace(pod.namespace()).pods.get(&pod.name).cloned();
        if known
            .as_ref()
            .is_some_and(|known| known.version == pod.version || known.version > pod.version && !authoritative)
        {
            return;
        }
        let (before, predecessor) = match known {
            Some(known) if known.uid != pod.uid => (None, Some(known)),
            known => (known, None),
        };
        if pod.is_detached() && !opt_in::needs_all_pods(view.namespace(pod.namespace())) {
            self.request_pod_list(pod.spec.namespace.clone());
        }
        let pod = if (self.keeps)(&pod, view) {
            view.namespace_mut(&pod.spec.namespace).put_pod(pod)
        } else {
            view.namespaces.get_mut(pod.namespace()).map(|namespace| namespace.pods.remove(&pod.name));
            Arc::new(pod)
        };
        view.namespaces.get_mut(pod.namespace()).map(|namespace| namespace.pending_phases.remove(&pod.name));
        predecessor.into_iter().for_each(|gone| self.notifier.publish(Changed::PodGone(gone)));
        self.notifier.publish(Changed::Pod { before, pod });
    }

    fn remove(&self, object: Object) {
        let mut view = self.view.write();
        let name: Arc<str> = object.key().0.into();
        let namespace = view.namespace_mut(&name);
        let changed = match object {
            Object::Pod(pod) => {
                let known = namespace.pods.get(&pod.name).filter(|known| known.uid == pod.uid).cloned();
                if known.is_some() {
                    namespace.pods.remove(&pod.name);
                    namespace.pending_phases.remove(&pod.name);
                }
                Some(Changed::PodGone(known.unwrap_or_else(|| Arc::new(pod))))
            }
            Object::Workload(old) => namespace.workloads.remove(&old.id.uid).map(|_| Changed::Within(old.namespace)),
            Object::Service(old) => namespace.services.remove(&old.name).map(|_| Changed::Within(old.namespace)),
            Object::Budget(old) => namespace.budgets.remove(&old.name).map(|_| Changed::Within(old.namespace)),
            Object::Namespace(..) => namespace.labels.take().and(None),
            Object::LimitRange(old) => namespace.limit_ranges.remove(&old.name).and(None),
            Object::Node(old) => {
                // A deleted node keeps an entry while pods refer to it, to tell it from one that is not known yet.
                view.nodes.insert(
                    old.name.clone(),
                    Node { name: old.name.clone(), interrupted: true, deleted: true, ..Node::default() },
                );
                let in_use: HashSet<_> = view.pods().map(|pod| pod.node.clone()).collect();
                view.nodes.retain(|name, node| !node.deleted || in_use.contains(&**name));
                Some(Changed::Node(old.name))
            }
        };
        if view.namespace(&name).is_empty() {
            view.namespaces.remove(&name);
        }
        changed.into_iter().for_each(|changed| self.notifier.publish(changed));
    }

    /// Removes the objects of one kind whose [key](Object::key) `is_gone`.
    pub(super) fn remove_all(&self, kind: Kind, is_gone: impl Fn((&str, &str)) -> bool) {
        let view = self.view();
        let of_kind = |(name, namespace): (&Arc<str>, &NamespaceSnapshot)| -> Vec<Object> {
            let gone = |id: &str| is_gone((name, id));
            match kind {
                Kind::Pod => {
                    namespace.pods.values().filter(|it| gone(&it.uid)).map(|it| Object::Pod((**it).clone())).collect()
                }
                Kind::Workload(kind) => {
                    let workloads = namespace.workloads.values().filter(|it| it.id.kind == kind && gone(&it.id.uid));
                    workloads.cloned().map(Object::Workload).collect()
                }
                Kind::Service => {
                    namespace.services.values().filter(|it| gone(&it.name)).cloned().map(Object::Service).collect()
                }
                Kind::Budget => {
                    namespace.budgets.values().filter(|it| gone(&it.name)).cloned().map(Object::Budget).collect()
                }
                Kind::LimitRange => {
                    let ranges = namespace.limit_ranges.values();
                    ranges.filter(|it| gone(&it.name)).cloned().map(Object::LimitRange).collect()
                }
                Kind::Namespace => Vec::from_iter(
                    gone("").then(|| Object::Namespace(Namespace { name: name.clone(), ..Namespace::default() })),
                ),
                Kind::Node => Vec::new(),
            }
        };
        let nodes = view.nodes.values().filter(|node| kind == Kind::Node && is_gone(("", &node.name)));
        let gone: Vec<_> = view.namespaces.iter().flat_map(of_kind).chain(nodes.cloned().map(Object::Node)).collect();
        drop(view);
        gone.into_iter().for_each(|object| self.remove(object));
    }
}
