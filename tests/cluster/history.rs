//! Each outcome of a wait, as `history`, the admission warning, the Event and the metrics report it.

use serde_json::{Value, json};

use crate::{
    WORLD,
    harness::{
        api::{Reply, items, text},
        app::*,
        drain::run_drainer_during,
        kubelet::{Fate, SICK},
        pause, wait_until,
    },
};

fn read_history(app: &App, extra_args: &[&str]) -> Value {
    let (code, output) = WORLD.cli(&[&["history", "-n", &app.namespace, "-o", "json"], extra_args].concat());
    assert_eq!(code, 0, "{output}");
    serde_json::from_str(&output).unwrap()
}

/// Waits for the namespace's only entry, and asserts its outcome and its cause there and in the metrics.
#[track_caller]
fn assert_outcome(app: &App, outcome: &str, cause: &str) -> Value {
    wait_until("the history has an entry", || {
        pause(0.3);
        !items(&read_history(app, &[])["items"]).is_empty()
    });
    let history = read_history(app, &[]);
    let [entry] = items(&history["items"]) else { panic!("expected one entry: {history}") };
    assert_eq!((text(&entry["outcome"]), text(&entry["cause"])), (outcome, cause), "{entry}");
    let labels = [format!("outcome=\"{outcome}\""), format!("cause=\"{cause}\"")];
    assert_eq!(WORLD.metric(&["outcomes_total", &app.namespace, &labels[0], &labels[1]]), 1.0);
    entry.clone()
}

/// Asserts that `reply` has one warning, and the pod one Warning Event with `reason`, and that both contain `expected`.
#[track_caller]
fn assert_warned(app: &App, reply: &Reply, reason: &str, expected: &str) {
    assert!(reply.is_ok() && reply.warnings.len() == 1 && reply.warnings[0].contains(expected), "{reply:?}");
    app.await_event(&[&format!("Warning {reason} Pod"), expected]);
    assert_eq!(app.events().iter().filter(|event| event.starts_with("Warning")).count(), 1, "{:?}", app.events());
}

/// Retries as a drainer does, and returns the first reply that is not a 429.
fn evict_until_accepted(pod: &Pod) -> Reply {
    let mut reply = Reply::default();
    wait_until("the eviction is accepted", || {
        pause(0.3);
        reply = pod.evict();
        reply.code != 429
    });
    reply
}

#[test]
fn delete_of_a_sole_replica_that_starts_slowly_counts_down_to_the_call_limit_and_warns() {
    let app = WORLD.deployment(1);
    app.set_fate(Fate::Starting);
    let pod = app.first();
    let reply = std::thread::scope(|scope| {
        let delete = scope.spawn(|| pod.delete());
        pod.await_phase("AwaitingReplacement");
        let status: Value =
            serde_json::from_str(&WORLD.cli(&["status", "-n", &app.namespace, "-o", "json"]).1).unwrap();
        // The deadline is 60 s.
        assert!(status["items"][0]["secondsLeft"].as_u64().unwrap() <= 25, "{status}");
        delete.join().unwrap()
    });
    assert_warned(&app, &reply, "DeadlineExceeded", "a delete call waits for at most 25s");
    let entry = assert_outcome(&app, "not_replaced", "call_timeout");
    assert!(entry["secondsWaited"].as_u64() >= Some(25) && text(&entry["detail"]).ends_with("is starting"), "{entry}");
    assert_eq!(WORLD.metric(&["requests_total", &app.namespace, "deadline"]), 1.0);
}

