//! A throwaway real control plane on loopback, with gracedelete installed as the chart renders it.
//!
//! The tests, the demo and the benchmark share it. It plays the scheduler, the kubelets and the
//! Service, and everything else is Kubernetes' own.
#![allow(dead_code, reason = "each user of the harness needs a different part")]

pub mod api;
pub mod app;
pub mod barrier;
pub mod chart;
pub mod drain;
pub mod https;
pub mod kubelet;
pub mod metrics;
pub mod plane;
pub mod pod;
pub mod policy;
pub mod process;
pub mod proxy;
pub mod replica;
pub mod tools;
pub mod world;

use std::{
    sync::LazyLock,
    time::{Duration, Instant},
};

/// Runs the harness's servers and watches, so that tests can be plain blocking code.
pub static RUNTIME: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| tokio::runtime::Runtime::new().unwrap());

/// Long enough for a busy machine. No test depends on being fast.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(90);

/// Polls until `check` is true, and returns how long that took.
#[track_caller]
pub fn wait_until(description: &str, mut check: impl FnMut() -> bool) -> Duration {
    let start = Instant::now();
    while !check() {
        assert!(start.elapsed() < WAIT_TIMEOUT, "timed out after {WAIT_TIMEOUT:?} waiting until: {description}");
        pause(0.05);
    }
    start.elapsed()
}

/// Asserts `check` repeatedly for `seconds`. Where a controller runs, use [`app::App::assert_stays_true`].
#[track_caller]
pub fn poll_invariant(seconds: f64, description: &str, mut check: impl FnMut() -> bool) {
    let start = Instant::now();
    while start.elapsed().as_secs_f64() < seconds {
        assert!(check(), "stopped being true after {:?}: {description}", start.elapsed());
        pause(0.2);
    }
}

pub fn pause(seconds: f64) {
    std::thread::sleep(Duration::from_secs_f64(seconds));
}

/// Runs `each` on every item, each in a thread of its own.
pub fn at_once<T: Sync, R: Send>(items: &[T], each: impl Fn(&T) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.iter().map(|item| scope.spawn(|| each(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Runs `main` while `background` is called again and again, and returns the results of both.
pub fn meanwhile<B: Send, M>(mut background: impl FnMut() -> B + Send, main: impl FnOnce() -> M) -> (Vec<B>, M) {
    let (running, done) = std::sync::mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let thread = scope.spawn(move || {
            let mut results = vec![background()];
            while done.try_recv() == Err(std::sync::mpsc::TryRecvError::Empty) {
                results.push(background());
            }
            results
        });
        // Moved in here, so that a panic in `main` ends the background too.
        let running = running;
        let result = main();
        drop(running);
        (thread.join().unwrap(), result)
    })
}
