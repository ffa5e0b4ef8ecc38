//! Has the pod opted in?

use super::settings::parse_boolean;
use crate::model::{
    keys,
    labels::Labels,
    pod::{Pod, Record},
    snapshot::{ClusterSnapshot, NamespaceSnapshot},
};

fn choice(labels: &Labels) -> Option<bool> {
    labels.get(keys::ENABLED).and_then(|text| parse_boolean(text).ok())
}

pub fn is_enabled(labels: &Labels) -> bool {
    choice(labels) == Some(true)
}

/// Whether the pod stays out whatever its namespace says.
pub fn is_excluded(pod: &Pod) -> bool {
    choice(&pod.labels) == Some(false) || pod.annotation(keys::MIRROR).is_some()
}

/// Whether the pod should have the protected label. `None` if we cannot tell.
pub fn is_opted_in(pod: &Pod, view: &ClusterSnapshot) -> Option<bool> {
    let (scope, namespace) = (view.scope.as_ref()?, view.namespace(pod.namespace()).labels.as_ref()?);
    Some(scope.matches(namespace) && has_opt_in_label(pod, namespace))
}

fn has_opt_in_label(pod: &Pod, namespace: &Labels) -> bool {
    (is_enabled(namespace) || is_enabled(&pod.labels)) && !is_excluded(pod)
}

/// Whether labels alone show that the pod is not managed. It may still have the `protected` label.
pub fn has_opted_out(pod: &Pod, namespace: &NamespaceSnapshot) -> bool {
    !pod.is_detached() && namespace.labels.as_ref().is_some_and(|labels| !has_opt_in_label(pod, labels))
}

/// Whether gracedelete is responsible for the pod, or `None` if that is unknown. A detached pod stays managed through
/// an opt-out, because no other controller would delete it.
pub fn is_managed(pod: &Pod, view: &ClusterSnapshot) -> Option<bool> {
    if pod.is_detached() { Some(true) } else { is_opted_in(pod, view) }
}

/// Whether an active pod's `protected` label disagrees with [`is_managed`].
pub fn is_mislabelled(pod: &Pod, view: &ClusterSnapshot) -> bool {
    pod.is_active() && is_managed(pod, view) == Some(!pod.is_protected())
}

/// Whether the controller needs every pod of the namespace. A detached pod is deleted only once its siblings are
/// available, and those may have opted out or never have opted in.
pub fn needs_all_pods(namespace: &NamespaceSnapshot) -> bool {
    namespace.labels.as_ref().is_some_and(is_enabled) || namespace.pods.values().any(|pod| pod.is_detached())
}

/// Whether the controller keeps the pod in its cache: it is managed, may become so, or has marks to remove.
pub fn should_cache(pod: &Pod, snapshot: &ClusterSnapshot) -> bool {
    let is_labelled = [keys::PROTECTED, keys::ENABLED].iter().any(|key| pod.label(key).is_some());
    let is_marked = pod.record != Record::None || pod.annotation(keys::OWN_DELETION_COST).is_some() || pod.has_gate();
    is_labelled
        || is_marked
        || is_managed(pod, snapshot) == Some(true)
        || needs_all_pods(snapshot.namespace(pod.namespace()))
}
