//! The fields of a Service that determine where traffic goes.

use std::sync::Arc;

use super::{
    container::{ContainerPort, Protocol},
    labels::Selector,
    pod::Pod,
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Service {
    pub namespace: Arc<str>,
    pub name: Arc<str>,
    /// `None` selects no pod.
    pub selector: Option<Selector>,
    pub publishes_not_ready: bool,
    /// It has no cluster IP.
    pub is_headless: bool,
    pub ports: Vec<ServicePort>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServicePort {
    /// Its name contains `metrics`.
    pub is_metrics: bool,
    pub protocol: Protocol,
    pub target: TargetPort,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TargetPort {
    Number(u16),
    Name(Box<str>),
}

impl Service {
    pub fn selects(&self, pod: &Pod) -> bool {
        self.selector.as_ref().is_some_and(|selector| selector.matches(&pod.labels))
    }
}

impl ServicePort {
    pub fn targets(&self, port: &ContainerPort) -> bool {
        self.protocol == port.protocol
            && match &self.target {
                TargetPort::Number(number) => *number == port.number,
                TargetPort::Name(name) => *name == port.name,
            }
    }
}
