//! The input of one history: the workloads, the steps that act on them, and the faults that occur meanwhile.

use std::ops::Range;

use chrono::TimeDelta;
use gracedelete::{
    config::{
        settings::{DrainBy, ReplaceFirst, Settings},
        shell_images::ShellImages,
    },
    deletion::caller::Verb,
    model::{budget::Limit, workload::Amount},
};

/// Milliseconds. As a time, it counts from the start of the history.
pub type Ms = i64;

pub const SECOND: Ms = 1000;
pub const NEVER: Ms = Ms::MAX / 2;
pub const DRAIN_DELAY: Ms = 5 * SECOND;
/// Longer than a call is kept open, and shorter than the default so that histories are cheap.
pub const DEADLINE: Ms = 30 * SECOND;
pub const MAX_WATCH_LAG: Ms = 400;
/// The largest offset of a replica's clock, in either direction.
pub const MAX_SKEW: Ms = 700;

pub const MIN_AVAILABLE_ONE: Limit = Limit::MinAvailable(Amount::Pods(1));
pub const MAX_UNAVAILABLE_ONE: Limit = Limit::MaxUnavailable(Amount::Pods(1));

pub const USER: &str = "ann";
/// Another webhook denies all of this user's deletes and evictions.
pub const DENIED_USER: &str = "bob";
pub const KARPENTER_USER: &str = "system:serviceaccount:karpenter:karpenter";
pub const REPLICA_SET_USER: &str = "system:serviceaccount:kube-system:replicaset-controller";
pub const STATEFUL_SET_USER: &str = "system:serviceaccount:kube-system:statefulset-controller";
pub const GARBAGE_COLLECTOR_USER: &str = "system:serviceaccount:kube-system:generic-garbage-collector";

#[derive(Clone, Debug, PartialEq)]
pub struct Scenario {
    pub apps: Vec<Template>,
    /// One PodDisruptionBudget, which covers every app for which [`Template::is_in_budget`] holds.
    pub budget: Option<Limit>,
    pub always_allows_unready: bool,
    /// Sorted by time.
    pub steps: Vec<Step>,
    pub obstacle: Option<(Obstacle, Range<Ms>)>,
    pub fault: Option<(Fault, Range<Ms>)>,
    pub drain_by: DrainBy,
    pub replace_first: ReplaceFirst,
    pub balancer_lag: Ms,
    pub kubelet_lag: Ms,
    /// For the two webhooks and the controller: the lag of the pod watch, and of all other watches.
    pub watch_lags: [[Ms; 2]; 3],
    pub skews: [Ms; 3],
    /// Selects the webhook replica of each review, and the calls that are slow or flaky.
    pub seed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Template {
    pub kind: Kind,
    pub replicas: u32,
    /// The Deployment's `maxSurge`, `maxUnavailable` and `minReadySeconds`.
    pub max_surge: u32,
    pub max_unavailable: u32,
    pub min_ready: Ms,
    /// Without it, `revisionHistoryLimit` is 0.
    pub keeps_history: bool,
    pub hook: Hook,
    pub is_held: bool,
    /// Its pods declare a port, and a Service selects them.
    pub has_service: bool,
    /// Its pods write to a `hostPath`.
    pub is_exclusive: bool,
    pub lock: Option<Lock>,
    pub startup: Ms,
    /// Its initial pods are older than the opt-in.
    pub predates_opt_in: bool,
    /// Its initial pods are spread over this many nodes, 1 or 2.
    pub node_count: u32,
    /// It is in a second namespace, which namespaced faults do not affect.
    pub is_isolated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    RollingUpdate,
    Recreate,
    StatefulSet {
        is_parallel: bool,
    },
    /// One pod that a user created with a `generateName`, and with the first app's Deployment as its controller.
    ForeignPod {
        is_opted_out: bool,
    },
}

/// The preStop hook that the pod's author wrote.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hook {
    None,
    ShellScript,
    /// It cannot be delayed.
    HttpGet,
}

