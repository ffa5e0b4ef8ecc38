//! The sidecar that `wait-for` injects, judged by the API server's own validation and admission plugins.

use clap::Parser;
use serde_json::{Value, json};

use crate::{
    WORLD,
    harness::{
        api::{items, text},
        app::*,
        at_once, wait_until,
    },
};

const WAIT_FOR: &str = "gracedelete.io/wait-for";
const NOTIFY: &str = "gracedelete.io/notify";

fn build_container(changes: Value) -> Value {
    merged(json!({"name": "web", "image": "web", "ports": [{"name": "http", "containerPort": 8080}]}), changes)
}

fn build_pod(pod_resources: &Value, container_resources: &Value) -> Value {
    let containers = [build_container(json!({"resources": container_resources}))];
    json!({
        "metadata": {"generateName": "web-", "annotations": {WAIT_FOR: "connections"}},
        "spec": {"resources": pod_resources, "containers": containers},
    })
}

/// Creates a LimitRange, and waits until the API server and the webhook have both seen it.
fn create_limit_range(app: &App, item: &Value) {
    // This item has no effect on CPU or memory. LimitRanger sets its default, and the webhook its own lower value.
    let marker = json!({"type": "Container", "default": {"ephemeral-storage": "1Gi"}, "defaultRequest": {"ephemeral-storage": "1Gi"}});
    let mut limits = vec![marker];
    match item["type"] == "Container" {
        true => json_patch::merge(&mut limits[0], item),
        false => limits.push(item.clone()),
    }
    app.api.post(&app.path("limitranges"), json!({"metadata": {"name": "limits"}, "spec": {"limits": limits}})).ok();
    let small = json!({"cpu": "200m", "memory": "128Mi"});
    let probe = build_pod(&Value::Null, &json!({"limits": small}));
    wait_until("the LimitRange is in force", || {
        let reply = app.api.post(&app.path("pods?dryRun=All"), probe.clone());
        reply.is_ok() && reply.ok()["spec"]["initContainers"][0]["resources"]["requests"]["ephemeral-storage"] == "0"
    });
}

#[test]
fn sidecar_is_admitted_under_restricted_and_a_quota_and_accepts_its_own_arguments() {
    let app =
        WORLD.namespace(json!({"gracedelete.io/enabled": "true", "pod-security.kubernetes.io/enforce": "restricted"}));
    let hard = json!({"limits.cpu": "9", "limits.memory": "9Gi", "requests.cpu": "9", "requests.memory": "9Gi"});
    app.api.post(&app.path("resourcequotas"), json!({"metadata": {"name": "q"}, "spec": {"hard": hard}})).ok();
    let used = json!({"limits.cpu": "0", "limits.memory": "0", "requests.cpu": "0", "requests.memory": "0"});
    app.api.patch(&app.path("resourcequotas/q/status"), json!({"status": {"hard": hard, "used": used}}));
    let container = build_container(json!({
        "resources": {"requests": {"cpu": "100m"}, "limits": {"cpu": "1", "memory": "1Gi"}},
        "livenessProbe": {"httpGet": {"port": "http", "path": "/alive"}},
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", "5"]}}},
        "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}, "runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
    }));
    let annotations = json!({
        WAIT_FOR: " Connections, 'http://localhost:9090/metrics#jobs'\n", NOTIFY: "http://127.0.0.1:8080/quiet", DEADLINE: "10m",
    });
    let create_pod =
        || app.try_create(json!({"metadata": {"annotations": annotations}, "spec": {"containers": [container]}})).ok();
    let (pod, other_pod) = (create_pod(), create_pod());
    let (spec, sidecar) = (&pod["spec"], &pod["spec"]["initContainers"][0]);
    assert_eq!((text(&sidecar["restartPolicy"]), &spec["terminationGracePeriodSeconds"]), ("Always", &json!(630)));
    assert_eq!(spec["containers"][0]["livenessProbe"]["terminationGracePeriodSeconds"], 35);

    let args: Vec<_> = items(&sidecar["args"]).iter().map(text).collect();
    gracedelete::cli::flags::Cli::try_parse_from([&["gracedelete"], &args[..]].concat()).unwrap();
    let own_hook = items(&sidecar["lifecycle"]["preStop"]["exec"]["command"]).iter().map(text);
    gracedelete::cli::flags::Cli::try_parse_from(own_hook).unwrap();
    for flag in [
        "--ports=8080",
        "--drain-delay=5s",
        "--notify=http://localhost:8080/quiet",
        "--for=connections,http://localhost:9090/metrics#jobs",
    ] {
        assert!(args.contains(&flag), "{args:?}");
    }
    let path = format!("/{}/web", &args[1]["--path=".len()..]);
    let expected_hook = json!({"httpGet": {"path": path, "port": 10265, "scheme": "HTTP"}});
    assert_eq!(spec["containers"][0]["lifecycle"]["preStop"], expected_hook);
    assert_ne!(other_pod["spec"]["initContainers"][0]["args"][1], args[1]);
}

