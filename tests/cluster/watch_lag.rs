//! A pod that is created before the webhook's watches have reported its namespace, Service or workload.

use serde_json::{Value, json};

use crate::{
    WORLD,
    harness::{
        app::*,
        pause,
        proxy::Fault,
        wait_until,
        world::{Setup, World},
    },
};

/// Drops the watch events of a new namespace, opts it in, and returns once the API server sends its pods to the webhook.
fn create_unwatched_namespace(world: &World, annotations: Value) -> App<'_> {
    let app = world.namespace(json!({}));
    world.proxy.mute(&app.namespace);
    let metadata = json!({"labels": {"gracedelete.io/enabled": "true"}, "annotations": annotations});
    app.api.patch(&format!("/api/v1/namespaces/{}", app.namespace), json!({"metadata": metadata}));
    wait_until("the API server calls the webhook", || {
        let pod = merged(template(), json!({"metadata": {"name": "probe"}}));
        app.api.post(&app.path("pods?dryRun=All"), pod).ok()["metadata"]["labels"][PROTECTED] == "true"
    });
    app
}

fn list_sleep_seconds(app: &App) -> Vec<Option<u64>> {
    let get_seconds =
        |pod: &Pod| pod.read()["spec"]["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"].as_u64();
    app.pods().iter().map(get_seconds).collect()
}

#[test]
fn rollout_of_a_workload_without_the_delay_causes_no_call() {
    let mut app = WORLD.opted_in();
    app.deploy("Deployment", 2, json!({}));
    app.settle(2);
    WORLD.wait_for_watches();
    // The workload counts as new for 10 s, and nothing observable marks their end.
    pause(10.0);
    let (old_pods, call_count) = (app.pods(), app.calls().len());
    app.roll(Some("2"));
    old_pods.iter().for_each(Pod::await_deletion);
    app.settle(2);
    assert_eq!(list_sleep_seconds(&app), [None; 2]);
    assert_eq!(app.calls().len(), call_count, "{:?}", app.calls());
}

/// The cases share one test because the proxy mutes one text at a time.
#[test]
fn webhook_reads_what_its_watches_have_not_reported() {
    let world = World::start(Setup { values: json!({"replicaCount": 1}), ..Setup::default() });
    let with_port =
        json!({"spec": {"containers": [{"name": "web", "image": "web", "ports": [{"containerPort": 80}]}]}});

    let mut app = world.opted_in();
    world.wait_for_watches();
    world.proxy.mute(r#""kind":"Service""#);
    app.expose(json!({}));
    app.deploy("DaemonSet", 1, json!({"template": {"spec": {"nodeName": "node-0", "nodeSelector": null}}}));
    app.settle(1);
    assert_eq!(list_sleep_seconds(&app), [Some(3)], "behind an unreported Service");

    let mut app = create_unwatched_namespace(&world, json!({"gracedelete.io/drain-delay": "7s"}));
    app.deploy("Deployment", 3, json!({"template": with_port}));
    app.settle(3);
    assert_eq!(list_sleep_seconds(&app), [Some(7); 3], "under an unreported namespace annotation");

    let mut app = create_unwatched_namespace(&world, json!({}));
    app.deploy("Deployment", 2, json!({"template": with_port, "strategy": {"type": "Recreate"}}));
    app.settle(2);
    assert_eq!(list_sleep_seconds(&app), [None; 2], "of an unreported Recreate Deployment");

    world.proxy.inject(|call| call.path.contains("/services").then_some(Fault::Slow(60.0)));
    let mut app = create_unwatched_namespace(&world, json!({}));
    app.deploy("Deployment", 2, json!({"template": with_port}));
    app.settle(2);
    assert_eq!(list_sleep_seconds(&app), [Some(3); 2], "decided from the cache when a read hangs");
}
