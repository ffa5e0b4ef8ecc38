//! A web server that takes 2 s to start and exits at once on SIGTERM, and the things that are done to it.

use std::time::Duration;

use anyhow::{Result, ensure};
use kube::Client;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{Flags, load::filter_ready_endpoints};

pub const PORT: u16 = 8080;
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, PartialEq)]
pub enum Protection {
    None,
    Sleep,
    Gracedelete,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Rollout,
    ScaleDown,
    DeleteAll,
    EvictOnly,
}

impl Action {
    pub const ALL: [Self; 4] = [Self::Rollout, Self::ScaleDown, Self::DeleteAll, Self::EvictOnly];

    pub fn name(self) -> &'static str {
        match self {
            Self::Rollout => "Rolling update of 4",
            Self::ScaleDown => "Scale-down from 4 to 2",
            Self::DeleteAll => "Delete of all 4 pods",
            Self::EvictOnly => "Eviction of a single replica",
        }
    }

    /// Before and after.
    fn replicas(self) -> (usize, usize) {
        match self {
            Self::ScaleDown => (4, 2),
            Self::EvictOnly => (1, 1),
            Self::Rollout | Self::DeleteAll => (4, 4),
        }
    }
}

pub struct Workload {
    client: Client,
    namespace: String,
    protection: Protection,
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

impl Workload {
    /// Creates only the namespace, so that whatever fails later is cleaned up with it.
    pub async fn create(client: Client, protection: Protection) -> Result<Self> {
        let this = Self { client, namespace: format!("gracedelete-traffic-{:08x}", fastrand::u32(..)), protection };
        let labels = json!({"gracedelete.io/enabled": (protection == Protection::Gracedelete).to_string()});
        this.call("POST", "/api/v1/namespaces", json!({"metadata": {"name": this.namespace, "labels": labels}}))
            .await?;
        Ok(this)
    }

    pub async fn remove(&self) -> Result<()> {
        self.call("DELETE", "/api/v1/namespaces/%", json!({})).await.map(drop)
    }

    pub async fn start(&self, action: Action, flags: &Flags) -> Result<()> {
        let script = format!(
            "trap exit TERM; echo >/tmp/index.html; (busybox sleep 2; busybox httpd -f -p {PORT} -h /tmp) & wait"
        );
        let mut container = json!({
            "name": "web", "image": flags.image, "command": ["busybox", "sh", "-c", script],
            "readinessProbe": {"tcpSocket": {"port": PORT}, "periodSeconds": 1},
        });
        if self.protection == Protection::Sleep {
            container["lifecycle"] = json!({"preStop": {"sleep": {"seconds": flags.sleep.num_seconds()}}});
        }
        let (labels, replicas) = (json!({"app": "web"}), action.replicas().0);
        let spec = json!({
            "replicas": replicas, "selector": {"matchLabels": labels}, "strategy": {"rollingUpdate": {"maxUnavailable": 0}},
            "template": {"metadata": {"labels": labels}, "spec": {"containers": [container]}},
        });
        self.call("POST", "/apis/apps/v1/namespaces/%/deployments", json!({"metadata": {"name": "web"}, "spec": spec}))
            .await?;
        let annotations: serde_json::Map<_, _> =
            flags.annotation.iter().map(|(key, value)| (key.clone(), json!(value))).collect();
        let spec = json!({"type": if flags.lag.is_some() { "ClusterIP" } else { "LoadBalancer" }, "selector": labels, "ports": [{"port": PORT}]});
        self.call(
            "POST",
            "/api/v1/namespaces/%/services",
            json!({"metadata": {"name": "web", "annotations": annotations}, "spec": spec}),
        )
        .await?;
        self.settle(replicas, &[]).await
    }

    pub async fn act(&self, action: Action) -> Result<()> {
        let (old, deployment) = (self.pods().await?, "/apis/apps/v1/namespaces/%/deployments/web");
        let names: Vec<_> = items(&old).filter_map(|pod| pod["metadata"]["name"].as_str()).collect();
        match action {
            Action::Rollout => drop(
                self.call(
                    "PATCH",
                    deployment,
                    json!({"spec": {"template": {"metadata": {"annotations": {"v": "2"}}}}}),
                )
                .await?,
            ),
            Action::ScaleDown => {
                drop(self.call("PATCH", deployment, json!({"spec": {"replicas": action.replicas().1}})).await?)
            }
            Action::DeleteAll => {
                for name in &names {
                    self.call("DELETE", &format!("/api/v1/namespaces/%/pods/{name}"), json!({})).await?;
                }
            }
            Action::EvictOnly => {
                let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": names[0]}});
                let (path, start) = (format!("/api/v1/namespaces/%/pods/{}/eviction", names[0]), Instant::now());
                // As often as kubectl drain asks.
                while let Err(error) = self.call("POST", &path, eviction.clone()).await {
                    ensure!(start.elapsed() < WAIT_TIMEOUT, error);
                    sleep(Duration::from_secs(5)).await;
                }
            }
        }
        self.settle(action.replicas().1, if action == Action::ScaleDown { &[] } else { &names }).await
    }

    /// Waits until there are this many pods, all Ready, and none of them one of `gone`.
    async fn settle(&self, replicas: usize, gone: &[&str]) -> Result<()> {
        let start = Instant::now();
        let is_new_and_ready = |pod: &Value| {
            let ready = items(&pod["status"]["conditions"]).any(|it| it["type"] == "Ready" && it["status"] == "True");
            ready && !gone.iter().any(|name| pod["metadata"]["name"] == *name)
        };
        loop {
            let pods = self.pods().await?;
            if items(&pods).count() == replicas && items(&pods).all(is_new_and_ready) {
                return Ok(());
            }
            ensure!(start.elapsed() < WAIT_TIMEOUT, "the pods in {} did not become Ready", self.namespace);
            sleep(Duration::from_millis(250)).await;
        }
    }

    async fn pods(&self) -> Result<Value> {
        Ok(self.call("GET", "/api/v1/namespaces/%/pods", Value::Null).await?["items"].take())
    }

    /// The addresses of the Service's Ready endpoints.
    pub async fn endpoints(&self) -> Result<Vec<String>> {
        let slices = self.call("GET", "/apis/discovery.k8s.io/v1/namespaces/%/endpointslices", Value::Null).await?;
        Ok(filter_ready_endpoints(&slices)
            .filter_map(|endpoint| Some(endpoint["addresses"][0].as_str()?.into()))
            .collect())
    }

    /// The addresses of the Service's load balancer.
    pub async fn balancer(&self) -> Result<Vec<String>> {
        let service = self.call("GET", "/api/v1/namespaces/%/services/web", Value::Null).await?;
        let ingress = items(&service["status"]["loadBalancer"]["ingress"]);
        Ok(ingress.filter_map(|it| Some(it["ip"].as_str().or(it["hostname"].as_str())?.into())).collect())
    }

    /// `%` in the path stands for the namespace.
    async fn call(&self, method: &str, path: &str, body: Value) -> Result<Value> {
        let content_type = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let request = hyper::Request::builder()
            .method(method)
            .uri(path.replace('%', &self.namespace))
            .header("content-type", content_type);
        Ok(self
            .client
            .request(request.body(if body.is_null() { Vec::new() } else { body.to_string().into() })?)
            .await?)
    }
}
