//! A node, as far as it tells whether it is being drained or is about to stop.

use std::sync::Arc;

use super::labels::Labels;

/// The labels of spot capacity, as Karpenter, EKS, GKE and AKS set them.
const SPOT: [(&str, &str); 5] = [
    ("karpenter.sh/capacity-type", "spot"),
    ("eks.amazonaws.com/capacityType", "SPOT"),
    ("cloud.google.com/gke-spot", "true"),
    ("cloud.google.com/gke-preemptible", "true"),
    ("kubernetes.azure.com/scalesetpriority", "spot"),
];
/// The taints of a node that has had its notice, or is already off.
const INTERRUPTED: [&str; 4] = [
    "aws-node-termination-handler/spot-itn",
    "cloud.google.com/impending-node-termination",
    "node.cloudprovider.kubernetes.io/shutdown",
    "node.kubernetes.io/out-of-service",
];
/// AKS sets it for any scheduled event. Only a spot node's comes within seconds.
const AKS_EVENT: &str = "remediator.kubernetes.azure.com/unschedulable";
const AUTOSCALER: &str = "ToBeDeletedByClusterAutoscaler";
const KARPENTER: &str = "karpenter.sh/disrupted";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    pub name: Arc<str>,
    pub spot: bool,
    /// It is about to stop, whatever its pods wait for, or it was deleted.
    pub interrupted: bool,
    pub deleted: bool,
    /// It is cordoned, or has the taint of a program that is about to evict its pods.
    pub draining: bool,
    /// cluster-autoscaler is draining it, and gives up on a pod after two minutes.
    pub scaling_down: bool,
    /// Karpenter is draining it.
    pub consolidating: bool,
}

impl Node {
    pub fn new(name: Arc<str>, labels: &Labels, taint_keys: &[&str], is_cordoned: bool) -> Self {
        let has = |key: &str| taint_keys.contains(&key);
        let spot = SPOT.iter().any(|(key, value)| labels.get(key) == Some(value));
        Self {
            name,
            spot,
            deleted: false,
            draining: is_cordoned || [AUTOSCALER, KARPENTER, AKS_EVENT].into_iter().chain(INTERRUPTED).any(has),
            interrupted: INTERRUPTED.into_iter().any(has) || spot && has(AKS_EVENT),
            scaling_down: has(AUTOSCALER),
            consolidating: has(KARPENTER),
        }
    }
}
