//! The smallest history of each exception to the promises, and the reason why it must stay.

use crate::{
    comparison::{Comparison, assert_promises_kept},
    scenario::{
        Action, Caller, Fault, Hook, Kind, Lock, MAX_UNAVAILABLE_ONE, MIN_AVAILABLE_ONE, NEVER, Obstacle, SECOND,
        Scenario, Template,
    },
};

const SOLE_STATEFUL_POD: Template = Template { kind: Kind::StatefulSet { is_parallel: false }, ..Template::DEFAULT };

/// Any wait moves a deletion to a later time, which may be a worse one. Here the cluster fills up during a hold.
#[test]
fn wait_can_meet_an_event_that_an_immediate_deletion_would_have_missed() {
    let scenario = Scenario::new(Template { is_held: true, ..SOLE_STATEFUL_POD }, &[(SECOND, Action::DELETE)]);
    let obstacle = Some((Obstacle::Unschedulable, 20 * SECOND..60 * SECOND));
    assert_eq!(assert_promises_kept(&Scenario { obstacle, ..scenario }).comparison, Comparison::WorseByLaterEvent);
}

/// The same without a hold: the old pod fails while it waits for the drainer's next retry, and is still an endpoint.
#[test]
fn pod_can_fail_while_it_waits_for_a_retry() {
    let app = Template { startup: SECOND, ..Template::DEFAULT };
    let failure = Action::FailReadiness { pod: 0, duration: 50 * SECOND };
    let scenario = Scenario::new(app, &[(SECOND, Action::EvictAny), (20 * SECOND, failure)]);
    let report = assert_promises_kept(&Scenario { balancer_lag: 4 * SECOND, ..scenario });
    assert_eq!(report.comparison, Comparison::WorseByLaterEvent);
}

/// A pod without a delay drops requests whenever it is deleted. Without gracedelete this drain never ends, so the pod
/// is never deleted.
#[test]
fn eviction_that_a_replacement_unblocks_drops_the_requests_of_a_pod_without_a_delay() {
    let app = Template { hook: Hook::HttpGet, ..Template::DEFAULT };
    let scenario = Scenario::new(app, &[(SECOND, Action::DRAIN)]).with_budget(MIN_AVAILABLE_ONE);
    let report = assert_promises_kept(&Scenario { balancer_lag: 4 * SECOND, ..scenario });
    assert_eq!(report.baseline.deletion_times, [[NEVER]]);
    assert_eq!(report.comparison, Comparison::WorseByUnblockedEviction);
}

/// A shared budget counts pods and not apps, so the room that a replacement makes goes to whichever eviction is retried
/// first. The budget is kept, and so is the last Ready pod of each app that can be replaced first.
#[test]
fn room_that_a_replacement_makes_in_a_shared_budget_can_go_to_another_app() {
    let app = Template { replicas: 3, kind: Kind::StatefulSet { is_parallel: true }, ..Template::DEFAULT };
    let scenario = Scenario::new(app, &[(SECOND, Action::DRAIN)]).with_budget(MAX_UNAVAILABLE_ONE);
    let apps = vec![app, Template { startup: SECOND, ..Template::DEFAULT }];
    assert_eq!(assert_promises_kept(&Scenario { apps, ..scenario }).comparison, Comparison::WorseBySharedBudget);
}

/// A replacement has to start before it is known whether the caller will retry. One that was not needed is deleted,
/// and drops requests if its hook cannot be delayed.
#[test]
fn unused_replacement_without_a_delay_drops_requests_as_it_is_deleted() {
    let app = Template { hook: Hook::HttpGet, ..Template::DEFAULT };
    let drain = Action::Drain { caller: Caller { timeout: Some(0), ..Caller::EVICT }, node_count: 1 };
    let scenario = Scenario::new(app, &[(SECOND, drain)]).with_budget(MIN_AVAILABLE_ONE);
    let report = assert_promises_kept(&Scenario { balancer_lag: 4 * SECOND, ..scenario });
    assert_eq!((report.comparison, report.product.harm[0].downtime), (Comparison::WorseByUnusedReplacement, 0));
}

/// A held pod that is unready gets a replacement, so that its app can recover during the hold. If that crashes on the
/// old pod's lock, the hold cannot be cut short, and the kubelet's back-off outlasts it.
#[test]
fn crash_loop_backoff_during_hold_delays_replacement_start() {
    let app = Template { is_held: true, lock: Some(Lock::Crashes), max_unavailable: 1, ..Template::DEFAULT };
    let steps = [(SECOND, Action::FailReadiness { pod: 0, duration: 20 * SECOND }), (2 * SECOND, Action::EVICT)];
    let report = assert_promises_kept(&Scenario::new(app, &steps));
    report.product.assert_outcomes(&["detached", "hold expired"]);
    assert!(report.product.harm[0].downtime > report.baseline.harm[0].downtime, "{report:?}");
}

/// An eviction's review carries no pod. If it has no UID precondition and the pod cannot be read, the webhook cannot
/// tell that the name has passed to a successor, and promise 4 makes it allow the request.
#[test]
fn eviction_without_uid_hits_the_successor_while_reads_hang() {
    let scenario = Scenario::new(SOLE_STATEFUL_POD, &[(2 * SECOND, Action::EVICT), (3 * SECOND, Action::RollOut)]);
    let fault = Some((Fault::ReadsHang, SECOND..20 * SECOND));
    assert_promises_kept(&Scenario { fault, ..scenario }).product.assert_outcomes(&["evicted a successor"]);
}
