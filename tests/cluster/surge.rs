//! Replacements that start side by side when a drain meets an exhausted budget.

use serde_json::{Value, json};

use crate::{
    WORLD,
    harness::{app::*, at_once, drain::run_drainer_during, kubelet::Fate, pod::parse_record, wait_until},
};

const REPLICAS: usize = 6;

/// [`REPLICAS`] pods on one node, under a budget that allows `allowed_count` disruptions, and the node's path. New pods
/// do not turn Ready. A `max_surge` of null is the default, 25%.
fn deploy_with_budget(max_surge: Value, budget: Value, allowed_count: usize) -> (App<'static>, String) {
    let strategy = json!({"strategy": {"rollingUpdate": {"maxSurge": max_surge, "maxUnavailable": 0}}});
    let (app, node_path) = WORLD.deploy_on_own_node(REPLICAS, strategy);
    app.wait_for_allowed_disruptions(&app.budget("web", budget), allowed_count);
    app.set_fate(Fate::Starting);
    app.wait_for_next_second();
    (app, node_path)
}

/// Waits until the budget has let `evicted_count` of `pods` go and `surge_count` others are detached, and asserts that
/// this stays so. A drainer must be running.
#[track_caller]
fn assert_surge(app: &App, pods: &[Pod], evicted_count: usize, surge_count: usize) {
    let get_counts = || (pods.iter().filter(|pod| pod.is_deleted()).count(), app.count_detached());
    wait_until(&format!("{evicted_count} pods are evicted and {surge_count} detached"), || {
        assert!(app.count_detached() <= surge_count, "more than {surge_count} pods are detached");
        get_counts() == (evicted_count, surge_count)
    });
    app.assert_stays_true(3.0, "no further pod is evicted or detached", || {
        get_counts() == (evicted_count, surge_count)
    });
}

#[test]
fn a_drain_starts_max_surge_replacements_side_by_side_and_keeps_the_budget() {
    let cases = [
        (json!(3), json!({"maxUnavailable": 1}), None, 1, 3),
        (Value::Null, json!({"minAvailable": "60%"}), Some("ToBeDeletedByClusterAutoscaler"), 2, 2),
        (json!("50%"), json!({"minAvailable": REPLICAS}), None, 0, 3),
    ];
    at_once(&cases, |(max_surge, budget, taint, allowed_count, surge_count)| {
        let (app, node_path) = deploy_with_budget(max_surge.clone(), budget.clone(), *allowed_count);
        match taint {
            Some(_) => WORLD.set_taint(&node_path, *taint),
            None => WORLD.cordon_node(&node_path),
        }
        let pods = app.pods();
        run_drainer_during(&pods, || {
            assert_surge(&app, &pods, *allowed_count, *surge_count);
            wait_until("all replacements exist", || app.pods_ever() == REPLICAS + allowed_count + surge_count);
            app.set_fate(Fate::Run);
            pods.iter().for_each(Pod::await_deletion);
        });
        app.settle(REPLICAS);
        assert_eq!((app.get_max_active_count(), app.pods_ever()), (REPLICAS + surge_count, 2 * REPLICAS), "{budget}");
        assert!(app.fewest_ready() >= REPLICAS - allowed_count, "{} Ready under {budget}", app.fewest_ready());
        app.assert_deleted_gracefully();
    });
}

#[test]
fn evictions_from_an_uncordoned_node_start_no_parallel_surge() {
    // A budget that refuses at full health still gets one replacement at a time.
    at_once(
        &[(json!({"maxUnavailable": 1}), 1, 0), (json!({"minAvailable": REPLICAS}), 0, 1)],
        |(budget, allowed_count, surge_count)| {
            let (app, _) = deploy_with_budget(json!(3), budget.clone(), *allowed_count);
            let pods = app.pods();
            run_drainer_during(&pods, || assert_surge(&app, &pods, *allowed_count, *surge_count));
        },
    );
}

#[test]
fn a_drain_during_a_rollout_starts_no_surge() {
    let (app, node_path) = deploy_with_budget(json!(3), json!({"maxUnavailable": 1}), 1);
    let pods = app.pods();
    app.roll(Some("2"));
    wait_until("the rollout has used its maxSurge", || app.pods_ever() == REPLICAS + 3);
    app.wait_for_observed_generation();
    WORLD.cordon_node(&node_path);
    run_drainer_during(&pods, || assert_surge(&app, &pods, 1, 0));
    assert_eq!(app.get_max_active_count(), REPLICAS + 3);
}

