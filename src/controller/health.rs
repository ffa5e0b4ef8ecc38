//! Whether the leader can do its job. While it cannot, the webhook refuses nothing.
//!
//! What a policy denies in one namespace says nothing of the others, so it changes only what is done there.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::cluster::cache::Cache;

/// Trouble that is over sooner than this is not worth giving up protection for.
const PATIENCE: Duration = Duration::from_secs(3);
/// Failed passes are retried more often than this, so trouble that has not recurred is over.
const MEMORY: Duration = Duration::from_secs(12);
/// After this long without a working watch, another replica may have better luck.
const STALL: Duration = Duration::from_secs(60);
/// How long a namespace goes without dry runs after one has timed out there.
const NO_DRY_RUNS: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Working,
    /// A watch is not current. The last heartbeat is left to run out.
    CatchingUp,
    Failing,
    Stalled,
}

pub struct Health<'a> {
    cache: &'a Cache,
    last_current: Mutex<Instant>,
    /// The first and the latest of a run of calls that our credentials did not allow.
    unauthorized: Mutex<Option<(Instant, Instant)>>,
    dry_run_hung: Mutex<BTreeMap<String, Instant>>,
}

impl<'a> Health<'a> {
    pub fn new(cache: &'a Cache) -> Self {
        Self {
            cache,
            last_current: Mutex::new(Instant::now()),
            unauthorized: Mutex::default(),
            dry_run_hung: Mutex::default(),
        }
    }

    pub fn state(&self) -> State {
        let mut last_current = self.last_current.lock();
        if self.unauthorized.lock().is_some_and(|(first, last)| last - first >= PATIENCE && last.elapsed() < MEMORY) {
            State::Failing
        } else if self.cache.is_current() {
            *last_current = Instant::now();
            State::Working
        } else if last_current.elapsed() < STALL {
            State::CatchingUp
        } else {
            State::Stalled
        }
    }

    /// Lost RBAC hits every pod sooner or later, whatever else still succeeds.
    pub fn note_unauthorized(&self) {
        let (mut run, now) = (self.unauthorized.lock(), Instant::now());
        *run = Some((run.filter(|(_, last)| now - *last < MEMORY).map_or(now, |(first, _)| first), now));
    }

    pub fn note_dry_run_hung(&self, namespace: &str) {
        self.dry_run_hung.lock().insert(namespace.into(), Instant::now());
    }

    /// Each further one would keep the namespace's other pods waiting for as long.
    pub fn dry_runs_hang(&self, namespace: &str) -> bool {
        let mut hung = self.dry_run_hung.lock();
        hung.retain(|_, at| at.elapsed() < NO_DRY_RUNS);
        hung.contains_key(namespace)
    }
}
