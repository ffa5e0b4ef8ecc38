//! The periodic list finds what the watch missed, and costs little otherwise.

use std::time::Instant;

use serde_json::json;

use crate::{
    harness::{app::*, proxy::Call, replica::CONTROLLER, wait_until},
    with_world,
};

fn is_pod_list(call: &Call) -> bool {
    call.path.starts_with("/api/v1/pods?") && !call.is_watch()
}

#[test]
fn drift_that_the_watch_missed_is_found_by_the_next_list() {
    with_world(json!({"reconcileInterval": "2s", "replicaCount": 1}), |world| {
        let app = world.app("StatefulSet", 3, build_deadline_spec("1h"));
        let pods = app.pods();
        pods[0].hold_and_evict();
        let before = pods.iter().map(Pod::appearance).collect::<Vec<_>>();
        world.proxy.mute(&app.namespace);
        // Twice, as each list must be followed by the next.
        for _ in 0..2 {
            pods[0].label(TO_DELETE, None);
            pods[1].label(TO_DELETE, Some("true"));
            pods.iter().zip(&before).for_each(|(pod, before)| pod.await_appearance(before));
        }
        let unseen = app.run(json!({"metadata": {"labels": {"app": "unseen"}}}));
        let before = unseen.appearance();
        unseen.label(TO_DELETE, Some("true"));
        unseen.await_appearance(&before);
    });
}

#[test]
fn an_interval_of_zero_means_events_only_and_drains_still_end() {
    with_world(json!({"reconcileInterval": 0, "replicaCount": 1}), |world| {
        let app = world.app("StatefulSet", 2, build_cooperative_spec());
        let pods = app.pods();
        world.proxy.mute(&pods[0].uid);
        pods[0].label(TO_DELETE, Some("true"));
        app.scale(1);
        pods[1].await_deletion();
        app.assert_stays_true(3.0, "nothing looks at it", || pods[0].read()["metadata"]["labels"][TO_DELETE] == "true");
    });
}

#[test]
fn a_cluster_at_rest_sees_one_list_for_each_interval_with_jitter_and_no_write_but_the_lease() {
    with_world(json!({"reconcileInterval": "2s"}), |world| {
        let _app = world.deployment(20);
        let before = world.proxy.calls().len();
        let (sender, lists) = std::sync::mpsc::channel();
        world.proxy.inject(move |call| is_pod_list(call).then(|| sender.send(Instant::now())).and(None));
        wait_until("the pauses have been logged", || world.logs().matches("next resync").count() >= 10);
        let logs = world.logs();
        let pauses =
            logs.split("next resync seconds=").skip(1).map(|rest| rest.lines().next().unwrap().parse().unwrap());
        let pauses: Vec<f64> = pauses.collect();
        assert!(pauses.iter().all(|pause| (1.9..=2.1).contains(pause)), "{pauses:?}");
        assert!(pauses.iter().any(|pause| (pause - pauses[0]).abs() > 0.01), "no jitter: {pauses:?}");
        let times: Vec<_> = lists.try_iter().collect();
        assert!(times.len() >= 3 && times.windows(2).all(|pair| (pair[1] - pair[0]).as_secs_f64() >= 1.9), "{times:?}");
        let calls = world.proxy.calls().split_off(before);
        let unwanted = |call: &&Call| call.is_write() && !call.path.contains("/leases") || call.path.contains("/pods/");
        assert_eq!(calls.iter().find(unwanted).map(|call| &call.path), None);
    });
}

#[test]
fn huge_pods_that_never_opted_in_do_not_fill_the_controllers_memory() {
    with_world(json!({"reconcileInterval": "1s", "replicaCount": 1}), |world| {
        let app = world.namespace(json!({}));
        let labels: serde_json::Map<_, _> = (0..60_000).map(|n| (format!("{n:x}"), json!(""))).collect();
        let pod = json!({"metadata": {"labels": labels}, "spec": {"schedulerName": "none"}});
        (0..8).for_each(|_| drop(app.try_create(pod.clone()).ok()));
        let lists = || world.proxy.calls().into_iter().filter(is_pod_list).count();
        let before = lists();
        wait_until("they have been listed", || lists() >= before + 2);
        // A list in progress holds one such pod. Pods that were kept would stay in the heap between lists too.
        wait_until("the heap is under 20 MiB", || world.replica(0).process(CONTROLLER).memory("RssAnon") < 20.0);
    });
}
