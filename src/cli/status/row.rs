//! One row of `status`. Its fields are those of `-o json`.

use chrono::TimeDelta;
use serde::Serialize;

use crate::{
    cli::shorten_user,
    config::{
        duration,
        wait_for::{self, Work},
    },
    deletion::message::Waiting,
    model::{
        Time,
        budget::{self, EvictionRuling},
        keys,
        pod::{OwnerKind, Pod, PodPhase},
        record::{Client, DeletionRecord, Phase},
        snapshot::ClusterSnapshot,
    },
};

/// The length of the last column has no bound.
pub const HEADER: [&str; 7] = ["NAMESPACE", "NAME", "PHASE", "REQUEST", "BY", "LEFT", "WAITING FOR"];
/// The phase of a pod with no record that a budget keeps on a draining node.
const EVICTION_BLOCKED: &str = "EvictionBlocked";

#[derive(Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    namespace: String,
    name: String,
    phase: &'static str,
    /// Empty, as is `by`, for a pod with no record.
    request: Vec<&'static str>,
    by: String,
    /// When the wait began, if that is known.
    since: Option<Time>,
    waiting_for: Vec<String>,
    /// Why the eviction is refused.
    blocked: Option<String>,
    /// Until the wait ends at the latest, if it has a limit.
    seconds_left: Option<i64>,
}

impl Row {
    /// `None` if the pod waits for nothing. `snapshot` has the nodes and the budgets that the user may read.
    pub fn build(pod: &Pod, snapshot: &ClusterSnapshot, now: Time) -> Option<Self> {
        match (pod.terminating, pod.request(now)) {
            (Some(grace_end), record) => Self::build_terminating(pod, record, grace_end, now),
            (None, Some(record)) => Some(Self::build_requested(pod, record, snapshot, now)),
            (None, None) if pod.is_detached() && pod.is_active() => {
                let waiting_for = vec!["rejoining its ReplicaSet, or enough available pods to be deleted".into()];
                Some(Self { waiting_for, ..Self::new(pod, None, "Detached") })
            }
            (None, None) => Self::build_blocked(pod, snapshot),
        }
    }

    fn new(pod: &Pod, record: Option<&DeletionRecord>, phase: &'static str) -> Self {
        Self {
            namespace: pod.namespace().into(),
            name: pod.name.to_string(),
            phase,
            request: record.map(DeletionRecord::kinds).unwrap_or_default(),
            by: record.map(|record| record.by.clone()).unwrap_or_default(),
            since: record.map(|record| record.since),
            waiting_for: Vec::new(),
            blocked: None,
            seconds_left: None,
        }
    }

    fn build_requested(pod: &Pod, record: &DeletionRecord, snapshot: &ClusterSnapshot, now: Time) -> Self {
        let waiting = Waiting { pod, request: record, now };
        let mut waiting_for = waiting.list_awaited();
        let blocked = match &record.phase {
            Phase::AwaitingBudget { why, .. } => Some(why.clone()),
            // The API server enforces the budget in each phase, also after a release.
            _ if record.client == Some(Client::Evict) => {
                find_budget_refusal(pod, snapshot).inspect(|refusal| waiting_for.push(refusal.clone()))
            }
            _ => None,
        };
        // A released pod waits for its caller, who has no limit.
        let end = waiting.compute_latest_end().filter(|end| *end > now || !record.phase.is_released());
        let seconds_left = end.map(|end| duration::seconds(end - now));
        Self { waiting_for, blocked, seconds_left, ..Self::new(pod, Some(record), record.phase.name()) }
    }

    fn build_blocked(pod: &Pod, snapshot: &ClusterSnapshot) -> Option<Self> {
        let node = snapshot.nodes.get(&*pod.node).filter(|node| node.draining)?;
        let is_skipped_by_drains =
            pod.owner_kind() == Some(OwnerKind::DaemonSet) || pod.annotation(keys::MIRROR).is_some();
        let refusal = find_budget_refusal(pod, snapshot).filter(|_| !is_skipped_by_drains)?;
        let waiting_for = vec![format!("{refusal}; node {} is cordoned or tainted for a drain", node.name)];
        Some(Self { waiting_for, blocked: Some(refusal), ..Self::new(pod, None, EVICTION_BLOCKED) })
    }

    /// The sidecar waits for the seconds that were added to the grace period. The rest of it is the application's.
    fn build_terminating(pod: &Pod, record: Option<&DeletionRecord>, grace_end: Time, now: Time) -> Option<Self> {
        pod.spec.sidecar_path.as_ref().filter(|_| pod.phase == PodPhase::Running)?;
        let to_duration = |seconds: Option<i64>| TimeDelta::seconds(seconds.unwrap_or(0).clamp(0, i32::MAX.into()));
        let since = grace_end - to_duration(pod.spec.grace_seconds);
        let wait_end = grace_end.min(since + to_duration(pod.sleep_added()));
        let (waiting_for, end) = match pod.annotation(keys::WAIT_FOR).and_then(|text| wait_for::parse(text).ok()) {
            _ if now >= wait_end => (vec!["its containers to exit".into()], grace_end),
            Some(work) => (work.iter().map(Work::to_string).collect(), wait_end),
            None => (vec![format!("the work in its namespace's {}", keys::WAIT_FOR)], wait_end),
        };
        let seconds_left = Some(duration::seconds(end - now));
        Some(Self { since: Some(since), waiting_for, seconds_left, ..Self::new(pod, record, "Terminating") })
    }

    /// The row that a watch prints when the pod no longer waits.
    pub fn into_final(self, is_deleted: bool) -> Self {
        let phase = match self.phase {
            _ if is_deleted => "Deleted",
            EVICTION_BLOCKED => "Unblocked",
            _ => "PutBack",
        };
        Self { phase, waiting_for: Vec::new(), blocked: None, seconds_left: None, ..self }
    }

    /// Whether a watch prints it after `printed`. A countdown is printed each minute, and in the last one each 5 s.
    pub fn differs_from(&self, printed: &Self) -> bool {
        let round_up = |row: &Self| {
            row.seconds_left.map(|left| if left > 60 { (left + 59) / 60 * 60 } else { (left + 4) / 5 * 5 })
        };
        round_up(self) != round_up(printed) || *self != Self { seconds_left: self.seconds_left, ..printed.clone() }
    }

    /// The cells under [`HEADER`].
    pub fn format_cells(&self) -> [String; 7] {
        let left = self.seconds_left.map(|seconds| format!("{seconds}s")).unwrap_or_default();
        let (request, waiting_for) = (self.request.join(","), self.waiting_for.join(", "));
        [&self.namespace, &self.name, self.phase, &request, shorten_user(&self.by), &left, &waiting_for]
            .map(String::from)
    }
}

/// The API server applies budgets to running pods only.
fn find_budget_refusal(pod: &Pod, snapshot: &ClusterSnapshot) -> Option<String> {
    match budget::evaluate_eviction(&snapshot.namespace(pod.namespace()).list_budgets(pod), pod) {
        EvictionRuling::Refused(refusal) if pod.is_running() => Some(refusal),
        _ => None,
    }
}
