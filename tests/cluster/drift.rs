//! Edits by others to our entries on a pod.

use serde_json::json;

use crate::{
    WORLD,
    harness::{app::*, kubelet::condition},
};

#[test]
fn removed_labels_are_restored_and_other_conditions_kept() {
    let app = WORLD.app("StatefulSet", 2, build_deadline_spec("1h"));
    let pod = app.first();
    pod.set_conditions(json!([{"type": "example.com/other", "status": "True"}]));
    pod.hold_and_evict();
    let expected = pod.appearance();
    assert_eq!(condition(&pod.read(), "example.com/other")["status"], "True");
    for label in [TO_DELETE, PROTECTED] {
        pod.label(label, None);
        pod.await_appearance(&expected);
    }
}

#[test]
fn labels_and_annotations_alone_delete_nothing() {
    let app = WORLD.deployment(1);
    let pod = app.first();
    let before = pod.appearance();
    pod.label(TO_DELETE, Some("true"));
    pod.annotate(TIMESTAMP, Some("1"));
    pod.await_appearance(&before);
    app.assert_stays_true(3.0, "the pod serves", || pod.is_ready());
}

#[test]
fn a_record_from_another_pod_or_an_unreadable_one_deletes_nothing() {
    let app = WORLD.stateful_set(2);
    let pods = app.pods();
    pods[0].hold_and_evict();
    let (record, before) = (condition(&pods[0].read(), REQUESTED).clone(), pods[1].appearance());
    for record in [record.clone(), merged(record, json!({"message": "{"}))] {
        pods[1].set_conditions(json!([record]));
        pods[1].await_appearance(&before);
    }
    assert_eq!(app.count_deleted(), 0);
}

#[test]
fn annotations_cannot_hold_a_pod_past_the_cap() {
    let app = WORLD.opted_in();
    let annotations = json!({HOLD: "", "gracedelete.io/deadline": "700h", "gracedelete.io/drain-delay": "700h"});
    let pod = app.run(json!({"metadata": {"annotations": annotations}}));
    let refusal = pod.delete_as_controller();
    assert!(refusal.warnings.iter().any(|warning| warning.contains("maxDeadline")), "{refusal:?}");
    let seconds = refusal.message().split("ends in ").nth(1).unwrap().split('s').next().unwrap();
    assert!(seconds.parse::<u32>().unwrap() <= 3600, "{refusal:?}");
}

#[test]
fn absurd_values_on_one_pod_stop_neither_it_nor_the_others() {
    let app = WORLD.opted_in();
    let mut annotations = json!({
        "gracedelete.io/deadline": "15s", "gracedelete.io/drain-delay": "9".repeat(100_000),
        "gracedelete.io/replace-first": "\u{202e}\n", "gracedelete.io/sleep-added": "-9223372036854775808",
    });
    (0..1000).for_each(|n| annotations[format!("hold.gracedelete.io/{n:063}")] = json!(""));
    let (odd, plain) = (app.run(json!({"metadata": {"annotations": annotations}})), app.run(json!({})));
    odd.set_conditions(json!([{"type": GATE, "status": "Maybe", "lastTransitionTime": "9999-12-31T23:59:59Z"}]));
    let refusal = odd.delete_as_controller();
    assert!(refusal.code == 403 && refusal.message().len() < 1000, "{refusal:?}");
    plain.hold_and_evict();
    odd.drain();
}
