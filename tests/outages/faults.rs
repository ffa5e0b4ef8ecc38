//! Faults between gracedelete and the API server. Nothing is restarted to recover from them.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use gracedelete::cluster::lease::HEARTBEAT_TIMEOUT;
use serde_json::json;

use crate::{
    harness::{
        api::Reply,
        app::*,
        at_once,
        https::delete_review,
        kubelet::Fate,
        meanwhile, pause,
        proxy::Fault,
        replica::{CONTROLLER, WEBHOOK},
        wait_until,
        world::{LEASE, Setup, World},
    },
    with_setup, with_world,
};

/// Asserts that a new pod gets its sleep, is held, and is evicted after its hold.
#[track_caller]
fn assert_works(world: &World) {
    world.await_protection();
    let app = world.stateful_set(2);
    let pod = app.first();
    pod.hold_and_evict();
    pod.hold(false);
    pod.drain();
    app.assert_deleted_gracefully();
}

#[test]
fn our_own_error_allows_a_request_with_a_warning_but_loses_no_hold_before_its_deadline() {
    with_world(json!({"replicaCount": 1}), |world| {
        let faults = [Fault::Status(429), Fault::Status(500), Fault::Status(503), Fault::Cut, Fault::Slow(60.0)];
        for fault in faults {
            let app = world.app("Deployment", 4, annotated(json!({REPLACE_FIRST: "true"})));
            let pods = app.pods();
            pods[2..].iter().for_each(|pod| pod.hold(true));
            world.wait_for_controller();
            world.proxy.inject(move |call| (call.is_on_pods() && !call.is_watch()).then_some(fault));
            let replies = at_once(&[0, 1, 2, 3], |n| if n % 2 == 0 { pods[*n].delete() } else { pods[*n].evict() });
            // The warning is ours, so the answer came before the API server's timeout.
            let warned = |reply: &Reply| reply.is_ok() && reply.warnings.concat().contains("met an error");
            assert!(replies[..2].iter().all(warned), "{fault:?}: {replies:?}");
            assert!(replies[2..].iter().all(|reply| reply.code == 429), "{fault:?}: {replies:?}");
            world.proxy.heal();
        }
        assert_eq!(world.metric(&["fail_opens", "internal_error"]), 10.0);
        let app = world.app("StatefulSet", 1, annotated(json!({HOLD: "", DEADLINE: "3s"})));
        world.proxy.inject(|call| call.is_write().then_some(Fault::Status(500)).filter(|_| call.is_on_pods()));
        app.first().drain();
        world.proxy.heal();
        assert_works(world);
    });
}

#[test]
fn a_namespace_whose_dry_runs_hang_delays_no_other_and_its_requests_continue() {
    with_world(json!({"replicaCount": 1}), |world| {
        let spec = annotated(json!({REPLACE_FIRST: "true", DEADLINE: "1h"}));
        let (hanging, other) = (world.app("Deployment", 40, spec), world.deployment(1));
        let path_part = format!("/namespaces/{}/", hanging.namespace);
        world
            .proxy
            .inject(move |call| (call.is_dry_run() && call.path.contains(&path_part)).then_some(Fault::Slow(600.0)));
        hanging.set_fate(Fate::Starting);
        let pods = hanging.pods();
        // Concurrent groups, as the webhook keeps each first eviction open until the controller has decided.
        for group in pods.chunks(20) {
            assert!(at_once(group, |pod| pod.evict().code).iter().all(|code| *code == 429));
        }
        wait_until("dry runs hang", || hanging.calls().iter().filter(|call| call.is_dry_run()).count() >= 8);
        other.first().drain();
        other.settle(1);
        assert_eq!(other.fewest_ready(), 1);
        wait_until("all 40 pods are detached", || hanging.count_detached() == 40);
    });
}

#[test]
fn a_scale_down_and_a_drain_end_right_while_one_call_in_six_fails() {
    with_world(json!({}), |world| {
        let (scaled, drained) = (
            world.app("Deployment", 30, build_cooperative_spec()),
            world.app("StatefulSet", 4, build_cooperative_spec()),
        );
        drained.budget("web", json!({"maxUnavailable": 1}));
        let faults = [Fault::Status(429), Fault::Status(503), Fault::Cut, Fault::LoseAnswer, Fault::Slow(0.5)];
        let mut random = fastrand::Rng::with_seed(1);
        world.proxy.inject(move |_| faults.get(random.usize(..30)).copied());
        scaled.scale(10);
        at_once(&drained.pods(), Pod::drain);
        scaled.settle(10);
        drained.settle(4);
        assert_eq!((scaled.fewest_ready(), drained.fewest_ready(), drained.pods_ever()), (10, 3, 8));
    });
}

