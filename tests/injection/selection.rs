//! Which pods get the delay.

use gracedelete::{
    injection::{
        protection::{NoDelayReason, NoDelayReason::*, Protection},
        staleness::is_snapshot_stale,
    },
    model::{
        pod::OwnerKind::{self, DaemonSet, Deployment, ReplicationController, StatefulSet},
        snapshot::{NamespaceSnapshot, SurgeObstacle},
    },
};
use serde_json::{Value, json};

use crate::fixtures::*;

/// Asserts that the pod gets the default delay if `expected` is `None`, and otherwise keeps its spec for that reason.
#[track_caller]
fn assert_selection(fixture: &Fixture, pod: &Value, expected: Option<NoDelayReason>) {
    let outcome = fixture.mutate(pod);
    assert_eq!(outcome.get_no_delay_reason(), expected, "{pod} behind {:?}", fixture.services);
    assert_eq!(outcome.pod["metadata"]["labels"]["gracedelete.io/protected"], "true");
    match expected {
        None => assert_eq!(outcome.list_hooks()[0], build_sleep(15)),
        Some(_) => assert_eq!((&outcome.pod["spec"], outcome.get_annotation(RECORD)), (&pod["spec"], None)),
    }
}

#[test]
fn first_matching_rule_applies_and_drain_by_sleep_skips_the_optional_ones() {
    let spec = |changes: Value| json!({"spec": changes});
    let owners = |owners: Value| json!({"metadata": {"ownerReferences": owners}});
    let operator = json!([{"apiVersion": "postgresql.cnpg.io/v1", "kind": "Cluster", "uid": "1", "controller": true}]);
    let claim = spec(json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}));
    let (two, one, unchanged) = (json!({"replicas": 2}), json!({"replicas": 1}), json!({}));
    let recreate = json!({"replicas": 3, "strategy": {"type": "Recreate"}});
    let no_surge = |replicas: u32| json!({"replicas": replicas, "strategy": {"rollingUpdate": {"maxSurge": 0}}});
    let cases: [(OwnerKind, &Value, Value, Option<NoDelayReason>); 17] = [
        (Deployment, &two, spec(json!({"restartPolicy": "Never"})), Some(RunsToCompletion)),
        (Deployment, &recreate, spec(json!({"restartPolicy": "OnFailure"})), Some(RunsToCompletion)),
        (Deployment, &recreate, spec(json!({"terminationGracePeriodSeconds": 0})), Some(ShortGracePeriod)),
        (Deployment, &two, spec(json!({"terminationGracePeriodSeconds": 1})), Some(ShortGracePeriod)),
        (Deployment, &two, spec(json!({"terminationGracePeriodSeconds": 2})), None),
        (Deployment, &two, owners(Value::Null), Some(NoOwner)),
        (Deployment, &two, owners(operator), Some(OperatorOwner)),
        (Deployment, &recreate, unchanged.clone(), Some(RecreateStrategy)),
        (Deployment, &no_surge(1), unchanged.clone(), Some(SoleReplica(SurgeObstacle::NoSurge))),
        (Deployment, &no_surge(2), unchanged.clone(), None),
        (Deployment, &one, claim.clone(), Some(SoleReplica(SurgeObstacle::Exclusive))),
        (Deployment, &two, claim, None),
        (Deployment, &one, unchanged.clone(), None),
        (StatefulSet, &one, unchanged.clone(), Some(SoleReplica(SurgeObstacle::NoDeployment))),
        // The StatefulSet has been scaled up, and the watch lags.
        (StatefulSet, &one, json!({"metadata": {"name": "web-1"}}), None),
        (StatefulSet, &two, unchanged.clone(), None),
        (DaemonSet, &unchanged, unchanged.clone(), None),
    ];
    for (kind, workload_spec, changes, expected) in cases {
        let fixture = Fixture::new(kind).with_workload_spec(workload_spec.clone());
        let pod = merge(fixture.build_pod(json!({})), changes);
        assert_selection(&fixture, &pod, expected.clone());
        let expected_under_sleep = expected.filter(|reason| *reason == RunsToCompletion);
        assert_selection(&fixture.with_services(&[]), &annotate(pod, json!({DRAIN_BY: "sleep"})), expected_under_sleep);
    }
}

#[test]
fn wait_for_precedes_every_other_rule() {
    let fixture = Fixture::for_deployment().with_services(&[]);
    let spec = json!({"restartPolicy": "Never", "containers": [build_server("web", Value::Null)]});
    let outcome = fixture.mutate(&annotate(fixture.build_pod(spec), json!({"gracedelete.io/wait-for": "connections"})));
    assert!(matches!(outcome.protection, Some(Protection::Sidecar(_))), "{:?}", outcome.protection);
    assert_eq!(outcome.get_annotation(RECORD), None);
}

