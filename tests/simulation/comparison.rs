//! Promise 0: compares each history with the same scenario without gracedelete.
//!
//! That baseline has a preStop sleep where the design gives a delay, and is plain Kubernetes elsewhere. A history that
//! does more harm fails, unless it is one of the exceptions that `exceptions.rs` shows.

use gracedelete::config::settings::ReplaceFirst;

use crate::{
    budget::compute_desired_healthy,
    callers::KARPENTER_MAX_BACKOFF,
    history::{History, run_baseline, run_product},
    kubelet::expects_delay,
    scenario::{Action, Lock, Ms, NEVER, Retry, Scenario},
    traffic::Harm,
};

/// The calls that gracedelete adds shift every later event by up to this much.
const TOLERANCE: Ms = 300;

#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
pub enum Comparison {
    Better,
    Equal,
    /// Worse, but no worse than the baseline in which the requested pods are deleted as late as with gracedelete.
    WorseByLaterEvent,
    /// The same, where the baseline's budget never allows an eviction that a replacement made room for.
    WorseByUnblockedEviction,
    /// The same, where one app's replacement made room in a shared budget that another app's eviction took.
    WorseBySharedBudget,
    /// A replacement kept crashing on the lock of a pod that a hold or a fault kept running.
    WorseByCrashBackoff,
    /// A pod without a delay dropped requests as it was deleted, and was a replacement whose request had expired.
    WorseByUnusedReplacement,
}

#[derive(Debug, PartialEq)]
pub struct Report {
    pub product: History,
    pub baseline: History,
    pub comparison: Comparison,
}

/// The error is the first broken promise.
pub fn check_scenario(scenario: &Scenario, is_tracing: bool) -> Result<Report, String> {
    let mut product = run_product(scenario, is_tracing)?;
    let baseline = run_baseline(scenario, None, is_tracing).map_err(|error| format!("baseline: {error}"))?;
    if let Some(outcome) = compare_drains(scenario, &product, &baseline)? {
        product.outcomes.insert(outcome);
    }
    let comparison = if is_worse(&product, &baseline) {
        find_exception(scenario, &product, &baseline, is_tracing)
            .ok_or_else(|| format!("promise 0: more harm: {:?} against {:?}", product.harm, baseline.harm))?
    } else if is_worse(&baseline, &product) {
        Comparison::Better
    } else {
        Comparison::Equal
    };
    Ok(Report { product, baseline, comparison })
}

/// Checks an explicit scenario. Its trace is printed, which the test harness shows if the test fails.
#[track_caller]
pub fn assert_promises_kept(scenario: &Scenario) -> Report {
    check_scenario(scenario, true).unwrap()
}

fn is_worse(history: &History, reference: &History) -> bool {
    history.harm.iter().zip(&reference.harm).any(|(harm, reference)| exceeds(harm, reference))
}

fn exceeds(harm: &Harm, reference: &Harm) -> bool {
    harm.dropped > reference.dropped + TOLERANCE
        || harm.downtime > reference.downtime + TOLERANCE
        || harm.max_unready_count > reference.max_unready_count
}

