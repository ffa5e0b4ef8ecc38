//! Explicit scenarios of cordons and drains.

use crate::{
    comparison::{Comparison, assert_promises_kept},
    scenario::{Action, Caller, MAX_UNAVAILABLE_ONE, MIN_AVAILABLE_ONE, NEVER, Obstacle, SECOND, Scenario, Template},
};

const SLOW_APP: Template = Template { replicas: 8, max_surge: 3, startup: 20 * SECOND, ..Template::DEFAULT };

fn build_drain(app: Template, caller: Caller) -> Scenario {
    Scenario::new(app, &[(2 * SECOND, Action::Drain { caller, node_count: 1 })]).with_budget(MAX_UNAVAILABLE_ONE)
}

#[test]
fn cordon_without_a_drain_starts_no_replacement() {
    let scenario = Scenario::new(Template::DEFAULT, &[(SECOND, Action::Cordon), (60 * SECOND, Action::Cordon)]);
    assert_eq!(assert_promises_kept(&scenario.with_budget(MIN_AVAILABLE_ONE)).product.deletion_times, [[NEVER]]);
}

#[test]
fn drain_under_a_budget_takes_at_most_half_the_time_of_a_sleep() {
    for caller in [Caller::EVICT, Caller::KARPENTER] {
        let scenario = build_drain(SLOW_APP, caller);
        let report = assert_promises_kept(&scenario);
        let [end, baseline_end] = [&report.product, &report.baseline].map(|it| it.compute_drain_end(&scenario, 1));
        assert!(2 * end <= baseline_end && baseline_end != NEVER, "{end} ms against {baseline_end} ms");
        assert_eq!(report.product.list_deleted_pods(), Vec::from_iter(0..8));
        assert_eq!(report.comparison, Comparison::Equal);
    }
}

#[test]
fn full_quota_leaves_a_drain_as_fast_as_with_a_sleep() {
    let obstacle = Some((Obstacle::Quota { extra_pods: 0 }, SECOND..600 * SECOND));
    let scenario = Scenario { obstacle, ..build_drain(Template { replicas: 3, ..SLOW_APP }, Caller::EVICT) };
    assert_promises_kept(&scenario).product.assert_outcomes(&["CreateFailed", "equally fast drain"]);
}

#[test]
fn abandoned_drain_deletes_the_extra_pods_and_no_other() {
    let product = assert_promises_kept(&build_drain(SLOW_APP, Caller { timeout: Some(0), ..Caller::EVICT })).product;
    product.assert_outcomes(&["detached in parallel", "rejoined"]);
    assert_eq!(product.list_deleted_pods().into_iter().filter(|pod| *pod < 8).count(), 1);
}

#[test]
fn pods_without_a_delay_are_not_evicted_side_by_side() {
    let app = Template { replicas: 3, predates_opt_in: true, ..Template::DEFAULT };
    let report = assert_promises_kept(&Scenario { balancer_lag: 4 * SECOND, ..build_drain(app, Caller::EVICT) });
    assert_eq!((report.comparison, report.product.harm[0].downtime), (Comparison::Equal, 0));
}

#[test]
fn shared_budget_gets_no_parallel_surge() {
    let app = Template { replicas: 3, ..SLOW_APP };
    let product = assert_promises_kept(&Scenario { apps: vec![app, app], ..build_drain(app, Caller::EVICT) }).product;
    product.assert_outcomes(&["equally fast drain"]);
    assert!(!product.outcomes.contains("detached"));
}

#[test]
fn replacement_under_a_shared_budget_does_not_cost_another_app_its_last_ready_pod() {
    let app = Template { replicas: 2, ..Template::DEFAULT };
    let apps = vec![app, Template { startup: SECOND, ..Template::DEFAULT }];
    let product = assert_promises_kept(&Scenario { apps, ..build_drain(app, Caller::EVICT) }).product;
    assert_eq!([product.harm[0].max_unready_count, product.harm[1].max_unready_count], [1, 0]);
}

#[test]
fn karpenter_drain_ends_although_its_retries_stop_for_longer_than_a_request_lasts() {
    let app = Template { startup: 180 * SECOND, ..Template::DEFAULT };
    let product = assert_promises_kept(&build_drain(app, Caller::KARPENTER)).product;
    product.assert_outcomes(&["Karpenter skipped a retry", "evicted for Karpenter"]);
    assert!(product.deletion_times[0][0] < 184 * SECOND && product.harm[0].downtime == 0, "{product:?}");
}
