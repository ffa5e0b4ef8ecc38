//! A namespace with one workload behind a Service, and builders for its pods. `drainDelay` is the default of 15 s.

use gracedelete::{
    cli::flags,
    cluster::{
        cache::Cache,
        objects::{Kind, Object},
    },
    config::settings::Settings,
    injection::{
        mutation::mutate_pod,
        protection::{NoDelayReason, Protection},
    },
    model::{
        pod::{OwnerKind, Pod},
        snapshot::NamespaceSnapshot,
    },
};
use serde_json::{Value, json};

pub const RECORD: &str = "gracedelete.io/shutdown-record";
pub const FALLBACK_REASON: &str = "gracedelete.io/fallback-reason";
pub const DRAIN_BY: &str = "gracedelete.io/drain-by";
pub const DRAIN_DELAY: &str = "gracedelete.io/drain-delay";
const NAMESPACE: &str = "shop";

pub struct Fixture {
    /// The kind of the workload. A Deployment's pod is owned through a ReplicaSet.
    pub kind: OwnerKind,
    pub workload_spec: Value,
    /// Each is merged into the spec of a Service that selects the pod and targets port 8080.
    pub services: Vec<Value>,
    pub namespace_annotations: Value,
    pub settings: Settings,
}

pub struct Outcome {
    pub pod: Value,
    pub protection: Option<Protection>,
    pub warnings: Vec<String>,
}

impl Fixture {
    pub fn new(kind: OwnerKind) -> Self {
        let flags = flags::Service {
            sidecar: Some(serde_json::from_value(json!({"image": "gracedelete"})).unwrap()),
            ..flags::Service::defaults()
        };
        Self {
            kind,
            workload_spec: json!({"replicas": 2}),
            services: vec![json!({})],
            namespace_annotations: json!({}),
            settings: flags.policy(),
        }
    }

    pub fn for_deployment() -> Self {
        Self::new(OwnerKind::Deployment)
    }

    pub fn with_workload_spec(self, workload_spec: Value) -> Self {
        Self { workload_spec, ..self }
    }

    pub fn with_services(self, services: &[Value]) -> Self {
        Self { services: services.to_vec(), ..self }
    }

    pub fn with_namespace_annotations(self, namespace_annotations: Value) -> Self {
        Self { namespace_annotations, ..self }
    }

    /// A pod of the workload, as the API server sends it. `spec` is merged into its spec.
    pub fn build_pod(&self, spec: Value) -> Value {
        let owner = build_owner(if self.kind == OwnerKind::Deployment { OwnerKind::ReplicaSet } else { self.kind });
        json!({
            "metadata": {"name": "web-0", "namespace": NAMESPACE, "labels": {"app": "web"}, "ownerReferences": [owner]},
            "spec": merge(json!({"terminationGracePeriodSeconds": 30, "containers": [build_container("web", Value::Null)]}), spec),
        })
    }

    pub fn build_namespace(&self) -> NamespaceSnapshot {
        let cache = Cache::new(&[], |_, _| false);
        let store = |kind: Kind, object: Value| {
            let object: Object = kind.read(&object).unwrap();
            cache.put(object);
        };
        let labels = json!({"gracedelete.io/enabled": "true"});
        store(
            Kind::Namespace,
            json!({"metadata": {"name": NAMESPACE, "labels": labels, "annotations": self.namespace_annotations}}),
        );
        let build_metadata =
            |kind: OwnerKind| json!({"namespace": NAMESPACE, "name": "web", "uid": build_owner(kind)["uid"]});
        store(Kind::Workload(self.kind), json!({"metadata": build_metadata(self.kind), "spec": self.workload_spec}));
        if self.kind == OwnerKind::Deployment {
            let metadata =
                merge(build_metadata(OwnerKind::ReplicaSet), json!({"ownerReferences": [build_owner(self.kind)]}));
            store(Kind::Workload(OwnerKind::ReplicaSet), json!({"metadata": metadata}));
        }
        for (index, changes) in self.services.iter().enumerate() {
            let spec = json!({"selector": {"app": "web"}, "ports": [{"port": 80, "targetPort": 8080}]});
            let metadata = json!({"namespace": NAMESPACE, "name": format!("service-{index}")});
            store(Kind::Service, json!({"metadata": metadata, "spec": merge(spec, changes.clone())}));
        }
        cache.into_view().namespaces.remove(NAMESPACE).unwrap()
    }

