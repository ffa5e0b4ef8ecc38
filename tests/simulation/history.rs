//! Runs one scenario until the cluster has converged.

use std::{collections::BTreeSet, future::poll_fn, pin::pin, sync::Arc, task::Poll};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use gracedelete::{cluster::follow::Change, telemetry::metrics::Metrics};
use tokio::time::sleep_until;

use crate::{
    api_server::ApiServer,
    cluster::{Cluster, DeletionSchedule, Mode, World},
    product::{self, Installation, Webhooks},
    promises,
    scenario::{Ms, NEVER, Scenario},
    traffic::Harm,
};

thread_local! {
    /// Shared by a thread's histories, because registering the metrics costs more than a history.
    static METRICS: Arc<Metrics> = Metrics::new().into();
}

/// What one run of a scenario showed.
#[derive(Debug, PartialEq)]
pub struct History {
    pub outcomes: BTreeSet<&'static str>,
    /// By app.
    pub harm: Vec<Harm>,
    /// By app and pod number. It is `NEVER` for a pod that was not deleted.
    pub deletion_times: Vec<Vec<Ms>>,
    /// The deletion times of the pods in [`Cluster::requested_pods`].
    pub requested_deletions: DeletionSchedule,
    pub converged_at: Ms,
}

impl History {
    #[track_caller]
    pub fn assert_outcomes(&self, expected: &[&str]) {
        assert!(expected.iter().all(|it| self.outcomes.contains(it)), "expected {expected:?} in {:?}", self.outcomes);
    }

    /// The numbers of the first app's pods that were deleted.
    pub fn list_deleted_pods(&self) -> Vec<usize> {
        (0..self.deletion_times[0].len()).filter(|pod| self.deletion_times[0][*pod] != NEVER).collect()
    }
}

/// Runs `scenario` with gracedelete. The error is the first broken promise.
pub fn run_product(scenario: &Scenario, is_tracing: bool) -> Result<History, String> {
    let (caches, metrics) = (product::create_caches(), METRICS.with(Arc::clone));
    block_on(async {
        let installation = Installation::new(&caches, scenario.build_settings(), &metrics);
        run_world(&World::new(scenario, Mode::Product(&installation), is_tracing)).await
    })
}

/// Runs `scenario` without gracedelete, and with `schedule` as a replay.
pub fn run_baseline(
    scenario: &Scenario,
    schedule: Option<&DeletionSchedule>,
    is_tracing: bool,
) -> Result<History, String> {
    let mode = schedule.map_or(Mode::Baseline, Mode::Replay);
    if is_tracing {
        println!("Without gracedelete, and with the deletion schedule {schedule:?}:");
    }
    block_on(async { run_world(&World::new(scenario, mode, is_tracing)).await })
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap().block_on(future)
}

async fn run_world(world: &World<'_>) -> Result<History, String> {
    let (scenario, installation) = {
        let mut cluster = world.borrow_cluster();
        cluster.create_initial_objects();
        (cluster.scenario, cluster.get_installation())
    };
    let server = ApiServer { world, webhooks: installation.map(|installation| Webhooks::new(world, installation)) };
    let mut tasks = FuturesUnordered::new();
    // The leader is one of the tasks, so that it is polled only when it has been woken.
    tasks.extend(installation.map(|installation| installation.run_leader(world).boxed_local()));
    let (idle_task_count, mut steps) = (tasks.len(), scenario.steps.iter().peekable());
    let (input_end, convergence_timeout) = (scenario.compute_input_end(), promises::get_convergence_timeout(scenario));
    let replay_end = match world.borrow_cluster().mode {
        Mode::Replay(schedule) => schedule.values().copied().filter(|at| *at != NEVER).max().unwrap_or(0),
        _ => 0,
    };
    let mut timer = pin!(sleep_until(world.to_instant(0)));
    poll_fn(|context| {
        loop {
            while let Poll::Ready(Some(())) = tasks.poll_next_unpin(context) {}
            let cluster = &mut *world.borrow_cluster();
            while let Some(step) = steps.next_if(|step| step.at <= cluster.now) {
                cluster.apply_action(step.app, step.action);
            }
            if cluster.sync_at <= cluster.now {
                cluster.sync();
            }
            if cluster.deliver_events() | !cluster.pending_jobs.is_empty() {
                tasks.extend(cluster.pending_jobs.drain(..).map(|job| job.run(&server).boxed_local()));
                continue;
            }
            let is_idle = steps.peek().is_none() && tasks.len() == idle_task_count && cluster.now >= replay_end;
            if cluster.violation.is_some() || is_idle && cluster.find_divergence().is_none() {
                return Poll::Ready(());
            }
            cluster.schedule_sync(replay_end);
            let deadline = input_end.max(replay_end).max(cluster.last_reply_at) + convergence_timeout;
            if cluster.now >= deadline {
                cluster.report_divergence();
                return Poll::Ready(());
            }
            let next_step_at = steps.peek().map_or(NEVER, |step| step.at);
            let wake_at = next_step_at.min(cluster.sync_at).min(cluster.get_next_event_time()).min(deadline);
            if world.to_instant(wake_at) != timer.deadline() {
                timer.as_mut().reset(world.to_instant(wake_at));
            }
            if timer.as_mut().poll(context).is_pending() {
                return Poll::Pending;
            }
        }
    })
    .await;
    world.borrow_cluster().finish_history()
}

impl Cluster<'_> {
    /// Every workload starts with all its replicas Ready.
    fn create_initial_objects(&mut self) {
        self.get_installation().inspect(|installation| installation.fill_caches(self));
        for app in 0..self.apps.len() {
            self.publish_workload(app, &self.apps[app].id.clone(), Change::Seen);
        }
        self.sync();
        self.deliver_events();
    }

    fn sync(&mut self) {
        self.sync_at = NEVER;
        self.schedule_sync(self.scenario.obstacle.as_ref().map_or(NEVER, |(_, span)| span.end));
        for app in 0..self.apps.len() {
            self.sync_kubelet(app);
            self.sync_controllers(app);
        }
        self.sync_budget();
        self.observe_apps();
    }

    fn finish_history(&mut self) -> Result<History, String> {
        self.check_initial_pods();
        let get_deletion = |&(app, pod): &(usize, u32)| ((app, pod), self.apps[app].deletion_times[pod as usize]);
        let history = History {
            harm: self.apps.iter().map(|app| app.compute_harm(self.scenario.balancer_lag)).collect(),
            deletion_times: self.apps.iter().map(|app| app.deletion_times.clone()).collect(),
            requested_deletions: self.requested_pods.iter().map(get_deletion).collect(),
            outcomes: std::mem::take(&mut self.outcomes),
            converged_at: self.now,
        };
        self.violation.take().map_or(Ok(history), Err)
    }
}
