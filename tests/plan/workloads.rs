//! Manifests with one workload for each kind of forecast. The tests with and without a cluster share them.
#![allow(dead_code, reason = "each test binary uses a different part")]

use serde_json::{Value, json};

pub const WAIT_FOR: &str = "gracedelete.io/wait-for";
/// The `role` label of the nodes that the DaemonSet runs on.
pub const AGENT_ROLE: &str = "plan-agent";

/// A workload, and the Service and the budget that select its pods.
#[derive(Clone)]
pub struct Workload {
    pub name: &'static str,
    pub kind: &'static str,
    spec: Value,
    template: Value,
    has_service: bool,
    budget: Option<Value>,
}

fn merge(mut base: Value, changes: Value) -> Value {
    json_patch::merge(&mut base, &changes);
    base
}

pub fn build_container(changes: Value) -> Value {
    merge(json!({"name": "app", "image": "shop/app", "readinessProbe": {"tcpSocket": {"port": 8080}}}), changes)
}

impl Workload {
    /// Its pods have a readiness probe and are behind a Service.
    pub fn new(kind: &'static str, name: &'static str, replicas: u32) -> Self {
        let labels = json!({"app": name});
        let mut template =
            json!({"metadata": {"labels": labels}, "spec": {"containers": [build_container(json!({}))]}});
        let is_job = kind.ends_with("Job");
        let spec = match kind {
            "ReplicationController" => json!({"replicas": replicas}),
            "DaemonSet" => json!({"selector": {"matchLabels": labels}}),
            _ if is_job => json!({}),
            _ => json!({"replicas": replicas, "selector": {"matchLabels": labels}}),
        };
        if is_job {
            template["spec"]["restartPolicy"] = "Never".into();
        }
        Self { name, kind, spec, template, has_service: !is_job, budget: None }
    }

    pub fn with_spec(self, changes: Value) -> Self {
        Self { spec: merge(self.spec, changes), ..self }
    }

    pub fn with_template(self, changes: Value) -> Self {
        Self { template: merge(self.template, changes), ..self }
    }

    pub fn with_pod_spec(self, changes: Value) -> Self {
        self.with_template(json!({"spec": changes}))
    }

    pub fn with_container(self, changes: Value) -> Self {
        self.with_pod_spec(json!({"containers": [build_container(changes)]}))
    }

    pub fn with_exec_hook(self, command: &[&str]) -> Self {
        self.with_container(json!({"lifecycle": {"preStop": {"exec": {"command": command}}}}))
    }

    pub fn with_annotation(self, key: &str, value: &str) -> Self {
        self.with_template(json!({"metadata": {"annotations": {key: value}}}))
    }

    pub fn with_budget(self, spec: Value) -> Self {
        Self { budget: Some(spec), ..self }
    }

    pub fn without_service(self) -> Self {
        Self { has_service: false, ..self }
    }

    /// The workload comes last, so that the webhook can know of its Service.
    pub fn build_objects(&self) -> Vec<Value> {
        let build = |api_version: &str, kind: &str, spec: Value| json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": self.name}, "spec": spec});
        let labels = json!({"app": self.name});
        let service = json!({"selector": labels, "ports": [{"port": 8080}]});
        let budget = self.budget.clone().map(|spec| merge(spec, json!({"selector": {"matchLabels": labels}})));
        let spec = merge(self.spec.clone(), json!({"template": self.template}));
        let workload = match self.kind {
            "Pod" => merge(build("v1", "Pod", json!({})), self.template.clone()),
            "ReplicationController" => build("v1", self.kind, spec),
            "Rollout" => build("argoproj.io/v1alpha1", self.kind, spec),
            "Job" => build("batch/v1", self.kind, spec),
            "CronJob" => build("batch/v1", self.kind, json!({"schedule": "@daily", "jobTemplate": {"spec": spec}})),
            _ => build("apps/v1", self.kind, spec),
        };
        let service = self.has_service.then(|| build("v1", "Service", service));
        let budget = budget.map(|spec| build("policy/v1", "PodDisruptionBudget", spec));
        service.into_iter().chain(budget).chain([workload]).collect()
    }
}

