//! Who may do what: the chart's RBAC, and Kubernetes' controllers under one shared user.

use std::collections::BTreeSet;

use serde_json::json;

use crate::{
    harness::{
        api::{items, text},
        app::*,
        at_once,
        kubelet::NODES,
        proxy::{Call, Fault},
        wait_until,
        world::{LEASE, SECRET, Setup, World},
    },
    with_setup, with_world,
};

/// The rights that a call needed, each as `role verb resource`.
fn rights(call: &Call) -> Vec<String> {
    let path = call.path.split('?').next().unwrap();
    let parts: Vec<_> = path.split('/').skip(if path.starts_with("/apis") { 4 } else { 3 }).collect();
    let (resource, named) = match parts[..] {
        ["namespaces", _, resource, _, part] => (format!("{resource}/{part}"), true),
        ["namespaces", _, resource, _] | [resource, _] => (resource.into(), true),
        ["namespaces", _, resource] | [resource] => (resource.into(), false),
        _ => return Vec::new(),
    };
    let verb = match &*call.method {
        "GET" if call.is_watch() => "watch",
        "GET" if !named => "list",
        "POST" => "create",
        "PUT" => "update",
        method => &method.to_lowercase(),
    };
    let mut rights = vec![format!("{verb} {resource}")];
    rights.extend((call.code == 201).then(|| format!("create {resource}")));
    // The tests' API server enforces owner references.
    for (kind, plural) in [("Deployment", "deployments"), ("ReplicaSet", "replicasets")] {
        let blocks = call.body.contains("blockOwnerDeletion") && call.body.contains(kind);
        rights.extend(blocks.then(|| format!("update {plural}/finalizers")));
    }
    let role = if call.replica == usize::MAX { "gracedelete-hooks" } else { "gracedelete" };
    rights.iter().map(|right| format!("{role} {right}")).collect()
}

/// For each kind of owner, a held pod that gracedelete reads that owner for. Then a detached pod.
fn strand_pods(world: &World) -> Vec<App<'_>> {
    let owners = [
        ("v1", "ReplicationController"),
        ("apps/v1", "ReplicaSet"),
        ("apps/v1", "Deployment"),
        ("apps/v1", "StatefulSet"),
        ("apps/v1", "DaemonSet"),
        ("argoproj.io/v1alpha1", "Rollout"),
    ];
    let strand = |(version, kind): &(&str, &str)| {
        let app = world.opted_in();
        // So that it is never the garbage collector that finishes.
        let is_collector = |request: &serde_json::Value| text(&request["userInfo"]["username"]).contains("garbage");
        app.other_webhook("Validating", "DELETE", "pods", move |request| json!({"allowed": !is_collector(request)}));
        let gone = json!([{"apiVersion": version, "kind": kind, "name": "gone", "uid": "1", "controller": true}]);
        let pod = app.run(json!({"metadata": {"annotations": {HOLD: "", DEADLINE: "1h"}}}));
        // Only the deletion of a detached pod makes gracedelete touch a Rollout's ReplicaSet.
        let marker = json!({"gracedelete.io/detached": (*kind == "Rollout").then_some(&pod.uid)});
        app.api.patch(&pod.path, json!({"metadata": {"ownerReferences": gone, "annotations": marker}}));
        pod.await_phase("Draining");
        app
    };
    let mut apps = at_once(&owners, strand);
    let detached = world.deployment(1);
    let rollout = json!({"apiVersion": "argoproj.io/v1alpha1", "kind": "Rollout", "metadata": {"name": "web", "namespace": detached.namespace}});
    let owner = json!({"apiVersion": rollout["apiVersion"], "kind": "Rollout", "name": "web", "uid": world.api.apply(&rollout)["metadata"]["uid"], "controller": true});
    let labels = json!({"app": "none"});
    world.api.apply(&json!({
        "apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": {"name": "none", "namespace": detached.namespace, "ownerReferences": [owner]},
        "spec": {"replicas": 0, "selector": {"matchLabels": labels}, "template": merged(template(), json!({"metadata": {"labels": labels}}))},
    }));
    detached.first().detach();
    apps.push(detached);
    apps
}

#[test]
fn every_right_that_the_chart_grants_is_used() {
    with_world(json!({}), |world| {
        world.define("argoproj.io", "v1alpha1", "Rollout");
        let evicted = world.app("StatefulSet", 2, build_cooperative_spec());
        evicted.budget("web", json!({"maxUnavailable": 1}));
        evicted.first().drain();
        // The webhook reads a namespace that its watch has not reported.
        world.proxy.mute("test.example/unwatched");
        world.namespace(json!({ENABLED: "true", "test.example/unwatched": "true"})).run(json!({}));
        world.proxy.heal();
        for hook in [false, true] {
            let apps = strand_pods(world);
            let pods = apps.iter().flat_map(App::pods).filter(|pod| !pod.phase().is_empty()).collect::<Vec<_>>();
            if hook {
                world.kill_replicas();
                // A conflict makes the hook read the pod.
                let mut first = true;
                world.proxy.inject(move |call| {
                    (call.method == "PATCH" && std::mem::take(&mut first)).then_some(Fault::Status(409))
                });
            }
            // The last one stands for a request that lapses.
            let (lapsing, orphans) = pods.split_last().unwrap();
            lapsing.age_request();
            orphans.iter().for_each(|pod| pod.hold(false));
            assert!(!hook || world.hook("release-all").status.success());
            orphans.iter().for_each(Pod::await_deletion);
            wait_until("the pod has rejoined", || lapsing.owner() == "ReplicaSet");
            if hook {
                break;
            }
            for path in [SECRET, LEASE] {
                world.api.delete(path).ok();
                wait_until("it is back", || world.api.get(path).is_ok());
            }
            world.await_protection();
            assert!(world.hook("test").status.success());
        }

        let used: BTreeSet<_> = world.proxy.calls().iter().flat_map(rights).collect();
        let mut granted = BTreeSet::new();
        for role in world.render(json!({})).iter().filter(|object| text(&object["kind"]).ends_with("Role")) {
            for rule in items(&role["rules"]) {
                for resource in items(&rule["resources"]) {
                    let right = |verb| format!("{} {} {}", text(&role["metadata"]["name"]), text(verb), text(resource));
                    granted.extend(items(&rule["verbs"]).iter().map(right));
                }
            }
        }
        assert!(granted.len() > 30);
        let unused: Vec<_> = granted.difference(&used).collect();
        assert!(unused.is_empty(), "{unused:#?}");
    });
}

#[test]
fn controllers_that_share_one_user_are_still_told_apart() {
    with_setup(Setup { shared_user: true, ..Setup::default() }, |world| {
        at_once(&[("Deployment", 20), ("StatefulSet", 7)], |(kind, replicas)| {
            let app = world.app(kind, *replicas, build_cooperative_spec());
            app.scale(5);
            app.settle(5);
            assert_eq!((app.fewest_ready(), app.pods_ever()), (5, *replicas), "{kind}");
            app.assert_deleted_gracefully();
        });
        let daemons = world.app("DaemonSet", NODES, annotated(json!({HOLD: ""})));
        let old = daemons.pods();
        daemons.roll(Some("2"));
        old.iter().for_each(Pod::await_deletion);
        assert_eq!(daemons.fewest_ready(), NODES - 1);
    });
}
