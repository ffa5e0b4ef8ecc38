//! The settings that are in force in a cluster, as far as the user may read them.

use chrono::TimeDelta;
use serde::{Serialize, Serializer};
use serde_json::json;

use super::flags::{Mode, Service};
use crate::{
    cluster::{self, Cluster, NAME},
    config::settings::Settings,
};

pub struct InstalledSettings {
    pub source: Source,
    pub policy: Settings,
    pub mode: Mode,
}

#[derive(Serialize)]
#[serde(tag = "source", rename_all = "lowercase")]
pub enum Source {
    Installed { namespace: String },
    Defaults { why: String },
}

impl InstalledSettings {
    /// `namespace` is the install's, if that is known. Without the right to read it, the defaults stand in.
    pub async fn read(cluster: &Cluster, namespace: Option<&str>) -> cluster::Result<Self> {
        let mut found = cluster.installed_variables(Some(namespace.unwrap_or(NAME))).await;
        if namespace.is_none() && !matches!(found, Ok(Some(_))) {
            found = cluster.installed_variables(None).await;
        }
        let installed = match found {
            Ok(Some((namespace, variables))) => Service::from_variables(&variables)
                .map(|service| (Source::Installed { namespace }, service))
                .map_err(|_| "this version cannot read the installed settings"),
            Ok(None) => Err("gracedelete's Deployment was not found"),
            Err(error) if error.is_unauthorized() => Err("reading gracedelete's Deployment is forbidden"),
            Err(error) => return Err(error),
        };
        Ok(match installed {
            Ok((source, service)) => Self { source, policy: service.policy(), mode: service.mode },
            Err(reason) => Self::assume_defaults(reason),
        })
    }

    pub fn assume_defaults(reason: &str) -> Self {
        // The chart always names an image for the sidecar.
        let service = Service { sidecar: Some(Default::default()), ..Service::defaults() };
        Self { source: Source::Defaults { why: reason.into() }, policy: service.policy(), mode: service.mode }
    }

    /// By their names in the chart.
    fn list_values(&self) -> [(&'static str, String); 7] {
        let length = |length: TimeDelta| format!("{}s", length.as_seconds_f64());
        [
            ("drainBy", self.policy.drain_by.to_string()),
            ("drainDelay", length(self.policy.drain_delay)),
            ("replaceFirst", self.policy.replace_first.to_string()),
            ("addStartupProbe", self.policy.add_startup_probe.to_string()),
            ("deadline", length(self.policy.deadline)),
            ("maxDeadline", length(self.policy.max_deadline)),
            ("interval", length(self.policy.interval)),
        ]
    }

    pub fn describe_values(&self) -> String {
        self.list_values().map(|(name, value)| format!("{name} {value}")).join(", ")
    }
}

impl Serialize for InstalledSettings {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut settings = json!(self.source);
        self.list_values().into_iter().for_each(|(name, value)| settings[name] = value.into());
        settings.serialize(serializer)
    }
}
