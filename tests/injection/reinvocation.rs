//! A second invocation, after other webhooks have changed the pod.

use gracedelete::injection::protection::NoDelayReason;
use serde_json::{Value, json};

use crate::fixtures::*;

/// A pod with each kind of hook that is rewritten, and a probe with its own grace period.
fn build_pod(fixture: &Fixture) -> Value {
    let probe = merge(build_http_get(), json!({"terminationGracePeriodSeconds": 6}));
    let containers = [
        merge(build_container("web", build_script("sleep 5")), json!({"livenessProbe": probe})),
        build_container("plain", Value::Null),
        merge(build_container("started", Value::Null), json!({"lifecycle": {"postStart": build_sleep(1)}})),
        build_container("stopped", build_script("kill 1")),
    ];
    let proxy = to_native_sidecar(build_container("proxy", build_exec(&["sleep", "2"])));
    fixture.build_pod(json!({"containers": containers, "initContainers": [proxy]}))
}

fn prepend_container(mut pod: Value, container: Value) -> Value {
    pod["spec"]["containers"].as_array_mut().unwrap().insert(0, container);
    pod
}

/// What a webhook does that decodes the pod with API types from before the `sleep` field.
fn drop_sleep_fields(mut pod: Value) -> Value {
    for list in ["containers", "initContainers"] {
        for container in pod["spec"][list].as_array_mut().into_iter().flatten() {
            container.pointer_mut("/lifecycle/preStop").and_then(Value::as_object_mut).map(|hook| hook.remove("sleep"));
        }
    }
    pod
}

#[test]
fn late_container_gets_the_recorded_offset_and_the_others_stay() {
    let fixture = Fixture::for_deployment();
    let first = fixture.mutate(&build_pod(&fixture));
    let revoke = build_script("sleep 3 && revoke");
    for (hook, expected) in [
        (Value::Null, build_sleep(15)),
        (build_sleep(20), build_sleep(30)),
        (revoke.clone(), build_wrapper(&["/bin/sh"], 10, &revoke)),
    ] {
        // As the first container, it would be the serving one if that were not recorded.
        let second = fixture.mutate(&prepend_container(first.pod.clone(), build_container("agent", hook)));
        let expected = prepend_container(first.pod.clone(), build_container("agent", expected));
        assert_eq!(second.pod["spec"], expected["spec"]);
    }
}

#[test]
fn late_container_that_needs_more_time_grows_the_grace_periods_by_the_difference() {
    let fixture = Fixture::for_deployment();
    let add_probe = |container| merge(container, json!({"livenessProbe": {"terminationGracePeriodSeconds": 20}}));
    let first =
        fixture.mutate(&fixture.build_pod(json!({"containers": [add_probe(build_server("web", build_sleep(10)))]})));
    assert_eq!(first.get_grace_seconds(), 35);
    let second = fixture.mutate(&prepend_container(first.pod, add_probe(build_container("agent", Value::Null))));
    assert_eq!((second.list_hooks(), second.get_grace_seconds()), (vec![build_sleep(15); 2], 45));
    for container in second.pod["spec"]["containers"].as_array().unwrap() {
        assert_eq!(container["livenessProbe"]["terminationGracePeriodSeconds"], 35);
    }
}

#[test]
fn late_container_that_cannot_be_delayed_undoes_every_change() {
    let fixture = Fixture::for_deployment();
    let (pod, late) = (build_pod(&fixture), build_container("agent", build_http_get()));
    let outcome = fixture.mutate(&prepend_container(fixture.mutate(&pod).pod, late.clone()));
    assert_eq!(outcome.pod["spec"], prepend_container(pod, late)["spec"]);
    assert_eq!(outcome.get_annotation(RECORD), None);
    assert!(outcome.get_annotation(FALLBACK_REASON).unwrap().contains("container agent"));
}

