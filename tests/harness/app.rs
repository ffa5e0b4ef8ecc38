//! A workload named `web` in a fresh opted-in namespace.

use serde_json::{Value, json};

pub use super::pod::Pod;
use super::{
    api::{Api, Reply, items, path_of, text},
    kubelet::{Fate, History, condition, is_ready, is_terminating, pod_path},
    proxy::Call,
    wait_until,
    world::{DRAIN_DELAY, World},
};

/// The readiness gate of releases before 0.3.0.
pub const GATE: &str = "gracedelete.io/serving";
pub const REQUESTED: &str = "gracedelete.io/delete-requested";
pub const PROTECTED: &str = "gracedelete.io/protected";
pub const TO_DELETE: &str = "gracedelete.io/to-delete";
pub const TIMESTAMP: &str = "gracedelete.io/delete-timestamp";
pub const DRAIN_BY: &str = "gracedelete.io/drain-by";
pub const DEADLINE: &str = "gracedelete.io/deadline";
pub const HOLD: &str = "hold.gracedelete.io/test";
/// With this value of [`HOLD`], the simulated application lifts its hold once the pod has the [`TO_DELETE`] label.
pub const COOPERATIVE: &str = "cooperative";
pub const REPLACE_FIRST: &str = "gracedelete.io/replace-first";
pub const ENABLED: &str = "gracedelete.io/enabled";
pub const STATEFULSET: &str = "system:serviceaccount:kube-system:statefulset-controller";

pub struct App<'a> {
    pub world: &'a World,
    pub api: &'a Api,
    pub namespace: String,
    /// The API path of the workload.
    pub workload: String,
}

pub fn template() -> Value {
    json!({"metadata": {"labels": {"app": "web"}}, "spec": {"containers": [{"name": "web", "image": "web"}]}})
}

pub fn merged(mut base: Value, changes: Value) -> Value {
    json_patch::merge(&mut base, &changes);
    base
}

/// The changes to a workload's spec that give its pods these annotations.
pub fn annotated(annotations: Value) -> Value {
    json!({"template": {"metadata": {"annotations": annotations}}})
}

/// The changes to a workload's spec that give its pods this `deadline`.
pub fn build_deadline_spec(deadline: &str) -> Value {
    annotated(json!({DEADLINE: deadline}))
}

/// The changes to a workload's spec that give its pods a hold which outlasts any test.
pub fn build_held_spec() -> Value {
    annotated(json!({HOLD: "", DEADLINE: "1h"}))
}

/// The changes to a workload's spec that give its pods a [`COOPERATIVE`] hold, so that every deletion is deferred.
pub fn build_cooperative_spec() -> Value {
    annotated(json!({HOLD: COOPERATIVE, DEADLINE: "1h"}))
}

impl World {
    pub fn namespace(&self, labels: Value) -> App<'_> {
        let created =
            self.api.post("/api/v1/namespaces", json!({"metadata": {"generateName": "test-", "labels": labels}})).ok();
        let app = App {
            world: self,
            api: &self.api,
            namespace: text(&created["metadata"]["name"]).into(),
            workload: String::new(),
        };
        wait_until("the namespace has its service account", || {
            self.api.get(&app.path("serviceaccounts/default")).is_ok()
        });
        app
    }

    pub fn opted_in(&self) -> App<'_> {
        self.namespace(json!({"gracedelete.io/enabled": "true"}))
    }

    /// A workload behind a Service, whose pods are all Ready. `changes` is merged into its spec.
    pub fn app(&self, kind: &str, replicas: usize, changes: Value) -> App<'_> {
        let mut app = self.opted_in();
        app.expose(json!({}));
        app.deploy(kind, replicas, changes);
        app.settle(replicas);
        self.wait_for_watches();
        app.count_from_here();
        app
    }

    pub fn stateful_set(&self, replicas: usize) -> App<'_> {
        self.app("StatefulSet", replicas, json!({}))
    }

    pub fn deployment(&self, replicas: usize) -> App<'_> {
        self.app("Deployment", replicas, json!({}))
    }
}

