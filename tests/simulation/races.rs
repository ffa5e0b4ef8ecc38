//! Races that random histories rarely hit. Each scenario runs with every combination of a few lags and offsets.

use std::collections::BTreeSet;

use gracedelete::model::{budget::Limit, workload::Amount};

use crate::{
    comparison::check_scenario,
    scenario::{
        Action, Caller, Fault, Kind, MAX_UNAVAILABLE_ONE, MAX_WATCH_LAG, MIN_AVAILABLE_ONE, SECOND, Scenario, Template,
    },
};

const TWO_REPLICAS: Template = Template { replicas: 2, ..Template::DEFAULT };
const HELD_APP: Template = Template { is_held: true, ..Template::DEFAULT };

/// Varies the watch lags and the time of the last step. Some run must reach `expected_outcome`.
#[track_caller]
fn assert_promises_kept_at_any_timing(mut scenario: Scenario, expected_outcome: &str) {
    let lags = [[0, 0], [0, 60], [0, MAX_WATCH_LAG], [MAX_WATCH_LAG, 0]];
    let (last_step_at, mut outcomes) = (scenario.steps.last().unwrap().at, BTreeSet::new());
    for (webhook_lags, controller_lags) in lags.into_iter().flat_map(|webhook| lags.map(|it| (webhook, it))) {
        for offset in [0, 30, 300] {
            scenario.watch_lags = [webhook_lags, lags[0], controller_lags];
            scenario.steps.last_mut().unwrap().at = last_step_at + offset;
            scenario.seed += 1;
            let report = check_scenario(&scenario, false).unwrap_or_else(|error| panic!("{error} in {scenario:?}"));
            outcomes.extend(report.product.outcomes);
        }
    }
    assert!(outcomes.contains(expected_outcome), "expected {expected_outcome} in {outcomes:?}");
}

#[test]
fn release_for_an_eviction_does_not_apply_to_a_delete() {
    let evict_once = Caller { timeout: Some(0), ..Caller::EVICT };
    let steps = [(SECOND, Action::RequestAll(evict_once)), (2 * SECOND, Action::RequestAll(Caller::DELETE))];
    assert_promises_kept_at_any_timing(Scenario::new(TWO_REPLICAS, &steps).with_budget(MIN_AVAILABLE_ONE), "detached");
}

#[test]
fn last_ready_pod_stays_while_its_budget_lags_a_scale_up() {
    let scenario = Scenario::new(Template::DEFAULT, &[(SECOND, Action::Scale(2)), (SECOND, Action::EVICT)]);
    assert_promises_kept_at_any_timing(scenario.with_budget(MAX_UNAVAILABLE_ONE), "evicted");
}

#[test]
fn budget_may_count_a_ready_pod_before_the_pod_watch_reports_it() {
    let steps = [(SECOND, Action::DRAIN), (9500, Action::RequestAll(Caller::EVICT))];
    assert_promises_kept_at_any_timing(Scenario::new(TWO_REPLICAS, &steps).with_budget(MIN_AVAILABLE_ONE), "evicted");
}

#[test]
fn held_pod_is_not_told_to_stop_while_its_budget_lags_an_eviction() {
    let scenario = Scenario::new(Template { replicas: 3, ..HELD_APP }, &[(SECOND, Action::DRAIN)]);
    assert_promises_kept_at_any_timing(scenario.with_budget(Limit::MaxUnavailable(Amount::Pods(2))), "AwaitingBudget");
}

#[test]
fn watches_that_disagree_about_a_surplus_delete_nothing() {
    let steps = [(SECOND, Action::Scale(1)), (31 * SECOND, Action::Scale(2))];
    assert_promises_kept_at_any_timing(Scenario::new(Template { replicas: 2, ..HELD_APP }, &steps), "hold expired");
}

#[test]
fn request_ends_although_a_denial_has_outlasted_its_cause() {
    let scenario = Scenario::new(HELD_APP, &[(2 * SECOND, Action::EVICT), (12 * SECOND, Action::RollOut)]);
    let fault = Some((Fault::UpdatesDenied, SECOND..11 * SECOND));
    assert_promises_kept_at_any_timing(Scenario { fault, ..scenario }, "Detach");
}

#[test]
fn review_is_answered_in_time_although_its_last_call_hangs() {
    let app = Template { startup: 35 * SECOND, ..Template::DEFAULT };
    for fault in [Fault::ReadsHang, Fault::WritesHang] {
        let scenario = Scenario::new(app, &[(SECOND, Action::DELETE)]);
        let fault = Some((fault, 20 * SECOND..60 * SECOND));
        assert_promises_kept_at_any_timing(Scenario { fault, ..scenario }, "call_timeout");
    }
}

#[test]
fn open_delete_does_not_hit_the_successor_of_its_pod() {
    let app = Template { kind: Kind::StatefulSet { is_parallel: false }, ..HELD_APP };
    let steps = [(2 * SECOND, Action::DELETE), (3 * SECOND, Action::RemoveHolds), (4 * SECOND, Action::RollOut)];
    let fault = Some((Fault::WritesHang, SECOND..3 * SECOND));
    assert_promises_kept_at_any_timing(Scenario { fault, ..Scenario::new(app, &steps) }, "other_pod");
}