#[test]
fn a_crash_after_any_write_of_a_replacement_strands_nothing() {
    with_world(json!({"replicaCount": 1}), |world| {
        for crash_at in 1.. {
            let app = world.app("Deployment", 1, build_deadline_spec("1h"));
            let (pod, writes) = (app.first(), Arc::new(AtomicUsize::new(0)));
            let (counted, inside) = (writes.clone(), format!("/namespaces/{}/po", app.namespace));
            // The first write is the webhook's. The chosen one lands, and no later one does.
            world.proxy.inject(move |call| {
                (call.is_write() && call.path.contains(&inside)).then_some(())?;
                let number = counted.fetch_add(1, Relaxed);
                (number >= crash_at).then_some(if number == crash_at { Fault::LoseAnswer } else { Fault::Cut })
            });
            app.set_fate(Fate::Starting);
            assert_eq!(pod.evict().code, 429);
            app.set_fate(Fate::Run);
            wait_until("the chosen write is made", || writes.load(Relaxed) > crash_at || pod.phase() == "Released");
            let crashed = writes.load(Relaxed) > crash_at;
            world.replica(0).processes[CONTROLLER] = None;
            world.proxy.heal();
            world.replica(0).restart(CONTROLLER);
            pod.drain();
            app.settle(1);
            assert_eq!((app.fewest_ready(), app.pods_ever()), (1, 2), "write {crash_at}");
            app.assert_deleted_gracefully();
            if !crashed {
                return assert!(crash_at > 3);
            }
        }
    });
}

#[test]
fn changes_during_a_cut_and_expired_watch_are_caught_up() {
    with_world(json!({}), |world| {
        let app = world.stateful_set(1);
        let pod = app.first();
        pod.hold_and_evict();
        world.proxy.inject(|call| call.is_watch().then_some(Fault::Status(410)));
        world.proxy.cut_watches();
        pod.hold(false);
        pod.await_phase("Released");
        pod.drain();
        world.proxy.heal();
        app.settle(1);
        assert_works(world);
    });
}

#[test]
fn with_its_permissions_revoked_it_refuses_nothing_until_they_are_restored() {
    with_world(json!({}), |world| {
        let app = world.opted_in();
        let held = app.run(json!({"metadata": {"annotations": {HOLD: ""}}}));
        world.api.delete("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/gracedelete").ok();
        wait_until("doctor names the permissions", || world.cli(&["doctor"]).1.contains("may not"));
        let drifted = app.run(json!({}));
        drifted.label(TO_DELETE, Some("true"));
        held.delete().ok();
        wait_until("protection is suspended", || world.metric(&["lease_live"]) == 0.0);
        world.install(json!({}));
        wait_until("the drift is repaired", || drifted.read()["metadata"]["labels"][TO_DELETE].is_null());
        assert_works(world);
    });
}

#[test]
fn hold_persists_through_api_server_outage_longer_than_heartbeat_timeout() {
    with_setup(Setup { direct: true, ..Setup::default() }, |world| {
        let app = world.app("StatefulSet", 1, build_deadline_spec("1h"));
        let pod = app.first();
        pod.hold_and_evict();
        let retry_eviction = || {
            pause(0.1);
            pod.evict().code
        };
        let get_heartbeat = || world.api.get(LEASE).ok()["metadata"]["annotations"]["gracedelete.io/working-at"].take();
        let (codes, ()) = meanwhile(retry_eviction, || {
            world.plane.stop_server();
            pause(HEARTBEAT_TIMEOUT.as_seconds_f64() + 1.0);
            world.plane.start_server();
            let stale_heartbeat = get_heartbeat();
            wait_until("a leader has renewed the heartbeat", || get_heartbeat() != stale_heartbeat);
            app.assert_stays_true(2.0, "the eviction is refused", || pod.evict().code == 429);
        });
        assert!(codes.contains(&0) && !codes.contains(&201), "{codes:?}");
        pod.hold(false);
        pod.await_phase("Released");
        assert_works(world);
    });
}

#[test]
fn many_bodies_at_the_limit_stay_under_the_charts_memory_limit() {
    with_world(json!({"replicaCount": 1}), |world| {
        let endpoint = world.endpoint(0);
        // The smallest entries cost the most memory for their length.
        let conditions = |count| json!({"status": {"conditions": vec![json!({}); count]}});
        let labels: serde_json::Map<_, _> = (0..490_000).map(|n| (format!("{n:x}"), json!("x"))).collect();
        let pods = [
            (conditions(3_000_000), 200),
            (conditions(490_000), 200),
            (json!({"metadata": {"labels": labels}}), 200),
            (json!({"metadata": {"uid": "x".repeat(11 << 20)}}), 200),
        ];
        for (pod, code) in pods {
            let request = endpoint.request("validate", &delete_review(&pod).to_string());
            let codes = at_once(&[(); 12], |()| endpoint.connect().exchange(&request).ok().map(|answer| answer.0));
            assert!(codes.contains(&Some(code)), "{codes:?}");
        }
        assert_works(world);
        let heap = world.replica(0).process(WEBHOOK).memory("RssAnon");
        assert!(heap < 32.0, "{heap} MiB were not given back");
        let peak = world.replica(0).process(WEBHOOK).memory("VmHWM");
        assert!(peak < 128.0, "{peak} MiB");
    });
}
