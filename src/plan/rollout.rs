//! The time that gracedelete adds to a workload's rollout.

use super::{forecast::Forecast, input::ResourceKind, inventory::WorkloadGroup};
use crate::{config::duration, injection::protection::Protection, model::workload::Strategy};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RolloutCost {
    /// If no hold or sidecar has any work to wait for.
    pub seconds: i64,
    /// If every hold and sidecar waits until its deadline.
    pub max_seconds: i64,
    /// The figures are for one batch of a DaemonSet whose node count is unknown.
    pub is_per_batch: bool,
}

/// `next` is the forecast for the group's next pod.
pub fn compute_rollout_cost(group: &WorkloadGroup, next: &Forecast) -> RolloutCost {
    let (Some(template), Some(workload)) = (group.template, group.workload) else { return RolloutCost::default() };
    let (delay_seconds, max_delay_seconds) = match &next.protection {
        Some(Protection::Delay(delay)) => (delay.added_seconds, delay.added_seconds),
        Some(Protection::Sidecar(plan)) => (
            plan.drain_delay_seconds - plan.replaced_sleep_seconds,
            plan.deadline_seconds - plan.replaced_sleep_seconds,
        ),
        Some(Protection::None(_)) | None => (0, 0),
    };
    let hold_seconds = if next.list_holds().is_empty() { 0 } else { duration::seconds(next.pod_settings.deadline) };
    let mut is_per_batch = false;
    // How many shutdowns and how many holds the controller waits for, one after another.
    let (shutdown_count, hold_count) = match &workload.strategy {
        // A rolling update does not wait for terminating pods, but it ends only when its held pods are released.
        Strategy::RollingUpdate(_) => (0, 1),
        Strategy::Recreate => (1, 1),
        Strategy::StatefulSet(set) => {
            let updated_count = set.updates_from.map_or(0, |first| set.ordinals.end.saturating_sub(first));
            (updated_count, updated_count)
        }
        Strategy::InPlace => match template.daemon_batch_size.filter(|_| template.kind == ResourceKind::DaemonSet) {
            Some(batch_size) => {
                is_per_batch = template.node_count.is_none();
                let batch_count = template.node_count.map_or(1, |it| it.div_ceil(batch_size.rounded_up(it).max(1)));
                (batch_count, batch_count)
            }
            None => (0, 0),
        },
    };
    let multiply = |seconds: i64, count: u32| seconds.saturating_mul(count.into());
    RolloutCost {
        seconds: multiply(delay_seconds, shutdown_count),
        max_seconds: multiply(max_delay_seconds, shutdown_count).saturating_add(multiply(hold_seconds, hold_count)),
        is_per_batch,
    }
}
