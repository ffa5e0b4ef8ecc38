//! Every call to the API server, each with a deadline.

pub mod api;
pub mod cache;
pub mod changes;
pub mod events;
pub mod follow;
pub mod history;
pub mod install;
pub mod lease;
pub mod limiter;
mod list;
pub mod mirror;
pub mod objects;
pub mod plan_input;
mod pod_context;
mod survey;

use std::{path::Path, time::Duration};

use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
    core::{Request, Status, params::GetParams},
};
use serde::de::DeserializeOwned;

use crate::model::Time;

/// The name of every object that the chart installs. A cluster has room for one install.
pub const NAME: &str = "gracedelete";
/// Lists and watches have deadlines of their own.
const CALL_DEADLINE: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the API server did not answer in time")]
    Timeout,
    #[error("{} ({})", .0.message, .0.code)]
    Api(Box<Status>),
    #[error("cannot reach the API server: {}", root_cause(.0))]
    Transport(kube::Error),
    #[error("pods changed faster than the list could be merged with the watch")]
    Overflow,
    #[error("cannot read the API server's answer: {0}")]
    Unreadable(String),
}

/// The layers above it say only "client error (Connect)".
fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

pub type Result<T> = std::result::Result<T, Error>;

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Api(status),
            other => Self::Transport(other),
        }
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        // serde quotes what it did not expect, and one answer is the Secret.
        Self::Unreadable(format!("{:?} error at column {}", error.classify(), error.column()))
    }
}

impl Error {
    /// The HTTP code, if the API server chose it. An admission rule can deny with any code.
    fn code(&self) -> Option<u16> {
        match self {
            Self::Api(status) if self.denial().is_none() => Some(status.code),
            _ => None,
        }
    }

    pub fn is_not_found(&self) -> bool {
        self.code() == Some(404)
    }

    pub fn is_conflict(&self) -> bool {
        self.code() == Some(409)
    }

    /// Whether the same call could well succeed in a moment.
    pub fn is_transient(&self) -> bool {
        self.denial().is_none() && self.code().is_none_or(|code| code == 429 || code >= 500)
    }

    /// Our credentials or our RBAC are at fault, so no retry will help.
    pub fn is_unauthorized(&self) -> bool {
        matches!(self.code(), Some(401 | 403))
    }

    /// The status, if the call was turned down for what it would do to this one object: by an
    /// admission policy, or as invalid.
    pub fn denial(&self) -> Option<&Status> {
        let Self::Api(status) = self else { return None };
        let by_policy =
            ["denied the request", "ValidatingAdmissionPolicy"].iter().any(|sign| status.message.contains(sign));
        let by_rbac = status.message.contains("is forbidden: User ");
        (by_policy || matches!(status.code, 403 | 422) && !by_rbac).then_some(status)
    }
}

/// A connection to one cluster.
#[derive(Clone)]
pub struct Cluster {
    client: Client,
}

type Built = std::result::Result<hyper::Request<Vec<u8>>, kube::core::request::Error>;

impl Cluster {
    /// Finds the cluster as kubectl does, or as a pod does.
    pub async fn connect(kubeconfig: Option<&Path>, context: Option<String>) -> anyhow::Result<Self> {
        let options = KubeConfigOptions { context, ..Default::default() };
        let mut config = match kubeconfig {
            Some(path) => Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?,
            None if options.context.is_some() => Config::from_kubeconfig(&options).await?,
            None => Config::infer().await.map_err(|error| {
                // Outside a pod, only the kubeconfig's half of the error is of interest.
                let in_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
                let cause = std::error::Error::source(&error).filter(|_| !in_pod).unwrap_or(&error);
                anyhow::anyhow!("no cluster is configured; set KUBECONFIG or pass --kubeconfig: {cause}")
            })?,
        };
        // kube would retry for minutes, long after the review has timed out.
        config.default_retry = false;
        Ok(Self { client: config.try_into()? })
    }

    /// The namespace of the kubeconfig's context.
    pub fn default_namespace(&self) -> &str {
        self.client.default_namespace()
    }

    async fn call<T: DeserializeOwned>(&self, request: Built) -> Result<T> {
        within(self.client.request(request.map_err(kube::Error::BuildRequest)?)).await
    }

    async fn get<T: DeserializeOwned>(&self, collection: Request, name: &str) -> Result<Option<T>> {
        found(self.call(collection.get(name, &GetParams::default())).await)
    }
}

async fn within<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T> {
    Ok(tokio::time::timeout(CALL_DEADLINE, call).await.map_err(|_| Error::Timeout)??)
}

fn found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.is_not_found() => Ok(None),
        other => other.map(Some),
    }
}

/// A collection such as `pods` of `api/v1`, in one namespace or in all.
fn collection(group: &str, namespace: Option<&str>, plural: &str) -> Request {
    Request::new(match namespace {
        Some(namespace) => format!("/{group}/namespaces/{namespace}/{plural}"),
        None => format!("/{group}/{plural}"),
    })
}

fn body(value: &impl serde::Serialize) -> Vec<u8> {
    serde_json::to_vec(value).unwrap_or_default()
}

// k8s-openapi keeps time with jiff, and we do with chrono.
fn to_jiff(time: Time) -> k8s_openapi::jiff::Timestamp {
    k8s_openapi::jiff::Timestamp::from_microsecond(time.timestamp_micros()).unwrap_or_default()
}