#[test]
fn replaced_pod_gets_no_warning_and_is_listed_with_a_summary() {
    let app = WORLD.app("Deployment", 1, build_deadline_spec("10m"));
    let pod = app.first();
    let reply = evict_until_accepted(&pod);
    assert!(reply.is_ok() && reply.warnings.is_empty(), "{reply:?}");
    let entry = assert_outcome(&app, "replaced", "");
    let fields = ["namespace", "workload", "pod", "by", "request"].map(|field| &entry[field]);
    assert_eq!(json!(fields), json!([app.namespace, "deployment/web", pod.name, "admin", ["eviction"]]));
    let seconds = &entry["secondsWaited"];
    let expected_summary = json!([{
        "namespace": app.namespace, "workload": "deployment/web", "waitCount": 1, "totalSeconds": seconds,
        "longestSeconds": seconds, "outcomes": {"replaced": 1},
    }]);
    assert_eq!(read_history(&app, &["--since", " 12H"])["summary"], expected_summary);
    assert_eq!(read_history(&app, &["--since", "1ms"])["items"], json!([]));
    assert!(!app.events().iter().any(|event| event.starts_with("Warning")), "{:?}", app.events());

    let table = WORLD.cli(&["history", "-n", &app.namespace]).1;
    let lines: Vec<_> = table.lines().collect();
    assert!(lines.len() == 5 && lines[1].contains(&pod.name) && lines[4].ends_with("1 replaced"), "{table}");
    assert!(WORLD.cli(&["history", "-A"]).1.lines().any(|line| line.starts_with(&app.namespace)));
    let (code, output) = WORLD.cli(&["history", "--install-namespace", "default"]);
    assert!(code == 1 && output.contains("in the namespace default does not exist"), "{output}");
}

#[test]
fn pod_that_is_evicted_once_its_replacement_makes_room_in_the_budget_counts_as_replaced() {
    let app = WORLD.deployment(1);
    app.budget("web", json!({"minAvailable": 1}));
    assert!(evict_until_accepted(&app.first()).warnings.is_empty());
    assert_outcome(&app, "replaced", "");
}

#[test]
fn eviction_that_waited_only_for_its_budget_is_listed() {
    let (app, node_path) = WORLD.deploy_on_own_node(2, json!({}));
    let (budget_path, pods) = (app.budget("web", json!({"maxUnavailable": 1})), app.pods());
    pods[0].annotate(SICK, Some(""));
    app.wait_for_allowed_disruptions(&budget_path, 0);
    app.set_fate(Fate::Unschedulable);
    WORLD.cordon_node(&node_path);
    pods[1].detach();
    pods[0].annotate(SICK, None);
    assert!(evict_until_accepted(&pods[1]).warnings.is_empty());
    assert_outcome(&app, "budget_allowed", "");
}

#[test]
fn pod_of_a_parallel_surge_gets_an_event_when_it_is_detached() {
    let (app, node_path) = WORLD.deploy_on_own_node(2, json!({}));
    app.budget("web", json!({"minAvailable": 2}));
    app.set_fate(Fate::Starting);
    WORLD.cordon_node(&node_path);
    let pod = app.first();
    run_drainer_during(std::slice::from_ref(&pod), || app.await_event(&["Normal AwaitingReplacement Pod", &pod.name]));
}

#[test]
fn replacement_that_misses_the_deadline_is_reported() {
    let app = WORLD.app("Deployment", 1, build_deadline_spec("3s"));
    app.set_fate(Fate::Starting);
    assert_warned(&app, &evict_until_accepted(&app.first()), "DeadlineExceeded", "its deadline has passed");
    assert_outcome(&app, "not_replaced", "deadline");
}

#[test]
fn unschedulable_replacement_is_reported() {
    let app = WORLD.deployment(1);
    app.set_fate(Fate::Unschedulable);
    assert_warned(&app, &app.first().delete(), "DeadlineExceeded", "the replacement is Unschedulable");
    assert_outcome(&app, "not_replaced", "unschedulable");
}

#[test]
fn crashing_replacement_is_reported() {
    let app = WORLD.app("Deployment", 1, build_deadline_spec("10m"));
    app.set_fate(Fate::CrashLoop);
    assert_warned(&app, &evict_until_accepted(&app.first()), "WaitAborted", "CrashLoopBackOff");
    assert_outcome(&app, "not_replaced", "crash_loop");
}

#[test]
fn full_quota_is_reported() {
    let app = WORLD.app("Deployment", 1, build_deadline_spec("10m"));
    app.exhaust_pod_quota(1);
    assert_warned(&app, &evict_until_accepted(&app.first()), "WaitAborted", "its ReplicaSet cannot create pods");
    assert_outcome(&app, "not_replaced", "create_failed");
}

#[test]
fn denied_detach_is_reported() {
    let app = WORLD.app("Deployment", 1, build_deadline_spec("10m"));
    app.deny_requests("UPDATE", "pods", |_| true);
    assert_warned(&app, &evict_until_accepted(&app.first()), "WaitAborted", "denied the change of its ownerReferences");
    assert_outcome(&app, "not_replaced", "detach_denied");
}

