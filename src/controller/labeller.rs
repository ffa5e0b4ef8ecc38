//! Gives running pods the `protected` label when they opt in, and removes it when they opt out.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::time::{Instant, MissedTickBehavior, interval, timeout_at};

use crate::{
    cluster::{Result, api::Api, cache::Cache, changes::Changed},
    config::opt_in,
    deletion::patch::{PodPatch, PodWrite},
    model::pod::Pod,
};

/// Every controller that watches pods sees each of these writes.
const WRITE_INTERVAL: Duration = Duration::from_millis(20);
const MIN_BACKOFF: Duration = Duration::from_secs(10);
const MAX_BACKOFF: Duration = Duration::from_secs(300);
/// A round takes this many pods of each namespace, so that a large one does not delay a small one.
const BATCH_SIZE: usize = 100;

/// What a failed write postpones.
#[derive(PartialEq, Eq, Hash)]
enum RetryKey {
    /// A policy denied the label on the pod with this UID, which says nothing about other pods.
    Pod(Box<str>),
    /// The call failed or timed out, as the next one in this namespace probably would.
    Namespace(Arc<str>),
}

#[derive(Default)]
struct Backoffs(HashMap<RetryKey, (Instant, Duration)>);

impl Backoffs {
    fn is_postponed(&self, pod: &Pod) -> bool {
        let keys = [RetryKey::Pod(pod.uid.clone()), RetryKey::Namespace(pod.spec.namespace.clone())];
        keys.iter().filter_map(|key| self.0.get(key)).any(|(retry_time, _)| Instant::now() < *retry_time)
    }

    fn postpone(&mut self, key: RetryKey) {
        let doubled = self.0.get(&key).filter(|_| matches!(key, RetryKey::Pod(_))).map(|(_, delay)| *delay * 2);
        let delay = doubled.unwrap_or(MIN_BACKOFF).min(MAX_BACKOFF);
        self.0.insert(key, (Instant::now() + delay, delay));
    }

    /// Drops the entries that were due at `round_start` and have not failed again, and returns the next retry.
    fn prune(&mut self, round_start: Instant) -> Option<Instant> {
        self.0.retain(|_, (retry_time, _)| *retry_time > round_start);
        self.0.values().map(|(retry_time, _)| *retry_time).min()
    }
}

pub async fn run(api: &impl Api, cache: &Cache) {
    let (mut rate_limit, mut backoffs) = (interval(WRITE_INTERVAL), Backoffs::default());
    rate_limit.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let is_due =
        |pod: &Pod, backoffs: &Backoffs| opt_in::is_mislabelled(pod, &cache.view()) && !backoffs.is_postponed(pod);
    loop {
        let round_start = Instant::now();
        let batch: Vec<_> = {
            let view = cache.view();
            let is_due = |pod: &&Arc<Pod>| opt_in::is_mislabelled(pod, &view) && !backoffs.is_postponed(pod);
            view.namespaces.values().flat_map(|it| it.pods.values().filter(is_due).take(BATCH_SIZE)).cloned().collect()
        };
        for listed in &batch {
            let Some(pod) = cache.pod(listed.namespace(), &listed.name).filter(|pod| is_due(pod, &backoffs)) else {
                continue;
            };
            rate_limit.tick().await;
            if let Err(error) = write_label(api, cache, &pod).await {
                tracing::warn!(
                    namespace = pod.namespace(),
                    pod = &*pod.name,
                    error = error.to_string(),
                    "cannot label a running pod"
                );
                backoffs.postpone(match error.denial() {
                    Some(_) => RetryKey::Pod(pod.uid.clone()),
                    None => RetryKey::Namespace(pod.spec.namespace.clone()),
                });
            }
        }
        if batch.is_empty() {
            let (mut changes, retry_time) = (cache.subscribe(), backoffs.prune(round_start));
            let is_relevant = |changed| match changed {
                Changed::Pod { pod, .. } => is_due(&pod, &backoffs),
                changed => matches!(changed, Changed::OptIn | Changed::Overflow),
            };
            let next_change = async { while !is_relevant(changes.receive().await) {} };
            let _ = timeout_at(retry_time.unwrap_or(round_start + MAX_BACKOFF), next_change).await;
        }
    }
}

async fn write_label(api: &impl Api, cache: &Cache, pod: &Pod) -> Result<()> {
    match api.write(pod, &PodWrite::Status(PodPatch::from_protected_label(!pod.is_protected()))).await {
        Ok(written) => cache.update(written),
        Err(error) if error.is_conflict() || error.is_not_found() => {
            cache.correct(pod, api.pod(pod.namespace(), &pod.name).await?)
        }
        Err(error) => return Err(error),
    }
    Ok(())
}
