//! The fields of a container that determine its traffic and its shutdown.

use serde::Deserialize;

use super::hook::PreStop;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Container {
    pub name: String,
    /// An init container with `restartPolicy: Always`.
    pub is_native_sidecar: bool,
    pub ports: Vec<ContainerPort>,
    pub pre_stop: Option<PreStop>,
    pub lifecycle: Lifecycle,
    /// Only a container with an `exec` preStop hook has one.
    pub shell: Option<Shell>,
    pub has_readiness_probe: bool,
    pub liveness_probe: Option<Probe>,
    pub startup_probe: Option<Probe>,
}

/// What a container's `lifecycle` holds besides `preStop`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Lifecycle {
    #[default]
    Absent,
    NoOtherFields,
    OtherFields,
}

/// What a container's spec shows about a shell in its image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Shell {
    /// The words with which its command, a hook or a probe runs one.
    Command(Vec<String>),
    /// Nothing runs one, so only the image's name can tell.
    Unknown { image: String },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ContainerPort {
    pub name: Box<str>,
    pub number: u16,
    pub protocol: Protocol,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    #[default]
    #[serde(alias = "")]
    Tcp,
    Udp,
    #[serde(other)]
    Other,
}

/// A probe whose failure restarts the container.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probe {
    /// Its own `terminationGracePeriodSeconds`.
    pub grace_seconds: Option<i64>,
    /// How long after the container's start it gives up if it never succeeds.
    pub failure_seconds: i64,
}

impl Container {
    pub fn list_tcp_ports(&self) -> impl Iterator<Item = u16> {
        self.ports.iter().filter(|port| port.protocol == Protocol::Tcp).map(|port| port.number)
    }

    /// The grace periods that its liveness and startup probes set for themselves.
    pub fn list_probe_grace_periods_mut(&mut self) -> impl Iterator<Item = &mut i64> {
        self.liveness_probe.iter_mut().chain(&mut self.startup_probe).filter_map(|probe| probe.grace_seconds.as_mut())
    }
}
