//! Explicit scenarios of detached pods: strategies, locks, opt-outs, and pods that only look detached.

use crate::{
    comparison::{Comparison, assert_promises_kept},
    scenario::{Action, Caller, DEADLINE, DENIED_USER, Fault, Kind, Lock, NEVER, SECOND, Scenario, Template},
};

const LOCKED_APP: Template = Template { lock: Some(Lock::Waits), max_unavailable: 1, ..Template::DEFAULT };
const HELD_APP: Template = Template { is_held: true, ..Template::DEFAULT };

#[test]
fn sole_replica_is_deleted_as_soon_as_its_replacement_is_ready() {
    let report = assert_promises_kept(&Scenario::new(Template::DEFAULT, &[(2 * SECOND, Action::DELETE)]));
    assert!((10 * SECOND..11 * SECOND).contains(&report.product.deletion_times[0][0]), "{report:?}");
    assert_eq!((report.product.harm[0].dropped, report.comparison), (0, Comparison::Better));
}

#[test]
fn sole_replica_with_a_host_path_is_deleted_in_place() {
    let app = Template { is_exclusive: true, ..Template::DEFAULT };
    let report = assert_promises_kept(&Scenario::new(app, &[(2 * SECOND, Action::DELETE)]));
    assert_eq!(report.product.deletion_times, report.baseline.deletion_times);
}

#[test]
fn template_change_deletes_a_detached_pod_whose_lock_blocks_the_rollout() {
    let eviction = Action::Request { caller: Caller { timeout: Some(0), ..Caller::EVICT }, pod: 0 };
    for rollout in [Action::RollOut, Action::RollOutAsRecreate] {
        let product =
            assert_promises_kept(&Scenario::new(LOCKED_APP, &[(SECOND, eviction), (5 * SECOND, rollout)])).product;
        product.assert_outcomes(&["detached", "deleted for its Deployment"]);
        assert!(product.deletion_times[0][0] < 7 * SECOND, "{product:?}");
    }
}

#[test]
fn replacement_that_crashes_on_a_lock_ends_the_wait() {
    let app = Template { lock: Some(Lock::Crashes), ..LOCKED_APP };
    let report = assert_promises_kept(&Scenario::new(app, &[(2 * SECOND, Action::DELETE)]));
    report.product.assert_outcomes(&["CrashLoop"]);
    assert!(report.product.deletion_times[0][0] < 5 * SECOND, "{report:?}");
}

#[test]
fn detached_pod_is_deleted_after_its_hold_although_it_has_opted_out() {
    for opt_out in [Action::OptOutNamespace, Action::OptOutPod { pod: 0 }] {
        let scenario = Scenario::new(HELD_APP, &[(SECOND, Action::RollOut), (20 * SECOND, opt_out)]);
        let product = assert_promises_kept(&scenario).product;
        product.assert_outcomes(&["hold expired", "deleted for its Deployment after an opt-out"]);
        assert!(product.deletion_times[0][0] < DEADLINE + 12 * SECOND, "{product:?}");
    }
}

#[test]
fn request_passes_after_an_opt_out_although_the_pod_still_has_its_label() {
    for request in [Action::DELETE, Action::EVICT] {
        let scenario =
            Scenario::new(Template::DEFAULT, &[(2 * SECOND, Action::OptOutNamespace), (4 * SECOND, request)]);
        let fault = Some((Fault::WritesDenied, SECOND..3 * SECOND));
        let product = assert_promises_kept(&Scenario { fault, ..scenario }).product;
        assert!(product.deletion_times[0][0] < 5 * SECOND, "{product:?}");
    }
}

#[test]
fn pod_that_a_user_gave_a_deployment_as_its_controller_is_left_alone() {
    for is_opted_out in [false, true] {
        let mut scenario = Scenario::new(Template::DEFAULT, &[(10 * SECOND, Action::RollOut)]);
        scenario.apps.push(Template {
            kind: Kind::ForeignPod { is_opted_out },
            has_service: false,
            ..Template::DEFAULT
        });
        assert_eq!(assert_promises_kept(&scenario).product.deletion_times[1], [NEVER]);
    }
}

#[test]
fn denied_request_for_every_pod_deletes_only_the_replacement() {
    let caller = Caller { user: DENIED_USER, timeout: Some(0), ..Caller::DELETE };
    let scenario =
        Scenario::new(Template { replicas: 3, ..Template::DEFAULT }, &[(SECOND, Action::RequestAll(caller))]);
    assert_eq!(assert_promises_kept(&scenario).product.list_deleted_pods(), [3]);
}

#[test]
fn caller_that_moves_on_to_the_next_held_pod_evicts_only_one() {
    let scenario = Scenario::new(Template { replicas: 3, ..HELD_APP }, &[(SECOND, Action::EvictAny)]);
    assert_eq!(
        assert_promises_kept(&scenario).product.list_deleted_pods().into_iter().filter(|pod| *pod < 3).count(),
        1
    );
}
