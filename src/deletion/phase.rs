//! The phase that a requested pod belongs in. It is computed from the start each time, so a released pod waits again
//! if its replacement dies or it gets a new hold.

use chrono::TimeDelta;

use super::{
    api_results::{ApiResults, DryRunResult},
    caller::Verb,
    context::ReconcileContext,
    expiry::{self, Requester},
    holds, karpenter, rejoin,
    replacement::{self, Requirement},
    surge,
};
use crate::{
    config::{opt_in, settings::ReplaceFirst},
    model::{
        Time,
        budget::{self, EvictionRuling},
        record::{Client, DeletionRecord, Phase, Replacement, SkipCause, Startup, clip},
        snapshot::Sibling,
    },
};

/// A ReplicaSet needs this long to see the deletion cost of a held pod, and to pick an idle one instead.
const RERANK_DELAY: TimeDelta = TimeDelta::seconds(3);
/// A replacement that is Ready sooner than this is not worth a write that names it.
const REPLACEMENT_REPORT_DELAY: TimeDelta = TimeDelta::seconds(1);
/// How often an abandoned replacement is tried again while the budget refuses.
const REPLACEMENT_RETRY_INTERVAL: TimeDelta = TimeDelta::minutes(1);

#[derive(Debug, PartialEq, Eq)]
pub enum Transition {
    Enter(Phase),
    /// Validating webhooks run concurrently, so another may have denied the request that we recorded. The pod enters
    /// `next` only after a dry run has ruled that out.
    DryRun {
        verb: Verb,
        next: Phase,
    },
    SkipReplacement(SkipCause),
    RetryReplacement,
    /// Ends the request, so that the pod rejoins its ReplicaSet. A retry of the eviction starts a new one.
    Restore,
}

pub fn compute_next_phase(
    context: &ReconcileContext,
    record: &DeletionRecord,
    requester: Requester,
    results: &ApiResults,
) -> Transition {
    let verb = if requester == Requester::Client(Client::Evict) { Verb::Evict } else { Verb::Delete };
    let phases = Phases { context, record, results, verb, now: context.timer.now() };
    let wait = match requester {
        Requester::UnconfirmedOwner => Some(Transition::Enter(Phase::Requested)),
        Requester::Owner => phases.await_rerank().or_else(|| phases.await_holds()),
        Requester::Client(Client::Delete { .. }) => phases.await_replacement().or_else(|| phases.await_holds()),
        Requester::Client(Client::Evict) => {
            phases.await_replacement().or_else(|| phases.await_budget()).or_else(|| phases.await_holds())
        }
    };
    wait.unwrap_or_else(|| phases.release())
}

/// Each `await_` function returns `None` if the pod has nothing to wait for in its phase.
struct Phases<'a> {
    context: &'a ReconcileContext<'a>,
    record: &'a DeletionRecord,
    results: &'a ApiResults,
    verb: Verb,
    now: Time,
}

