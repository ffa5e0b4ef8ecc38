//! Workloads with the traits of well-known ones, side by side in one namespace.

use serde_json::{Value, json};

use crate::harness::{
    api::{items, text},
    app::{App, HOLD, Pod, merged},
    kubelet::{Fate, add_node},
    wait_until,
};

pub struct Template {
    pub name: &'static str,
    /// `Operator` is a pod that an object of no known kind controls.
    kind: &'static str,
    replicas: usize,
    /// How many of its pods run on the node that is named after the namespace.
    on_node: usize,
    /// The pod template, less its labels.
    pub pod: Value,
    /// These are merged into the specs of the workload, its Service and its budget.
    spec: Value,
    service: Option<Value>,
    budget: Option<Value>,
}

fn template(name: &'static str, kind: &'static str, replicas: usize) -> Template {
    let pod = json!({"spec": {"containers": [plain("app")]}});
    Template { name, kind, replicas, on_node: 1, pod, spec: json!({}), service: Some(json!({})), budget: None }
}

impl Template {
    fn pod_spec(self, spec: Value) -> Self {
        Self { pod: merged(self.pod, json!({"spec": spec})), ..self }
    }

    fn annotated(self, key: &str, value: &str) -> Self {
        Self { pod: merged(self.pod, json!({"metadata": {"annotations": {key: value}}})), ..self }
    }

    fn containers(self, grace: u32, containers: &[Value]) -> Self {
        self.pod_spec(json!({"terminationGracePeriodSeconds": grace, "containers": containers}))
    }

    fn service(self, service: Option<Value>) -> Self {
        Self { service, ..self }
    }

    fn budget(self, budget: Value) -> Self {
        Self { budget: Some(budget), ..self }
    }
}

fn plain(name: &str) -> Value {
    json!({"name": name, "image": name, "ports": [{"containerPort": 8080}]})
}

fn hooked(name: &str, hook: Value) -> Value {
    json!({"name": name, "image": name, "lifecycle": {"preStop": hook}})
}

fn shell(script: &str) -> Value {
    json!({"exec": {"command": ["/bin/sh", "-c", script]}})
}

fn call(path: &str, port: u16) -> Value {
    json!({"httpGet": {"path": path, "port": port}})
}

pub fn all() -> Vec<Template> {
    let local = || Some(json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local"}));
    let disk = json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]});
    let proxy = merged(hooked("istio-proxy", shell("agent drain")), json!({"restartPolicy": "Always"}));
    let wait_shutdown = hooked("controller", json!({"exec": {"command": ["/wait-shutdown"]}}));
    let once = json!({"restartPolicy": "Never"});
    vec![
        template("ingress-nginx", "Deployment", 2)
            .containers(
                300,
                &[merged(wait_shutdown, json!({"image": "registry.k8s.io/ingress-nginx/controller:v1.13.0"}))],
            )
            .service(local()),
        template("envoy-gateway", "Deployment", 2)
            .containers(360, &[hooked("envoy", call("/ready-to-stop", 19002)), hooked("manager", shell("stop-envoy"))])
            .service(local()),
        template("istio-injected", "Deployment", 2).pod_spec(json!({"initContainers": [proxy]})),
        template("redis", "StatefulSet", 3).containers(
            30,
            &[
                merged(plain("redis"), hooked("redis", shell("await-failover"))),
                hooked("sentinel", shell("fail-over")),
                plain("metrics"),
            ],
        ),
        template("postgres", "StatefulSet", 1).pod_spec(disk),
        template("vault", "StatefulSet", 3)
            .containers(10, &[hooked("vault", shell("sleep 5 && kill -TERM $(pidof vault)"))])
            .service(Some(json!({"publishNotReadyAddresses": true})))
            .budget(json!({"maxUnavailable": 1})),
        template("knative-revision", "Deployment", 1)
            .containers(300, &[hooked("user-container", call("/wait-for-drain", 8022)), plain("queue-proxy")]),
        template("ci-runner", "Pod", 1).pod_spec(once.clone()).service(None),
        template("windows", "Deployment", 2)
            .pod_spec(json!({"os": {"name": "windows"}}))
            .annotated("gracedelete.io/wait-for", "connections"),
        template("operated", "Operator", 1),
        template("gke-spot", "Deployment", 2)
            .pod_spec(json!({"tolerations": [{"key": "cloud.google.com/gke-spot", "operator": "Exists"}]}))
            .annotated("gracedelete.io/drain-delay", "20s"),
        template("node-agent", "DaemonSet", 1).service(None),
        template("backup", "Job", 1).pod_spec(once).annotated(HOLD, "").service(None),
        template("websockets", "Deployment", 2).annotated("gracedelete.io/wait-for", "connections"),
        template("quits-at-once", "Deployment", 2)
            .containers(30, &[hooked("nginx", shell("nginx -s quit"))])
            .annotated("gracedelete.io/drain-delay", "5m"),
        template("sole-api", "Deployment", 1).budget(json!({"minAvailable": 1})),
        template("sole-queue", "StatefulSet", 1).budget(json!({"minAvailable": 1})),
        Template { spec: json!({"strategy": {"type": "Recreate"}}), ..template("recreated", "Deployment", 1) },
        template("bot", "Deployment", 1).service(None),
        Template { on_node: 2, ..template("huddled", "Deployment", 2) },
        Template { on_node: 2, ..template("huddled-set", "StatefulSet", 2) },
        Template { on_node: 2, ..template("paced", "StatefulSet", 2).budget(json!({"minAvailable": 1})) },
        template("typos", "Deployment", 2)
            .annotated("gracedelete.io/drain-dealy", "5s")
            .annotated("gracedelete.io/deadline", "90"),
    ]
}

