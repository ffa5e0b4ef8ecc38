//! A control plane with the chart installed in it.

use std::{
    path::PathBuf,
    process::{Command, Output},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use serde_json::{Value, json};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{
    RUNTIME,
    api::{Api, text},
    barrier::Canary,
    chart::{self, NAMESPACE},
    kubelet::Kubelet,
    plane::{self, Plane},
    proxy::Proxy,
    replica::{Replica, Service},
    wait_until,
};

pub const SECRET: &str = "/api/v1/namespaces/gracedelete/secrets/gracedelete";
pub const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/gracedelete/leases/gracedelete";
pub const VALIDATING: &str = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/gracedelete";
pub const MUTATING: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/gracedelete";

/// The user that gracedelete's replicas call as.
pub const OWN_USER: &str = "system:serviceaccount:gracedelete:gracedelete";
/// How many deletes of pods with a hold, a deadline of their own or `replace-first: true` one replica keeps open.
const MAX_REFUSABLE_CALLS: usize = 4;

/// The chart values that tests run with, in seconds.
pub const INTERVAL: f64 = 1.0;
pub const DRAIN_DELAY: f64 = 3.0;

#[derive(Default)]
pub struct Setup {
    /// Merged into the tests' own values.
    pub values: Value,
    /// Calls go straight to the API server, and not through the proxy.
    pub direct: bool,
    pub shared_user: bool,
    pub env: Vec<(String, String)>,
}

pub struct World {
    pub api: Api,
    pub proxy: Arc<Proxy>,
    pub kubelet: Kubelet,
    pub service: Service,
    replicas: Mutex<Vec<Replica>>,
    manifests: Mutex<Vec<Value>>,
    started: AtomicUsize,
    /// The pod that [`World::wait_for_controller`] creates on its first call.
    pub(super) canary: Mutex<Option<Canary>>,
    open_call_permits: Semaphore,
    setup: Setup,
    pub plane: Plane,
}

/// An example gets no path to the binary, so it is the binary when called with arguments.
fn binary() -> PathBuf {
    option_env!("CARGO_BIN_EXE_gracedelete").map_or_else(|| std::env::current_exe().unwrap(), PathBuf::from)
}

impl World {
    pub fn start(setup: Setup) -> Self {
        let world = Self::without_replicas(setup);
        world.start_replicas();
        world
    }

    pub fn without_replicas(setup: Setup) -> Self {
        let world = Self::without_chart(setup);
        world.install(json!({}));
        world
    }

    /// Only the namespace is there. Replicas and hooks can run once the test has installed the chart.
    pub fn without_chart(setup: Setup) -> Self {
        let plane = Plane::start(setup.shared_user);
        let api = plane.api.clone();
        let labels = json!({"pod-security.kubernetes.io/enforce": "restricted", "pod-security.kubernetes.io/warn": "restricted"});
        api.post("/api/v1/namespaces", json!({"metadata": {"name": NAMESPACE, "labels": labels}})).ok();
        let (kubelet, service) = (Kubelet::start(&api), Service::start());
        let (proxy, replicas, manifests, started, canary) = Default::default();
        let open_call_permits = Semaphore::new(MAX_REFUSABLE_CALLS);
        let world = Self {
            api,
            proxy,
            kubelet,
            service,
            replicas,
            manifests,
            started,
            canary,
            open_call_permits,
            setup,
            plane,
        };
        *world.manifests.lock() = world.render(json!({}));
        world
    }

    pub fn render(&self, changes: Value) -> Vec<Value> {
        chart::render(&self.values(changes))
    }

    pub fn values(&self, changes: Value) -> Value {
        let mut values = json!({
            "interval": format!("{INTERVAL}s"), "drainDelay": format!("{DRAIN_DELAY}s"), "deadline": "60s", "resyncPeriod": "2s",
            "shutdownDelay": "1s", "logLevel": "debug", "ports": {"service": self.service.port},
        });
        [&self.setup.values, &changes]
            .into_iter()
            .filter(|more| more.is_object())
            .for_each(|more| json_patch::merge(&mut values, more));
        values
    }

    /// Applies the chart, all but its pods. The Service becomes a name for loopback.
    pub fn install(&self, changes: Value) {
        let manifests = self.render(changes);
        for mut object in manifests.iter().cloned() {
            match text(&object["kind"]) {
                "Deployment" | "Job" | "Pod" => continue,
                "Service" => object["spec"] = json!({"type": "ExternalName", "externalName": "localhost"}),
                _ => {}
            }
            self.api.apply(&object);
        }
        *self.manifests.lock() = manifests;
    }

    /// Defines a custom resource that takes any content and, like a workload, has a scale.
    pub fn define(&self, group: &str, version: &str, kind: &str) {
        let plural = format!("{}s", kind.to_lowercase());
        let version = json!({
            "name": version, "served": true, "storage": true,
            "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
            "subresources": {"scale": {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}},
        });
        self.api.apply(&json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": format!("{plural}.{group}")},
            "spec": {"group": group, "scope": "Namespaced", "names": {"plural": plural, "kind": kind}, "versions": [version]},
        }));
        wait_until("it is served", || {
            self.api.get(&format!("/apis/{group}/{}/{plural}", text(&version["name"]))).is_ok()
        });
    }

    /// Starts as many replicas as the chart wants, and waits as its startup check does.
    pub fn start_replicas(&self) {
        let wanted =
            chart::find(&self.manifests.lock(), "Deployment", "gracedelete")["spec"]["replicas"].as_u64().unwrap();
        (0..wanted).for_each(|_| self.add_replica());
        self.await_protection();
    }

    pub fn await_protection(&self) {
        let output = self.hook("doctor");
        assert!(output.status.success(), "{}\n{}", String::from_utf8_lossy(&output.stdout), self.logs());
        wait_until("every replica sees the leader", || {
            self.replicas.lock().iter().all(|replica| replica.metric(&["lease_live"]) >= 1.0)
        });
    }

    /// Starts one more replica, and adds it to the Service once it is ready.
    pub fn add_replica(&self) {
        let number = self.started.fetch_add(1, Ordering::Relaxed);
        let name = format!("replica-{number}");
        let anonymous = || Api::new(&plane::kubeconfig(&self.plane.scratch, "anonymous", &self.plane.url, ""));
        let url = if self.setup.direct { self.plane.url.clone() } else { self.proxy.listen(number, anonymous()) };
        let kubeconfig = plane::kubeconfig(&self.plane.scratch, &name, &url, &self.token_of("gracedelete"));
        let mut env = vec![("KUBECONFIG".into(), kubeconfig), ("GRACEDELETE_STANDBY".into(), "false".into())];
        env.extend(["HTTPS_PROXY", "https_proxy"].map(|name| (name.into(), String::new())));
        env.extend(self.setup.env.iter().cloned());
        let replica =
            Replica::start(name, &binary(), chart::containers(&self.manifests.lock()), env, &self.plane.scratch.path);
        wait_until("the replica is ready", || replica.is_ready());
        self.service.endpoints.lock().push(replica.port);
        self.replicas.lock().push(replica);
    }

    /// Takes a replica out of the Service. Dropping it kills it.
    pub fn take_replica(&self, index: usize) -> Replica {
        let replica = self.replicas.lock().remove(index);
        self.service.endpoints.lock().retain(|port| *port != replica.port);
        replica
    }

    pub fn kill_replicas(&self) {
        self.service.endpoints.lock().clear();
        self.replicas.lock().clear();
    }

    pub fn replica(&self, index: usize) -> MappedMutexGuard<'_, Replica> {
        MutexGuard::map(self.replicas.lock(), |replicas| &mut replicas[index])
    }

    /// The index of the replica that holds the Lease.
    pub fn leader(&self) -> Option<usize> {
        let holder = self.api.get(LEASE).body["spec"]["holderIdentity"].clone();
        self.replicas.lock().iter().position(|replica| holder == replica.name)
    }

    /// Keeps tests that run concurrently within [`MAX_REFUSABLE_CALLS`]. A further such delete would get 429 at once.
    pub fn reserve_open_calls(&self, call_count: u32) -> SemaphorePermit<'_> {
        RUNTIME.block_on(self.open_call_permits.acquire_many(call_count)).unwrap()
    }

    pub fn metric(&self, parts: &[&str]) -> f64 {
        self.replicas.lock().iter().map(|replica| replica.metric(parts)).sum()
    }

    pub fn logs(&self) -> String {
        (0..self.started.load(Ordering::Relaxed)).map(|number| self.plane.log(&format!("replica-{number}"))).collect()
    }

    pub fn secret(&self, key: &str) -> String {
        String::from_utf8(BASE64_STANDARD.decode(text(&self.api.get(SECRET).body["data"][key])).unwrap()).unwrap()
    }

    fn token_of(&self, account: &str) -> String {
        let path = format!("/api/v1/namespaces/{NAMESPACE}/serviceaccounts/{account}/token");
        text(&self.api.post(&path, json!({"spec": {"expirationSeconds": 36_000}})).ok()["status"]["token"]).into()
    }

    /// The binary, with an administrator's kubeconfig.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(binary());
        command
            .args(args)
            .env("KUBECONFIG", &self.plane.kubeconfig)
            .env_remove("HTTPS_PROXY")
            .env_remove("https_proxy");
        command
    }

    /// Runs a command as an administrator, and returns its exit code and all that it printed.
    pub fn cli(&self, args: &[&str]) -> (i32, String) {
        let Output { status, stdout, stderr } = self.command(args).output().unwrap();
        (status.code().unwrap(), String::from_utf8([stdout, stderr].concat()).unwrap())
    }

    /// Runs one of the chart's hooks, with the hooks' own rights. Its calls are recorded as replica `usize::MAX`.
    pub fn hook(&self, name: &str) -> Output {
        let manifests = self.manifests.lock().clone();
        let hook = manifests.iter().find(|object| object["metadata"]["name"] == format!("gracedelete-{name}")).unwrap();
        let pod = if hook["kind"] == "Job" { &hook["spec"]["template"]["spec"] } else { &hook["spec"] };
        let args: Vec<_> = super::api::items(&pod["containers"][0]["args"]).iter().map(text).collect();
        let anonymous = Api::new(&plane::kubeconfig(&self.plane.scratch, "anonymous-hook", &self.plane.url, ""));
        let url = self.proxy.listen(usize::MAX, anonymous);
        let kubeconfig =
            plane::kubeconfig(&self.plane.scratch, "hook", &url, &self.token_of(text(&pod["serviceAccountName"])));
        self.command(&args).env("KUBECONFIG", kubeconfig).output().unwrap()
    }
}
