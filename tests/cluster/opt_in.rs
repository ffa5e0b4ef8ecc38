//! Pods that were running before the opt-in, or go on running after it.

use serde_json::json;

use crate::{
    WORLD,
    harness::{app::*, at_once, policy::is_from_user, wait_until, world::OWN_USER},
};

fn count_protected(app: &App) -> usize {
    app.pods().iter().filter(|pod| pod.read()["metadata"]["labels"][PROTECTED] == "true").count()
}

#[test]
fn a_running_pod_is_replaced_first_with_no_restart() {
    let mut app = WORLD.namespace(json!({}));
    app.expose(json!({}));
    app.deploy("Deployment", 1, json!({}));
    app.settle(1);
    app.count_from_here();
    app.set_opt_in(Some("True"));
    wait_until("it has the label", || count_protected(&app) == 1);
    let lacking = || WORLD.metric(&["unprotected_pods", &app.namespace]);
    wait_until("it is counted as having no sleep yet", || lacking() == 1.0);
    WORLD.wait_for_watches();
    app.first().drain();
    app.settle(1);
    assert_eq!((app.fewest_ready(), app.pods_ever()), (1, 2));
    wait_until("its replacement lacks nothing", || lacking() == 0.0);
}

#[test]
fn opting_a_pod_or_a_namespace_out_takes_the_label_off_and_ends_its_request() {
    let app = WORLD.stateful_set(3);
    let pods = app.pods();
    pods[2].label("gracedelete.io/enabled", Some("false"));
    wait_until("the pod has lost the label", || count_protected(&app) == 2);
    pods[0].hold_and_evict();
    app.set_opt_in(None);
    wait_until("all have", || count_protected(&app) == 0);
    app.settle(3);
    pods[1].label("gracedelete.io/enabled", Some("true"));
    wait_until("one has opted in by itself", || count_protected(&app) == 1);
}

#[test]
fn an_exempt_namespace_is_not_labelled() {
    let pod = merged(template(), json!({"metadata": {"name": "exempt", "labels": {"gracedelete.io/enabled": "true"}}}));
    WORLD.api.post("/api/v1/namespaces/kube-system/pods", pod).ok();
    let later = WORLD.namespace(json!({}));
    later.run(json!({})).label("gracedelete.io/enabled", Some("true"));
    wait_until("a later pod has the label", || count_protected(&later) == 1);
    assert!(
        WORLD.api.get("/api/v1/namespaces/kube-system/pods/exempt").ok()["metadata"]["labels"][PROTECTED].is_null()
    );
}

#[test]
fn a_policy_that_denies_the_label_on_one_pod_does_not_keep_it_from_the_others() {
    let mut app = WORLD.namespace(json!({}));
    app.deploy("StatefulSet", 4, build_held_spec());
    app.settle(4);
    app.deny_requests("UPDATE", "pods/status", |request| request["name"] == "web-1" && is_from_user(request, OWN_USER));
    app.set_opt_in(Some("true"));
    wait_until("3 pods have the label", || count_protected(&app) == 3);
    let pods = app.pods();
    assert!(pods[1].read()["metadata"]["labels"][PROTECTED].is_null());
    WORLD.wait_for_watches();
    assert_eq!(pods[3].evict().code, 429);
}

#[derive(Debug)]
enum OptOut {
    Namespace,
    Pod,
}

/// Opts the detached `pod` out, and asserts that it stays detached and costs at most a few writes.
fn opt_out_detached_pod(app: &App, pod: &Pod, opt_out: &OptOut) {
    let count_writes = || app.calls().iter().filter(|call| call.is_write() && call.is_on_pods()).count();
    WORLD.wait_for_controller();
    let initial_write_count = count_writes();
    match opt_out {
        OptOut::Namespace => app.set_opt_in(None),
        OptOut::Pod => pod.label(ENABLED, Some("false")),
    }
    app.assert_stays_true(3.0, "it is detached and Ready", || pod.owner() == "Deployment" && pod.is_ready());
    let write_count = count_writes() - initial_write_count;
    assert!(write_count <= 5, "{write_count} writes after the opt-out of the {opt_out:?}");
}

#[test]
fn a_held_pod_that_a_rollout_gave_up_is_deleted_after_its_hold_although_it_has_opted_out() {
    at_once(&[OptOut::Namespace, OptOut::Pod], |opt_out| {
        let app = WORLD.app("Deployment", 1, build_deadline_spec("1h"));
        let pod = app.first();
        pod.hold(true);
        app.roll(Some("2"));
        wait_until("the pod is detached", || pod.owner() == "Deployment");
        opt_out_detached_pod(&app, &pod, opt_out);
        pod.hold(false);
        pod.await_deletion();
        app.settle(1);
    });
}

#[test]
fn a_pod_that_opts_out_while_it_awaits_a_replacement_rejoins_and_then_loses_the_label() {
    at_once(&[OptOut::Namespace, OptOut::Pod], |opt_out| {
        let app = WORLD.app("Deployment", 1, build_deadline_spec("1h"));
        let pod = app.first();
        pod.detach();
        wait_until("the record names the replacement", || pod.get_record()["replacement"]["unschedulable"].is_string());
        opt_out_detached_pod(&app, &pod, opt_out);
        pod.age_request();
        app.settle(1);
        wait_until("the pod has lost the label", || count_protected(&app) == 0);
        assert!(pod.is_ready() && pod.owner() == "ReplicaSet");
    });
}
