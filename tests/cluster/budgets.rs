//! Evictions under disruption budgets.

use serde_json::{Value, json};

use crate::{
    WORLD,
    harness::{
        app::*,
        at_once,
        drain::run_drainer_during,
        kubelet::{Fate, SICK},
        wait_until,
    },
};

fn assert_drain_stays_within_budget(policy: &str, spec: Value) {
    let app = WORLD.app("StatefulSet", 6, spec);
    app.budget("web", json!({"maxUnavailable": 2, "unhealthyPodEvictionPolicy": policy}));
    at_once(&app.pods(), Pod::drain);
    app.settle(6);
    assert!(app.fewest_ready() >= 4, "only {} were Ready", app.fewest_ready());
    assert_eq!(app.pods_ever(), 12);
    app.assert_deleted_gracefully();
}

#[test]
fn evictions_at_once_stay_within_a_budget_that_guards_unready_pods() {
    assert_drain_stays_within_budget("IfHealthyBudget", build_cooperative_spec());
}

#[test]
fn evictions_at_once_stay_within_a_budget_that_always_allows_unready_pods() {
    assert_drain_stays_within_budget("AlwaysAllow", build_cooperative_spec());
}

#[test]
fn concurrent_evictions_of_pods_without_holds_stay_within_the_budget() {
    assert_drain_stays_within_budget("AlwaysAllow", json!({}));
}

#[test]
fn only_as_many_held_pods_enter_draining_as_the_budget_allows() {
    let app = WORLD.app("StatefulSet", 5, build_held_spec());
    app.wait_for_allowed_disruptions(&app.budget("web", json!({"maxUnavailable": 2})), 2);
    let pods = app.pods();
    let count_labelled = || app.count_pods(|pod| pod["metadata"]["labels"][TO_DELETE] == "true");
    let assert_two_are_draining = |queued_count| {
        wait_until("each pod is draining or queued", || {
            assert!(count_labelled() <= 2, "more than 2 pods have {TO_DELETE}");
            (app.count_in_phase("Draining"), app.count_in_phase("AwaitingBudget")) == (2, queued_count)
        });
        app.assert_stays_true(2.0, "2 pods have the to-delete label", || count_labelled() == 2);
    };
    run_drainer_during(&pods, || {
        assert_two_are_draining(3);
        let draining = pods.iter().find(|pod| pod.phase() == "Draining").unwrap();
        draining.hold(false);
        draining.await_deletion();
        assert_two_are_draining(2);
    });
    assert_eq!((app.count_deleted(), app.fewest_ready()), (1, 4));
}

#[test]
fn an_unready_pod_is_evicted_only_where_its_budget_lets_unready_pods_go() {
    let app = WORLD.app("StatefulSet", 2, build_cooperative_spec());
    let pod = app.first();
    pod.annotate(SICK, Some(""));
    wait_until("the pod is unready", || !pod.is_ready());
    app.wait_for_allowed_disruptions(&app.budget("web", json!({"minAvailable": 2})), 0);
    run_drainer_during(std::slice::from_ref(&pod), || {
        pod.await_phase("AwaitingBudget");
        app.assert_stays_true(2.0, "the budget blocks it", || pod.phase() == "AwaitingBudget");
    });
    app.budget("web", json!({"minAvailable": 2, "unhealthyPodEvictionPolicy": "AlwaysAllow"}));
    pod.drain();
}

#[test]
fn a_drain_that_is_given_up_disturbs_one_pod() {
    at_once(&[json!({}), build_cooperative_spec()], |spec| {
        let app = WORLD.app("StatefulSet", 3, spec.clone());
        app.wait_for_allowed_disruptions(&app.budget("web", json!({"maxUnavailable": 1})), 1);
        app.set_fate(Fate::Starting);
        at_once(&app.pods(), Pod::evict);
        let count_disturbed = || {
            let histories = app.histories();
            histories
                .iter()
                .filter(|it| it.deleted.is_some() || it.pod["metadata"]["labels"][TO_DELETE] == "true")
                .count()
        };
        wait_until("a pod is deleted or told to stop", || count_disturbed() > 0);
        app.set_fate(Fate::Run);
        wait_until("3 pods are Ready", || app.pods().iter().filter(|pod| pod.is_ready()).count() == 3);
        app.assert_stays_true(3.0, &format!("1 pod is disturbed with {spec}"), || count_disturbed() == 1);
    });
}

#[test]
fn a_held_pod_is_not_labelled_and_its_deadline_is_paused_while_its_budget_refuses() {
    let app = WORLD.app("StatefulSet", 2, annotated(json!({HOLD: "", DEADLINE: "10m"})));
    app.budget("web", json!({"minAvailable": 2}));
    let pod = app.first();
    wait_until("the refusal names the budget", || pod.evict().message().contains("budget web allows no disruption"));
    pod.backdate_record(&["phaseSince", "deadline"], 30);
    app.assert_stays_true(2.0, "it has no to-delete label", || {
        pod.evict().code == 429 && pod.read()["metadata"]["labels"][TO_DELETE].is_null()
    });
    app.budget("web", json!({"minAvailable": 1}));
    pod.await_phase("Draining");
    app.assert_stays_true(0.0, "its hold applies", || pod.evict().message().contains(&format!("held by {HOLD}")));
    pod.hold(false);
    pod.drain();
    app.assert_deleted_gracefully();
}

#[test]
fn a_released_pod_is_not_evicted_once_its_budget_refuses() {
    at_once(&["IfHealthyBudget", "AlwaysAllow"], |policy| {
        let app = WORLD.app("StatefulSet", 3, build_deadline_spec("1h"));
        let budget_path = app.budget("web", json!({"maxUnavailable": 1, "unhealthyPodEvictionPolicy": policy}));
        let pods = app.pods();
        pods[0].hold_and_evict();
        pods[1].annotate(SICK, Some(""));
        app.wait_for_allowed_disruptions(&budget_path, 0);
        pods[0].hold(false);
        pods[0].await_phase("Released");
        app.assert_stays_true(2.0, "the budget blocks it", || pods[0].evict().code == 429 && pods[0].is_ready());
    });
}

#[test]
fn two_budgets_block_an_eviction_as_they_do_in_the_api_server() {
    let app = WORLD.app("StatefulSet", 2, build_cooperative_spec());
    for name in ["one", "two"] {
        app.budget(name, json!({"maxUnavailable": 2}));
    }
    let pod = app.first();
    assert_eq!(app.api.evict_with(&pod.path, json!({"dryRun": ["All"]})).code, 500);
    wait_until("the refusal says why", || pod.evict().message().contains("more than one budget"));
    assert_eq!(pod.phase(), "AwaitingBudget");
}

#[test]
fn a_plain_delete_overtakes_an_eviction_that_awaits_its_budget() {
    let app = WORLD.app("StatefulSet", 2, build_cooperative_spec());
    app.budget("web", json!({"minAvailable": 2}));
    let pod = app.first();
    assert_eq!(pod.evict().code, 429);
    pod.await_phase("AwaitingBudget");
    let _permit = WORLD.reserve_open_calls(1);
    pod.delete().ok();
    pod.await_deletion();
    app.assert_deleted_gracefully();
}
