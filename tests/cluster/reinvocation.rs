//! Beside other mutating webhooks, in the API server's own order of invocation. `drainDelay` is 3 s.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::{
    WORLD,
    harness::{api::items, app::*, at_once, wait_until},
};

const CONFIGURATIONS: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";
/// The other webhook sets this label, which shows that the API server has loaded it.
const MARKER_LABEL: &str = "other-webhook";

/// Registers a mutating webhook, and creates a Deployment of `template_spec` once the API server calls it. The API
/// server orders configurations by name, so `name_prefix` puts it before or after `gracedelete`.
fn deploy_behind_webhook(
    name_prefix: &str,
    reinvocation_policy: &str,
    template_spec: Value,
    build_patch: impl Fn(&[Value]) -> Vec<Value> + Send + Sync + 'static,
) -> App<'static> {
    let mut app = WORLD.opted_in();
    app.expose(json!({}));
    app.other_webhook("Mutating", "CREATE", "pods", move |request| {
        let mut patch = build_patch(items(&request["object"]["spec"]["containers"]));
        patch.push(json!({"op": "add", "path": format!("/metadata/labels/{MARKER_LABEL}"), "value": "true"}));
        json!({"allowed": true, "patchType": "JSONPatch", "patch": BASE64_STANDARD.encode(json!(patch).to_string())})
    });
    let path = format!("{CONFIGURATIONS}/{}", app.namespace);
    let webhook =
        merged(app.api.get(&path).ok()["webhooks"][0].take(), json!({"reinvocationPolicy": reinvocation_policy}));
    let is_called = || {
        let pod = merged(template(), json!({"metadata": {"name": "probe"}}));
        app.api.post(&app.path("pods?dryRun=All"), pod).ok()["metadata"]["labels"][MARKER_LABEL] == "true"
    };
    wait_until("the API server calls the other webhook", is_called);
    app.api.delete(&path).ok();
    wait_until("the API server no longer calls it", || !is_called());
    let metadata = json!({"name": format!("{name_prefix}-{}", app.namespace)});
    app.api.post(CONFIGURATIONS, json!({"metadata": metadata, "webhooks": [webhook]})).ok();
    wait_until("the API server calls it under its new name", is_called);
    app.deploy("Deployment", 2, json!({"template": {"spec": template_spec}}));
    app.settle(2);
    app
}

fn inject_container(container: Value) -> impl Fn(&[Value]) -> Vec<Value> {
    move |containers| {
        let is_injected = containers.iter().any(|other| other["name"] == container["name"]);
        Vec::from_iter((!is_injected).then(|| json!({"op": "add", "path": "/spec/containers/0", "value": container})))
    }
}

/// What a webhook does that decodes the pod with API types from before the `sleep` field.
fn drop_sleep_fields(containers: &[Value]) -> Vec<Value> {
    let sleeping =
        containers.iter().enumerate().filter(|(_, container)| container["lifecycle"]["preStop"]["sleep"].is_object());
    sleeping
        .map(|(index, _)| json!({"op": "remove", "path": format!("/spec/containers/{index}/lifecycle/preStop/sleep")}))
        .collect()
}

fn build_container(name: &str, hook: &Value) -> Value {
    json!({"name": name, "image": name, "lifecycle": {"preStop": hook}})
}

fn build_script(script: &str) -> Value {
    json!({"exec": {"command": ["/bin/sh", "-c", script]}})
}

/// Each container's preStop hook, and the pod's grace period.
fn read_shutdown(app: &App) -> (Vec<Value>, Value) {
    let spec = app.first().read()["spec"].take();
    let hooks = items(&spec["containers"]).iter().map(|container| container["lifecycle"]["preStop"].clone());
    (hooks.collect(), spec["terminationGracePeriodSeconds"].clone())
}

#[test]
fn container_injected_after_us_gets_the_same_offset() {
    let sleep = json!({"sleep": {"seconds": 3}});
    let command = ["/bin/sh", "-c", "sleep 3; exec \"$@\"", "gracedelete", "/bin/sh", "-c", "sleep 5 && revoke"];
    let cases =
        [(Value::Null, sleep.clone()), (build_script("sleep 5 && revoke"), json!({"exec": {"command": command}}))];
    at_once(&cases, |(hook, expected)| {
        let app = deploy_behind_webhook("z", "Never", json!({}), inject_container(build_container("agent", hook)));
        assert_eq!(read_shutdown(&app), (vec![expected.clone(), sleep.clone()], json!(33)));
    });
}

#[test]
fn late_container_that_cannot_be_delayed_undoes_the_delay_with_an_event() {
    let hook = json!({"exec": {"command": ["/drain"]}});
    let app = deploy_behind_webhook("z", "Never", json!({}), inject_container(build_container("agent", &hook)));
    assert_eq!(read_shutdown(&app), (vec![hook, Value::Null], json!(30)));
    app.await_event(&["Warning ReducedProtection Deployment", "container agent"]);
}

#[test]
fn pods_are_created_wherever_a_webhook_with_old_api_types_runs() {
    let own_hooks = [Value::Null, build_script("sleep 1"), build_script("stop")];
    let containers: Vec<_> =
        ["web", "helper", "agent"].iter().zip(&own_hooks).map(|(name, hook)| build_container(name, hook)).collect();
    at_once(&[("z", "Never"), ("z", "IfNeeded"), ("a", "IfNeeded")], |(name_prefix, reinvocation_policy)| {
        let app = deploy_behind_webhook(
            name_prefix,
            reinvocation_policy,
            json!({"containers": containers}),
            drop_sleep_fields,
        );
        assert_eq!(read_shutdown(&app), (own_hooks.to_vec(), json!(30)), "{name_prefix} {reinvocation_policy}");
        app.await_event(&["Warning ReducedProtection Deployment", "removes the sleep field"]);
    });
}
