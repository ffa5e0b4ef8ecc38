//! `gracedelete release-all`: leaves a cluster as if gracedelete had never been in it.
//!
//! With the webhook configuration gone, the controller's rules finish or put back every request. This
//! runs them too, in case no controller is at work.

use std::time::Duration;

use anyhow::{Result, bail};
use kube::core::params::ListParams;
use tokio::time::{Instant, sleep, timeout_at};

use super::{
    flags::{ReleaseAll, Service},
    intervene, printable, some_of,
};
use crate::{
    cluster::{Cluster, api::Api, cache::Cache, install::Stage},
    controller::{actions::PodReconciler, health::Health, reconcile::Reconciler},
    deletion::{holds, patch::PodPatch, reconcile::Action, rejoin},
    model::{Time, keys, pod::Pod},
    telemetry::metrics::Metrics,
    tls::SETTLE,
};

const CHECK_INTERVAL: Duration = Duration::from_millis(100);
const PAUSE: Duration = Duration::from_secs(1);
/// What drains get to finish in, however long the holds took.
const LEAST_TIME: Duration = Duration::from_secs(45);

pub async fn run(cluster: &Cluster, flags: &ReleaseAll) -> Result<()> {
    let give_up = Instant::now() + flags.timeout.to_std()?;
    let held = await_holds(cluster, if flags.force { Instant::now() } else { give_up }).await?;
    if !held.is_empty() && !flags.force {
        let holds = |pod: &Pod| format!(" ({})", printable(&pod.spec.holds[..1].concat()));
        bail!("nothing was changed, as these pods are still held: {}; wait, or pass --force", names(&held, holds));
    }
    for stage in Stage::BOTH {
        if cluster.delete_configuration(stage).await? {
            println!("removed the {}", stage.kind());
        }
    }
    // Until every API server has noticed, requests can still be recorded.
    sleep(SETTLE).await;
    if !find(cluster, |pod, _| is_unfinished(pod)).await?.is_empty() {
        wind_down(cluster, flags.force, give_up.max(Instant::now() + LEAST_TIME)).await?;
    }
    println!("no pod is left marked or gated shut");
    Ok(())
}

/// Returns the requested pods that are still held at `give_up`.
async fn await_holds(cluster: &Cluster, give_up: Instant) -> Result<Vec<Pod>> {
    let is_held =
        |pod: &Pod, now| pod.request(now).is_some_and(|it| !holds::list_active(pod, Some(it), now).is_empty());
    let mut said = String::new();
    loop {
        let start = Instant::now();
        let held = find(cluster, is_held).await?;
        if held.is_empty() || Instant::now() >= give_up {
            return Ok(held);
        }
        let waiting = names(&held, |_| String::new());
        if waiting != said {
            println!("waiting for the holds on {waiting}");
            said = waiting;
        }
        sleep(PAUSE.max(start.elapsed() * 4).min(give_up - Instant::now())).await;
    }
}

async fn wind_down(cluster: &Cluster, force: bool, give_up: Instant) -> Result<()> {
    let (cache, policy, metrics) = (Cache::for_controller(), Service::defaults().policy(), Metrics::new());
    let health = Health::new(&cache);
    let passes = PodReconciler { api: cluster, cache: &cache, settings: &policy, health: &health, metrics: &metrics };
    let left = |wanted: &dyn Fn(&Pod) -> bool| -> Vec<Pod> {
        cache.view().pods().filter(|pod| wanted(pod)).map(|pod| (**pod).clone()).collect()
    };
    // Its ReplicaSet is at zero or gone, and the pods that were to take over are not there.
    let has_no_way_back = |pod: &Pod| {
        let at_rest = PodPatch::compute_diff(pod, None).is_none();
        pod.is_detached()
            && at_rest
            && rejoin::find_target(pod, cache.view().namespace(pod.namespace())).is_none()
            && matches!(passes.compute_action(pod, &Default::default()), Action::None { .. })
    };
    let unfinished =
        || left(&|pod| is_unfinished(pod)).into_iter().filter(|pod| !has_no_way_back(pod)).collect::<Vec<_>>();
    let work = async {
        crate::cluster::mirror::until(|| cache.is_synced()).await;
        let done = async {
            while let pods @ [_, ..] = &unfinished()[..] {
                for pod in pods.iter().filter(|pod| force && !pod.spec.holds.is_empty()) {
                    // A write that fails is made again in the next round.
                    if let Some(write) = intervene::waive(pod, cluster) {
                        cluster.write(pod, &write).await.into_iter().for_each(|pod| cache.update(pod));
                    }
                }
                sleep(CHECK_INTERVAL).await;
            }
        };
        let reconciler = Reconciler::new(&passes);
        tokio::select! {
            () = done => {}
            () = reconciler.run() => {}
        }
    };
    tokio::select! {
        () = cluster.mirror(&cache) => {}
        finished = timeout_at(give_up, work) => match finished {
            Ok(()) => {}
            Err(_) if !cache.is_synced() => bail!("cannot list and watch pods, their owners, Services, budgets, nodes and namespaces"),
            Err(_) => bail!("these pods are not finished; run release-all again: {}", names(&unfinished(), |_| String::new())),
        },
    }
    for pod in left(&|pod| pod.is_active() && pod.is_detached()) {
        println!(
            "{}/{} serves for a workload that is short of pods; delete it once that is whole",
            pod.namespace(),
            pod.name
        );
    }
    Ok(())
}

fn is_unfinished(pod: &Pod) -> bool {
    let marked = PodPatch::compute_diff(pod, None).is_some() || pod.annotation(keys::OWN_DELETION_COST).is_some();
    pod.terminating.is_none() && (marked || pod.is_detached())
}

async fn find(cluster: &Cluster, wanted: impl Fn(&Pod, Time) -> bool) -> Result<Vec<Pod>> {
    let (mut found, now) = (Vec::new(), cluster.now());
    cluster.each_pod(None, &ListParams::default(), |pod| found.extend(wanted(&pod, now).then_some(pod))).await?;
    Ok(found)
}

fn names(pods: &[Pod], detail: impl Fn(&Pod) -> String) -> String {
    some_of(pods.iter().map(|pod| format!("{}/{}{}", pod.namespace(), pod.name, detail(pod))).collect())
}
