//! Pods as earlier releases left them. Each test writes that state while no replica runs, and then starts one.

use std::sync::{
    Once,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use chrono::{DateTime, SubsecRound, TimeDelta, Utc};
use gracedelete::model::{self, record::Client};
use serde_json::{Value, json};

use crate::{
    harness::{
        api::{items, text},
        app::*,
        at_once,
        kubelet::{Fate, condition},
        pod::{parse_record, parse_time},
        policy::is_from_user,
        wait_until,
        world::{Setup, World},
    },
    with_plane,
};

/// `delete-requested` conditions that 0.1.0 wrote, by name.
const RECORDS_0_1_0: &str = include_str!("../fixtures/records-0.1.0.json");
/// The metadata, readiness gates and conditions of pods that 0.2.0 was handling, by name.
const PODS_0_2_0: &str = include_str!("../fixtures/pods-0.2.0.json");
const DETACHED: &str = "gracedelete.io/detached";

fn parse_fixtures(json: &str) -> serde_json::Map<String, Value> {
    serde_json::from_str(json).unwrap()
}

fn with_stopped_replicas(test: impl FnOnce(&World)) {
    with_plane(|| World::without_replicas(Setup { values: json!({"replicaCount": 1}), ..Setup::default() }), test);
}

/// Adds `offset` to every timestamp in `value`.
fn shift_timestamps(value: &mut Value, offset: TimeDelta) {
    match value {
        Value::Object(fields) => fields.values_mut().for_each(|field| shift_timestamps(field, offset)),
        Value::String(text) if let Ok(time) = text.parse::<DateTime<Utc>>() => *value = json!(time + offset),
        _ => {}
    }
}

/// Writes `conditions` to `pod` with its UID, as if the request had been made 15 s ago.
fn restore_conditions(pod: &Pod, conditions: &[Value]) {
    let request = conditions.iter().find(|condition| condition["type"] == REQUESTED).unwrap();
    let offset = Utc::now().trunc_subsecs(0) - TimeDelta::seconds(15) - parse_time(&request["lastTransitionTime"]);
    let restore = |mut condition: Value| {
        shift_timestamps(&mut condition, offset);
        if let Ok(mut record) = serde_json::from_str::<Value>(text(&condition["message"])) {
            shift_timestamps(&mut record, offset);
            condition["message"] = merged(record, json!({"uid": pod.uid})).to_string().into();
        }
        condition
    };
    pod.set_conditions(conditions.iter().cloned().map(restore).collect());
}

fn get_workload_reference(app: &App) -> Value {
    let workload = app.api.get(&app.workload).ok();
    json!({"apiVersion": "apps/v1", "kind": workload["kind"], "name": "web", "uid": workload["metadata"]["uid"], "controller": true})
}

fn restore_from_0_2_0(app: &App, pod: &Pod, fixture_name: &str) {
    let mut fixture = parse_fixtures(PODS_0_2_0)[fixture_name].take();
    restore_conditions(pod, items(&fixture["status"]["conditions"]));
    let metadata = &mut fixture["metadata"];
    let live_owners = [get_workload_reference(app), pod.read()["metadata"]["ownerReferences"][0].take()];
    for owner in metadata["ownerReferences"].as_array_mut().unwrap() {
        let live = live_owners.iter().find(|live| live["kind"] == owner["kind"]).unwrap();
        (owner["name"], owner["uid"]) = (live["name"].clone(), live["uid"].clone());
    }
    if let Some(timestamp) = metadata["annotations"].get_mut(TIMESTAMP) {
        *timestamp = Utc::now().timestamp_nanos_opt().unwrap().to_string().into();
    }
    let (labels, annotations) = (json!({TO_DELETE: metadata["labels"][TO_DELETE]}), &metadata["annotations"]);
    let patch = json!({"labels": labels, "annotations": annotations, "ownerReferences": metadata["ownerReferences"]});
    app.api.overwrite(&pod.path, json!({"metadata": patch}));
}

fn restore_from_0_1_0(pod: &Pod, fixture_name: &str) {
    let request = parse_fixtures(RECORDS_0_1_0)[fixture_name].take();
    let closed_gate = (request["reason"] == "Draining").then(|| json!({"type": GATE, "status": "False"}));
    restore_conditions(pod, &Vec::from_iter(closed_gate.into_iter().chain([request])));
}

/// 0.1.0 removed `pod-template-hash`, and left the Deployment as the only owner.
fn detach_as_0_1_0(app: &App, pod: &Pod) {
    let metadata = json!({"labels": {"pod-template-hash": null}, "ownerReferences": [get_workload_reference(app)]});
    app.api.overwrite(&pod.path, json!({"metadata": metadata}));
}

/// The changes to a workload's spec that make its pods look as an earlier release mutated them.
fn build_legacy_spec(has_gate: bool) -> Value {
    let gates = has_gate.then(|| json!([{"conditionType": GATE}]));
    json!({"template": {"metadata": {"labels": {PROTECTED: "true"}}, "spec": {"readinessGates": gates}}})
}

/// A workload behind a Service whose pods are Ready, with their gate open if they have one.
fn deploy_legacy<'a>(world: &'a World, kind: &str, replicas: usize, has_gate: bool) -> App<'a> {
    let mut app = world.opted_in();
    app.expose(json!({}));
    app.deploy(kind, replicas, build_legacy_spec(has_gate));
    wait_until("the pods exist", || app.pods_ever() == replicas);
    if has_gate {
        app.pods().iter().for_each(|pod| pod.set_conditions(json!([{"type": GATE, "status": "True"}])));
    }
    app.settle(replicas);
    app.count_from_here();
    app
}