/// What a new pod does while another pod of its app holds their lock.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lock {
    Waits,
    Crashes,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step {
    pub at: Ms,
    pub app: usize,
    pub action: Action,
}

/// `pod` counts the app's pods in order of creation. An action on a pod that is not active does nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Request {
        caller: Caller,
        pod: u32,
    },
    /// Requests every pod at once.
    RequestAll(Caller),
    /// Needs one pod evicted, and tries the next after each refusal, as Argo Rollouts does.
    EvictAny,
    /// Cordons the first node.
    Cordon,
    /// Cordons or taints the first `node_count` nodes, and requests every pod on them.
    Drain {
        caller: Caller,
        node_count: u32,
    },
    Scale(u32),
    RollOut,
    /// Changes the template, and the strategy to `Recreate`.
    RollOutAsRecreate,
    DeleteOwner {
        is_foreground: bool,
    },
    AddHold {
        pod: u32,
    },
    RemoveHolds,
    FailReadiness {
        pod: u32,
        duration: Ms,
    },
    OptOutNamespace,
    OptOutPod {
        pod: u32,
    },
    /// A review that no API server sent.
    ForgeReview {
        pod: u32,
        user: &'static str,
        verb: Verb,
    },
    ForgeRecord {
        pod: u32,
        seed: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Caller {
    pub user: &'static str,
    pub verb: Verb,
    pub retry: Retry,
    /// How long it retries. With `None`, that is for as long as the request can succeed.
    pub timeout: Option<Ms>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Retry {
    Interval(Ms),
    /// Backs off exponentially, sends a UID precondition, and skips a pod under `do-not-disrupt`.
    Karpenter,
}

/// Why new pods do not start.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle {
    BadImage,
    Unschedulable,
    /// Each app's quota allows its initial replicas and `extra_pods` more.
    Quota {
        extra_pods: u32,
    },
}

/// What fails for gracedelete.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    NoLeader,
    NoWebhook,
    /// Some calls fail, before or after they have taken effect.
    FlakyCalls,
    ReadsHang,
    NoPermissions,
    /// In the first namespace, a policy denies every write to a pod.
    WritesDenied,
    /// In the first namespace, a policy denies every write except to a pod's status.
    UpdatesDenied,
    /// In the first namespace, another webhook hangs.
    WritesHang,
}

/// Whether `user` may delete pods, and is not one of Kubernetes' controllers.
pub fn is_authorized_client(user: &str) -> bool {
    [USER, KARPENTER_USER].contains(&user)
}

impl Caller {
    pub const DELETE: Self = Self { user: USER, verb: Verb::Delete, retry: Retry::Interval(5 * SECOND), timeout: None };
    pub const EVICT: Self = Self { verb: Verb::Evict, ..Self::DELETE };
    pub const KARPENTER: Self = Self { user: KARPENTER_USER, retry: Retry::Karpenter, ..Self::EVICT };
}

impl Template {
    /// A one-replica Deployment behind a Service.
    pub const DEFAULT: Self = Self {
        kind: Kind::RollingUpdate,
        replicas: 1,
        max_surge: 1,
        max_unavailable: 0,
        min_ready: 0,
        keeps_history: true,
        hook: Hook::None,
        is_held: false,
        has_service: true,
        is_exclusive: false,
        lock: None,
        startup: 8 * SECOND,
        predates_opt_in: false,
        node_count: 1,
        is_isolated: false,
    };

    pub fn is_foreign(&self) -> bool {
        matches!(self.kind, Kind::ForeignPod { .. })
    }

    pub fn is_in_budget(&self) -> bool {
        !self.is_isolated && !self.is_foreign()
    }

    /// Whether a second copy of a pod may run beside it.
    pub fn can_surge(&self) -> bool {
        self.kind == Kind::RollingUpdate && self.max_surge > 0 && !self.is_exclusive
    }
}

impl Action {
    /// `kubectl delete pod` and an eviction, each of the first pod.
    pub const DELETE: Self = Self::Request { caller: Caller::DELETE, pod: 0 };
    pub const EVICT: Self = Self::Request { caller: Caller::EVICT, pod: 0 };
    /// `kubectl drain` of the first node.
    pub const DRAIN: Self = Self::Drain { caller: Caller::EVICT, node_count: 1 };

