//! A PodDisruptionBudget, and the API server's rules for it.

use std::sync::Arc;

use super::{
    labels::{Labels, Selector},
    pod::Pod,
    workload::Amount,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Budget {
    pub namespace: Arc<str>,
    pub name: Arc<str>,
    pub version: u64,
    /// `None` selects no pod.
    pub selector: Option<Selector>,
    pub limit: Limit,
    pub always_allows_unready: bool,
    /// Its status has not caught up with its spec.
    pub stale: bool,
    pub allowed: i32,
    pub healthy: i32,
    pub desired: i32,
    /// The evictions that this webhook replica has allowed since this version, which the status does not show yet.
    pub admitted_evictions: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    MinAvailable(Amount),
    MaxUnavailable(Amount),
}

#[derive(Debug)]
pub enum EvictionRuling<'a> {
    /// The eviction costs no disruption.
    Free,
    /// It costs one, and the budget allows one.
    Disrupts(&'a Budget),
    Refused(String),
}

impl Budget {
    pub fn covers(&self, labels: &Labels) -> bool {
        self.selector.as_ref().is_some_and(|selector| selector.matches(labels))
    }

    /// Whether a further eviction will be refused. A drainer sends its evictions faster than the status changes.
    pub fn is_exhausted(&self) -> bool {
        self.allowed <= self.admitted_evictions
    }

    pub fn describe_refusal(&self) -> String {
        format!("budget {} allows no disruption now", self.name)
    }

    /// How many pods it keeps healthy if it expects this many.
    pub fn compute_desired_healthy(&self, expected: u32) -> u32 {
        match self.limit {
            Limit::MinAvailable(least) => least.rounded_up(expected),
            Limit::MaxUnavailable(most) => expected.saturating_sub(most.rounded_up(expected)),
        }
    }

    /// Whether its author has ruled out every eviction, at any number of replicas.
    pub fn means_never(&self) -> bool {
        match self.limit {
            Limit::MinAvailable(least) => least == Amount::Percent(100),
            Limit::MaxUnavailable(most) => most.is_zero(),
        }
    }
}

/// What the API server would answer to an eviction of a running pod, given the budgets that cover it.
pub fn evaluate_eviction<'a>(covering: &[&'a Budget], pod: &Pod) -> EvictionRuling<'a> {
    let lets_unready_go = |it: &Budget| it.always_allows_unready || it.healthy >= it.desired && it.desired > 0;
    match covering {
        [] => EvictionRuling::Free,
        [budget] if !pod.is_ready() && lets_unready_go(budget) => EvictionRuling::Free,
        [budget] if budget.stale => EvictionRuling::Refused(format!("budget {} is still being processed", budget.name)),
        [budget] if budget.allowed <= 0 => EvictionRuling::Refused(budget.describe_refusal()),
        [budget] => EvictionRuling::Disrupts(budget),
        _ => EvictionRuling::Refused("more than one budget covers it, which Kubernetes does not support".into()),
    }
}
