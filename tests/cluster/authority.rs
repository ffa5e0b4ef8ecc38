//! Nothing that a review or a record says gets a pod deleted, and one namespace's policies stay there.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use serde_json::json;

use crate::{
    WORLD,
    harness::{
        app::*, at_once, https::delete_review, kubelet::Fate, policy::is_from_user, wait_until, world::OWN_USER,
    },
};

impl App<'_> {
    /// Denies the requests of the users that match `pattern` while the returned flag is set.
    fn deny_user(&self, operation: &str, resource: &str, pattern: &'static str) -> Arc<AtomicBool> {
        self.deny_requests(operation, resource, move |request| is_from_user(request, pattern))
    }
}

#[test]
fn a_user_whom_another_webhook_forbids_gets_no_pod_deleted_or_swapped() {
    at_once(
        &[("StatefulSet", 2, true), ("Deployment", 1, false), ("Deployment", 2, true)],
        |(kind, replicas, is_held)| {
            let app = WORLD.app(kind, *replicas, json!({}));
            app.deny_user("DELETE", "pods", "intern");
            let pod = app.first();
            let before = pod.appearance();
            pod.annotate(HOLD, is_held.then_some(COOPERATIVE));
            WORLD.wait_for_watches();
            // 429 is our own refusal, if that comes first.
            assert!([403, 429].contains(&app.api.as_user("intern").delete(&pod.path).code));
            pod.await_phase("Released");
            app.assert_stays_true(2.0, "the released pod is Ready", || pod.is_ready());
            pod.age_request();
            pod.await_appearance(&before);
            app.settle(*replicas);
            assert!(pod.is_ready(), "{kind} of {replicas}");
        },
    );
}

#[test]
fn it_is_the_replacements_that_go_when_a_forbidden_user_has_asked_for_every_pod() {
    at_once(&[1, 3], |replicas| {
        let app = WORLD.app("Deployment", *replicas, annotated(json!({REPLACE_FIRST: "true"})));
        let first = app.pods();
        // A ReplicaSet would take the cheapest.
        first.iter().for_each(|pod| pod.annotate("controller.kubernetes.io/pod-deletion-cost", Some("-5")));
        app.deny_user("DELETE", "pods", "intern");
        let request_delete = |pod: &Pod| {
            let _permit = WORLD.reserve_open_calls(1);
            assert_eq!(app.api.as_user("intern").delete(&pod.path).code, 403);
            wait_until("it is replaced and released", || pod.phase() == "Released" && pod.owner() == "Deployment");
        };
        let before = first[0].appearance();
        app.wait_for_next_second();
        request_delete(&first[0]);
        let replacement = app.pods().into_iter().find(|pod| first.iter().all(|old| old.uid != pod.uid)).unwrap();
        wait_until("the replacement is Ready", || replacement.is_ready());
        request_delete(&replacement);
        [&first[0], &replacement].iter().for_each(|pod| pod.age_request());
        replacement.await_deletion();
        first[0].await_appearance(&before);
        app.settle(*replicas);
        assert!(first.iter().all(Pod::is_ready));
    });
}

#[test]
fn an_eviction_that_needs_a_replacement_gets_one_once_the_detach_is_allowed() {
    let app = WORLD.app("Deployment", 1, json!({}));
    app.budget("web", json!({"minAvailable": 1}));
    let (denying, pod) = (app.deny_user("UPDATE", "pods", OWN_USER), app.first());
    wait_until("the detach has been denied", || pod.evict().code == 429 && pod.phase() == "Released");
    denying.store(false, Relaxed);
    app.assert_stays_true(2.0, "the denial stands", || pod.evict().code == 429 && app.pods_ever() == 1);
    pod.backdate_record(&["phaseSince"], 60);
    pod.drain();
    assert_eq!(app.fewest_ready(), 1);
}

#[test]
fn a_delete_that_another_webhook_denies_to_all_starts_no_replacement() {
    let app = WORLD.app("Deployment", 2, annotated(json!({REPLACE_FIRST: "true"})));
    app.deny_user("DELETE", "pods", "*");
    let (pod, permit) = (app.first(), WORLD.reserve_open_calls(1));
    assert_eq!(pod.delete().code, 403);
    drop(permit);
    pod.await_phase("Released");
    app.assert_stays_true(0.0, "no pod is created or deleted", || (app.pods_ever(), app.count_deleted()) == (2, 0));
    assert_eq!(pod.owner(), "ReplicaSet");
}

