//! What each caller is told, and who deletes in the end.

use std::{collections::BTreeSet, sync::Arc};

use chrono::TimeDelta;
use parking_lot::Mutex;
use serde_json::json;

use crate::{
    WORLD,
    harness::{
        api::text,
        app::*,
        at_once,
        kubelet::{Fate, add_node},
        pause,
        pod::{parse_record, parse_time},
        wait_until,
        world::OWN_USER,
    },
};

#[test]
fn a_client_with_no_retries_succeeds_after_the_hold_or_the_replacement() {
    at_once(&[("StatefulSet", 2, build_cooperative_spec()), ("Deployment", 1, json!({}))], |(kind, replicas, spec)| {
        let app = WORLD.app(kind, *replicas, spec.clone());
        let pod = app.first();
        let _permit = WORLD.reserve_open_calls(1);
        assert_eq!(pod.delete().ok()["metadata"]["uid"], pod.uid);
        app.settle(*replicas);
        assert_eq!((app.fewest_ready(), app.pods_ever()), (1, replicas + 1));
        app.assert_deleted_gracefully();
    });
}

#[test]
fn after_25_seconds_a_delete_is_allowed_unless_someone_asked_for_the_wait() {
    let cases = [
        (json!({}), 200),
        (json!({HOLD: ""}), 429),
        (json!({DEADLINE: "5m"}), 429),
        (json!({"gracedelete.io/replace-first": "true"}), 429),
    ];
    at_once(&cases, |(annotations, code)| {
        let app = WORLD.app("Deployment", 1, annotated(annotations.clone()));
        app.set_fate(Fate::Starting);
        let pod = app.first();
        let permit = (*code == 429).then(|| WORLD.reserve_open_calls(1));
        let reply = pod.delete();
        drop(permit);
        assert_eq!((reply.code, reply.retry_after.is_some()), (*code, *code == 429), "{annotations}: {reply:?}");
        assert_eq!(app.pods_ever(), 2, "its replacement was started meanwhile");
        app.assert_stays_true(2.0, "an error means that it was not deleted", || *code == 200 || pod.is_ready());
    });
}

#[test]
fn two_concurrent_deletes_of_a_held_pod_do_not_delete_its_successor() {
    let app = WORLD.app("StatefulSet", 2, build_deadline_spec("1h"));
    let pod = app.first();
    let (users, reviewed_users) = (["ana", "ben"], Arc::new(Mutex::new(BTreeSet::new())));
    let observed = reviewed_users.clone();
    app.deny_requests("DELETE", "pods", move |request| {
        observed.lock().insert(text(&request["userInfo"]["username"]).to_owned());
        false
    });
    pod.hold(true);
    WORLD.wait_for_watches();
    let permits = WORLD.reserve_open_calls(2);
    let codes = std::thread::scope(|scope| {
        let deletes = scope.spawn(|| at_once(&users, |user| app.api.as_user(user).delete(&pod.path).code));
        wait_until("both deletes are in admission", || users.iter().all(|user| reviewed_users.lock().contains(*user)));
        pod.await_phase("Draining");
        pod.hold(false);
        deletes.join().unwrap()
    });
    drop(permits);
    assert!(codes.contains(&200) && codes.iter().all(|code| [200, 404].contains(code)), "{codes:?}");
    app.settle(2);
    app.assert_stays_true(2.0, "the successor is not deleted", || (app.pods_ever(), app.count_deleted()) == (3, 1));
}

#[test]
fn a_request_that_is_not_repeated_deletes_nothing_and_expires() {
    let app = WORLD.app("StatefulSet", 2, build_deadline_spec("1h"));
    let pod = app.first();
    let before = pod.appearance();
    pod.annotate(HOLD, Some(COOPERATIVE));
    WORLD.wait_for_watches();
    let refusal = pod.evict();
    assert_eq!((refusal.code, refusal.retry_after), (429, None));
    pod.await_phase("Released");
    app.assert_stays_true(3.0, "the released pod is not deleted", || !pod.is_deleted());
    pod.age_request();
    pod.await_appearance(&before);
    app.await_event(&["PutBack"]);
    wait_until("the outcome is counted", || WORLD.metric(&["requests_total", &app.namespace, "put_back"]) == 1.0);
}

#[test]
fn the_audit_log_names_the_client_that_deleted_or_evicted() {
    let (deleted, evicted) = (WORLD.deployment(1), WORLD.app("Deployment", 1, build_deadline_spec("1h")));
    deleted.api.as_user("ana").delete(&deleted.first().path).ok();
    assert_eq!(WORLD.plane.wait_for_removal(&deleted.namespace).user, "ana");

    let pod = evicted.first();
    pod.detach();
    evicted.set_fate(Fate::Run);
    pod.await_phase("Released");
    evicted.assert_stays_true(3.0, "the released pod is left to its drainer", || !pod.is_deleted());
    evicted.api.as_user("drainer").evict(&pod.path).ok();
    assert_eq!(WORLD.plane.wait_for_removal(&evicted.namespace).user, "drainer");
}

