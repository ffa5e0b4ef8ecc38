//! The ConfigMap that stores the history. Only the chart creates it, so that no write can outlive an uninstall.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::core::{Request, params::Patch};
use serde::de::IgnoredAny;
use serde_json::json;

use super::{Cluster, NAME, Result, api::as_us, collection};

const DATA_KEY: &str = "history.json";

pub struct StoredHistory {
    pub resource_version: String,
    /// Empty before the first write.
    pub text: String,
}

fn build_request(namespace: &str) -> Request {
    collection("api/v1", Some(namespace), "configmaps")
}

impl Cluster {
    /// `None` if the ConfigMap does not exist.
    pub async fn read_history(&self, namespace: &str) -> Result<Option<StoredHistory>> {
        let config_map: Option<ConfigMap> = self.get(build_request(namespace), NAME).await?;
        Ok(config_map.map(|ConfigMap { metadata, data, .. }| StoredHistory {
            resource_version: metadata.resource_version.unwrap_or_default(),
            text: data.and_then(|mut data| data.remove(DATA_KEY)).unwrap_or_default(),
        }))
    }

    /// Fails with a conflict unless the ConfigMap still has `history.resource_version`.
    pub async fn write_history(&self, namespace: &str, history: &StoredHistory) -> Result<()> {
        let patch =
            json!({"metadata": {"resourceVersion": history.resource_version}, "data": {DATA_KEY: history.text}});
        self.call::<IgnoredAny>(build_request(namespace).patch(NAME, &as_us(), &Patch::Merge(patch))).await.map(drop)
    }
}
