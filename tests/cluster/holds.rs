//! Holds, and what ends them.

use chrono::TimeDelta;
use serde_json::json;

use crate::{
    WORLD,
    harness::{
        app::*,
        at_once,
        kubelet::{CRASHING, Fate, SICK, add_node},
        pod::parse_time,
        wait_until,
    },
};

const COST: &str = "controller.kubernetes.io/pod-deletion-cost";

#[test]
fn a_held_pod_that_has_stopped_serving_is_replaced_while_it_waits() {
    let app = WORLD.app("Deployment", 1, annotated(json!({DEADLINE: "1h"})));
    let pod = app.first();
    pod.annotate(SICK, Some(""));
    wait_until("it is unready", || !pod.is_ready());
    pod.hold_and_evict();
    wait_until("another pod serves", || app.pods().iter().any(Pod::is_ready));
    assert!(!pod.is_deleted());
}

#[test]
fn each_kind_of_hold_is_named_and_keeps_its_pod_from_a_controller() {
    let holds = [
        (json!({"annotations": {HOLD: ""}}), HOLD),
        (json!({"annotations": {"Hold.Gracedelete.io/x": ""}}), "Hold.Gracedelete.io/x"),
        (json!({"finalizers": [HOLD]}), HOLD),
        (json!({"finalizers": ["prot.podopslifecycle.kusionstack.io/lb"]}), "prot.podopslifecycle.kusionstack.io/lb"),
    ];
    at_once(&holds, |(metadata, name)| {
        let app = WORLD.app("StatefulSet", 1, build_deadline_spec("1h"));
        let pod = app.first();
        app.api.patch(&pod.path, json!({"metadata": metadata}));
        app.scale(0);
        let message = pod.delete_as_controller().message().to_owned();
        assert!(message.contains(name) && message.contains("at the latest"), "{message}");
        pod.await_phase("Draining");
        app.assert_stays_true(3.0, "the held pod is Ready", || pod.is_ready());
        assert_eq!(pod.read()["metadata"]["labels"][TO_DELETE], "true");
        app.api.overwrite(&pod.path, json!({"metadata": {"annotations": {*name: null}, "finalizers": null}}));
        pod.await_deletion();
    });
}

#[test]
fn raising_the_deadline_extends_a_running_hold_up_to_max_deadline() {
    let app = WORLD.app("StatefulSet", 1, build_deadline_spec("10m"));
    let pod = app.first();
    pod.hold_and_evict();
    let get_deadline = || parse_time(&pod.get_record()["deadline"]);
    let original_deadline = get_deadline();
    for (annotation, added_minutes) in [("30m", 20), ("700h", 50)] {
        pod.annotate(DEADLINE, Some(annotation));
        wait_until(&format!("{annotation} adds {added_minutes} minutes"), || {
            get_deadline() == original_deadline + TimeDelta::minutes(added_minutes)
        });
    }
    pod.backdate_record(&["phaseSince", "deadline"], 45);
    app.assert_stays_true(2.0, "it is held past the original deadline", || pod.evict().code == 429);
    pod.backdate_record(&["phaseSince", "deadline"], 15);
    pod.await_phase("Released");
    pod.evict().ok();
}

#[test]
fn the_deadline_ends_a_hold_with_a_warning() {
    let app = WORLD.app("StatefulSet", 1, build_deadline_spec("10m"));
    let pod = app.first();
    pod.hold_and_evict();
    pod.annotate(DEADLINE, Some(" 4S "));
    pod.await_phase("Released");
    pod.drain();
    app.await_event(&["Warning DeadlineExceeded", &pod.name, HOLD]);
    assert!(WORLD.logs().lines().any(|line| [&app.namespace, "WARN", HOLD].iter().all(|word| line.contains(word))));
    assert!(WORLD.metric(&["deadlines_hit", "hold"]) >= 1.0);
    wait_until("the outcome is counted", || WORLD.metric(&["requests_total", &app.namespace, "deadline"]) == 1.0);
}

#[test]
fn a_new_hold_makes_a_released_pod_wait_again() {
    let app = WORLD.stateful_set(1);
    let pod = app.first();
    pod.hold_and_evict();
    pod.hold(false);
    pod.await_phase("Released");
    pod.hold(true);
    pod.await_phase("Draining");
    assert_eq!(pod.evict().code, 429);
}

#[test]
fn a_pod_with_no_room_for_another_annotation_is_held_and_its_request_kept_alive() {
    let app = WORLD.app("StatefulSet", 1, annotated(json!({HOLD: ""})));
    let pod = app.first();
    pod.annotate("full", Some(&"x".repeat((256 << 10) - HOLD.len() - "full".len() - 10)));
    pod.hold_and_evict();
    let record = || crate::harness::kubelet::condition(&pod.read(), REQUESTED)["message"].clone();
    let first = record();
    wait_until("a later request is noted in the record", || pod.evict().code == 429 && record() != first);
    assert!(pod.read()["metadata"]["annotations"][TIMESTAMP].is_null());
    pod.hold(false);
    pod.drain();
}

#[test]
fn a_hold_ends_when_its_pods_containers_have_crashed() {
    let app = WORLD.app("StatefulSet", 1, annotated(json!({DEADLINE: "1h"})));
    let pod = app.first();
    pod.hold_and_evict();
    pod.annotate(CRASHING, Some(""));
    pod.drain();
}

