//! How a shutdown is delayed.

use gracedelete::{
    config::shell_images::ShellImages,
    injection::protection::{NoDelayReason, Protection},
    model::pod::OwnerKind,
};
use serde_json::{Value, json};

use crate::fixtures::*;

const NO_HOOK: Value = Value::Null;

fn mutate_containers(containers: &[Value]) -> Outcome {
    let fixture = Fixture::for_deployment();
    fixture.mutate(&fixture.build_pod(json!({"containers": containers})))
}

fn wrap_with_sh(offset: i64, original: &Value) -> Value {
    build_wrapper(&["/bin/sh"], offset, original)
}

#[test]
fn pod_without_hooks_gets_a_native_sleep_a_longer_grace_period_and_a_record() {
    let fixture = Fixture::for_deployment();
    let pod = fixture.build_pod(json!({}));
    let record =
        r#"{"offset":15,"serving":["web"],"addedSeconds":15,"graceSeconds":45,"sleeps":{"web":{"seconds":15}}}"#;
    let expected = json!({
        "metadata": {"labels": {"gracedelete.io/protected": "true"}, "annotations": {RECORD: record}},
        "spec": {"terminationGracePeriodSeconds": 45, "containers": [build_container("web", build_sleep(15))]},
    });
    let outcome = fixture.mutate(&pod);
    assert_eq!((outcome.pod, outcome.warnings), (merge(pod, expected), Vec::new()));
}

#[test]
fn every_hook_starts_later_by_the_offset() {
    let (stop, revoke) = (build_script("kill 1"), build_script("sleep 3 && revoke"));
    let (slow_stop, late_stop) = (build_script("sleep 4; kill 1"), build_script("sleep 20; kill 1"));
    // The hooks of a server and of a helper, both as they become, and the grace period.
    let cases = [
        ([NO_HOOK, NO_HOOK], [build_sleep(15), build_sleep(15)], 45),
        ([NO_HOOK, build_sleep(3)], [build_sleep(15), build_sleep(18)], 45),
        ([NO_HOOK, revoke.clone()], [build_sleep(15), wrap_with_sh(15, &revoke)], 45),
        ([stop.clone(), NO_HOOK], [wrap_with_sh(15, &stop), build_sleep(15)], 45),
        ([slow_stop.clone(), stop.clone()], [wrap_with_sh(11, &slow_stop), wrap_with_sh(11, &stop)], 41),
        ([build_sleep(5), build_exec(&["sleep", "7"])], [build_sleep(15), build_sleep(17)], 40),
        ([build_script("sleep 5"), NO_HOOK], [build_sleep(15), build_sleep(15)], 45),
        // With an offset of 0, a sleep becomes native and any other hook stays.
        ([build_script("sleep 20"), stop.clone()], [build_sleep(20), stop.clone()], 30),
        ([build_sleep(20), build_http_get()], [build_sleep(20), build_http_get()], 30),
        ([build_sleep(20), build_script("sleep 0")], [build_sleep(20), build_script("sleep 0")], 30),
        ([late_stop.clone(), NO_HOOK], [late_stop, build_sleep(20)], 50),
        // The kubelet would have ended these sleeps with the grace period.
        ([build_script("sleep 600"), NO_HOOK], [build_sleep(30), build_sleep(30)], 60),
        ([NO_HOOK, build_script("sleep infinity")], [build_sleep(15), build_sleep(45)], 45),
    ];
    for ([server_hook, helper_hook], expected_hooks, expected_grace) in cases {
        let containers = [build_server("web", server_hook), build_container("helper", helper_hook)];
        let outcome = mutate_containers(&containers);
        assert_eq!(outcome.list_hooks(), expected_hooks, "{containers:?}");
        assert_eq!(outcome.get_grace_seconds(), expected_grace, "{containers:?}");
    }
}

#[test]
fn offset_follows_the_shortest_serving_sleep_and_new_sleeps_the_longest() {
    let servers = [build_server("first", build_sleep(5)), build_server("second", build_sleep(12))];
    let outcome = mutate_containers(&[&servers[..], &[build_container("helper", NO_HOOK)]].concat());
    assert_eq!(outcome.list_hooks(), [15, 22, 22].map(build_sleep));
    assert_eq!(outcome.get_grace_seconds(), 52);
}

#[test]
fn sleep_counts_only_up_to_a_grace_period_shorter_than_the_delay() {
    let fixture = Fixture::for_deployment();
    let spec =
        json!({"terminationGracePeriodSeconds": 10, "containers": [build_server("web", build_script("sleep 60"))]});
    let outcome = fixture.mutate(&fixture.build_pod(spec));
    assert_eq!((outcome.list_hooks(), outcome.get_grace_seconds()), (vec![build_sleep(15)], 15));
}

#[test]
fn sufficient_native_sleep_is_left_without_a_record() {
    let container = build_server("web", build_sleep(15));
    let outcome = mutate_containers(std::slice::from_ref(&container));
    assert_eq!(outcome.pod["spec"], json!({"terminationGracePeriodSeconds": 30, "containers": [container]}));
    assert_eq!((outcome.get_annotation(RECORD), outcome.get_no_delay_reason()), (None, None));
}

