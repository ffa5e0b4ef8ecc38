//! What `doctor` and `plan` both report about running pods and about the sidecar.

use serde_json::{Value, json};

use crate::{
    WORLD,
    cli::publish_settings,
    harness::{
        api::{items, text},
        app::{App, template},
        kubelet::SILENT,
        wait_until,
        world::{Setup, World},
    },
    plan::{apply_objects, get_plan, opt_in, run_patch_command},
    workloads::{WAIT_FOR, Workload, find_entry, list_ids},
};

#[track_caller]
fn run_doctor(app: &App) -> String {
    let (exit_code, output) = app.world.cli(&["doctor", "-n", &app.namespace]);
    assert_eq!(exit_code, 0, "{output}");
    output
}

#[track_caller]
fn get_risks(app: &App, name: &str) -> Value {
    find_entry(&get_plan(app, &[]), name)["risks"].clone()
}

/// Asserts that both commands name the workload's pods, and that the printed patch ends that.
#[track_caller]
fn assert_outdated_until_restart(app: &App, risk_id: &str, expected_finding: &str) {
    let (risks, output) = (get_risks(app, "web"), run_doctor(app));
    assert_eq!(list_ids(&risks), [risk_id]);
    assert!(output.contains(expected_finding) && !output.contains("every opted-in pod"), "{output}");
    assert!(app.pods().iter().all(|pod| output.contains(&pod.name) && text(&risks[0]["message"]).contains(&pod.name)));

    run_patch_command(app, &risks[0]);
    wait_until("the pods are replaced", || app.count_deleted() >= 2 && app.count_pods(|_| true) == 2);
    assert!(run_doctor(app).contains("every opted-in pod has what a new one would get (2 pods)"));
    assert_eq!(get_risks(app, "web"), json!([]));
}

#[test]
fn pods_with_their_own_hook_from_before_the_opt_in_are_listed() {
    publish_settings();
    let app = WORLD.namespace(json!({}));
    apply_objects(&app, &Workload::new("Deployment", "web", 2).with_exec_hook(&["sh", "-c", "flush"]).build_objects());
    app.settle(2);
    let output = run_doctor(&app);
    assert!(output.contains("has opted in, so none is protected") && output.contains("drainDelay 3s"), "{output}");
    assert_eq!(get_risks(&app, "web"), json!([]));
    opt_in(&app);
    assert_outdated_until_restart(&app, "no-sleep-yet", "less delay than a new pod gets on 2 of 2");
}

#[test]
fn pods_from_before_drain_delay_was_raised_are_listed() {
    publish_settings();
    let app = WORLD.opted_in();
    apply_objects(&app, &Workload::new("Deployment", "web", 2).build_objects());
    app.settle(2);
    assert!(run_doctor(&app).contains("every opted-in pod"));
    let plan = get_plan(&app, &["--drain-delay", "20s"]);
    assert!(text(&find_entry(&plan, "web")["risks"][0]["message"]).starts_with("the delay is 3s"), "{plan:#}");

    let annotations = json!({"metadata": {"annotations": {"gracedelete.io/drain-delay": "20s"}}});
    app.api.patch(&format!("/api/v1/namespaces/{}", app.namespace), annotations);
    WORLD.wait_for_watches();
    assert_outdated_until_restart(&app, "no-sleep-yet", "less delay than a new pod gets on 2 of 2");
}

#[test]
fn pods_that_relied_on_the_readiness_gate_are_listed() {
    let gates = json!({"readinessGates": [{"conditionType": "gracedelete.io/serving"}]});
    // The webhook strips the gate from new pods, so these are created before the install.
    let world = World::without_chart(Setup::default());
    let app = world.namespace(json!({}));
    let objects = Workload::new("Deployment", "web", 2).with_pod_spec(gates).build_objects();
    for mut object in objects {
        object["metadata"]["namespace"] = app.namespace.as_str().into();
        app.api.apply(&object);
    }
    wait_until("the pods exist", || app.pods().len() == 2);
    world.install(json!({}));
    world.start_replicas();
    // The harness applies no Deployment, so the commands would assume a longer delay than the webhook gives.
    let annotations = json!({"metadata": {"annotations": {"gracedelete.io/drain-delay": "3s"}}});
    app.api.patch(&format!("/api/v1/namespaces/{}", app.namespace), annotations);
    opt_in(&app);
    assert_outdated_until_restart(&app, "gate-removed", "the readiness gate of 0.2.0");
}

