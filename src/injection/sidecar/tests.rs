//! The whole mutation of a pod that asks for the sidecar, from JSON to JSON.

use serde_json::{Value, from_value, json};

use super::{SidecarObstacle, plan_sidecar};
use crate::{
    cli::flags::Service,
    config::settings::Settings,
    injection::mutation::mutate_pod,
    model::{keys, pod::Pod, resources::LimitRange, snapshot::NamespaceSnapshot},
};

const IDLE_URL: &str = "http://localhost:8080/idle";
const QUIET_URL: &str = "http://localhost:8080/quiet";

/// `drainDelay` is 15 s and `deadline` 75 s.
fn build_settings() -> Settings {
    let template = json!({
        "image": "gracedelete",
        "resources": {"requests": {"cpu": "1m"}, "limits": {"cpu": "50m"}},
        "securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
    });
    Settings { sidecar: Some(from_value(template).unwrap()), ..Service::defaults().policy() }
}

/// A pod with `wait-for` that would otherwise get the delay. The arguments are merge patches.
fn build_pod(annotations: Value, spec: Value, container: Value) -> Value {
    let mut web = json!({"name": "web", "ports": [{"containerPort": 8080}]});
    json_patch::merge(&mut web, &container);
    let mut pod = json!({
        "metadata": {"annotations": {keys::WAIT_FOR: IDLE_URL, keys::DRAIN_BY: "sleep"}},
        "spec": {"containers": [web], "terminationGracePeriodSeconds": 30},
    });
    json_patch::merge(&mut pod, &json!({"metadata": {"annotations": annotations}, "spec": spec}));
    pod
}

/// Returns the admitted pod and the warnings, and asserts that a reinvocation changes nothing.
fn admit_in(namespace: &NamespaceSnapshot, mut pod: Value) -> (Value, Vec<String>) {
    let mutate = |pod: &Value| {
        let decoded: Pod = serde_json::from_str(&pod.to_string()).unwrap();
        mutate_pod(&decoded, namespace, &build_settings(), || "secret".into())
    };
    let mutation = mutate(&pod);
    json_patch::patch(&mut pod, &mutation.operations).unwrap();
    let reinvocation = mutate(&pod);
    assert_eq!((reinvocation.operations, &reinvocation.warnings), (Vec::new(), &mutation.warnings));
    (pod, mutation.warnings)
}

fn admit(pod: Value) -> Value {
    admit_in(&NamespaceSnapshot::default(), pod).0
}

fn get_sidecar(pod: &Value) -> &Value {
    &pod["spec"]["initContainers"][0]
}

fn get_flag<'a>(pod: &'a Value, name: &str) -> Option<&'a str> {
    let args = get_sidecar(pod)["args"].as_array()?;
    args.iter().find_map(|arg| arg.as_str()?.strip_prefix(name)?.strip_prefix('='))
}

fn get_hook(pod: &Value, container_index: usize) -> &Value {
    &pod["spec"]["containers"][container_index]["lifecycle"]["preStop"]
}

fn build_shell_hook(script: &str) -> Value {
    json!({"lifecycle": {"preStop": {"exec": {"command": ["sh", "-c", script]}}}})
}

#[test]
fn sidecar_has_an_exec_hook_of_its_own_and_the_container_calls_it() {
    let pod = admit(build_pod(json!({}), json!({}), json!({})));
    let own_hook = json!({"exec": {"command": ["gracedelete", "pre-stop", "--port=10265"]}});
    assert_eq!(get_sidecar(&pod)["lifecycle"]["preStop"], own_hook);
    assert_eq!(*get_hook(&pod, 0), json!({"httpGet": {"path": "/secret/web", "port": 10265}}));
    assert_eq!(pod["spec"]["terminationGracePeriodSeconds"], 105);
}

