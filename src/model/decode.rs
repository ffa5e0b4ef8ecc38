//! Decodes a [`Pod`] from the API's JSON in one pass. Fields that are only inspected are borrowed.

mod bounded_list;
mod container;
mod status;

use std::{fmt, sync::Arc};

use chrono::DateTime;
use serde::{
    Deserialize, Deserializer,
    de::{IgnoredAny, MapAccess, Visitor},
};

use self::{bounded_list::BoundedList, container::Container, status::Status};
use super::{
    Time, keys,
    labels::{Labels, Text},
    namespace::Namespace,
    pod::{self, Gate, Owner, OwnerKind, Pod},
    resources::{PodResources, ResourceRequirements},
};

const GKE_SPOT_LABELS: [&str; 2] = ["cloud.google.com/gke-spot", "cloud.google.com/gke-preemptible"];

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Object<'a> {
    metadata: Metadata<'a>,
    spec: Spec<'a>,
    status: Status<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Metadata<'a> {
    namespace: Text<'a>,
    name: Text<'a>,
    uid: Text<'a>,
    resource_version: Text<'a>,
    generate_name: String,
    creation_timestamp: Option<Text<'a>>,
    deletion_timestamp: Option<Text<'a>>,
    deletion_grace_period_seconds: i64,
    labels: Labels,
    annotations: Annotations,
    finalizers: BoundedList<Text<'a>, 65_536>,
    owner_references: BoundedList<OwnerReference<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct OwnerReference<'a> {
    api_version: Text<'a>,
    kind: Text<'a>,
    name: Text<'a>,
    uid: Text<'a>,
    controller: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Spec<'a> {
    node_name: Text<'a>,
    host_network: bool,
    restart_policy: Text<'a>,
    termination_grace_period_seconds: Option<i64>,
    readiness_gates: BoundedList<ReadinessGate<'a>, 65_536>,
    containers: Option<BoundedList<Container<'a>>>,
    init_containers: BoundedList<Container<'a>>,
    volumes: BoundedList<Volume<'a>>,
    os: PodOs<'a>,
    node_selector: Labels,
    tolerations: BoundedList<Requirement<'a>>,
    affinity: Affinity<'a>,
    resources: ResourceRequirements,
    security_context: SecurityContext,
}

/// A pod's or a container's.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SecurityContext {
    seccomp_profile: Option<IgnoredAny>,
    run_as_user: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct PodOs<'a> {
    name: Text<'a>,
}

/// A toleration, or an expression of a node selector.
#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Requirement<'a> {
    key: Text<'a>,
    operator: Text<'a>,
}

/// Each level of a required node affinity has one field of interest, so one type reads them all.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Affinity<'a> {
    #[serde(alias = "requiredDuringSchedulingIgnoredDuringExecution")]
    node_affinity: Option<Box<Affinity<'a>>>,
    node_selector_terms: BoundedList<Affinity<'a>, 32>,
    match_expressions: BoundedList<Requirement<'a>, 32>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct ReadinessGate<'a> {
    condition_type: Text<'a>,
}

/// A volume has one source, so the aliases never clash.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Volume<'a> {
    name: Text<'a>,
    /// A source that is read-only, or that each pod has a copy of.
    #[serde(
        rename = "configMap",
        alias = "secret",
        alias = "projected",
        alias = "downwardAPI",
        alias = "emptyDir",
        alias = "ephemeral",
        alias = "image"
    )]
    private_source: Option<IgnoredAny>,
    host_path: Option<IgnoredAny>,
}

impl Volume<'_> {
    /// Whether a second copy of the pod could write to the same data.
    fn is_shared_state<'a>(&self, mut containers: impl Iterator<Item = &'a Container<'a>>) -> bool {
        match (self.private_source, self.host_path) {
            (Some(_), _) => false,
            (None, Some(_)) => containers.any(|container| container.mounts_writable(&self.name.0)),
            (None, None) => true,
        }
    }
}

/// Annotations can be 256 kB, so only those that the rules read are copied.
#[derive(Default)]
struct Annotations {
    is_present: bool,
    retained: Vec<(String, String)>,
    holds: Vec<String>,
}

impl<'de> Deserialize<'de> for Annotations {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Annotations {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a map of annotations")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        let foreign_keys = [
            keys::KUSIONSTACK_TIMESTAMP,
            keys::DELETION_COST,
            keys::MIRROR,
            keys::DO_NOT_DISRUPT,
            keys::ISTIO_SKIP_PORTS,
            keys::ISTIO_REWRITE_PROBES,
        ];
        while let Some(Text(key)) = map.next_key()? {
            self.is_present = true;
            if has_prefix(&key, keys::PREFIX) || foreign_keys.contains(&&*key) {
                self.retained.push((key.into(), map.next_value()?));
            } else {
                self.holds.extend(has_prefix(&key, keys::HOLD_PREFIX).then(|| key.into()));
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(self)
    }
}

/// Kubernetes accepts an annotation's prefix in any letter case.
fn has_prefix(key: &str, prefix: &str) -> bool {
    key.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix))
}

fn parse_time(text: Option<&Text>) -> Option<Time> {
    Some(DateTime::parse_from_rfc3339(&text?.0).ok()?.to_utc())
}

