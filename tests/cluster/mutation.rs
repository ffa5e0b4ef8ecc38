//! Which new pods are protected, and what that adds to them.

use serde_json::json;

use crate::{WORLD, harness::app::*};

const DRAIN_DELAY: &str = "gracedelete.io/drain-delay";

#[test]
fn a_pod_opts_in_or_out_by_its_own_label_in_any_letter_case() {
    let (plain, opted_in) = (WORLD.namespace(json!({})), WORLD.opted_in());
    for (app, value, protected) in [
        (&plain, None, false),
        (&plain, Some("true"), true),
        (&plain, Some("True"), true),
        (&opted_in, Some("false"), false),
        (&opted_in, Some("FALSE"), false),
    ] {
        let pod = app.try_create(json!({"metadata": {"labels": {"gracedelete.io/enabled": value}}})).ok();
        assert_eq!(pod["metadata"]["labels"][PROTECTED] == "true", protected, "{value:?}");
    }
}

#[test]
fn copy_of_a_draining_pod_starts_clean_and_is_not_delayed_twice() {
    let app = WORLD.stateful_set(2);
    let pod = app.first();
    pod.hold_and_evict();
    let original = pod.read();
    let metadata = &original["metadata"];
    assert!(metadata["labels"][TO_DELETE].is_string(), "{metadata}");
    let copy = json!({
        "metadata": {
            "labels": merged(metadata["labels"].clone(), json!({"app": "copy"})),
            "annotations": merged(metadata["annotations"].clone(), json!({DRAIN_BY: "sleep"})),
        },
        "spec": original["spec"], "status": original["status"],
    });
    let copy = app.try_create(copy).ok();
    assert!(copy["metadata"]["labels"][TO_DELETE].is_null() && copy["metadata"]["annotations"][TIMESTAMP].is_null());
    assert_eq!(copy["spec"], original["spec"]);
}

#[test]
fn copied_readiness_gate_is_removed_with_or_without_the_opt_in() {
    let foreign_gate = json!({"conditionType": "example.com/other"});
    for app in [WORLD.opted_in(), WORLD.namespace(json!({}))] {
        let copy =
            json!({"metadata": {"labels": null}, "spec": {"readinessGates": [{"conditionType": GATE}, foreign_gate]}});
        assert_eq!(app.try_create(copy).ok()["spec"]["readinessGates"], json!([foreign_gate]));
    }
}

#[test]
fn drain_by_gate_gets_the_delay_and_an_event_that_names_its_replacement() {
    let mut app = WORLD.opted_in();
    app.deploy("Deployment", 1, annotated(json!({DRAIN_BY: "gate"})));
    app.settle(1);
    let spec = app.first().read()["spec"].take();
    assert_eq!(spec["containers"][0]["lifecycle"], json!({"preStop": {"sleep": {"seconds": 3}}}));
    assert!(spec["readinessGates"].is_null());
    app.await_event(&["Warning IgnoredAnnotation Deployment", "replace gate with sleep"]);
}

#[test]
fn namespace_annotations_apply_unless_the_pod_has_its_own() {
    let app = WORLD.opted_in();
    app.expose(json!({"ports": [{"port": 80, "targetPort": 8080}]}));
    let annotations = json!({DRAIN_BY: "sleep", DRAIN_DELAY: "7s", "gracedelete.io/add-startup-probe": "true"});
    app.api.patch(&format!("/api/v1/namespaces/{}", app.namespace), json!({"metadata": {"annotations": annotations}}));
    WORLD.wait_for_watches();
    for (own_delay, expected_seconds) in [(None, 7), (Some("9s"), 9)] {
        let pod = app.try_create(json!({"metadata": {"annotations": {DRAIN_DELAY: own_delay}}})).ok();
        let container = &pod["spec"]["containers"][0];
        assert_eq!(container["lifecycle"]["preStop"]["sleep"]["seconds"], expected_seconds);
        assert_eq!(container["startupProbe"]["tcpSocket"]["port"], 8080);
    }
}

#[test]
fn sleep_longer_than_the_grace_period_becomes_a_valid_native_sleep() {
    let probe = json!({"tcpSocket": {"port": 80}, "terminationGracePeriodSeconds": 6});
    let hook = json!({"preStop": {"exec": {"command": ["sh", "-c", "sleep 600"]}}});
    let containers = json!([{"name": "web", "image": "web", "livenessProbe": probe}, {"name": "agent", "image": "agent", "lifecycle": hook}]);
    let pod = json!({"metadata": {"annotations": {DRAIN_BY: "sleep"}}, "spec": {"containers": containers}});
    let spec = WORLD.opted_in().try_create(pod).ok()["spec"].take();
    assert_eq!(spec["containers"][1]["lifecycle"], json!({"preStop": {"sleep": {"seconds": 33}}}));
    assert_eq!(spec["containers"][0]["livenessProbe"]["terminationGracePeriodSeconds"], 9);
    assert_eq!(spec["terminationGracePeriodSeconds"], 33);
}

#[test]
fn mirror_pods_and_kube_system_are_left_alone() {
    let mirror =
        json!({"metadata": {"annotations": {"kubernetes.io/config.mirror": "x"}}, "spec": {"nodeName": "node-0"}});
    assert!(WORLD.opted_in().try_create(mirror).ok()["metadata"]["labels"][PROTECTED].is_null());
    let pod = merged(template(), json!({"metadata": {"name": "dns", "labels": {"gracedelete.io/enabled": "true"}}}));
    let created = WORLD.api.post("/api/v1/namespaces/kube-system/pods?dryRun=All", pod).ok();
    assert!(created["metadata"]["labels"][PROTECTED].is_null());
}

#[test]
fn a_bad_override_gets_a_warning_that_names_it() {
    let app = WORLD.opted_in();
    let annotations = json!({"gracedelete.io/deadline": "10", "gracedelete.io/drain-delay": "soon\r\nX: y"});
    let warnings = app.try_create(json!({"metadata": {"annotations": annotations}})).warnings;
    assert_eq!(warnings.len(), 2, "{warnings:?}");
    assert!(warnings[0].contains("gracedelete.io/deadline") && warnings[0].contains("needs a unit"), "{warnings:?}");
    assert!(warnings[1].contains("gracedelete.io/drain-delay"), "{warnings:?}");
}

#[test]
fn a_bad_or_misspelt_annotation_in_a_template_is_one_event_on_the_workload() {
    let app = WORLD.app("Deployment", 3, annotated(json!({"gracedelete.io/drainDelay": "5s", DEADLINE: "10"})));
    app.await_event(&["Warning IgnoredAnnotation Deployment", "drainDelay", "did you mean gracedelete.io/drain-delay"]);
    app.await_event(&["Warning IgnoredAnnotation Deployment", DEADLINE, "needs a unit"]);
    let old = app.pods();
    app.roll(Some("2"));
    old.iter().for_each(Pod::await_deletion);
    assert_eq!(app.events().len(), 2);
}

#[test]
fn a_legal_pod_is_protected_whatever_it_contains() {
    let container = json!({"name": "web", "image": "web", "env": [{"name": "LIST", "value": ",".repeat(510_000)}]});
    let pod = WORLD.opted_in().try_create(json!({"spec": {"containers": [container]}})).ok();
    assert_eq!(pod["metadata"]["labels"][PROTECTED], "true");
}
