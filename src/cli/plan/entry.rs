//! One workload of a plan. Its fields are those of `-o json`.

use serde::Serialize;

use super::{
    Flags,
    glossary::{self, Term},
    risk_message::{RiskEntry, describe_blocking_budgets},
};
use crate::{
    cli::count,
    config::wait_for::Work,
    deletion::caller::Verb,
    injection::protection::Protection,
    model::keys,
    plan::{
        forecast::{Forecast, PlanContext, Wait},
        inventory::WorkloadGroup,
        node_drain::{
            BlockCause, DownCause, DrainDuration, DrainForecast, Outcome, ReplacementObstacle, forecast_drain,
        },
        risk::list_risks,
        rollout::compute_rollout_cost,
    },
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub namespace: String,
    pub kind: &'static str,
    pub name: String,
    pub pods: usize,
    pub replicas: Option<u32>,
    pub opted_in: bool,
    /// It stays excluded even if its namespace opts in.
    pub excluded: bool,
    pub gets: Shutdown,
    /// What it gets besides the delayed shutdown.
    pub gains: Vec<Item>,
    pub rollout: Rollout,
    delete_waits_for: Vec<Item>,
    eviction_waits_for: Vec<Item>,
    pub risks: Vec<RiskEntry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drain: Option<Drain>,
}

/// An ID for programs, and a message for people.
#[derive(Serialize)]
pub struct Item {
    pub id: &'static str,
    pub message: String,
    /// The glossary's entry for the message.
    #[serde(skip)]
    pub term: Option<Term>,
}

/// How a new pod shuts down.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Shutdown {
    #[serde(flatten)]
    pub summary: Item,
    /// The delay, unless the pod's own hooks already provide it.
    sleep_seconds: Option<i64>,
    wait_for: Vec<String>,
    grace_period_seconds: i64,
    no_delay_reason: Option<String>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Seconds {
    pub seconds: i64,
    pub max_seconds: i64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Rollout {
    #[serde(flatten)]
    pub added: Seconds,
    pub per_batch: bool,
}

#[derive(Serialize)]
pub struct Drain {
    /// On the node.
    pub pods: usize,
    #[serde(flatten)]
    pub summary: Item,
    #[serde(flatten)]
    pub duration: Option<Seconds>,
    #[serde(skip)]
    outcome: Outcome,
}

impl Entry {
    /// `None` if a node is given and the workload has no pod on it.
    pub fn build(group: &WorkloadGroup, context: PlanContext, flags: &Flags) -> Option<Self> {
        let drain = match &flags.node {
            Some(node_name) => Some(forecast_drain(node_name, group, context)?),
            None => None,
        };
        let next = Forecast::for_next_pod(group, context)?;
        let cost = compute_rollout_cost(group, &next);
        let list_waits = |verb| next.list_waits(verb).iter().map(describe_wait).collect();
        let mut risks = list_risks(group, &next, context);
        risks.retain(|risk| !flags.ignored_risks.iter().any(|id| id.eq_ignore_ascii_case(risk.into())));
        Some(Self {
            namespace: group.namespace.to_string(),
            kind: group.get_kind_name(),
            name: group.name.into(),
            pods: group.pods.len(),
            replicas: group.get_desired_pod_count(),
            opted_in: next.is_opted_in(context),
            excluded: next.protection.is_none(),
            gets: describe_shutdown(&next),
            gains: list_gains(&next),
            rollout: Rollout {
                added: Seconds { seconds: cost.seconds, max_seconds: cost.max_seconds },
                per_batch: cost.is_per_batch,
            },
            delete_waits_for: list_waits(Verb::Delete),
            eviction_waits_for: list_waits(Verb::Evict),
            risks: risks.iter().map(|risk| RiskEntry::build(risk, group, &next, context.now)).collect(),
            drain: drain.map(|DrainForecast { pod_count, outcome, duration }| Drain {
                pods: pod_count,
                summary: describe_outcome(&outcome),
                duration: duration.map(|DrainDuration { seconds, max_seconds }| Seconds { seconds, max_seconds }),
                outcome,
            }),
        })
    }

    pub fn get_outcome(&self) -> Option<&Outcome> {
        self.drain.as_ref().map(|drain| &drain.outcome)
    }

    pub fn is_at_risk(&self) -> bool {
        !self.risks.is_empty()
            || matches!(self.get_outcome(), Some(Outcome::Blocked { .. } | Outcome::Down(_) | Outcome::Interrupted))
    }
}

/// A drain evicts all pods concurrently, so it takes as long as its slowest workload. `None` if one blocks it.
pub fn compute_drain_seconds(entries: &[Entry]) -> Option<Seconds> {
    entries.iter().try_fold(Seconds { seconds: 0, max_seconds: 0 }, |longest, entry| {
        let Seconds { seconds, max_seconds } = entry.drain.as_ref()?.duration?;
        Some(Seconds { seconds: seconds.max(longest.seconds), max_seconds: max_seconds.max(longest.max_seconds) })
    })
}

impl std::fmt::Display for Seconds {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.max_seconds > self.seconds {
            true => write!(formatter, "{}-{}s", self.seconds, self.max_seconds),
            false => write!(formatter, "{}s", self.seconds),
        }
    }
}

impl Item {
    /// The message is the term, followed by `value` if there is one.
    fn from_term(id: &'static str, term: Term, value: Option<String>) -> Self {
        let message = value.map_or_else(|| term.text.into(), |value| format!("{} {value}", term.text));
        Self { id, message, term: Some(term) }
    }
}

