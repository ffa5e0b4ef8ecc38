//! `addStartupProbe`: keeps a pod out of its Service until it listens.

use serde_json::{Value, json};

use super::traffic::{list_serving_containers, list_traffic_services};
use crate::model::{
    container::{Container, Protocol},
    pod::Pod,
    service::{ServicePort, TargetPort},
    snapshot::NamespaceSnapshot,
};

/// How long a container without a liveness probe may take to listen.
const DEFAULT_TIMEOUT_SECONDS: i64 = 600;

/// A TCP startup probe, once a second, for one container.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StartupProbe {
    pub container: String,
    pub port: u16,
    pub timeout_seconds: i64,
}

impl StartupProbe {
    /// The value of the container's `startupProbe`.
    pub fn to_json(&self) -> Value {
        json!({"tcpSocket": {"port": self.port}, "periodSeconds": 1, "failureThreshold": self.timeout_seconds})
    }
}

/// A probe for each serving container that takes TCP traffic and has no readiness or startup probe.
pub fn list_missing_startup_probes(pod: &Pod, namespace: &NamespaceSnapshot) -> Vec<StartupProbe> {
    if pod.spec.runs_to_completion {
        return Vec::new();
    }
    let service_ports = list_traffic_services(pod, namespace).flat_map(|service| &service.ports);
    let mut tcp_ports: Vec<_> = service_ports.filter(|port| port.protocol == Protocol::Tcp).collect();
    tcp_ports.sort_by_key(|port| port.is_metrics);
    let is_declared = |service_port: &ServicePort| {
        pod.spec.list_running_containers().flat_map(|container| &container.ports).any(|port| service_port.targets(port))
    };
    // A container need not declare the port that it listens on, but a Service can then target it only by number.
    let has_declared_target = namespace.list_services(pod).flat_map(|service| &service.ports).any(is_declared);
    let resolve_target = |container: &Container, service_port: &ServicePort| match service_port.target {
        TargetPort::Number(number) if !has_declared_target => Some(number),
        _ => container.ports.iter().find(|port| service_port.targets(port)).map(|port| port.number),
    };
    let build_probe = |container: &Container| {
        // A startup probe suspends the liveness probe, so it must give up when that would have.
        let timeout_seconds = container.liveness_probe.map_or(DEFAULT_TIMEOUT_SECONDS, |probe| probe.failure_seconds);
        Some(StartupProbe {
            container: container.name.clone(),
            port: tcp_ports.iter().find_map(|service_port| resolve_target(container, service_port))?,
            timeout_seconds: timeout_seconds.min(i32::MAX.into()),
        })
    };
    let lacks_probe = |container: &&Container| !container.has_readiness_probe && container.startup_probe.is_none();
    list_serving_containers(pod, namespace).into_iter().filter(lacks_probe).filter_map(build_probe).collect()
}
