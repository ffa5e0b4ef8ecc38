//! How the API server takes a delete or an eviction through admission.

use std::sync::Arc;

use gracedelete::{
    deletion::{
        caller::{AdmissionAttributes, Verb},
        verdict::Code,
    },
    model::pod::Pod,
    webhook::validate::Subject,
};
use tokio::time::{sleep, timeout};

use crate::{
    callers::Job,
    cluster::{Mode, World, to_duration},
    product::Webhooks,
    scenario::{DENIED_USER, Fault, Ms, SECOND},
};

/// How long a call takes to arrive.
pub const LATENCY: Ms = 10;
/// The longest round trip without a fault.
pub const MAX_ROUND_TRIP: Ms = 13 * LATENCY;
const REQUEST_TIMEOUT: Ms = 34 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reply {
    Success,
    /// Also a failed UID precondition.
    NotFound,
    Forbidden,
    TooManyRequests {
        retry_after: Option<i64>,
    },
    Timeout,
}

pub struct ApiServer<'a, 'w> {
    pub world: &'a World<'w>,
    pub webhooks: Option<Webhooks<'a, 'w>>,
}

/// A request for the pod that has this name.
#[derive(Clone, Debug)]
pub struct Call {
    pub app: usize,
    pub name: Arc<str>,
    pub user: &'static str,
    pub verb: Verb,
    pub has_uid_precondition: bool,
}

/// The chart's object selector and `matchConditions`.
fn is_reviewed(call: &Call, pod: &Pod) -> bool {
    let may_wait = !call.user.starts_with("system:") || !pod.spec.holds.is_empty();
    call.verb == Verb::Evict || pod.is_protected() && pod.terminating.is_none() && may_wait
}

impl ApiServer<'_, '_> {
    pub async fn serve_call(&self, call: &Call) -> Reply {
        sleep(to_duration(LATENCY)).await;
        let reply = timeout(to_duration(REQUEST_TIMEOUT), self.admit_call(call)).await.unwrap_or(Reply::Timeout);
        let cluster = self.world.borrow_cluster();
        trace!(cluster, "{:?} of {} by {}: {reply:?}", call.verb, call.name, call.user.rsplit(':').next().unwrap());
        reply
    }

    async fn admit_call(&self, call: &Call) -> Reply {
        let Some(mut pod) = self.read_pod(call) else { return Reply::NotFound };
        if call.user == DENIED_USER {
            // Webhooks run concurrently, so ours reviews the request although the other's denial wins.
            self.world.borrow_cluster().pending_jobs.push(Job::Review(call.clone()));
            return Reply::Forbidden;
        }
        let (uid, start) = (pod.uid.clone(), self.world.borrow_cluster().now);
        loop {
            if let Some(refusal) = self.review_call(call, &pod).await {
                return refusal;
            }
            let current = self.read_pod(call).filter(|current| !call.has_uid_precondition || current.uid == uid);
            let Some(current) = current else { return Reply::NotFound };
            if call.verb == Verb::Evict || current.version == pod.version {
                return self.remove_pod(call, &uid, start);
            }
            self.world.borrow_cluster().record_outcome("reviewed again");
            pod = current;
        }
    }

    pub fn read_pod(&self, call: &Call) -> Option<Arc<Pod>> {
        let app = &self.world.borrow_cluster().apps[call.app];
        Some(Arc::new(app.pods[app.find_pod(&call.name)?].pod.clone()))
    }

    /// Returns the refusal. The failure policy is `Ignore`.
    pub async fn review_call(&self, call: &Call, pod: &Arc<Pod>) -> Option<Reply> {
        let webhooks = self.webhooks.as_ref().filter(|_| is_reviewed(call, pod))?;
        let (replica, start) = {
            let mut cluster = self.world.borrow_cluster();
            if cluster.scenario.get_fault_at(call.app, cluster.now) == Some(Fault::NoWebhook) {
                return None;
            }
            cluster.record_review(call);
            (cluster.rng.usize(..2), cluster.now)
        };
        let is_delete = call.verb == Verb::Delete;
        let ask = AdmissionAttributes {
            user: call.user,
            verb: call.verb,
            dry_run: false,
            grace_seconds: is_delete.then_some(30),
            uid: call.has_uid_precondition.then_some(&pod.uid),
        };
        let subject = Subject { namespace: pod.namespace(), name: &pod.name, pod: is_delete.then_some(pod), ask };
        let webhook_timeout = to_duration(if is_delete { 30 * SECOND } else { 10 * SECOND });
        let verdict = timeout(webhook_timeout, webhooks.validate(replica, &subject)).await.ok();
        self.world.borrow_cluster().check_verdict(call, start, verdict.as_ref());
        Some(match verdict?.refusal?.code {
            Code::NotFound => Reply::NotFound,
            Code::Forbidden => Reply::Forbidden,
            Code::TooManyRequests { retry_after } => Reply::TooManyRequests { retry_after },
        })
    }

    /// `requested_uid` had the name when the call arrived, at `start`.
    fn remove_pod(&self, call: &Call, requested_uid: &str, start: Ms) -> Reply {
        let mut cluster = self.world.borrow_cluster();
        let index = cluster.apps[call.app].find_pod(&call.name).unwrap();
        let it = &cluster.apps[call.app].pods[index];
        if !it.pod.is_active()
            || matches!(cluster.mode, Mode::Replay(schedule) if schedule.contains_key(&(call.app, it.number)))
        {
            return Reply::Success;
        }
        if call.verb == Verb::Evict && !cluster.charge_eviction(call.app, index) {
            return Reply::TooManyRequests { retry_after: None };
        }
        cluster.check_removal(call, index, requested_uid, start);
        cluster.terminate_pod(call.app, index);
        Reply::Success
    }
}
