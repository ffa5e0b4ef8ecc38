//! Runs the real webhook and controller through seeded random histories, inside a model of Kubernetes.
//!
//! `GRACEDELETE_HISTORIES` sets their number. `GRACEDELETE_SEED` runs one, shrinks it if it fails or is an
//! exception, and prints its trace.

/// Prints a line of the trace. It formats nothing unless the history is being traced.
macro_rules! trace {
    ($cluster:expr, $($text:tt)*) => {
        if $cluster.is_tracing {
            println!("{:8.3} {}", $cluster.now as f64 / 1000.0, format_args!($($text)*));
        }
    };
}

mod api_server;
mod app;
mod budget;
mod callers;
mod cluster;
mod comparison;
mod controllers;
mod drains;
mod exceptions;
mod generator;
mod history;
mod kubelet;
mod patch;
mod product;
mod promises;
mod races;
mod replacements;
mod scenario;
mod steps;
mod traffic;

use std::{collections::BTreeMap, panic::catch_unwind, time::Instant};

use crate::{
    comparison::{Comparison, Report, check_scenario},
    generator::{generate_scenario, shrink_scenario},
    scenario::Scenario,
};

const DEFAULT_HISTORY_COUNT: u64 = 3000;
const MAX_LISTED_SEEDS: usize = 8;

/// What the histories must reach together, or passing would show nothing.
#[rustfmt::skip]
const REQUIRED_OUTCOMES: &[&str] = &[
    "Requested", "AwaitingReplacement", "AwaitingBudget", "Draining", "Released",
    "Detach", "CreateFailed", "CrashLoop", "Unschedulable", "Deadline",
    "no_wait", "released", "call_timeout",  "no_controller", "internal_error",
    "undecided", "replacement", "budget", "hold",
    "created with a delay", "created without a delay", "labelled", "unlabelled", "throttled", "reviewed again",
    "conflict", "lost response", "denied write", "leader crashed",  "forged record", "forged review",
    "detached", "detached in parallel", "rejoined", "restored", "hold expired", "unhealthy ReplicaSet scaled down",
    "deleted by a user", "evicted", "deleted by its controller", "Karpenter skipped a retry", "evicted for Karpenter",
     "deleted for its Deployment", 
    "deleted for a deleted owner", "faster drain", "Better",
];

#[derive(Default)]
struct Summary {
    outcome_counts: BTreeMap<&'static str, u64>,
    /// By the exception that applies, and by whether the scenario has holds.
    worse_seeds: BTreeMap<String, Vec<u64>>,
    /// By the violation without its details.
    failing_seeds: BTreeMap<String, Vec<u64>>,
}

fn read_env_number(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number: {text:?}")))
}

/// The error is the violation without its details.
fn check_untraced(scenario: &Scenario) -> Result<Report, String> {
    let result = catch_unwind(|| check_scenario(scenario, false)).unwrap_or_else(|_| Err("panic".into()));
    result.map_err(|violation| violation.split(": ").take(2).collect::<Vec<_>>().join(": "))
}

fn trace_seed(seed: u64) {
    let mut scenario = generate_scenario(seed);
    let classify = |scenario: &Scenario| check_untraced(scenario).map(|report| report.comparison);
    let result = classify(&scenario);
    if !matches!(result, Ok(Comparison::Better | Comparison::Equal)) {
        scenario = shrink_scenario(scenario, |smaller| classify(smaller) == result);
    }
    println!("{scenario:?}");
    assert_eq!(check_scenario(&scenario, true).err(), None);
}

#[test]
fn random_histories_keep_the_promises_and_reach_every_outcome() {
    if let Some(seed) = read_env_number("GRACEDELETE_SEED") {
        return trace_seed(seed);
    }
    let history_count = read_env_number("GRACEDELETE_HISTORIES").unwrap_or(DEFAULT_HISTORY_COUNT);
    let (start, thread_count) = (Instant::now(), std::thread::available_parallelism().map_or(1, usize::from));
    let summary = parking_lot::Mutex::new(Summary::default());
    let check_seed = |seed| match check_untraced(&generate_scenario(seed)) {
        Ok(report) => {
            let Summary { outcome_counts: counts, worse_seeds, .. } = &mut *summary.lock();
            if !matches!(report.comparison, Comparison::Better | Comparison::Equal) {
                let key = format!("{:?}, with holds: {}", report.comparison, generate_scenario(seed).has_holds());
                worse_seeds.entry(key).or_default().push(seed);
            }
            let outcomes = report.product.outcomes.into_iter().chain([report.comparison.into()]);
            outcomes.for_each(|outcome| *counts.entry(outcome).or_default() += 1);
        }
        Err(violation) => summary.lock().failing_seeds.entry(violation).or_default().push(seed),
    };
    std::thread::scope(|scope| {
        for first_seed in 0..thread_count as u64 {
            scope.spawn(move || (first_seed..history_count).step_by(thread_count).for_each(check_seed));
        }
    });
    let Summary { outcome_counts, worse_seeds, failing_seeds } = summary.into_inner();
    println!("{history_count} histories in {:.1?}: {outcome_counts:?}", start.elapsed());
    for (description, seeds) in worse_seeds.iter().chain(&failing_seeds) {
        println!("{} x {description}; seeds {:?}", seeds.len(), &seeds[..seeds.len().min(MAX_LISTED_SEEDS)]);
    }
    assert!(failing_seeds.is_empty(), "promises were broken; set GRACEDELETE_SEED to one of the seeds for a trace");
    let missing: Vec<_> = REQUIRED_OUTCOMES.iter().filter(|name| !outcome_counts.contains_key(*name)).collect();
    assert!(missing.is_empty() || history_count < DEFAULT_HISTORY_COUNT, "no history reached {missing:?}");
}

#[test]
fn a_seed_gives_the_same_history_each_time() {
    for scenario in (0..50).map(generate_scenario) {
        assert_eq!(check_untraced(&scenario), check_untraced(&scenario));
    }
}
