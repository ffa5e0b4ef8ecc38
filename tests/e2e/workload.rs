//! A Deployment of HTTP servers in a namespace of its own.
//!
//! Requests reach a pod through the API server's proxy, as the test process has no route to pods on kind.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use chrono::{DateTime, TimeDelta, Utc};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{
    cluster::{Cluster, get_cluster},
    harness::{
        RUNTIME,
        api::{JSON, Reply, items, text},
        app::merged,
        kubelet::{is_ready, is_terminating, pod_path},
    },
    load::{Load, LoadReport, filter_ready_endpoints},
};

pub const PORT: u16 = 8080;
/// How late the load balancer learns of a change. The rest of the drain delay is the margin for a busy machine.
const BALANCER_LAG: Duration = Duration::from_secs(4);
pub const POLL_INTERVAL: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_mins(4);
/// Keeps a deleted pod, so that its final status can be read.
const FINALIZER: &str = "e2e.gracedelete.io/read-status";

/// A container that serves the files in /tmp and exits at once on SIGTERM.
///
/// `/cgi-bin/touch/NAME` creates the file NAME. `/cgi-bin/await/NAME` creates `awaiting` and answers once NAME exists.
pub fn build_server(name: &str, port: u16) -> Value {
    let script = format!(
        r#"trap 'exit 0' TERM
        mkdir /tmp/cgi-bin && cd /tmp/cgi-bin
        echo '#!/bin/sh
            touch "/tmp$PATH_INFO"; echo' >touch
        echo '#!/bin/sh
            touch /tmp/awaiting; until [ -e "/tmp$PATH_INFO" ]; do sleep 1; done; echo; echo complete' >await
        chmod +x touch await
        httpd -f -p {port} -h /tmp & wait"#
    );
    json!({"name": name, "image": "busybox:1", "command": ["sh", "-c", script]})
}

/// The server behind the Service. It is not Ready, and fails requests, until the test creates its file `ready`.
pub fn build_web_container(changes: Value) -> Value {
    let http_get = json!({"path": "/ready", "port": PORT});
    let probe = json!({"httpGet": http_get, "periodSeconds": 1, "timeoutSeconds": 30});
    let fields = json!({"ports": [{"containerPort": PORT}], "readinessProbe": probe});
    merged(merged(build_server("web", PORT), fields), changes)
}

/// Returns the first `Some`. It polls less often than the harness does, as the cluster needs the CPU.
#[track_caller]
fn wait_for_value<T>(description: &str, mut get_value: impl FnMut() -> Option<T>) -> T {
    let start_time = Instant::now();
    loop {
        if let Some(value) = get_value() {
            return value;
        }
        assert!(start_time.elapsed() < TIMEOUT, "timed out after {TIMEOUT:?} waiting until {description}");
        thread::sleep(POLL_INTERVAL);
    }
}

#[track_caller]
pub fn assert_stays_true(duration: Duration, description: &str, mut check: impl FnMut() -> bool) {
    let start_time = Instant::now();
    while start_time.elapsed() < duration {
        assert!(check(), "false after {:?}: {description}", start_time.elapsed());
        thread::sleep(POLL_INTERVAL);
    }
}

#[track_caller]
pub fn wait_until(description: &str, mut check: impl FnMut() -> bool) {
    wait_for_value(description, || check().then_some(()));
}

pub fn get_name(pod: &Value) -> &str {
    text(&pod["metadata"]["name"])
}

pub fn is_starting(pod: &Value) -> bool {
    pod["status"]["phase"] == "Running" && !is_ready(pod) && !is_terminating(pod)
}

fn parse_time(timestamp: &Value) -> DateTime<Utc> {
    text(timestamp).parse().unwrap_or_else(|error| panic!("{timestamp} is not a time: {error}"))
}

/// The status of a container or a native sidecar.
pub fn get_container_status<'a>(pod: &'a Value, name: &str) -> &'a Value {
    let mut statuses = ["containerStatuses", "initContainerStatuses"].iter().flat_map(|key| items(&pod["status"][key]));
    statuses.find(|status| status["name"] == name).unwrap_or(&Value::Null)
}

#[track_caller]
pub fn assert_no_drops(report: &LoadReport) {
    let LoadReport { sent_count, errors } = report;
    assert!(*sent_count > 0, "no request was sent");
    assert!(errors.is_empty(), "{} of {sent_count} requests were dropped, the first by: {}", errors.len(), errors[0]);
}

