//! gracedelete's own objects, and what it asks of the cluster around them.

use std::collections::BTreeMap;

use k8s_openapi::{
    ByteString,
    api::{
        admissionregistration::v1::WebhookClientConfig,
        authorization::v1::{ResourceAttributes, SubjectAccessReview},
        core::v1::Secret,
    },
    apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta},
};
use kube::core::{
    Request,
    params::{DeleteParams, Patch, PatchParams, PostParams},
};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::json;

use super::{Cluster, NAME, Result, api::as_us, body, collection, found};
use crate::model::labels::Selector;

/// A Secret's keys and values.
pub type SecretData = BTreeMap<String, ByteString>;

/// The two webhook configurations. The lower-case name ends the path that each is served at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Stage {
    Mutate,
    Validate,
}

impl Stage {
    pub const BOTH: [Self; 2] = [Self::Mutate, Self::Validate];

    pub fn kind(self) -> &'static str {
        match self {
            Self::Mutate => "MutatingWebhookConfiguration",
            Self::Validate => "ValidatingWebhookConfiguration",
        }
    }

    pub fn path(self, token: &str) -> String {
        format!("/{token}/{self}")
    }

    /// The pod whose dry-run eviction `doctor` sends to this configuration.
    pub fn probe_pod(self) -> &'static str {
        match self {
            Self::Mutate => "gracedelete-probe-mutate",
            Self::Validate => "gracedelete-probe-validate",
        }
    }

    fn collection(self) -> Request {
        collection("apis/admissionregistration.k8s.io/v1", None, &format!("{}s", self.kind().to_lowercase()))
    }
}

/// What the webhook answers a probe with while it protects pods, and while it does not.
pub const PROBE_ACTIVE: &str = "gracedelete is reachable and protects pods";
pub const PROBE_IDLE: &str = "gracedelete is reachable but has no working controller";

/// Either kind of webhook configuration.
#[derive(Clone, Deserialize)]
pub struct Configuration {
    metadata: ObjectMeta,
    #[serde(default)]
    pub webhooks: Vec<Webhook>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Webhook {
    pub name: String,
    pub client_config: WebhookClientConfig,
    #[serde(default)]
    pub namespace_selector: LabelSelector,
}

impl Webhook {
    pub fn path(&self) -> Option<&str> {
        self.client_config.service.as_ref()?.path.as_deref()
    }

    pub fn ca_bundle(&self) -> &[u8] {
        self.client_config.ca_bundle.as_ref().map_or(&[], |bundle| &bundle.0)
    }
}

impl Configuration {
    /// The namespaces whose deletes it sends to us.
    pub fn scope(&self) -> Option<Selector> {
        Selector::new(self.webhooks.iter().find(|hook| hook.name.starts_with("delete."))?.namespace_selector.clone())
    }
}

/// The user that gracedelete calls the API server as.
pub fn service_account(namespace: &str) -> String {
    format!("system:serviceaccount:{namespace}:{NAME}")
}

/// The name that the API server expects on the serving certificate.
pub fn service_host(namespace: &str) -> String {
    format!("{NAME}.{namespace}.svc")
}

fn secrets(namespace: &str) -> Request {
    collection("api/v1", Some(namespace), "secrets")
}

fn data(secret: Option<Secret>) -> SecretData {
    secret.and_then(|secret| secret.data).unwrap_or_default()
}

impl Cluster {
    /// A missing Secret reads as an empty one.
    pub async fn secret(&self, namespace: &str, name: &str) -> Result<SecretData> {
        self.get(secrets(namespace), name).await.map(data)
    }

    pub async fn follow_secret(&self, namespace: &str, name: &str, mut on: impl FnMut(SecretData)) {
        self.follow_one(secrets(namespace), name, |secret| on(data(secret)), drop).await;
    }

    /// A server-side apply, because RBAC can limit that kind of create to one name.
    pub async fn store_secret(&self, namespace: &str, data: &SecretData) -> Result<()> {
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": NAME}, "data": data});
        let request = secrets(namespace).patch(NAME, &PatchParams::apply(NAME).force(), &Patch::Apply(secret));
        self.call::<IgnoredAny>(request).await.map(drop)
    }

    pub async fn configuration(&self, stage: Stage) -> Result<Option<Configuration>> {
        self.get(stage.collection(), NAME).await
    }

    pub async fn follow_configuration(&self, stage: Stage, on: impl FnMut(Option<Configuration>)) {
        self.follow_one(stage.collection(), NAME, on, drop).await;
    }

    /// Sets the CA bundle and the path of each webhook, and leaves all other fields to their owners.
    pub async fn point_webhooks(&self, stage: Stage, seen: &Configuration, ca_bundle: &[u8], path: &str) -> Result<()> {
        let client = json!({"caBundle": ByteString(ca_bundle.into()), "service": {"path": path}});
        let webhooks: Vec<_> =
            seen.webhooks.iter().map(|hook| json!({"name": hook.name, "clientConfig": client})).collect();
        let patch = Patch::Strategic(
            json!({"metadata": {"resourceVersion": seen.metadata.resource_version}, "webhooks": webhooks}),
        );
        self.call::<IgnoredAny>(stage.collection().patch(NAME, &as_us(), &patch)).await.map(drop)
    }

    /// Returns whether there was one.
    pub async fn delete_configuration(&self, stage: Stage) -> Result<bool> {
        Ok(found(self.call::<IgnoredAny>(stage.collection().delete(NAME, &DeleteParams::default())).await)?.is_some())
    }

    /// Whether the service account of the install in `namespace` may do this.
    pub async fn may(&self, namespace: &str, action: &ResourceAttributes) -> Result<bool> {
        let review = json!({"spec": {"user": service_account(namespace), "resourceAttributes": action}});
        let reviews = collection("apis/authorization.k8s.io/v1", None, "subjectaccessreviews");
        let answer: SubjectAccessReview = self.call(reviews.create(&PostParams::default(), body(&review))).await?;
        Ok(answer.status.is_some_and(|status| status.allowed))
    }
}
