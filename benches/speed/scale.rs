//! What each pod costs in a small and in a large Deployment.

use std::time::Instant;

use serde_json::json;

use crate::harness::{
    app::{App, PROTECTED},
    pause,
    replica::{CONTROLLER, WEBHOOK},
    wait_until,
    world::World,
};

pub fn run() {
    for pods in [1000, 10_000] {
        let world = crate::world(json!({"reconcileInterval": "0"}));
        let mut app = world.namespace(json!({}));
        app.expose(json!({}));
        app.deploy("Deployment", pods, json!({}));
        await_count(&app, pods);
        println!("  {pods} pods");
        let each = |total: f64| total / pods as f64;

        let start = Instant::now();
        assert_eq!(world.cli(&["plan", "-A"]).0, 0);
        println!("    plan -A: {:.2} s", start.elapsed().as_secs_f64());

        let (start, calls_before) = (Instant::now(), calls(&world));
        app.set_opt_in(Some("true"));
        let labelled = || app.histories().iter().filter(|it| it.pod["metadata"]["labels"][PROTECTED] == "true").count();
        while labelled() < pods {
            pause(1.0);
        }
        println!(
            "    opt-in: {:.0} s, {:.2} calls a pod",
            start.elapsed().as_secs_f64(),
            each(calls(&world) - calls_before)
        );

        let start = Instant::now();
        assert_eq!(world.cli(&["status", "-A"]).0, 0);
        println!("    status -A: {:.2} s", start.elapsed().as_secs_f64());

        let took = restart(&world, json!({"reconcileInterval": "10s"}));
        let heap = [WEBHOOK, CONTROLLER].map(|container| world.replica(0).process(container).memory("RssAnon"));
        println!(
            "    start-up: Ready in {took:.1} s, {:.0} µs of CPU a pod; heap of webhook and controller {heap:.1?} MiB",
            each(cpu(&world))
        );

        let (before, lists_before) = (cpu(&world), pod_lists(&world));
        pause(25.0);
        println!(
            "    25 s with a resync every 10 s: {} lists, {:.0} µs of CPU a pod; peak {:.0} MiB resident",
            pod_lists(&world) - lists_before,
            each(cpu(&world) - before),
            memory(&world, "VmHWM"),
        );

        world.add_replica();
        world.wait_for_controller();
        let start = Instant::now();
        world.replica(0).process(CONTROLLER).signal("TERM");
        wait_until("the other replica leads", || world.leader() == Some(1));
        world.wait_for_controller();
        println!(
            "    from the leader's SIGTERM until its successor has repaired a pod's drift: {:.1} s",
            start.elapsed().as_secs_f64()
        );
    }
}

/// Waits, for as long as the counts keep changing, until this many pods exist and all are Ready.
pub fn await_count(app: &App, wanted: usize) {
    let counts =
        || app.world.kubelet.with(&app.namespace, |all| (all.ready, all.pods.values().filter(|pod| !pod.gone).count()));
    loop {
        pause(0.2);
        match counts() {
            now if now == (wanted, wanted) => return,
            now => drop(wait_until("the pods make progress", || counts() != now)),
        }
    }
}

/// Returns the seconds until the new replica is Ready.
fn restart(world: &World, values: serde_json::Value) -> f64 {
    world.replica(0).process(CONTROLLER).signal("TERM");
    wait_until("the Lease is free", || world.leader().is_none());
    world.kill_replicas();
    world.install(values);
    let start = Instant::now();
    world.add_replica();
    let took = start.elapsed().as_secs_f64();
    let all = world.kubelet.ready_pods() as f64;
    wait_until("the leader knows every pod", || {
        pause(0.5);
        world.metric(&["gracedelete_pods"]) == all
    });
    took
}

/// gracedelete's calls so far, as the API server counts them.
fn calls(world: &World) -> f64 {
    served(world, &[r#"apiserver_flowcontrol_dispatched_requests_total{flow_schema="gracedelete""#])
}

fn pod_lists(world: &World) -> f64 {
    served(world, &["apiserver_request_total{", r#"resource="pods""#, r#"verb="LIST""#])
}

fn served(world: &World, parts: &[&str]) -> f64 {
    let metrics = world.api.get("/metrics");
    let series = metrics.message().lines().filter(|line| parts.iter().all(|part| line.contains(part)));
    series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

/// Of both containers, in microseconds.
fn cpu(world: &World) -> f64 {
    [WEBHOOK, CONTROLLER].map(|container| world.replica(0).process(container).cpu_seconds() * 1e6).iter().sum()
}

fn memory(world: &World, field: &str) -> f64 {
    [WEBHOOK, CONTROLLER].map(|container| world.replica(0).process(container).memory(field)).iter().sum()
}
