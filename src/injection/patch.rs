//! Builds the JSON patch that turns a submitted pod into the expected one.

use std::collections::BTreeMap;

use json_patch::{
    AddOperation, PatchOperation, RemoveOperation,
    jsonptr::{PointerBuf, Token},
};
use serde_json::{Value, json};

use crate::model::{
    container::{Container, Lifecycle},
    pod::{Pod, Spec},
};

pub struct PodPatch<'a> {
    submitted: &'a Pod,
    /// [`Self::finish`] compares its annotations, preStop hooks and grace periods with the submitted pod's.
    pub expected: Spec,
    /// The other changes. They are applied last, so they may shift the indexes of containers.
    operations: Vec<PatchOperation>,
    /// Why the pod gets less protection than it would otherwise get.
    pub fallback_reasons: Vec<String>,
}

impl<'a> PodPatch<'a> {
    /// `expected` must have the same containers as `submitted`, and keep them.
    pub fn new(submitted: &'a Pod, expected: Spec) -> Self {
        Self { submitted, expected, operations: Vec::new(), fallback_reasons: Vec::new() }
    }

    /// Adds a field, replaces it, or inserts into a list. `path` has one unescaped segment per level.
    pub fn add(&mut self, path: &[&str], value: Value) {
        self.operations.push(build_operation(path, Some(value)));
    }

    pub fn remove(&mut self, path: &[&str]) {
        self.operations.push(build_operation(path, None));
    }

    /// Sets a field of the container with this name. Call it before a container is inserted ahead of that one.
    pub fn add_to_container(&mut self, name: &str, field: &str, value: Value) {
        if let Some((list, index, _)) =
            enumerate_containers(&self.submitted.spec).find(|(.., container)| container.name == name)
        {
            self.add(&["spec", list, &index.to_string(), field], value);
        }
    }

    pub fn append_init_container(&mut self, container: Value) {
        match self.submitted.spec.init_containers.is_empty() {
            true => self.add(&["spec", "initContainers"], Value::Array(vec![container])),
            false => self.add(&["spec", "initContainers", "-"], container),
        }
    }

    pub fn finish(self) -> Vec<PatchOperation> {
        let (submitted, expected) = (&*self.submitted.spec, &self.expected);
        let mut operations = diff_annotations(submitted, expected);
        for ((list, index, submitted), (.., expected)) in
            enumerate_containers(submitted).zip(enumerate_containers(expected))
        {
            diff_container(&["spec", list, &index.to_string()], submitted, expected, &mut operations);
        }
        if submitted.grace_seconds != expected.grace_seconds {
            let seconds = expected.grace_seconds.map(Value::from);
            operations.push(build_operation(&["spec", "terminationGracePeriodSeconds"], seconds));
        }
        operations.extend(self.operations);
        operations
    }
}

/// An `add` of `value`, or a `remove` if there is none.
fn build_operation(path: &[&str], value: Option<Value>) -> PatchOperation {
    let path = PointerBuf::from_tokens(path.iter().copied().map(Token::new));
    match value {
        Some(value) => PatchOperation::Add(AddOperation { path, value }),
        None => PatchOperation::Remove(RemoveOperation { path }),
    }
}

/// Each container, with the name of its list and its index there.
fn enumerate_containers(spec: &Spec) -> impl Iterator<Item = (&'static str, usize, &Container)> {
    [("containers", &spec.containers), ("initContainers", &spec.init_containers)].into_iter().flat_map(
        |(list, containers)| containers.iter().enumerate().map(move |(index, container)| (list, index, container)),
    )
}

fn diff_annotations(submitted: &Spec, expected: &Spec) -> Vec<PatchOperation> {
    if !submitted.has_annotations && !expected.annotations.is_empty() {
        return vec![build_operation(
            &["metadata", "annotations"],
            Some(expected.annotations.iter().cloned().collect()),
        )];
    }
    // A pod can have thousands of annotations with our prefix, so both sides are indexed.
    let [submitted, expected] = [submitted, expected]
        .map(|spec| spec.annotations.iter().map(|(key, value)| (&**key, &**value)).collect::<BTreeMap<_, _>>());
    let removed = submitted.keys().filter(|key| !expected.contains_key(*key)).map(|key| (key, None));
    let changed = expected.iter().filter(|(key, value)| submitted.get(*key) != Some(value));
    let changes = removed.chain(changed.map(|(key, value)| (key, Some(Value::from(*value)))));
    changes.map(|(key, value)| build_operation(&["metadata", "annotations", key], value)).collect()
}

fn diff_container(path: &[&str], submitted: &Container, expected: &Container, operations: &mut Vec<PatchOperation>) {
    let mut set_field = |field: &[&str], value| operations.push(build_operation(&[path, field].concat(), value));
    if submitted.pre_stop != expected.pre_stop {
        // A hook that was not decoded cannot be serialized, and is never the expected value of a changed hook.
        let hook = expected.pre_stop.as_ref().and_then(|hook| serde_json::to_value(hook).ok());
        match (submitted.lifecycle, hook) {
            (Lifecycle::Absent, hook) => set_field(&["lifecycle"], Some(json!({"preStop": hook}))),
            (Lifecycle::NoOtherFields, None) => set_field(&["lifecycle"], None),
            (_, hook) => set_field(&["lifecycle", "preStop"], hook),
        }
    }
    for (field, submitted, expected) in [
        ("livenessProbe", submitted.liveness_probe, expected.liveness_probe),
        ("startupProbe", submitted.startup_probe, expected.startup_probe),
    ] {
        if let Some(probe) = expected.filter(|_| submitted != expected) {
            set_field(&[field, "terminationGracePeriodSeconds"], probe.grace_seconds.map(Value::from));
        }
    }
}
