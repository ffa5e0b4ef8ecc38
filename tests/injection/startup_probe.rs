//! `addStartupProbe`.

use serde_json::{Value, json};

use crate::fixtures::*;

const ADD_STARTUP_PROBE: &str = "gracedelete.io/add-startup-probe";

fn build_probe(port: u16, failure_threshold: u32) -> Value {
    json!({"tcpSocket": {"port": port}, "periodSeconds": 1, "failureThreshold": failure_threshold})
}

/// The startup probe of each container, behind a Service with these changes.
fn list_startup_probes(service: Value, spec: Value) -> Vec<Value> {
    let fixture = Fixture::for_deployment()
        .with_services(&[service])
        .with_namespace_annotations(json!({ADD_STARTUP_PROBE: "true"}));
    let pod = fixture.mutate(&fixture.build_pod(spec)).pod;
    pod["spec"]["containers"].as_array().unwrap().iter().map(|container| container["startupProbe"].clone()).collect()
}

#[test]
fn probe_is_opt_in_by_setting_or_annotation() {
    for (setting, annotation, is_added) in
        [(false, None, false), (true, None, true), (false, Some("yes"), true), (true, Some("false"), false)]
    {
        let mut fixture = Fixture::for_deployment();
        fixture.settings.add_startup_probe = setting;
        let pod = fixture.mutate(&annotate(fixture.build_pod(json!({})), json!({ADD_STARTUP_PROBE: annotation}))).pod;
        assert_eq!(pod["spec"]["containers"][0].get("startupProbe"), is_added.then(|| build_probe(8080, 600)).as_ref());
    }
}

#[test]
fn probe_gives_up_with_the_liveness_probe_and_never_replaces_another() {
    let own = build_http_get();
    let timings = json!({"initialDelaySeconds": 60, "periodSeconds": 5, "failureThreshold": 4});
    for (probes, expected) in [
        (json!({}), build_probe(8080, 600)),
        (json!({"livenessProbe": own}), build_probe(8080, 30)),
        (json!({"livenessProbe": merge(own.clone(), timings)}), build_probe(8080, 80)),
        (json!({"readinessProbe": own}), Value::Null),
        (json!({"startupProbe": own}), own.clone()),
    ] {
        let containers = [build_container("helper", Value::Null), merge(build_server("web", Value::Null), probes)];
        assert_eq!(list_startup_probes(json!({}), json!({"containers": containers})), [Value::Null, expected]);
    }
}

#[test]
fn probe_uses_a_tcp_port_that_a_service_sends_traffic_to() {
    let ports = json!([{"name": "http", "containerPort": 3000}, {"containerPort": 9090}, {"containerPort": 53, "protocol": "UDP"}]);
    let containers = [merge(build_container("web", Value::Null), json!({"ports": ports}))];
    for (service, expected_port) in [
        (json!({"ports": [{"port": 80, "targetPort": "http"}]}), Some(3000)),
        (json!({"ports": [{"name": "metrics", "port": 9090}, {"name": "web", "port": 3000}]}), Some(3000)),
        (json!({"ports": [{"port": 443}, {"port": 3000}]}), Some(3000)),
        (json!({"ports": [{"port": 80, "targetPort": 7000}]}), Some(7000)),
        (json!({"ports": [{"port": 80, "targetPort": "undeclared"}]}), None),
        (json!({"ports": [{"port": 53, "protocol": "UDP"}]}), None),
        (json!({"publishNotReadyAddresses": true}), None),
        (json!({"selector": {"app": "other"}}), None),
    ] {
        let expected = expected_port.map_or(Value::Null, |port| build_probe(port, 600));
        assert_eq!(list_startup_probes(service.clone(), json!({"containers": containers})), [expected], "{service}");
    }
}

#[test]
fn pod_that_runs_to_completion_gets_no_probe() {
    assert_eq!(list_startup_probes(json!({}), json!({"restartPolicy": "Never"})), [Value::Null]);
}