#[test]
fn gracedelete_deletes_for_a_controller_only_after_leaving_it_a_second_to_retry() {
    let app = WORLD.app("StatefulSet", 1, build_deadline_spec("1h"));
    let pod = app.first();
    // The StatefulSet controller's own retries are denied, so that the delete is always ours.
    app.deny_requests("DELETE", "pods", |request| request["userInfo"]["username"] == STATEFULSET);
    pod.hold(true);
    app.roll(Some("2"));
    pod.await_phase("Draining");
    app.assert_stays_true(1.5, "the held pod is not deleted", || !pod.is_deleted());
    pod.hold(false);
    pod.await_deletion();
    let (removal, record) = (WORLD.plane.wait_for_removal(&app.namespace), parse_record(&pod.history().pod));
    assert_eq!((&*removal.user, text(&record["by"])), (OWN_USER, STATEFULSET));
    assert!(removal.received_at >= parse_time(&record["phaseSince"]) + TimeDelta::seconds(1), "{removal:?}, {record}");
}

#[test]
fn one_callers_grace_period_is_not_applied_to_anothers_delete() {
    let app = WORLD.stateful_set(2);
    let pod = app.pods().remove(1);
    pod.hold(true);
    WORLD.wait_for_watches();
    assert_eq!(app.api.evict_with(&pod.path, json!({"gracePeriodSeconds": 1})).code, 429);
    app.scale(1);
    pod.hold(false);
    pod.await_deletion();
    assert_eq!(pod.history().grace_seconds, Some(33));
}

#[test]
fn a_collection_delete_waits_only_for_holds_and_is_not_told_to_repeat() {
    let app = WORLD.deployment(1);
    let pod = app.first();
    pod.hold(true);
    let refusal = app.api.delete(&app.path("pods"));
    assert_eq!((refusal.code, refusal.retry_after), (429, None));
    pod.hold(false);
    app.api.delete(&app.path("pods")).ok();
    pod.await_deletion();
}

#[test]
fn a_namespace_is_deleted_without_waiting_for_holds() {
    let app = WORLD.app("Deployment", 2, annotated(json!({HOLD: "", DEADLINE: "1h"})));
    let path = format!("/api/v1/namespaces/{}", app.namespace);
    app.api.delete(&path).ok();
    wait_until("the namespace is gone", || app.api.get(&path).code == 404);
}

#[test]
fn a_taint_eviction_is_never_refused() {
    let app = WORLD.opted_in();
    add_node(app.api, &app.namespace, "spare");
    let annotations = json!({HOLD: "", DEADLINE: "1h"});
    let pod = app.run(json!({"metadata": {"annotations": annotations}, "spec": {"nodeName": app.namespace}}));
    let taint = json!({"spec": {"taints": [{"key": "example.com/broken", "effect": "NoExecute"}]}});
    app.api.patch(&format!("/api/v1/nodes/{}", app.namespace), taint);
    pod.await_deletion();
}

#[test]
fn preemption_kubelets_pod_collection_and_pass_through_users_are_never_refused() {
    let app = WORLD.opted_in();
    let held = || app.run(json!({"metadata": {"annotations": {HOLD: ""}}}));
    let descheduler = "system:serviceaccount:kube-system:descheduler-sa";
    for user in [
        "system:kube-scheduler",
        "system:node:node-1",
        "system:serviceaccount:kube-system:pod-garbage-collector",
        descheduler,
    ] {
        app.api.as_user(user).delete(&held().path).ok();
    }
    for user in [descheduler, "system:serviceaccount:vpa:my-vertical-pod-autoscaler-updater", "system:vpa-recommender"]
    {
        app.api.as_user(user).evict(&held().path).ok();
    }
}

/// As Argo Rollouts restarts pods: it wants one, and turns to the next after each 429.
#[test]
fn a_caller_that_turns_to_the_next_pod_costs_one_pod() {
    at_once(
        &[
            ("StatefulSet", json!({})),
            ("StatefulSet", build_cooperative_spec()),
            ("Deployment", build_cooperative_spec()),
        ],
        |(kind, spec)| {
            let app = WORLD.app(kind, 4, spec.clone());
            let pods = app.pods();
            wait_until("one eviction is accepted", || {
                pause(0.5);
                pods.iter().any(|pod| pod.evict().is_ok())
            });
            wait_until("it is deleted", || pods.iter().any(Pod::is_deleted));
            app.assert_stays_true(3.0, "no other pod is deleted", || {
                pods.iter().filter(|pod| pod.is_deleted()).count() == 1
            });
            // It is 4 where the last pod's replacement was Ready before the eviction.
            assert!(app.fewest_ready() >= 3, "{kind} {spec}");
        },
    );
}
