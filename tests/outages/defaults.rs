//! Settings other than the defaults keep their meaning, and the defaults leave the scheduler's work alone.

use serde_json::{Value, json};

use crate::{
    harness::{api::text, app::*, kubelet::add_node, wait_until},
    with_world,
};

#[test]
fn an_install_that_chose_the_sleep_and_replace_first_applies_both_to_every_workload() {
    with_world(json!({"drainBy": "sleep", "replaceFirst": true, "replicaCount": 1}), |world| {
        let (database, web) = (world.stateful_set(1), world.deployment(3));
        for (app, replicas) in [(&database, 1), (&web, 3)] {
            app.first().drain();
            app.settle(replicas);
            app.assert_deleted_gracefully();
        }
        assert_eq!(web.fewest_ready(), 3);
    });
}

#[test]
fn an_eviction_leaves_a_topology_spread_as_even_as_plain_kubernetes_does() {
    with_world(json!({"replicaCount": 1}), |world| {
        let _scheduler = world.plane.start_scheduler();
        for node in 0..6 {
            add_node(&world.api, &format!("zone-{}-{node}", node % 3), "zoned");
            let labels = json!({"topology.kubernetes.io/zone": (node % 3).to_string()});
            world
                .api
                .patch(&format!("/api/v1/nodes/zone-{}-{node}", node % 3), json!({"metadata": {"labels": labels}}));
        }
        let spread = json!({
            "maxSkew": 1, "topologyKey": "topology.kubernetes.io/zone", "whenUnsatisfiable": "DoNotSchedule",
            "labelSelector": {"matchLabels": {"app": "web"}},
        });
        let spec =
            json!({"schedulerName": "real", "nodeSelector": {"role": "zoned"}, "topologySpreadConstraints": [spread]});
        let zones = |app: &App| {
            let zone = |pod: Value| text(&pod["spec"]["nodeName"])["zone-".len()..][..1].to_owned();
            let mut zones: Vec<_> = app.pods().iter().map(|pod| zone(pod.read())).collect();
            zones.sort();
            zones.concat()
        };
        for (mut app, replicas) in [(world.namespace(json!({})), 3), (world.opted_in(), 3), (world.opted_in(), 6)] {
            app.expose(json!({}));
            app.deploy("Deployment", replicas, json!({"template": {"spec": spec}}));
            app.settle(replicas);
            for pod in app.pods() {
                pod.drain();
                wait_until("it is gone", || pod.history().gone);
                app.settle(replicas);
                assert_eq!(zones(&app), if replicas == 3 { "012" } else { "001122" });
            }
        }
    });
}

#[test]
fn an_ordinary_rollout_is_not_reviewed_and_a_finished_pod_counts_once_as_not_running() {
    with_world(json!({"replicaCount": 1}), |world| {
        let app = world.deployment(3);
        let old = app.pods();
        app.roll(Some("2"));
        old.iter().for_each(Pod::await_deletion);
        app.settle(3);
        assert_eq!(world.metric(&["verdicts"]), 0.0);
        let finished = app.run(json!({"metadata": {"labels": {"app": "done"}}}));
        world.api.patch(&format!("{}/status", finished.path), json!({"status": {"phase": "Succeeded"}}));
        finished.delete().ok();
        assert_eq!((world.metric(&["verdicts", "not_running"]), world.metric(&["verdicts"])), (1.0, 1.0));
    });
}
