//! Pods that name a Deployment as their controller, although gracedelete has not detached them.

use serde_json::{Value, json};

use crate::{
    WORLD,
    harness::{api::text, app::*, at_once, wait_until},
};

/// Longer than the delay between finding a pod surplus and deleting it.
const OBSERVATION_SECONDS: f64 = 3.0;

#[track_caller]
fn assert_is_left_alone(app: &App, pod: &Pod) {
    let owner_references = pod.read()["metadata"]["ownerReferences"].take();
    app.assert_stays_true(OBSERVATION_SECONDS, &format!("{}/{} is left alone", app.namespace, pod.name), || {
        pod.is_ready() && pod.phase().is_empty() && pod.read()["metadata"]["ownerReferences"] == owner_references
    });
    let calls: Vec<_> = app.calls().into_iter().filter(|call| call.path.contains(&pod.name)).collect();
    assert!(calls.is_empty(), "{calls:#?}");
}

#[test]
fn a_pod_that_someone_created_with_a_deployment_as_its_controller_is_left_alone() {
    let kube_system = App { world: &WORLD, api: &WORLD.api, namespace: "kube-system".into(), workload: String::new() };
    let mut cases = [
        (WORLD.opted_in(), Value::Null),
        (WORLD.opted_in(), json!("false")),
        (WORLD.namespace(json!({})), Value::Null),
        (kube_system, Value::Null),
    ];
    cases.iter_mut().for_each(|(app, _)| app.deploy("Deployment", 1, json!({})));
    at_once(&cases, |(app, enabled)| {
        let find_replica = || app.pods().into_iter().find(|pod| pod.name.starts_with("web-") && pod.is_ready());
        wait_until("the Deployment's own pod is Ready", || find_replica().is_some());
        let replica = find_replica().unwrap();
        let uid = app.api.get(&app.workload).ok()["metadata"]["uid"].take();
        let owner =
            json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web", "uid": uid, "controller": true});
        for prefix in ["debug-", text(&replica.read()["metadata"]["generateName"])] {
            let metadata = json!({"generateName": prefix, "ownerReferences": [owner], "labels": {ENABLED: enabled}});
            assert_is_left_alone(app, &app.run(json!({"metadata": metadata})));
        }
        assert!(replica.is_ready());
    });
}

#[test]
fn a_copy_of_a_detached_pod_is_left_alone() {
    at_once(&[true, false], |is_evicted| {
        let app = WORLD.app("Deployment", 1, build_deadline_spec("1h"));
        let original = app.first();
        if *is_evicted {
            original.hold_and_evict();
        } else {
            original.hold(true);
            app.roll(Some("2"));
        }
        wait_until("the pod is detached", || original.owner() == "Deployment");
        let mut manifest = original.read();
        let cleared = json!({"name": null, "uid": null, "resourceVersion": null, "managedFields": null});
        // A hold would keep the copy whatever gracedelete takes it for. The deletion cost goes with the hold.
        let without_hold = json!({"annotations": {
            HOLD: null, "controller.kubernetes.io/pod-deletion-cost": null, "gracedelete.io/own-deletion-cost": null,
        }});
        manifest["metadata"] = merged(merged(manifest["metadata"].take(), cleared), without_hold);
        let copy = app.run(manifest);
        assert_is_left_alone(&app, &copy);
        assert_eq!(app.count_deleted(), 0);
    });
}
