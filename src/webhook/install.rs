//! What the webhook knows of its own install: the Secret and the Lease.

use std::{sync::Arc, time::Duration};

use chrono::Utc;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::{Options, liveness::Liveness};
use crate::{
    cluster::{Cluster, NAME, install::service_host},
    model::Time,
    telemetry::metrics::Metrics,
    tls::{identity::Identity, serving::Credentials},
};

const RETRY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Install {
    pub credentials: Arc<Credentials>,
    liveness: Mutex<Liveness>,
}

impl Install {
    /// Whether a controller is at work. Without one, nobody would release a pod.
    pub fn is_live(&self, now: Time) -> bool {
        self.liveness.lock().is_live(now)
    }

    pub fn is_known(&self) -> bool {
        self.credentials.is_loaded() && self.liveness.lock().is_known()
    }

    pub async fn follow(&self, cluster: &Cluster, options: &Options, metrics: &Metrics) {
        let lease = cluster.follow_lease(
            &options.namespace,
            |lease| self.liveness.lock().observe_lease(&lease, Utc::now()),
            |is_connected| self.liveness.lock().observe_connection(is_connected, Utc::now()),
        );
        tokio::join!(lease, self.report_liveness(metrics), self.follow_secret(cluster, options, metrics),);
    }

    async fn report_liveness(&self, metrics: &Metrics) {
        loop {
            let live = self.is_live(Utc::now());
            match (metrics.lease_live.set(live.into()) == 1, live) {
                (false, true) => tracing::info!("a controller is at work, so pods are protected"),
                (true, false) => tracing::warn!("no controller is at work, so no delete is refused"),
                _ => {}
            }
            sleep(RETRY).await;
        }
    }

    /// Watches the Secret itself, as the kubelet can take a minute to refresh a volume.
    async fn follow_secret(&self, cluster: &Cluster, options: &Options, metrics: &Metrics) {
        let host = service_host(&options.namespace);
        let load = |data| match Identity::read(&data, &host) {
            Ok(identity) => {
                metrics.certificate_expiry.set(identity.expires.timestamp());
                if let Some(Err(error)) = options.cert_dir.as_deref().map(|directory| identity.save(directory)) {
                    tracing::warn!(%error, "cannot write to --cert-dir");
                }
                let expires = identity.expires;
                if self.credentials.load(identity) {
                    tracing::info!(%expires, "loaded the serving certificate");
                }
            }
            Err(error) => tracing::info!("waiting for the controller to issue the Secret: {error}"),
        };
        cluster.follow_secret(&options.namespace, NAME, load).await;
    }
}
