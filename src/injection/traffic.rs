//! Whether a pod receives traffic, and which of its containers serve it.

use crate::model::{
    container::Container,
    keys,
    pod::{OwnerKind, Pod},
    service::{Service, ServicePort},
    snapshot::NamespaceSnapshot,
};

/// Containers that a mesh or gracedelete injects. Their ports do not show that the application serves anything.
const PROXY_NAMES: [&str; 7] =
    ["istio-proxy", "linkerd-proxy", "consul-dataplane", "envoy-sidecar", "kuma-sidecar", "daprd", keys::SIDECAR];

/// Whether the pod receives traffic, or may do so once its Service has been created.
pub fn receives_traffic(pod: &Pod, namespace: &NamespaceSnapshot) -> bool {
    let declares_port = || list_application_containers(pod).any(|container| !container.ports.is_empty());
    pod.owner_kind().is_some_and(OwnerKind::is_replica_set) && declares_port()
        || list_traffic_services(pod, namespace).next().is_some()
}

/// The Services that send traffic to the pod, and stop when it terminates.
pub fn list_traffic_services<'a>(pod: &'a Pod, namespace: &'a NamespaceSnapshot) -> impl Iterator<Item = &'a Service> {
    // Most Services of node agents exist only so that Prometheus discovers the pods.
    let is_node_agent = pod.owner_kind() == Some(OwnerKind::DaemonSet);
    let is_for_discovery = |service: &Service| service.is_headless || service.ports.iter().all(|port| port.is_metrics);
    let services = namespace.list_services(pod).filter(|service| !service.publishes_not_ready);
    services.filter(move |service| !(is_node_agent && is_for_discovery(service)))
}

/// The containers that declare a port which a Service of the pod targets, or else the first application container.
pub fn list_serving_containers<'a>(pod: &'a Pod, namespace: &NamespaceSnapshot) -> Vec<&'a Container> {
    let service_ports: Vec<&ServicePort> = namespace.list_services(pod).flat_map(|service| &service.ports).collect();
    let is_targeted = |container: &&Container| {
        container.ports.iter().any(|port| service_ports.iter().any(|service_port| service_port.targets(port)))
    };
    let targeted: Vec<_> = pod.spec.list_running_containers().filter(is_targeted).collect();
    if targeted.is_empty() { list_application_containers(pod).take(1).collect() } else { targeted }
}

/// The containers that are not a mesh's proxy. In a gateway, which has no others, the proxy is the application.
fn list_application_containers(pod: &Pod) -> impl Iterator<Item = &Container> {
    let is_proxy = |container: &Container| PROXY_NAMES.contains(&&*container.name);
    let is_gateway = pod.spec.containers.iter().all(is_proxy);
    pod.spec.list_running_containers().filter(move |container| is_gateway || !is_proxy(container))
}
