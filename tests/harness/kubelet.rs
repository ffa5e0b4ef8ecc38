//! Plays the scheduler and the kubelets of simulated nodes, and remembers what became of each pod.

use std::{
    collections::{BTreeMap, HashMap},
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use chrono::{SecondsFormat, Utc};
use futures::StreamExt;
use hyper::Request;
use kube::core::WatchEvent;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{sync::Semaphore, task::JoinHandle};

use super::{
    RUNTIME,
    api::{Api, JSON, STRATEGIC, items, text},
    app::{COOPERATIVE, HOLD, TO_DELETE},
};

pub const NODES: usize = 20;
/// A pod with this annotation fails its readiness probe.
pub const SICK: &str = "test.example/sick";
/// The container of a pod with this annotation keeps crashing.
pub const CRASHING: &str = "test.example/crashing";
/// The kubelet of a pod with this annotation reports nothing more.
pub const SILENT: &str = "test.example/silent";

/// What becomes of a namespace's new pods.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fate {
    #[default]
    Run,
    Unschedulable,
    /// It runs, and is not Ready yet.
    Starting,
    CrashLoop,
    /// It is `Starting` for this long, and then runs.
    ReadyAfter(Duration),
}

#[derive(Clone, Debug)]
pub struct History {
    pub pod: Arc<Value>,
    pub created: Instant,
    pub deleted: Option<Instant>,
    pub grace_seconds: Option<i64>,
    pub gone: bool,
    fate: Fate,
    target_node: Option<String>,
}

#[derive(Default)]
pub struct Namespace {
    /// By UID.
    pub pods: BTreeMap<String, History>,
    pub ready: usize,
    pub fewest_ready: usize,
    /// The pods that are not terminating.
    pub active_count: usize,
    pub max_active_count: usize,
    /// The node that new pods are bound to, instead of a random one of the pool.
    pub target_node: Option<String>,
    fate: Fate,
}

pub fn condition<'a>(pod: &'a Value, kind: &str) -> &'a Value {
    items(&pod["status"]["conditions"]).iter().find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
}

pub fn is_terminating(pod: &Value) -> bool {
    !pod["metadata"]["deletionTimestamp"].is_null()
}

pub fn is_ready(pod: &Value) -> bool {
    condition(pod, "Ready")["status"] == "True" && !is_terminating(pod)
}

pub fn pod_path(pod: &Value) -> String {
    format!("/api/v1/namespaces/{}/pods/{}", text(&pod["metadata"]["namespace"]), text(&pod["metadata"]["name"]))
}

pub struct Kubelet {
    state: Arc<State>,
    task: JoinHandle<()>,
}

struct State {
    api: Api,
    namespaces: Mutex<HashMap<String, Namespace>>,
    calls: Semaphore,
}

impl Kubelet {
    pub fn start(api: &Api) -> Self {
        for node in 0..NODES {
            add_node(api, &format!("node-{node}"), "pool");
        }
        let state = Arc::new(State {
            api: api.as_user("system:node:simulated"),
            namespaces: Mutex::default(),
            calls: Semaphore::new(16),
        });
        Self { task: RUNTIME.spawn(state.clone().watch()), state }
    }

    pub fn with<R>(&self, namespace: &str, look: impl FnOnce(&mut Namespace) -> R) -> R {
        look(self.state.namespaces.lock().entry(namespace.into()).or_default())
    }

    pub fn ready_pods(&self) -> usize {
        self.state.namespaces.lock().values().map(|namespace| namespace.ready).sum()
    }

    /// `Fate::Run` also lets the pods run that another fate had stopped.
    pub fn set_fate(&self, namespace: &str, fate: Fate) {
        self.with(namespace, |namespace| {
            namespace.fate = fate;
            for history in namespace
                .pods
                .values_mut()
                .filter(|history| fate == Fate::Run && history.fate != Fate::Run && !history.gone)
            {
                history.fate = fate;
                self.state.act(history);
            }
        });
    }
}