fn find_exception(scenario: &Scenario, product: &History, baseline: &History, is_tracing: bool) -> Option<Comparison> {
    let replay = run_baseline(scenario, Some(&product.requested_deletions), is_tracing).ok();
    if is_tracing {
        println!("Harm of the replay: {:?}", replay.as_ref().map(|replay| &replay.harm));
    }
    if replay.is_some_and(|replay| !is_worse(product, &replay)) {
        if product.is_only_reordered() && scenario.fault.is_none() && !product.outcomes.contains("forged record") {
            return Some(Comparison::Equal);
        }
        let is_unblocked = product
            .requested_deletions
            .iter()
            .any(|(&(app, pod), at)| *at != NEVER && baseline.deletion_times[app].get(pod as usize) == Some(&NEVER));
        if is_unblocked && scenario.budget.is_some() {
            return Some(Comparison::WorseByUnblockedEviction);
        }
        if scenario.steps.len() > 1 || scenario.obstacle.is_some() {
            return Some(Comparison::WorseByLaterEvent);
        }
        if scenario.has_shared_budget() && product.outcomes.contains("detached") {
            return Some(Comparison::WorseBySharedBudget);
        }
    }
    let mut apps = scenario.apps.iter().zip(&product.harm).zip(&baseline.harm);
    if apps.all(|((app, harm), reference)| app.lock == Some(Lock::Crashes) || !exceeds(harm, reference))
        && product.outcomes.contains("detached")
        && (scenario.has_holds() || scenario.fault.is_some())
    {
        return Some(Comparison::WorseByCrashBackoff);
    }
    let only_drops_without_delay = scenario.apps.iter().enumerate().all(|(app, template)| {
        let (harm, reference) = (product.harm[app], baseline.harm[app]);
        let dropped = if expects_delay(template, scenario.drain_by) { harm.dropped } else { 0 };
        !exceeds(&Harm { dropped, ..harm }, &reference)
    });
    (only_drops_without_delay && product.outcomes.contains("rejoined")).then_some(Comparison::WorseByUnusedReplacement)
}

impl History {
    /// Whether gracedelete recorded no request, so that its latency can only have reordered simultaneous ones.
    fn is_only_reordered(&self) -> bool {
        !self.outcomes.contains("Requested")
    }

    /// When the last initial pod on the first `node_count` nodes was deleted.
    pub fn compute_drain_end(&self, scenario: &Scenario, node_count: u32) -> Ms {
        let apps = scenario.apps.iter().zip(&self.deletion_times).filter(|(app, _)| app.is_in_budget());
        let times = apps.flat_map(|(app, times)| {
            (0..app.replicas).filter(|pod| pod % app.node_count < node_count).map(|pod| times[pod as usize])
        });
        times.max().unwrap_or(0)
    }
}

/// A drain that waits only for its budget ends no more than one retry later than in the baseline.
fn compare_drains(scenario: &Scenario, product: &History, baseline: &History) -> Result<Option<&'static str>, String> {
    let (Some(Action::Drain { caller, node_count }), Some(limit)) =
        (scenario.steps.first().map(|step| step.action), scenario.budget)
    else {
        return Ok(None);
    };
    let replicas = scenario.apps.iter().filter(|app| app.is_in_budget()).map(|app| app.replicas);
    let expected_count = replicas.clone().sum::<u32>();
    let headroom = expected_count.saturating_sub(compute_desired_healthy(limit, expected_count));
    // Otherwise an eviction may wait for a hold, or for a replacement so that the last Ready pod is not lost.
    let waits_only_for_budget = replicas.min().is_some_and(|replicas| headroom < replicas)
        && !scenario.has_holds()
        && scenario.replace_first != ReplaceFirst::Always
        && !scenario.has_action(|action| matches!(action, Action::Scale(_) | Action::DeleteOwner { .. }))
        && scenario.steps.iter().filter(|step| step.action.get_caller().is_some()).count() == 1;
    if !waits_only_for_budget || scenario.fault.is_some() {
        return Ok(None);
    }
    let [end, baseline_end] = [product, baseline].map(|history| history.compute_drain_end(scenario, node_count));
    // A pod that turns Ready a few milliseconds later can miss a retry.
    let max_excess =
        TOLERANCE + if let Retry::Interval(interval) = caller.retry { interval } else { KARPENTER_MAX_BACKOFF };
    match end - baseline_end {
        excess if excess > TOLERANCE && product.is_only_reordered() => Ok(None),
        excess if excess > max_excess => Err(format!("promise 0: slower drain: {end} ms against {baseline_end} ms")),
        excess if excess > TOLERANCE => Ok(Some("drain slower by one retry")),
        excess if excess < -TOLERANCE => Ok(Some("faster drain")),
        _ => Ok(Some("equally fast drain")),
    }
}
