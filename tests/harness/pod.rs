//! One pod of an [`App`], and the things that callers do to it.

use chrono::{DateTime, TimeDelta, Utc};
use serde_json::{Value, json};

use super::{
    api::{Api, Reply, items, text},
    app::{App, HOLD, REQUESTED, TIMESTAMP, merged},
    kubelet::{Fate, History, condition, is_ready},
    pause, wait_until,
};

/// One pod, by its UID, so that a successor of the same name is never mistaken for it.
#[derive(Clone)]
pub struct Pod<'a> {
    pub(super) app: &'a App<'a>,
    pub uid: String,
    pub name: String,
    pub path: String,
}

pub fn parse_record(pod: &Value) -> Value {
    serde_json::from_str(text(&condition(pod, REQUESTED)["message"])).unwrap_or_default()
}

#[track_caller]
pub fn parse_time(timestamp: &Value) -> DateTime<Utc> {
    text(timestamp).parse().unwrap()
}

impl Pod<'_> {
    pub fn history(&self) -> History {
        self.app.world.kubelet.with(&self.app.namespace, |namespace| namespace.pods[&self.uid].clone())
    }

    /// As the API server has it now, or null once it is gone.
    pub fn read(&self) -> Value {
        Some(self.app.api.get(&self.path).body).filter(|pod| pod["metadata"]["uid"] == self.uid).unwrap_or_default()
    }

    pub fn is_ready(&self) -> bool {
        let history = self.history();
        is_ready(&history.pod) && !history.gone
    }

    pub fn is_deleted(&self) -> bool {
        self.history().deleted.is_some()
    }

    /// Empty if it is not marked.
    pub fn phase(&self) -> String {
        text(&condition(&self.read(), REQUESTED)["reason"]).into()
    }

    /// The kind of its controller.
    pub fn owner(&self) -> String {
        let pod = self.read();
        let controller = items(&pod["metadata"]["ownerReferences"]).iter().find(|owner| owner["controller"] == true);
        controller.map_or("", |owner| text(&owner["kind"])).into()
    }

    pub fn annotate(&self, key: &str, value: Option<&str>) {
        self.app.api.patch(&self.path, json!({"metadata": {"annotations": {key: value}}}));
    }

    pub fn label(&self, key: &str, value: Option<&str>) {
        self.app.api.patch(&self.path, json!({"metadata": {"labels": {key: value}}}));
    }

    pub fn hold(&self, held: bool) {
        self.annotate(HOLD, held.then_some(""));
    }

    pub fn set_conditions(&self, conditions: Value) {
        self.app.api.patch(&format!("{}/status", self.path), json!({"status": {"conditions": conditions}}));
    }

    pub fn delete(&self) -> Reply {
        self.app.api.delete(&self.path)
    }

    pub fn delete_as_controller(&self) -> Reply {
        self.app.api.as_controller("statefulset-controller").delete(&self.path)
    }

    pub fn evict(&self) -> Reply {
        self.app.api.evict(&self.path)
    }

    /// Deletes as client-go does: it follows Retry-After up to ten times.
    pub fn delete_patiently(&self, api: &Api) -> Reply {
        for _ in 0..10 {
            let reply = api.delete(&self.path);
            let Some(seconds) = reply.retry_after else { return reply };
            pause(seconds as f64);
        }
        api.delete(&self.path)
    }

    /// Evicts as a drainer does, and checks that each refusal is one that a drainer retries.
    #[track_caller]
    pub fn drain(&self) {
        wait_until("the eviction is accepted", || {
            let reply = self.evict();
            assert!([201, 404, 429].contains(&reply.code), "{reply:?}");
            pause(0.3);
            reply.code != 429
        });
        self.await_deletion();
    }

    /// Adds a hold, sends one eviction, and waits until the pod is in `Draining`.
    #[track_caller]
    pub fn hold_and_evict(&self) {
        self.hold(true);
        self.app.world.wait_for_watches();
        assert_eq!(self.evict().code, 429);
        self.await_phase("Draining");
    }

    #[track_caller]
    pub fn await_phase(&self, phase: &str) {
        wait_until(&format!("{} is in the phase {phase:?}", self.name), || self.phase() == phase);
    }

    /// Asks for the pod while no replacement can start, and waits until it is detached.
    #[track_caller]
    pub fn detach(&self) {
        let before = self.app.pods_ever();
        self.app.set_fate(Fate::Unschedulable);
        // Under a budget, a replacement starts only while the eviction is being retried.
        wait_until("the pod is detached", || {
            assert_eq!(self.evict().code, 429);
            self.owner() != "ReplicaSet"
        });
        wait_until("its replacement exists", || self.app.pods_ever() > before);
    }

    /// The message of the pod's `delete-requested` condition, or null.
    pub fn get_record(&self) -> Value {
        parse_record(&self.read())
    }

    /// Applies `edit` to the `delete-requested` condition and its record, and merges `changes` into the same patch of the pod's status.
    #[track_caller]
    fn edit_record(&self, changes: Value, edit: impl Fn(&mut Value, &mut Value)) {
        wait_until("the record is patched without a conflict", || {
            let pod = self.read();
            let (mut condition, mut record) = (condition(&pod, REQUESTED).clone(), parse_record(&pod));
            assert!(record.is_object(), "{} has no record", self.name);
            edit(&mut condition, &mut record);
            condition["message"] = record.to_string().into();
            let version = &pod["metadata"]["resourceVersion"];
            let patch = json!({"metadata": {"resourceVersion": version}, "status": {"conditions": [condition]}});
            let reply = self.app.api.try_patch(&format!("{}/status", self.path), merged(patch, changes.clone()));
            reply.code != 409 && reply.ok().is_object()
        });
    }

    /// Backdates the first and the latest request by an hour.
    #[track_caller]
    pub fn age_request(&self) {
        self.edit_record(json!({"metadata": {"annotations": {TIMESTAMP: "1"}}}), |condition, record| {
            condition["lastTransitionTime"] = json!(Utc::now() - TimeDelta::hours(1));
            record["asked"] = Value::Null;
        });
    }

    /// Moves the record's timestamps `fields` back by `minutes`, as if that much time had passed.
    #[track_caller]
    pub fn backdate_record(&self, fields: &[&str], minutes: i64) {
        self.edit_record(json!({}), |_, record| {
            for field in fields {
                record[field] = json!(parse_time(&record[field]) - TimeDelta::minutes(minutes));
            }
        });
    }

    #[track_caller]
    pub fn await_deletion(&self) {
        wait_until(&format!("{} is deleted", self.name), || self.is_deleted());
    }

    /// All that a request may change.
    pub fn appearance(&self) -> Value {
        let pod = self.read();
        let conditions: std::collections::BTreeMap<_, _> =
            items(&pod["status"]["conditions"]).iter().map(|c| (text(&c["type"]), &c["status"])).collect();
        json!([
            pod["metadata"]["labels"],
            pod["metadata"]["annotations"],
            pod["metadata"]["ownerReferences"],
            conditions
        ])
    }

    #[track_caller]
    pub fn await_appearance(&self, expected: &Value) {
        wait_until(&format!("{} is as it was", self.name), || self.appearance() == *expected);
    }
}