#[test]
fn serving_containers_declare_a_targeted_port_or_come_first() {
    let declare = |name: &str, port: Value| merge(build_container(name, NO_HOOK), json!({"ports": [port]}));
    let containers = [
        declare("istio-proxy", json!({"containerPort": 15090})),
        declare("app", json!({"containerPort": 3000})),
        declare("nginx", json!({"name": "http", "containerPort": 8443})),
        declare("dns", json!({"containerPort": 53, "protocol": "UDP"})),
    ];
    for (ports, expected) in [
        (json!([{"port": 80, "targetPort": "http"}]), &["nginx"][..]),
        (json!([{"port": 80, "targetPort": 8443}]), &["nginx"]),
        (json!([{"port": 8443}, {"port": 53, "protocol": "UDP"}]), &["nginx", "dns"]),
        (json!([{"port": 53, "protocol": "TCP"}]), &["app"]),
        (json!([{"port": 8443, "targetPort": 9999}]), &["app"]),
    ] {
        let fixture = Fixture::for_deployment().with_services(&[json!({"ports": ports})]);
        let protection = fixture.mutate(&fixture.build_pod(json!({"containers": containers}))).protection;
        let Some(Protection::Delay(delay)) = protection else { panic!("{ports}: {protection:?}") };
        assert_eq!(delay.serving_containers, expected, "{ports}");
    }
}

#[test]
fn exec_hook_is_wrapped_by_the_shell_that_the_container_is_known_to_have() {
    let quit = build_exec(&["/usr/sbin/nginx", "-s", "quit"]);
    let probe = build_exec(&["/bin/ash", "-c", "true"]);
    let cases: [(Value, &[&str]); 10] = [
        (json!({"command": ["bash", "/start.sh"]}), &["bash"]),
        (json!({"command": ["/usr/bin/env", "bash", "-c", "serve"]}), &["/usr/bin/env", "bash"]),
        (json!({"args": ["sh", "-c", "serve"]}), &["sh"]),
        (json!({"livenessProbe": probe}), &["/bin/ash"]),
        (json!({"readinessProbe": probe}), &["/bin/ash"]),
        (json!({"startupProbe": probe}), &["/bin/ash"]),
        (json!({"lifecycle": {"postStart": probe}}), &["/bin/ash"]),
        (json!({"image": "nginx:1.29"}), &["/bin/sh"]),
        (json!({"image": "registry.k8s.io/ingress-nginx/controller:v1.13.0@sha256:0123"}), &["/bin/sh"]),
        (json!({"image": "nginx", "command": ["/bin/bash"]}), &["/bin/bash"]),
    ];
    for (changes, shell) in cases {
        let container = merge(build_server("web", quit.clone()), changes);
        let expected = merge(container.clone(), json!({"lifecycle": {"preStop": build_wrapper(shell, 15, &quit)}}));
        assert_eq!(mutate_containers(&[container]).pod["spec"]["containers"], json!([expected]));
    }
}

#[test]
fn shell_images_replaces_the_default_patterns() {
    let mut fixture = Fixture::for_deployment();
    fixture.settings.shell_images = ShellImages::parse("example.com/*");
    let quit = build_exec(&["quit"]);
    for (image, expected) in [("example.com/web:1", wrap_with_sh(15, &quit)), ("nginx", quit.clone())] {
        let container = merge(build_server("web", quit.clone()), json!({"image": image}));
        assert_eq!(fixture.mutate(&fixture.build_pod(json!({"containers": [container]}))).list_hooks(), [expected]);
    }
}

#[test]
fn wrapper_passes_the_original_command_to_a_real_shell_as_arguments() {
    let arguments = ["a b", "$(echo expanded)", "`echo expanded`", "\"; echo expanded; \"", "'", "*", "", "line\nend"];
    let hook = build_exec(&[&["printf", "[%s]"][..], &arguments].concat());
    let fixture = Fixture::for_deployment();
    let pod = fixture.build_pod(json!({"containers": [merge(build_server("web", hook), json!({"image": "nginx"}))]}));
    let hook = fixture.mutate(&annotate(pod, json!({DRAIN_DELAY: "1s"}))).list_hooks().remove(0);
    let command: Vec<String> = serde_json::from_value(hook["exec"]["command"].clone()).unwrap();
    assert_eq!(command[..3], ["/bin/sh", "-c", "sleep 1; exec \"$@\""]);
    let output = std::process::Command::new(&command[0]).args(&command[1..]).output().unwrap();
    assert_eq!(String::from_utf8(output.stdout).unwrap(), arguments.map(|argument| format!("[{argument}]")).concat());
}