/// A workload, the `gets.id` that it must have, and the IDs of its risks.
pub type Case = (Workload, &'static str, &'static [&'static str]);

pub fn list_cases() -> Vec<Case> {
    let deployment = |name, replicas| Workload::new("Deployment", name, replicas);
    let stateful_set = |name, replicas| Workload::new("StatefulSet", name, replicas);
    let with_sidecar = |name| deployment(name, 2).with_annotation(WAIT_FOR, "http://localhost:8080/idle");
    let nginx =
        json!({"image": "nginx:1.29", "lifecycle": {"preStop": {"exec": {"command": ["nginx", "-s", "quit"]}}}});
    let http_hook = json!({"lifecycle": {"preStop": {"httpGet": {"path": "/drain", "port": 8080}}}});
    let opt_out = json!({"metadata": {"labels": {"gracedelete.io/enabled": "false"}}});
    let spot = json!({"tolerations": [{"key": "cloud.google.com/gke-spot", "operator": "Exists"}]});
    let agent = json!({"nodeSelector": {"role": AGENT_ROLE}});
    let pinned = json!({"nodeSelector": {"kubernetes.io/hostname": "node-7", "role": "pool"}});
    vec![
        (deployment("web", 2), "delay", &[]),
        (deployment("nginx", 2).with_container(nginx), "delay", &[]),
        (deployment("sleeper", 2).with_exec_hook(&["sleep", "20"]), "own-sleep", &[]),
        (deployment("worker", 1).without_service(), "none", &[]),
        (deployment("opted-out", 1).with_template(opt_out), "excluded", &[]),
        (Workload::new("ReplicaSet", "bare-set", 2), "delay", &[]),
        (Workload::new("ReplicationController", "legacy", 2), "delay", &[]),
        (Workload::new("DaemonSet", "agent", 0).with_pod_spec(agent), "delay", &[]),
        (stateful_set("search", 2), "delay", &[]),
        (with_sidecar("sockets"), "sidecar", &[]),
        (deployment("no-probe", 1).with_container(json!({"readinessProbe": null})), "delay", &["no-readiness-probe"]),
        (deployment("flusher", 2).with_exec_hook(&["/flush", "it's $(due)"]), "none", &["own-hook"]),
        (deployment("http-hook", 2).with_container(http_hook), "none", &["own-hook"]),
        (stateful_set("redis", 2).with_exec_hook(&["bash", "-c", "fail-over"]), "none", &["own-hook"]),
        (stateful_set("postgres", 1), "none", &["sole-replica"]),
        (deployment("recreated", 1).with_spec(json!({"strategy": {"type": "Recreate"}})), "none", &["sole-replica"]),
        (
            deployment("in-place", 1).with_annotation("gracedelete.io/replace-first", "false"),
            "delay",
            &["sole-replica"],
        ),
        (deployment("pinned", 1).with_pod_spec(pinned), "delay", &["pinned-replica"]),
        (deployment("sole-api", 1).with_budget(json!({"minAvailable": 1})), "delay", &["budget-stops-karpenter"]),
        (stateful_set("queue", 2).with_budget(json!({"minAvailable": 2})), "delay", &["budget-blocks-drains"]),
        (deployment("no-delay", 2).with_annotation("gracedelete.io/drain-delay", "0"), "none", &["no-sleep"]),
        (Workload::new("Pod", "bare-pod", 1), "none", &["no-sleep"]),
        (
            deployment("spot", 2).with_pod_spec(spot).with_annotation("gracedelete.io/drain-delay", "20s"),
            "delay",
            &["short-sleep"],
        ),
        (Workload::new("CronJob", "nightly", 0), "none", &["cut-short"]),
        (Workload::new("Job", "migration", 0), "none", &["cut-short"]),
        (
            with_sidecar("encoder").with_annotation("gracedelete.io/deadline", "30m"),
            "sidecar",
            &["autoscaler-cuts-deadline"],
        ),
        (with_sidecar("windows").with_pod_spec(json!({"os": {"name": "windows"}})), "delay", &["no-sidecar"]),
        (deployment("typo", 2).with_annotation("gracedelete.io/drain-dealy", "5s"), "delay", &["annotation"]),
    ]
}

/// The workloads of [`list_cases`] whose risk has a patch.
pub const PATCHED_NAMES: [&str; 11] = [
    "encoder",
    "flusher",
    "in-place",
    "nightly",
    "no-delay",
    "no-probe",
    "pinned",
    "queue",
    "recreated",
    "redis",
    "sole-api",
];

pub fn build_all_objects() -> Vec<Value> {
    list_cases().iter().flat_map(|(workload, ..)| workload.build_objects()).collect()
}

pub fn list_entries(plan: &Value) -> &[Value] {
    plan["items"].as_array().unwrap()
}

#[track_caller]
pub fn find_entry<'a>(plan: &'a Value, name: &str) -> &'a Value {
    list_entries(plan).iter().find(|entry| entry["name"] == name).unwrap_or_else(|| panic!("no {name} in {plan:#}"))
}

#[track_caller]
pub fn list_ids(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|item| item["id"].as_str().unwrap()).collect()
}