#[test]
fn emptied_hook_undoes_every_change() {
    let fixture = Fixture::for_deployment();
    let pod = build_pod(&fixture);
    let outcome = fixture.mutate(&drop_sleep_fields(fixture.mutate(&pod).pod));
    assert_eq!(outcome.pod["spec"], pod["spec"]);
    assert_eq!(
        (outcome.get_no_delay_reason(), outcome.get_annotation(RECORD)),
        (Some(NoDelayReason::HookEmptied), None)
    );
    assert!(outcome.get_annotation(FALLBACK_REASON).unwrap().contains("removes the sleep field"));
    // That webhook may be reinvoked after us.
    assert_eq!(drop_sleep_fields(outcome.pod.clone()), outcome.pod);
}

#[test]
fn hook_that_another_webhook_has_replaced_counts_as_the_pods_own() {
    let (fixture, drain) = (Fixture::for_deployment(), build_script("drain"));
    let containers = [build_server("web", Value::Null), build_container("proxy", Value::Null)];
    let mut pod = fixture.mutate(&fixture.build_pod(json!({"containers": containers}))).pod;
    pod["spec"]["containers"][1]["lifecycle"]["preStop"] = drain.clone();
    let outcome = fixture.mutate(&pod);
    assert_eq!(outcome.list_hooks(), [build_sleep(15), build_wrapper(&["/bin/sh"], 15, &drain)]);
    assert_eq!(outcome.get_grace_seconds(), 45);
}

#[test]
fn grace_period_that_another_webhook_has_set_counts_as_the_pods_own() {
    let fixture = Fixture::for_deployment();
    let delayed = fixture.mutate(&fixture.build_pod(json!({}))).pod;
    for (grace_seconds, expected_hook, expected_grace) in
        [(10, build_sleep(15), 25), (90, build_sleep(15), 105), (0, Value::Null, 0)]
    {
        let outcome =
            fixture.mutate(&merge(delayed.clone(), json!({"spec": {"terminationGracePeriodSeconds": grace_seconds}})));
        assert_eq!((outcome.list_hooks(), outcome.get_grace_seconds()), (vec![expected_hook], expected_grace));
    }
}

#[test]
fn random_pod_is_valid_when_delayed_and_restored_when_opted_out() {
    let mut random = fastrand::Rng::with_seed(23);
    let fixture = Fixture::for_deployment();
    for _ in 0..500 {
        let grace_seconds = random.i64(0..40);
        let mut build_random_container = |name: &str| {
            let (seconds, script) = (random.i64(0..60), random.choice(["", "; stop"]).unwrap());
            let hooks = [
                Value::Null,
                Value::Null,
                (grace_seconds > 0).then(|| build_sleep(seconds.clamp(1, grace_seconds))).into(),
                build_script(&format!("sleep {seconds}{script}")),
                build_script("stop"),
                random.choice([build_http_get(), build_exec(&["/stop"])]).unwrap(),
            ];
            let container =
                if random.bool() { build_server } else { build_container }(name, random.choice(hooks).unwrap());
            let probe = random.bool().then(|| json!({"terminationGracePeriodSeconds": seconds + 1}));
            merge(container, json!({"livenessProbe": probe}))
        };
        let [first, second, sidecar] = ["first", "second", "sidecar"].map(&mut build_random_container);
        let pod = fixture.build_pod(json!({
            "terminationGracePeriodSeconds": grace_seconds, "containers": [first, second], "initContainers": [to_native_sidecar(sidecar)],
        }));
        let outcome = fixture.mutate(&pod);
        for seconds in outcome.list_hooks().iter().filter_map(|hook| hook["sleep"]["seconds"].as_i64()) {
            assert!((1..=outcome.get_grace_seconds()).contains(&seconds), "{}", outcome.pod);
        }
        let opted_out = merge(outcome.pod, json!({"metadata": {"labels": {"gracedelete.io/enabled": "false"}}}));
        assert_eq!(fixture.mutate(&opted_out).pod["spec"], pod["spec"]);
    }
}