#[test]
fn a_hold_keeps_evictions_off_a_job_until_it_ends_and_its_controller_can_cancel_it() {
    let spec = annotated(json!({HOLD: "", DEADLINE: "1h"}));
    let (finishing, cancelled, suspended) =
        (WORLD.app("Job", 1, spec.clone()), WORLD.app("Job", 1, spec.clone()), WORLD.app("Job", 1, spec));
    let pods = [&finishing, &cancelled, &suspended].map(App::first);
    pods.iter().for_each(Pod::hold_and_evict);
    assert!(pods[0].read()["spec"]["containers"][0]["lifecycle"].is_null());
    let exited = json!({"name": "web", "image": "", "imageID": "", "state": {"terminated": {"exitCode": 0}}});
    WORLD.api.patch(&format!("{}/status", pods[0].path), json!({"status": {"containerStatuses": [exited]}}));
    finishing.assert_stays_true(1.0, "it is kept until its phase says that it has succeeded", || {
        pods[0].evict().code == 429
    });
    WORLD.api.patch(&format!("{}/status", pods[0].path), json!({"status": {"phase": "Succeeded"}}));
    pods[0].drain();
    WORLD.api.delete_with(&cancelled.workload, json!({"propagationPolicy": "Background"})).ok();
    WORLD.api.patch(&suspended.workload, json!({"spec": {"suspend": true}}));
    pods[1..].iter().for_each(Pod::await_deletion);

    let runner = finishing.run(json!({"metadata": {"annotations": {HOLD: ""}}, "spec": {"restartPolicy": "Never"}}));
    runner.hold_and_evict();
    WORLD.api.as_user("system:serviceaccount:ci:runner").delete(&runner.path).ok();
}

#[test]
fn a_scale_down_takes_idle_pods_and_the_cost_goes_with_the_hold() {
    let app = WORLD.deployment(6);
    let pods = app.pods();
    pods[5].annotate(COST, Some("5"));
    let before: Vec<_> = pods.iter().map(Pod::appearance).collect();
    let busy = [0, 2, 5].map(|n| (&pods[n], &before[n]));
    busy.iter().for_each(|(pod, _)| pod.hold(true));
    app.scale(3);
    app.settle(3);
    assert_eq!(pods[5].read()["metadata"]["annotations"][COST], "5");
    for (pod, before) in busy {
        assert!(pod.is_ready());
        pod.hold(false);
        pod.await_appearance(before);
    }
}

#[test]
fn nothing_waits_on_a_node_that_is_about_to_go_or_has_gone() {
    let notices = [
        Some((json!({}), "aws-node-termination-handler/spot-itn")),
        Some((json!({}), "cloud.google.com/impending-node-termination")),
        Some((
            json!({"kubernetes.azure.com/scalesetpriority": "spot"}),
            "remediator.kubernetes.azure.com/unschedulable",
        )),
        None,
    ];
    at_once(&notices, |notice| {
        let (app, node) = WORLD.deploy_on_own_node(1, annotated(json!({HOLD: "", DEADLINE: "1h"})));
        let pod = app.first();
        app.set_fate(Fate::Starting);
        app.assert_stays_true(1.0, "it is held while the node is healthy", || pod.evict().code == 429);
        match notice {
            Some((labels, key)) => {
                let taints = [json!({"key": key, "effect": "NoSchedule"})];
                app.api.patch(&node, json!({"metadata": {"labels": labels}, "spec": {"taints": taints}}))
            }
            None => app.api.delete(&node).ok(),
        };
        pod.drain();
    });
}

#[test]
fn a_node_that_the_watch_has_not_reported_does_not_shorten_a_hold() {
    let app = WORLD.opted_in();
    let node_name = &app.namespace;
    let pod = app.run(merged(build_held_spec()["template"].take(), json!({"spec": {"nodeName": node_name}})));
    pod.hold_and_evict();
    app.assert_stays_true(1.0, "it is held while its node is unknown", || pod.evict().code == 429);
    add_node(app.api, node_name, "spare");
    app.assert_stays_true(1.0, "it is held once its node is known", || pod.evict().code == 429);
    assert!(parse_time(&pod.get_record()["deadline"]) > chrono::Utc::now() + TimeDelta::minutes(30));
}

#[test]
fn a_held_pod_with_a_grace_period_of_zero_is_kept_from_a_plain_delete_until_it_is_released() {
    let app = WORLD.opted_in();
    let pod =
        app.run(merged(build_held_spec()["template"].take(), json!({"spec": {"terminationGracePeriodSeconds": 0}})));
    let _permit = WORLD.reserve_open_calls(1);
    std::thread::scope(|scope| {
        let delete = scope.spawn(|| pod.delete_patiently(app.api));
        pod.await_phase("Draining");
        app.assert_stays_true(1.0, "the held pod is not deleted", || !pod.is_deleted());
        let (exit_code, output) = WORLD.cli(&["release", &pod.name, "--namespace", &app.namespace]);
        assert_eq!(exit_code, 0, "{output}");
        delete.join().unwrap().ok();
    });
    pod.await_deletion();
}