#[test]
fn notify_works_with_or_without_wait_for_and_an_invalid_value_disables_only_itself() {
    for (wait_for, notify, expected_flags, expected_warning_count) in [
        (Some(IDLE_URL), Some(QUIET_URL), [Some(IDLE_URL), Some(QUIET_URL), Some("75s")], 0),
        (None, Some(QUIET_URL), [None, Some(QUIET_URL), Some("15s")], 0),
        (Some("idle"), Some(QUIET_URL), [None, Some(QUIET_URL), Some("15s")], 1),
        (Some(IDLE_URL), Some("connections"), [Some(IDLE_URL), None, Some("75s")], 1),
        (Some("idle"), Some("quiet"), [None, None, None], 2),
    ] {
        let pod = build_pod(json!({keys::WAIT_FOR: wait_for, keys::NOTIFY: notify}), json!({}), json!({}));
        let (pod, warnings) = admit_in(&NamespaceSnapshot::default(), pod);
        assert_eq!(["--for", "--notify", "--deadline"].map(|name| get_flag(&pod, name)), expected_flags);
        assert_eq!(warnings.len(), expected_warning_count, "{warnings:?}");
    }
}

#[test]
fn namespace_annotation_applies_unless_the_pod_overrides_it() {
    let annotations = vec![(keys::WAIT_FOR.to_owned(), "connections".to_owned())];
    let namespace = NamespaceSnapshot { annotations, ..Default::default() };
    for (own_value, expected) in [(None, Some("connections")), (Some(IDLE_URL), Some(IDLE_URL)), (Some(" None"), None)]
    {
        let (pod, warnings) = admit_in(&namespace, build_pod(json!({keys::WAIT_FOR: own_value}), json!({}), json!({})));
        assert_eq!((get_flag(&pod, "--for"), warnings), (expected, Vec::new()));
    }
}

#[test]
fn wait_replaces_a_hook_that_only_sleeps_and_lasts_at_least_as_long() {
    for (container, expected_drain_delay) in [
        (build_shell_hook("sleep 5"), "15s"),
        (build_shell_hook("sleep 20"), "20s"),
        (json!({"lifecycle": {"preStop": {"sleep": {"seconds": 25}}}}), "25s"),
        // The kubelet would have ended it with the grace period.
        (build_shell_hook("sleep 1h"), "30s"),
    ] {
        let pod = admit(build_pod(json!({}), json!({}), container));
        assert_eq!(*get_hook(&pod, 0), json!({"httpGet": {"path": "/secret/web", "port": 10265}}));
        assert_eq!(get_flag(&pod, "--drain-delay"), Some(expected_drain_delay));
    }
}

#[test]
fn container_that_slept_longer_than_the_serving_one_outlasts_it_by_the_same_time() {
    let mut pod = build_pod(json!({}), json!({}), build_shell_hook("sleep 5"));
    let proxy = json!({"name": "proxy", "lifecycle": {"preStop": {"sleep": {"seconds": 25}}}});
    pod["spec"]["containers"].as_array_mut().unwrap().extend([proxy, json!({"name": "logger"})]);
    let pod = admit(pod);
    let paths = [0, 1, 2].map(|index| get_hook(&pod, index)["httpGet"]["path"].as_str().unwrap());
    assert_eq!(paths, ["/secret/web", "/secret/proxy?extraSeconds=20", "/secret/logger"]);
}

#[test]
fn container_that_arrives_later_is_hooked_and_the_grace_period_grows_once() {
    let mut pod = admit(build_pod(json!({}), json!({}), json!({})));
    pod["spec"]["containers"].as_array_mut().unwrap().push(json!({"name": "agent", "livenessProbe": {}}));
    let pod = admit(pod);
    assert_eq!(get_hook(&pod, 1)["httpGet"]["path"], "/secret/agent");
    assert_eq!(pod["spec"]["containers"][1]["livenessProbe"]["terminationGracePeriodSeconds"], 45);
    assert_eq!(pod["spec"]["terminationGracePeriodSeconds"], 105);
}

#[test]
fn probe_restart_is_longer_by_the_drain_delay_and_not_by_the_deadline() {
    let probes = json!({"livenessProbe": {}, "startupProbe": {"terminationGracePeriodSeconds": 5}});
    let native_sidecar = json!({"name": "proxy", "restartPolicy": "Always", "livenessProbe": {}});
    let pod = admit(build_pod(json!({}), json!({"initContainers": [native_sidecar]}), probes));
    let (web, proxy) = (&pod["spec"]["containers"][0], &pod["spec"]["initContainers"][0]);
    let probes = [&web["livenessProbe"], &web["startupProbe"], &proxy["livenessProbe"]];
    assert_eq!(probes.map(|probe| probe["terminationGracePeriodSeconds"].as_i64().unwrap()), [45, 20, 30]);
}

