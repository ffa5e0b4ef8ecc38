//! The clients that delete and evict pods, and their retries.

use std::sync::Arc;

use chrono::TimeDelta;
use gracedelete::{
    deletion::caller::Verb,
    model::{keys, pod::Pod},
};
use tokio::time::sleep_until;

use crate::{
    api_server::{ApiServer, Call, Reply},
    cluster::{NODE_NAMES, to_time},
    controllers::Controller,
    scenario::{Caller, DEADLINE, GARBAGE_COLLECTOR_USER, Ms, REPLICA_SET_USER, Retry, SECOND, STATEFUL_SET_USER},
};

const KARPENTER_MIN_BACKOFF: Ms = 100;
pub const KARPENTER_MAX_BACKOFF: Ms = 10 * SECOND;

/// A task that makes calls.
pub enum Job {
    /// Requests each of the pods with these numbers in turn, until one of them is deleted.
    Request {
        app: usize,
        caller: Caller,
        pods: Vec<u32>,
    },
    ControllerDelete {
        app: usize,
        controller: Controller,
        number: u32,
        name: Arc<str>,
    },
    /// A review whose verdict is discarded.
    Review(Call),
}

impl Job {
    pub async fn run(self, server: &ApiServer<'_, '_>) {
        match self {
            Self::Request { app, caller, pods } => request_pods(server, app, caller, &pods).await,
            Self::ControllerDelete { app, controller, number, name } => {
                let user = match controller {
                    Controller::ReplicaSet { .. } => REPLICA_SET_USER,
                    Controller::StatefulSet => STATEFUL_SET_USER,
                    Controller::GarbageCollector => GARBAGE_COLLECTOR_USER,
                };
                let call = Call { app, name, user, verb: Verb::Delete, has_uid_precondition: false };
                let reply = server.serve_call(&call).await;
                server.world.borrow_cluster().handle_reply(app, controller, number, reply);
            }
            Self::Review(call) => {
                if let Some(pod) = server.read_pod(&call) {
                    server.review_call(&call, &pod).await;
                }
            }
        }
    }
}

/// Karpenter's reading of `do-not-disrupt`: `true`, or a duration that counts from the pod's start.
pub fn is_disruption_blocked(pod: &Pod, now: Ms) -> bool {
    pod.annotation(keys::DO_NOT_DISRUPT).is_some_and(|value| match value.strip_suffix('s') {
        Some(seconds) => to_time(now) < pod.start_time.unwrap() + TimeDelta::seconds(seconds.parse().unwrap()),
        None => value == "true",
    })
}

async fn request_pods(server: &ApiServer<'_, '_>, app: usize, caller: Caller, pods: &[u32]) {
    let (first_attempt_at, is_karpenter) = (server.world.borrow_cluster().now, caller.retry == Retry::Karpenter);
    for attempt in 0.. {
        let mut delay = match caller.retry {
            Retry::Interval(interval) => interval,
            Retry::Karpenter => (KARPENTER_MIN_BACKOFF << attempt.min(10)).min(KARPENTER_MAX_BACKOFF),
        };
        let (mut node, mut attempt_at) = (0, server.world.borrow_cluster().now);
        for number in pods {
            let (name, start) = {
                let cluster = &mut *server.world.borrow_cluster();
                let Some(index) = cluster.apps[app].find_active_pod(*number) else { return };
                cluster.record_request(app, index, caller);
                let pod = &cluster.apps[app].pods[index].pod;
                node = NODE_NAMES.iter().position(|name| **name == *pod.node).unwrap();
                if is_karpenter && !cluster.nodes[node].consolidating {
                    return;
                }
                if is_karpenter && is_disruption_blocked(pod, cluster.now) {
                    cluster.record_outcome("Karpenter skipped a retry");
                    continue;
                }
                (pod.name.clone(), cluster.now)
            };
            let call = Call { app, name, user: caller.user, verb: caller.verb, has_uid_precondition: is_karpenter };
            let reply = server.serve_call(&call).await;
            server.world.borrow_cluster().check_reply(&call, first_attempt_at, start, reply);
            match reply {
                Reply::Success | Reply::NotFound => return,
                Reply::TooManyRequests { retry_after: Some(seconds) } => {
                    (attempt_at, delay) = (server.world.borrow_cluster().now, seconds * SECOND);
                }
                _ => {}
            }
        }
        {
            let cluster = &mut *server.world.borrow_cluster();
            let can_succeed = caller.verb == Verb::Delete || cluster.can_budget_allow_eviction(app);
            let timeout = caller.timeout.or((!can_succeed).then_some(DEADLINE));
            if timeout.is_some_and(|timeout| cluster.now + delay > first_attempt_at + timeout) {
                if is_karpenter {
                    trace!(cluster, "Karpenter removes its taint from {}", NODE_NAMES[node]);
                    cluster.update_node(node, |node| (node.draining, node.consolidating) = (false, false));
                }
                return;
            }
        }
        // Counting from the attempt keeps the webhook's latency from shifting the retries against the baseline's.
        sleep_until(server.world.to_instant(attempt_at + delay)).await;
    }
}
