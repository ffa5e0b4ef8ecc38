//! Runs the actions that [`reconcile_pod`] returns for one pod, until it returns none.

use chrono::TimeDelta;

use super::health::Health;
use crate::{
    cluster::{Error, Result, api::Api, cache::Cache},
    config::settings::Settings,
    deletion::{
        api_results::{ApiResults, Backoff, DryRunResult},
        caller::Verb,
        patch::{PodPatch, PodWrite},
        reconcile::{Action, reconcile_pod},
    },
    model::{pod::Pod, record::SkipCause},
    telemetry::metrics::{Metrics, count},
};

/// More than a whole deletion takes. Past it, another writer keeps undoing our writes.
const MAX_ACTIONS: usize = 12;
/// How soon a delete that waits for a broken watch is evaluated again.
const STALE_CACHE_DELAY: TimeDelta = TimeDelta::milliseconds(500);

pub struct PodReconciler<'a, A> {
    pub api: &'a A,
    pub cache: &'a Cache,
    pub settings: &'a Settings,
    pub health: &'a Health<'a>,
    pub metrics: &'a Metrics,
}

impl<A: Api> PodReconciler<'_, A> {
    pub fn compute_action(&self, pod: &Pod, results: &ApiResults) -> Action {
        let now = self.api.now();
        let action = reconcile_pod(pod, &self.cache.view(), results, now, self.settings);
        match action {
            // The pods that are to take over may have been deleted while a watch was broken.
            Action::Delete | Action::Evict if !self.cache.is_current() => {
                Action::None { requeue_at: Some(now + STALE_CACHE_DELAY) }
            }
            action => action,
        }
    }

    /// Returns whether the pod has no further action.
    pub async fn run_actions(&self, first: &Pod, results: &mut ApiResults) -> Result<bool> {
        for _ in 0..MAX_ACTIONS {
            let pod = self.cache.pod(first.namespace(), &first.name).filter(|pod| pod.uid == first.uid);
            let Some(pod) = pod else { return Ok(true) };
            self.cache.set_pending_phase(&pod, None);
            match self.compute_action(&pod, results) {
                Action::None { .. } => return Ok(true),
                Action::Write(write) => self.write_pod(&pod, &write, results).await?,
                Action::Annotate(target, annotations) => {
                    let write = PodWrite::Status(PodPatch::from_annotations(annotations));
                    match check_denial(&target, self.api.write(&target, &write).await)? {
                        Some(written) => self.cache.update(written),
                        None => results.annotation_backoff.record_denial(self.api.now()),
                    }
                }
                Action::DryRun { verb, next } => {
                    self.cache.set_pending_phase(&pod, Some(next));
                    let result = self.send_dry_run(&pod, verb).await?;
                    results.dry_run = Some((self.api.now(), result));
                }
                Action::SetSurplusSince(since) => results.surplus_since = since,
                Action::ReadOwner => {
                    let Some(owner) = &pod.spec.owner else { return Ok(true) };
                    let read = self.api.workload(&pod.spec.namespace, owner).await?;
                    results.owner = Some((self.api.now(), read));
                }
                Action::Delete => match check_denial(&pod, self.api.delete(&pod).await)? {
                    Some(()) => self.note_terminating(&pod, "deleted it for its owner"),
                    None => results.denial = Some(SkipCause::RemovalDenied),
                },
                Action::Evict => match self.api.evict(&pod).await {
                    Ok(()) => self.note_terminating(&pod, "evicted it for Karpenter"),
                    Err(error) => {
                        let (namespace, pod, error) = (pod.namespace(), &*pod.name, error.to_string());
                        tracing::info!(namespace, pod, error, "eviction failed; leaving the retries to Karpenter");
                        results.eviction_backoff.record_denial(self.api.now());
                    }
                },
            }
        }
        Ok(false)
    }

    /// Keeps the pod from being removed twice before the watch reports it.
    fn note_terminating(&self, pod: &Pod, message: &str) {
        tracing::info!(namespace = pod.namespace(), pod = &*pod.name, "{message}");
        self.cache.update(Pod { terminating: Some(self.api.now()), version: pod.version + 1, ..pod.clone() });
    }

    /// A webhook that hangs or is down has not denied the request.
    async fn send_dry_run(&self, pod: &Pod, verb: Verb) -> Result<DryRunResult> {
        if self.health.dry_runs_hang(pod.namespace()) {
            return Ok(DryRunResult::Accepted);
        }
        let result = self.api.dry_run(pod, verb).await;
        match &result {
            Ok(DryRunResult::Denied(why)) => log_denial(pod, why),
            Err(Error::Timeout) => self.health.note_dry_run_hung(pod.namespace()),
            _ => {}
        }
        result.or_else(|error| if error.is_transient() { Ok(DryRunResult::Accepted) } else { Err(error) })
    }

    async fn write_pod(&self, pod: &Pod, write: &PodWrite, results: &mut ApiResults) -> Result<()> {
        if let PodWrite::Status(PodPatch { record: Some(Some(record)), .. }) = write {
            self.cache.set_pending_phase(pod, Some(record.phase.clone()));
        }
        let (written, now) = (check_denial(pod, self.api.write(pod, write).await)?, self.api.now());
        let (namespace, name) = (pod.namespace(), &*pod.name);
        match (write, &written) {
            (PodWrite::Status(_) | PodWrite::Metadata(_), None) => results.status_backoff.record_denial(now),
            (PodWrite::Status(patch) | PodWrite::Metadata(patch), Some(_)) => {
                results.status_backoff = Backoff::default();
                results.denial = results.denial.filter(|_| patch.record.is_none());
                let is_transition = patch.record.as_ref().is_some_and(|it| it.is_some() || pod.request(now).is_some());
                if !is_transition {
                    count(&self.metrics.drift_repaired, "object", "pod");
                    tracing::info!(namespace, pod = name, "repaired drift");
                }
            }
            (PodWrite::Detach { .. }, None) => results.denial = Some(SkipCause::DetachDenied),
            (PodWrite::Rejoin(_), None) => results.rejoin_backoff.record_denial(now),
            (PodWrite::Detach { to: owner, .. } | PodWrite::Rejoin(owner), Some(_)) => {
                results.owner = None;
                let event = if pod.is_detached() { "rejoined" } else { "detached" };
                tracing::info!(namespace, pod = name, owner = &*owner.name, "{event}");
            }
        }
        written.into_iter().for_each(|pod| self.cache.update(pod));
        Ok(())
    }

    /// Reads a pod after a conflict, in case the watch has missed a change.
    pub async fn refresh_pod(&self, pod: &Pod) -> Result<()> {
        self.cache.correct(pod, self.api.pod(pod.namespace(), &pod.name).await?);
        Ok(())
    }
}

/// `None` if an admission policy denied the call.
fn check_denial<T>(pod: &Pod, result: Result<T>) -> Result<Option<T>> {
    match result.as_ref().err().and_then(Error::denial) {
        Some(denial) => {
            log_denial(pod, &denial.message);
            Ok(None)
        }
        None => result.map(Some),
    }
}

fn log_denial(pod: &Pod, why: &str) {
    tracing::info!(namespace = pod.namespace(), pod = &*pod.name, why, "another admission policy denies our call");
}
