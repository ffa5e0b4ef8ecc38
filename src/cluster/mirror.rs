//! Fills a [`Cache`] from the API server: once, or for ever.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures::future::{join_all, try_join_all};
use kube::core::params::ListParams;
use tokio::time::sleep;

use super::{
    Cluster, Error, Result,
    cache::{Cache, PodSelection},
    changes::Changed,
    follow::{self, Change, Source},
    install::{Configuration, Stage},
    objects::{Kind, Object},
};
use crate::{
    config::opt_in,
    model::{
        keys,
        pod::{OwnerKind, Pod, Record},
        snapshot::ClusterSnapshot,
    },
};

const PAUSE: Duration = Duration::from_millis(20);
const RETRY: Duration = Duration::from_secs(5);

/// What the rules look at inside a namespace, pods apart. Rollouts are added once one is known to exist.
pub const NAMESPACED: [Kind; 7] = [
    Kind::Workload(OwnerKind::ReplicaSet),
    Kind::Workload(OwnerKind::ReplicationController),
    Kind::Workload(OwnerKind::Deployment),
    Kind::Workload(OwnerKind::StatefulSet),
    Kind::Workload(OwnerKind::DaemonSet),
    Kind::Service,
    Kind::Budget,
];

/// The label selector for protected pods.
pub fn protected() -> String {
    format!("{}=true", keys::PROTECTED)
}

impl Cache {
    /// The webhook reads no pod's siblings. It keeps a pod with a record to save reading it, and a held one in case
    /// that read fails.
    pub fn for_webhook() -> Self {
        let keeps = |pod: &Pod, _: &ClusterSnapshot| pod.record != Record::None || !pod.spec.holds.is_empty();
        Self::new(&[&NAMESPACED[..], &[Kind::Pod, Kind::LimitRange, Kind::Namespace]].concat(), keeps)
            .with_pod_selection(PodSelection::Protected)
    }

    pub fn for_controller() -> Self {
        Self::new(
            &[&NAMESPACED[..], &[Kind::Pod, Kind::Node, Kind::Namespace, Kind::LimitRange]].concat(),
            opt_in::should_cache,
        )
    }
}

/// Returns once `condition` holds.
pub async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        sleep(PAUSE).await;
    }
}

fn has_rollout(view: &ClusterSnapshot, namespace: &str) -> bool {
    let mut controllers = view.namespace(namespace).workloads.values().filter_map(|set| set.controller.as_ref());
    controllers.any(|controller| controller.kind == OwnerKind::Rollout)
}

fn has_any_rollout(view: &ClusterSnapshot) -> bool {
    view.namespaces.keys().any(|name| has_rollout(view, name))
}

impl Cluster {
    /// Hands each pod that the filter matches to `each`, and returns the list's version.
    pub async fn each_pod(
        &self,
        namespace: Option<&str>,
        filter: &ListParams,
        mut each: impl FnMut(Pod),
    ) -> Result<u64> {
        let each = |json: &str| serde_json::from_str(json).map(&mut each);
        Ok(self.list(&Kind::Pod.collection(namespace), filter, each).await?.parse().unwrap_or(0))
    }

    pub async fn follow_pods(&self, namespace: Option<&str>, filter: ListParams, on: impl FnMut(Change<Pod>)) {
        let (collection, read) = (Kind::Pod.collection(namespace), |json: &str| serde_json::from_str(json));
        self.follow(Source { collection, filter, watch_for: follow::SHORT, read }, on).await;
    }

    /// Reports each change to the objects of one kind, in one namespace or in all.
    pub async fn watch_objects(&self, kind: Kind, namespace: Option<&str>, on: impl FnMut(Change<Object>)) {
        let (collection, read) = (kind.collection(namespace), |json: &str| kind.read(json));
        self.follow(Source { collection, filter: ListParams::default(), watch_for: follow::LONG, read }, on).await;
    }

    /// Reads all objects of these kinds once, in one namespace or in all.
    pub async fn load(&self, kinds: &[Kind], namespace: Option<&str>) -> Result<ClusterSnapshot> {
        let cache = Cache::new(kinds, |_, _| true);
        let load = async |kind: Kind| {
            let each = |json: &str| kind.read(json).map(|object| cache.put(object));
            self.list(&kind.collection(namespace), &ListParams::default(), each).await
        };
        try_join_all(kinds.iter().copied().map(load)).await?;
        if has_any_rollout(&cache.view()) {
            // Without the right or the definition, their pods count as having an owner that we cannot read.
            let _ = load(Kind::ROLLOUT).await;
        }
        Ok(cache.into_view())
    }