fn describe_shutdown(next: &Forecast) -> Shutdown {
    let (mut sleep_seconds, mut wait_for, mut no_delay_reason) = (None, Vec::new(), None);
    let summary = match &next.protection {
        None => Item::from_term("excluded", glossary::EXCLUDED, None),
        Some(Protection::Sidecar(plan)) => {
            wait_for = plan.work.iter().map(Work::to_string).collect();
            let range = Seconds { seconds: plan.drain_delay_seconds, max_seconds: plan.deadline_seconds };
            Item::from_term("sidecar", glossary::SIDECAR, Some(range.to_string()))
        }
        Some(Protection::Delay(delay)) if delay.added_seconds == 0 => {
            Item::from_term("own-sleep", glossary::OWN_SLEEP, None)
        }
        Some(Protection::Delay(delay)) => {
            sleep_seconds = Some(delay.seconds);
            Item::from_term("delay", glossary::DELAY, Some(format!("{}s", delay.seconds)))
        }
        Some(Protection::None(reason)) => {
            no_delay_reason = Some(reason.to_string());
            Item::from_term("none", glossary::get_no_delay_term(reason), None)
        }
    };
    Shutdown { summary, sleep_seconds, wait_for, grace_period_seconds: next.grace_seconds, no_delay_reason }
}

fn list_gains(next: &Forecast) -> Vec<Item> {
    let gets_probe = next.pod_settings.add_startup_probe && !next.list_missing_probes().is_empty();
    let is_replaced_first = next.list_waits(Verb::Delete).contains(&Wait::Replacement);
    let (surge_count, holds) = (next.count_surge_replacements(), next.list_holds());
    let gains = [
        gets_probe.then(|| Item::from_term("startup-probe", glossary::STARTUP_PROBE, None)),
        is_replaced_first.then(|| Item::from_term("replace-first", glossary::REPLACE_FIRST, None)),
        (surge_count > 0).then(|| Item::from_term("drain-surge", glossary::DRAIN_SURGE, Some(surge_count.to_string()))),
        (!holds.is_empty()).then(|| describe_holds(holds)),
    ];
    gains.into_iter().flatten().collect()
}

fn describe_holds(holds: &[String]) -> Item {
    let message = match holds {
        [hold] => format!("hold {}", hold.strip_prefix(keys::HOLD_PREFIX).unwrap_or(hold)),
        _ => count(holds.len(), "hold"),
    };
    Item { id: "hold", message, term: Some(glossary::HOLD) }
}

fn describe_wait(wait: &Wait) -> Item {
    match wait {
        Wait::Replacement => Item { id: "replacement", message: "replacement".into(), term: None },
        Wait::Budget => Item { id: "budget", message: "budget, indefinitely".into(), term: None },
        Wait::Holds(holds) => describe_holds(holds),
    }
}

fn describe_outcome(outcome: &Outcome) -> Item {
    let describe_obstacle = |obstacle: &ReplacementObstacle| match obstacle {
        ReplacementObstacle::Pinned => "no other schedulable node matches its template",
        ReplacementObstacle::CreateFailed => "its controller cannot create pods",
    };
    let (term, message) = match outcome {
        Outcome::Blocked { budgets, cause } => {
            let names = budgets.join(", ");
            let message = match cause {
                BlockCause::NoHeadroom => describe_blocking_budgets(budgets),
                BlockCause::Unhealthy => format!("budget {names} allows no eviction until more pods are Ready"),
                BlockCause::NoReplacement(obstacle) => {
                    format!("budget {names} needs a replacement, but {}", describe_obstacle(obstacle))
                }
            };
            (glossary::BLOCKS, message)
        }
        Outcome::Down(cause) => {
            let message = match cause {
                DownCause::NoReplacement(obstacle) => describe_obstacle(obstacle).into(),
                DownCause::NoOwner => "no controller recreates the pod, and kubectl drain needs --force".into(),
                DownCause::SlowStartup { startup_seconds, timeout_seconds } => {
                    format!(
                        "a replacement takes {startup_seconds}s to start, and the wait ends after {timeout_seconds}s"
                    )
                }
                DownCause::Restart => "its last Ready pod stops before a new one starts".into(),
            };
            (glossary::DOWN, message)
        }
        Outcome::Interrupted => (glossary::CUT_SHORT, "it has no hold, so the eviction passes at once".into()),
        Outcome::Held => (glossary::WAITS, "until its holds are removed, or until the deadline".into()),
        Outcome::ReplacedFirst => (glossary::WAITS, "it serves until a replacement is available".into()),
        Outcome::Batched { batch_size, surge_count: 0 } => {
            (glossary::WAITS, format!("its budget allows {} at a time", count(*batch_size as usize, "eviction")))
        }
        Outcome::Batched { surge_count, .. } => {
            let replacements = count(*surge_count as usize, "extra replacement");
            (glossary::WAITS, format!("for its budget, with up to {replacements} starting at a time"))
        }
        Outcome::Moved { ready_elsewhere_count: 0 } => (glossary::MOVES, "none of its pods is Ready".into()),
        Outcome::Moved { ready_elsewhere_count } => {
            (glossary::MOVES, format!("{} on other nodes", count(*ready_elsewhere_count, "Ready pod")))
        }
        Outcome::Ignored => (glossary::STAYS, "the drain does not evict it".into()),
    };
    Item { id: term.text, message, term: Some(term) }
}
