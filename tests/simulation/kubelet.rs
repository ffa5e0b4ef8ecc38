//! A pod on its node: it is created, takes its lock, turns Ready, runs its preStop hook and exits.

use std::sync::Arc;

use gracedelete::{
    config::settings::DrainBy,
    model::{
        container::{Container, ContainerPort, Protocol, Shell},
        hook::PreStop,
        keys,
        pod::{Condition, Owner, OwnerKind, Pod, PodPhase, Spec},
        record::{CRASH_LOOP, Startup},
    },
};

use crate::{
    app::Instance,
    cluster::{Cluster, Mode, NODE_NAMES, to_time},
    scenario::{DRAIN_DELAY, Fault, Hook, Kind, Lock, Ms, NEVER, Obstacle, SECOND, Template},
};

pub const HOLD: &str = "hold.gracedelete.io/backup";
const CONTAINER_START_TIME: Ms = SECOND / 2;
/// How long the hook of a pod's author takes.
const OWN_HOOK_DURATION: Ms = SECOND / 2;
/// From SIGTERM until the pod is removed, and its name and its lock are free.
const SHUTDOWN_DURATION: Ms = 600;
const INITIAL_POD_AGE: Ms = 600 * SECOND;
const MIN_CRASH_BACKOFF: Ms = 10 * SECOND;
const MAX_CRASH_BACKOFF: Ms = 300 * SECOND;

/// Whether the design gives a pod of `template` the delay. It is independent of `select_protection`.
pub fn expects_delay(template: &Template, drain_by: DrainBy) -> bool {
    let is_stateful = matches!(template.kind, Kind::StatefulSet { .. });
    let is_delayable = template.hook == Hook::None || template.hook == Hook::ShellScript && !is_stateful;
    let has_other_endpoint = template.kind != Kind::Recreate && (template.replicas != 1 || template.can_surge());
    is_delayable && (drain_by == DrainBy::Sleep || template.has_service && has_other_endpoint)
}

fn build_container(template: &Template) -> Container {
    let port = ContainerPort { name: "http".into(), number: 8080, protocol: Protocol::Tcp };
    let pre_stop = match template.hook {
        Hook::None => None,
        Hook::ShellScript => Some(PreStop::Exec { command: ["sh", "-c", "flush"].map(String::from).into() }),
        Hook::HttpGet => Some(PreStop::Other),
    };
    Container {
        name: "app".into(),
        ports: Vec::from_iter(template.has_service.then_some(port)),
        shell: (template.hook == Hook::ShellScript).then(|| Shell::Command(vec!["sh".into()])),
        pre_stop,
        ..Container::default()
    }
}