fn get_last_pod<'a>(app: &'a App) -> Pod<'a> {
    app.pods().pop().unwrap()
}

/// Scales a StatefulSet of 2 down to 1. Another webhook refuses its controller, in place of the earlier release.
fn scale_down_stateful_set(app: &App) {
    app.deny_requests("DELETE", "pods", |request| is_from_user(request, STATEFULSET));
    app.scale(1);
}

/// Asserts that `pod` is Ready and in `Draining` with the deadline that it was restored with, and lifts its hold.
#[track_caller]
fn assert_held_then_lift_hold(app: &App, pod: &Pod) {
    wait_until("the held pod is Ready and draining", || pod.is_ready() && pod.phase() == "Draining");
    app.assert_stays_true(2.0, "the hold applies", || pod.evict().code == 429 && pod.is_ready());
    let record = pod.get_record();
    let timeout =
        parse_time(&record["deadline"]) - parse_time(&condition(&pod.read(), REQUESTED)["lastTransitionTime"]);
    assert_eq!(timeout.num_minutes(), 10, "{record}");
    pod.hold(false);
}

#[track_caller]
fn wait_for_detach_marker(pod: &Pod) {
    wait_until("the pod has the detach marker", || pod.read()["metadata"]["annotations"][DETACHED] == pod.uid);
}

#[test]
fn every_field_of_the_stored_records_is_read() {
    let wrap_condition = |(name, condition): (String, Value)| {
        let mut pod = json!({"status": {"conditions": [condition]}});
        pod["metadata"] = json!({"uid": parse_record(&pod)["uid"]});
        (format!("0.1.0 {name}"), pod)
    };
    let fixtures = parse_fixtures(RECORDS_0_1_0).into_iter().map(wrap_condition).chain(parse_fixtures(PODS_0_2_0));
    for (name, json) in fixtures {
        let (stored, request) = (parse_record(&json), condition(&json, REQUESTED));
        let get_time = |field: &str| stored.get(field).map(parse_time);
        let since = parse_time(&request["lastTransitionTime"]);
        let pod: model::pod::Pod = serde_json::from_str(&json.to_string()).unwrap();
        let record = pod.request(since).unwrap_or_else(|| panic!("{name} was not read"));

        let expected_phase = text(&request["reason"]).replace("AwaitingTurn", "Requested");
        let expected_client = match (get_time("deleteSince"), stored["delete"] == true) {
            (None, false) => (stored["evict"] == true).then_some(Client::Evict),
            (delete_since, _) => Some(Client::Delete { since: delete_since.unwrap_or(since) }),
        };
        let is_by_owner = ["owner", "scaleDown", "delete"].iter().any(|field| stored[field] == true);
        assert_eq!(
            (record.phase.name(), record.client, record.by_owner),
            (&*expected_phase, expected_client, is_by_owner),
            "{name}"
        );
        assert_eq!(
            (&*record.by, record.since, Some(record.deadline)),
            (text(&stored["by"]), since, get_time("deadline")),
            "{name}"
        );
        assert_eq!(record.phase.since(), get_time("phaseSince").filter(|_| expected_phase != "Requested"), "{name}");
        match &record.phase {
            model::record::Phase::AwaitingBudget { why, .. } => assert_eq!(*why, stored["blocked"], "{name}"),
            model::record::Phase::AwaitingReplacement { until, replacement, .. } => {
                assert_eq!(*until, get_time(if stored["v"] == 1 { "deadline" } else { "until" }), "{name}");
                assert_eq!(replacement.as_ref().map(|it| &*it.name), stored["replacement"]["name"].as_str(), "{name}");
            }
            _ => {}
        }
        let has_deployment_owner =
            items(&json["metadata"]["ownerReferences"]).iter().any(|it| it["kind"] == "Deployment");
        assert_eq!(pod.is_detached(), has_deployment_owner, "{name}");
        assert_eq!(pod.is_gated_shut(), condition(&json, GATE)["status"] == "False", "{name}");
    }
}

