//! Behaviour against a real control plane that all of these tests share, each in a namespace of its own.

#[path = "../harness/mod.rs"]
mod harness;
#[path = "../plan/workloads.rs"]
mod workloads;

mod authority;
mod budgets;
mod callers;
mod cli;
mod deletes;
mod doctor;
mod drift;
mod foreign;
mod history;
mod holds;
mod input;
mod karpenter;
mod mutation;
mod opt_in;
mod owners;
mod plan;
mod protection;
mod reinvocation;
mod replace;
mod replacements;
mod rollouts;
mod sidecar;
mod strategies;
mod surge;
mod templates;
mod throttle;
mod victims;
mod watch_lag;

use std::sync::LazyLock;

use harness::world::{Setup, World};

static WORLD: LazyLock<World> = LazyLock::new(|| World::start(Setup::default()));
