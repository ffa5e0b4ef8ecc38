//! Single reads for the terminal commands, whose user may have rights in one namespace only.

use k8s_openapi::api::apps::v1::Deployment;
use kube::core::params::ListParams;
use serde_json::value::RawValue;

use super::{
    Cluster, NAME, Result,
    objects::{Kind, Object},
};
use crate::model::pod::OwnerKind;

impl Cluster {
    /// A Node or a Namespace. Who may not list the namespaces can often still get their own.
    pub async fn object(&self, kind: Kind, name: &str) -> Result<Option<Object>> {
        let json: Option<Box<RawValue>> = self.get(kind.collection(None), name).await?;
        Ok(json.map(|json| kind.read(json.get())).transpose()?)
    }

    /// The namespace of gracedelete's Deployment, and the environment variables that it spells out for the webhook.
    pub async fn installed_variables(
        &self,
        namespace: Option<&str>,
    ) -> Result<Option<(String, Vec<(String, String)>)>> {
        let filter = ListParams::default()
            .labels(&format!("app.kubernetes.io/name={NAME}"))
            .fields(&format!("metadata.name={NAME}"));
        let mut found = Vec::new();
        let each = |json: &str| serde_json::from_str::<Deployment>(json).map(|deployment| found.push(deployment));
        self.list(&Kind::Workload(OwnerKind::Deployment).collection(namespace), &filter, each).await?;
        Ok(found.into_iter().find_map(|Deployment { metadata, spec, .. }| {
            let webhook = spec?.template.spec?.containers.into_iter().find(|container| container.name == "webhook")?;
            // The kubelet reads $$ as $.
            let variables = webhook.env?.into_iter().filter_map(|it| Some((it.name, it.value?.replace("$$", "$"))));
            Some((metadata.namespace?, variables.collect()))
        }))
    }
}