#[test]
fn pod_stays_as_written_if_an_ordinary_hook_cannot_be_delayed() {
    let fixture = Fixture::for_deployment();
    let long_command = build_exec(&[&["/bin/sh", "-c", "quit"][..], &["argument"; 300]].concat());
    for helper in [
        build_container("helper", build_http_get()),
        build_container("helper", json!({"httpGet": {"port": "admin"}})),
        build_container("helper", json!({"tcpSocket": {"port": 8080}})),
        build_container("helper", build_exec(&["/quit"])),
        merge(build_container("helper", build_exec(&["/quit"])), json!({"args": ["sh"]})),
        build_container("helper", long_command),
    ] {
        // A shell in another container's image is of no use.
        let pod = fixture.build_pod(json!({"containers": [build_server("web", build_script("sleep 1")), helper]}));
        let outcome = fixture.mutate(&pod);
        assert_eq!(outcome.pod["spec"], pod["spec"]);
        assert_eq!(outcome.get_no_delay_reason(), Some(NoDelayReason::HookNotDelayable { container: "helper".into() }));
        assert_eq!(outcome.warnings, [outcome.get_annotation(FALLBACK_REASON).unwrap()]);
        assert!(outcome.warnings[0].contains("container helper"), "{:?}", outcome.warnings);
    }
}

#[test]
fn stateful_set_stays_as_written_if_a_serving_hook_starts_without_a_sleep() {
    let fixture = Fixture::new(OwnerKind::StatefulSet);
    let (failover, late_failover) = (build_script("failover"), build_script("sleep 5; failover"));
    for (hooks, expected) in [
        ([failover.clone(), NO_HOOK], [failover.clone(), NO_HOOK]),
        ([late_failover.clone(), NO_HOOK], [wrap_with_sh(10, &late_failover), build_sleep(15)]),
        ([NO_HOOK, failover.clone()], [build_sleep(15), wrap_with_sh(15, &failover)]),
    ] {
        let containers = [build_server("db", hooks[0].clone()), build_container("helper", hooks[1].clone())];
        for drain_by in ["auto", "sleep"] {
            let pod = annotate(fixture.build_pod(json!({"containers": containers})), json!({DRAIN_BY: drain_by}));
            let outcome = fixture.mutate(&pod);
            assert_eq!(outcome.list_hooks(), expected);
            let reason = (hooks == expected).then(|| NoDelayReason::FailoverHook { container: "db".into() });
            assert_eq!(outcome.get_no_delay_reason(), reason);
        }
    }
}

#[test]
fn native_sidecar_hook_is_delayed_where_possible_and_never_added() {
    let (fixture, stop) = (Fixture::for_deployment(), build_script("kill 1"));
    for (hook, expected) in [
        (NO_HOOK, NO_HOOK),
        (build_sleep(2), build_sleep(17)),
        (stop.clone(), wrap_with_sh(15, &stop)),
        (build_exec(&["pilot-agent", "drain"]), build_exec(&["pilot-agent", "drain"])),
        (build_http_get(), build_http_get()),
    ] {
        let init_containers = [build_container("migrate", NO_HOOK), to_native_sidecar(build_container("proxy", hook))];
        let outcome = fixture.mutate(&fixture.build_pod(json!({"initContainers": init_containers})));
        assert_eq!(outcome.list_hooks(), [build_sleep(15), NO_HOOK, expected]);
    }
}

#[test]
fn serving_native_sidecar_determines_the_offset() {
    let fixture = Fixture::for_deployment();
    let proxy = to_native_sidecar(build_server("proxy", build_sleep(10)));
    let spec = json!({"containers": [build_container("app", build_sleep(1))], "initContainers": [proxy]});
    assert_eq!(fixture.mutate(&fixture.build_pod(spec)).list_hooks(), [6, 15].map(build_sleep));
}

#[test]
fn own_grace_periods_of_probes_grow_with_the_pods() {
    let build_probe = |grace: Option<i64>| merge(build_http_get(), json!({"terminationGracePeriodSeconds": grace}));
    let build_containers = |hooks: [Value; 2], added: i64| {
        let [server_hook, helper_hook] = hooks;
        let server_probes = json!({"livenessProbe": build_probe(Some(6 + added)), "startupProbe": build_probe(None)});
        let helper_probes = json!({"startupProbe": build_probe(Some(1 + added))});
        [
            merge(build_server("web", server_hook), server_probes),
            merge(build_container("helper", helper_hook), helper_probes),
        ]
    };
    let outcome = mutate_containers(&build_containers([build_sleep(20), NO_HOOK], 0));
    assert_eq!(outcome.pod["spec"]["containers"], json!(build_containers([20, 20].map(build_sleep), 20)));
    assert_eq!(outcome.get_grace_seconds(), 50);
}

#[test]
fn other_lifecycle_fields_are_kept() {
    for lifecycle in [json!({"postStart": build_sleep(1)}), json!({"stopSignal": "SIGQUIT"}), json!({"newField": 1})] {
        let outcome = mutate_containers(&[merge(build_server("web", NO_HOOK), json!({"lifecycle": lifecycle}))]);
        assert_eq!(
            outcome.pod["spec"]["containers"][0]["lifecycle"],
            merge(lifecycle, json!({"preStop": build_sleep(15)}))
        );
    }
}
