//! The disruption controller, and the API server's check of an eviction against its budget.

use gracedelete::{
    cluster::{
        follow::Change,
        objects::{Kind, Object},
    },
    config::settings::ReplaceFirst,
    model::{
        budget::{Budget, Limit},
        labels::Labels,
        pod::PodPhase,
        workload::Amount,
    },
};

use crate::{
    app::{App, BUDGET_LABEL, Instance, MAIN_NAMESPACE},
    cluster::Cluster,
    scenario::NEVER,
};

/// How many of `expected_count` pods a budget keeps healthy.
pub fn compute_desired_healthy(limit: Limit, expected_count: u32) -> u32 {
    let resolve = |amount| match amount {
        Amount::Pods(count) => count,
        Amount::Percent(percent) => (expected_count * percent).div_ceil(100),
    };
    match limit {
        Limit::MinAvailable(amount) => resolve(amount),
        Limit::MaxUnavailable(amount) => expected_count.saturating_sub(resolve(amount)),
    }
}

impl Cluster<'_> {
    fn list_covered_apps(&self) -> impl Iterator<Item = &App> {
        self.apps.iter().filter(|app| app.template.is_in_budget())
    }

    fn count_expected_pods(&self) -> u32 {
        self.list_covered_apps().map(App::get_desired_replicas).sum()
    }

    pub fn get_desired_healthy(&self) -> Option<i32> {
        Some(compute_desired_healthy(self.scenario.budget?, self.count_expected_pods()) as i32)
    }

    pub fn count_covered_pods(&self, predicate: impl Fn(&Instance) -> bool) -> i32 {
        self.list_covered_apps().flat_map(|app| &app.pods).filter(|it| predicate(it)).count() as i32
    }

    /// Whether the budget allows an eviction from `app` once every replica is healthy, with one more if it can surge.
    pub fn can_budget_allow_eviction(&self, app: usize) -> bool {
        let template = self.apps[app].template;
        let can_surge = self.get_installation().is_some()
            && self.scenario.replace_first != ReplaceFirst::Never
            && self.scenario.budget != Some(Limit::MinAvailable(Amount::Percent(100)))
            && self.opted_out_at == NEVER
            && self.apps[app].pods.iter().all(|it| it.facts.opted_out_at == NEVER)
            && template.can_surge()
            && template.lock.is_none();
        let max_healthy = (self.count_expected_pods() + u32::from(can_surge)) as i32;
        self.get_desired_healthy().is_none_or(|desired| max_healthy > desired)
    }

    pub fn sync_budget(&mut self) {
        let Some((limit, desired)) = self.scenario.budget.zip(self.get_desired_healthy()) else { return };
        let healthy = self.count_covered_pods(|it| it.pod.is_ready());
        let allowed = (healthy - desired).max(0);
        if self.budget.as_ref().is_none_or(|it| (it.allowed, it.healthy, it.desired) != (allowed, healthy, desired)) {
            self.store_budget(Budget {
                namespace: MAIN_NAMESPACE.into(),
                name: "front".into(),
                version: 0,
                selector: Some((&Labels::from_iter([BUDGET_LABEL])).into()),
                limit,
                always_allows_unready: self.scenario.always_allows_unready,
                stale: false,
                allowed,
                healthy,
                desired,
                admitted_evictions: 0,
            });
        }
    }

    fn store_budget(&mut self, budget: Budget) {
        trace!(self, "budget: {} allowed, {} healthy", budget.allowed, budget.healthy);
        self.budget = Some(Budget { version: self.allocate_version(), ..budget });
        self.publish(Kind::Budget, |cluster, _| Some(Change::Seen(Object::Budget(cluster.budget.clone()?))));
    }

    /// How many disruptions the pod's eviction takes, or `None` if the budget refuses it.
    pub fn compute_eviction_cost(&self, app: usize, index: usize) -> Option<i32> {
        let pod = &self.apps[app].pods[index].pod;
        let is_covered = self.apps[app].template.is_in_budget() && pod.is_active() && pod.phase == PodPhase::Running;
        let Some(budget) = self.budget.as_ref().filter(|_| is_covered) else { return Some(0) };
        let is_satisfied = budget.healthy >= budget.desired && budget.desired > 0;
        if !pod.is_ready() && (is_satisfied || budget.always_allows_unready) {
            Some(0)
        } else {
            (budget.allowed > 0).then_some(1)
        }
    }

    /// Charges an eviction to the budget, and returns whether the budget allows it.
    pub fn charge_eviction(&mut self, app: usize, index: usize) -> bool {
        let cost = self.compute_eviction_cost(app, index);
        if cost == Some(1) {
            let budget = self.budget.clone().unwrap();
            self.store_budget(Budget { allowed: budget.allowed - 1, ..budget });
        }
        cost.is_some()
    }
}
