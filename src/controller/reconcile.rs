//! The work queue: decides when each pod is reconciled, and runs those that have an action.
//!
//! Computing an action costs no API call. A pod is reconciled when it changes, when its rules ask for a requeue and,
//! if it has a request, when its namespace or its node changes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, sleep_until};

use super::actions::PodReconciler;
use crate::{
    cluster::{Error, api::Api, changes::Changed, limiter::NamespaceLimiter},
    deletion::{
        api_results::ApiResults,
        reconcile::{self, Action},
    },
    model::pod::Pod,
};

const MIN_RETRY_DELAY: Duration = Duration::from_millis(50);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(4);
/// Requeue times are wall-clock times, and that clock can jump.
const MAX_REQUEUE_DELAY: Duration = Duration::from_secs(60);
/// Re-evaluating namespaces is followed by a pause this many times as long, so that it never saturates the thread.
const PAUSE_FACTOR: u32 = 4;

/// A namespace and a name.
type PodKey = (Arc<str>, Arc<str>);

fn get_key(pod: &Pod) -> PodKey {
    (pod.spec.namespace.clone(), pod.name.clone())
}

/// What is kept about a pod between reconciles.
#[derive(Default)]
struct PodState {
    uid: Box<str>,
    results: ApiResults,
    retry: Option<Retry>,
    requeue_at: Option<Instant>,
}

struct Retry {
    failure_count: u32,
    /// A later version of the pod is tried at once.
    version: u64,
    at: Instant,
    is_conflict: bool,
}

#[derive(Default)]
struct Queue {
    /// `None` while the pod's actions are running.
    tracked: BTreeMap<PodKey, Option<PodState>>,
    timers: BTreeSet<(Instant, PodKey)>,
    due: BTreeSet<PodKey>,
    changed_namespaces: BTreeSet<Arc<str>>,
}

pub struct Reconciler<'a, A> {
    pods: &'a PodReconciler<'a, A>,
    limiter: NamespaceLimiter,
}

impl<'a, A: Api> Reconciler<'a, A> {
    pub fn new(pods: &'a PodReconciler<'a, A>) -> Self {
        Self { pods, limiter: NamespaceLimiter::default() }
    }

    /// Runs until it is dropped.
    pub async fn run(&self) {
        let (mut changes, mut queue, mut running) =
            (self.pods.cache.subscribe(), Queue::default(), FuturesUnordered::new());
        let mut paused_until = Instant::now();
        self.enqueue_change(Changed::Overflow, &mut queue);
        loop {
            let start = Instant::now();
            let includes_namespaces = start >= paused_until && !queue.changed_namespaces.is_empty();
            if includes_namespaces {
                let namespaces = std::mem::take(&mut queue.changed_namespaces);
                queue.due.extend(queue.tracked.keys().filter(|key| namespaces.contains(&key.0)).cloned());
            }
            queue.due.extend(queue.timers.iter().take_while(|(time, _)| *time <= start).map(|(_, key)| key.clone()));
            for key in std::mem::take(&mut queue.due) {
                running.extend(
                    self.evaluate_pod(key, &mut queue).map(|(pod, state)| Box::pin(self.run_actions(pod, state))),
                );
            }
            if includes_namespaces {
                paused_until = Instant::now() + start.elapsed() * PAUSE_FACTOR;
            }
            let resume_at = (!queue.changed_namespaces.is_empty()).then_some(paused_until);
            let wake_at = queue.timers.first().map(|(time, _)| *time).into_iter().chain(resume_at).min();
            tokio::select! {
                biased;
                Some((key, state)) = running.next() => {
                    let key: PodKey = key;
                    // Its siblings may have counted with a phase that was not written.
                    queue.changed_namespaces.insert(key.0.clone());
                    queue.due.insert(key.clone());
                    queue.tracked.insert(key, Some(state));
                }
                changed = changes.receive() => {
                    std::iter::once(changed).chain(changes.drain()).for_each(|changed| self.enqueue_change(changed, &mut queue));
                }
                () = sleep_until(wake_at.unwrap_or(start)), if wake_at.is_some() => {}
            }
        }
    }

