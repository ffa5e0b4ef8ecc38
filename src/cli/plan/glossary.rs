//! The terms in a plan's table, each with its explanation.

use crate::injection::protection::NoDelayReason;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Term {
    pub text: &'static str,
    pub explanation: &'static str,
}

const fn define(text: &'static str, explanation: &'static str) -> Term {
    Term { text, explanation }
}

pub const DELAY: Term = define("delay", "A deleted pod keeps serving this long before its own shutdown starts.");
pub const OWN_SLEEP: Term =
    define("own sleep", "The pod's preStop hook already sleeps long enough, and stays as it is.");
pub const SIDECAR: Term = define("sidecar", "SIGTERM waits for the pod's work, for a time in this range.");
pub const EXCLUDED: Term = define("excluded", "The pod has opted out, is static, or is in an exempt namespace.");
pub const STARTUP_PROBE: Term = define("startup probe", "A new pod receives traffic only once its port is open.");
pub const REPLACE_FIRST: Term =
    define("replace first", "A delete or eviction of the last Ready pod waits until a replacement is available.");
pub const DRAIN_SURGE: Term =
    define("drain surge", "A drain starts up to this many replacements at once to make room in the budget.");
pub const HOLD: Term = define("hold", "A delete or eviction waits until the hold is removed, or until the deadline.");
pub const ROLLOUT: Term =
    define("ROLLOUT", "The time added to a rollout. A Deployment's rolling update waits for no terminating pod.");

pub const BLOCKS: Term =
    define("blocks", "The eviction is refused until someone intervenes, so the drain does not end.");
pub const DOWN: Term = define("down", "The workload has no Ready pod for a time.");
pub const CUT_SHORT: Term = define("cut-short", "A pod that runs to completion is stopped before it completes.");
pub const WAITS: Term = define("waits", "The eviction is refused at first, and a later retry passes.");
pub const MOVES: Term = define("moves", "The pods are evicted at once.");
pub const STAYS: Term = define("stays", "kubectl drain does not evict a DaemonSet's pod or a static pod.");
pub const TIME: Term = define(
    "TIME",
    "Until the pods are gone. The lower figure assumes no work left and an immediate exit on SIGTERM; \
     the higher, that holds and grace periods run out.",
);

pub fn get_no_delay_term(reason: &NoDelayReason) -> Term {
    let (text, explanation) = match reason {
        NoDelayReason::RunsToCompletion => ("none: job", "The pod runs to completion, so a delay would not help it."),
        NoDelayReason::ShortGracePeriod => ("none: no grace period", "terminationGracePeriodSeconds is 0 or 1."),
        NoDelayReason::NoOwner => ("none: no owner", "No controller would start another pod to take the traffic."),
        NoDelayReason::OperatorOwner => {
            ("none: operator", "An operator owns the pod, and SIGTERM may start a failover.")
        }
        NoDelayReason::RecreateStrategy => ("none: Recreate", "A delay would lengthen the outage of each rollout."),
        NoDelayReason::SoleReplica(_) => {
            ("none: sole replica", "No second pod can run beside it, so a delay would lengthen the outage.")
        }
        NoDelayReason::NoTraffic => ("none: no traffic", "No Service sends traffic to the pod."),
        NoDelayReason::ZeroDrainDelay => ("none: drainDelay 0", "The delay is turned off."),
        NoDelayReason::FailoverHook { .. } | NoDelayReason::HookNotDelayable { .. } => {
            ("none: own hook", "The pod has a preStop hook that cannot safely be started later.")
        }
        NoDelayReason::HookEmptied => ("none: other webhook", "Another mutating webhook removes native sleep hooks."),
    };
    Term { text, explanation }
}
