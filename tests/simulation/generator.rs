//! Generates a scenario from a seed, and shrinks one that fails.

use fastrand::Rng;
use gracedelete::{
    config::settings::{DrainBy, ReplaceFirst},
    deletion::caller::Verb,
    model::{budget::Limit, workload::Amount},
};

use crate::scenario::{
    Action, Caller, DENIED_USER, Fault, GARBAGE_COLLECTOR_USER, Hook, Kind, Lock, MAX_SKEW, MAX_WATCH_LAG, Ms,
    Obstacle, REPLICA_SET_USER, Retry, SECOND, STATEFUL_SET_USER, Scenario, Step, Template, USER,
};

pub fn choose<T, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    rng.choice(choices).unwrap()
}

fn is_one_in(rng: &mut Rng, count: u8) -> bool {
    rng.u8(..count) == 0
}

pub fn generate_scenario(seed: u64) -> Scenario {
    let rng = &mut Rng::with_seed(seed);
    let mut scenario = Scenario { seed, ..Scenario::new(generate_template(rng), &[]) };
    let is_drain = is_one_in(rng, 4);
    if is_drain && scenario.apps[0].lock.is_none() {
        let (replicas, max_surge) = (choose(rng, [1, 2, 3, 4, 6]), choose(rng, [1, 1, 2, 3]));
        let startup = if replicas == 1 && is_one_in(rng, 4) { 180 * SECOND } else { scenario.apps[0].startup };
        scenario.apps[0] = Template { replicas, max_surge, startup, ..scenario.apps[0] };
    }
    if is_one_in(rng, 3) || is_drain && rng.bool() {
        if is_one_in(rng, 5) {
            scenario.apps.push(generate_template(rng));
        }
        scenario.budget = Some(generate_limit(rng, scenario.apps.iter().map(|app| app.replicas).sum()));
        scenario.always_allows_unready = is_one_in(rng, 3);
    }
    let mut at = 2 * SECOND + 10 * rng.i64(0..100);
    for index in 0..choose(rng, [1, 1, 1, 2, 2, 2, 3, 4]) {
        let app = rng.usize(..scenario.apps.len());
        let action =
            if is_drain && index == 0 { generate_drain(rng) } else { generate_action(rng, &scenario.apps[app]) };
        scenario.steps.push(Step { at, app, action });
        let gap = choose(rng, [0..4, 0..100, 100..1000, 100..1000, 1000..4000]);
        at += 10 * rng.i64(gap);
    }
    add_failures(&mut scenario, rng, at);
    if !matches!(scenario.apps[0].kind, Kind::StatefulSet { .. }) && is_one_in(rng, 10) {
        let kind = Kind::ForeignPod { is_opted_out: rng.bool() };
        scenario.apps.push(Template { kind, has_service: false, ..Template::DEFAULT });
    }
    if is_one_in(rng, 10) {
        scenario.drain_by = choose(rng, [DrainBy::Auto, DrainBy::Sleep]);
        scenario.replace_first = choose(rng, [ReplaceFirst::Always, ReplaceFirst::Never]);
    }
    Scenario {
        balancer_lag: choose(rng, [SECOND, 4 * SECOND]),
        kubelet_lag: choose(rng, [0, 0, 100, 900]),
        watch_lags: [(); 3].map(|()| [(); 2].map(|()| choose(rng, [0, 0, 10, 10, 60, MAX_WATCH_LAG]))),
        skews: [(); 3].map(|()| choose(rng, [0, 0, -MAX_SKEW, MAX_SKEW])),
        ..scenario
    }
}

