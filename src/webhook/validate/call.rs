//! One review that is not answered at once: makes the write that its verdict names, and waits for the release.

use std::{sync::Arc, time::Duration};

use chrono::TimeDelta;
use tokio::{
    sync::SemaphorePermit,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{Subject, Validator};
use crate::{
    cluster::{
        Error, Result,
        api::Api,
        changes::{Changed, PodSubscription},
    },
    deletion::{
        admission,
        caller::{Caller, Verb},
        throttle::TimestampState,
        verdict::{Code, Reason, SideEffect, Verdict, Wait, Writes},
    },
    model::{Time, pod::Pod},
};

/// For the calls before the first wait. Those after a wait get `PERMIT_TIMEOUT` more.
const CALLS_TIME: Duration = Duration::from_secs(6);
/// Under a storm it is better to answer early than to keep further reviews from being read.
const PERMIT_TIMEOUT: Duration = Duration::from_secs(3);
/// One cut connection should not cost a pod its protection.
const TRIES: u32 = 3;
const PAUSE: Duration = Duration::from_millis(100);

/// How far into a review any wait may last, so that the calls after it end before the chart's timeout: 10 s for an
/// eviction and 30 s for a delete. The API server lets a request through that we answer later.
fn wait_time(verb: Verb) -> TimeDelta {
    TimeDelta::seconds(if verb == Verb::Evict { 6 } else { 26 })
}

/// If we allowed the request, the API server would go on to whatever has the name now.
fn gone(caller: Caller, name: &str) -> Verdict {
    Verdict::refuse(caller, Reason::OtherPod, Code::NotFound, format!("{name} is gone"))
}

pub struct Call<'a, A> {
    validator: &'a Validator<A>,
    subject: &'a Subject<'a>,
    waits_end: Time,
    calls_end: Instant,
    /// When each kind of wait ends. A later verdict does not put that off.
    decision_until: Option<Time>,
    release_until: Option<Time>,
    permit: Option<SemaphorePermit<'a>>,
}

enum Wake {
    Changed(Arc<Pod>),
    /// The pod may be gone, or the watch may have missed something.
    Read,
    /// The verdict stands.
    Answer,
}

impl<'a, A: Api> Call<'a, A> {
    pub fn new(validator: &'a Validator<A>, subject: &'a Subject<'a>) -> Self {
        let (waits_end, calls_end) = (validator.api.now() + wait_time(subject.ask.verb), Instant::now() + CALLS_TIME);
        Self { validator, subject, waits_end, calls_end, decision_until: None, release_until: None, permit: None }
    }

    pub async fn answer(mut self) -> Verdict {
        let (validator, subject) = (self.validator, self.subject);
        let caller = Caller::classify(&subject.ask, subject.pod.map(|pod| &**pod), &validator.policy);
        // A write is conditional on the pod's version, so it needs no read to confirm the cached pod.
        let has_write =
            |pod: &Arc<Pod>| matches!(validator.decide(pod, &subject.ask).side_effect, SideEffect::WriteTimestamp(_));
        let cached = || validator.cache.pod(subject.namespace, subject.name).filter(has_write);
        let pod = match subject.pod.cloned().or_else(cached) {
            Some(pod) => pod,
            None => match self.read().await {
                Ok(Some(pod)) => pod,
                Ok(None) => return Verdict::allow(caller, Reason::OtherPod),
                Err(error) => {
                    let cached = validator.cache.pod(subject.namespace, subject.name);
                    return validator.after_error(subject, cached.as_deref(), &error);
                }
            },
        };
        let changes = validator.cache.subscribe_to_pod(&pod.uid);
        let verdict = self.follow(pod.clone()).await;
        if caller == Caller::Evictor && verdict.refusal.is_none() {
            validator.cache.note_admitted_eviction(&pod);
        }
        // A call of ours that hangs can outlast the pod.
        let was_deleted = matches!(&*changes.borrow(), Some(Changed::PodGone(pod)) if pod.terminating.is_some());
        match verdict.refusal {
            None if was_deleted => gone(caller, subject.name),
            _ => verdict,
        }
    }

