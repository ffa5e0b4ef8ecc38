//! Answers a delete or an eviction, at once where the verdict takes neither a call nor a wait.

mod call;

use std::{collections::HashMap, sync::Arc};

use chrono::TimeDelta;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use self::call::Call;
use crate::{
    cluster::{Error, api::Api, cache::Cache, limiter::NamespaceLimiter},
    config::settings::Settings,
    deletion::{
        admission,
        caller::{AdmissionAttributes, Caller},
        holds, kusionstack,
        verdict::{Code, Reason, SideEffect, Verdict},
    },
    model::{Time, pod::Pod},
    telemetry::metrics::{Metrics, count},
};

/// A call that is held open takes a seat in the API server, which by default has 49 for all users
/// who are neither administrators nor service accounts. Calls that can be told to come back get fewer.
const MAX_OPEN_CALLS: usize = 16;
const MAX_REFUSABLE_CALLS: usize = 4;
const MOST_UNRECORDED: usize = 65_536;

/// A delete or an eviction, as its review states it.
pub struct Subject<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
    /// An eviction carries no pod.
    pub pod: Option<&'a Arc<Pod>>,
    pub ask: AdmissionAttributes<'a>,
}

pub struct Validator<A> {
    api: A,
    cache: Arc<Cache>,
    policy: Settings,
    kusionstack: bool,
    metrics: Arc<Metrics>,
    limiter: NamespaceLimiter,
    open_call_permits: Semaphore,
    refusable_call_permits: Semaphore,
    /// By UID, the deadlines of held pods whose request could not be put on record.
    unrecorded: Mutex<HashMap<Box<str>, Time>>,
    /// The last pod to be deleted with no grace period, which the API server has reviewed twice in a row.
    last_immediate: Mutex<Box<str>>,
}

impl<A: Api> Validator<A> {
    pub fn new(api: A, cache: Arc<Cache>, policy: Settings, kusionstack: bool, metrics: Arc<Metrics>) -> Self {
        let (open_call_permits, refusable_call_permits) =
            (Semaphore::new(MAX_OPEN_CALLS), Semaphore::new(MAX_REFUSABLE_CALLS));
        let (limiter, unrecorded, last_immediate) = Default::default();
        Self {
            api,
            cache,
            policy,
            kusionstack,
            metrics,
            limiter,
            open_call_permits,
            refusable_call_permits,
            unrecorded,
            last_immediate,
        }
    }

    /// `live` says whether a controller is at work. Without one nobody would release the pod.
    pub async fn validate(&self, subject: &Subject<'_>, live: bool) -> Verdict {
        let verdict = match self.at_once(subject, live) {
            Some(verdict) => verdict,
            // Boxed, so that a review which needs no call does not pay for the room.
            None => Box::pin(Call::new(self, subject).answer()).await,
        };
        if verdict.side_effect == SideEffect::Throttled {
            self.metrics.timestamp_writes_saved.inc();
        }
        let immediate = subject.pod.filter(|_| subject.ask.grace_seconds == Some(0) && verdict.refusal.is_none());
        if immediate.is_some_and(|pod| std::mem::replace(&mut *self.last_immediate.lock(), pod.uid.clone()) == pod.uid)
        {
            return verdict;
        }
        let outcome = if verdict.refusal.is_some() { "refused" } else { "allowed" };
        let labels = [("caller", verdict.caller.into()), ("verdict", outcome), ("reason", verdict.reason.into())];
        self.metrics.verdicts.get_or_create(&labels).inc();
        verdict
    }

    fn decide(&self, pod: &Pod, ask: &AdmissionAttributes) -> Verdict {
        match self.kusionstack {
            true => kusionstack::decide(pod, ask, self.api.now(), &self.policy),
            false => admission::admit_deletion(
                pod,
                ask,
                self.cache.view().namespace(pod.namespace()),
                self.api.now(),
                &self.policy,
            ),
        }
    }

    /// The verdict, if it takes neither a call nor a wait.
    fn at_once(&self, subject: &Subject, live: bool) -> Option<Verdict> {
        let ask = &subject.ask;
        let Some(pod) = subject.pod else {
            let caller = Caller::classify(ask, None, &self.policy);
            return match admission::find_exemption(ask, caller, None) {
                Some(reason) => Some(Verdict::allow(caller, reason)),
                None if !live => Some(self.without_controller(caller)),
                // The watch may lag, so its pod is believed only for as long as the throttle lasts.
                None => Some(self.decide(&*self.cache.pod(subject.namespace, subject.name)?, ask))
                    .filter(|verdict| verdict.side_effect == SideEffect::Throttled && verdict.wait.is_none()),
            };
        };
        let verdict = self.decide(pod, ask);
        if !live && (verdict.refusal.is_some() || verdict.wait.is_some()) {
            return Some(self.without_controller(verdict.caller));
        }
        (matches!(verdict.side_effect, SideEffect::None | SideEffect::Throttled) && verdict.wait.is_none())
            .then_some(verdict)
    }

    fn without_controller(&self, caller: Caller) -> Verdict {
        count(&self.metrics.fail_opens, "cause", "no_controller");
        let warnings = vec!["gracedelete has no working controller, so nothing is waited for".into()];
        Verdict { warnings, ..Verdict::allow(caller, Reason::NoController) }
    }

    /// The answer for a request that is not on record. A hold outlasts passing trouble, within its deadline.
    fn after_error(&self, subject: &Subject, pod: Option<&Pod>, error: &Error) -> Verdict {
        let (caller, now) = (Caller::classify(&subject.ask, pod, &self.policy), self.api.now());
        // An API server that has just started answers 403 until it has loaded the RBAC rules.
        let is_recorded = pod.is_some_and(|pod| pod.request(now).is_some());
        let passing = error.denial().is_none() && (is_recorded || !error.is_unauthorized()) && !self.kusionstack;
        if let Some(pod) = pod.filter(|pod| passing && !holds::list_active(pod, pod.request(now), now).is_empty()) {
            let mut unrecorded = self.unrecorded.lock();
            if unrecorded.len() >= unrecorded.capacity().min(MOST_UNRECORDED) {
                unrecorded.retain(|_, deadline| now < *deadline + self.policy.max_deadline);
            }
            let deadline =
                || now + self.policy.resolve_overrides(pod, self.cache.view().namespace(pod.namespace())).deadline;
            if unrecorded.len() < MOST_UNRECORDED && now < *unrecorded.entry(pod.uid.clone()).or_insert_with(deadline) {
                let message = format!("{} is held, and the request could not be put on record; try again", pod.name);
                return Verdict::refuse(caller, Reason::Hold, Code::for_retry(caller, TimeDelta::seconds(5)), message);
            }
        }
        count(&self.metrics.fail_opens, "cause", "internal_error");
        let (namespace, pod) = (subject.namespace, subject.name);
        tracing::warn!(namespace, pod, error = error.to_string(), "let a request through after an error");
        let warnings = vec!["gracedelete met an error, so nothing is waited for; see its log".into()];
        Verdict { warnings, ..Verdict::allow(caller, Reason::InternalError) }
    }
}
