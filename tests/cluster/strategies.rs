//! A detached pod follows its Deployment's strategy when the template changes.

use serde_json::{Value, json};

use crate::{
    WORLD,
    harness::{app::*, at_once, kubelet::Fate, wait_until},
};

/// Strategies that let a sole replica go before any new pod is available.
fn list_replacing_strategies() -> [Value; 2] {
    [json!({"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 1}}), json!({"type": "Recreate", "rollingUpdate": null})]
}

/// Changes the pod template, and with it the fields of the Deployment's spec that `spec` has.
fn change_template(app: &App, mut spec: Value) {
    spec["template"] = json!({"metadata": {"annotations": {"revision": "2"}}});
    app.api.overwrite(&app.workload, json!({"spec": spec}));
    app.wait_for_observed_generation();
}

#[test]
fn a_detached_pod_is_deleted_after_a_template_change_although_no_new_pod_is_ready() {
    at_once(&list_replacing_strategies(), |strategy| {
        let app = WORLD.app("Deployment", 1, build_deadline_spec("1h"));
        let pod = app.first();
        pod.detach();
        change_template(&app, json!({"strategy": strategy}));
        pod.await_deletion();
        app.set_fate(Fate::Run);
        app.settle(1);
    });
}

#[test]
fn an_outdated_detached_pod_is_deleted_only_after_its_hold() {
    at_once(&list_replacing_strategies(), |strategy| {
        let app = WORLD.app("Deployment", 1, build_deadline_spec("1h"));
        let pod = app.first();
        pod.hold(true);
        pod.detach();
        change_template(&app, json!({"strategy": strategy}));
        pod.await_phase("Draining");
        app.assert_stays_true(3.0, "the held pod is Ready", || pod.is_ready());
        pod.hold(false);
        pod.await_deletion();
    });
}

#[test]
fn a_paused_deployment_keeps_its_detached_pod_until_it_is_resumed() {
    at_once(&list_replacing_strategies(), |strategy| {
        let app = WORLD.app("Deployment", 1, build_deadline_spec("1h"));
        let pod = app.first();
        pod.detach();
        change_template(&app, json!({"strategy": strategy, "paused": true}));
        app.assert_stays_true(3.0, "it is not deleted", || pod.is_ready());
        app.api.patch(&app.workload, json!({"spec": {"paused": false}}));
        pod.await_deletion();
    });
}

#[test]
fn an_outdated_detached_pod_stays_until_max_unavailable_allows_its_deletion() {
    let strategy = json!({"strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 1}}});
    let app = WORLD.app("Deployment", 3, merged(annotated(json!({REPLACE_FIRST: "true", DEADLINE: "1h"})), strategy));
    let pods = app.pods();
    pods[..2].iter().for_each(Pod::detach);
    change_template(&app, json!({}));
    app.assert_stays_true(3.0, "at least 2 pods are Ready", || app.fewest_ready() >= 2);
    app.set_fate(Fate::Run);
    wait_until("the rollout has replaced every pod", || pods.iter().all(Pod::is_deleted));
    app.settle(3);
    assert!(app.fewest_ready() >= 2);
}