pub struct Workload {
    pub cluster: &'static Cluster,
    pub namespace: String,
    finalized_pod_paths: Mutex<Vec<String>>,
}

impl Workload {
    /// Creates the namespace and the Service.
    pub fn create_namespace(is_enabled: bool) -> Self {
        let cluster = get_cluster();
        let labels = json!({"gracedelete.io/enabled": is_enabled.to_string()});
        let namespace = json!({"metadata": {"generateName": "gracedelete-e2e-", "labels": labels}});
        let namespace = get_name(&cluster.api.post("/api/v1/namespaces", namespace).ok()).to_owned();
        let workload = Self { cluster, namespace, finalized_pod_paths: Mutex::default() };
        workload.apply("v1", "Service", json!({"selector": workload.get_labels(), "ports": [{"port": PORT}]}));
        workload
    }

    /// An opted-in workload whose pods are all Ready.
    pub fn start(replica_count: usize, spec_changes: Value) -> Self {
        let workload = Self::create_namespace(true);
        workload.deploy(replica_count, spec_changes);
        workload
    }

    /// Creates the Deployment, with `spec_changes` merged into its spec, and waits until its pods are Ready.
    pub fn deploy(&self, replica_count: usize, spec_changes: Value) {
        let pod_spec = json!({"containers": [build_web_container(json!({}))]});
        let spec = json!({
            "replicas": replica_count, "selector": {"matchLabels": self.get_labels()},
            "template": {"metadata": {"labels": self.get_labels()}, "spec": pod_spec},
        });
        self.apply("apps/v1", "Deployment", merged(spec, spec_changes));
        self.start_pods_until_replaced(replica_count, &[]);
    }

    /// Adds a PodDisruptionBudget, and waits until it has counted every pod.
    pub fn add_budget(&self, spec: Value) {
        self.apply(
            "policy/v1",
            "PodDisruptionBudget",
            merged(spec, json!({"selector": {"matchLabels": self.get_labels()}})),
        );
        let path = format!("/apis/policy/v1/namespaces/{}/poddisruptionbudgets/web", self.namespace);
        wait_until("the budget counts every pod", || {
            self.cluster.api.get(&path).body["status"]["currentHealthy"] == self.list_pods().len()
        });
    }

    /// The value is unique in the cluster, so that `kubectl drain --pod-selector` leaves other tests' pods alone.
    fn get_labels(&self) -> Value {
        json!({"app": self.namespace})
    }