impl<'de> Deserialize<'de> for Pod {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Object { metadata, spec, status } = Object::deserialize(deserializer)?;
        Ok(Pod {
            name: metadata.name.0.as_ref().into(),
            uid: metadata.uid.0.as_ref().into(),
            version: metadata.resource_version.0.parse().unwrap_or(0),
            created: parse_time(metadata.creation_timestamp.as_ref()).unwrap_or_default(),
            start_time: parse_time(status.start_time.as_ref()),
            terminating: metadata.deletion_timestamp.as_ref().map(|text| parse_time(Some(text)).unwrap_or_default()),
            deletion_grace_seconds: metadata.deletion_grace_period_seconds.try_into().unwrap_or(0),
            node: spec.node_name.0.as_ref().into(),
            labels: metadata.labels.clone(),
            phase: status.get_phase(),
            ready: status.get_condition("Ready"),
            gate: status.get_condition(keys::SERVING),
            startup_failure: status.get_startup_failure().map(Box::new),
            crashed: status.is_crashed(spec.runs_to_completion()),
            taint_evicted: status.is_taint_evicted(),
            record: status.get_record(&metadata.uid.0),
            sidecar_message: status.get_sidecar_message().map(Box::from),
            spec: Arc::new(spec.into_model(metadata)),
        })
    }
}

impl<'de> Deserialize<'de> for Namespace {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Metadata { name, labels, annotations, .. } = Object::deserialize(deserializer)?.metadata;
        let annotations = annotations.retained.into_iter().filter(|(key, _)| has_prefix(key, keys::PREFIX)).collect();
        Ok(Self { name: name.0.into(), labels, annotations })
    }
}

impl Spec<'_> {
    fn runs_to_completion(&self) -> bool {
        matches!(&*self.restart_policy.0, "Never" | "OnFailure")
    }

    fn into_model(self, metadata: Metadata) -> pod::Spec {
        let runs_to_completion = self.runs_to_completion();
        let Annotations { is_present, retained, mut holds } = metadata.annotations;
        let is_hold =
            |name: &str| has_prefix(name, keys::HOLD_PREFIX) || name.starts_with(keys::KUSIONSTACK_HOLD_PREFIX);
        holds.extend(metadata.finalizers.0.into_iter().filter(|name| is_hold(&name.0)).map(|name| name.0.into()));
        let owners = metadata.owner_references.0;
        let (containers, init_containers) = (self.containers.unwrap_or_default().0, self.init_containers.0);
        let has_host_port = containers.iter().chain(&init_containers).any(Container::has_host_port);
        let has_shared_state =
            self.volumes.0.iter().any(|volume| volume.is_shared_state(containers.iter().chain(&init_containers)));
        let sidecar = init_containers.iter().find(|container| container.name == keys::SIDECAR);
        let container_resources = containers.iter().map(|container| (&container.resources, true));
        let init_resources =
            init_containers.iter().map(|container| (&container.resources, container.is_native_sidecar()));
        pod::Spec {
            resources: PodResources::new(self.resources, container_resources.chain(init_resources)),
            has_seccomp_profile: self.security_context.seccomp_profile.is_some()
                || containers.iter().any(Container::has_seccomp_profile),
            runs_as_root: self.security_context.run_as_user == Some(0),
            namespace: metadata.namespace.0.into(),
            generate_name: metadata.generate_name,
            owner: owners.iter().find(|owner| owner.controller).map(OwnerReference::to_model),
            owner_index: owners.iter().position(|owner| owner.controller).unwrap_or(0),
            other_owners: owners.iter().filter(|owner| !owner.controller).map(OwnerReference::to_model).collect(),
            annotations: retained,
            has_annotations: is_present,
            holds,
            gates: self.readiness_gates.0.iter().map(ReadinessGate::to_model).collect(),
            sidecar_path: sidecar.and_then(|sidecar| Some(sidecar.args.0.get(1)?.0.strip_prefix("--path=")?.into())),
            containers: containers.into_iter().map(Container::into_model).collect(),
            init_containers: init_containers.into_iter().map(Container::into_model).collect(),
            grace_seconds: self.termination_grace_period_seconds,
            runs_to_completion,
            host_network: self.host_network,
            exclusive: self.host_network || has_host_port || has_shared_state,
            windows: self.os.name.0 == "windows" || self.node_selector.get("kubernetes.io/os") == Some("windows"),
            gke_spot: GKE_SPOT_LABELS.iter().any(|key| self.node_selector.get(key) == Some("true"))
                || self.tolerations.0.iter().any(Requirement::is_gke_spot)
                || self.affinity.selects_gke_spot(),
        }
    }
}

impl Requirement<'_> {
    fn is_gke_spot(&self) -> bool {
        GKE_SPOT_LABELS.contains(&&*self.key.0) && !matches!(&*self.operator.0, "NotIn" | "DoesNotExist")
    }
}

impl Affinity<'_> {
    fn selects_gke_spot(&self) -> bool {
        let mut inner = self.node_affinity.as_deref().into_iter().chain(&self.node_selector_terms.0);
        self.match_expressions.0.iter().any(Requirement::is_gke_spot) || inner.any(Self::selects_gke_spot)
    }
}

impl OwnerReference<'_> {
    fn to_model(&self) -> Owner {
        let kind = OwnerKind::parse(&self.api_version.0, &self.kind.0);
        Owner { kind, name: self.name.0.as_ref().into(), uid: self.uid.0.as_ref().into() }
    }
}

impl ReadinessGate<'_> {
    fn to_model(&self) -> Gate {
        match &*self.condition_type.0 {
            keys::SERVING => Gate::Ours,
            keys::KUSIONSTACK_GATE => Gate::KusionStack,
            _ => Gate::Other,
        }
    }
}