impl<'a> App<'a> {
    pub fn deploy(&mut self, kind: &str, replicas: usize, changes: Value) {
        let base = json!({"replicas": replicas, "selector": {"matchLabels": {"app": "web"}}, "template": template()});
        let (version, particulars) = match kind {
            "StatefulSet" => ("apps/v1", json!({"serviceName": "web", "podManagementPolicy": "Parallel"})),
            "DaemonSet" => {
                ("apps/v1", json!({"replicas": null, "template": {"spec": {"nodeSelector": {"role": "pool"}}}}))
            }
            "ReplicationController" => ("v1", json!({"selector": null})),
            "Job" => (
                "batch/v1",
                json!({"replicas": null, "selector": null, "template": {"spec": {"restartPolicy": "Never"}}}),
            ),
            _ => ("apps/v1", json!({})),
        };
        let metadata = json!({"name": "web", "namespace": self.namespace});
        let object = json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": merged(merged(base, particulars), changes)});
        self.workload = path_of(&object);
        self.api.apply(&object);
    }

    pub fn path(&self, rest: &str) -> String {
        format!("/api/v1/namespaces/{}/{rest}", self.namespace)
    }

    /// Creates a bare pod from the template with `changes` merged in.
    pub fn try_create(&self, changes: Value) -> Reply {
        self.api.post(
            &self.path("pods"),
            merged(merged(template(), json!({"metadata": {"generateName": "bare-"}})), changes),
        )
    }