    fn apply(&self, api_version: &str, kind: &str, spec: Value) {
        let metadata = json!({"name": "web", "namespace": self.namespace});
        self.cluster.api.apply(&json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}));
    }

    #[track_caller]
    pub fn run_kubectl(&self, args: &[&str]) -> String {
        self.cluster.run_kubectl(&self.namespace, args).unwrap()
    }

    pub fn list_pods(&self) -> Vec<Value> {
        items(&self.cluster.api.get(&format!("/api/v1/namespaces/{}/pods", self.namespace)).ok()["items"]).to_vec()
    }

    pub fn reload_pod(&self, pod: &Value) -> Value {
        self.cluster.api.get(&pod_path(pod)).ok()
    }

    pub fn get_proxy_path(&self, pod_name: &str, path: &str) -> String {
        format!("/api/v1/namespaces/{}/pods/{pod_name}:{PORT}/proxy/{path}", self.namespace)
    }

    pub fn send_request(&self, pod: &Value, path: &str) -> Reply {
        self.cluster.api.get(&self.get_proxy_path(get_name(pod), path))
    }

    pub fn create_file(&self, pod: &Value, name: &str) -> Reply {
        self.send_request(pod, &format!("cgi-bin/touch/{name}"))
    }

    /// Lets each running pod turn Ready. A server that is not listening yet needs another call.
    pub fn start_pods(&self) {
        for pod in self.list_pods().iter().filter(|pod| is_starting(pod)) {
            self.create_file(pod, "ready");
        }
    }

    /// Starts new pods until there are `replica_count` pods, all Ready and none of them in `old_pods`.
    #[track_caller]
    pub fn start_pods_until_replaced(&self, replica_count: usize, old_pods: &[Value]) {
        let is_old = |pod: &Value| old_pods.iter().any(|old_pod| get_name(old_pod) == get_name(pod));
        wait_until(&format!("{} has {replica_count} new Ready pods and no others", self.namespace), || {
            self.start_pods();
            let pods = self.list_pods();
            pods.len() == replica_count && pods.iter().all(|pod| is_ready(pod) && !is_old(pod))
        });
    }

    /// Deletes the pod but keeps its object. Returns the time of the deletion by the cluster's clock.
    pub fn delete_pod(&self, pod: &Value) -> DateTime<Utc> {
        let path = pod_path(pod);
        self.finalized_pod_paths.lock().push(path.clone());
        self.cluster.api.patch(&path, json!({"metadata": {"finalizers": [FINALIZER]}}));
        let metadata = &self.cluster.api.delete(&path).ok()["metadata"];
        let grace_period = TimeDelta::seconds(metadata["deletionGracePeriodSeconds"].as_i64().unwrap());
        parse_time(&metadata["deletionTimestamp"]) - grace_period
    }

    /// Waits until a container has exited with 0, and returns the time of that exit.
    #[track_caller]
    pub fn wait_for_clean_exit(&self, pod: &Value, container_name: &str) -> DateTime<Utc> {
        let state = wait_for_value(&format!("the container {container_name} of {} exits", get_name(pod)), || {
            let pod = self.reload_pod(pod);
            Some(get_container_status(&pod, container_name)["state"]["terminated"].clone()).filter(Value::is_object)
        });
        assert_eq!(state["exitCode"], 0, "{container_name}: {state}");
        parse_time(&state["finishedAt"])
    }

    /// Runs `action` while a load balancer that lags behind the Service's endpoints sends requests to them.
    pub fn run_under_load(&self, action: impl FnOnce() + Send) -> LoadReport {
        let send_get = async |path: String| {
            let request = self.cluster.api.send("GET", &path, JSON, &Value::Null);
            let reply = tokio::time::timeout(TIMEOUT, request).await.with_context(|| format!("GET {path}"))?;
            ensure!(reply.is_ok(), "GET {path} returned {}: {}", reply.code, reply.message());
            Ok(reply.body)
        };
        let list_backends = async || {
            let slices =
                send_get(format!("/apis/discovery.k8s.io/v1/namespaces/{}/endpointslices", self.namespace)).await?;
            Ok(filter_ready_endpoints(&slices).map(|endpoint| text(&endpoint["targetRef"]["name"]).into()).collect())
        };
        let send_request = async |pod_name: String| send_get(self.get_proxy_path(&pod_name, "ready")).await.map(drop);
        let load = Load {
            list_backends,
            send_request,
            poll_interval: POLL_INTERVAL,
            // Every request passes through the API server, which must stay responsive.
            request_interval: Duration::from_millis(100),
            max_in_flight: 2,
            lag: BALANCER_LAG,
            warm_up_timeout: TIMEOUT,
        };
        thread::scope(|scope| {
            let work = async {
                let (sender, receiver) = tokio::sync::oneshot::channel();
                scope.spawn(move || {
                    action();
                    sender.send(())
                });
                receiver.await.context("the action panicked")?;
                // The last change has yet to reach the load balancer.
                tokio::time::sleep(BALANCER_LAG).await;
                Ok(())
            };
            RUNTIME.block_on(load.run_during(work)).unwrap().1
        })
    }

    fn print_diagnostics(&self) {
        for args in [&["get", "pods", "--output=wide"][..], &["events"]] {
            eprintln!("{}", self.cluster.run_kubectl(&self.namespace, args).unwrap_or_else(|error| error.to_string()));
        }
        let logs = self.cluster.read_logs();
        let mut lines: Vec<_> = logs.lines().filter(|line| line.contains(&self.namespace)).collect();
        // Each line starts with its time.
        lines.sort();
        eprintln!("{}", lines[lines.len().saturating_sub(60)..].join("\n"));
    }
}

impl Drop for Workload {
    fn drop(&mut self) {
        if thread::panicking() {
            self.print_diagnostics();
        }
        for path in self.finalized_pod_paths.lock().iter() {
            self.cluster.api.try_patch(path, json!({"metadata": {"finalizers": null}}));
        }
        self.cluster.api.delete(&format!("/api/v1/namespaces/{}", self.namespace));
    }
}
