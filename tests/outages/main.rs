//! Breaking gracedelete and the cluster around it. Each test has a real control plane of its own.

#[path = "../harness/mod.rs"]
mod harness;

mod certificates;
mod defaults;
mod faults;
mod history;
mod installs;
mod kusionstack;
mod leader;
mod resync;
mod rights;
mod uninstall;
mod upgrade;

use harness::{
    RUNTIME,
    app::{App, HOLD},
    meanwhile, pause,
    world::{Setup, World},
};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

/// A control plane takes most of a core to start, and half a gigabyte to run.
static PLANES: Semaphore = Semaphore::const_new(4);
static STARTING: Semaphore = Semaphore::const_new(1);

fn with_plane(start_world: impl FnOnce() -> World, test: impl FnOnce(&World)) {
    let _plane = RUNTIME.block_on(PLANES.acquire());
    let starting = RUNTIME.block_on(STARTING.acquire());
    let world = start_world();
    drop(starting);
    test(&world);
}

fn with_setup(setup: Setup, test: impl FnOnce(&World)) {
    with_plane(|| World::start(setup), test);
}

fn with_world(values: Value, test: impl FnOnce(&World)) {
    with_setup(Setup { values, ..Setup::default() }, test);
}

/// Runs `change` under a stream of deletes of a held pod, and checks that none gets through.
#[track_caller]
fn lets_no_delete_through(app: &App, change: impl FnOnce()) {
    let pod = app.run(json!({"metadata": {"annotations": {HOLD: "", "gracedelete.io/deadline": "1h"}}}));
    let delete = || {
        pause(0.02);
        pod.delete_as_controller().code
    };
    let (codes, ()) = meanwhile(delete, change);
    assert_eq!(codes.iter().position(|code| *code != 403), None, "of {} deletes", codes.len());
}