#[test]
fn every_phase_of_0_1_0_is_carried_on_and_no_hold_is_lost() {
    with_stopped_replicas(|world| {
        let [requested, blocked, held] = [(); 3].map(|()| deploy_legacy(world, "StatefulSet", 2, true));
        let [replaced, abandoned, rolled] = [(); 3].map(|()| deploy_legacy(world, "Deployment", 1, true));
        blocked.budget("web", json!({"minAvailable": 2}));
        replaced.budget("web", json!({"minAvailable": 1}));
        let [requested_pod, blocked_pod, held_pod, replaced_pod, abandoned_pod, rolled_pod] =
            [&requested, &blocked, &held, &replaced, &abandoned, &rolled].map(get_last_pod);
        let before = abandoned_pod.appearance();
        held_pod.hold(true);
        scale_down_stateful_set(&held);
        restore_from_0_1_0(&requested_pod, "Requested");
        restore_from_0_1_0(&blocked_pod, "AwaitingBudget");
        restore_from_0_1_0(&held_pod, "DrainingHeld");
        for (app, pod, fixture_name, fate) in [
            (&replaced, &replaced_pod, "AwaitingReplacement", Fate::Starting),
            (&abandoned, &abandoned_pod, "AwaitingReplacement", Fate::Starting),
            (&rolled, &rolled_pod, "DrainingScaleDown", Fate::Run),
        ] {
            restore_from_0_1_0(pod, fixture_name);
            app.set_fate(fate);
            detach_as_0_1_0(app, pod);
        }
        world.start_replicas();

        requested_pod.delete().ok();
        rolled_pod.await_deletion();
        blocked.assert_stays_true(2.0, "the pods that wait are Ready and refused", || {
            [&blocked_pod, &replaced_pod].iter().all(|pod| pod.evict().code == 429 && pod.is_ready())
        });
        wait_for_detach_marker(&abandoned_pod);
        abandoned_pod.age_request();
        abandoned_pod.await_appearance(&before);
        assert_held_then_lift_hold(&held, &held_pod);
        held_pod.await_deletion();
        replaced.set_fate(Fate::Run);
        replaced_pod.drain();
        [&replaced, &abandoned, &rolled].into_iter().for_each(|app| app.settle(1));
        assert_eq!(replaced.fewest_ready(), 1);
    });
}

/// Prepares one workload of 0.2.0's, calls `upgrade`, and asserts how its request ends.
type Scenario = fn(world: &World, upgrade: &dyn Fn());

fn check_owners_request(world: &World, upgrade: &dyn Fn()) {
    let app = deploy_legacy(world, "StatefulSet", 2, true);
    let pod = get_last_pod(&app);
    restore_from_0_2_0(&app, &pod, "Requested");
    scale_down_stateful_set(&app);
    upgrade();
    assert_held_then_lift_hold(&app, &pod);
    pod.await_deletion();
}

fn check_awaiting_budget(world: &World, upgrade: &dyn Fn()) {
    let app = deploy_legacy(world, "StatefulSet", 2, true);
    app.budget("web", json!({"minAvailable": 2}));
    let pod = get_last_pod(&app);
    restore_from_0_2_0(&app, &pod, "AwaitingBudget");
    upgrade();
    app.assert_stays_true(2.0, "it awaits its budget", || pod.phase() == "AwaitingBudget" && pod.evict().code == 429);
    app.budget("web", json!({"minAvailable": 1}));
    pod.drain();
}

fn check_awaiting_replacement_and_turn(world: &World, upgrade: &dyn Fn()) {
    let app = deploy_legacy(world, "Deployment", 2, false);
    app.budget("web", json!({"minAvailable": 2}));
    let pods = app.pods();
    app.set_fate(Fate::Starting);
    restore_from_0_2_0(&app, &pods[0], "AwaitingReplacement");
    restore_from_0_2_0(&app, &pods[1], "AwaitingTurn");
    upgrade();
    wait_for_detach_marker(&pods[0]);
    app.assert_stays_true(2.0, "one pod is being replaced", || {
        pods.iter().all(|pod| pod.evict().code == 429) && app.count_detached() == 1
    });
    app.set_fate(Fate::Run);
    at_once(&pods, Pod::drain);
    app.settle(2);
    assert_eq!((app.fewest_ready(), app.pods_ever()), (2, 4));
}