    /// Keeps the cache up to date, for ever.
    pub async fn mirror(&self, cache: &Cache) {
        let kinds = cache.kinds();
        let whole = cache.pod_selection == PodSelection::All;
        let scope_read = std::sync::atomic::AtomicBool::new(!whole);
        let follow = async |kind: Kind| {
            let (mut filter, mut watch_for) = (ListParams::default(), follow::LONG);
            if kind == Kind::Pod {
                // Which pods are kept depends on their namespaces, and what is done to them on the scope.
                until(|| cache.has_listed(Kind::Namespace) && scope_read.load(std::sync::atomic::Ordering::Relaxed))
                    .await;
                (filter.label_selector, watch_for) = ((!whole).then(protected), follow::SHORT);
            }
            let source =
                Source { collection: kind.collection(None), filter, watch_for, read: |json: &str| kind.read(json) };
            self.follow(source, |change| cache.apply(kind, change)).await;
        };
        let rollouts = async {
            let mut changes = cache.subscribe();
            let is_rollout_seen = |changed| match changed {
                Changed::Within(name) => has_rollout(&cache.view(), &name),
                Changed::Overflow => has_any_rollout(&cache.view()),
                _ => false,
            };
            while !is_rollout_seen(changes.receive().await) {}
            drop(changes);
            follow(Kind::ROLLOUT).await;
        };
        let opt_ins = async {
            let scope = self.follow_configuration(Stage::Validate, |configuration| {
                cache.set_scope(configuration.as_ref().and_then(Configuration::scope));
                scope_read.store(true, std::sync::atomic::Ordering::Relaxed);
            });
            if whole {
                tokio::join!(scope, self.fetch_opted_in(cache));
            }
        };
        // First, so that it has subscribed before the first ReplicaSet arrives.
        tokio::join!(rollouts, opt_ins, join_all(kinds.iter().copied().map(follow)));
    }

    /// Lists the pods that were not kept before the controller came to need them.
    async fn fetch_opted_in(&self, cache: &Cache) {
        let mut changes = cache.subscribe();
        loop {
            for name in cache.take_unlisted_namespaces() {
                while let Err(error) = self.resync(cache, Some(&name)).await {
                    tracing::warn!(namespace = &*name, error = error.to_string(), "cannot list the pods");
                    sleep(RETRY).await;
                }
            }
            changes.receive().await;
        }
    }

    /// Lists the pods again beside the watch, and corrects what that has missed.
    pub async fn resync(&self, cache: &Cache, namespace: Option<&str>) -> Result<()> {
        let (mut changes, mut listed, mut gone) = (cache.subscribe(), HashSet::new(), HashSet::new());
        let (hasher, mut has_overflowed) = (std::hash::RandomState::new(), false);
        let hash = |uid: &str| std::hash::BuildHasher::hash_one(&hasher, uid);
        let each = |pod: Pod| {
            for changed in changes.drain() {
                match changed {
                    Changed::PodGone(pod) => drop(gone.insert(hash(&pod.uid))),
                    Changed::Overflow => has_overflowed = true,
                    _ => {}
                }
            }
            listed.insert(hash(&pod.uid));
            // The list is older than the watch, so it must not bring back a pod that has been deleted since.
            if !has_overflowed && !gone.contains(&hash(&pod.uid)) {
                cache.put(Object::Pod(pod));
            }
        };
        let version = self.each_pod(namespace, &ListParams::default(), each).await?;
        if has_overflowed {
            return Err(Error::Overflow);
        }
        let is_missing = |pod: &&Arc<Pod>| {
            namespace.is_none_or(|name| name == pod.namespace())
                && pod.version <= version
                && !listed.contains(&hash(&pod.uid))
        };
        let missing: Vec<_> = cache.view().pods().filter(is_missing).cloned().collect();
        missing.iter().for_each(|pod| cache.correct(pod, None));
        Ok(())
    }
}
