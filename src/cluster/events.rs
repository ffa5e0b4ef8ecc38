//! Events on pods and workloads.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use serde_json::{Value, json};

use super::NAME;
use crate::model::{
    Time,
    pod::{Owner, Pod},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
pub enum Severity {
    Normal,
    Warning,
}

/// An Event that is ready to send.
pub struct Event {
    pub namespace: Arc<str>,
    pub object: Value,
}

impl Event {
    /// It is about the pod, or about its `workload`. Its name follows from that, the reason and the
    /// `occasion`, so a new leader repeats no Event.
    pub fn new(
        pod: &Pod,
        workload: Option<&Owner>,
        occasion: impl Hash,
        note: (Severity, &str, &str),
        now: Time,
    ) -> Self {
        let (severity, reason, message) = note;
        let (version, kind, name, uid) = match workload {
            Some(owner) => (owner.kind.api_version(), owner.kind.into(), &*owner.name, &*owner.uid),
            None => ("v1", "Pod", &*pod.name, &*pod.uid),
        };
        let mut hasher = DefaultHasher::new();
        (uid, occasion, reason).hash(&mut hasher);
        let object = json!({
            "metadata": {"name": format!("{NAME}.{:016x}", hasher.finish())},
            "involvedObject": {"apiVersion": version, "kind": kind, "namespace": pod.namespace(), "name": name, "uid": uid},
            "type": <&str>::from(severity), "reason": reason, "message": message, "source": {"component": NAME},
            "count": 1, "firstTimestamp": now, "lastTimestamp": now,
        });
        Self { namespace: pod.spec.namespace.clone(), object }
    }

    pub fn name(&self) -> &str {
        self.object["metadata"]["name"].as_str().unwrap_or_default()
    }
}
