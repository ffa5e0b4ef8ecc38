//! The annotation that records a delay, from which the pod can be restored to what its author wrote.
//!
//! Every mutation starts from the restored pod. That one step makes a reinvocation, a copy and an undo the same case.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::delay::Delay;
use crate::model::{
    container::Container,
    hook::PreStop,
    keys,
    pod::{Pod, Spec},
};

/// The value of [`keys::SHUTDOWN_RECORD`].
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ShutdownRecord {
    offset: i64,
    serving: BTreeSet<String>,
    added_seconds: i64,
    /// The pod's grace period, including `added_seconds`.
    grace_seconds: i64,
    /// The native sleeps that were written, by container name. A wrapped hook contains its original, and has no entry.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    sleeps: BTreeMap<String, RecordedSleep>,
    /// The containers whose probes' own grace periods include `added_seconds`.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    probes: BTreeSet<String>,
}

#[derive(Debug, Serialize, Deserialize)]
struct RecordedSleep {
    seconds: i64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    original: Option<PreStop>,
}

/// A pod as its author wrote it.
pub struct OriginalPod<'a> {
    pub pod: Cow<'a, Pod>,
    /// The serving containers that an earlier invocation found.
    pub serving_containers: BTreeSet<String>,
    /// Another webhook has reduced a native sleep of ours to `preStop: {}`.
    pub has_emptied_hook: bool,
}

/// Removes the delay that this or an earlier release gave the pod. A value that has changed since is kept.
pub fn restore_original(pod: &Pod) -> OriginalPod<'_> {
    let Some(record) = ShutdownRecord::decode(pod) else {
        return OriginalPod { pod: Cow::Borrowed(pod), serving_containers: BTreeSet::new(), has_emptied_hook: false };
    };
    let is_emptied = |container: &Container| {
        container.pre_stop == Some(PreStop::Empty) && record.sleeps.contains_key(&container.name)
    };
    let has_emptied_hook = pod.spec.list_running_containers().any(is_emptied);
    let mut original = pod.clone();
    let spec = Arc::make_mut(&mut original.spec);
    spec.remove_annotation(keys::SHUTDOWN_RECORD);
    if spec.sidecar_path.is_none() {
        spec.remove_annotation(keys::SLEEP_ADDED);
    }
    // The annotation alone may have been copied into a template, so it counts only if a hook matches it.
    let mut serving_containers = BTreeSet::new();
    if record.restore_hooks(spec) {
        record.restore_grace_periods(spec);
        serving_containers = record.serving;
    }
    OriginalPod { pod: Cow::Owned(original), serving_containers, has_emptied_hook }
}

impl ShutdownRecord {
    pub fn new(delay: &Delay) -> Self {
        let Delay { offset, added_seconds, .. } = *delay;
        Self { offset, added_seconds, serving: delay.serving_containers.iter().cloned().collect(), ..Self::default() }
    }

    pub fn add_hook(&mut self, container_name: &str, original: Option<PreStop>, hook: &PreStop) {
        if let PreStop::Sleep { seconds } = *hook {
            self.sleeps.insert(container_name.into(), RecordedSleep { seconds, original });
        }
    }

    /// `spec` has the grown grace periods.
    pub fn add_grace_periods(&mut self, spec: &Spec) {
        let has_own_grace_period = |container: &&Container| {
            container.liveness_probe.iter().chain(&container.startup_probe).any(|probe| probe.grace_seconds.is_some())
        };
        self.grace_seconds = spec.get_grace_seconds();
        self.probes = spec
            .list_running_containers()
            .filter(has_own_grace_period)
            .map(|container| container.name.clone())
            .collect();
    }

    pub fn encode(&self) -> String {
        // Only a sleep is ever replaced, and that always serializes.
        serde_json::to_string(self).unwrap_or_default()
    }

    fn decode(pod: &Pod) -> Option<Self> {
        match pod.annotation(keys::SHUTDOWN_RECORD) {
            Some(json) => Some(serde_json::from_str(json).unwrap_or_default()),
            None => Self::migrate_sleep_added(pod),
        }
    }

    /// Releases before 0.3.0 gave each container without a hook the same native sleep, and recorded only its length.
    fn migrate_sleep_added(pod: &Pod) -> Option<Self> {
        let seconds =
            pod.annotation(keys::SLEEP_ADDED).filter(|_| pod.spec.sidecar_path.is_none())?.parse().unwrap_or(0);
        let sleeping =
            pod.spec.containers.iter().filter(|container| container.pre_stop == Some(PreStop::Sleep { seconds }));
        let sleeps =
            sleeping.map(|container| (container.name.clone(), RecordedSleep { seconds, original: None })).collect();
        Some(Self { added_seconds: seconds, grace_seconds: pod.spec.get_grace_seconds(), sleeps, ..Self::default() })
    }

    /// Returns whether any hook matched the record.
    fn restore_hooks(&self, spec: &mut Spec) -> bool {
        let mut has_match = false;
        for container in spec.list_running_containers_mut() {
            let Some(hook) = &container.pre_stop else { continue };
            container.pre_stop = match (self.sleeps.get(&container.name), hook.unwrap_command()) {
                (Some(sleep), _) if [PreStop::Sleep { seconds: sleep.seconds }, PreStop::Empty].contains(hook) => {
                    sleep.original.clone()
                }
                (_, Some((offset, original))) if offset == self.offset => Some(original),
                _ => continue,
            };
            has_match = true;
        }
        has_match
    }

    fn restore_grace_periods(&self, spec: &mut Spec) {
        let added_seconds = self.added_seconds.max(0);
        if spec.grace_seconds == Some(self.grace_seconds) && self.grace_seconds >= added_seconds {
            spec.grace_seconds = Some(self.grace_seconds - added_seconds);
        }
        let recorded = spec.list_running_containers_mut().filter(|container| self.probes.contains(&container.name));
        // A probe's grace period must stay positive.
        for seconds in
            recorded.flat_map(Container::list_probe_grace_periods_mut).filter(|seconds| **seconds > added_seconds)
        {
            *seconds -= added_seconds;
        }
    }
}
