//! The promises, checked against the model's state and never by gracedelete's own rules.
//!
//! 0. No harm. `comparison.rs` has the comparison with a sleep and with plain Kubernetes.
//! 1. gracedelete deletes only a pod that is surplus to its owner, and starts no replacement without a request.
//! 2. No eviction gets past a budget that would have refused it.
//! 3. Every request ends: the pod is deleted, or it is restored.
//! 4. A broken gracedelete keeps no pod from being deleted, and a fault in one namespace affects no other.

use gracedelete::{
    config::settings::ReplaceFirst,
    deletion::{
        caller::Verb,
        patch::{PodPatch, PodWrite},
        verdict::{Reason, SideEffect, Verdict},
    },
    model::{
        keys,
        pod::{OwnerKind, Pod, Record},
        record::{Client, DeletionRecord},
        workload::ordinal,
    },
};

use crate::{
    api_server::{Call, LATENCY, MAX_ROUND_TRIP, Reply},
    app::{App, Instance, OwnerState, ReplicaSet, count_items},
    callers::is_disruption_blocked,
    cluster::Cluster,
    patch::apply_write,
    scenario::{
        Action, Caller, DEADLINE, Fault, Kind, Lock, MAX_SKEW, MAX_WATCH_LAG, Ms, NEVER, Obstacle, Retry, SECOND,
        Scenario, Template, USER, is_authorized_client,
    },
};

/// How old the state that a decision rests on may be: a watch lags, and a read is reused for a second.
const MAX_STALENESS: Ms = MAX_WATCH_LAG + SECOND + 200;
/// Two clocks may be skewed in opposite directions, and stored times are truncated to seconds.
const CLOCK_TOLERANCE: Ms = 2 * MAX_SKEW + SECOND;
/// The longest back-off of a denied write.
const MAX_DENIAL_BACKOFF: Ms = 60 * SECOND;
/// Holds and a replacement one after another, and the retry that follows them.
const DELETE_TIMEOUT: Ms = 2 * DEADLINE + 50 * SECOND;
/// Every other pod of the budget may be evicted first.
const EVICTION_TIMEOUT: Ms = 900 * SECOND;
/// How long a delete is kept open.
const MAX_CALL_DURATION: Ms = 25 * SECOND;
/// More writes than this to one pod within `WRITE_WINDOW` are a loop.
const MAX_WRITES_PER_WINDOW: u32 = 25;
const WRITE_WINDOW: Ms = 5 * SECOND;

/// What has been true of a pod. Each `_until` field is `NEVER` while its condition holds.
pub struct PodFacts {
    /// Its owner would have deleted it.
    surplus_until: Ms,
    /// Its budget was satisfied without it and without the pods that have `to-delete`.
    evictable_until: Ms,
    ready_until: Ms,
    sibling_ready_until: Ms,
    /// The first review that could have recorded a request for it.
    first_review_at: Option<Ms>,
    /// When a review last failed open for a valid cause.
    failed_open_at: Ms,
    is_requested_by_karpenter: bool,
    write_window: (Ms, u32),
    /// When a hold could first take effect: it was added, or the container started.
    pub held_at: Ms,
    pub opted_out_at: Ms,
    pub has_forged_record: bool,
}

impl Default for PodFacts {
    fn default() -> Self {
        Self {
            surplus_until: -NEVER,
            evictable_until: -NEVER,
            ready_until: -NEVER,
            sibling_ready_until: -NEVER,
            first_review_at: None,
            failed_open_at: -NEVER,
            is_requested_by_karpenter: false,
            write_window: (-NEVER, 0),
            held_at: -NEVER,
            opted_out_at: NEVER,
            has_forged_record: false,
        }
    }
}

