//! Settings as annotations on a pod and on its namespace.

use chrono::TimeDelta;
use gracedelete::config::settings::{DrainBy, PodSettings, ReplaceFirst};
use serde_json::{Value, json};

use crate::fixtures::*;

fn resolve_overrides(pod_annotations: Value, namespace_annotations: Value) -> PodSettings {
    let fixture = Fixture::for_deployment().with_namespace_annotations(namespace_annotations);
    let pod = decode_pod(&annotate(fixture.build_pod(json!({})), pod_annotations));
    fixture.settings.resolve_overrides(&pod, &fixture.build_namespace())
}

fn build_annotations(values: [&str; 5]) -> Value {
    let names = ["drain-delay", "deadline", "drain-by", "replace-first", "add-startup-probe"];
    names.map(|name| format!("gracedelete.io/{name}")).into_iter().zip(values).collect()
}

#[test]
fn namespace_annotations_override_the_cluster_and_the_pods_own_win() {
    let namespace_annotations = build_annotations(["1m30s", "'5M'", " Sleep\r\n", "no", "\"True\""]);
    let from_namespace = PodSettings {
        drain_delay: TimeDelta::seconds(90),
        deadline: TimeDelta::minutes(5),
        own_deadline: true,
        drain_by: DrainBy::Sleep,
        replace_first: ReplaceFirst::Never,
        add_startup_probe: true,
        warnings: Vec::new(),
    };
    assert_eq!(resolve_overrides(json!({}), namespace_annotations.clone()), from_namespace);
    let defaults = PodSettings { own_deadline: true, ..resolve_overrides(json!({}), json!({})) };
    assert_eq!(
        resolve_overrides(build_annotations(["15s", "75s", "auto", "auto", "off"]), namespace_annotations),
        defaults
    );
}

#[test]
fn invalid_value_falls_back_to_the_next_level_with_a_warning_that_locates_it() {
    let on_pod = r#"gracedelete.io/drain-delay "10" is ignored: it needs a unit, as in 10s or 10m"#;
    let on_namespace = r#"gracedelete.io/drain-delay "7" on the namespace is ignored: it needs a unit, as in 7s or 7m"#;
    for (pod_value, namespace_value, expected_seconds, expected_warnings) in
        [("10", "7s", 7, &[on_pod][..]), ("10", "7", 15, &[on_pod, on_namespace]), ("10s", "7", 10, &[])]
    {
        let resolved = resolve_overrides(json!({DRAIN_DELAY: pod_value}), json!({DRAIN_DELAY: namespace_value}));
        assert_eq!(resolved.drain_delay.num_seconds(), expected_seconds);
        assert_eq!(resolved.warnings, expected_warnings);
    }
}

#[test]
fn misspelled_namespace_annotation_gets_a_suggestion() {
    let annotations = json!({"gracedelete.io/addStartupProbe": "true", "example.com/other": "1"});
    let expected = "the annotation gracedelete.io/addStartupProbe on the namespace is ignored: \
                    did you mean gracedelete.io/add-startup-probe?";
    assert_eq!(resolve_overrides(json!({}), annotations).warnings, [expected]);
}

#[test]
fn max_deadline_limits_namespace_annotations() {
    let resolved = resolve_overrides(json!({}), json!({"gracedelete.io/deadline": "2h", DRAIN_DELAY: "2h"}));
    assert_eq!((resolved.deadline.num_seconds(), resolved.drain_delay.num_seconds()), (3600, 15));
    assert_eq!(resolved.warnings.len(), 2);
}

#[test]
fn drain_by_gate_is_treated_as_sleep_with_a_warning() {
    let fixture = Fixture::for_deployment().with_services(&[]);
    let outcome = fixture.mutate(&annotate(fixture.build_pod(json!({})), json!({DRAIN_BY: " Gate\n"})));
    assert_eq!((outcome.list_hooks(), &outcome.pod["spec"]["readinessGates"]), (vec![build_sleep(15)], &Value::Null));
    assert!(matches!(&outcome.warnings[..], [warning] if warning.contains("replace gate with sleep")));
}
