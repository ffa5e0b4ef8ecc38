//! Which pods are replaced first.

use serde_json::{Value, json};

use crate::{
    WORLD,
    harness::{
        app::*,
        at_once,
        https::eviction_review,
        kubelet::{Fate, SICK},
        wait_until,
    },
};

#[test]
fn one_replica_is_evicted_or_deleted_with_no_downtime() {
    at_once(&[(true, false), (true, true), (false, false)], |(evict, budget)| {
        let app = WORLD.deployment(1);
        budget.then(|| app.budget("web", json!({"minAvailable": 1})));
        let pod = app.first();
        if *evict {
            pod.drain()
        } else {
            drop(pod.delete().ok())
        }
        app.settle(1);
        assert_eq!((app.fewest_ready(), app.pods_ever()), (1, 2));
        app.assert_deleted_gracefully();
    });
}

#[test]
fn of_siblings_that_are_asked_for_in_one_instant_at_different_replicas_exactly_one_waits() {
    for _ in 0..3 {
        let app = WORLD.deployment(6);
        app.set_fate(Fate::Starting);
        let pods = app.pods();
        let reviews: Vec<_> =
            pods.iter().zip(0..).map(|(pod, n)| (WORLD.endpoint(n % 2), eviction_review(&pod.read()))).collect();
        let allowed = at_once(&reviews, |(replica, review)| replica.review(review)["allowed"] == true);
        let in_phase = |phase| pods.iter().filter(|pod| pod.phase() == phase).count();
        wait_until("all are decided", || in_phase("Requested") == 0);
        assert_eq!((in_phase("Released"), in_phase("AwaitingReplacement")), (5, 1));
        assert!(pods.iter().zip(allowed).all(|(pod, allowed)| !allowed || pod.phase() == "Released"));
    }
}

#[test]
fn deleting_all_pods_at_once_keeps_one_until_another_serves() {
    let app = WORLD.deployment(5);
    at_once(&app.pods(), |pod| pod.delete().ok());
    app.settle(5);
    assert!(app.fewest_ready() >= 1 && app.pods_ever() == 10);
}

#[test]
fn under_a_budget_that_could_never_agree_pods_are_replaced_one_at_a_time() {
    let app = WORLD.deployment(3);
    app.budget("web", json!({"minAvailable": 3}));
    at_once(&app.pods(), Pod::drain);
    app.settle(3);
    assert_eq!((app.fewest_ready(), app.pods_ever(), app.get_max_active_count()), (3, 6, 4));
}

#[test]
fn with_replace_first_true_a_whole_deployment_is_drained_at_once_with_full_capacity() {
    let app = WORLD.app("Deployment", 5, annotated(json!({"gracedelete.io/replace-first": "true"})));
    app.budget("web", json!({"maxUnavailable": 1}));
    at_once(&app.pods(), Pod::drain);
    app.settle(5);
    assert_eq!((app.fewest_ready(), app.pods_ever()), (5, 10));
}

