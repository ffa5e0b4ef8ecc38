//! Who is asking? That decides what they can be told.

use super::karpenter;
use crate::{
    config::settings::Settings,
    model::pod::{OwnerKind, Pod},
};

/// One delete or eviction under review.
#[derive(Clone, Copy, Debug)]
pub struct AdmissionAttributes<'a> {
    pub user: &'a str,
    pub verb: Verb,
    pub dry_run: bool,
    pub grace_seconds: Option<i64>,
    /// The UID precondition.
    pub uid: Option<&'a str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Delete,
    DeleteCollection,
    Evict,
}

/// Callers, grouped by what they do after a refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Caller {
    /// gracedelete's own calls.
    Itself,
    /// One of `passThroughUsers`.
    PassThrough,
    /// A part of Kubernetes that must not wait, or would pick another victim.
    System,
    /// Takes 404 as done, and ranks its pods anew each time.
    ReplicaSet,
    /// A StatefulSet or the garbage collector. It has few workers, and may never ask again.
    Controller,
    /// Would list anew on a retry, and hit the replacements.
    Collection,
    /// May not retry at all, so its call is held open.
    Client,
    /// Retries a 429 on a schedule of its own.
    Evictor,
}

const KUBE_SYSTEM: &str = "system:serviceaccount:kube-system:";

impl Caller {
    /// `pod` matters only for deletes.
    pub fn classify(attributes: &AdmissionAttributes, pod: Option<&Pod>, settings: &Settings) -> Self {
        if attributes.user == settings.own_user {
            return Self::Itself;
        }
        if settings.passes_through(attributes.user) {
            return Self::PassThrough;
        }
        if attributes.verb == Verb::Evict {
            return Self::Evictor;
        }
        match (attributes.user.strip_prefix(KUBE_SYSTEM), attributes.user) {
            // Whatever runs a Job's or a CI runner's pod can cancel it. Those are too many to name.
            (_, user) if user.starts_with("system:") && pod.is_some_and(|pod| pod.spec.runs_to_completion) => {
                Self::System
            }
            // It deletes only when the node's terminationGracePeriod leaves no more time than the pod's own.
            (_, user) if karpenter::is_karpenter_user(user) => Self::System,
            (Some("replicaset-controller" | "replication-controller"), _) => Self::ReplicaSet,
            (Some("statefulset-controller" | "generic-garbage-collector"), _) => Self::Controller,
            (
                Some(
                    "namespace-controller"
                    | "daemon-set-controller"
                    | "job-controller"
                    | "pod-garbage-collector"
                    | "node-controller"
                    | "device-taint-eviction-controller"
                    | "kube-scheduler",
                ),
                _,
            )
            | (_, "system:kube-scheduler") => Self::System,
            (_, "system:kube-controller-manager") => Self::within_controller_manager(attributes, pod),
            (_, user) if user.starts_with("system:node:") => Self::System,
            _ if attributes.verb == Verb::DeleteCollection => Self::Collection,
            _ => Self::Client,
        }
    }

    /// Tells the controllers apart where they run without `--use-service-account-credentials`.
    fn within_controller_manager(attributes: &AdmissionAttributes, pod: Option<&Pod>) -> Self {
        // Only the namespace controller deletes collections, and the garbage collector names a UID.
        match pod.and_then(Pod::owner_kind) {
            _ if attributes.verb == Verb::DeleteCollection || pod.is_some_and(|pod| pod.taint_evicted) => Self::System,
            _ if attributes.uid.is_some() => Self::Controller,
            Some(OwnerKind::DaemonSet) => Self::System,
            Some(kind) if kind.is_replica_set() || pod.is_some_and(Pod::is_detached) => Self::ReplicaSet,
            _ => Self::Controller,
        }
    }

    /// Whether it acts for the pod's owner.
    pub fn is_owner(self) -> bool {
        matches!(self, Self::ReplicaSet | Self::Controller)
    }
}
