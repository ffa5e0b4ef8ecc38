//! KusionStack mode. The test plays kuperator's part.

use serde_json::json;

use crate::{
    harness::{api::text, app::*, wait_until},
    with_world,
};

const GATE: &str = "pod.kusionstack.io/service-ready";
const TIMESTAMP: &str = "gracedelete.kusionstack.io/delete-timestamp";
const TO_DELETE: &str = "collaset.kusionstack.io/to-delete";
const FINALIZER: &str = "prot.podopslifecycle.kusionstack.io/lb";

#[test]
fn a_managed_pod_is_refused_until_its_lifecycle_allows_the_delete() {
    with_world(json!({"mode": "kusionstack", "interval": "1h"}), |world| {
        let app = world.opted_in();
        let control = json!({"kusionstack.io/control": "true"});
        let ungated = app.run(json!({"metadata": {"labels": control}}));
        assert!(ungated.read()["metadata"]["labels"][PROTECTED].is_null());
        ungated.delete().ok();

        let metadata = json!({"labels": control, "finalizers": [FINALIZER]});
        let pod = app.create(json!({"metadata": metadata, "spec": {"readinessGates": [{"conditionType": GATE}]}}));
        pod.set_conditions(json!([{"type": GATE, "status": "True"}]));
        wait_until("the pod is Ready", || pod.is_ready());
        assert_eq!(app.api.delete_with(&pod.path, json!({"dryRun": ["All"]})).code, 403);
        assert!(app.calls().is_empty());

        let refusal = pod.delete();
        assert!(
            refusal.message().contains("pod deletion process is underway") && refusal.message().contains(FINALIZER)
        );
        let marked = pod.read()["metadata"].take();
        for value in [&marked["labels"][TO_DELETE], &marked["annotations"][TIMESTAMP]] {
            assert!((text(value).parse::<i64>().unwrap() / 1_000_000_000 - chrono::Utc::now().timestamp()).abs() < 60);
        }
        let calls = app.calls().len();
        (0..20).for_each(|_| assert_eq!(pod.delete().code, 403));
        assert_eq!(app.calls().len(), calls);

        pod.annotate(TIMESTAMP, Some("1"));
        wait_until("the timestamp is rewritten", || {
            pod.delete().code == 403 && pod.read()["metadata"]["annotations"][TIMESTAMP] != "1"
        });
        assert_eq!(pod.read()["metadata"]["labels"], marked["labels"]);

        for (stage, value) in [("operating", "1"), ("operation-type", "delete"), ("operate", "1")] {
            assert_eq!(pod.delete().code, 403);
            pod.label(&format!("{stage}.podopslifecycle.kusionstack.io/pod-delete"), Some(value));
        }
        wait_until("the delete is allowed", || pod.delete().is_ok());
    });
}
