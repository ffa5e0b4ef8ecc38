//! Why a pod cannot get the sidecar.

use super::resources::ResourceShortage;
use crate::{
    config::wait_for::{self, Work},
    model::{container::Container, keys, pod::Spec},
};

/// Its `Display` is the cause. Such a pod gets the ordinary delay.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SidecarObstacle {
    #[error("{key} cannot be read: {error}")]
    InvalidValue { key: String, error: wait_for::Error },
    #[error("gracedelete has no image for the sidecar")]
    NoImage,
    #[error("the sidecar does not run on Windows")]
    Windows,
    #[error("the pod uses the host's network")]
    HostNetwork,
    #[error("a container has the sidecar's name, {}", keys::SIDECAR)]
    NameConflict,
    #[error("the container {container} declares the sidecar's port {port}")]
    PortConflict { container: String, port: u16 },
    #[error("no container declares a TCP port")]
    NoTcpPort,
    #[error("the container {container} has a preStop hook of its own that does more than sleep")]
    OwnHook { container: String },
    #[error(transparent)]
    Resources(#[from] ResourceShortage),
}

impl SidecarObstacle {
    /// What the workload's owner can do, as an imperative clause.
    pub fn get_fix(&self) -> &'static str {
        match self {
            Self::InvalidValue { .. } => "correct the annotation",
            Self::NoImage => "start gracedelete with --sidecar, as the chart does",
            Self::Windows | Self::HostNetwork => "use a hold instead",
            Self::NameConflict => "rename that container",
            Self::PortConflict { .. } => "change that port, or the chart's sidecar.port",
            Self::NoTcpPort => "add the port to the container's ports",
            Self::OwnHook { .. } => "remove the hook, or move its work behind gracedelete.io/notify",
            Self::Resources(ResourceShortage::LimitRange { .. }) => {
                "raise the LimitRange's max, or lower the containers' resources"
            }
            Self::Resources(ResourceShortage::PodLevel { .. }) => {
                "raise spec.resources, or lower the containers' requests"
            }
        }
    }
}

/// Checks everything but resources, for a pod that does not have the sidecar yet.
pub fn check_pod(spec: &Spec, work: &[Work], port: u16) -> Result<(), SidecarObstacle> {
    let list_containers = || spec.containers.iter().chain(&spec.init_containers);
    // The API server validates names only after admission, and this one goes into a Warning header.
    let escape_name = |container: &Container| container.name.escape_default().take(63).collect();
    let declares_port = |container: &&Container| container.list_tcp_ports().any(|declared| declared == port);
    Err(if spec.windows {
        SidecarObstacle::Windows
    } else if spec.host_network {
        SidecarObstacle::HostNetwork
    } else if list_containers().any(|container| container.name == keys::SIDECAR) {
        SidecarObstacle::NameConflict
    } else if let Some(container) = list_containers().find(declares_port) {
        SidecarObstacle::PortConflict { container: escape_name(container), port }
    } else if work.contains(&Work::Connections) && list_tcp_ports(spec).next().is_none() {
        SidecarObstacle::NoTcpPort
    } else if let Some(container) = spec.containers.iter().find(|container| !has_replaceable_hook(container)) {
        SidecarObstacle::OwnHook { container: escape_name(container) }
    } else {
        return Ok(());
    })
}

/// Whether the container has no preStop hook, or one that only sleeps.
pub fn has_replaceable_hook(container: &Container) -> bool {
    container.pre_stop.as_ref().is_none_or(|hook| hook.get_leading_sleep().is_some_and(|sleep| sleep.is_whole_hook))
}

/// The ports whose connections count as work.
pub fn list_tcp_ports(spec: &Spec) -> impl Iterator<Item = u16> {
    spec.containers.iter().flat_map(Container::list_tcp_ports)
}