    fn enqueue_change(&self, changed: Changed, queue: &mut Queue) {
        match changed {
            Changed::Pod { pod, .. } | Changed::PodGone(pod) => {
                queue.changed_namespaces.insert(pod.spec.namespace.clone());
                queue.due.insert(get_key(&pod));
            }
            Changed::Within(namespace) => drop(queue.changed_namespaces.insert(namespace)),
            Changed::Node(_) | Changed::OptIn => {
                queue.changed_namespaces.extend(queue.tracked.keys().map(|key| key.0.clone()))
            }
            Changed::Overflow => {
                queue
                    .due
                    .extend(self.pods.cache.view().pods().map(|pod| get_key(pod)).chain(queue.tracked.keys().cloned()));
            }
        }
    }

    /// Returns the pod if it has an action now, and tracks it if it may get one later.
    fn evaluate_pod(&self, key: PodKey, queue: &mut Queue) -> Option<(Arc<Pod>, PodState)> {
        if let Some(None) = queue.tracked.get(&key) {
            return None;
        }
        let mut state = queue.tracked.remove(&key).flatten();
        if let Some(time) = state.as_mut().and_then(|state| state.requeue_at.take()) {
            queue.timers.remove(&(time, key.clone()));
        }
        let pod = self.pods.cache.pod(&key.0, &key.1).filter(|pod| pod.terminating.is_none())?;
        let mut state = state
            .filter(|state| state.uid == pod.uid)
            .unwrap_or_else(|| PodState { uid: pod.uid.clone(), ..PodState::default() });
        let idle_until = match &state.retry {
            Some(retry) => (retry.version == pod.version && Instant::now() < retry.at).then_some(Some(retry.at)),
            None => match self.pods.compute_action(&pod, &state.results) {
                Action::None { requeue_at } => Some(requeue_at.map(|time| {
                    let delay = (time - self.pods.api.now()).to_std().unwrap_or_default();
                    Instant::now() + delay.clamp(Duration::from_millis(1), MAX_REQUEUE_DELAY)
                })),
                _ => None,
            },
        };
        let Some(requeue_at) = idle_until else {
            queue.tracked.insert(key, None);
            return Some((pod, state));
        };
        state.requeue_at = requeue_at;
        queue.timers.extend(requeue_at.map(|time| (time, key.clone())));
        if requeue_at.is_some() || reconcile::depends_on_other_objects(&pod) {
            queue.tracked.insert(key, Some(state));
        }
        None
    }

    async fn run_actions(&self, pod: Arc<Pod>, mut state: PodState) -> (PodKey, PodState) {
        let _permit = self.limiter.acquire(pod.namespace()).await;
        let retry = state.retry.take();
        let actions = async {
            if retry.as_ref().is_some_and(|retry| retry.is_conflict && retry.version == pod.version) {
                self.pods.refresh_pod(&pod).await?;
            }
            self.pods.run_actions(&pod, &mut state.results).await
        };
        // Boxed, because the future is large and thousands of pods may be waiting for a permit.
        let error = match Box::pin(actions).await {
            Ok(true) => return (get_key(&pod), state),
            result => result.err(),
        };
        let failure_count = retry.map_or(1, |retry| retry.failure_count.saturating_add(1));
        let is_conflict = error.as_ref().is_some_and(|error| error.is_conflict() || error.is_not_found());
        error.iter().filter(|_| !is_conflict).for_each(|error| self.report_error(&pod, error, failure_count));
        // After a conflict, the cached version may already be the one that caused it.
        let cached_version = self.pods.cache.pod(pod.namespace(), &pod.name).map_or(0, |cached| cached.version);
        let version = if is_conflict { pod.version } else { cached_version };
        let at = Instant::now() + (MIN_RETRY_DELAY * (1 << (failure_count - 1).min(10))).min(MAX_RETRY_DELAY);
        state.retry = Some(Retry { failure_count, version, at, is_conflict });
        (get_key(&pod), state)
    }

    fn report_error(&self, pod: &Pod, error: &Error, failure_count: u32) {
        self.pods.metrics.pass_errors.inc();
        if error.is_unauthorized() {
            self.pods.health.note_unauthorized();
        }
        if failure_count.is_power_of_two() {
            let (namespace, pod, error) = (pod.namespace(), &*pod.name, error.to_string());
            tracing::warn!(namespace, pod, error, failure_count, "reconcile failed; retrying");
        }
    }
}
