//! A plain JSON client for the API server. It never retries.

use std::{collections::HashMap, sync::Arc};

use http_body_util::BodyExt;
use hyper::Request;
use kube::{Client, Config, config::Kubeconfig};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{RUNTIME, app::PROTECTED};

/// The highest resource version for each resource, such as `pods`.
pub type ResourceVersions = HashMap<String, u64>;

#[derive(Clone)]
pub struct Api {
    pub client: Client,
    user: Option<String>,
    observed_versions: Arc<Mutex<ResourceVersions>>,
}

/// The code is 0 if no answer came.
#[derive(Clone, Debug, Default)]
pub struct Reply {
    pub code: u16,
    pub body: Value,
    pub retry_after: Option<u64>,
    pub warnings: Vec<String>,
}

impl Reply {
    pub fn is_ok(&self) -> bool {
        (200..300).contains(&self.code)
    }

    #[track_caller]
    pub fn ok(self) -> Value {
        assert!(self.is_ok(), "{}: {}", self.code, self.body);
        self.body
    }

    pub fn message(&self) -> &str {
        self.body["message"].as_str().unwrap_or_default()
    }
}

impl Api {
    pub fn new(kubeconfig: &str) -> Self {
        let client = RUNTIME.block_on(async {
            let mut config =
                Config::from_custom_kubeconfig(Kubeconfig::read_from(kubeconfig).unwrap(), &Default::default())
                    .await
                    .unwrap();
            (config.default_retry, config.proxy_url) = (false, None);
            Client::try_from(config).unwrap()
        });
        Self { client, user: None, observed_versions: Arc::default() }
    }

    /// Calls under another name, with an administrator's rights.
    pub fn as_user(&self, user: &str) -> Self {
        Self { user: Some(user.into()), ..self.clone() }
    }

    /// Calls as one of Kubernetes' own controllers.
    pub fn as_controller(&self, name: &str) -> Self {
        self.as_user(&format!("system:serviceaccount:kube-system:{name}"))
    }

    pub async fn send(&self, method: &str, path: &str, content_type: &str, body: &Value) -> Reply {
        let mut request = Request::builder().method(method).uri(path).header("content-type", content_type);
        if let Some(user) = &self.user {
            request = request.header("impersonate-user", user).header("impersonate-group", "system:masters");
        }
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        let Ok(response) = self.client.send(request.body(body.into()).unwrap()).await else { return Reply::default() };
        let (head, body) = response.into_parts();
        let header = |name| {
            head.headers.get_all(name).into_iter().map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned())
        };
        let Ok(bytes) = body.collect().await.map(|body| body.to_bytes()) else { return Reply::default() };
        let body =
            serde_json::from_slice(&bytes).unwrap_or_else(|_| json!({"message": String::from_utf8_lossy(&bytes)}));
        self.observe_version(&body);
        Reply {
            code: head.status.as_u16(),
            body,
            retry_after: header("retry-after").next().map(|seconds| seconds.parse().unwrap()),
            warnings: header("warning").collect(),
        }
    }

    /// Skips unprotected pods, which the webhook's watch never receives.
    fn observe_version(&self, object: &Value) {
        let (kind, metadata) = (text(&object["kind"]), &object["metadata"]);
        if let Ok(version) = text(&metadata["resourceVersion"]).parse::<u64>()
            && (kind != "Pod" || metadata["labels"][PROTECTED] == "true")
        {
            let mut versions = self.observed_versions.lock();
            let highest = versions.entry(kind.to_lowercase() + "s").or_default();
            *highest = version.max(*highest);
        }
    }

    /// The versions in the replies that this client and its clones have received.
    pub fn get_observed_versions(&self) -> ResourceVersions {
        self.observed_versions.lock().clone()
    }

    pub fn get(&self, path: &str) -> Reply {
        RUNTIME.block_on(self.send("GET", path, JSON, &Value::Null))
    }

    pub fn post(&self, path: &str, body: Value) -> Reply {
        RUNTIME.block_on(self.send("POST", path, JSON, &body))
    }

    pub fn delete(&self, path: &str) -> Reply {
        self.delete_with(path, Value::Null)
    }

    pub fn delete_with(&self, path: &str, options: Value) -> Reply {
        RUNTIME.block_on(self.send("DELETE", path, JSON, &options))
    }

    pub fn evict(&self, pod: &str) -> Reply {
        self.evict_with(pod, json!({}))
    }

    /// As some drainers do, it leaves the namespace out of the Eviction.
    pub fn evict_with(&self, pod: &str, options: Value) -> Reply {
        let metadata = json!({"name": pod.rsplit('/').next()});
        self.post(
            &format!("{pod}/eviction"),
            json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata, "deleteOptions": options}),
        )
    }

    /// A strategic merge patch that must succeed.
    #[track_caller]
    pub fn patch(&self, path: &str, patch: Value) -> Value {
        self.try_patch(path, patch).ok()
    }

    pub fn try_patch(&self, path: &str, patch: Value) -> Reply {
        RUNTIME.block_on(self.send("PATCH", path, STRATEGIC, &patch))
    }

    /// A JSON merge patch, which replaces lists, that must succeed.
    #[track_caller]
    pub fn overwrite(&self, path: &str, patch: Value) -> Value {
        RUNTIME.block_on(self.send("PATCH", path, "application/merge-patch+json", &patch)).ok()
    }

    /// Applies an object on the server's side, as `manager`.
    pub fn try_apply(&self, object: &Value, manager: &str) -> Reply {
        let path = format!("{}?fieldManager={manager}&fieldValidation=Strict", path_of(object));
        RUNTIME.block_on(self.send("PATCH", &path, "application/apply-patch+yaml", object))
    }

    #[track_caller]
    pub fn apply(&self, object: &Value) -> Value {
        self.try_apply(object, "helm").ok()
    }
}

pub const JSON: &str = "application/json";
pub const STRATEGIC: &str = "application/strategic-merge-patch+json";

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The API path of an object that names its version and kind.
pub fn path_of(object: &Value) -> String {
    let (version, kind, metadata) =
        (text(&object["apiVersion"]), text(&object["kind"]).to_lowercase(), &object["metadata"]);
    let root = if version == "v1" { "api" } else { "apis" };
    let namespace = metadata["namespace"].as_str().map_or(String::new(), |name| format!("/namespaces/{name}"));
    let plural = kind.strip_suffix('y').map_or(format!("{kind}s"), |stem| format!("{stem}ies"));
    format!("/{root}/{version}{namespace}/{plural}/{}", text(&metadata["name"]))
}