#[test]
fn pod_is_delayed_only_if_it_receives_traffic() {
    let (plain, not_ready) = (json!({}), json!({"publishNotReadyAddresses": true}));
    let (headless, other_app) = (json!({"clusterIP": "None"}), json!({"selector": {"app": "other"}}));
    let metrics = json!({"ports": [{"name": "http-metrics", "port": 8080}]});
    let mixed = json!({"ports": [{"name": "metrics", "port": 9090}, {"name": "dns", "port": 53, "protocol": "UDP"}]});
    let cases: [(OwnerKind, &[&Value], bool, bool); 17] = [
        (Deployment, &[], false, false),
        (Deployment, &[], true, true),
        (ReplicationController, &[], true, true),
        (Deployment, &[&other_app], false, false),
        (Deployment, &[&json!({"selector": null})], false, false),
        (Deployment, &[&not_ready], false, false),
        (Deployment, &[&metrics], false, true),
        (Deployment, &[&headless], false, true),
        (StatefulSet, &[], true, false),
        (StatefulSet, &[&not_ready], true, false),
        (StatefulSet, &[&not_ready, &headless], false, true),
        (StatefulSet, &[&metrics], false, true),
        (DaemonSet, &[], true, false),
        (DaemonSet, &[&metrics], true, false),
        (DaemonSet, &[&headless], true, false),
        (DaemonSet, &[&mixed], false, true),
        (DaemonSet, &[&metrics, &plain], false, true),
    ];
    for (kind, services, declares_port, is_delayed) in cases {
        let fixture = Fixture::new(kind).with_services(&services.iter().copied().cloned().collect::<Vec<_>>());
        let container = if declares_port { build_server } else { build_container }("web", Value::Null);
        assert_selection(
            &fixture,
            &fixture.build_pod(json!({"containers": [container]})),
            (!is_delayed).then_some(NoTraffic),
        );
    }
}

#[test]
fn port_of_a_mesh_proxy_counts_only_in_a_gateway() {
    let fixture = Fixture::for_deployment().with_services(&[]);
    let (worker, proxy) = (build_container("worker", Value::Null), build_server("istio-proxy", Value::Null));
    for (spec, expected) in [
        (json!({"containers": [worker, proxy]}), Some(NoTraffic)),
        (json!({"containers": [worker], "initContainers": [to_native_sidecar(proxy.clone())]}), Some(NoTraffic)),
        (json!({"containers": [worker], "initContainers": [build_server("migrate", Value::Null)]}), Some(NoTraffic)),
        (json!({"containers": [proxy]}), None),
    ] {
        assert_selection(&fixture, &fixture.build_pod(spec), expected);
    }
}

#[test]
fn drain_delay_is_rounded_up_limited_on_gke_spot_and_disabled_by_zero() {
    let fixture = Fixture::for_deployment();
    let spot = json!({"nodeSelector": {"cloud.google.com/gke-spot": "true"}});
    for (spec, drain_delay, expected) in [
        (json!({}), "2500ms", build_sleep(3)),
        (spot.clone(), "20s", build_sleep(5)),
        (spot, "2s", build_sleep(2)),
        (json!({}), "0", Value::Null),
    ] {
        let outcome = fixture.mutate(&annotate(fixture.build_pod(spec), json!({DRAIN_DELAY: drain_delay})));
        assert_eq!(outcome.list_hooks(), [expected], "{drain_delay}");
    }
}

#[test]
fn snapshot_is_stale_if_it_lacks_the_opt_in_or_the_workload() {
    let is_stale = |fixture: &Fixture, change: fn(&mut NamespaceSnapshot)| {
        let mut namespace = fixture.build_namespace();
        change(&mut namespace);
        is_snapshot_stale(&decode_pod(&fixture.build_pod(json!({}))), &namespace, &fixture.settings)
    };
    let deployment = Fixture::for_deployment().with_services(&[]);
    assert!(!is_stale(&deployment, |_| ()));
    assert!(is_stale(&deployment, |namespace| namespace.labels = None));
    assert!(is_stale(&deployment, |namespace| namespace.labels = Some(Default::default())));
    assert!(is_stale(&deployment, |namespace| namespace.workloads.clear()));
    assert!(is_stale(&Fixture::for_deployment().with_workload_spec(json!({"replicas": 0})), |_| ()));
    let always_delayed = deployment.with_namespace_annotations(json!({DRAIN_BY: "sleep"}));
    assert!(!is_stale(&always_delayed, |namespace| namespace.workloads.clear()));
}