/// Adds an obstacle, a fault, both or neither. Each starts by about `last_step_time`.
fn add_failures(scenario: &mut Scenario, rng: &mut Rng, last_step_time: Ms) {
    let generate_span = |rng: &mut Rng, seconds| {
        let start = if rng.bool() { SECOND } else { 10 * rng.i64(100..last_step_time / 10 + 500) };
        start..start + SECOND * choose(rng, seconds)
    };
    let quota = Obstacle::Quota { extra_pods: choose(rng, [0, 0, 1]) };
    let obstacle = choose(rng, [Obstacle::BadImage, Obstacle::Unschedulable, quota]);
    scenario.obstacle = is_one_in(rng, 5).then(|| (obstacle, generate_span(rng, [20, 60, 60, 200])));
    scenario.fault = is_one_in(rng, 4).then(|| match rng.u8(..10) {
        0..3 => (Fault::NoLeader, generate_span(rng, [1, 15, 15, 70])),
        3 => (Fault::NoWebhook, generate_span(rng, [3, 10, 30, 70])),
        4..6 => (Fault::FlakyCalls, generate_span(rng, [10, 30, 30, 70])),
        6 => {
            let fault = choose(rng, [Fault::NoPermissions, Fault::WritesHang, Fault::ReadsHang]);
            (fault, generate_span(rng, [3, 20, 20, 60]))
        }
        7 => (Fault::UpdatesDenied, generate_span(rng, [10, 60, 60, 200])),
        _ => (Fault::WritesDenied, generate_span(rng, [10, 60, 60, 150])),
    });
    // A hold in another namespace shows whether the fault spreads.
    if let Some((Fault::WritesDenied | Fault::WritesHang, span)) = &scenario.fault {
        let (at, app) = (span.start + SECOND * rng.i64(0..15), scenario.apps.len());
        let kind = Kind::StatefulSet { is_parallel: false };
        scenario.apps.push(Template { kind, is_held: true, is_isolated: true, ..Template::DEFAULT });
        scenario.steps.push(Step { at, app, action: Action::Request { caller: Caller::DELETE, pod: 0 } });
        scenario.steps.sort_by_key(|step| step.at);
    }
}

fn generate_template(rng: &mut Rng) -> Template {
    let (max_surge, max_unavailable) = choose(rng, [(1, 0), (1, 0), (1, 0), (2, 0), (1, 1), (0, 1)]);
    let template = Template {
        kind: match rng.u8(..12) {
            0..2 => Kind::StatefulSet { is_parallel: is_one_in(rng, 3) },
            2 => Kind::Recreate,
            _ => Kind::RollingUpdate,
        },
        replicas: choose(rng, [1, 1, 1, 2, 2, 2, 3, 3]),
        max_surge,
        max_unavailable,
        min_ready: choose(rng, [0, 0, 0, 4 * SECOND]),
        keeps_history: !is_one_in(rng, 4),
        hook: choose(rng, [Hook::None, Hook::None, Hook::None, Hook::ShellScript, Hook::ShellScript, Hook::HttpGet]),
        is_held: is_one_in(rng, 6),
        has_service: !is_one_in(rng, 8),
        is_exclusive: is_one_in(rng, 12),
        lock: None,
        startup: SECOND * choose(rng, [1, 1, 3, 3, 8, 20, 35]),
        predates_opt_in: is_one_in(rng, 12),
        node_count: rng.u32(1..=2),
        is_isolated: false,
    };
    // With more replicas or with `maxUnavailable: 0`, a lock blocks the workload on plain Kubernetes too.
    let lock = is_one_in(rng, 10).then(|| choose(rng, [Lock::Waits, Lock::Crashes]));
    if lock.is_some() { Template { lock, replicas: 1, max_unavailable: 1, ..template } } else { template }
}

fn generate_limit(rng: &mut Rng, replicas: u32) -> Limit {
    match rng.u8(..10) {
        0..2 => Limit::MinAvailable(Amount::Pods(1)),
        2..4 => Limit::MinAvailable(Amount::Pods(replicas)),
        4 => Limit::MinAvailable(Amount::Pods(replicas - 1)),
        5 => Limit::MinAvailable(Amount::Percent(choose(rng, [50, 80, 100]))),
        6 => Limit::MaxUnavailable(Amount::Percent(choose(rng, [25, 50]))),
        _ => Limit::MaxUnavailable(Amount::Pods(1)),
    }
}

fn generate_drain(rng: &mut Rng) -> Action {
    let timeout = choose(rng, [None, None, None, Some(12 * SECOND)]);
    let caller = Caller { timeout, ..choose(rng, [Caller::EVICT, Caller::EVICT, Caller::KARPENTER]) };
    Action::Drain { caller, node_count: rng.u32(1..=2) }
}