impl Drop for Kubelet {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub fn add_node(api: &Api, name: &str, role: &str) {
    let status = json!({"conditions": [{"type": "Ready", "status": "True"}], "allocatable": {"pods": "110"}});
    api.post("/api/v1/nodes", json!({"metadata": {"name": name, "labels": {"role": role}}, "status": status})).ok();
}

impl State {
    async fn watch(self: Arc<Self>) {
        let mut version = String::from("0");
        loop {
            let request =
                Request::get(format!("/api/v1/pods?watch=true&resourceVersion={version}")).body(Vec::new()).unwrap();
            if let Ok(events) = self.api.client.request_events::<Value>(request).await {
                let mut events = pin!(events);
                while let Some(Ok(event)) = events.next().await {
                    let (pod, gone) = match event {
                        WatchEvent::Added(pod) | WatchEvent::Modified(pod) => (pod, false),
                        WatchEvent::Deleted(pod) => (pod, true),
                        _ => {
                            version = "0".into();
                            break;
                        }
                    };
                    version = text(&pod["metadata"]["resourceVersion"]).into();
                    self.note(pod, gone);
                }
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    fn note(self: &Arc<Self>, mut pod: Value, gone: bool) {
        pod["metadata"]["managedFields"] = Value::Null;
        let (pod, now, mut all) = (Arc::new(pod), Instant::now(), self.namespaces.lock());
        let namespace = all.entry(text(&pod["metadata"]["namespace"]).into()).or_default();
        let new = History {
            pod: Arc::default(),
            created: now,
            deleted: None,
            grace_seconds: None,
            gone,
            fate: namespace.fate,
            target_node: namespace.target_node.clone(),
        };
        let history = namespace.pods.entry(text(&pod["metadata"]["uid"]).into()).or_insert(new);
        let is_new = history.pod.is_null();
        let was_active = !is_new && history.deleted.is_none();
        if let (true, Fate::ReadyAfter(delay)) = (is_new, history.fate) {
            RUNTIME.spawn(self.clone().run_pod_after(pod.clone(), delay));
        }
        let (was_ready, ready) = (is_ready(&history.pod), is_ready(&pod) && !gone);
        if history.deleted.is_none() && is_terminating(&pod) {
            history.grace_seconds = pod["metadata"]["deletionGracePeriodSeconds"].as_i64();
        }
        history.deleted = history.deleted.or((gone || is_terminating(&pod)).then_some(now));
        (history.pod, history.gone) = (pod, gone);
        self.act(history);
        let is_active = history.deleted.is_none();
        namespace.active_count = namespace.active_count + usize::from(is_active) - usize::from(was_active);
        namespace.max_active_count = namespace.max_active_count.max(namespace.active_count);
        namespace.ready = namespace.ready + usize::from(ready) - usize::from(was_ready);
        namespace.fewest_ready = namespace.fewest_ready.min(namespace.ready);
    }

    async fn run_pod_after(self: Arc<Self>, pod: Arc<Value>, delay: Duration) {
        tokio::time::sleep(delay).await;
        let mut namespaces = self.namespaces.lock();
        let namespace = namespaces.get_mut(text(&pod["metadata"]["namespace"])).unwrap();
        let history = namespace.pods.get_mut(text(&pod["metadata"]["uid"])).unwrap();
        history.fate = Fate::Run;
        self.act(history);
    }

    /// A write that loses a race is followed by an event, and so by another try.
    fn act(self: &Arc<Self>, history: &History) {
        let Some((method, path, content_type, body)) = next_call(history).filter(|_| !history.gone) else { return };
        let state = self.clone();
        RUNTIME.spawn(async move {
            let _turn = state.calls.acquire().await;
            for _ in 0..100 {
                if ![0, 429, 500, 503].contains(&state.api.send(method, &path, content_type, &body).await.code) {
                    break;
                }
                tokio::time::sleep(Duration::from_millis(300)).await;
            }
        });
    }
}

fn next_call(history: &History) -> Option<(&'static str, String, &'static str, Value)> {
    let (pod, fate) = (&*history.pod, history.fate);
    let (metadata, spec, path) = (&pod["metadata"], &pod["spec"], pod_path(pod));
    if is_terminating(pod) {
        let options = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": metadata["uid"]}});
        return (metadata["deletionGracePeriodSeconds"] != 0).then_some(("DELETE", path, JSON, options));
    }
    if metadata["annotations"][HOLD] == COOPERATIVE && metadata["labels"][TO_DELETE] == "true" {
        let metadata = json!({"resourceVersion": metadata["resourceVersion"], "annotations": {HOLD: null}});
        return Some(("PATCH", path + "/status", STRATEGIC, json!({"metadata": metadata})));
    }
    if spec["nodeName"].is_null() {
        let terms =
            &spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"];
        let node = terms[0]["matchFields"][0]["values"][0]
            .as_str()
            .or(history.target_node.as_deref())
            .map_or_else(|| format!("node-{}", fastrand::usize(..NODES)), String::from);
        let binding = json!({"metadata": {"name": metadata["name"], "uid": metadata["uid"]}, "target": {"name": node}});
        let refusal =
            json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "no room."});
        return match fate {
            _ if spec["schedulerName"] != "default-scheduler" || !spec["schedulingGates"].is_null() => None,
            Fate::Unschedulable if !condition(pod, "PodScheduled").is_null() => None,
            Fate::Unschedulable => {
                let patch = json!({"metadata": {"resourceVersion": metadata["resourceVersion"]}, "status": {"conditions": [refusal]}});
                Some(("PATCH", path + "/status", STRATEGIC, patch))
            }
            _ => Some(("POST", path + "/binding", JSON, binding)),
        };
    }
    let gates_open = items(&spec["readinessGates"])
        .iter()
        .all(|gate| condition(pod, text(&gate["conditionType"]))["status"] == "True");
    let crashes = fate == Fate::CrashLoop || !metadata["annotations"][CRASHING].is_null();
    let healthy = fate == Fate::Run && !crashes && metadata["annotations"][SICK].is_null();
    let ready = if gates_open && healthy { "True" } else { "False" };
    let finished = ["Succeeded", "Failed"].contains(&text(&pod["status"]["phase"]));
    if finished || condition(pod, "Ready")["status"] == ready || !metadata["annotations"][SILENT].is_null() {
        return None;
    }
    let ready = json!({"type": "Ready", "status": ready, "lastTransitionTime": Utc::now().to_rfc3339_opts(SecondsFormat::Secs, true)});
    let state = if crashes { json!({"waiting": {"reason": "CrashLoopBackOff"}}) } else { json!({"running": {}}) };
    let container = json!({"name": spec["containers"][0]["name"], "image": "", "imageID": "", "state": state});
    let mut status = json!({"conditions": [ready], "containerStatuses": [container]});
    if pod["status"]["phase"] == "Pending" {
        // Nothing is ever sent to this address. It only gets the pod into EndpointSlices.
        (status["phase"], status["podIP"]) = (json!("Running"), json!(format!("192.0.2.{}", fastrand::u8(1..255))));
        status["startTime"] = metadata["creationTimestamp"].clone();
    }
    Some((
        "PATCH",
        path + "/status",
        STRATEGIC,
        json!({"metadata": {"resourceVersion": metadata["resourceVersion"]}, "status": status}),
    ))
}