    pub fn create(&'a self, changes: Value) -> Pod<'a> {
        let pod = self.handle(&self.try_create(changes).ok());
        wait_until("the new pod is seen", || {
            self.world.kubelet.with(&self.namespace, |namespace| namespace.pods.contains_key(&pod.uid))
        });
        pod
    }

    pub fn run(&'a self, changes: Value) -> Pod<'a> {
        let pod = self.create(changes);
        wait_until("the new pod is Ready", || pod.is_ready());
        pod
    }

    fn handle(&'a self, pod: &Value) -> Pod<'a> {
        Pod {
            app: self,
            uid: text(&pod["metadata"]["uid"]).into(),
            name: text(&pod["metadata"]["name"]).into(),
            path: pod_path(pod),
        }
    }

    /// Every pod that there has been.
    pub fn histories(&self) -> Vec<History> {
        self.world.kubelet.with(&self.namespace, |namespace| namespace.pods.values().cloned().collect())
    }

    /// The pods that are not terminating, by name.
    pub fn pods(&'a self) -> Vec<Pod<'a>> {
        let mut pods: Vec<_> = self
            .histories()
            .iter()
            .filter(|history| history.deleted.is_none())
            .map(|history| self.handle(&history.pod))
            .collect();
        pods.sort_by(|a, b| a.name.cmp(&b.name));
        pods
    }

    pub fn first(&'a self) -> Pod<'a> {
        self.pods().remove(0)
    }

    /// Waits until exactly this many pods exist, all Ready and unmarked.
    #[track_caller]
    pub fn settle(&self, replicas: usize) {
        wait_until(&format!("{} settles at {replicas} pods", self.namespace), || {
            let histories = self.histories();
            let mut pods = histories.iter().filter(|history| !history.gone).map(|history| &history.pod);
            pods.clone().count() == replicas && pods.all(|pod| is_ready(pod) && condition(pod, REQUESTED).is_null())
        });
    }

    pub fn count_from_here(&self) {
        self.world.kubelet.with(&self.namespace, |namespace| {
            (namespace.fewest_ready, namespace.max_active_count) = (namespace.ready, namespace.active_count);
        });
    }

    pub fn fewest_ready(&self) -> usize {
        self.world.kubelet.with(&self.namespace, |namespace| namespace.fewest_ready)
    }

    /// The most pods that were not terminating at one time.
    pub fn get_max_active_count(&self) -> usize {
        self.world.kubelet.with(&self.namespace, |namespace| namespace.max_active_count)
    }

    pub fn count_deleted(&self) -> usize {
        self.histories().iter().filter(|history| history.deleted.is_some()).count()
    }

    /// How many of the pods that are not terminating match `predicate`, as the API server has them now.
    pub fn count_pods(&self, predicate: impl Fn(&Value) -> bool) -> usize {
        let list = self.api.get(&self.path("pods")).ok();
        items(&list["items"]).iter().filter(|pod| !is_terminating(pod) && predicate(pod)).count()
    }

    pub fn count_in_phase(&self, phase: &str) -> usize {
        self.count_pods(|pod| condition(pod, REQUESTED)["reason"] == phase)
    }

    pub fn count_detached(&self) -> usize {
        self.count_pods(|pod| items(&pod["metadata"]["ownerReferences"]).iter().any(|it| it["kind"] == "Deployment"))
    }

    /// Creation timestamps are whole seconds. Pods created after this returns are younger than all existing ones.
    pub fn wait_for_next_second(&self) {
        let start = chrono::Utc::now().timestamp();
        wait_until("the next second starts", || chrono::Utc::now().timestamp() > start);
    }

    /// Waits until the workload's controller has acted on its current spec.
    #[track_caller]
    pub fn wait_for_observed_generation(&self) {
        wait_until("the workload's generation is observed", || {
            let workload = self.api.get(&self.workload).ok();
            workload["status"]["observedGeneration"] == workload["metadata"]["generation"]
        });
    }

    pub fn pods_ever(&self) -> usize {
        self.histories().len()
    }

    /// Asserts that pods were deleted, each with a preStop sleep of the whole drain delay and with no [`HOLD`] left.
    #[track_caller]
    pub fn assert_deleted_gracefully(&self) {
        let deleted: Vec<_> = self.histories().into_iter().filter(|history| history.deleted.is_some()).collect();
        assert!(!deleted.is_empty(), "no pod was deleted");
        for History { pod, .. } in deleted {
            let (metadata, hook) = (&pod["metadata"], &pod["spec"]["containers"][0]["lifecycle"]["preStop"]);
            assert!(hook["sleep"]["seconds"].as_f64() >= Some(DRAIN_DELAY), "{} had the hook {hook}", metadata["name"]);
            assert!(metadata["annotations"][HOLD].is_null(), "{} was deleted with its hold", metadata["name"]);
        }
    }

    pub fn set_fate(&self, fate: Fate) {
        self.world.kubelet.set_fate(&self.namespace, fate);
    }

    pub fn scale(&self, replicas: usize) {
        self.api.patch(&format!("{}/scale", self.workload), json!({"spec": {"replicas": replicas}}));
    }

    /// Changes the pod template. `None` changes it back.
    pub fn roll(&self, revision: Option<&str>) {
        self.api.patch(&self.workload, json!({"spec": annotated(json!({"revision": revision}))}));
    }

    pub fn replica_sets(&self) -> Vec<String> {
        let path = format!("/apis/apps/v1/namespaces/{}/replicasets", self.namespace);
        items(&self.api.get(&path).ok()["items"])
            .iter()
            .map(|set| format!("{path}/{}", text(&set["metadata"]["name"])))
            .collect()
    }

    /// Adds a disruption budget, waits for its status, and returns its path.
    pub fn budget(&self, name: &str, spec: Value) -> String {
        let spec = merged(json!({"selector": {"matchLabels": {"app": "web"}}}), spec);
        let budget = json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": name, "namespace": self.namespace}, "spec": spec});
        let generation = self.api.apply(&budget)["metadata"]["generation"].clone();
        wait_until("the budget has a status", || {
            self.api.get(&path_of(&budget)).body["status"]["observedGeneration"] == generation
        });
        self.world.wait_for_watches();
        path_of(&budget)
    }

    /// Waits until the budget at `budget_path` allows `disruption_count` disruptions, and the replicas were told.
    #[track_caller]
    pub fn wait_for_allowed_disruptions(&self, budget_path: &str, disruption_count: usize) {
        wait_until(&format!("the budget allows {disruption_count} disruptions"), || {
            self.api.get(budget_path).ok()["status"]["disruptionsAllowed"] == disruption_count
        });
        self.world.wait_for_watches();
    }

    /// gracedelete's calls in this namespace so far.
    pub fn calls(&self) -> Vec<Call> {
        let inside = format!("/namespaces/{}/", self.namespace);
        self.world.proxy.calls().into_iter().filter(|call| call.path.contains(&inside)).collect()
    }

    /// Those of [`App::calls`] that read or write a pod. The creation of a pod can cause reads of other objects.
    pub fn list_pod_calls(&self) -> Vec<Call> {
        self.calls().into_iter().filter(Call::is_on_pods).collect()
    }

    /// Puts a Service in front of the workload, or changes it. `changes` is merged into its spec.
    pub fn expose(&self, changes: Value) {
        let spec = merged(json!({"selector": {"app": "web"}, "ports": [{"port": 80}]}), changes);
        let metadata = json!({"name": "web", "namespace": self.namespace});
        self.api.apply(&json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}));
        // A pod gets its sleep only if the webhook knows of the Service.
        self.world.wait_for_watches();
    }

    /// The pods that the namespace's Services send traffic to.
    pub fn endpoints(&self) -> Vec<String> {
        let slices =
            self.api.get(&format!("/apis/discovery.k8s.io/v1/namespaces/{}/endpointslices", self.namespace)).ok();
        let endpoints = items(&slices["items"]).iter().flat_map(|slice| items(&slice["endpoints"]));
        endpoints
            .filter(|one| one["conditions"]["ready"] == true)
            .map(|one| text(&one["targetRef"]["name"]).into())
            .collect()
    }

    /// gracedelete's Events, each as `TYPE REASON KIND: MESSAGE`.
    pub fn events(&self) -> Vec<String> {
        let events = self.api.get(&self.path("events")).ok();
        let ours = items(&events["items"]).iter().filter(|event| event["source"]["component"] == "gracedelete");
        let line = |event: &Value| {
            let [severity, reason, message] = ["type", "reason", "message"].map(|field| text(&event[field]));
            format!("{severity} {reason} {}: {message}", text(&event["involvedObject"]["kind"]))
        };
        ours.map(line).collect()
    }

    #[track_caller]
    pub fn await_event(&self, words: &[&str]) {
        wait_until(&format!("an Event says {words:?}"), || {
            self.events().iter().any(|line| words.iter().all(|word| line.contains(word)))
        });
    }

    pub fn set_opt_in(&self, value: Option<&str>) {
        let labels = json!({"metadata": {"labels": {"gracedelete.io/enabled": value}}});
        self.api.patch(&format!("/api/v1/namespaces/{}", self.namespace), labels);
    }

    pub fn event_reasons(&self) -> Vec<String> {
        items(&self.api.get(&self.path("events")).ok()["items"])
            .iter()
            .map(|event| text(&event["reason"]).to_owned())
            .collect()
    }
}

impl Drop for App<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs = self.world.logs();
            let is_general_warning = |line: &str| line.contains("WARN") && !line.contains("namespace=");
            let mut lines: Vec<_> =
                logs.lines().filter(|line| line.contains(&self.namespace) || is_general_warning(line)).collect();
            // Each replica has a log of its own, and each line starts with its time.
            lines.sort();
            lines[lines.len().saturating_sub(30)..].iter().for_each(|line| eprintln!("{line}"));
        }
    }
}