#[test]
fn sidecar_fits_limit_ranges_and_pod_level_resources_and_keeps_the_qos_class() {
    let amounts = json!({"cpu": "200m", "memory": "128Mi"});
    let (unset, guaranteed) = (Value::Null, json!({"requests": amounts, "limits": amounts}));
    let burstable = json!({"requests": amounts, "limits": {"cpu": "400m", "memory": "256Mi"}});
    let minimum = json!({"type": "Container", "min": {"cpu": "100m", "memory": "64Mi"}});
    let ratio = |kind: &str| json!({"type": kind, "maxLimitRequestRatio": {"cpu": "2", "memory": "2"}});
    let defaults = json!({"type": "Container", "default": amounts});
    // A LimitRange's item, the pod's resources, the container's, the QoS class and the sidecar's CPU request.
    let cases = [
        (&unset, &unset, &unset, "BestEffort", None),
        (&unset, &unset, &json!({"requests": amounts}), "Burstable", Some("1m")),
        (&unset, &unset, &guaranteed, "Guaranteed", Some("50m")),
        (&unset, &guaranteed, &guaranteed, "Guaranteed", None),
        (&unset, &json!({"limits": amounts}), &unset, "Guaranteed", None),
        (&unset, &json!({"limits": amounts}), &json!({"requests": {"cpu": "100m"}}), "Burstable", None),
        (&minimum, &unset, &guaranteed, "Guaranteed", Some("100m")),
        (&minimum, &unset, &unset, "Burstable", Some("100m")),
        (&ratio("Container"), &unset, &burstable, "Burstable", Some("25m")),
        (&ratio("Pod"), &unset, &burstable, "Burstable", Some("25m")),
        (&defaults, &unset, &unset, "Guaranteed", Some("50m")),
        (&defaults, &guaranteed, &guaranteed, "Guaranteed", Some("0")),
        (&json!({"type": "Container", "max": amounts}), &unset, &guaranteed, "Guaranteed", Some("50m")),
        (&json!({"type": "Pod", "max": {"cpu": "250m"}}), &unset, &guaranteed, "Guaranteed", Some("50m")),
    ];
    at_once(&cases, |case @ (limit, pod_resources, container_resources, expected_class, expected_cpu)| {
        let app = WORLD.opted_in();
        if !limit.is_null() {
            create_limit_range(&app, limit);
        }
        let pod = app.api.post(&app.path("pods?dryRun=All"), build_pod(pod_resources, container_resources)).ok();
        let sidecar = &pod["spec"]["initContainers"][0];
        assert_eq!(sidecar["name"], "gracedelete-wait", "{case:?}");
        assert_eq!(sidecar["resources"]["requests"]["cpu"].as_str(), *expected_cpu, "{case:?}");
        assert_eq!(pod["status"]["qosClass"], *expected_class, "{case:?}");
    });
}

#[test]
fn pod_with_an_obstacle_gets_the_ordinary_delay_and_its_workload_one_event() {
    let build_spec = |changes| json!({"containers": [build_container(changes)]});
    let at_maximum = json!({"resources": {"limits": {"cpu": "1"}}});
    let cases = [
        ("connections", merged(build_spec(json!({})), json!({"hostNetwork": true})), "host's network"),
        ("connections", build_spec(at_maximum), "the LimitRange limits leaves 0 of cpu"),
        ("http://example.com/idle", build_spec(json!({})), "must be localhost"),
    ];
    at_once(&cases, |(work, spec, cause)| {
        let mut app = WORLD.opted_in();
        if cause.contains("LimitRange") {
            create_limit_range(&app, &json!({"type": "Pod", "max": {"cpu": "1"}}));
        }
        app.deploy("Deployment", 3, merged(annotated(json!({WAIT_FOR: work})), json!({"template": {"spec": spec}})));
        app.settle(3);
        let spec = app.first().read()["spec"].take();
        assert!(spec["initContainers"].is_null());
        assert_eq!(spec["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"], 3);
        app.await_event(&["Warning IgnoredAnnotation Deployment", WAIT_FOR, cause]);
        assert_eq!(app.events().len(), 1);
    });
}

#[test]
fn termination_message_of_an_expired_wait_becomes_an_event_a_metric_and_a_log_line() {
    let app = WORLD.opted_in();
    let pod = app.run(json!({"metadata": {"annotations": {WAIT_FOR: "http://localhost:9090/metrics#jobs"}}}));
    // The counter has no namespace label, and other tests add to it.
    let initial_count = WORLD.metric(&["deadlines_hit", "work"]);
    let terminated = json!({"exitCode": 0, "message": "DeadlineExceeded after 75s: jobs is 2 on :9090"});
    let status =
        json!({"name": "gracedelete-wait", "state": {"terminated": terminated}, "image": "gracedelete", "imageID": ""});
    app.api.patch(&format!("{}/status", pod.path), json!({"status": {"initContainerStatuses": [status]}}));
    app.await_event(&["Warning DeadlineExceeded Pod", "still busy: jobs is 2 on :9090"]);
    assert!(WORLD.metric(&["deadlines_hit", "work"]) > initial_count);
    assert!(WORLD.logs().contains("still busy: jobs is 2 on :9090"));
}
