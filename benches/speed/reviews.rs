//! Reviews sent straight to the HTTPS port, as the API server sends them.

use std::time::Instant;

use serde_json::{Value, json};

use crate::{
    harness::{
        app::{PROTECTED, merged},
        at_once,
        https::{delete_review, eviction_review, review},
        replica::WEBHOOK,
        world::World,
    },
    percentile,
};

const CONNECTIONS: usize = 16;

fn container(name: String, variables: usize) -> Value {
    let env: Vec<_> =
        (0..variables).map(|n| json!({"name": format!("SETTING_{n}"), "value": format!("value-{n}")})).collect();
    let probe = json!({"httpGet": {"path": "/ready", "port": 8080}});
    json!({"name": name, "image": "web", "env": env, "readinessProbe": probe, "resources": {"requests": {"cpu": "10m"}}})
}

/// The API server adds `managedFields` of about the same size again.
fn shapes() -> [(&'static str, Value); 3] {
    let containers = |count, variables| (0..count).map(|n| container(format!("c{n}"), variables)).collect::<Vec<_>>();
    let labels: serde_json::Map<_, _> = (0..30).map(|n| (format!("example.com/label-{n}"), json!("value"))).collect();
    let applied = json!({"example.com/last-applied": json!(containers(8, 100)).to_string()});
    [
        ("plain", json!({"spec": {"containers": containers(1, 5)}})),
        ("8 sidecars", json!({"metadata": {"labels": labels}, "spec": {"containers": containers(9, 30)}})),
        ("huge", json!({"metadata": {"annotations": applied}, "spec": {"containers": containers(8, 400)}})),
    ]
}

pub fn run() {
    let world = crate::world(json!({"interval": "1h", "deadline": "1h"}));
    println!("{:48} {:>8} {:>8} {:>8} {:>8}", "", "kB", "req/s", "p99 ms", "CPU µs");
    for (shape, changes) in shapes() {
        let app = world.app("Deployment", 3, json!({"template": changes}));
        let [free, held, evicted] = [0, 1, 2].map(|n| app.pods().remove(n));
        held.hold_and_evict();
        assert_eq!(held.delete_as_controller().code, 403);
        // As its ReplicaSet posts it.
        let (mut new, template) = (free.read(), app.api.get(&app.workload).ok()["spec"]["template"].take());
        (new["spec"], new["status"]) = (template["spec"].clone(), json!({}));
        let new = merged(
            new,
            json!({"metadata": {"labels": {PROTECTED: null}, "annotations": {"gracedelete.io/sleep-added": null}}}),
        );
        let create = review(json!({"operation": "CREATE", "namespace": app.namespace, "object": new}));
        let load = |what: &str, stage, review: Value, expect, fresh| {
            load(&world, &format!("{what}, {shape}"), stage, &review, expect, fresh)
        };
        load("throttled refusal", "validate", delete_review(&held.read()), r#""allowed":false"#, false);
        load("mutation", "mutate", create, "JSONPatch", false);
        if shape == "plain" {
            // The first review costs a read and two writes, and the latency part times it.
            load(
                "eviction of a replicated pod, repeated",
                "validate",
                eviction_review(&evicted.read()),
                r#""allowed":true"#,
                false,
            );
            load("new TLS connection each", "validate", delete_review(&held.read()), r#""allowed":false"#, true);
        }
    }
}

fn load(world: &World, what: &str, stage: &str, review: &Value, expect: &str, fresh_connections: bool) {
    let endpoint = world.endpoint(0);
    let request = endpoint.request(stage, &review.to_string());
    let each = if fresh_connections { 300 } else { (30_000_000 / request.len()).min(4000) };
    let cpu = || world.replica(0).process(WEBHOOK).cpu_seconds();
    let (cpu_before, start) = (cpu(), Instant::now());
    let times = at_once(&[(); CONNECTIONS], |()| {
        let mut connection = endpoint.connect();
        let timed = |_| {
            let start = Instant::now();
            if fresh_connections {
                connection = endpoint.connect();
            }
            let (_, answer) = connection.exchange(&request).unwrap();
            assert!(answer.contains(expect), "{answer}");
            start.elapsed()
        };
        (0..each).map(timed).collect::<Vec<_>>()
    });
    let requests = (each * CONNECTIONS) as f64;
    let (rate, cpu) = (requests / start.elapsed().as_secs_f64(), (cpu() - cpu_before) / requests * 1e6);
    println!(
        "{what:48} {:8.1} {rate:8.0} {:8.2} {cpu:8.0}",
        request.len() as f64 / 1e3,
        percentile(&mut times.concat(), 99)
    );
}
