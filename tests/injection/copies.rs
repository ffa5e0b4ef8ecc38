//! Copies of running pods, and pods that an earlier release mutated.

use gracedelete::{
    injection::{delay::get_effective_delay, protection::lacks_protection},
    model::pod::OwnerKind,
};
use serde_json::{Value, json};

use crate::fixtures::*;

const SLEEP_ADDED: &str = "gracedelete.io/sleep-added";
const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";

fn build_pod_with_hooks(fixture: &Fixture) -> Value {
    let containers = [build_server("web", build_script("sleep 4; kill 1")), build_container("helper", Value::Null)];
    fixture.build_pod(json!({"containers": containers}))
}

/// A pod as 0.2.0 created it under a `drainDelay` of `seconds`: only containers without a hook got the sleep.
fn build_legacy_pod(fixture: &Fixture, server_hook: Option<Value>, seconds: i64) -> Value {
    let containers = [
        build_server("web", server_hook.unwrap_or(build_sleep(seconds))),
        build_container("helper", build_sleep(seconds)),
    ];
    let pod = fixture.build_pod(json!({"terminationGracePeriodSeconds": 30 + seconds, "containers": containers}));
    merge(
        pod,
        json!({"metadata": {"labels": {"gracedelete.io/protected": "true"}, "annotations": {SLEEP_ADDED: seconds.to_string()}}}),
    )
}

#[test]
fn copy_without_its_annotations_is_not_delayed_twice() {
    let fixture = Fixture::for_deployment();
    let delayed = fixture.mutate(&build_pod_with_hooks(&fixture)).pod;
    assert_eq!(fixture.mutate(&annotate(delayed.clone(), Value::Null)).pod["spec"], delayed["spec"]);
}

#[test]
fn copy_gets_what_the_original_would_get_under_its_settings() {
    let fixture = Fixture::for_deployment();
    let original = build_pod_with_hooks(&fixture);
    let delayed = fixture.mutate(&original).pod;
    for metadata in [
        json!({"annotations": {DRAIN_DELAY: "40s"}}),
        json!({"annotations": {DRAIN_DELAY: "2s"}}),
        json!({"ownerReferences": null}),
    ] {
        let mutate =
            |pod: &Value| fixture.mutate(&merge(pod.clone(), json!({"metadata": metadata}))).pod["spec"].take();
        assert_eq!(mutate(&delayed), mutate(&original), "{metadata}");
    }
}

#[test]
fn annotation_without_matching_hooks_is_ignored() {
    let fixture = Fixture::for_deployment();
    let record = fixture.mutate(&fixture.build_pod(json!({}))).get_annotation(RECORD).unwrap().to_owned();
    let pod = fixture
        .build_pod(json!({"terminationGracePeriodSeconds": 45, "containers": [build_server("web", build_sleep(5))]}));
    let expected = fixture.mutate(&pod).pod;
    for annotations in [
        json!({RECORD: record}),
        json!({RECORD: "{"}),
        json!({RECORD: r#"{"offset":-1,"addedSeconds":9223372036854775807,"graceSeconds":45}"#}),
        json!({SLEEP_ADDED: "15"}),
    ] {
        assert_eq!(fixture.mutate(&annotate(pod.clone(), annotations)).pod, expected);
    }
}

#[test]
fn copy_of_a_legacy_pod_is_delayed_once_and_gets_a_record() {
    let (fixture, stop) = (Fixture::for_deployment(), build_script("kill 1"));
    for (server_hook, expected) in
        [(None, build_sleep(15)), (Some(stop.clone()), build_wrapper(&["/bin/sh"], 15, &stop))]
    {
        for seconds in [5, 15, 20] {
            let outcome = fixture.mutate(&build_legacy_pod(&fixture, server_hook.clone(), seconds));
            assert_eq!(
                (outcome.list_hooks(), outcome.get_grace_seconds()),
                (vec![expected.clone(), build_sleep(15)], 45)
            );
            assert!(outcome.get_annotation(SLEEP_ADDED).is_none() && outcome.get_annotation(RECORD).is_some());
        }
    }
}

#[test]
fn running_pod_lacks_protection_if_a_new_one_would_get_a_longer_delay() {
    let fixture = Fixture::for_deployment();
    let label = |pod| merge(pod, json!({"metadata": {"labels": {"gracedelete.io/protected": "true"}}}));
    let delayed = fixture.mutate(&build_pod_with_hooks(&fixture)).pod;
    let proxied = json!({"initContainers": [to_native_sidecar(build_server("proxy", Value::Null))]});
    for (pod, expected_seconds, is_lacking) in [
        (delayed.clone(), 15, false),
        (annotate(delayed, json!({DRAIN_DELAY: "20s"})), 15, true),
        (fixture.mutate(&fixture.build_pod(proxied)).pod, 15, false),
        (label(build_pod_with_hooks(&fixture)), 4, true),
        (label(fixture.build_pod(json!({"restartPolicy": "Never"}))), 0, false),
        (build_legacy_pod(&fixture, None, 15), 15, false),
        (build_legacy_pod(&fixture, None, 5), 5, true),
        (build_legacy_pod(&fixture, Some(build_script("kill 1")), 15), 0, true),
    ] {
        let (decoded, namespace) = (decode_pod(&pod), fixture.build_namespace());
        assert_eq!(get_effective_delay(&decoded, &namespace), expected_seconds, "{pod}");
        assert_eq!(lacks_protection(&decoded, &namespace, &fixture.settings), is_lacking, "{pod}");
    }
}

#[test]
fn copy_loses_the_state_of_the_originals_deletion() {
    let fixture = Fixture::for_deployment();
    let foreign_gate = json!({"conditionType": "example.com/ready"});
    let deployment = build_owner(OwnerKind::Deployment);
    let replica_set = merge(build_owner(OwnerKind::ReplicaSet), json!({"controller": false}));
    for enabled in ["true", "false"] {
        let metadata = json!({"generateName": "web-", "labels": {"gracedelete.io/enabled": enabled}, "ownerReferences": [deployment], "annotations": {"team": "a"}});
        let clean = merge(fixture.build_pod(json!({"readinessGates": [foreign_gate]})), json!({"metadata": metadata}));
        for owners in [[&deployment, &replica_set], [&replica_set, &deployment]] {
            let annotations = json!({
                "gracedelete.io/delete-timestamp": "1", "gracedelete.io/detached": "original-uid",
                "gracedelete.io/hidden-from-karpenter": "true", DO_NOT_DISRUPT: "10m", FALLBACK_REASON: "outdated",
            });
            let labels = json!({"gracedelete.io/to-delete": "true", "gracedelete.io/protected": "true"});
            let copy = merge(
                clean.clone(),
                json!({
                    "metadata": {"labels": labels, "annotations": annotations, "ownerReferences": owners},
                    "spec": {"readinessGates": [{"conditionType": "gracedelete.io/serving"}, foreign_gate]},
                }),
            );
            let outcome = fixture.mutate(&copy);
            assert_eq!(outcome.pod, fixture.mutate(&clean).pod);
            assert!(!decode_pod(&outcome.pod).is_detached());
        }
    }
}

#[test]
fn users_do_not_disrupt_annotation_is_kept() {
    let fixture = Fixture::for_deployment();
    let outcome = fixture.mutate(&annotate(fixture.build_pod(json!({})), json!({DO_NOT_DISRUPT: "true"})));
    assert_eq!(outcome.get_annotation(DO_NOT_DISRUPT), Some("true"));
}
