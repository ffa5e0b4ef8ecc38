//! Delays a pod's whole shutdown. The kubelet starts all preStop hooks at once, so each gets the same offset, and the
//! containers stop in the order that the pod's author wrote.

use super::{protection::NoDelayReason, record::ShutdownRecord, traffic::list_serving_containers};
use crate::{
    config::shell_images::ShellImages,
    model::{
        container::{Container, Shell},
        hook::{LeadingSleep, PreStop},
        keys,
        pod::{OwnerKind, Pod, Spec},
        snapshot::NamespaceSnapshot,
    },
};

/// The shell of an image that matches `shellImages`.
pub const DEFAULT_SHELL: &str = "/bin/sh";

/// The changes that delay a shutdown, relative to the pod as its author wrote it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Delay {
    /// The least time between the deletion and the shutdown of a serving container.
    pub seconds: i64,
    /// How much later the pod's own hooks start.
    pub offset: i64,
    /// The largest addition to any container, by which the grace periods grow.
    pub added_seconds: i64,
    pub serving_containers: Vec<String>,
    /// The hooks that change, by container name. There are none if the pod's own already suffice.
    pub hooks: Vec<(String, PreStop)>,
}

impl Delay {
    /// Changes `spec`, which must be the one that the delay was computed for, and records how to undo that.
    pub fn apply(&self, spec: &mut Spec) {
        if self.hooks.is_empty() {
            return;
        }
        let mut record = ShutdownRecord::new(self);
        for container in spec.list_running_containers_mut() {
            if let Some((_, hook)) = self.hooks.iter().find(|(name, _)| *name == container.name) {
                record.add_hook(&container.name, container.pre_stop.replace(hook.clone()), hook);
            }
        }
        spec.grow_grace_periods(self.added_seconds);
        record.add_grace_periods(spec);
        spec.set_annotation(keys::SHUTDOWN_RECORD, record.encode());
    }
}

/// The delay that keeps the serving containers of `pod`, as its author wrote it, running for `seconds`.
pub fn compute_delay(
    pod: &Pod,
    serving_containers: &[&Container],
    seconds: i64,
    shell_images: &ShellImages,
) -> Result<Delay, NoDelayReason> {
    let starts_without_sleep =
        |container: &&&Container| container.pre_stop.as_ref().is_some_and(|hook| hook.get_leading_sleep().is_none());
    if pod.owner_kind() == Some(OwnerKind::StatefulSet)
        && let Some(container) = serving_containers.iter().find(starts_without_sleep)
    {
        return Err(NoDelayReason::FailoverHook { container: container.name.clone() });
    }
    let grace_seconds = pod.spec.get_grace_seconds();
    let serving_sleeps = serving_containers.iter().map(|container| get_sleep_seconds(container, grace_seconds));
    let offset = (seconds - serving_sleeps.clone().min().unwrap_or(0)).max(0);
    let default_sleep_seconds = serving_sleeps.max().unwrap_or(0).saturating_add(offset);

    let serving_containers = serving_containers.iter().map(|container| container.name.clone()).collect();
    let mut delay = Delay { seconds, offset, added_seconds: 0, serving_containers, hooks: Vec::new() };
    for container in pod.spec.list_running_containers() {
        let (hook, added_seconds) = match &container.pre_stop {
            // The kubelet stops a native sidecar only after the ordinary containers.
            None if container.is_native_sidecar => continue,
            None => (PreStop::Sleep { seconds: default_sleep_seconds }, default_sleep_seconds),
            Some(hook) => match offset_hook(hook, container, offset, grace_seconds, shell_images) {
                Some(delayed_hook) if delayed_hook == *hook => continue,
                Some(delayed_hook) => (delayed_hook, offset),
                None if container.is_native_sidecar => continue,
                None => return Err(NoDelayReason::HookNotDelayable { container: container.name.clone() }),
            },
        };
        delay.hooks.push((container.name.clone(), hook));
        delay.added_seconds = delay.added_seconds.max(added_seconds);
    }
    Ok(delay)
}

/// `hook`, started `offset` seconds later, or `None` if that cannot be expressed.
fn offset_hook(
    hook: &PreStop,
    container: &Container,
    offset: i64,
    grace_seconds: i64,
    shell_images: &ShellImages,
) -> Option<PreStop> {
    if let Some(LeadingSleep { seconds, is_whole_hook: true }) = hook.get_leading_sleep() {
        let seconds = seconds.min(grace_seconds).saturating_add(offset);
        // Kubernetes before 1.33 rejects a native sleep of 0.
        return Some(if seconds > 0 { PreStop::Sleep { seconds } } else { hook.clone() });
    }
    match (hook, &container.shell) {
        _ if offset == 0 => Some(hook.clone()),
        (PreStop::Exec { command }, Some(Shell::Command(shell))) => Some(PreStop::wrap_command(shell, offset, command)),
        (PreStop::Exec { command }, Some(Shell::Unknown { image })) if shell_images.matches(image) => {
            Some(PreStop::wrap_command(&[DEFAULT_SHELL.into()], offset, command))
        }
        _ => None,
    }
}

/// The container's leading sleep, which the kubelet ends with the grace period.
pub fn get_sleep_seconds(container: &Container, grace_seconds: i64) -> i64 {
    container.pre_stop.as_ref().and_then(PreStop::get_leading_sleep).map_or(0, |sleep| sleep.seconds.min(grace_seconds))
}

/// How long the serving containers of a running pod outlive its deletion, whoever wrote their hooks.
pub fn get_effective_delay(pod: &Pod, namespace: &NamespaceSnapshot) -> i64 {
    let grace_seconds = pod.spec.get_grace_seconds();
    let get_lifetime = |container: &Container| match container.pre_stop {
        None if container.is_native_sidecar => {
            pod.spec.containers.iter().map(|container| get_sleep_seconds(container, grace_seconds)).max().unwrap_or(0)
        }
        _ => get_sleep_seconds(container, grace_seconds),
    };
    list_serving_containers(pod, namespace).into_iter().map(get_lifetime).min().unwrap_or(0)
}
