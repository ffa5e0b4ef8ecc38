//! Collects history entries, and merges them into the ConfigMap at most once per `interval`.
//!
//! A merge skips entries that are stored already, and its write is conditional. So any replica can safely repeat one.

use std::{
    cell::{Cell, RefCell},
    collections::{HashSet, VecDeque},
};

use anyhow::{Context, Result};
use chrono::TimeDelta;

use super::{publisher::Publisher, requests::Report};
use crate::{
    cluster::{Cluster, Error, NAME, api::Api, history::StoredHistory},
    model::history::{DecodeError, Entry, History, MAX_ENTRY_COUNT},
};

/// Far longer than a change of leader takes.
const DEFERRED_REPORT_TTL: TimeDelta = TimeDelta::minutes(10);
/// All replicas may shut down at once, and then their writes conflict.
const MAX_FLUSH_ATTEMPTS: usize = 4;

enum Pending {
    Published(Entry),
    /// It is published only if it turns out to be missing from the stored history.
    Deferred(Report),
}

impl Pending {
    fn get_entry(&self) -> Option<&Entry> {
        match self {
            Self::Published(entry) => Some(entry),
            Self::Deferred(report) => report.entry.as_ref(),
        }
    }
}

pub struct HistoryWriter<'a> {
    cluster: &'a Cluster,
    namespace: &'a str,
    interval: TimeDelta,
    publisher: &'a Publisher<'a>,
    is_leader: &'a Cell<bool>,
    pending: RefCell<VecDeque<Pending>>,
}

impl<'a> HistoryWriter<'a> {
    pub fn new(
        cluster: &'a Cluster,
        namespace: &'a str,
        interval: TimeDelta,
        publisher: &'a Publisher<'a>,
        is_leader: &'a Cell<bool>,
    ) -> Self {
        Self { cluster, namespace, interval, publisher, is_leader, pending: RefCell::default() }
    }

    /// Takes the report of a change that has just happened.
    pub fn submit_report(&self, report: Report) {
        if !self.is_leader.get() {
            return self.defer_report(report);
        }
        self.publisher.publish_report(&report);
        report.entry.into_iter().for_each(|entry| self.push_pending(Pending::Published(entry)));
    }

    /// Takes a report that a leader may have published already.
    pub fn defer_report(&self, report: Report) {
        if report.entry.is_some() {
            self.push_pending(Pending::Deferred(report));
        }
    }

    fn push_pending(&self, item: Pending) {
        let mut pending = self.pending.borrow_mut();
        if pending.len() >= MAX_ENTRY_COUNT {
            pending.pop_front();
        }
        pending.push_back(item);
    }

    /// Runs until it is dropped.
    pub async fn run(&self) {
        let mut is_failing = false;
        loop {
            tokio::time::sleep(self.interval.to_std().unwrap_or_default()).await;
            if !self.is_leader.get() {
                let oldest = self.cluster.now() - DEFERRED_REPORT_TTL;
                self.pending.borrow_mut().retain(|item| !matches!(item, Pending::Deferred(it) if it.time < oldest));
                continue;
            }
            let error = self.write_pending(self.interval).await.err().filter(|error| !is_conflict(error));
            if let Some(error) = error.as_ref().filter(|_| !is_failing) {
                tracing::warn!(error = format!("{error:#}"), "cannot write the history; retrying each interval");
            }
            is_failing = error.is_some();
        }
    }

    /// The last write before a shutdown, which is not throttled. A follower makes it too, as the leader may be down.
    pub async fn flush(&self) {
        for attempt in 1..=MAX_FLUSH_ATTEMPTS {
            match self.write_pending(TimeDelta::zero()).await {
                Ok(()) => return,
                Err(error) if is_conflict(&error) && attempt < MAX_FLUSH_ATTEMPTS => {}
                Err(error) => return tracing::warn!(error = format!("{error:#}"), "cannot flush the history"),
            }
        }
    }

    /// Leaves the entries pending if any replica has written within `min_interval`.
    async fn write_pending(&self, min_interval: TimeDelta) -> Result<()> {
        if self.pending.borrow().is_empty() {
            return Ok(());
        }
        let stored = self.cluster.read_history(self.namespace).await?;
        let stored = stored.with_context(|| format!("ConfigMap {NAME} is missing; `helm upgrade` creates it"))?;
        let mut history = match History::decode(&stored.text) {
            Err(error @ DecodeError::Malformed(_)) => {
                tracing::warn!("replacing the stored history, as {error}");
                History::default()
            }
            decoded => decoded?,
        };
        let now = self.cluster.now();
        if history.written_at.is_some_and(|written_at| (now - written_at).abs() < min_interval) {
            return Ok(());
        }
        // Entries can arrive during the write, and those must stay pending.
        let (merged_ids, mut added_ids) = {
            let pending = self.pending.borrow();
            let entries = pending.iter().filter_map(Pending::get_entry);
            (entries.clone().map(|entry| entry.id.clone()).collect::<HashSet<_>>(), history.merge_entries(entries))
        };
        if !added_ids.is_empty() {
            history.written_at = Some(now);
            self.cluster.write_history(self.namespace, &StoredHistory { text: history.encode(), ..stored }).await?;
        }
        self.pending.borrow_mut().retain(|item| {
            let Some(entry) = item.get_entry().filter(|entry| merged_ids.contains(&entry.id)) else { return true };
            if let (true, Pending::Deferred(report)) = (added_ids.remove(&entry.id) && self.is_leader.get(), item) {
                self.publisher.publish_report(report);
            }
            false
        });
        Ok(())
    }
}

fn is_conflict(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(Error::is_conflict)
}
