//! Drains by Karpenter, which plans no capacity for a pod with `do-not-disrupt` and does not retry its eviction.

use chrono::{DateTime, TimeDelta, Utc};
use serde_json::{Value, json};

use crate::{
    WORLD,
    harness::{app::*, at_once, kubelet::Fate, meanwhile, pause, pod::parse_time, wait_until, world::OWN_USER},
};

const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
const KARPENTER: &str = "system:serviceaccount:kube-system:karpenter";

/// When the pod's `do-not-disrupt` expires. Karpenter counts the duration from the pod's start.
fn get_annotation_expiry(pod: &Value) -> Option<DateTime<Utc>> {
    let duration = pod["metadata"]["annotations"][DO_NOT_DISRUPT].as_str()?;
    let seconds = duration.strip_suffix('s').and_then(|digits| digits.parse().ok()).expect("a duration in seconds");
    Some(parse_time(&pod["status"]["startTime"]) + TimeDelta::seconds(seconds))
}

fn is_hidden(pod: &Value) -> bool {
    get_annotation_expiry(pod).is_some_and(|expiry| Utc::now() < expiry)
}

/// Retries the eviction as Karpenter does from 1.15 on, until `main` returns.
fn run_karpenter_during(pod: &Pod, main: impl FnOnce()) {
    let retry_eviction = || {
        if !pod.is_deleted() && !is_hidden(&pod.read()) {
            WORLD.api.as_user(KARPENTER).evict(&pod.path);
        }
        pause(0.5);
    };
    meanwhile(retry_eviction, main);
}

/// A sole replica under `budget` on a node with Karpenter's taint, whose new pods do not turn Ready, and the node's path.
fn deploy_on_disrupted_node(budget: Option<Value>) -> (App<'static>, String) {
    let (app, node_path) = WORLD.deploy_on_own_node(1, build_deadline_spec("1h"));
    budget.into_iter().for_each(|spec| drop(app.budget("web", spec)));
    WORLD.set_taint(&node_path, Some("karpenter.sh/disrupted"));
    app.set_fate(Fate::Starting);
    (app, node_path)
}

fn evict_until_hidden(pod: &Pod) {
    run_karpenter_during(pod, || {
        wait_until("the pod is detached", || pod.owner() == "Deployment");
        assert!(is_hidden(&pod.read()), "the detach did not set {DO_NOT_DISRUPT}");
    });
}

#[test]
fn a_hidden_pods_request_does_not_expire_and_the_controller_sends_the_last_eviction() {
    at_once(&[None, Some(json!({"minAvailable": 1}))], |budget| {
        let (app, _) = deploy_on_disrupted_node(budget.clone());
        let pod = app.first();
        evict_until_hidden(&pod);
        run_karpenter_during(&pod, || {
            pod.age_request();
            app.assert_stays_true(2.0, "it is hidden and awaits its replacement", || {
                pod.phase() == "AwaitingReplacement" && is_hidden(&pod.read())
            });
            app.set_fate(Fate::Run);
            pod.await_deletion();
        });
        let removal = WORLD.plane.wait_for_removal(&app.namespace);
        assert!(removal.user == OWN_USER && removal.is_eviction, "{removal:?} under {budget:?}");
        assert!(is_hidden(&pod.history().pod), "Karpenter could have launched a second node");
        app.settle(1);
        assert_eq!((app.fewest_ready(), app.pods_ever()), (1, 2));
    });
}

#[test]
fn do_not_disrupt_is_a_short_duration_that_the_controller_renews() {
    let (app, _) = deploy_on_disrupted_node(None);
    let pod = app.first();
    evict_until_hidden(&pod);
    let start_time = parse_time(&pod.read()["status"]["startTime"]);
    // An earlier start time brings the expiry forward.
    app.api.patch(&format!("{}/status", pod.path), json!({"status": {"startTime": start_time - TimeDelta::hours(1)}}));
    wait_until("the annotation is renewed", || is_hidden(&pod.read()));
    assert!(get_annotation_expiry(&pod.read()) < Some(Utc::now() + TimeDelta::minutes(2)));
}

#[test]
fn a_pod_is_unhidden_and_restored_when_karpenter_gives_up_the_node() {
    let (app, node_path) = deploy_on_disrupted_node(None);
    let pod = app.first();
    let before = pod.appearance();
    evict_until_hidden(&pod);
    WORLD.set_taint(&node_path, None);
    wait_until("the annotation is removed", || pod.read()["metadata"]["annotations"][DO_NOT_DISRUPT].is_null());
    pod.age_request();
    pod.await_appearance(&before);
    app.settle(1);
    assert!(pod.is_ready());
}

#[test]
fn a_pod_stays_hidden_until_the_controller_evicts_it_when_its_replacement_misses_the_deadline() {
    let (app, _) = deploy_on_disrupted_node(None);
    let pod = app.first();
    evict_until_hidden(&pod);
    pod.annotate(DEADLINE, Some("1s"));
    pod.await_deletion();
    assert_eq!(WORLD.plane.wait_for_removal(&app.namespace).user, OWN_USER);
    assert!(is_hidden(&pod.history().pod), "Karpenter could have launched a second node");
}

#[test]
fn the_controller_does_not_evict_an_unreplaced_pod_for_a_user_other_than_karpenter() {
    let (app, _) = deploy_on_disrupted_node(None);
    let pod = app.first();
    pod.detach();
    assert!(is_hidden(&pod.read()));
    pod.annotate(DEADLINE, Some("1s"));
    wait_until("the annotation is removed", || pod.phase() == "Released" && !is_hidden(&pod.read()));
    app.assert_stays_true(2.0, "the pod is left to its caller", || !pod.is_deleted());
    pod.evict().ok();
}

#[test]
fn karpenters_plain_delete_at_the_nodes_deadline_does_not_wait() {
    let (app, _) = deploy_on_disrupted_node(None);
    let pod = app.first();
    evict_until_hidden(&pod);
    app.api.as_user(KARPENTER).delete_with(&pod.path, json!({"gracePeriodSeconds": 20})).ok();
}

#[test]
fn an_authors_own_do_not_disrupt_is_neither_replaced_nor_removed() {
    let (app, _) = deploy_on_disrupted_node(None);
    let pod = app.first();
    pod.annotate(DO_NOT_DISRUPT, Some("true"));
    let before = pod.appearance();
    pod.detach();
    app.set_fate(Fate::Run);
    pod.await_phase("Released");
    app.assert_stays_true(2.0, "gracedelete does not evict it", || !pod.is_deleted());
    pod.age_request();
    pod.await_appearance(&before);
}
