//! Shows a delete, a hold and a node drain with gracedelete, on a throwaway real control plane.

#[path = "../tests/harness/mod.rs"]
mod harness;

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use harness::{
    api::text,
    app::{App, TIMESTAMP},
    at_once,
    drain::run_drainer_during,
    kubelet::Fate,
    pause, tools, wait_until,
    world::{Setup, World},
};
use serde_json::json;

const HOLD: &str = "hold.gracedelete.io/backup";
const DRAIN_REPLICAS: usize = 8;
const STARTUP_TIME: Duration = Duration::from_secs(3);

fn main() -> ExitCode {
    // The harness starts this same program as `webhook`, `controller` and `doctor`.
    if std::env::args().len() > 1 {
        return gracedelete::main();
    }
    if let Err(message) = tools::check() {
        eprintln!("error: {message}");
        return ExitCode::FAILURE;
    }
    println!("Starting etcd, kube-apiserver, kube-controller-manager and gracedelete on loopback ...");
    let values = json!({"interval": "2s", "replicaCount": 1});
    let env = vec![("GRACEDELETE_CERT_DIR".into(), concat!(env!("CARGO_MANIFEST_DIR"), "/certs").into())];
    let world = World::start(Setup { values, env, ..Setup::default() });
    only_replica(&world);
    held_pod(&world);
    show_parallel_drain(&world);
    ExitCode::SUCCESS
}

fn say(start: Instant, what: &str) {
    println!("{:5.1}s  {what}", start.elapsed().as_secs_f64());
}

fn only_replica(world: &World) {
    let app = world.deployment(1);
    let pod = app.first();
    println!("\n1. One delete of {}, the only pod of a Deployment. A new pod takes 3s to start.\n", pod.name);
    app.set_fate(Fate::Starting);
    let start = Instant::now();
    std::thread::scope(|scope| {
        let delete = scope.spawn(|| pod.delete());
        wait_until("the replacement exists", || app.pods_ever() == 2);
        say(start, "the call is held open, the pod keeps serving, and its ReplicaSet has started another");
        pause(3.0);
        app.set_fate(Fate::Run);
        say(start, &format!("the new pod is Ready, and the delete is answered with {}", delete.join().unwrap().code));
    });
    app.settle(1);
    println!("\nThe Deployment never had fewer than {} Ready pod.", app.fewest_ready());
}

fn held_pod(world: &World) {
    let app = world.stateful_set(1);
    let pod = app.first();
    pod.annotate(HOLD, Some("nightly"));
    println!("\n2. Five evictions a second of {}, which a backup holds for 6s, with interval=2s.\n", pod.name);
    let (start, mut refused, mut writes, mut timestamp) = (Instant::now(), 0, 0, String::new());
    while start.elapsed().as_secs() < 6 {
        let reply = pod.evict();
        refused += usize::from(reply.code == 429);
        let written = text(&pod.read()["metadata"]["annotations"][TIMESTAMP]).to_owned();
        if written != timestamp {
            say(
                start,
                &format!("refusal {refused}: {}", reply.message().rsplit("request: ").next().unwrap_or_default()),
            );
            say(start, &format!("  wrote {TIMESTAMP}={written}"));
            (timestamp, writes) = (written, writes + 1);
        }
        pause(0.2);
    }
    pod.annotate(HOLD, None);
    say(start, &format!("the backup lifts its hold, and the next eviction is answered with {}", pod.evict().code));
    println!("\n{refused} refusals cost {writes} writes of the timestamp.");
}

fn show_parallel_drain(world: &World) {
    println!(
        "\n3. Two node drains of {DRAIN_REPLICAS} pods that take {STARTUP_TIME:?} to start, with maxSurge 3, under a budget of \
         maxUnavailable 1.\n"
    );
    let workloads = [("plain Kubernetes", None), ("gracedelete", Some("true"))].map(|(name, opt_in)| {
        let (app, node_path) =
            world.deploy_on_own_node(DRAIN_REPLICAS, json!({"strategy": {"rollingUpdate": {"maxSurge": 3}}}));
        app.set_opt_in(opt_in);
        app.wait_for_allowed_disruptions(&app.budget("web", json!({"maxUnavailable": 1})), 1);
        app.set_fate(Fate::ReadyAfter(STARTUP_TIME));
        world.cordon_node(&node_path);
        (name, app)
    });
    world.wait_for_controller();
    let durations = at_once(&workloads, |(name, app)| drain_node(name, app));
    println!();
    for ((name, app), duration) in workloads.iter().zip(durations) {
        let (seconds, fewest_ready, most_pods) =
            (duration.as_secs_f64(), app.fewest_ready(), app.get_max_active_count());
        println!(
            "{name}: drained in {seconds:.1}s, with at least {fewest_ready} Ready pods and at most {most_pods} pods."
        );
    }
}

/// Evicts all of `app`'s pods, prints the progress under `name`, and returns how long it took.
fn drain_node(name: &str, app: &App) -> Duration {
    let (pods, start, mut printed_count) = (app.pods(), Instant::now(), 0);
    run_drainer_during(&pods, || {
        wait_until("every pod is evicted", || {
            let evicted_count = app.count_deleted();
            if evicted_count != std::mem::replace(&mut printed_count, evicted_count) {
                say(start, &format!("{name:16}  {evicted_count} of {DRAIN_REPLICAS} evicted"));
            }
            evicted_count == DRAIN_REPLICAS
        })
    })
}
