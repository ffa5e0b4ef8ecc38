//! The results of the API calls that earlier reconciles of one pod asked for. They live in the leader's memory.

use chrono::TimeDelta;

use super::context::RequeueTimer;
use crate::model::{Time, record::SkipCause, workload::Workload};

const DRY_RUN_TTL: TimeDelta = TimeDelta::seconds(5);
const OWNER_TTL: TimeDelta = TimeDelta::seconds(1);
const MIN_BACKOFF: TimeDelta = TimeDelta::seconds(3);
const MAX_BACKOFF: TimeDelta = TimeDelta::minutes(1);

/// The API server's answer to a dry run of the caller's request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DryRunResult {
    Accepted,
    OverBudget,
    /// Another webhook answered the eviction with 429 and this message.
    Deferred(String),
    /// Another admission policy denied the request with this message.
    Denied(String),
}

#[derive(Debug, Default)]
pub struct ApiResults {
    pub dry_run: Option<(Time, DryRunResult)>,
    /// The inner `None` is an owner that is gone.
    pub owner: Option<(Time, Option<Workload>)>,
    pub surplus_since: Option<Time>,
    /// A denied detach or delete, until it is in the record.
    pub denial: Option<SkipCause>,
    pub status_backoff: Backoff,
    pub annotation_backoff: Backoff,
    pub rejoin_backoff: Backoff,
    pub eviction_backoff: Backoff,
}

impl ApiResults {
    pub fn get_dry_run(&self, timer: &RequeueTimer) -> Option<&DryRunResult> {
        self.dry_run.as_ref().filter(|(time, _)| !timer.has_reached(*time + DRY_RUN_TTL)).map(|(_, result)| result)
    }

    pub fn get_owner(&self, timer: &RequeueTimer) -> Option<Option<&Workload>> {
        self.owner.as_ref().filter(|(time, _)| !timer.has_reached(*time + OWNER_TTL)).map(|(_, owner)| owner.as_ref())
    }
}

/// Delays the retry of a call that was denied, for as long as it has been denied so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backoff {
    first_and_last_denial: Option<(Time, Time)>,
}

impl Backoff {
    pub fn record_denial(&mut self, now: Time) {
        self.first_and_last_denial = Some((self.first_and_last_denial.map_or(now, |(first, _)| first), now));
    }

    pub fn allows_call(&self, timer: &RequeueTimer) -> bool {
        self.first_and_last_denial
            .is_none_or(|(first, last)| timer.has_reached(last + (last - first).clamp(MIN_BACKOFF, MAX_BACKOFF)))
    }
}
