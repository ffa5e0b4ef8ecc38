//! What a new pod gets, over workloads with the traits of well-known ones. `drainDelay` is 3 s, `deadline` 60 s.

use serde_json::{Value, json};

use crate::{
    WORLD,
    harness::{api::items, app::PROTECTED},
    templates,
};

/// What becomes of a container's preStop hook.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Change {
    Unchanged,
    Sleep(u64),
    Wrapped { offset: u64 },
    CallsSidecar,
}
use Change::*;

/// A workload, the change to each of its containers and then its own init containers, and its grace period.
const EXPECTED: [(&str, &[Change], u64); 23] = [
    ("ingress-nginx", &[Wrapped { offset: 3 }], 303),
    // It asks for 5 minutes.
    ("quits-at-once", &[Wrapped { offset: 300 }], 330),
    ("istio-injected", &[Sleep(3), Wrapped { offset: 3 }], 33),
    // An `httpGet` hook cannot be delayed.
    ("envoy-gateway", &[Unchanged, Unchanged], 360),
    ("knative-revision", &[Unchanged, Unchanged], 300),
    // Its hook starts a failover.
    ("redis", &[Unchanged, Unchanged, Unchanged], 30),
    // These receive no traffic. Vault's Service publishes pods that are not ready.
    ("vault", &[Unchanged], 10),
    ("node-agent", &[Unchanged], 30),
    // Their traffic has nowhere to go.
    ("postgres", &[Unchanged], 30),
    ("sole-queue", &[Unchanged], 30),
    ("recreated", &[Unchanged], 30),
    // These run to completion, or are an operator's own.
    ("ci-runner", &[Unchanged], 30),
    ("backup", &[Unchanged], 30),
    ("operated", &[Unchanged], 30),
    // It asks for 20 s.
    ("gke-spot", &[Sleep(5)], 35),
    // Both ask for the sidecar, which does not run on Windows.
    ("websockets", &[CallsSidecar], 90),
    ("windows", &[Sleep(3)], 33),
    // It has no Service yet, but declares a port.
    ("bot", &[Sleep(3)], 33),
    ("sole-api", &[Sleep(3)], 33),
    ("huddled", &[Sleep(3)], 33),
    ("huddled-set", &[Sleep(3)], 33),
    ("paced", &[Sleep(3)], 33),
    ("typos", &[Sleep(3)], 33),
];

fn classify_change(original: &Value, hook: &Value) -> Change {
    let (original_command, command) = (items(&original["exec"]["command"]), items(&hook["exec"]["command"]));
    if let Some(seconds) = hook["sleep"]["seconds"].as_u64() {
        Sleep(seconds)
    } else if original.is_null() && hook["httpGet"].is_object() {
        CallsSidecar
    } else if let Some([_, _, Value::String(script), _]) = command.strip_suffix(original_command) {
        let offset = script.strip_prefix("sleep ").and_then(|script| script.strip_suffix("; exec \"$@\""));
        Wrapped { offset: offset.unwrap().parse().unwrap() }
    } else {
        // The API server adds the default scheme to an `httpGet` hook.
        assert_eq!((command, &hook["httpGet"]["path"]), (original_command, &original["httpGet"]["path"]));
        Unchanged
    }
}

#[test]
fn each_kind_of_workload_gets_its_delay() {
    let app = WORLD.opted_in();
    templates::deploy(&app);
    for template in templates::all() {
        let (name, expected_changes, grace_seconds) =
            EXPECTED.iter().find(|row| row.0 == template.name).expect(template.name);
        for pod in templates::pods(&app, name).iter().map(|pod| pod.read()) {
            let containers = ["containers", "initContainers"]
                .into_iter()
                .flat_map(|list| items(&template.pod["spec"][list]).iter().zip(items(&pod["spec"][list])));
            let changes: Vec<_> = containers
                .map(|(original, container)| {
                    classify_change(&original["lifecycle"]["preStop"], &container["lifecycle"]["preStop"])
                })
                .collect();
            assert_eq!(
                (&changes[..], &pod["spec"]["terminationGracePeriodSeconds"]),
                (*expected_changes, &json!(grace_seconds)),
                "{name}"
            );
            assert_eq!(pod["metadata"]["labels"][PROTECTED], "true", "{name}");
            assert!(pod["spec"]["readinessGates"].is_null(), "{name}");
        }
    }
}
