//! Times gracedelete through HTTPS, the API server and the command line, on a real control plane.
//!
//! `cargo bench` runs every part, and `cargo bench -- reviews latency scale` the named ones.

#[path = "../../tests/harness/mod.rs"]
mod harness;

mod latency;
mod memory;
mod plan;
mod reviews;
mod scale;
mod sidecar;

use std::time::Duration;

use harness::world::{Setup, World};
use serde_json::{Value, json};

fn main() {
    let parts: [(&str, fn()); 6] = [
        ("memory", memory::run),
        ("reviews", reviews::run),
        ("latency", latency::run),
        ("scale", scale::run),
        ("sidecar", sidecar::run),
        ("plan", plan::run),
    ];
    let wanted: Vec<_> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    for (name, run) in parts.into_iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|one| one == name)) {
        println!("\n{name}");
        run();
    }
}

/// Default logging, and no proxy between gracedelete and the API server.
fn world(values: Value) -> World {
    let defaults = json!({"logLevel": "info", "interval": "10s", "resyncPeriod": "2m", "replicaCount": 1});
    World::start(Setup { values: harness::app::merged(defaults, values), direct: true, ..Setup::default() })
}

/// In milliseconds.
fn percentile(times: &mut [Duration], percent: usize) -> f64 {
    times.sort();
    times[times.len() * percent / 100].as_secs_f64() * 1e3
}