/// Runs them all, and waits until every pod is Ready and every budget knows it.
pub fn deploy(app: &App) {
    add_node(app.api, &app.namespace, &app.namespace);
    // The simulated scheduler must not place a pod before the test has.
    app.set_fate(Fate::Unschedulable);
    let templates = all();
    templates.iter().for_each(|template| create(app, template));
    for template in &templates {
        wait_until(&format!("{} has its pods", template.name), || pods(app, template.name).len() == template.replicas);
        for pod in &pods(app, template.name)[..template.on_node] {
            let binding = json!({"metadata": {"name": pod.name}, "target": {"name": app.namespace}});
            app.api.post(&format!("{}/binding", pod.path), binding).ok();
        }
    }
    app.set_fate(Fate::Run);
    app.settle(templates.iter().map(|template| template.replicas).sum());
    wait_until("every budget counts all of its pods", || {
        let budgets = app.api.get(&format!("/apis/policy/v1/namespaces/{}/poddisruptionbudgets", app.namespace)).ok();
        items(&budgets["items"])
            .iter()
            .all(|budget| budget["status"]["currentHealthy"] == pods(app, text(&budget["metadata"]["name"])).len())
    });
}

fn create(app: &App, template: &Template) {
    let Template { name, kind, replicas, .. } = *template;
    let (labels, metadata) = (json!({"app": name}), json!({"name": name, "namespace": app.namespace}));
    let apply = |version: &str, kind: &str, rest: Value| {
        app.api.apply(&merged(json!({"apiVersion": version, "kind": kind, "metadata": metadata}), rest))
    };
    if let Some(service) = template.service.clone() {
        apply("v1", "Service", json!({"spec": merged(json!({"selector": labels, "ports": [{"port": 80}]}), service)}));
    }
    let selector = json!({"selector": {"matchLabels": labels}});
    if let Some(budget) = template.budget.clone() {
        apply("policy/v1", "PodDisruptionBudget", json!({"spec": merged(selector.clone(), budget)}));
    }
    let pod = merged(template.pod.clone(), json!({"metadata": {"labels": labels}}));
    let workload = |more: Value| json!({"spec": merged(merged(merged(json!({"template": pod}), selector.clone()), more), template.spec.clone())});
    match kind {
        "Pod" => apply("v1", "Pod", pod.clone()),
        "Operator" => {
            let uid = apply("v1", "ConfigMap", json!({}))["metadata"]["uid"].take();
            let owner = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": name, "uid": uid, "controller": true});
            apply("v1", "Pod", merged(pod.clone(), json!({"metadata": {"ownerReferences": [owner]}})))
        }
        "Job" => apply("batch/v1", kind, workload(json!({"selector": null}))),
        "DaemonSet" => {
            apply("apps/v1", kind, workload(json!({"template": {"spec": {"nodeSelector": {"role": app.namespace}}}})))
        }
        "StatefulSet" => {
            apply("apps/v1", kind, workload(json!({"replicas": replicas, "podManagementPolicy": "Parallel"})))
        }
        _ => apply("apps/v1", kind, workload(json!({"replicas": replicas}))),
    };
}

/// The workload's pods that are not terminating.
pub fn pods<'a>(app: &'a App, name: &str) -> Vec<Pod<'a>> {
    app.pods().into_iter().filter(|pod| pod.history().pod["metadata"]["labels"]["app"] == name).collect()
}