#[test]
fn a_budget_that_is_shared_with_another_workload_or_a_bare_pod_gets_no_surge() {
    at_once(&[true, false], |is_workload| {
        let (app, node_path) = deploy_with_budget(json!(3), json!({"minAvailable": REPLICAS - 1}), 1);
        let pods = app.pods();
        app.set_fate(Fate::Run);
        let labels = json!({"app": "web", "tier": "other"});
        let other_template = merged(template(), json!({"metadata": {"labels": labels}}));
        if *is_workload {
            app.api.apply(&json!({
                "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "other", "namespace": app.namespace},
                "spec": {"replicas": 1, "selector": {"matchLabels": labels}, "template": other_template},
            }));
        } else {
            app.create(other_template);
        }
        app.settle(REPLICAS + 1);
        app.wait_for_allowed_disruptions(&app.budget("web", json!({"minAvailable": REPLICAS - 1})), 2);
        app.set_fate(Fate::Starting);
        WORLD.cordon_node(&node_path);
        run_drainer_during(&pods, || assert_surge(&app, &pods, 2, 0));
    });
}

#[test]
fn an_eviction_passes_as_soon_as_the_budget_allows_whatever_became_of_its_replacement() {
    at_once(&[Fate::Starting, Fate::Unschedulable, Fate::CrashLoop], |fate| {
        let (app, node_path) = deploy_with_budget(json!(2), json!({"maxUnavailable": 1}), 1);
        app.set_fate(*fate);
        WORLD.cordon_node(&node_path);
        let pods = app.pods();
        run_drainer_during(&pods, || assert_surge(&app, &pods, 1, 2));
        app.wait_for_allowed_disruptions(&app.budget("web", json!({"maxUnavailable": 2})), 1);
        let detached = pods.iter().find(|pod| pod.owner() == "Deployment").unwrap();
        assert_eq!(detached.evict().code, 201, "with a replacement that is {fate:?}");
    });
}

#[test]
fn a_full_quota_leaves_no_pod_detached_and_the_drain_ends_once_the_budget_allows() {
    let (app, node_path) = deploy_with_budget(json!(3), json!({"minAvailable": REPLICAS}), 0);
    let quota_path = app.exhaust_pod_quota(REPLICAS);
    WORLD.cordon_node(&node_path);
    let pods = app.pods();
    run_drainer_during(&pods, || {
        wait_until("the surge is abandoned and its pods have rejoined", || {
            app.count_pods(|pod| parse_record(pod)["denied"] == "CreateFailed") > 0 && app.count_detached() == 0
        });
        assert_eq!((app.count_deleted(), app.pods_ever()), (0, REPLICAS));
        app.api.delete(&quota_path).ok();
        app.set_fate(Fate::Run);
        app.budget("web", json!({"minAvailable": REPLICAS - 1}));
        pods.iter().for_each(Pod::await_deletion);
    });
    app.settle(REPLICAS);
    assert!(app.fewest_ready() >= REPLICAS - 1 && app.count_detached() == 0);
}

#[test]
fn a_drain_that_is_given_up_restores_its_pods_and_deletes_the_surplus_replacements() {
    let (app, node_path) = deploy_with_budget(json!(3), json!({"maxUnavailable": 1}), 1);
    WORLD.cordon_node(&node_path);
    let pods = app.pods();
    let appearances: Vec<_> = pods.iter().map(Pod::appearance).collect();
    run_drainer_during(&pods, || assert_surge(&app, &pods, 1, 3));

    let remaining: Vec<_> = pods.iter().zip(&appearances).filter(|(pod, _)| !pod.is_deleted()).collect();
    app.set_fate(Fate::Run);
    wait_until("the replacements are Ready", || app.pods().iter().filter(|pod| pod.is_ready()).count() == REPLICAS + 3);
    // The queued requests expire first, or a slot that becomes free would start a replacement for one of them.
    for owner in ["ReplicaSet", "Deployment"] {
        pods.iter().filter(|pod| pod.owner() == owner && !pod.phase().is_empty()).for_each(Pod::age_request);
    }
    remaining.iter().for_each(|(pod, appearance)| pod.await_appearance(appearance));
    app.settle(REPLICAS);
    assert!(remaining.iter().all(|(pod, _)| pod.is_ready()));
    assert_eq!(app.pods_ever(), REPLICAS + 4);
}

#[test]
fn a_surge_ends_when_its_node_is_uncordoned_or_a_rollout_starts() {
    at_once(&[true, false], |is_uncordoned| {
        let (app, node_path) = deploy_with_budget(json!(3), json!({"maxUnavailable": 1}), 1);
        WORLD.cordon_node(&node_path);
        let pods = app.pods();
        // The drainer keeps retrying, so no request expires.
        run_drainer_during(&pods, || {
            assert_surge(&app, &pods, 1, 3);
            if *is_uncordoned {
                app.api.overwrite(&node_path, json!({"spec": {"unschedulable": false, "taints": []}}));
            } else {
                app.roll(Some("2"));
                app.wait_for_observed_generation();
            }
            let max_pod_count = if *is_uncordoned { REPLICAS } else { REPLICAS + 3 };
            let has_ended = || app.count_detached() == 0 && app.count_pods(|_| true) <= max_pod_count;
            wait_until("the detached pods have rejoined and their replacements are deleted", has_ended);
            app.assert_stays_true(2.0, "no pod is detached again", || app.count_detached() == 0);
        });
        assert_eq!(app.fewest_ready(), REPLICAS - 1, "is_uncordoned: {is_uncordoned}");
    });
}