#[test]
fn two_copies_never_run_where_they_must_not() {
    let pod_spec = |spec: Value| json!({"template": {"spec": spec}});
    let host_port = json!({"name": "web", "image": "web", "ports": [{"containerPort": 80, "hostPort": 80}]});
    let cases = [
        ("Deployment", json!({"strategy": {"type": "Recreate"}})),
        ("Deployment", json!({"strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}})),
        ("Deployment", json!({"strategy": {"rollingUpdate": {"maxSurge": "0%", "maxUnavailable": 1}}})),
        ("Deployment", pod_spec(json!({"containers": [host_port]}))),
        ("Deployment", annotated(json!({"gracedelete.io/replace-first": "False"}))),
        ("ReplicaSet", json!({})),
    ];
    at_once(&cases, |(kind, spec)| {
        let app = WORLD.app(kind, 1, spec.clone());
        let pod = app.first();
        pod.hold_and_evict();
        app.assert_stays_true(0.0, "it is the only copy", || app.pods_ever() == 1 && pod.owner() == "ReplicaSet");
        pod.hold(false);
        pod.drain();
    });
}

/// The changes to a Deployment's spec that mount a volume of each of `sources`.
fn build_volume_spec(sources: &[Value], container_list: &str, is_read_only: bool) -> Value {
    let names: Vec<_> = (0..sources.len()).map(|index| format!("volume-{index}")).collect();
    let volumes: Vec<_> =
        names.iter().zip(sources).map(|(name, it)| merged(it.clone(), json!({"name": name}))).collect();
    let mounts: Vec<_> = names
        .iter()
        .map(|name| json!({"name": name, "mountPath": format!("/{name}"), "readOnly": is_read_only}))
        .collect();
    let container = json!({"name": "mounter", "image": "web", "volumeMounts": mounts});
    json!({"template": {"spec": {"volumes": volumes, container_list: [container]}}})
}

#[test]
fn a_sole_replica_with_shared_state_is_evicted_in_place() {
    let host_path = json!({"hostPath": {"path": "/data"}});
    let cases = [
        (host_path.clone(), "containers", false),
        (host_path, "initContainers", false),
        (json!({"persistentVolumeClaim": {"claimName": "data"}}), "containers", false),
        (json!({"persistentVolumeClaim": {"claimName": "data"}}), "containers", true),
        (json!({"nfs": {"server": "nfs.example", "path": "/data"}}), "containers", false),
        (json!({"csi": {"driver": "csi.example"}}), "containers", false),
    ];
    at_once(&cases, |(source, container_list, is_read_only)| {
        let spec = build_volume_spec(std::slice::from_ref(source), container_list, *is_read_only);
        let app = WORLD.app("Deployment", 1, spec);
        app.set_fate(Fate::Starting);
        assert_eq!(app.first().evict().code, 201, "{source} in {container_list}");
        wait_until("the next pod exists", || app.pods_ever() == 2);
        assert_eq!(app.get_max_active_count(), 1, "{source} in {container_list}");
    });
}

#[test]
fn a_sole_replica_with_private_volumes_or_a_read_only_host_path_is_replaced_first() {
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let private_sources = [
        json!({"configMap": {"name": "web"}}),
        json!({"secret": {"secretName": "web"}}),
        json!({"projected": {"sources": []}}),
        json!({"downwardAPI": {}}),
        json!({"emptyDir": {}}),
        json!({"ephemeral": {"volumeClaimTemplate": {"spec": claim}}}),
    ];
    let specs = [
        build_volume_spec(&private_sources, "containers", false),
        build_volume_spec(&[json!({"hostPath": {"path": "/etc/ssl"}})], "containers", true),
    ];
    at_once(&specs, |spec| {
        let app = WORLD.app("Deployment", 1, spec.clone());
        app.first().drain();
        app.settle(1);
        assert_eq!((app.fewest_ready(), app.pods_ever()), (1, 2), "{spec}");
    });
}

#[test]
fn a_budget_that_means_never_is_not_got_around() {
    at_once(&[json!({"maxUnavailable": 0}), json!({"minAvailable": "100%"}), json!({"minAvailable": 2})], |spec| {
        let app = WORLD.deployment(1);
        app.budget("web", spec.clone());
        let pod = app.first();
        app.assert_stays_true(2.0, "nothing changes", || {
            pod.evict().code == 429 && app.pods_ever() == 1 && pod.is_ready()
        });
    });
}

#[test]
fn a_detached_pod_keeps_every_label_its_service_and_its_budget_and_costs_no_call_while_it_waits() {
    let app = WORLD.app("Deployment", 1, build_deadline_spec("1h"));
    let pod = app.first();
    let labels = pod.read()["metadata"]["labels"].take();
    let hash = json!({"pod-template-hash": labels["pod-template-hash"]});
    app.expose(json!({"selector": hash}));
    let budget = app.budget("web", json!({"maxUnavailable": 1, "selector": {"matchLabels": hash}}));
    pod.detach();
    app.await_event(&["AwaitingReplacement", "is Unschedulable: no room"]);
    WORLD.wait_for_controller();
    let call_count = app.calls().len();
    app.assert_stays_true(3.0, "no call is made", || app.calls().len() == call_count);
    assert_eq!(pod.read()["metadata"]["labels"], labels);
    assert_eq!(app.endpoints(), [pod.name.as_str()]);
    let status = app.api.get(&budget).ok()["status"].take();
    assert!(status["currentHealthy"] == 1 && status["expectedPods"] == 1, "{status}");
}

#[test]
fn a_cordon_without_an_eviction_starts_no_replacement() {
    let (app, node_path) = WORLD.deploy_on_own_node(1, json!({}));
    app.budget("web", json!({"minAvailable": 1}));
    WORLD.cordon_node(&node_path);
    app.assert_stays_true(3.0, "gracedelete makes no call", || app.list_pod_calls().is_empty() && app.pods_ever() == 1);
}

#[test]
fn the_release_of_an_eviction_that_the_budget_refuses_does_not_apply_to_a_delete() {
    let app = WORLD.deployment(2);
    let budget_path = app.budget("web", json!({"maxUnavailable": 1}));
    app.wait_for_allowed_disruptions(&budget_path, 1);
    let pods = app.pods();
    pods[0].hold_and_evict();
    pods[0].hold(false);
    pods[0].await_phase("Released");
    pods[1].annotate(SICK, Some(""));
    app.wait_for_allowed_disruptions(&budget_path, 0);
    assert_eq!((pods[0].evict().code, &*pods[0].phase()), (429, "Released"));
    pods[0].delete().ok();
    pods[0].await_deletion();
    assert_eq!(app.fewest_ready(), 1);
}
