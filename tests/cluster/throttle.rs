//! The throttle on the timestamp annotation.

use std::{collections::BTreeSet, time::Instant};

use crate::{
    WORLD,
    harness::{
        WAIT_TIMEOUT, api::text, app::*, at_once, https::delete_review, kubelet::condition, wait_until, world::INTERVAL,
    },
};

/// The only pod of a StatefulSet, which its controller has asked for and a hold keeps.
fn held<'a>(app: &'a App) -> Pod<'a> {
    let pod = app.first();
    pod.hold(true);
    app.scale(0);
    pod.await_phase("Draining");
    pod
}

fn timestamp(pod: &Pod) -> i64 {
    text(&pod.read()["metadata"]["annotations"][TIMESTAMP]).parse().unwrap_or(0)
}

/// Slightly ahead, as another replica's clock may be, so that the interval outlasts the next request.
fn stamp_ahead(pod: &Pod) {
    let ahead = chrono::Utc::now() + chrono::TimeDelta::seconds(40);
    pod.annotate(TIMESTAMP, Some(&ahead.timestamp_nanos_opt().unwrap().to_string()));
}

#[test]
fn a_storm_on_both_replicas_writes_once_per_interval() {
    let app = WORLD.app("StatefulSet", 1, build_deadline_spec("1h"));
    let pod = held(&app);
    let (first, start) = (condition(&pod.read(), REQUESTED).clone(), Instant::now());
    let replicas = [0, 1, 0, 1].map(|replica| WORLD.endpoint(replica));
    let seen = at_once(&replicas, |replica| {
        let mut stamps = BTreeSet::new();
        while stamps.len() < 6 {
            assert_eq!(replica.review(&delete_review(&pod.read()))["allowed"], false);
            stamps.insert(timestamp(&pod));
            assert!(start.elapsed() < WAIT_TIMEOUT, "{stamps:?}");
        }
        stamps
    });
    let stamps: Vec<_> = seen.into_iter().flatten().collect::<BTreeSet<_>>().into_iter().collect();
    assert!(stamps.windows(2).all(|pair| (pair[1] - pair[0]) as f64 >= INTERVAL * 1e9), "{stamps:?}");
    assert_eq!(*condition(&pod.read(), REQUESTED), first);
}

#[test]
fn a_delete_inside_the_interval_makes_no_call() {
    let app = WORLD.app("StatefulSet", 1, build_deadline_spec("1h"));
    let pod = held(&app);
    WORLD.wait_for_controller();
    stamp_ahead(&pod);
    WORLD.wait_for_watches();
    let on_pods = || app.list_pod_calls().len();
    let before = on_pods();
    for _ in 0..20 {
        assert_eq!(pod.delete_as_controller().code, 403);
        stamp_ahead(&pod);
    }
    assert_eq!(on_pods(), before);
}

#[test]
fn a_repeated_eviction_costs_neither_a_write_nor_a_read() {
    let app = WORLD.app("StatefulSet", 1, build_deadline_spec("1h"));
    let pod = app.first();
    pod.hold_and_evict();
    WORLD.wait_for_controller();
    stamp_ahead(&pod);
    WORLD.wait_for_watches();
    let on_pods = || app.list_pod_calls();
    let before = on_pods().len();
    for _ in 0..20 {
        assert_eq!(pod.evict().code, 429);
        stamp_ahead(&pod);
    }
    let calls = on_pods().split_off(before);
    assert!(calls.is_empty(), "{calls:#?}");
}

#[test]
fn a_missing_unreadable_or_far_future_timestamp_is_due() {
    let app = WORLD.app("StatefulSet", 1, build_deadline_spec("1h"));
    let pod = held(&app);
    for value in [None, Some("yesterday"), Some("9000000000000000000")] {
        pod.annotate(TIMESTAMP, value);
        // The API server may review a stale copy first.
        wait_until("the timestamp is rewritten", || {
            assert_eq!(pod.delete_as_controller().code, 403);
            (timestamp(&pod) / 1_000_000_000 - chrono::Utc::now().timestamp()).abs() < 30
        });
    }
}

#[test]
fn a_stale_first_view_is_still_refused_and_recorded_once() {
    let app = WORLD.app("StatefulSet", 1, build_deadline_spec("1h"));
    app.first().hold(true);
    let stale = app.first().read();
    let pod = held(&app);
    let record = condition(&pod.read(), REQUESTED).clone();
    let response = WORLD.endpoint(0).review(&delete_review(&stale));
    assert!(response["allowed"] == false && response["warnings"].is_null(), "{response}");
    assert_eq!(*condition(&pod.read(), REQUESTED), record);
}
