//! `gracedelete cancel` and `gracedelete release`: end a recorded request manually.

use std::process::ExitCode;

use anyhow::{Result, bail};

use super::{flags::Pods, printable};
use crate::{
    cluster::{Cluster, api::Api, mirror::NAMESPACED, objects::Kind},
    deletion::{
        context::RequeueTimer,
        ownership::{self, Ownership},
        patch::{PodPatch, PodWrite},
    },
    model::{pod::Pod, record::Waiver, snapshot::ClusterSnapshot},
};

/// The controller and the kubelet write to the pod too, but not this often.
const MAX_ATTEMPTS: usize = 20;

/// Removes the record, as the controller does when a request expires. A detached pod then rejoins its ReplicaSet.
pub async fn cancel(cluster: &Cluster, flags: &Pods) -> Result<ExitCode> {
    let namespace = flags.scope.namespace(cluster);
    let view: ClusterSnapshot = cluster.load(&[&NAMESPACED[..], &[Kind::Pod]].concat(), Some(namespace)).await?;
    let within = view.namespace(namespace);
    update_pods(cluster, flags, "restored; the request is recorded again if % retries it", |pod| {
        let (now, owner) = (cluster.now(), within.find_owner(pod));
        if pod.is_detached()
            && ownership::compute_ownership(pod, pod.request(now), owner, within, &RequeueTimer::new(now))
                == Ownership::Surplus
        {
            bail!("cannot be restored: it is detached, and its workload has enough available pods without it");
        }
        Ok(PodPatch::compute_diff(pod, None).map(PodWrite::Status))
    })
    .await
}

/// Ends the waits. The pod is still deleted by its caller, with its hooks and its grace period.
pub async fn release(cluster: &Cluster, flags: &Pods) -> Result<ExitCode> {
    update_pods(cluster, flags, "released; it is deleted when % retries the request", |pod| Ok(waive(pod, cluster)))
        .await
}

pub(super) fn waive(pod: &Pod, cluster: &Cluster) -> Option<PodWrite> {
    let now = cluster.now();
    let request = pod.request(now).filter(|request| !request.phase.is_released() || now < request.deadline)?;
    PodPatch::compute_diff(pod, Some(&request.waive_waits(Waiver::ManualRelease, now))).map(PodWrite::Status)
}

/// Makes the writes that `plan_write` returns for each pod. In `success_message`, `%` stands for the requesting user.
async fn update_pods(
    cluster: &Cluster,
    flags: &Pods,
    success_message: &str,
    plan_write: impl Fn(&Pod) -> Result<Option<PodWrite>>,
) -> Result<ExitCode> {
    let mut code = ExitCode::SUCCESS;
    for name in &flags.pods {
        match update_pod(cluster, flags.scope.namespace(cluster), name, &plan_write).await {
            Ok(Some(user)) => println!("pod/{name} {}", success_message.replace('%', &printable(&user))),
            Ok(None) => println!("pod/{name} has no recorded delete or eviction"),
            Err(error) => {
                eprintln!("error: pod/{name}: {error}");
                code = ExitCode::FAILURE;
            }
        }
    }
    Ok(code)
}

/// Returns the requesting user, or `None` if the pod has no record.
async fn update_pod(
    cluster: &Cluster,
    namespace: &str,
    name: &str,
    plan_write: impl Fn(&Pod) -> Result<Option<PodWrite>>,
) -> Result<Option<String>> {
    let mut user = None;
    for _ in 0..MAX_ATTEMPTS {
        let Some(mut pod) = cluster.pod(namespace, name).await? else {
            bail!("not found in the namespace {namespace}")
        };
        if pod.terminating.is_some() {
            bail!("it is already terminating");
        }
        let Some(request) = pod.request(cluster.now()) else { return Ok(user) };
        user = Some(request.by.clone());
        loop {
            let Some(write) = plan_write(&pod)? else { return Ok(user) };
            match cluster.write(&pod, &write).await {
                Ok(written) => pod = written,
                Err(error) if error.is_conflict() => break,
                Err(error) => return Err(error.into()),
            }
        }
    }
    bail!("{MAX_ATTEMPTS} writes conflicted with other writers; run the command again")
}