    pub fn get_caller(self) -> Option<Caller> {
        match self {
            Self::Request { caller, .. } | Self::RequestAll(caller) | Self::Drain { caller, .. } => Some(caller),
            Self::EvictAny => Some(Caller { retry: Retry::Interval(30 * SECOND), ..Caller::EVICT }),
            _ => None,
        }
    }

    /// Whether a user who may delete pods asks for that, directly or through their owner.
    pub fn authorizes_deletion(self) -> bool {
        let changes_owner =
            matches!(self, Self::Scale(_) | Self::RollOut | Self::RollOutAsRecreate | Self::DeleteOwner { .. });
        changes_owner || self.get_caller().is_some_and(|caller| caller.user != DENIED_USER)
    }
}

impl Scenario {
    /// One app under default settings, with no fault and no lag but the balancer's. Each action has its time.
    pub fn new(app: Template, actions: &[(Ms, Action)]) -> Self {
        Self {
            apps: vec![app],
            budget: None,
            always_allows_unready: false,
            steps: actions.iter().map(|&(at, action)| Step { at, app: 0, action }).collect(),
            obstacle: None,
            fault: None,
            drain_by: DrainBy::Auto,
            replace_first: ReplaceFirst::Auto,
            balancer_lag: SECOND,
            kubelet_lag: 0,
            watch_lags: Default::default(),
            skews: Default::default(),
            seed: 0,
        }
    }

    pub fn with_budget(self, limit: Limit) -> Self {
        Self { budget: Some(limit), ..self }
    }

    pub fn build_settings(&self) -> Settings {
        Settings {
            interval: TimeDelta::seconds(10),
            drain_delay: TimeDelta::milliseconds(DRAIN_DELAY),
            deadline: TimeDelta::milliseconds(DEADLINE),
            max_deadline: TimeDelta::hours(1),
            drain_by: self.drain_by,
            replace_first: self.replace_first,
            add_startup_probe: false,
            shell_images: ShellImages::parse(""),
            pass_through_users: Vec::new(),
            own_user: "gracedelete".into(),
            sidecar: None,
            sidecar_port: 0,
        }
    }

    pub fn has_action(&self, predicate: impl Fn(Action) -> bool) -> bool {
        self.steps.iter().any(|step| predicate(step.action))
    }

    pub fn has_shared_budget(&self) -> bool {
        self.budget.is_some() && self.apps.iter().filter(|app| app.is_in_budget()).count() > 1
    }

    pub fn has_holds(&self) -> bool {
        self.apps.iter().any(|app| app.is_held && !app.is_isolated)
            || self.has_action(|action| matches!(action, Action::AddHold { .. }))
    }

    pub fn get_obstacle_at(&self, time: Ms) -> Option<Obstacle> {
        self.obstacle.as_ref().filter(|(_, span)| span.contains(&time)).map(|(obstacle, _)| *obstacle)
    }

    /// The fault that affects `app` at any time in `period`.
    pub fn get_fault_during(&self, app: usize, period: Range<Ms>) -> Option<Fault> {
        let (fault, span) = self.fault.as_ref()?;
        let is_namespaced = matches!(fault, Fault::WritesDenied | Fault::UpdatesDenied | Fault::WritesHang);
        let overlaps = span.start < period.end && period.start < span.end;
        (overlaps && !(is_namespaced && self.apps[app].is_isolated)).then_some(*fault)
    }

    pub fn get_fault_at(&self, app: usize, time: Ms) -> Option<Fault> {
        self.get_fault_during(app, time..time + 1)
    }

    /// The time by which the last step has started, and the obstacle and the fault have ended.
    pub fn compute_input_end(&self) -> Ms {
        let ends = self.obstacle.iter().map(|(_, span)| span.end).chain(self.fault.iter().map(|(_, span)| span.end));
        ends.chain(self.steps.iter().map(|step| step.at)).max().unwrap_or(0)
    }
}