fn generate_action(rng: &mut Rng, app: &Template) -> Action {
    let pod = if is_one_in(rng, 5) { app.replicas } else { rng.u32(..app.replicas) };
    match rng.u8(..40) {
        0..9 => Action::Request { caller: generate_caller(rng), pod },
        9..12 => Action::RequestAll(generate_caller(rng)),
        12..14 => Action::EvictAny,
        14 => Action::Cordon,
        15 => generate_drain(rng),
        16..20 if app.lock.is_some() => Action::Scale(rng.u32(..2)),
        16..20 => Action::Scale(choose(rng, [0, 1, 1, 1, 2, 2, 3, 4])),
        20..26 => Action::RollOut,
        26 => Action::RollOutAsRecreate,
        27 => Action::DeleteOwner { is_foreground: rng.bool() },
        28 => Action::AddHold { pod },
        29 => Action::RemoveHolds,
        30..34 => Action::FailReadiness { pod, duration: SECOND * choose(rng, [3, 20, 50]) },
        34..36 => Action::OptOutNamespace,
        36 => Action::OptOutPod { pod },
        37 => {
            let user = choose(rng, [USER, USER, REPLICA_SET_USER, STATEFUL_SET_USER, GARBAGE_COLLECTOR_USER]);
            Action::ForgeReview { pod, user, verb: if user == USER && rng.bool() { Verb::Evict } else { Verb::Delete } }
        }
        _ => Action::ForgeRecord { pod, seed: rng.u64(..) },
    }
}

fn generate_caller(rng: &mut Rng) -> Caller {
    let user = if is_one_in(rng, 10) { DENIED_USER } else { USER };
    let timeout = choose(rng, [Some(0), Some(12 * SECOND), None, None, None]);
    Caller {
        user,
        verb: choose(rng, [Verb::Delete, Verb::Evict]),
        retry: Retry::Interval(SECOND * choose(rng, [5, 5, 10, 40])),
        timeout: if user == DENIED_USER { timeout.or(Some(0)) } else { timeout },
    }
}

/// Removes steps and resets fields to their defaults for as long as `predicate` holds.
pub fn shrink_scenario(mut scenario: Scenario, predicate: impl Fn(&Scenario) -> bool) -> Scenario {
    while let Some(smaller) = list_simplifications(&scenario).into_iter().find(|it| *it != scenario && predicate(it)) {
        scenario = smaller;
    }
    scenario
}

fn list_simplifications(scenario: &Scenario) -> Vec<Scenario> {
    let defaults = Scenario::new(Template::DEFAULT, &[]);
    let mut candidates = Vec::new();
    let mut add_candidate = |simplify: &dyn Fn(&mut Scenario)| simplify(candidates.push_mut(scenario.clone()));
    for index in 0..scenario.steps.len() {
        add_candidate(&|it| _ = it.steps.remove(index));
    }
    if scenario.apps.len() > 1 && scenario.steps.iter().all(|step| step.app + 1 < scenario.apps.len()) {
        add_candidate(&|it| _ = it.apps.pop());
    }
    macro_rules! reset_fields {
        ($($field:ident),*) => { $(add_candidate(&|it| it.$field.clone_from(&defaults.$field));)* };
    }
    reset_fields!(fault, obstacle, budget, always_allows_unready, drain_by, replace_first);
    reset_fields!(balancer_lag, kubelet_lag, watch_lags, skews, seed);
    for (index, app) in scenario.apps.iter().enumerate() {
        macro_rules! reset_template_fields {
            ($($field:ident),*) => { $(add_candidate(&|it| it.apps[index].$field = Template::DEFAULT.$field);)* };
        }
        reset_template_fields!(max_surge, min_ready, keeps_history, hook, is_held, has_service, is_exclusive, lock);
        reset_template_fields!(startup, predates_opt_in, node_count);
        add_candidate(&|it| it.apps[index].replicas = app.replicas.max(2) - 1);
    }
    candidates
}
