//! What happens while a pod waits for its replacement.

use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::{TimeDelta, Utc};
use serde_json::json;

use crate::{
    WORLD,
    harness::{
        app::*,
        at_once,
        drain::run_drainer_during,
        kubelet::{Fate, SICK},
        pod::parse_time,
        wait_until,
    },
};

fn deploy_sole_replica(deadline: &str) -> App<'static> {
    WORLD.app("Deployment", 1, annotated(json!({DEADLINE: deadline})))
}

#[test]
fn the_refusal_names_the_replacement_and_the_deadline_ends_the_wait_for_one_that_never_comes() {
    let fates = [(Fate::Unschedulable, "is Unschedulable: no room"), (Fate::Starting, "is starting")];
    at_once(&fates, |(fate, words)| {
        let app = deploy_sole_replica("30s");
        let pod = app.first();
        app.set_fate(*fate);
        let mut message = String::new();
        wait_until("the refusal says why", || {
            message = pod.evict().message().into();
            message.contains(words)
        });
        assert!(app.pods().iter().any(|new| new.uid != pod.uid && message.contains(&new.name)), "{message}");
        assert!(!message.contains("budget"), "{message}");
        pod.drain();
        app.await_event(&["Warning DeadlineExceeded", words]);
    });
}

#[test]
fn a_delete_does_not_wait_long_for_a_replacement_that_cannot_be_scheduled() {
    let app = deploy_sole_replica("1h");
    app.set_fate(Fate::Unschedulable);
    let _permit = WORLD.reserve_open_calls(1);
    app.first().delete().ok();
}

#[test]
fn a_scheduling_gated_replacement_counts_as_unschedulable() {
    let app = deploy_sole_replica("1h");
    let patch =
        json!([{"op": "add", "path": "/spec/schedulingGates", "value": [{"name": "kueue.x-k8s.io/admission"}]}]);
    let encoded_patch = BASE64_STANDARD.encode(patch.to_string());
    app.other_webhook(
        "Mutating",
        "CREATE",
        "pods",
        move |_| json!({"allowed": true, "patchType": "JSONPatch", "patch": encoded_patch}),
    );
    let dry_run_pod = merged(template(), json!({"metadata": {"name": "dry-run"}}));
    wait_until("new pods get a scheduling gate", || {
        app.api.post(&app.path("pods?dryRun=All"), dry_run_pod.clone()).ok()["spec"]["schedulingGates"].is_array()
    });
    let pod = app.first();
    wait_until("the refusal names the cause", || pod.evict().message().contains("is Unschedulable"));
    let _permit = WORLD.reserve_open_calls(1);
    pod.delete().ok();
}

#[test]
fn a_crashing_replacement_ends_the_wait_before_the_deadline() {
    at_once(&[true, false], |is_eviction| {
        let app = deploy_sole_replica("1h");
        let pod = app.first();
        app.set_fate(Fate::CrashLoop);
        if *is_eviction {
            pod.drain();
        } else {
            let _permit = WORLD.reserve_open_calls(1);
            pod.delete().ok();
        }
        pod.await_deletion();
        assert_eq!(app.get_max_active_count(), 2, "a replacement was tried");
        app.set_fate(Fate::Run);
        app.settle(1);
    });
}

#[test]
fn a_crashing_replacement_does_not_end_the_wait_while_the_budget_refuses() {
    let app = deploy_sole_replica("1h");
    app.budget("web", json!({"minAvailable": 1}));
    let pod = app.first();
    app.set_fate(Fate::CrashLoop);
    wait_until("the refusal names the crash", || pod.evict().message().contains("CrashLoopBackOff"));
    app.assert_stays_true(2.0, "it is detached and refused", || pod.evict().code == 429 && pod.owner() == "Deployment");
    app.set_fate(Fate::Run);
    pod.drain();
    assert_eq!((app.fewest_ready(), app.pods_ever()), (1, 2));
}

#[test]
fn a_full_quota_ends_the_wait_and_the_pod_goes_from_its_replica_set() {
    let app = deploy_sole_replica("1h");
    app.exhaust_pod_quota(1);
    let _permit = WORLD.reserve_open_calls(1);
    let deleted = app.first().delete().ok();
    assert!(
        deleted["metadata"]["ownerReferences"][0]["kind"] == "ReplicaSet"
            && deleted["metadata"]["ownerReferences"][1].is_null()
    );
}

#[test]
fn the_old_pod_serves_until_the_new_one_has_been_ready_for_min_ready_seconds() {
    let app = WORLD.app("Deployment", 1, merged(build_deadline_spec("1h"), json!({"minReadySeconds": 500})));
    let pod = app.first();
    wait_until("the refusal counts the seconds", || pod.evict().message().contains("s of 500s"));
    app.assert_stays_true(2.0, "the eviction is refused", || pod.evict().code == 429);
    // The remaining seconds end by the controller's timer, with no further event.
    let replacement = app.pods().into_iter().find(|other| other.uid != pod.uid).unwrap();
    replacement.set_conditions(json!([{"type": "Ready", "lastTransitionTime": Utc::now() - TimeDelta::seconds(497)}]));
    pod.await_phase("Released");
    pod.evict().ok();
}