impl Phases<'_> {
    /// `Requested`: a ReplicaSet that picked a held pod gets a moment to pick an idle sibling instead.
    fn await_rerank(&self) -> Option<Transition> {
        let ReconcileContext { pod, namespace, timer, .. } = *self.context;
        let is_idle = |other: Sibling| other.is_staying() && other.pod.spec.holds.is_empty();
        let must_wait = self.record.phase == Phase::Requested
            && self.is_held()
            && !pod.is_detached()
            && namespace
                .find_replica_set(pod)
                .is_some_and(|set| namespace.list_siblings(pod, set, self.now).any(is_idle))
            && !timer.has_reached(self.record.since + RERANK_DELAY);
        must_wait.then_some(Transition::Enter(Phase::Requested))
    }

    /// `AwaitingReplacement`: until the workload can do without the pod, or has made room in its budget.
    fn await_replacement(&self) -> Option<Transition> {
        let ReconcileContext { pod, namespace, pod_settings, timer, .. } = *self.context;
        let requirement = replacement::find_requirement(pod, self.verb, pod_settings, namespace);
        match requirement {
            _ if !pod.is_ready() => None,
            Some(requirement) if requirement.is_met(pod, namespace, timer) => None,
            Some(requirement) if !requirement.is_for_budget => self.await_available_replacement(requirement),
            Some(_) => self.await_surge(requirement),
            None if self.verb == Verb::Evict && self.has_surge_ended() => Some(Transition::Restore),
            None if self.verb == Verb::Evict && !self.record.phase.is_draining() => {
                self.find_budget_refusal().and_then(|_| self.await_surge(None))
            }
            None => None,
        }
    }

    /// Whether the pod was detached for a drain that has been given up, or whose `maxSurge` a rollout now needs.
    fn has_surge_ended(&self) -> bool {
        let ReconcileContext { pod, namespace, pod_settings, .. } = *self.context;
        pod.former_owner().and(rejoin::find_target(pod, namespace)).is_some()
            && !self.record.was_held
            && surge::find_candidate(pod, pod_settings, namespace).is_some_and(|it| it.count_slots(self.context) == 0)
    }

    /// The pod would otherwise leave its workload short, so it waits up to a deadline.
    fn await_available_replacement(&self, requirement: Requirement) -> Option<Transition> {
        if self.record.skip_cause.is_some() {
            return None;
        }
        let replacement = replacement::find_replacement(self.context, requirement.workload);
        let startup = replacement.as_ref().map(|replacement| &replacement.startup);
        let (until, cause) = replacement::compute_timeout(self.context, self.record, requirement.workload, startup);
        let timeout = self.context.timer.has_reached(until).then_some(cause);
        Some(match timeout.or_else(|| replacement::find_failure(self.context, startup)) {
            Some(cause) => Transition::SkipReplacement(cause),
            None => self.start_replacement(Some(until), replacement),
        })
    }

    /// The budget refuses until a replacement is Ready, so the wait has no deadline.
    fn await_surge(&self, requirement: Option<Requirement>) -> Option<Transition> {
        let ReconcileContext { pod, namespace, pod_settings, timer, .. } = *self.context;
        let candidate = surge::find_candidate(pod, pod_settings, namespace)?;
        let is_being_retried = || expiry::is_being_retried(self.context, self.record);
        if self.record.skip_cause.is_some() {
            let is_due = self.record.phase.since().is_some_and(|it| timer.has_reached(it + REPLACEMENT_RETRY_INTERVAL));
            return (is_due && is_being_retried()).then_some(Transition::RetryReplacement);
        }
        // A ReplicaSet backs off after a failed create, and the deletion of a detached pod would not wake it.
        if let Some(cause) = replacement::find_failure(self.context, None) {
            return Some(Transition::SkipReplacement(cause));
        }
        let may_start = || {
            let is_exhausted = requirement.is_some() || candidate.budget.allowed <= 0 && !candidate.budget.stale;
            let is_unlimited = pod_settings.replace_first == ReplaceFirst::Always;
            is_unlimited || is_exhausted && is_being_retried() && candidate.has_free_slot(self.context)
        };
        if pod.is_detached() || self.record.phase.is_awaiting_replacement() || may_start() {
            // In a parallel surge no new pod belongs to one old pod, and naming each would rewrite every record.
            let is_worth_naming = |it: &Replacement| {
                requirement.is_some() || matches!(it.startup, Startup::Unschedulable(_) | Startup::Failing(_))
            };
            let replacement = replacement::find_replacement(self.context, candidate.workload);
            Some(self.start_replacement(None, replacement.filter(is_worth_naming)))
        } else {
            requirement.map(|_| self.enter_awaiting_budget(&candidate.budget.describe_refusal()))
        }
    }

    fn start_replacement(&self, until: Option<Time>, replacement: Option<Replacement>) -> Transition {
        let ReconcileContext { pod, namespace, timer, .. } = *self.context;
        // The scheduler's message changes with every node that joins or is cordoned, so the first one is kept.
        let is_unschedulable = |it: &Replacement| {
            let startup = namespace.pods.get(&*it.name).and_then(|pod| pod.startup_failure.as_deref());
            matches!((&it.startup, startup), (Startup::Unschedulable(_), Some(Startup::Unschedulable(_))))
        };
        let replacement = match &self.record.phase {
            Phase::AwaitingReplacement { replacement: Some(stored), .. }
                if is_unschedulable(stored) && replacement.as_ref().is_some_and(is_unschedulable) =>
            {
                Some(stored.clone())
            }
            _ => replacement,
        };
        let since = match self.record.phase {
            Phase::AwaitingReplacement { since, until: stored, .. } if stored.is_some() == until.is_some() => since,
            _ => self.now,
        };
        let has_started = pod.is_detached() || self.record.phase.is_awaiting_replacement();
        let is_worth_a_write =
            |it: &Replacement| it.startup != Startup::Starting || timer.has_reached(since + REPLACEMENT_REPORT_DELAY);
        let next = Phase::AwaitingReplacement { since, until, replacement: replacement.filter(is_worth_a_write) };
        // The replacement is what will make room in the budget.
        if has_started || self.results.get_dry_run(timer) == Some(&DryRunResult::OverBudget) {
            Transition::Enter(next)
        } else {
            self.enter_after_dry_run(next)
        }
    }

    /// `AwaitingBudget`: until the eviction could pass. A pod whose holders have been told does not go back to it.
    fn await_budget(&self) -> Option<Transition> {
        let ReconcileContext { pod, namespace, pod_settings, .. } = *self.context;
        // The webhook refuses such a pod until it is released, and after that the API server enforces the budget.
        let awaits_release = || replacement::find_requirement(pod, Verb::Evict, pod_settings, namespace).is_some();
        let is_told = self.record.phase.is_draining() || self.record.phase.is_released() && self.record.was_held;
        if is_told || !self.is_held() && awaits_release() {
            return None;
        }
        self.find_budget_refusal().map(|why| self.enter_awaiting_budget(&why))
    }

    /// Why the pod's budget has no room for it.
    fn find_budget_refusal(&self) -> Option<String> {
        let ReconcileContext { pod, namespace, .. } = *self.context;
        let budget = match budget::evaluate_eviction(&namespace.list_budgets(pod), pod) {
            EvictionRuling::Free => return None,
            EvictionRuling::Refused(why) => return Some(why),
            EvictionRuling::Disrupts(budget) => budget,
        };
        let has_no_room = if self.is_held() {
            // Otherwise all the held replicas on a node would stop work together.
            let count_covered = |predicate: fn(&Sibling) -> bool| {
                let others = namespace.list_other_pods(pod, self.now);
                others.filter(|it| predicate(it) && budget.covers(&it.pod.labels)).count() as i64
            };
            // The budget's status can lag an eviction that the pods already show, if all of them are cached.
            count_covered(|it| it.pod.is_active() && it.is_in(Phase::is_leaving)) >= budget.allowed.into()
                || opt_in::needs_all_pods(namespace)
                    && count_covered(|it| it.is_staying() && it.pod.is_ready()) < budget.desired.into()
        } else {
            // The next retry passes in any phase. A release would cost each waiting pod two writes per eviction.
            self.record.phase.queued_since().is_some()
                && !karpenter::is_hidden(pod)
                && expiry::is_being_retried(self.context, self.record)
        };
        has_no_room.then(|| budget.describe_refusal())
    }

    fn enter_awaiting_budget(&self, why: &str) -> Transition {
        let since = if let Phase::AwaitingBudget { since, .. } = self.record.phase { since } else { self.now };
        Transition::Enter(Phase::AwaitingBudget { since, why: clip(why).into() })
    }

    /// `Draining`: until the pod's holds are lifted, or its deadline.
    fn await_holds(&self) -> Option<Transition> {
        let ReconcileContext { pod, namespace, timer, .. } = *self.context;
        if !self.is_held() || timer.has_reached(self.record.compute_deadline(self.now)) {
            return None;
        }
        // The budget's watch can lag the eviction of the pod that was draining before this one.
        let needs_dry_run = self.verb == Verb::Evict
            && !self.record.phase.is_leaving()
            && self.record.skip_cause != Some(SkipCause::RemovalDenied)
            && !namespace.list_budgets(pod).is_empty();
        Some(match self.record.phase {
            Phase::Draining { since } => Transition::Enter(Phase::Draining { since }),
            _ if needs_dry_run => self.enter_after_dry_run(Phase::Draining { since: self.now }),
            _ => Transition::Enter(Phase::Draining { since: self.now }),
        })
    }

    /// `Released`: until the caller's next request.
    fn release(&self) -> Transition {
        let since = if let Phase::Released { since } = self.record.phase { since } else { self.now };
        Transition::Enter(Phase::Released { since })
    }

    fn enter_after_dry_run(&self, next: Phase) -> Transition {
        match self.results.get_dry_run(self.context.timer) {
            None => Transition::DryRun { verb: self.verb, next },
            Some(DryRunResult::Accepted) => Transition::Enter(next),
            Some(DryRunResult::OverBudget) => self.enter_awaiting_budget("its budget allows no disruption now"),
            Some(DryRunResult::Deferred(why)) => self.enter_awaiting_budget(why),
            Some(DryRunResult::Denied(_)) => Transition::SkipReplacement(SkipCause::RemovalDenied),
        }
    }

    fn is_held(&self) -> bool {
        holds::is_held(self.context.pod, Some(self.record), self.now)
    }
}
