//! Hides a detached pod from Karpenter, which would otherwise launch a node for it as well as for its replacement.
//!
//! Karpenter plans no capacity for a pod with `karpenter.sh/do-not-disrupt`. From 1.15 on it also stops retrying that
//! pod's eviction, so the request does not expire while the pod is hidden, and the controller makes the last retry.

use chrono::TimeDelta;

use super::{
    caller::Verb,
    context::ReconcileContext,
    expiry::Requester,
    patch::Entries,
    replacement::{self, Requirement},
};
use crate::{
    config::duration,
    model::{
        Time,
        budget::{self, EvictionRuling},
        keys,
        pod::Pod,
        record::{Client, DeletionRecord},
    },
};

/// The annotation is a duration that the controller renews, so that it cannot block a drain while gracedelete is down.
const ANNOTATION_TTL: TimeDelta = TimeDelta::seconds(90);
const RENEWAL_MARGIN: TimeDelta = TimeDelta::seconds(40);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Visibility {
    Visible,
    Hidden,
    /// The pod is released. Karpenter would launch a node for it in the 10 s before its own next retry.
    HiddenUntilEvicted,
}

/// Karpenter's service account is named after its chart.
pub fn is_karpenter_user(user: &str) -> bool {
    user.starts_with("system:serviceaccount:") && user.rsplit(':').next().is_some_and(|name| name.contains("karpenter"))
}

/// Whether the request is an eviction from a node that Karpenter is draining.
pub fn is_evicting(context: &ReconcileContext, requester: Requester) -> bool {
    let node = context.snapshot.nodes.get(&*context.pod.node);
    requester == Requester::Client(Client::Evict) && node.is_some_and(|node| node.consolidating)
}

pub fn compute_visibility(context: &ReconcileContext, record: &DeletionRecord, requester: Requester) -> Visibility {
    let ReconcileContext { pod, namespace, pod_settings, timer, .. } = *context;
    let is_refused =
        || matches!(budget::evaluate_eviction(&namespace.list_budgets(pod), pod), EvictionRuling::Refused(_));
    let is_replaced = || {
        let whole = namespace.find_owner(pod).map(|it| Requirement {
            workload: it,
            pod_count: it.replicas,
            is_for_budget: false,
        });
        let requirement = replacement::find_requirement(pod, Verb::Evict, pod_settings, namespace).or(whole);
        requirement.is_some_and(|requirement| requirement.is_met(pod, namespace, timer))
    };
    match () {
        () if !pod.is_detached() || !is_evicting(context, requester) => Visibility::Visible,
        () if !record.phase.is_released() || is_refused() => Visibility::Hidden,
        // Another user may lack the permission to evict, so that request is repeated only for a pod that is redundant.
        () if is_karpenter_user(&record.by) || is_replaced() => Visibility::HiddenUntilEvicted,
        () => Visibility::Visible,
    }
}

/// Whether the pod's `do-not-disrupt` annotation is ours.
pub fn is_hidden(pod: &Pod) -> bool {
    pod.annotation(keys::HIDDEN).is_some()
}

/// Karpenter counts the duration from the pod's start.
fn get_start_time(pod: &Pod) -> Time {
    pod.start_time.unwrap_or(pod.created)
}

/// When our annotation is due for renewal.
pub fn compute_renewal_time(pod: &Pod) -> Time {
    let seconds = pod.annotation(keys::DO_NOT_DISRUPT).and_then(|text| text.strip_suffix('s')?.parse::<u32>().ok());
    get_start_time(pod) + TimeDelta::seconds(seconds.unwrap_or(0).into()) - RENEWAL_MARGIN
}

/// Sets or renews the annotation. One that the pod's author set is left alone.
pub fn build_hide_annotations(pod: &Pod, now: Time) -> Entries {
    if !is_hidden(pod) && pod.annotation(keys::DO_NOT_DISRUPT).is_some() {
        return Vec::new();
    }
    let seconds = duration::seconds(now + ANNOTATION_TTL - get_start_time(pod)).max(1);
    vec![(keys::DO_NOT_DISRUPT, Some(format!("{seconds}s"))), (keys::HIDDEN, Some("true".into()))]
}

pub fn build_unhide_annotations(pod: &Pod) -> Entries {
    if is_hidden(pod) { vec![(keys::DO_NOT_DISRUPT, None), (keys::HIDDEN, None)] } else { Vec::new() }
}
