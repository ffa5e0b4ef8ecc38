//! Barriers that show that gracedelete has caught up, so that a test cannot pass merely because it is slow.

use std::time::Instant;

use serde_json::json;

use super::{
    api::text,
    app::{App, TO_DELETE},
    poll_invariant, wait_until,
    world::World,
};

/// The first repair shows that earlier events were evaluated. The others give the resulting actions as many round
/// trips to the API server as a dry run and a write take.
const CANARY_REPAIR_COUNT: usize = 3;

/// The pod whose drift the controller repairs.
pub struct Canary {
    path: String,
    /// When the latest complete series of repairs began.
    last_start: Option<Instant>,
}

impl World {
    /// Waits until every open watch of every replica has been sent each object version that the tests have read or
    /// written. With `Setup::direct` no watch is visible, and it returns at once.
    #[track_caller]
    pub fn wait_for_watches(&self) {
        let versions = self.api.get_observed_versions();
        wait_until("the watches have caught up", || self.proxy.has_delivered(&versions));
    }

    /// Waits until the leader has processed all events so far, by having it repair the drift of a canary pod.
    #[track_caller]
    pub fn wait_for_controller(&self) {
        self.wait_for_watches();
        let call_time = Instant::now();
        // Without the lock, one caller could take the repair of another's earlier drift for its own.
        let mut canary = self.canary.lock();
        let Canary { path, last_start } =
            canary.get_or_insert_with(|| Canary { path: self.opted_in().run(json!({})).path, last_start: None });
        if *last_start > Some(call_time) {
            return;
        }
        let start = Instant::now();
        for _ in 0..CANARY_REPAIR_COUNT {
            self.api.patch(path, json!({"metadata": {"labels": {TO_DELETE: "true"}}}));
            wait_until("the controller repairs the canary pod", || {
                text(&self.api.get(path).ok()["metadata"]["labels"][TO_DELETE]).is_empty()
            });
        }
        *last_start = Some(start);
    }
}

impl App<'_> {
    /// Asserts `check` now, for `seconds` after the controller has caught up, and once it has caught up again.
    /// `seconds` must cover the timer of any rule that could break it.
    #[track_caller]
    pub fn assert_stays_true(&self, seconds: f64, description: &str, mut check: impl FnMut() -> bool) {
        assert!(check(), "not true at the start: {description}");
        self.world.wait_for_controller();
        poll_invariant(seconds, description, &mut check);
        self.world.wait_for_controller();
        assert!(check(), "not true once the controller had caught up: {description}");
    }
}