#[test]
fn policy_that_rejects_the_sidecars_image_is_named_with_the_workload() {
    publish_settings();
    let app = WORLD.opted_in();
    app.other_webhook("Validating", "CREATE", "pods", |request| {
        let is_allowed = items(&request["object"]["spec"]["initContainers"]).is_empty();
        json!({"allowed": is_allowed, "status": {"code": 403, "message": "images must come from registry.example"}})
    });
    let mut pod = template();
    pod["metadata"] = json!({"name": "dry-run", "annotations": {WAIT_FOR: "http://localhost/idle"}});
    wait_until("the policy is enforced", || app.api.post(&app.path("pods?dryRun=All"), pod.clone()).code == 403);
    for (kind, name) in [("Deployment", "web"), ("StatefulSet", "db")] {
        apply_objects(
            &app,
            &Workload::new(kind, name, 2).with_annotation(WAIT_FOR, "http://localhost/idle").build_objects(),
        );
        wait_until("the controller reports the failure", || list_ids(&get_risks(&app, name)) == ["sidecar-refused"]);
        let output = run_doctor(&app);
        let workload = format!("{}/{name} in {}", kind.to_lowercase(), app.namespace);
        let finding = output.lines().find(|line| line.contains(&workload)).expect(&output);
        assert!(finding.contains("registry.example") && output.contains("sidecar.image"), "{output}");
        assert!(!output.contains("has opted in"), "{output}");
    }
}

#[test]
fn sidecar_image_that_cannot_be_pulled_is_told_from_the_applications() {
    publish_settings();
    let app = WORLD.opted_in();
    let workload = Workload::new("Deployment", "web", 1).with_annotation(WAIT_FOR, "http://localhost/idle");
    apply_objects(&app, &workload.with_annotation(SILENT, "").build_objects());
    wait_until("the pod exists", || app.pods().len() == 1);
    let report_pull_failure = |list: &str, container: &str| {
        let state = json!({"waiting": {"reason": "ImagePullBackOff", "message": "401 Unauthorized"}});
        let statuses = json!([{"name": container, "image": "registry.example/image:1", "imageID": "", "state": state}]);
        app.api.patch(&format!("{}/status", app.first().path), json!({"status": {list: statuses}}));
    };
    report_pull_failure("containerStatuses", "app");
    assert_eq!(get_risks(&app, "web"), json!([]));

    report_pull_failure("initContainerStatuses", "gracedelete-wait");
    assert_eq!(list_ids(&get_risks(&app, "web")), ["sidecar-image-pull"]);
    let output = run_doctor(&app);
    for expected in ["deployment/web", "registry.example/image:1", "401 Unauthorized", "imagePullSecret"] {
        assert!(output.contains(expected), "{expected}: {output}");
    }
}

#[test]
fn workload_that_cannot_get_the_sidecar_is_named_with_the_cause_and_the_fix() {
    publish_settings();
    let app = WORLD.opted_in();
    let workload = Workload::new("Deployment", "web", 2).with_annotation(WAIT_FOR, "http://localhost/idle");
    apply_objects(&app, &workload.with_exec_hook(&["sh", "-c", "flush"]).build_objects());
    app.settle(2);
    let (risks, output) = (get_risks(&app, "web"), run_doctor(&app));
    assert_eq!(list_ids(&risks), ["no-sidecar"]);
    for expected in ["deployment/web", "container app has a preStop hook", text(&risks[0]["fix"])] {
        assert!(output.contains(expected), "{expected}: {output}");
    }
}