fn check_detached_by_rollout(world: &World, upgrade: &dyn Fn()) {
    let app = deploy_legacy(world, "Deployment", 1, false);
    let pod = app.first();
    restore_from_0_2_0(&app, &pod, "DrainingAfterRollout");
    app.roll(Some("2"));
    upgrade();
    wait_for_detach_marker(&pod);
    assert_held_then_lift_hold(&app, &pod);
    pod.await_deletion();
    app.settle(1);
}

fn check_held_for_client(world: &World, upgrade: &dyn Fn(), fixture_name: &str, has_gate: bool) {
    let app = deploy_legacy(world, "StatefulSet", 2, has_gate);
    let pod = get_last_pod(&app);
    restore_from_0_2_0(&app, &pod, fixture_name);
    wait_until("a closed gate has made the pod unready", || pod.is_ready() != has_gate);
    upgrade();
    assert_held_then_lift_hold(&app, &pod);
    pod.await_phase("Released");
    pod.evict().ok();
}

fn check_released_with_closed_gate(world: &World, upgrade: &dyn Fn()) {
    let app = deploy_legacy(world, "StatefulSet", 2, true);
    let pod = get_last_pod(&app);
    restore_from_0_2_0(&app, &pod, "ReleasedGateClosed");
    wait_until("the closed gate has made the pod unready", || !pod.is_ready());
    upgrade();
    wait_until("the gate is open", || pod.is_ready());
    assert_eq!(pod.phase(), "Released");
    pod.evict().ok();
}

fn check_hidden_from_karpenter(world: &World, upgrade: &dyn Fn()) {
    let (app, node_path) = world.deploy_on_own_node(1, build_legacy_spec(false));
    world.set_taint(&node_path, Some("karpenter.sh/disrupted"));
    let pod = app.first();
    app.set_fate(Fate::Starting);
    restore_from_0_2_0(&app, &pod, "HiddenFromKarpenter");
    upgrade();
    wait_until("do-not-disrupt is a duration", || {
        text(&pod.read()["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"]).ends_with('s')
    });
    app.set_fate(Fate::Run);
    pod.await_deletion();
    assert_eq!(app.fewest_ready(), 1);
}

fn check_replaced_after_cordon(world: &World, upgrade: &dyn Fn()) {
    let app = deploy_legacy(world, "Deployment", 1, false);
    app.budget("web", json!({"minAvailable": 1}));
    let pod = app.first();
    restore_from_0_2_0(&app, &pod, "ReleasedAfterCordon");
    upgrade();
    wait_for_detach_marker(&pod);
    pod.age_request();
    app.settle(1);
    assert!(pod.is_ready() && pod.owner() == "ReplicaSet");
}

fn check_gates_that_were_never_opened(world: &World, upgrade: &dyn Fn()) {
    let (opted_in, opted_out) = (world.opted_in(), world.namespace(json!({})));
    let template = build_legacy_spec(true)["template"].take();
    let pods = [opted_in.create(template.clone()), opted_out.create(json!({"spec": template["spec"]}))];
    assert!(pods.iter().all(|pod| pod.read()["spec"]["readinessGates"][0]["conditionType"] == GATE));
    upgrade();
    wait_until("both gates are open", || pods.iter().all(Pod::is_ready));
}

#[test]
fn every_phase_of_0_2_0_is_carried_on_and_every_gate_is_opened() {
    let scenarios: [Scenario; 10] = [
        check_owners_request,
        check_awaiting_budget,
        check_awaiting_replacement_and_turn,
        check_detached_by_rollout,
        |world, upgrade| check_held_for_client(world, upgrade, "DrainingClientDelete", false),
        |world, upgrade| check_held_for_client(world, upgrade, "DrainingGateClosed", true),
        check_released_with_closed_gate,
        check_hidden_from_karpenter,
        check_replaced_after_cordon,
        check_gates_that_were_never_opened,
    ];
    with_stopped_replicas(|world| {
        let (prepared_count, started) = (AtomicUsize::new(0), Once::new());
        // Unlike a `Barrier`, this times out if another scenario has panicked.
        let upgrade = || {
            prepared_count.fetch_add(1, Relaxed);
            wait_until("every scenario is prepared", || prepared_count.load(Relaxed) == scenarios.len());
            started.call_once(|| world.start_replicas());
        };
        at_once(&scenarios, |scenario| scenario(world, &upgrade));
    });
}
