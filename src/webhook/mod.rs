//! The AdmissionReview server: HTTPS in, verdict out. What it must not forget is on the pods.

mod api;
mod install;
mod listen;
mod liveness;
mod mutate;
pub mod review;
pub mod validate;

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use self::{install::Install, mutate::ReadLimiter, validate::Validator};
use crate::{
    cluster::{Cluster, cache::Cache},
    config::settings::Settings,
    telemetry::metrics::Metrics,
};

pub struct Options {
    /// The namespace of the install.
    pub namespace: String,
    pub policy: Settings,
    pub kusionstack: bool,
    pub shutdown_delay: Duration,
    pub cert_dir: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Main,
    /// Listens on the wildcard address, which Linux picks only while nobody listens on the pod's
    /// own. It bridges the seconds between a crash of the main server and the Service noticing.
    Standby,
}

pub struct Server {
    cluster: Cluster,
    cache: Arc<Cache>,
    options: Options,
    metrics: Arc<Metrics>,
    install: Install,
    validator: Validator<Cluster>,
    read_limiter: ReadLimiter,
    body_bytes: Semaphore,
}

impl Server {
    /// Its caller keeps `cache` up to date.
    pub fn new(cluster: Cluster, cache: Arc<Cache>, options: Options, metrics: Arc<Metrics>) -> Arc<Self> {
        let policy = options.policy.clone();
        Arc::new(Self {
            validator: Validator::new(cluster.clone(), cache.clone(), policy, options.kusionstack, metrics.clone()),
            install: Install::default(),
            read_limiter: ReadLimiter::default(),
            body_bytes: Semaphore::new(api::BODY_BUDGET),
            cluster,
            cache,
            options,
            metrics,
        })
    }

    pub fn readiness(self: &Arc<Self>) -> impl Fn() -> bool + Clone + use<> {
        let server = self.clone();
        move || server.install.is_known() && server.cache.is_synced()
    }

    /// Serves until `stop`, and for the shutdown delay after it.
    pub async fn run(self: Arc<Self>, role: Role, address: SocketAddr, stop: CancellationToken) -> anyhow::Result<()> {
        let serve = async {
            // Until then a connection is better left to the other server in this pod.
            if stop.run_until_cancelled(crate::cluster::mirror::until(self.readiness())).await.is_none() {
                return Ok(());
            }
            listen::serve(self.clone(), role, address, stop).await
        };
        tokio::select! {
            done = serve => done,
            () = self.install.follow(&self.cluster, &self.options, &self.metrics) => Ok(()),
        }
    }
}