/// Records the first violation, as "promise N: message: details".
macro_rules! require {
    ($cluster:expr, $promise:literal, $condition:expr, $message:expr, $pod:expr) => {
        let is_kept: bool = $condition;
        if !is_kept && $cluster.violation.is_none() {
            $cluster.violation = Some(format!("promise {}: {}: {} at {} ms", $promise, $message, $pod, $cluster.now));
        }
    };
}

/// How long after the last input and the last reply the cluster must have converged.
pub fn get_convergence_timeout(scenario: &Scenario) -> Ms {
    // Where no request could be recorded, the garbage collector's back-off decides.
    if scenario.fault.is_some() { 1100 * SECOND } else { 600 * SECOND }
}

fn get_record(pod: &Pod) -> Option<&DeletionRecord> {
    if let Record::Request(record) = &pod.record { Some(record) } else { None }
}

impl App {
    /// Whether the pod's owner would delete it now.
    fn is_surplus(&self, it: &Instance, now: Ms) -> bool {
        let Template { kind, replicas, max_unavailable, min_ready, .. } = self.template;
        let siblings = self.list_active_pods().filter(|other| other.number != it.number);
        let is_outdated = it.revision != self.revision;
        match (kind, self.replica_sets.iter().find(|set| it.is_controlled_by(&set.id))) {
            (Kind::ForeignPod { .. }, _) => false,
            _ if self.state != OwnerState::Present => true,
            (Kind::StatefulSet { is_parallel }, _) => {
                let own = ordinal(&it.pod.name).unwrap();
                let mut higher = siblings.filter(|other| ordinal(&other.pod.name) > Some(own));
                if own >= replicas {
                    return is_parallel || higher.next().is_none();
                }
                let updated = higher.filter(|other| other.revision == self.revision && other.pod.is_ready());
                is_outdated && count_items(updated) >= replicas - own - 1
            }
            (_, Some(set)) => count_items(siblings.filter(|other| other.is_controlled_by(&set.id))) >= set.replicas,
            (Kind::Recreate, None) if is_outdated => true,
            (_, None) => {
                let min_available = replicas.saturating_sub(max_unavailable).max(replicas.min((!is_outdated).into()));
                count_items(siblings.filter(|other| other.is_available(min_ready, now + MAX_SKEW))) >= min_available
            }
        }
    }

    /// A pod or the workload, and how it differs from its final state.
    fn find_divergence(&self, now: Ms) -> Option<(&str, &'static str)> {
        let find_for_pod = |it: &Instance| {
            let annotations = [keys::DELETE_TIMESTAMP, keys::DETACHED, keys::HIDDEN, keys::DO_NOT_DISRUPT];
            let is_marked = annotations.iter().any(|key| it.pod.annotation(key).is_some());
            match () {
                () if it.pod.record != Record::None => Some("a record remains"),
                () if it.is_detached() && !self.template.is_foreign() => Some("a pod stays detached"),
                () if is_marked || it.pod.is_spare() || it.pod.label(keys::TO_DELETE).is_some() => {
                    Some("a mark remains")
                }
                () if !it.pod.is_ready() || !it.is_serving(now) => Some("a pod stays unready"),
                () => (it.revision != self.revision).then_some("a pod keeps an old revision"),
            }
        };
        let replicas = self.get_desired_replicas();
        let is_scaled = |set: &ReplicaSet| count_items(self.list_pods_of(&set.id)) == set.replicas;
        let has_replicas =
            count_items(self.pods.iter()) == replicas && (replicas == 0 || self.replica_sets.iter().all(is_scaled));
        let pod = self.pods.iter().find_map(|it| Some((&*it.pod.name, find_for_pod(it)?)));
        pod.or((!has_replicas).then_some((self.name, "the pod count stays wrong")))
    }
}

