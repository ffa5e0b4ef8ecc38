//! What ordinary work costs, and what is allowed at once.

use serde_json::json;

use crate::{
    WORLD,
    harness::{app::*, at_once, kubelet::Fate, wait_until},
};

#[test]
fn an_ordinary_rollout_and_scale_down_cost_no_call_and_drop_no_sleep() {
    at_once(&["Deployment", "StatefulSet"], |kind| {
        let app = WORLD.app(kind, 4, json!({}));
        let old = app.pods();
        app.roll(Some("2"));
        old.iter().for_each(Pod::await_deletion);
        app.settle(4);
        app.scale(2);
        app.settle(2);
        app.assert_deleted_gracefully();
        assert!(app.list_pod_calls().is_empty(), "{kind}: {:#?}", app.calls());
    });
}

#[test]
fn an_eviction_that_a_budget_or_no_service_makes_safe_is_one_read() {
    let (budgeted, serviceless) = (WORLD.deployment(3), WORLD.deployment(1));
    serviceless.api.delete(&serviceless.path("services/web")).ok();
    budgeted.wait_for_allowed_disruptions(&budgeted.budget("web", json!({"maxUnavailable": 1})), 1);
    for app in [&budgeted, &serviceless, &WORLD.stateful_set(2)] {
        app.first().evict().ok();
        assert_eq!(app.list_pod_calls().iter().map(|call| &*call.method).collect::<Vec<_>>(), ["GET"]);
    }
}

#[test]
fn a_pod_that_receives_no_traffic_is_deleted_with_no_sleep_and_no_replacement_first() {
    let mut app = WORLD.opted_in();
    app.deploy("Deployment", 1, json!({}));
    app.settle(1);
    app.set_fate(Fate::Starting);
    let deleted = app.first().delete().ok();
    assert!(deleted["spec"]["containers"][0]["lifecycle"].is_null(), "{deleted}");
    assert_eq!(deleted["metadata"]["deletionGracePeriodSeconds"], 30);
    assert!(app.list_pod_calls().is_empty(), "{:#?}", app.calls());
}

#[test]
fn what_needs_no_wait_is_allowed_with_no_write() {
    let app = WORLD.opted_in();
    let held = json!({"metadata": {"annotations": {HOLD: ""}}});
    let [dry, forced, finished, other, lost] = [(); 5].map(|()| app.run(held.clone()));
    let unprotected =
        app.run(merged(held.clone(), json!({"metadata": {"labels": {"gracedelete.io/enabled": "false"}}})));
    app.api.patch(&format!("{}/status", finished.path), json!({"status": {"phase": "Succeeded"}}));
    app.set_fate(Fate::Unschedulable);
    let pending = app.create(held);

    app.api.delete_with(&dry.path, json!({"dryRun": ["All"]})).ok();
    app.api.evict_with(&dry.path, json!({"dryRun": ["All"]})).ok();
    app.api.delete_with(&forced.path, json!({"gracePeriodSeconds": 0})).ok();
    let wrong = json!({"preconditions": {"uid": lost.uid}});
    assert_eq!(app.api.delete_with(&other.path, wrong.clone()).code, 409);
    assert_eq!(app.api.evict_with(&other.path, wrong).code, 409);
    for pod in [&finished, &unprotected, &pending] {
        pod.delete().ok();
    }
    app.assert_stays_true(0.0, "the other pods are Ready", || dry.is_ready() && other.is_ready());
    let writes: Vec<_> = app.calls().into_iter().filter(|call| call.is_write()).collect();
    assert!(writes.is_empty(), "{writes:#?}");
}

#[test]
fn each_phase_gets_one_event_however_many_refusals_there_are() {
    let app = WORLD.app("StatefulSet", 2, build_deadline_spec("1h"));
    let pod = app.first();
    pod.hold_and_evict();
    app.assert_stays_true(3.0, "it is refused", || pod.evict().code == 429);
    pod.hold(false);
    // An eviction of a pod without a hold does not wait for the release.
    pod.await_phase("Released");
    pod.drain();
    wait_until("the last Event is stored", || app.events().concat().contains("Released"));
    let mut events = app.events();
    events.sort();
    assert!(events.len() == 2 && events[0].starts_with("Normal Draining Pod: eviction by admin"), "{events:?}");
}