    /// Decides anew after each write and each change, until a verdict stands.
    async fn follow(&mut self, mut pod: Arc<Pod>) -> Verdict {
        let (validator, subject) = (self.validator, self.subject);
        let mut changes = validator.cache.subscribe_to_pod(&pod.uid);
        let (mut warnings, mut waited_on_record, mut stamp) = (Vec::new(), false, TimestampState::Due);
        loop {
            let mut verdict = validator.decide(&pod, &subject.ask);
            warnings.append(&mut verdict.warnings);
            let (caller, stored) = (verdict.caller, pod.request(validator.api.now()));
            let is_recorded = !matches!(verdict.side_effect, SideEffect::WriteRecord(_));
            if let (Some(record), Some(Wait::Release { .. }), None) = (stored, verdict.wait, &verdict.refusal)
                && is_recorded
                && !self.acquire_permit(&verdict)
            {
                verdict = admission::admit_without_permit(&pod, record, validator.api.now());
            }
            let wake = match &verdict.side_effect {
                SideEffect::WriteRecord(_) if stored.is_none() && waited_on_record => {
                    let message = format!("the request for {} was cancelled", pod.name);
                    return Verdict::refuse(
                        caller,
                        Reason::Cancelled,
                        Code::for_retry(caller, TimeDelta::seconds(1)),
                        message,
                    );
                }
                SideEffect::WriteTimestamp(_) if stamp == TimestampState::Fresh => {
                    self.wait(&verdict, &pod, &mut changes).await
                }
                SideEffect::None | SideEffect::Throttled => self.wait(&verdict, &pod, &mut changes).await,
                SideEffect::WriteTimestamp(writes) | SideEffect::WriteRecord(writes) => {
                    match self.write(&pod, writes).await {
                        Ok(written) if verdict.wait.is_some() => {
                            stamp = TimestampState::Fresh;
                            Wake::Changed(written)
                        }
                        Ok(_) => Wake::Answer,
                        Err(error) if error.is_conflict() || error.is_not_found() => Wake::Read,
                        // The pod may have got a hold meanwhile.
                        Err(_) if verdict.refusal.is_none() && verdict.wait.is_none() => {
                            self.seen_after(&pod).map_or(Wake::Answer, Wake::Changed)
                        }
                        // Where we may not write, the leader cannot release the pod either.
                        Err(error) => {
                            match stored.filter(|it| error.denial().is_none() || validator.api.now() < it.deadline) {
                                Some(_) if matches!(verdict.side_effect, SideEffect::WriteTimestamp(_)) => {
                                    stamp = TimestampState::Fresh;
                                    self.wait(&verdict, &pod, &mut changes).await
                                }
                                // A call that is not on record must not wait, as its next review would wait anew.
                                Some(_) if verdict.refusal.is_some() => Wake::Answer,
                                _ => return validator.after_error(subject, Some(&pod), &error),
                            }
                        }
                    }
                }
            };
            waited_on_record = stored.is_some() && self.decision_until.or(self.release_until).is_some();
            pod = match wake {
                Wake::Changed(pod) => pod,
                Wake::Read => match self.read().await {
                    Ok(Some(read)) if read.uid == pod.uid => read,
                    Ok(_) => return gone(caller, &pod.name),
                    Err(error) => match self.seen_after(&pod) {
                        Some(seen) => seen,
                        None if stored.is_none() => return validator.after_error(subject, Some(&pod), &error),
                        None => return Verdict { warnings, ..verdict },
                    },
                },
                Wake::Answer => return Verdict { warnings, ..verdict },
            };
        }
    }

    async fn wait(&mut self, verdict: &Verdict, pod: &Pod, changes: &mut PodSubscription) -> Wake {
        let validator = self.validator;
        let (until, on_timeout) = match verdict.wait {
            None => return Wake::Answer,
            Some(Wait::Decision { until }) => {
                (*self.decision_until.get_or_insert(until), Wake::Changed(Arc::new(pod.clone())))
            }
            Some(Wait::Release { until }) => {
                if !self.acquire_permit(verdict) {
                    return Wake::Answer;
                }
                (*self.release_until.get_or_insert(until), Wake::Read)
            }
        };
        let left = until.min(self.waits_end) - validator.api.now();
        let Some(left) = left.to_std().ok().filter(|left| !left.is_zero()) else {
            return Wake::Answer;
        };
        let change = async {
            let mut seen = self.seen_after(pod);
            loop {
                match seen {
                    // Its name may be taken again by the time we answer.
                    Some(seen) if seen.terminating.is_some() => return Wake::Read,
                    Some(seen) => return Wake::Changed(seen),
                    None => {}
                }
                match changes.changed().await.ok().and_then(|()| changes.borrow().clone()) {
                    Some(Changed::Pod { pod: new, .. }) => seen = Some(new).filter(|new| new.version > pod.version),
                    _ => return Wake::Read,
                }
            }
        };
        let wake = timeout(left, change).await.unwrap_or(on_timeout);
        self.calls_end = self.calls_end.max(Instant::now() + PERMIT_TIMEOUT);
        wake
    }

    /// Whether this call has a permit to stay open.
    fn acquire_permit(&mut self, verdict: &Verdict) -> bool {
        let Validator { refusable_call_permits, open_call_permits, .. } = self.validator;
        let permits = if verdict.refusal.is_some() { refusable_call_permits } else { open_call_permits };
        self.permit = self.permit.take().or_else(|| permits.try_acquire().ok());
        self.permit.is_some()
    }

    /// A later version of the pod, if the watch has brought one.
    fn seen_after(&self, pod: &Pod) -> Option<Arc<Pod>> {
        let seen = self.validator.cache.pod(pod.namespace(), &pod.name);
        seen.filter(|seen| seen.uid == pod.uid && seen.version > pod.version)
    }

    async fn read(&self) -> Result<Option<Arc<Pod>>> {
        let Subject { namespace, name, .. } = self.subject;
        Ok(self.call(|| self.validator.api.pod(namespace, name)).await?.map(Arc::new))
    }

    async fn write(&self, pod: &Pod, Writes { first, fallback }: &Writes) -> Result<Arc<Pod>> {
        let api = &self.validator.api;
        let written = match (self.call(|| api.write(pod, first)).await, fallback) {
            (Err(error), Some(fallback)) if error.denial().is_some() => self.call(|| api.write(pod, fallback)).await?,
            (written, _) => written?,
        };
        if written.spec.annotations != pod.spec.annotations {
            self.validator.metrics.timestamp_writes.inc();
        }
        if written.record != pod.record {
            tracing::info!(
                namespace = pod.namespace(),
                pod = &*pod.name,
                user = self.subject.ask.user,
                "recorded a request"
            );
        }
        Ok(Arc::new(written))
    }

    async fn call<T, F: Future<Output = Result<T>>>(&self, send: impl Fn() -> F) -> Result<T> {
        let tries = async {
            let permit = timeout(PERMIT_TIMEOUT, self.validator.limiter.acquire(self.subject.namespace));
            let _permit = permit.await.map_err(|_| Error::Timeout)?;
            for failures in 1..TRIES {
                match send().await {
                    Err(error) if error.is_transient() => sleep(PAUSE * failures).await,
                    done => return done,
                }
            }
            send().await
        };
        timeout_at(self.calls_end, tries).await.unwrap_or(Err(Error::Timeout))
    }
}