#[test]
fn a_forged_review_or_record_deletes_nothing() {
    at_once(&["StatefulSet", "Deployment"], |kind| {
        let app = WORLD.app(kind, 3, json!({}));
        let pods = app.pods();
        pods[0].hold(true);
        assert_eq!(WORLD.endpoint(0).review(&delete_review(&pods[0].read()))["allowed"], false);
        pods[0].hold(false);
        let past = "2020-01-01T00:00:00Z";
        for (pod, more) in
            pods[1..].iter().zip([json!({"owner": true}), json!({"v": 1, "delete": true, "granted": true})])
        {
            let record =
                json!({"v": 2, "uid": pod.uid, "by": "x", "phaseSince": past, "deadline": past, "drainDelayMs": 0});
            let (reason, now) = (if more["v"] == 1 { "Draining" } else { "Released" }, chrono::Utc::now().to_rfc3339());
            let message = merged(record, more).to_string();
            pod.set_conditions(json!([{"type": REQUESTED, "status": "True", "reason": reason, "lastTransitionTime": now, "message": message}]));
        }
        wait_until("the owner's unconfirmed requests expire", || pods[..2].iter().all(|pod| pod.phase().is_empty()));
        pods[2].await_phase("Released");
        app.assert_stays_true(3.0, "no pod is deleted", || app.count_deleted() == 0);
    });
}

#[test]
fn a_pod_whose_final_delete_is_denied_serves_until_a_person_or_its_controller_may_delete_it() {
    at_once(&["admin", STATEFULSET], |remover| {
        let app = WORLD.app("StatefulSet", 2, json!({"podManagementPolicy": "OrderedReady"}));
        let (pod, denying) = (app.pods().remove(1), app.deny_user("DELETE", "pods", "system:serviceaccount:*"));
        denying.store(false, Relaxed);
        pod.hold(true);
        app.roll(Some("2"));
        pod.await_phase("Draining");
        denying.store(true, Relaxed);
        pod.hold(false);
        wait_until("our delete is denied", || pod.get_record()["denied"] == "Removal");
        app.assert_stays_true(2.0, "it goes on serving", || pod.is_ready());
        // Only one of them is allowed, or they would race.
        match *remover {
            STATEFULSET => denying.store(false, Relaxed),
            _ => drop(pod.delete().ok()),
        }
        pod.await_deletion();
        assert_eq!(WORLD.plane.wait_for_removal(&app.namespace).user, *remover);
    });
}

#[test]
fn a_detached_pod_whose_replica_set_was_pruned_goes_once_its_delete_is_no_longer_denied() {
    let app = WORLD.app("Deployment", 1, json!({"revisionHistoryLimit": 0}));
    let (pod, denying) = (app.first(), app.deny_user("DELETE", "pods", OWN_USER));
    denying.store(false, Relaxed);
    pod.hold(true);
    app.roll(Some("2"));
    wait_until("its ReplicaSet is pruned", || pod.owner() == "Deployment" && app.replica_sets().len() == 1);
    denying.store(true, Relaxed);
    pod.hold(false);
    wait_until("our delete is denied", || pod.read().to_string().contains("Removal"));
    denying.store(false, Relaxed);
    pod.age_request();
    pod.await_deletion();
}

#[test]
fn a_policy_that_denies_our_writes_affects_its_own_namespace_only() {
    let elsewhere = WORLD.app("StatefulSet", 1, annotated(json!({HOLD: "", DEADLINE: "1h"})));
    at_once(&["pods", "pods/status"], |resource| {
        let app = WORLD.app("Deployment", 3, annotated(json!({"gracedelete.io/replace-first": "true"})));
        app.deny_user("UPDATE", resource, OWN_USER);
        at_once(&app.pods(), Pod::drain);
        app.settle(3);
        elsewhere
            .assert_stays_true(2.0, "the hold in another namespace applies", || elsewhere.first().evict().code == 429);
    });
}

#[test]
fn a_refusal_stands_until_its_deadline_although_the_timestamp_cannot_be_written() {
    let app = WORLD.app("StatefulSet", 1, build_deadline_spec("10m"));
    let (pod, denying) = (app.first(), app.deny_user("UPDATE", "pods/status", OWN_USER));
    denying.store(false, Relaxed);
    pod.hold_and_evict();
    denying.store(true, Relaxed);
    app.assert_stays_true(2.0, "the eviction is refused", || pod.evict().code == 429);
    pod.backdate_record(&["deadline"], 10);
    pod.drain();
}

#[test]
fn a_pod_whose_detach_is_denied_goes_in_place() {
    let app = WORLD.app("Deployment", 1, annotated(json!({DEADLINE: "1h"})));
    app.deny_user("UPDATE", "pods", OWN_USER);
    app.set_fate(Fate::Unschedulable);
    app.first().drain();
}