#[test]
fn interrupted_node_is_reported_as_the_cause_of_a_cut_hold() {
    let (app, node_path) = WORLD.deploy_on_own_node(1, annotated(json!({DEADLINE: "10m", REPLACE_FIRST: "false"})));
    let pod = app.first();
    pod.hold_and_evict();
    WORLD.set_taint(&node_path, Some("aws-node-termination-handler/spot-itn"));
    assert_warned(&app, &evict_until_accepted(&pod), "DeadlineExceeded", "has an interruption taint");
    assert_outcome(&app, "hold_cut_short", "node_interrupted");
}

#[test]
fn manual_release_is_reported() {
    let app = WORLD.app("Deployment", 1, build_deadline_spec("10m"));
    let pod = app.first();
    pod.detach();
    assert_eq!(WORLD.cli(&["release", &pod.name, "-n", &app.namespace]).0, 0);
    assert_warned(&app, &pod.evict(), "WaitAborted", "released with `gracedelete release`");
    assert_outcome(&app, "not_replaced", "manual_release");
}

#[test]
fn forced_delete_of_a_held_pod_is_reported() {
    let app = WORLD.app("StatefulSet", 1, build_held_spec());
    let pod = app.first();
    pod.hold_and_evict();
    let reply = app.api.delete_with(&pod.path, json!({"gracePeriodSeconds": 0}));
    assert_warned(&app, &reply, "WaitAborted", "a request bypassed the wait");
    assert_outcome(&app, "hold_cut_short", "bypassed");
}

#[test]
fn lifted_hold_is_listed() {
    let app = WORLD.app("StatefulSet", 1, build_cooperative_spec());
    assert!(evict_until_accepted(&app.first()).warnings.is_empty());
    assert_eq!(assert_outcome(&app, "hold_lifted", "")["workload"], "statefulset/web");
}

#[test]
fn hold_that_reaches_its_deadline_is_reported() {
    let app = WORLD.app("StatefulSet", 1, annotated(json!({HOLD: "", DEADLINE: "3s"})));
    assert_warned(&app, &evict_until_accepted(&app.first()), "DeadlineExceeded", HOLD);
    assert_eq!(assert_outcome(&app, "hold_cut_short", "deadline")["detail"], HOLD);
}

#[test]
fn restored_pod_is_listed_as_expired_or_cancelled() {
    for cause in ["expired", "cancelled"] {
        let app = WORLD.app("StatefulSet", 1, build_held_spec());
        let pod = app.first();
        pod.hold_and_evict();
        match cause {
            "expired" => pod.age_request(),
            _ => assert_eq!(WORLD.cli(&["cancel", &pod.name, "-n", &app.namespace]).0, 0),
        }
        assert_outcome(&app, "restored", cause);
    }
}

#[test]
fn only_a_wait_for_that_ran_out_is_listed() {
    let app = WORLD.opted_in();
    for message in ["Completed after 15s", "error: cannot listen", "DeadlineExceeded after 75s: jobs is 2\u{1b}[2J"] {
        let pod = app.run(json!({"metadata": {"annotations": {"gracedelete.io/wait-for": "connections"}}}));
        let state = json!({"terminated": {"exitCode": 0, "message": message}});
        let status = json!({"name": "gracedelete-wait", "state": state, "image": "gracedelete", "imageID": ""});
        app.api.patch(&format!("{}/status", pod.path), json!({"status": {"initContainerStatuses": [status]}}));
    }
    let entry = assert_outcome(&app, "wait_for_cut_short", "deadline");
    assert_eq!((&entry["secondsWaited"], text(&entry["detail"])), (&json!(75), "jobs is 2 [2J"));
}

#[test]
fn request_that_passes_at_once_is_not_listed() {
    let app = WORLD.deployment(4);
    let pods = app.pods();
    for reply in [pods[0].delete(), pods[1].evict()] {
        assert!(reply.is_ok() && reply.warnings.is_empty(), "{reply:?}");
    }
    // Entries are stored in order, so this one shows that no earlier one is still pending.
    let held = app.run(json!({"metadata": {"labels": {"app": "other"}, "annotations": {HOLD: COOPERATIVE}}}));
    evict_until_accepted(&held);
    assert_eq!(assert_outcome(&app, "hold_lifted", "")["pod"], held.name);
}
