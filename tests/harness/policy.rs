//! Admission policies of other parties, each limited to one namespace.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use serde_json::{Value, json};
use wildmatch::WildMatch;

use super::{
    api::text,
    app::{App, merged, template},
    wait_until,
};

/// Whether the user of the AdmissionRequest `request` matches `pattern`, which may contain `*`.
pub fn is_from_user(request: &Value, pattern: &str) -> bool {
    WildMatch::new(pattern).matches(text(&request["userInfo"]["username"]))
}

impl App<'_> {
    /// Registers a webhook that denies each `DELETE` or `UPDATE` of `resource` whose AdmissionRequest `is_denied`, while
    /// the returned flag is set. The namespace must have a pod.
    pub fn deny_requests(
        &self,
        operation: &str,
        resource: &str,
        is_denied: impl Fn(&Value) -> bool + Send + Sync + 'static,
    ) -> Arc<AtomicBool> {
        let (is_enabled, was_called) = (Arc::new(AtomicBool::new(true)), Arc::new(AtomicBool::new(false)));
        let flags = (is_enabled.clone(), was_called.clone());
        self.other_webhook("Validating", operation, resource, move |request| {
            let (is_enabled, was_called) = &flags;
            was_called.store(true, Relaxed);
            let is_allowed = !(is_enabled.load(Relaxed) && is_denied(request));
            json!({"allowed": is_allowed, "status": {"code": 403, "message": "denied by the test's policy"}})
        });
        let path = self.first().path + resource.trim_start_matches("pods");
        wait_until("the API server calls the webhook", || {
            match operation {
                "DELETE" => self.api.delete_with(&path, json!({"dryRun": ["All"]})),
                _ => self.api.try_patch(&format!("{path}?dryRun=All"), json!({"metadata": {"labels": {"a": "b"}}})),
            };
            was_called.load(Relaxed)
        });
        is_enabled
    }

    /// Adds a ResourceQuota that `pod_count` pods have used up, and returns its path. No controller updates its usage.
    pub fn exhaust_pod_quota(&self, pod_count: usize) -> String {
        let (path, limit) = (self.path("resourcequotas/pods"), json!({"pods": pod_count.to_string()}));
        let quota = json!({"metadata": {"name": "pods"}, "spec": {"hard": limit}});
        self.api.post(&self.path("resourcequotas"), quota).ok();
        self.api.patch(&format!("{path}/status"), json!({"status": {"hard": limit, "used": limit}}));
        let pod = merged(template(), json!({"metadata": {"name": "dry-run"}}));
        wait_until("the quota is enforced", || {
            self.api.post(&self.path("pods?dryRun=All"), pod.clone()).message().contains("exceeded quota")
        });
        path
    }
}