impl Cluster<'_> {
    /// A StatefulSet's pod has an `ordinal`.
    pub fn create_pod(&mut self, app: usize, owner: Owner, revision: u32, ordinal: Option<u32>) {
        let (it, is_initial) = (&self.apps[app], self.now == 0);
        let (template, number) = (it.template, it.deletion_times.len() as u32);
        let created_at = if is_initial { -INITIAL_POD_AGE } else { self.now };
        let created = if is_initial { to_time(created_at) } else { self.get_timestamp() };
        let hash_key = if owner.kind == OwnerKind::StatefulSet { keys::REVISION_HASH } else { keys::TEMPLATE_HASH };
        let is_opted_out = template.kind == Kind::ForeignPod { is_opted_out: true };
        // A foreign pod's `generateName` imitates the first ReplicaSet's.
        let generate_name = format!("{}{}-", owner.name, if template.is_foreign() { "-r1" } else { "" });
        let (prefix, hash) = (if template.is_foreign() { "foreign-" } else { &generate_name }, revision.to_string());
        let labels = it.list_template_labels().chain(is_opted_out.then_some((keys::ENABLED, "false")));
        let mut pod = Pod {
            name: format!("{prefix}{}", ordinal.unwrap_or(number)).into(),
            uid: format!("{app}/{number}").into(),
            created,
            start_time: Some(created),
            node: NODE_NAMES[if is_initial { (number % template.node_count) as usize } else { 2 }].into(),
            labels: labels.map(|(key, value)| (key, value as &str)).chain([(hash_key, &*hash)]).collect(),
            spec: Arc::new(Spec {
                namespace: it.namespace.clone(),
                generate_name,
                owner: Some(owner),
                holds: Vec::from_iter(template.is_held.then(|| HOLD.into())),
                containers: vec![build_container(&template)],
                exclusive: template.is_exclusive,
                ..Spec::default()
            }),
            ..Pod::default()
        };
        let is_mutated = !(is_initial && template.predates_opt_in
            || is_opted_out
            || self.is_namespace_opted_out(app)
            || self.scenario.get_fault_at(app, self.now) == Some(Fault::NoWebhook));
        let delay = if is_mutated && expects_delay(&template, self.scenario.drain_by) { DRAIN_DELAY } else { 0 };
        if let Some(installation) = self.get_installation().filter(|_| is_mutated) {
            installation.mutate_pod(&self.apps[app], &mut pod);
            self.check_delay(app, &pod, delay);
        }

        let mut runs_at = created_at + CONTAINER_START_TIME;
        if let Some((obstacle, span)) = self.scenario.obstacle.as_ref().filter(|(_, span)| span.contains(&self.now)) {
            pod.startup_failure = match obstacle {
                Obstacle::BadImage => Some(Startup::Failing("ImagePullBackOff".into()).into()),
                Obstacle::Unschedulable => Some(Startup::Unschedulable("no node fits".into()).into()),
                Obstacle::Quota { .. } => None,
            };
            runs_at = if pod.startup_failure.is_some() { span.end + CONTAINER_START_TIME } else { runs_at };
        }
        let serves_at = if template.lock.is_some() && !is_initial { NEVER } else { runs_at + template.startup };
        if is_initial {
            pod.phase = PodPhase::Running;
            pod.ready = Some(Condition { is_true: true, since: Some(to_time(serves_at)) });
        }
        trace!(self, "{} is created with a delay of {delay} ms", pod.name);
        let it = &mut self.apps[app];
        it.pods.push(Instance {
            pod,
            number,
            revision,
            runs_at,
            serves_at,
            restarts_at: runs_at,
            crash_count: 0,
            unready_until: -NEVER,
            reports_at: NEVER,
            pre_stop_duration: delay + if template.hook == Hook::None { 0 } else { OWN_HOOK_DURATION },
            sigterm_at: NEVER,
            collector_item: Default::default(),
            facts: Default::default(),
        });
        it.deletion_times.push(NEVER);
        let index = it.pods.len() - 1;
        self.update_pod(app, index, |_| {});
    }

    /// What the API server does once a delete or an eviction has passed admission.
    pub fn terminate_pod(&mut self, app: usize, index: usize) {
        let (now, timestamp, it) = (self.now, self.get_timestamp(), &mut self.apps[app].pods[index]);
        it.sigterm_at = if now < it.restarts_at { now } else { now + it.pre_stop_duration };
        let number = it.number as usize;
        self.apps[app].deletion_times[number] = now;
        self.update_pod(app, index, |pod| pod.terminating = Some(timestamp));
    }

    pub fn sync_kubelet(&mut self, app: usize) {
        for index in (0..self.apps[app].pods.len()).rev() {
            let it = &self.apps[app].pods[index];
            if self.now >= it.sigterm_at + SHUTDOWN_DURATION {
                trace!(self, "{} is removed", it.pod.name);
                self.remove_pod(app, index);
            } else if let Mode::Replay(schedule) = self.mode
                && let Some(&at) = schedule.get(&(app, it.number)).filter(|_| it.pod.is_active())
            {
                if at <= self.now { self.terminate_pod(app, index) } else { self.schedule_sync(at) }
            }
        }
        for index in 0..self.apps[app].pods.len() {
            self.acquire_lock(app, index);
            self.report_status(app, index);
        }
    }

    fn acquire_lock(&mut self, app: usize, index: usize) {
        let (now, template, pods) = (self.now, self.apps[app].template, &mut self.apps[app].pods);
        let is_locked = pods.iter().any(|it| it.serves_at != NEVER);
        let it = &mut pods[index];
        if it.serves_at != NEVER || now < it.restarts_at || !it.pod.is_active() {
            return;
        }
        if !is_locked {
            it.serves_at = now + template.startup;
        } else if template.lock == Some(Lock::Crashes) {
            // The kubelet's first restart has no back-off.
            let backoff = it.crash_count.checked_sub(1).map_or(SECOND, |count| MIN_CRASH_BACKOFF << count.min(5));
            (it.restarts_at, it.crash_count) = (now + backoff.min(MAX_CRASH_BACKOFF), it.crash_count + 1);
        }
    }

    fn report_status(&mut self, app: usize, index: usize) {
        let (now, timestamp, it) = (self.now, self.get_timestamp(), &mut self.apps[app].pods[index]);
        let (is_ready, is_crashing) = (it.is_serving(now), it.crash_count > 1 && it.serves_at == NEVER);
        let was_ready = it.pod.ready.is_some_and(|ready| ready.is_true);
        let reported = (it.pod.phase == PodPhase::Running, was_ready, it.pod.crashed);
        let is_current = (now >= it.runs_at, is_ready, is_crashing) == reported;
        it.reports_at = if is_current { NEVER } else { it.reports_at.min(now + self.scenario.kubelet_lag) };
        let removed_at = it.sigterm_at + SHUTDOWN_DURATION;
        let times = [it.restarts_at, it.serves_at, it.unready_until, it.reports_at, it.sigterm_at, removed_at];
        if now >= it.reports_at && now < it.sigterm_at {
            it.reports_at = NEVER;
            if it.pod.phase == PodPhase::Pending || it.pod.crashed {
                it.facts.held_at = now;
            }
            trace!(self, "{} runs; ready: {is_ready}, crashing: {is_crashing}", self.apps[app].pods[index].pod.name);
            self.update_pod(app, index, |pod| {
                (pod.phase, pod.crashed) = (PodPhase::Running, is_crashing);
                pod.startup_failure = is_crashing.then(|| Startup::Failing(CRASH_LOOP.into()).into());
                if is_ready != was_ready {
                    pod.ready = Some(Condition { is_true: is_ready, since: Some(timestamp) });
                }
            });
        }
        times.into_iter().for_each(|at| self.schedule_sync(at));
    }
}
