//! Argo Rollouts' pods. The test plays that controller, which only makes and scales ReplicaSets.

use serde_json::{Value, json};

use crate::{
    WORLD,
    harness::{api::items, app::*, kubelet::Fate, wait_until},
};

const HASH: &str = "rollouts-pod-template-hash";

fn add_replica_set(app: &App, owner: &Value, hash: &str, replicas: usize) {
    let labels = json!({"app": "web", HASH: hash});
    let owner = json!({"apiVersion": owner["apiVersion"], "kind": "Rollout", "name": "web", "uid": owner["metadata"]["uid"], "controller": true});
    app.api.apply(&json!({
        "apiVersion": "apps/v1", "kind": "ReplicaSet",
        "metadata": {"name": format!("web-{hash}"), "namespace": app.namespace, "ownerReferences": [owner]},
        "spec": {"replicas": replicas, "selector": {"matchLabels": labels}, "template": merged(template(), json!({"metadata": {"labels": labels}}))},
    }));
}

/// A Rollout whose Service selects its stable ReplicaSet.
fn rollout(strategy: Value) -> (App<'static>, Value) {
    WORLD.define("argoproj.io", "v1alpha1", "Rollout");
    let app = WORLD.opted_in();
    let rollout = app.api.apply(&json!({
        "apiVersion": "argoproj.io/v1alpha1", "kind": "Rollout", "metadata": {"name": "web", "namespace": app.namespace},
        "spec": {"replicas": 1, "strategy": strategy, "template": template()},
    }));
    app.expose(json!({"selector": {HASH: "stable"}}));
    add_replica_set(&app, &rollout, "stable", 1);
    app.settle(1);
    wait_until("both replicas watch Rollouts", || {
        WORLD.proxy.calls().iter().filter(|call| call.is_watch() && call.path.contains("/rollouts")).count() >= 4
    });
    WORLD.wait_for_watches();
    app.count_from_here();
    (app, rollout)
}

#[test]
fn a_rollouts_last_stable_pod_is_replaced_first_although_a_canary_is_ready() {
    let (app, owner) = rollout(json!({"canary": {}}));
    let pod = app.first();
    add_replica_set(&app, &owner, "canary", 1);
    app.settle(2);
    pod.detach();
    app.assert_stays_true(1.0, "it stays in its Service", || {
        pod.evict().code == 429 && app.endpoints() == [pod.name.as_str()]
    });
    // Argo finds the pods that it must restart by any reference to one of its ReplicaSets.
    let read = pod.read();
    assert!(
        pod.owner() == "Rollout"
            && items(&read["metadata"]["ownerReferences"]).iter().any(|it| it["name"] == "web-stable")
    );
    app.set_fate(Fate::Run);
    pod.drain();
    // Argo calls a restart done only when it next sees the ReplicaSet change.
    let set = format!("/apis/apps/v1/namespaces/{}/replicasets/web-stable", app.namespace);
    wait_until("it does", || app.api.get(&set).ok()["metadata"]["annotations"]["gracedelete.io/replaced"] == pod.name);
}

#[test]
fn a_budget_that_counts_a_rollout_twice_meanwhile_still_lets_its_pod_go() {
    for budget in [json!({"minAvailable": 1}), json!({"maxUnavailable": 1}), json!({"minAvailable": "50%"})] {
        let (app, _) = rollout(json!({"blueGreen": {"activeService": "web"}}));
        app.budget("web", budget.clone());
        app.first().drain();
        app.settle(1);
        assert_eq!((app.fewest_ready(), app.pods_ever()), (1, 2), "{budget}");
    }
}

#[test]
fn a_rollout_that_never_surges_gets_no_second_copy() {
    let (app, _) = rollout(json!({"canary": {"maxSurge": "0", "maxUnavailable": 1}}));
    app.first().evict().ok();
}
