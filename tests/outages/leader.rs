//! Leader election, and what happens while replicas are down.

use std::net::TcpStream;

use serde_json::json;

use crate::{
    harness::{
        app::*,
        pause, poll_invariant,
        proxy::Fault,
        replica::{CONTROLLER, WEBHOOK},
        wait_until,
        world::{LEASE, Setup},
    },
    lets_no_delete_through, with_setup, with_world,
};

#[test]
fn a_leader_frees_the_lease_on_sigterm_and_a_killed_one_is_succeeded() {
    with_world(json!({}), |world| {
        let app = world.opted_in();
        lets_no_delete_through(&app, || {
            let first = world.leader().unwrap();
            world.replica(first).process(CONTROLLER).signal("TERM");
            wait_until("it exits cleanly", || world.replica(first).process(CONTROLLER).exit_code() == Some(0));
            assert_ne!(world.leader(), Some(first));
            wait_until("the other leads", || world.leader() == Some(1 - first));
            world.replica(first).restart(CONTROLLER);

            world.replica(1 - first).processes[CONTROLLER] = None;
            wait_until("the first leads again", || world.leader() == Some(first));
            world.wait_for_controller();
        });
    });
}

#[test]
fn a_leader_that_cannot_renew_stops_writing_before_another_starts() {
    with_world(json!({}), |world| {
        let (app, old) = (world.opted_in(), world.leader().unwrap());
        let pod = app.run(json!({}));
        world.wait_for_controller();
        world.proxy.inject(move |call| (call.replica == old && call.path.contains("/leases")).then_some(Fault::Cut));
        let before = world.proxy.calls().len();
        // Drift keeps a leader writing.
        wait_until("the other leads", || {
            pod.label(TO_DELETE, Some("true"));
            pause(0.3);
            world.leader() == Some(1 - old)
        });
        world.wait_for_controller();
        let calls = world.proxy.calls().split_off(before);
        let takeover = calls.iter().position(|call| call.replica != old && call.method == "PUT").unwrap();
        let last_write = calls.iter().rposition(|call| call.replica == old && call.is_write() && call.is_on_pods());
        assert!(last_write.unwrap() < takeover);
    });
}

#[test]
fn without_a_controller_nothing_is_refused_until_one_is_back() {
    with_world(json!({}), |world| {
        let app = world.opted_in();
        let [first, second] = [(); 2].map(|()| app.run(build_held_spec()["template"].take()));
        second.hold_and_evict();
        (0..2).for_each(|replica| world.replica(replica).processes[CONTROLLER] = None);
        wait_until("the heartbeat has expired", || world.metric(&["lease_live"]) == 0.0);
        app.run(json!({}));
        assert!(first.delete().warnings.concat().contains("no working controller"));
        first.await_deletion();
        let (exit_code, output) = world.cli(&["doctor"]);
        assert!(exit_code == 1 && output.contains("no controller") && output.contains("fix:"), "{output}");

        (0..2).for_each(|replica| world.replica(replica).restart(CONTROLLER));
        world.await_protection();
        assert_eq!(second.evict().code, 429);
    });
}

#[test]
fn with_every_replica_down_pods_come_and_go_and_a_drain_is_finished_afterwards() {
    with_world(json!({}), |world| {
        let (app, others) = (world.app("Deployment", 1, build_deadline_spec("1h")), world.stateful_set(2));
        let pod = app.first();
        pod.hold(true);
        app.roll(Some("2"));
        wait_until("the pod is detached, so only gracedelete will delete it", || pod.owner() == "Deployment");
        world.kill_replicas();
        pod.hold(false);
        others.pods()[1].evict().ok();
        others.first().delete().ok();
        wait_until("their successors are Ready", || others.pods_ever() == 4 && others.pods().iter().all(Pod::is_ready));
        assert!(world.cli(&["doctor"]).1.contains("does not reach"));
        // Nobody is watching, so only the next leader's first look at all pods can find it.
        pod.label(PROTECTED, None);
        world.start_replicas();
        pod.await_deletion();
        app.settle(1);
    });
}

#[test]
fn a_new_render_a_rolling_restart_and_a_deleted_lease_let_no_delete_through() {
    with_world(json!({}), |world| {
        lets_no_delete_through(&world.opted_in(), || {
            world.install(json!({"interval": "2s"}));
            for _ in 0..2 {
                world.add_replica();
                let mut old = world.take_replica(0);
                [WEBHOOK, CONTROLLER].into_iter().for_each(|container| old.process(container).signal("TERM"));
                wait_until("it exits cleanly", || {
                    (0..2).all(|container| old.process(container).exit_code() == Some(0))
                });
            }
            world.api.delete(LEASE).ok();
            wait_until("the Lease is back", || world.leader().is_some());
        });
    });
}

#[test]
fn the_standby_answers_while_the_webhook_container_is_down() {
    let env = vec![("GRACEDELETE_STANDBY".into(), "true".into())];
    with_setup(Setup { values: json!({"replicaCount": 1}), env, ..Setup::default() }, |world| {
        let app = world.stateful_set(1);
        let pod = app.first();
        pod.hold_and_evict();
        world.replica(0).processes[WEBHOOK] = None;
        let port = world.replica(0).port;
        wait_until("the standby listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        app.assert_stays_true(3.0, "deletes are refused", || pod.delete_as_controller().code == 403);
    });
}

/// To a follower whose clock is ahead, a live leader's times look old.
#[test]
fn a_lease_that_is_being_renewed_is_live_and_not_taken_whatever_its_times_say() {
    with_world(json!({"replicaCount": 1}), |world| {
        let app = world.opted_in();
        let held = app.run(json!({"metadata": {"annotations": {HOLD: "", DEADLINE: "1h"}}}));
        world.replica(0).processes[CONTROLLER] = None;
        let renew = || {
            let behind = (chrono::Utc::now() - chrono::TimeDelta::minutes(2))
                .to_rfc3339_opts(chrono::SecondsFormat::Micros, true);
            let metadata = json!({"annotations": {"gracedelete.io/working-at": behind}});
            let before = world.api.get(LEASE).ok()["spec"]["holderIdentity"].take();
            world
                .api
                .patch(LEASE, json!({"metadata": metadata, "spec": {"holderIdentity": "other", "renewTime": behind}}));
            pause(1.0);
            before
        };
        renew();
        world.replica(0).restart(CONTROLLER);
        wait_until("the controller has started", || renew() == "other" && world.replica(0).is_ready());
        // Longer than the Lease's duration.
        poll_invariant(18.0, "the other leads", || renew() == "other" && held.delete_as_controller().code == 403);
    });
}
