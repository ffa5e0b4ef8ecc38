//! An object that keeps pods running: a ReplicaSet, a Deployment, a StatefulSet and their like.

use std::{ops::Range, sync::Arc};

use chrono::TimeDelta;

use super::{labels::Labels, pod::Owner};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Workload {
    pub namespace: Arc<str>,
    pub id: Owner,
    pub controller: Option<Owner>,
    /// It is being deleted, and takes its pods with it.
    pub deleting: bool,
    pub replicas: u32,
    /// The labels of its pod template. A ReplicaSet with a controller leaves them to that.
    pub template: Labels,
    pub strategy: Strategy,
    /// A Deployment whose controller rolls out no template change.
    pub paused: bool,
    /// The revision of a Deployment's ReplicaSet. The highest one has the current template.
    pub revision: u32,
    /// Why it cannot create pods, as when the quota is full.
    pub replica_failure: Option<Box<str>>,
}

/// How a workload replaces its pods when its template changes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Strategy {
    /// It never runs more pods than it has replicas, as far as we know.
    InPlace,
    /// A Deployment that stops every old pod before it starts a new one.
    Recreate,
    /// Any other Deployment, or a Rollout.
    RollingUpdate(Box<RollingUpdate>),
    StatefulSet(Box<StatefulSet>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RollingUpdate {
    pub max_surge: Amount,
    /// Resolved for the current number of replicas.
    pub max_unavailable: u32,
    pub min_ready: TimeDelta,
    pub progress_deadline: TimeDelta,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StatefulSet {
    /// The ordinals that it wants.
    pub ordinals: Range<u32>,
    pub parallel: bool,
    /// The lowest ordinal that a rolling update takes, or `None` under `OnDelete`.
    pub updates_from: Option<u32>,
    /// `None` while its status lags its spec.
    pub update_revision: Option<String>,
}

impl Workload {
    pub fn rolling_update(&self) -> Option<&RollingUpdate> {
        if let Strategy::RollingUpdate(update) = &self.strategy { Some(update) } else { None }
    }

    /// Its rolling update, if that may run more pods than it has replicas.
    pub fn surge(&self) -> Option<&RollingUpdate> {
        self.rolling_update().filter(|update| !update.max_surge.is_zero())
    }

    pub fn min_ready(&self) -> TimeDelta {
        self.rolling_update().map_or(TimeDelta::zero(), |update| update.min_ready)
    }
}

/// A number of pods, or a share of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Amount {
    Pods(u32),
    Percent(u32),
}

impl Amount {
    pub fn rounded_up(self, total: u32) -> u32 {
        match self {
            Self::Pods(pods) => pods,
            Self::Percent(percent) => total.saturating_mul(percent).div_ceil(100),
        }
    }

    pub fn rounded_down(self, total: u32) -> u32 {
        match self {
            Self::Pods(pods) => pods,
            Self::Percent(percent) => total.saturating_mul(percent) / 100,
        }
    }

    pub fn is_zero(self) -> bool {
        matches!(self, Self::Pods(0) | Self::Percent(0))
    }
}

/// The number that ends the name of a StatefulSet's pod.
pub fn ordinal(pod_name: &str) -> Option<u32> {
    pod_name.rsplit('-').next()?.parse().ok()
}
