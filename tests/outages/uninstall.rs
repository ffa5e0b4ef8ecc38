//! `release-all`, as the chart's pre-delete hook runs it.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
};

use serde_json::json;

use crate::{
    harness::{
        app::*,
        wait_until,
        world::{MUTATING, VALIDATING, World},
    },
    with_world,
};

fn assert_uninstall_finishes_every_request(world: &World, is_broken: bool) {
    let (waiting, evicted) = (world.deployment(1), world.stateful_set(2));
    let rolled = world.deployment(1);
    let (detached, given_up, surplus) = (waiting.first(), evicted.first(), held_past_rollout(&rolled));
    let before = detached.appearance();
    detached.detach();
    given_up.hold_and_evict();
    let late = world.opted_in();
    if is_broken {
        world.kill_replicas();
    }
    [&given_up, &surplus].iter().for_each(|pod| pod.hold(false));
    // Without a webhook to strip it, this is a gate that an earlier release left closed.
    late.create(
        json!({"metadata": {"labels": {PROTECTED: "true"}}, "spec": {"readinessGates": [{"conditionType": GATE}]}}),
    );

    let output = world.hook("release-all");
    assert!(output.status.success(), "{output:?}");
    world.kill_replicas();
    assert_eq!([VALIDATING, MUTATING].map(|path| world.api.get(path).code), [404, 404]);
    [&waiting, &rolled, &late].into_iter().for_each(|app| app.settle(1));
    evicted.settle(2);
    assert!(given_up.is_ready() && surplus.is_deleted() && detached.appearance() == before);
}

#[test]
fn no_pod_is_left_unready_marked_or_detached() {
    with_world(json!({"deadline": "1h"}), |world| assert_uninstall_finishes_every_request(world, false));
}

#[test]
fn it_needs_no_working_controller() {
    with_world(json!({"deadline": "1h"}), |world| assert_uninstall_finishes_every_request(world, true));
}

/// The pod of a finished rollout, which its hold still keeps.
fn held_past_rollout<'a>(app: &'a App) -> Pod<'a> {
    let pod = app.first();
    pod.hold(true);
    app.roll(Some("2"));
    wait_until("the rollout has gone on without it", || pod.owner() == "Deployment");
    pod
}

#[test]
fn it_waits_for_holds_and_changes_nothing_if_they_remain() {
    with_world(json!({"deadline": "1h"}), |world| {
        let app = world.deployment(1);
        let pod = held_past_rollout(&app);
        let (code, said) = world.cli(&["release-all", "--timeout=2s"]);
        assert!(code == 1 && said.contains(&pod.name) && said.contains(HOLD), "{said}");
        assert!(world.api.get(VALIDATING).is_ok() && world.api.get(MUTATING).is_ok() && pod.is_ready());

        let mut command = world.command(&["release-all"]).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(command.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert!(lines.any(|line| line.contains("waiting") && line.contains(&pod.name)));
        app.assert_stays_true(2.0, "nothing is removed", || pod.is_ready() && world.api.get(VALIDATING).is_ok());
        pod.hold(false);
        assert!(command.wait().unwrap().success());
        app.settle(1);
    });
}

#[test]
fn with_force_it_goes_on_and_a_missing_configuration_shows_in_the_metrics() {
    with_world(json!({"deadline": "1h"}), |world| {
        let app = world.deployment(1);
        let pod = held_past_rollout(&app);
        assert_eq!(world.metric(&["configuration_present"]), 2.0);
        assert_eq!(world.cli(&["release-all", "--force"]).0, 0);
        pod.await_deletion();
        wait_until("the leader reports it", || world.metric(&["configuration_present"]) == 0.0);
    });
}
