//! A controller that never asks again strands nothing, and one whose mind changes gets its pod back.

use serde_json::json;

use crate::{
    WORLD,
    harness::{app::*, at_once, wait_until},
};

#[test]
fn a_stateful_set_of_held_pods_rolls_and_scales_down_each_pod_once() {
    at_once(&["OrderedReady", "Parallel"], |policy| {
        let app = WORLD.app("StatefulSet", 3, merged(build_cooperative_spec(), json!({"podManagementPolicy": policy})));
        let old = app.pods();
        app.roll(Some("2"));
        old.iter().for_each(Pod::await_deletion);
        app.settle(3);
        assert_eq!((app.pods_ever(), app.fewest_ready()), (6, 2), "{policy}");
        app.scale(1);
        app.settle(1);
        assert_eq!((app.pods_ever(), app.fewest_ready()), (6, 1), "{policy}");
        app.assert_deleted_gracefully();
    });
}

#[test]
fn a_held_pod_whose_owner_was_deleted_goes_when_the_hold_does() {
    let kinds = ["Deployment", "StatefulSet", "ReplicationController"];
    let cases: Vec<_> = kinds.iter().flat_map(|kind| [(kind, "Background"), (kind, "Foreground")]).collect();
    at_once(&cases, |(kind, policy)| {
        let app = WORLD.app(kind, 1, annotated(json!({HOLD: "", DEADLINE: "10m"})));
        let pod = app.first();
        app.api.delete_with(&app.workload, json!({"propagationPolicy": policy})).ok();
        pod.await_phase("Draining");
        // The garbage collector's back-off has grown past any silence after which a request could lapse.
        pod.age_request();
        app.assert_stays_true(3.0, "it is held", || !pod.is_deleted() && pod.phase() == "Draining");
        pod.hold(false);
        pod.await_deletion();
        wait_until("its owner is gone", || app.api.get(&app.workload).code == 404);
        assert_eq!(app.pods_ever(), 1);
    });
}

#[test]
fn an_orphaned_pod_is_not_deleted() {
    let app = WORLD.app("StatefulSet", 1, annotated(json!({HOLD: ""})));
    let pod = app.first();
    assert_eq!(pod.delete_as_controller().code, 403);
    app.api.delete_with(&app.workload, json!({"propagationPolicy": "Orphan"})).ok();
    wait_until("the pod has no owner", || pod.owner().is_empty());
    pod.hold(false);
    app.assert_stays_true(3.0, "it is Ready", || pod.is_ready());
}

#[test]
fn a_controllers_request_lapses_when_its_owner_wants_the_pod_again() {
    let app = WORLD.app("StatefulSet", 2, build_deadline_spec("1h"));
    let pod = app.pods().remove(1);
    pod.hold(true);
    let before = pod.appearance();
    app.scale(1);
    pod.await_phase("Draining");
    app.scale(2);
    pod.await_appearance(&before);
}

#[test]
fn a_held_pod_with_no_grace_period_is_still_held_from_its_controller() {
    let spec = json!({"template": {"spec": {"terminationGracePeriodSeconds": 0}}});
    let app = WORLD.app("StatefulSet", 1, merged(spec, build_deadline_spec("1h")));
    let pod = app.first();
    assert_eq!(pod.read()["spec"]["terminationGracePeriodSeconds"], 0);
    pod.hold(true);
    app.scale(0);
    pod.await_phase("Draining");
    app.assert_stays_true(3.0, "it is held", || !pod.is_deleted());
    pod.hold(false);
    pod.await_deletion();
}