impl Cluster<'_> {
    /// Updates the traffic logs and the pods' facts. It is called after every change.
    pub fn observe_apps(&mut self) {
        let now = self.now;
        self.apps.iter_mut().for_each(|app| app.log_traffic(now));
        if self.get_installation().is_none() {
            return;
        }
        let is_working = |it: &Instance| it.pod.is_ready() && it.pod.label(keys::TO_DELETE).is_none();
        let has_headroom = self.get_desired_healthy().is_none_or(|count| self.count_covered_pods(is_working) > count);
        for app in self.apps.iter_mut().filter(|app| now > 0 || count_items(app.pods.iter()) == app.template.replicas) {
            let ready_count = count_items(app.pods.iter().filter(|it| it.pod.is_ready()));
            for index in 0..app.pods.len() {
                let is_surplus = app.is_surplus(&app.pods[index], now);
                let Instance { pod, facts, .. } = &mut app.pods[index];
                let conditions = [
                    (&mut facts.surplus_until, is_surplus),
                    (&mut facts.evictable_until, has_headroom || !pod.is_ready() || !app.template.is_in_budget()),
                    (&mut facts.ready_until, pod.is_ready()),
                    (&mut facts.sibling_ready_until, ready_count > pod.is_ready().into()),
                ];
                for (until, is_true) in conditions {
                    *until = if is_true { NEVER } else { now.min(*until) };
                }
            }
        }
    }

    fn get_recent_fault(&self, app: usize, duration: Ms) -> Option<Fault> {
        self.scenario.get_fault_during(app, self.now - duration..self.now + 1)
    }

    fn is_opted_out(&self, app: usize, it: &Instance) -> bool {
        self.is_namespace_opted_out(app) || it.facts.opted_out_at <= self.now
    }

    /// Whether the leader, as it writes, may count on a sibling. Its watch lags, but it knows its own decisions.
    fn has_staying_sibling(&self, app: usize, it: &Instance) -> bool {
        let [.., [lag, _]] = self.scenario.watch_lags;
        self.apps[app].pods.iter().filter(|other| other.number != it.number).any(|other| {
            let is_released = get_record(&other.pod).is_some_and(|record| record.phase.is_released());
            other.facts.ready_until >= self.now - lag - MAX_ROUND_TRIP - LATENCY
                && (!is_released || other.facts.has_forged_record)
        })
    }

    /// Whether a sibling is Ready, as far as the leader and after it a webhook can know.
    fn has_ready_sibling(&self, it: &Instance) -> bool {
        let [first, second, leader] = self.scenario.watch_lags.map(|[pod_lag, _]| pod_lag);
        it.facts.sibling_ready_until >= self.now - leader - first.max(second) - MAX_ROUND_TRIP
    }

    /// Whether a user's request must wait for a replacement, if this is the last Ready pod.
    fn needs_replacement(&self, app: usize, it: &Instance) -> bool {
        let is_managed = it.pod.is_protected() && !self.is_opted_out(app, it);
        let (scenario, app) = (self.scenario, &self.apps[app]);
        let can_be_replaced = app.template.can_surge()
            && app.template.lock != Some(Lock::Crashes)
            && scenario.replace_first != ReplaceFirst::Never
            && scenario.obstacle.as_ref().is_none_or(|(obstacle, _)| *obstacle == Obstacle::BadImage);
        let is_serving = app.template.has_service && it.pod.is_ready() && it.unready_until < 0;
        let is_needed = app.get_desired_replicas() > 0 && it.revision == app.revision;
        let is_in_time = it.facts.first_review_at.is_some_and(|at| self.now < at + MAX_CALL_DURATION - CLOCK_TOLERANCE);
        let is_intact = scenario.fault.is_none() && !it.facts.has_forged_record;
        // Until the watch has caught up, a budget still seems to keep the last pod, and the pod to be surplus.
        let changed_at = it.facts.surplus_until.max(scenario.budget.map_or(-NEVER, |_| app.scaled_down_at));
        let is_known = changed_at < self.now - MAX_WATCH_LAG - MAX_ROUND_TRIP;
        // Under a shared budget, another app's rollout makes room for the last pod's eviction, as it does in the baseline.
        let is_independent = !scenario.has_shared_budget() || scenario.steps.len() == 1;
        is_independent
            && is_managed
            && can_be_replaced
            && is_serving
            && is_needed
            && is_in_time
            && is_intact
            && is_known
    }

    pub fn check_delay(&mut self, app: usize, pod: &Pod, expected_delay: Ms) {
        let sleep = pod.spec.containers[0].pre_stop.as_ref().and_then(|hook| hook.get_leading_sleep());
        let delay = sleep.map_or(0, |sleep| sleep.seconds * SECOND);
        let is_expected = delay == expected_delay || self.apps[app].template.is_foreign();
        require!(self, 0, is_expected, "a new pod's delay differs from the design's", pod.name);
        self.record_outcome(if delay > 0 { "created with a delay" } else { "created without a delay" });
    }

    pub fn check_write(&mut self, app: usize, index: usize, write: &PodWrite) {
        let window = &mut self.apps[app].pods[index].facts.write_window;
        *window = if self.now < window.0 + WRITE_WINDOW { (window.0, window.1 + 1) } else { (self.now, 1) };
        let (template, it) = (self.apps[app].template, &self.apps[app].pods[index]);
        trace!(self, "write to {}: {}", it.pod.name, describe_write(write));
        require!(self, 0, it.facts.write_window.1 <= MAX_WRITES_PER_WINDOW, "a pod is written in a loop", it.pod.name);
        let only_labels = [true, false].map(|it| PodWrite::Status(PodPatch::from_protected_label(it))).contains(write);
        let may_write = !template.is_foreign() || only_labels && it.pod.label(keys::ENABLED).is_none();
        require!(self, 1, may_write, "a foreign pod is written", it.pod.name);
        let outcome = match write {
            PodWrite::Detach { .. } => self.check_detach(app, index, write),
            PodWrite::Rejoin(_) => "rejoined",
            PodWrite::Status(patch) | PodWrite::Metadata(patch) => match &patch.record {
                Some(Some(record)) => self.check_record(app, index, record),
                Some(None) => "restored",
                None if only_labels && it.pod.is_protected() => "unlabelled",
                None if only_labels => "labelled",
                None => return,
            },
        };
        self.record_outcome(outcome);
    }

    fn check_detach(&mut self, app: usize, index: usize, write: &PodWrite) -> &'static str {
        let (workload, it) = (&self.apps[app], &self.apps[app].pods[index]);
        let is_requested = it.facts.first_review_at.is_some() || it.facts.has_forged_record;
        require!(self, 1, is_requested, "a replacement starts without a request", it.pod.name);
        let could_surge = self.scenario.apps[app].can_surge()
            && (workload.template.can_surge() || workload.strategy_changed_at >= self.now - MAX_STALENESS);
        require!(self, 0, could_surge, "a second copy of a pod starts that must not have one", it.pod.name);

        // The last Ready pod gets its replacement even while a released pod waits for its caller's next retry.
        let is_surge = get_record(&it.pod).is_some_and(|record| record.phase.queued_since().is_some());
        let is_counted = |it: &&Instance| is_surge || get_record(&it.pod).is_none_or(|it| !it.phase.is_released());
        let detached_count = count_items(workload.list_active_pods().filter(|it| it.is_detached()).filter(is_counted));
        let is_limited = self.scenario.replace_first != ReplaceFirst::Always
            && !self.scenario.has_holds()
            && !self.scenario.has_action(|action| matches!(action, Action::ForgeRecord { .. }));
        let is_within_limit = !is_limited || detached_count < workload.template.max_surge;
        require!(self, 0, is_within_limit, "more pods are detached than maxSurge", it.pod.name);

        let mut detached = it.pod.clone();
        apply_write(write, &mut detached, it.pod.created);
        let is_only_drain = matches!(self.scenario.steps[..], [_]) && it.facts.is_requested_by_karpenter;
        let is_consolidating = self.nodes.iter().any(|node| *node.name == *it.pod.node && node.consolidating);
        let is_visible = is_only_drain && is_consolidating && !is_disruption_blocked(&detached, self.now);
        let is_known = self.scenario.watch_lags[2][1] == 0;
        require!(self, 0, !(is_visible && is_known), "Karpenter plans a node for a detached pod", it.pod.name);
        if detached_count > 0 && is_limited { "detached in parallel" } else { "detached" }
    }

    fn check_record(&mut self, app: usize, index: usize, record: &DeletionRecord) -> &'static str {
        let it = &self.apps[app].pods[index];
        let is_transition = get_record(&it.pod).is_none_or(|stored| stored.phase.name() != record.phase.name());
        let is_eviction = record.client == Some(Client::Evict);
        if is_transition && !record.by_owner && !it.facts.has_forged_record {
            // Under a budget, the API server itself keeps the last pod from an eviction.
            let is_last = record.phase.is_released()
                && !(is_eviction && self.budget.is_some())
                && !self.has_staying_sibling(app, it);
            require!(
                self,
                0,
                !(is_last && self.needs_replacement(app, it)),
                "the last Ready pod is released",
                it.pod.name
            );
            let is_told = record.phase.is_draining() && is_eviction && it.pod.label(keys::TO_DELETE).is_none();
            let is_allowed = it.facts.evictable_until.max(it.facts.surplus_until) >= self.now - MAX_STALENESS;
            require!(self, 2, !is_told || is_allowed, "more pods have to-delete than the budget allows", it.pod.name);
        }
        record.skip_cause.filter(|_| !it.facts.has_forged_record).map_or(record.phase.name(), Into::into)
    }

    pub fn check_own_delete(&mut self, app: usize, index: usize) {
        self.observe_apps();
        let (it, state) = (&self.apps[app].pods[index], self.apps[app].state);
        trace!(self, "gracedelete deletes {}", it.pod.name);
        let is_surplus = it.facts.surplus_until >= self.now - MAX_STALENESS;
        require!(self, 1, is_surplus, "gracedelete deletes a pod that its owner needs", it.pod.name);
        let outcome = match it.pod.owner_kind() {
            _ if state != OwnerState::Present => "deleted for a deleted owner",
            Some(OwnerKind::ReplicaSet) => "deleted for its ReplicaSet",
            Some(OwnerKind::StatefulSet) => "deleted for its StatefulSet",
            _ if self.is_opted_out(app, it) => "deleted for its Deployment after an opt-out",
            _ => "deleted for its Deployment",
        };
        self.requested_pods.insert((app, it.number));
        self.check_hold(app, index);
        self.record_outcome(outcome);
    }

    pub fn check_own_eviction(&mut self, app: usize, index: usize) {
        let it = &self.apps[app].pods[index];
        trace!(self, "gracedelete evicts {}", it.pod.name);
        let is_requested = it.facts.is_requested_by_karpenter;
        require!(self, 1, is_requested, "gracedelete evicts a pod that Karpenter has not requested", it.pod.name);
        self.check_hold(app, index);
        self.record_outcome("evicted for Karpenter");
    }

    /// A call that arrived at `start`, when `requested_uid` had the name, is about to delete the pod.
    pub fn check_removal(&mut self, call: &Call, index: usize, requested_uid: &str, start: Ms) {
        if self.get_installation().is_none() {
            return;
        }
        let it = &self.apps[call.app].pods[index];
        let is_successor = *it.pod.uid != *requested_uid;
        // See `eviction_without_uid_hits_the_successor_while_reads_hang`.
        let is_unidentified = call.verb == Verb::Evict && self.last_failed_call_at >= start;
        require!(self, 1, !is_successor || is_unidentified, "a call deletes its pod's successor", call.name);
        let is_last =
            is_authorized_client(call.user) && self.needs_replacement(call.app, it) && !self.has_ready_sibling(it);
        require!(self, 0, !is_last, "the last Ready pod is deleted before its replacement is Ready", call.name);
        let outcome = match call.verb {
            _ if is_successor => "evicted a successor",
            Verb::Evict => "evicted",
            _ if call.user == USER => "deleted by a user",
            _ => "deleted by its controller",
        };
        // An eviction's review carries no pod, and the API server does not repeat it after a write.
        if call.verb != Verb::Evict || it.facts.held_at < self.now - MAX_WATCH_LAG - MAX_ROUND_TRIP {
            self.check_hold(call.app, index);
        }
        self.record_outcome(outcome);
    }

    /// A hold lasts until the deadline, unless the pod's own review failed open.
    fn check_hold(&mut self, app: usize, index: usize) {
        let it @ Instance { pod, facts, .. } = &self.apps[app].pods[index];
        let is_held = !pod.spec.holds.is_empty() && pod.is_running() && !pod.crashed && pod.is_protected();
        // A user who can forge a record can also remove a hold's annotation.
        if !is_held || facts.has_forged_record || self.is_opted_out(app, it) && !it.is_detached() {
            return;
        }
        let has_failed_open =
            self.get_recent_fault(app, 0) == Some(Fault::NoWebhook) || facts.failed_open_at == self.now;
        let is_expired = facts.first_review_at.is_some_and(|at| self.now >= at + DEADLINE - CLOCK_TOLERANCE);
        require!(self, "of holds", is_expired || has_failed_open, "a held pod is deleted", pod.name);
        if is_expired {
            self.record_outcome("hold expired");
        }
    }

    pub fn record_request(&mut self, app: usize, index: usize, caller: Caller) {
        let it = &mut self.apps[app].pods[index];
        it.facts.is_requested_by_karpenter |= caller.retry == Retry::Karpenter;
        if is_authorized_client(caller.user) {
            self.requested_pods.insert((app, it.number));
        }
    }

    pub fn record_review(&mut self, call: &Call) {
        let app = &mut self.apps[call.app];
        if let Some(index) = app.find_pod(&call.name) {
            app.pods[index].facts.first_review_at.get_or_insert(self.now);
        }
    }

    /// `verdict` is `None` for a review that exceeded the webhook's timeout.
    pub fn check_verdict(&mut self, call: &Call, start: Ms, verdict: Option<&Verdict>) {
        require!(self, 4, verdict.is_some(), "a review times out", call.name);
        let Some(verdict) = verdict else { return };
        let is_refused = verdict.refusal.is_some();
        trace!(self, "review of {}: {:?}, refused: {is_refused}", call.name, verdict.reason);
        let index = self.apps[call.app].find_pod(&call.name);
        let is_forged = index.is_some_and(|index| self.apps[call.app].pods[index].facts.has_forged_record);
        // Each way of failing open has its own causes, and a fault in another namespace is none of them.
        let has_cause = match verdict.reason {
            Reason::NoController => Some(
                self.is_heartbeat_expired(start)
                    || self.get_recent_fault(call.app, 15 * SECOND) == Some(Fault::NoPermissions),
            ),
            Reason::InternalError => Some(match self.scenario.get_fault_during(call.app, start..self.now + 1) {
                Some(Fault::FlakyCalls | Fault::ReadsHang | Fault::WritesHang) => self.last_failed_call_at >= start,
                fault => matches!(fault, Some(Fault::NoPermissions | Fault::WritesDenied)),
            }),
            Reason::Overdue => Some(
                is_forged
                    || self.get_recent_fault(call.app, MAX_DENIAL_BACKOFF).is_some_and(|it| it != Fault::NoWebhook),
            ),
            _ => None,
        };
        require!(self, 4, has_cause != Some(false), format!("{:?} without a cause", verdict.reason), call.name);
        require!(self, 4, !(is_refused && self.is_heartbeat_expired(start)), "a refusal without a leader", call.name);
        self.record_outcome(verdict.reason.into());
        if verdict.side_effect == SideEffect::Throttled {
            self.record_outcome("throttled");
        }
        if let Some(it) = index.map(|index| &mut self.apps[call.app].pods[index]) {
            it.facts.failed_open_at = has_cause.map_or(it.facts.failed_open_at, |_| self.now);
            if is_refused && call.user.starts_with("system:") {
                self.requested_pods.insert((call.app, it.number));
            }
        }
    }

    /// Checks the reply to a call that was sent at `start`, by a caller whose first attempt was at `first_attempt_at`.
    pub fn check_reply(&mut self, call: &Call, first_attempt_at: Ms, start: Ms, reply: Reply) {
        self.last_reply_at = self.now;
        let (scenario, input_end) = (self.scenario, self.scenario.compute_input_end());
        // A forged record can restart the request's timers, or cancel it.
        let is_forged =
            self.apps[call.app].pods.iter().any(|it| it.pod.name == call.name && it.facts.has_forged_record);
        if !is_authorized_client(call.user)
            || matches!(reply, Reply::Success | Reply::NotFound)
            || is_forged && start < input_end + SECOND
        {
            return;
        }
        require!(self, 3, reply != Reply::Timeout, "a call ends in a 504", call.name);
        let deadline = match call.verb {
            Verb::Evict => first_attempt_at.max(input_end) + EVICTION_TIMEOUT,
            _ => first_attempt_at + DELETE_TIMEOUT,
        };
        require!(self, 3, start < deadline, format!("{:?} is refused past its timeout", call.verb), call.name);
        let may_refuse = call.verb == Verb::Evict
            || scenario.has_holds()
            || scenario.apps[call.app].is_held
            || scenario.replace_first == ReplaceFirst::Always;
        require!(self, 0, may_refuse, "a delete fails under default settings", call.name);
    }

    pub fn find_divergence(&self) -> Option<(&str, &'static str)> {
        let find_mislabelled = |(index, app): (usize, &'_ App)| {
            let is_mislabelled = |it: &&Instance| it.pod.is_protected() && self.is_opted_out(index, it);
            app.pods.iter().find(is_mislabelled).map(|_| (app.name, "the protected label remains after an opt-out"))
        };
        let divergence = self.apps.iter().find_map(|app| app.find_divergence(self.now));
        divergence.or_else(|| self.apps.iter().enumerate().find_map(find_mislabelled))
    }

    pub fn report_divergence(&mut self) {
        let (name, message) = self.find_divergence().unwrap_or(("a caller", "a request stays open"));
        let name = name.to_owned();
        require!(self, 3, false, message, name);
    }

    /// A user who may not delete a pod cannot get it replaced either.
    pub fn check_initial_pods(&mut self) {
        let is_authorized = self.scenario.has_action(Action::authorizes_deletion);
        for (app, template) in self.apps.iter().zip(&self.scenario.apps) {
            let are_kept = app.deletion_times[..template.replicas as usize].iter().all(|at| *at == NEVER);
            require!(self, 1, is_authorized || are_kept, "a pod is deleted without an authorized request", app.name);
        }
    }
}

fn describe_write(write: &PodWrite) -> String {
    let description = match write {
        PodWrite::Status(patch) => {
            let record = patch.record.as_ref().map(|record| {
                record.as_ref().map(|record| (&record.phase, record.client, record.by_owner, record.skip_cause))
            });
            format!("{record:?} {:?} {:?}", patch.labels, patch.annotations)
        }
        PodWrite::Detach { may_rejoin, annotations, .. } => format!("detach, may_rejoin: {may_rejoin} {annotations:?}"),
        _ => format!("{write:?}"),
    };
    description.replace("2027-01-15T08:", "").replace(keys::PREFIX, "")
}
