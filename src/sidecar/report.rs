//! The sidecar's termination message, which the controller reads from the pod's status.

use std::fmt;

/// How a wait ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
pub enum WaitOutcome {
    Completed,
    DeadlineExceeded,
    /// SIGTERM arrived while work remained, as under `kubectl delete --grace-period` or a node's shutdown.
    GracePeriodExpired,
}

const COMPLETED_SUFFIX: &str = ", waited for";
/// The sidecar's clock starts later than the kubelet's grace period, and both are truncated to seconds.
const GRACE_PERIOD_TOLERANCE_SECONDS: u64 = 2;

/// Formatted as `DeadlineExceeded after 75s: WORK` or `Completed after 20s, waited for: WORK`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WaitReport {
    pub outcome: WaitOutcome,
    pub elapsed_seconds: u64,
    /// What the last check that found pending work reported.
    pub pending_work: Option<String>,
}

impl WaitReport {
    /// Returns `None` for any other text, such as a container runtime's error.
    pub fn parse(message: &str) -> Option<Self> {
        let (summary, pending_work) = message.split_once(": ").unzip();
        let (outcome, elapsed) = summary.unwrap_or(message).split_once(" after ")?;
        Some(Self {
            outcome: outcome.parse().ok()?,
            elapsed_seconds: elapsed.trim_end_matches(COMPLETED_SUFFIX).strip_suffix('s')?.parse().ok()?,
            pending_work: pending_work.map(str::to_owned),
        })
    }

    /// Corrects `outcome` with the pod's `deletionGracePeriodSeconds`, which the sidecar cannot know. A container
    /// that exits at the end of that period closes its ports, which the sidecar takes for the end of its work.
    pub fn get_actual_outcome(&self, deletion_grace_seconds: u32) -> WaitOutcome {
        let has_reached_end = (1..=self.elapsed_seconds.saturating_add(GRACE_PERIOD_TOLERANCE_SECONDS))
            .contains(&deletion_grace_seconds.into());
        match self.outcome {
            WaitOutcome::Completed if has_reached_end && self.pending_work.is_some() => WaitOutcome::GracePeriodExpired,
            outcome => outcome,
        }
    }
}

impl fmt::Display for WaitReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} after {}s", self.outcome, self.elapsed_seconds)?;
        let suffix = if self.outcome == WaitOutcome::Completed { COMPLETED_SUFFIX } else { "" };
        self.pending_work.iter().try_for_each(|work| write!(f, "{suffix}: {work}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn report_round_trips_through_its_text() {
        for (outcome, pending_work) in [
            (WaitOutcome::Completed, None),
            (WaitOutcome::Completed, Some("jobs is 1 on :9090".to_owned())),
            (WaitOutcome::DeadlineExceeded, Some("cannot check connections: timed out after 10s".to_owned())),
            (WaitOutcome::GracePeriodExpired, Some("1 connection open on :80".to_owned())),
        ] {
            let report = WaitReport { outcome, elapsed_seconds: 75, pending_work };
            assert_eq!(WaitReport::parse(&report.to_string()), Some(report));
        }
    }

    #[test]
    fn work_that_ends_with_the_grace_period_was_cut_by_it() {
        for (message, deletion_grace_seconds, expected) in [
            ("Completed after 9s, waited for: jobs is 1 on :9090", 10, WaitOutcome::GracePeriodExpired),
            ("Completed after 9s, waited for: jobs is 1 on :9090", 105, WaitOutcome::Completed),
            ("Completed after 9s, waited for: jobs is 1 on :9090", 0, WaitOutcome::Completed),
            ("Completed after 15s", 10, WaitOutcome::Completed),
            ("DeadlineExceeded after 75s: jobs is 1 on :9090", 76, WaitOutcome::DeadlineExceeded),
        ] {
            assert_eq!(WaitReport::parse(message).unwrap().get_actual_outcome(deletion_grace_seconds), expected);
        }
    }

    #[test]
    fn other_termination_messages_are_not_reports() {
        for message in ["", "failed to create containerd task: EOF", "Killed after 5s", "Completed after lunch"] {
            assert_eq!(WaitReport::parse(message), None, "{message}");
        }
    }
}
