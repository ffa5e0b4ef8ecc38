//! Controllers that pick another victim after a refusal lose no more pods than they asked for.

use serde_json::json;

use crate::{
    WORLD,
    harness::{app::*, at_once, kubelet::NODES, wait_until},
};

/// A rollout deletes `pods` in any order, so each deletion gets a timeout of its own.
#[track_caller]
fn wait_for_all_deletions(pods: &[Pod]) {
    for count in 1..=pods.len() {
        wait_until(&format!("{count} pods are deleted"), || {
            pods.iter().filter(|pod| pod.is_deleted()).count() >= count
        });
    }
}

#[test]
fn scaling_held_pods_from_40_to_10_deletes_exactly_30() {
    let app = WORLD.app("Deployment", 40, build_cooperative_spec());
    app.scale(10);
    app.settle(10);
    assert_eq!((app.count_deleted(), app.fewest_ready(), app.pods_ever()), (30, 10, 40));
    app.assert_deleted_gracefully();
}

#[test]
fn sets_that_drain_in_place_lose_exactly_their_surplus() {
    for kind in ["ReplicaSet", "ReplicationController"] {
        let app = WORLD.app(kind, 12, build_cooperative_spec());
        app.scale(4);
        app.settle(4);
        assert_eq!((app.count_deleted(), app.fewest_ready(), app.pods_ever()), (8, 4, 12), "{kind}");
        app.assert_deleted_gracefully();
    }
}

#[test]
fn scaling_down_and_up_again_during_holds_deletes_no_extra_pod() {
    // A Deployment's surplus pods are detached and replaced. A bare ReplicaSet's are needed again.
    at_once(&[("Deployment", 4), ("ReplicaSet", 0)], |(kind, detached_count)| {
        let app = WORLD.app(kind, 10, build_held_spec());
        let pods = app.pods();
        app.scale(6);
        wait_until("the surplus is draining", || {
            (app.count_in_phase("Draining"), app.count_detached()) == (4, *detached_count)
        });
        app.scale(10);
        // A ReplicaSet that has not seen the scale-up yet would rightly delete a pod whose hold is lifted.
        app.wait_for_observed_generation();
        wait_until("the scale-up is seen", || {
            (app.count_in_phase("Draining"), app.pods_ever()) == (*detached_count, 10 + detached_count)
        });
        pods.iter().for_each(|pod| pod.hold(false));
        app.settle(10);
        app.assert_stays_true(2.0, "only detached pods are deleted", || app.count_deleted() == *detached_count);
        assert!(app.fewest_ready() >= 6, "{kind}");
    });
}

#[test]
fn a_rollout_keeps_full_capacity_and_raises_no_failed_delete() {
    let app = WORLD.app(
        "Deployment",
        6,
        merged(build_cooperative_spec(), json!({"strategy": {"rollingUpdate": {"maxSurge": 2, "maxUnavailable": 0}}})),
    );
    let old = app.pods();
    app.roll(Some("2"));
    wait_for_all_deletions(&old);
    app.settle(6);
    assert_eq!((app.fewest_ready(), app.pods_ever()), (6, 12));
    assert!(!app.event_reasons().contains(&"FailedDelete".into()));
    app.assert_deleted_gracefully();
}

#[test]
fn a_daemon_set_rolls_one_pod_at_a_time_and_its_pods_sleep() {
    let app = WORLD.app("DaemonSet", NODES, json!({}));
    let old = app.pods();
    let spec = old[0].read()["spec"].take();
    assert_eq!(spec["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"], 3);
    app.roll(Some("2"));
    wait_for_all_deletions(&old);
    app.settle(NODES);
    assert_eq!((app.fewest_ready(), app.pods_ever()), (NODES - 1, 2 * NODES));
}

#[test]
fn a_replica_sets_request_with_no_surplus_lapses() {
    let app = WORLD.app("Deployment", 2, build_held_spec());
    let pod = app.first();
    let before = pod.appearance();
    assert_eq!(app.api.as_controller("replicaset-controller").delete(&pod.path).code, 404);
    wait_until("the pod is restored", || {
        assert!(pod.read()["metadata"]["labels"][TO_DELETE].is_null());
        pod.appearance() == before
    });
    assert_eq!(app.count_deleted(), 0);
}

#[test]
fn a_held_sleeping_pod_is_not_deleted_on_top_of_the_sibling_that_went_in_its_place() {
    let app = WORLD.app("ReplicaSet", 2, annotated(json!({HOLD: "", DRAIN_BY: "sleep"})));
    let pods = app.pods();
    app.scale(1);
    wait_until("one is chosen", || pods.iter().any(|pod| pod.phase() == "Draining"));
    let (chosen, sibling) = if pods[0].phase() == "Draining" { (&pods[0], &pods[1]) } else { (&pods[1], &pods[0]) };
    sibling.hold(false);
    sibling.annotate("controller.kubernetes.io/pod-deletion-cost", Some("-1"));
    sibling.await_deletion();
    chosen.hold(false);
    app.settle(1);
    assert_eq!((app.fewest_ready(), app.pods_ever()), (1, 2));
}

#[test]
fn a_replica_sets_late_delete_of_a_detached_pod_is_answered_with_404() {
    let app = WORLD.deployment(1);
    let pod = app.first();
    pod.detach();
    assert_eq!(app.api.as_controller("replicaset-controller").delete(&pod.path).code, 404);
    assert!(pod.read()["metadata"].is_object() && pod.read()["metadata"]["deletionTimestamp"].is_null());
}