#[test]
fn an_eviction_waits_past_the_deadline_for_a_slow_starter_within_its_limits_but_not_after_a_ready_flap() {
    let autoscaler = json!({"spec": {"taints": [{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}]}});
    let spot = json!({"metadata": {"labels": {"karpenter.sh/capacity-type": "spot"}}});
    // The old pod's age when it last turned Ready, and the wait. With `None` the wait ends at the deadline.
    let cases = [
        (json!({}), json!({}), 200, Some(400)),
        (json!({"progressDeadlineSeconds": 450, "minReadySeconds": 100}), json!({}), 200, Some(450)),
        (json!({}), autoscaler, 200, Some(100)),
        (json!({}), spot, 200, None),
        (build_deadline_spec("90s"), json!({}), 200, None),
        (json!({}), json!({}), 310, None),
    ];
    at_once(&cases, |(spec, node_patch, ready_age_seconds, expected_seconds)| {
        let (app, node_path) = WORLD.deploy_on_own_node(1, spec.clone());
        app.api.patch(&node_path, node_patch.clone());
        let pod = app.first();
        let ready_time =
            parse_time(&pod.read()["metadata"]["creationTimestamp"]) + TimeDelta::seconds(*ready_age_seconds);
        pod.set_conditions(json!([{"type": "Ready", "lastTransitionTime": ready_time}]));
        WORLD.wait_for_watches();
        app.set_fate(Fate::Starting);
        wait_until("the refusal names the replacement", || pod.evict().message().contains("is starting"));
        let record = pod.get_record();
        let expected_end = expected_seconds
            .map_or(parse_time(&record["deadline"]), |it| parse_time(&record["phaseSince"]) + TimeDelta::seconds(it));
        assert_eq!(
            parse_time(&record["until"]),
            expected_end,
            "{spec} on {node_patch}, Ready at {ready_age_seconds} s"
        );
    });
}

#[test]
fn a_released_pod_waits_again_if_its_replacement_dies() {
    let app = deploy_sole_replica("5m");
    let pod = app.first();
    pod.detach();
    app.set_fate(Fate::Run);
    pod.await_phase("Released");
    app.pods().iter().filter(|new| new.uid != pod.uid).for_each(|new| new.annotate(SICK, Some("")));
    pod.await_phase("AwaitingReplacement");
}

#[test]
fn when_a_request_expires_it_is_the_replacement_that_goes() {
    let own_cost = annotated(json!({"controller.kubernetes.io/pod-deletion-cost": "7"}));
    at_once(&[(json!({}), false), (own_cost, false), (json!({}), true)], |(spec, is_held)| {
        let app = WORLD.app("Deployment", 1, spec.clone());
        let pod = app.first();
        let before = pod.appearance();
        pod.hold(*is_held);
        pod.detach();
        app.set_fate(Fate::Run);
        wait_until("the pod has been replaced", || ["Draining", "Released"].contains(&&*pod.phase()));
        pod.age_request();
        app.settle(1);
        pod.hold(false);
        pod.await_appearance(&before);
        assert!(pod.is_ready(), "{spec}");
    });
}

#[test]
fn the_last_good_pod_outlives_rollouts_whose_pods_cannot_start() {
    at_once(&[10, 0], |history| {
        let app = WORLD.app(
            "Deployment",
            1,
            merged(annotated(json!({DEADLINE: "2s"})), json!({"revisionHistoryLimit": history})),
        );
        app.budget("web", json!({"minAvailable": 1}));
        let pod = app.first();
        pod.detach();
        run_drainer_during(std::slice::from_ref(&pod), || {
            for revision in ["2", "3"] {
                app.roll(Some(revision));
                app.wait_for_observed_generation();
                app.assert_stays_true(2.0, "it is Ready during the rollout", || pod.is_ready());
            }
        });
        pod.age_request();
        app.assert_stays_true(3.0, "it is Ready after its request has expired", || pod.is_ready());
        app.set_fate(Fate::Run);
        pod.await_deletion();
        app.settle(1);
        assert_eq!(app.fewest_ready(), 1);
    });
}

/// Changes the Deployment while its only pod waits for a replacement, and checks how that ends.
fn in_mid_wait(replicas: usize, change: impl FnOnce(&App)) {
    let app = deploy_sole_replica("5m");
    app.budget("web", json!({"minAvailable": 1}));
    let pod = app.first();
    pod.detach();
    change(&app);
    app.set_fate(Fate::Run);
    pod.drain();
    app.settle(replicas);
    assert!(app.pods().iter().all(|pod| pod.owner() == "ReplicaSet"));
    assert_eq!(app.fewest_ready(), replicas.min(1));
    app.assert_deleted_gracefully();
}

#[test]
fn scaling_up_in_mid_wait_ends_well() {
    in_mid_wait(3, |app| app.scale(3));
}

#[test]
fn scaling_to_zero_in_mid_wait_ends_well() {
    in_mid_wait(0, |app| app.scale(0));
}

#[test]
fn a_rollback_in_mid_wait_ends_well() {
    in_mid_wait(1, |app| {
        for revision in [Some("2"), None] {
            app.roll(revision);
            app.wait_for_observed_generation();
            app.assert_stays_true(2.0, "1 pod is Ready", || app.fewest_ready() == 1);
        }
    });
}

#[test]
fn deleting_the_deployment_in_mid_wait_ends_well() {
    in_mid_wait(0, |app| drop(app.api.delete(&app.workload).ok()));
}
