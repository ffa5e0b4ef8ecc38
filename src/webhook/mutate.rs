//! Answers the creation of a pod. A pod's spec is immutable, so where a watch may lag, the decision waits for it or is
//! confirmed by reading from the API server. An ordinary rollout causes no read.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::{Server, review::Answer};
use crate::{
    cluster::limiter::NamespaceLimiter,
    injection::{
        mutation::{Mutation, mutate_pod},
        protection::{NoDelayReason, Protection},
        staleness::is_snapshot_stale,
    },
    model::{pod::Pod, snapshot::NamespaceSnapshot},
    telemetry::metrics::count,
    tls,
};

/// How long a watch may take to report an object that the pod's creator has already seen.
const WATCH_TIMEOUT: Duration = Duration::from_millis(500);
/// After this the cache decides, within the 5 s that the API server waits for a mutation.
const READ_TIMEOUT: Duration = Duration::from_secs(3);
/// Unless the reads contradict the cache, a burst of pods of one owner causes one set of them per interval.
const READ_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct ReadLimiter {
    concurrency: NamespaceLimiter,
    /// By the owner's UID, or by the namespace for pods without an owner.
    last_reads: Mutex<HashMap<Arc<str>, Instant>>,
}

impl ReadLimiter {
    fn get_key(pod: &Pod) -> &Arc<str> {
        pod.spec.owner.as_ref().map_or(&pod.spec.namespace, |owner| &owner.uid)
    }

    fn is_read_due(&self, pod: &Pod) -> bool {
        self.last_reads.lock().get(Self::get_key(pod)).is_none_or(|time| time.elapsed() >= READ_INTERVAL)
    }

    fn postpone_reads(&self, pod: &Pod) {
        let mut last_reads = self.last_reads.lock();
        last_reads.retain(|_, time| time.elapsed() < READ_INTERVAL);
        last_reads.insert(Self::get_key(pod).clone(), Instant::now());
    }
}

impl Server {
    pub(super) async fn mutate(&self, pod: &Pod, start: Instant) -> Answer {
        let is_cache_usable = self.wait_for_watches(pod, start + WATCH_TIMEOUT).await && self.cache.is_current();
        let (mut mutation, workload_uid) = {
            let snapshot = self.cache.view();
            let namespace = snapshot.namespace(pod.namespace());
            (self.build_mutation(pod, namespace), namespace.find_workload(pod).map(|workload| workload.id.uid.clone()))
        };
        // A Service that was applied together with the workload arrives on another watch.
        let may_lack_service = mutation.protection == Some(Protection::None(NoDelayReason::NoTraffic))
            && workload_uid.is_some_and(|uid| self.cache.is_workload_new(&uid));
        if (!is_cache_usable || may_lack_service) && self.read_limiter.is_read_due(pod) {
            let read = self.read_namespace(pod, start + READ_TIMEOUT).await;
            let snapshot = self.cache.view();
            let cached = snapshot.namespace(pod.namespace());
            // The watches may have caught up meanwhile.
            mutation = self.build_mutation(pod, cached);
            let mut is_cache_contradicted = false;
            if let Some(mut namespace) = read {
                namespace.limit_ranges.clone_from(&cached.limit_ranges);
                let confirmed = self.build_mutation(pod, &namespace);
                is_cache_contradicted =
                    confirmed.protection != mutation.protection || namespace.annotations != cached.annotations;
                mutation = confirmed;
            }
            if !is_cache_contradicted {
                self.read_limiter.postpone_reads(pod);
            }
        }
        count(&self.metrics.mutations, "result", if mutation.protection.is_some() { "protected" } else { "skipped" });
        Answer { refusal: None, patch: mutation.operations, warnings: mutation.warnings }
    }

    /// Returns whether the cache has caught up with the pod's namespace and workload before `deadline`.
    async fn wait_for_watches(&self, pod: &Pod, deadline: Instant) -> bool {
        let is_stale = || is_snapshot_stale(pod, self.cache.view().namespace(pod.namespace()), &self.options.policy);
        let wait = async {
            let mut changes = self.cache.subscribe();
            while is_stale() {
                changes.receive().await;
            }
        };
        !is_stale() || timeout_at(deadline, wait).await.is_ok()
    }

    fn build_mutation(&self, pod: &Pod, namespace: &NamespaceSnapshot) -> Mutation {
        mutate_pod(pod, namespace, &self.options.policy, || tls::random_hex().unwrap_or_else(|_| "wait".into()))
    }

    /// The result is not stored in the cache, where it could overwrite a later watch event.
    async fn read_namespace(&self, pod: &Pod, deadline: Instant) -> Option<NamespaceSnapshot> {
        let read = async {
            let _permit = self.read_limiter.concurrency.acquire(pod.namespace()).await;
            self.cluster.read_pod_context(pod).await
        };
        let error = match timeout_at(deadline, read).await {
            Ok(Ok(namespace)) => return Some(namespace),
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("no response within {READ_TIMEOUT:?}"),
        };
        tracing::warn!(
            namespace = pod.namespace(),
            error,
            "cannot read a new pod's Namespace, Services and workload; deciding from the cache"
        );
        None
    }
}