#[test]
fn gke_spot_pod_waits_at_least_five_seconds_and_not_fifteen() {
    let pod = admit(build_pod(json!({}), json!({"nodeSelector": {"cloud.google.com/gke-spot": "true"}}), json!({})));
    assert_eq!((get_flag(&pod, "--drain-delay"), get_flag(&pod, "--deadline")), (Some("5s"), Some("75s")));
}

#[test]
fn istio_annotation_is_extended_only_where_it_exists_or_the_hook_is_not_rewritten() {
    for (excluded_ports, rewrite, expected) in [
        (None, None, None),
        (None, Some("true"), None),
        (None, Some("False"), Some("10265")),
        (Some(""), None, Some("10265")),
        (Some(" 9090, 9091,"), None, Some("9090,9091,10265")),
        (Some("10265, 9090"), None, Some("10265, 9090")),
        (Some("*"), Some("false"), Some("*")),
    ] {
        let annotations = json!({keys::ISTIO_SKIP_PORTS: excluded_ports, keys::ISTIO_REWRITE_PROBES: rewrite});
        let pod = admit(build_pod(annotations, json!({}), json!({})));
        assert_eq!(pod["metadata"]["annotations"][keys::ISTIO_SKIP_PORTS].as_str(), expected);
    }
}

#[test]
fn security_context_follows_the_pods() {
    let profile = json!({"type": "RuntimeDefault"});
    let with_profile = json!({"securityContext": {"seccompProfile": profile}});
    for (spec, container, expected) in [
        (json!({}), json!({}), json!({"runAsNonRoot": true})),
        (with_profile.clone(), json!({}), json!({"runAsNonRoot": true, "seccompProfile": profile})),
        (json!({}), with_profile.clone(), json!({"runAsNonRoot": true, "seccompProfile": profile})),
        (json!({"securityContext": {"runAsUser": 0}}), json!({}), json!({"runAsNonRoot": true, "runAsUser": 65532})),
    ] {
        assert_eq!(get_sidecar(&admit(build_pod(json!({}), spec, container)))["securityContext"], expected);
    }
}

#[test]
fn pod_with_an_obstacle_gets_the_ordinary_delay_and_a_warning_with_the_cause_and_the_fix() {
    let items = from_value(json!([{"type": "Pod", "max": {"cpu": "1"}}])).unwrap();
    let mut namespace = NamespaceSnapshot::default();
    namespace.limit_ranges.insert("limits".into(), LimitRange { namespace: "".into(), name: "limits".into(), items });
    for (spec, container, expected_cause) in [
        (json!({"os": {"name": "windows"}}), json!({}), "Windows"),
        (json!({"hostNetwork": true}), json!({}), "host's network"),
        (json!({}), json!({"name": keys::SIDECAR}), "the sidecar's name"),
        (json!({}), json!({"ports": [{"containerPort": 10265}]}), "web declares the sidecar's port 10265"),
        (json!({}), json!({"ports": [{"containerPort": 53, "protocol": "UDP"}]}), "declares a TCP port"),
        (json!({}), build_shell_hook("sleep 5; nginx -s quit"), "web has a preStop hook of its own"),
        (json!({}), json!({"resources": {"limits": {"cpu": "1"}}}), "the LimitRange limits leaves 0 of cpu"),
    ] {
        let submitted = build_pod(json!({keys::WAIT_FOR: "connections"}), spec, container);
        let (decoded, settings): (Pod, _) = (serde_json::from_str(&submitted.to_string()).unwrap(), build_settings());
        let plan = plan_sidecar(&decoded, &settings.resolve_overrides(&decoded, &namespace), &namespace, &settings);
        let obstacle: SidecarObstacle = plan.unwrap().unwrap_err();
        assert!(obstacle.to_string().contains(expected_cause), "{obstacle}");

        let (pod, warnings) = admit_in(&namespace, submitted);
        let expected = format!("{} \"connections\" is ignored: {obstacle}; {}", keys::WAIT_FOR, obstacle.get_fix());
        assert_eq!(warnings, [expected]);
        assert!(get_sidecar(&pod).is_null() && pod["metadata"]["annotations"][keys::SHUTDOWN_RECORD].is_string());
    }
}
