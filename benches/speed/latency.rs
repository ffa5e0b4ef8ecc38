//! What a user of the API server waits for.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::{
    harness::{RUNTIME, api::JSON, app::*, kubelet::Fate, pause, wait_until, world::World},
    percentile,
};

const REPLACEMENTS: usize = 200;
const STORM: usize = 2700;

fn report(what: &str, mut times: Vec<Duration>) {
    println!("  {what}: median {:.0} ms, p99 {:.0} ms", percentile(&mut times, 50), percentile(&mut times, 99));
}

pub fn run() {
    let world = crate::world(json!({"replicaCount": 2, "deadline": "1h"}));
    held_calls(&world);
    evictions(&world);
    storm(&world);
}

/// The clock starts before the kubelet's report is even sent.
fn held_calls(world: &World) {
    let app = world.deployment(1);
    let timed = |round| {
        let pod = app.first();
        app.set_fate(Fate::Starting);
        let took = std::thread::scope(|scope| {
            let delete = scope.spawn(|| (pod.delete().ok(), Instant::now()).1);
            wait_until("the replacement runs", || {
                app.pods_ever() == round + 2
                    && app.pods().iter().all(|it| it.history().pod["status"]["phase"] == "Running")
            });
            let start = Instant::now();
            app.set_fate(Fate::Run);
            delete.join().unwrap() - start
        });
        app.settle(1);
        took
    };
    report("from the replacement turning Ready to the held delete's answer", (0..REPLACEMENTS).map(timed).collect());
}

fn evictions(world: &World) {
    for (what, mut app) in [("not opted in", world.namespace(json!({}))), ("opted in", world.opted_in())] {
        app.expose(json!({}));
        app.deploy("Deployment", 200, json!({}));
        app.settle(200);
        let timed = |pod: &Pod| {
            pause(0.05);
            let start = Instant::now();
            pod.evict().ok();
            start.elapsed()
        };
        report(&format!("eviction of a replicated pod, {what}"), app.pods().iter().map(timed).collect());
    }
}

fn storm(world: &World) {
    let app = world.opted_in();
    let create = |_: &_| {
        (0..STORM / 4).for_each(|_| drop(app.try_create(json!({"metadata": {"annotations": {HOLD: ""}}})).ok()))
    };
    crate::harness::at_once(&[(); 4], create);
    crate::scale::await_count(&app, STORM);
    let (pods, start) = (app.pods(), Instant::now());
    let deletes = pods.iter().map(|pod| app.api.send("DELETE", &pod.path, JSON, &Value::Null));
    let replies = RUNTIME.block_on(futures::future::join_all(deletes));
    let took = start.elapsed().as_secs_f64();
    pause(3.0);
    println!(
        "  {STORM} first deletes of held pods at once: {} refused with 429, {} deleted, {} fail-opens counted, all answered in {took:.0} s",
        replies.iter().filter(|reply| reply.code == 429).count(),
        pods.iter().filter(|pod| pod.is_deleted()).count(),
        world.metric(&["fail_opens"]),
    );
}