    /// Applies the webhook's patch, and asserts that a second invocation changes nothing.
    #[track_caller]
    pub fn mutate(&self, pod: &Value) -> Outcome {
        let namespace = self.build_namespace();
        let invoke = |pod: &Value| mutate_pod(&decode_pod(pod), &namespace, &self.settings, || "secret".into());
        let (mutation, mut mutated) = (invoke(pod), pod.clone());
        json_patch::patch(&mut mutated, &mutation.operations).unwrap();
        assert_eq!(invoke(&mutated).operations, [], "the second invocation changes {mutated}");
        Outcome { pod: mutated, protection: mutation.protection, warnings: mutation.warnings }
    }
}

impl Outcome {
    pub fn get_no_delay_reason(&self) -> Option<NoDelayReason> {
        if let Some(Protection::None(reason)) = &self.protection { Some(reason.clone()) } else { None }
    }

    /// The preStop hook of each container, then of each init container.
    pub fn list_hooks(&self) -> Vec<Value> {
        let containers =
            ["containers", "initContainers"].into_iter().filter_map(|list| self.pod["spec"][list].as_array());
        containers.flatten().map(|container| container["lifecycle"]["preStop"].clone()).collect()
    }

    pub fn get_grace_seconds(&self) -> i64 {
        self.pod["spec"]["terminationGracePeriodSeconds"].as_i64().unwrap()
    }

    pub fn get_annotation(&self, key: &str) -> Option<&str> {
        self.pod["metadata"]["annotations"][key].as_str()
    }
}

pub fn decode_pod(pod: &Value) -> Pod {
    serde_json::from_str(&pod.to_string()).unwrap()
}

pub fn merge(mut base: Value, changes: Value) -> Value {
    json_patch::merge(&mut base, &changes);
    base
}

pub fn annotate(pod: Value, annotations: Value) -> Value {
    merge(pod, json!({"metadata": {"annotations": annotations}}))
}

pub fn build_owner(kind: OwnerKind) -> Value {
    let name: &str = kind.into();
    json!({"apiVersion": kind.api_version(), "kind": name, "name": "web", "uid": format!("uid-{name}"), "controller": true})
}

/// A container with no port. A null `hook` means none.
pub fn build_container(name: &str, hook: Value) -> Value {
    let lifecycle = (!hook.is_null()).then(|| json!({"preStop": hook}));
    merge(json!({"name": name, "image": "example.com/distroless"}), json!({"lifecycle": lifecycle}))
}

/// A container that declares the port which the Service targets.
pub fn build_server(name: &str, hook: Value) -> Value {
    merge(build_container(name, hook), json!({"ports": [{"containerPort": 8080}]}))
}

pub fn to_native_sidecar(container: Value) -> Value {
    merge(container, json!({"restartPolicy": "Always"}))
}

pub fn build_sleep(seconds: i64) -> Value {
    json!({"sleep": {"seconds": seconds}})
}

pub fn build_exec(command: &[&str]) -> Value {
    json!({"exec": {"command": command}})
}

pub fn build_script(script: &str) -> Value {
    build_exec(&["/bin/sh", "-c", script])
}

pub fn build_http_get() -> Value {
    json!({"httpGet": {"path": "/drain", "port": 8080}})
}

/// The `exec` hook `original`, started `offset` seconds later by `shell`.
pub fn build_wrapper(shell: &[&str], offset: i64, original: &Value) -> Value {
    let script = format!("sleep {offset}; exec \"$@\"");
    let original: Vec<_> = original["exec"]["command"].as_array().unwrap().iter().filter_map(Value::as_str).collect();
    build_exec(&[shell, &["-c", &script, "gracedelete"], &original].concat())
}
