//! Leader election on the Lease.

use std::time::Duration;

use chrono::Utc;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::health::{Health, State};
use crate::cluster::{
    Cluster, Result,
    lease::{self, Lease},
    mirror::until,
};

const RENEW_EVERY: Duration = Duration::from_secs(2);
/// A leader stops this long after its last renewal began. That leaves its last call's deadline to
/// run out before [`lease::DURATION`] lets another start.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(250);
/// A replica that has just resigned lets the others go first.
const STAND_BACK: Duration = Duration::from_secs(2);

pub struct Election<'a> {
    cluster: &'a Cluster,
    namespace: &'a str,
    identity: &'a str,
    lease: Lease,
    renewed: Instant,
    not_before: Instant,
}

impl<'a> Election<'a> {
    pub fn new(cluster: &'a Cluster, namespace: &'a str, identity: &'a str) -> Self {
        Self {
            cluster,
            namespace,
            identity,
            lease: Lease::default(),
            renewed: Instant::now(),
            not_before: Instant::now(),
        }
    }

    /// Returns once this replica holds the Lease.
    pub async fn win(&mut self) {
        tokio::time::sleep_until(self.not_before).await;
        let (cluster, namespace) = (self.cluster, self.namespace);
        let (sender, receiver) = watch::channel(None);
        tokio::select! {
            () = cluster.follow_lease(namespace, |lease| drop(sender.send_replace(Some(lease))), drop) => {}
            () = self.campaign(receiver) => {}
        }
    }

    async fn campaign(&mut self, mut seen: watch::Receiver<Option<Lease>>) {
        // By our own clock, so that no other machine's matters.
        let mut last_held: Option<(Lease, Instant)> = None;
        loop {
            let lease = seen.borrow_and_update().clone();
            if let Some(mut lease) = lease {
                if lease.holder().is_some() && last_held.as_ref().is_none_or(|(held, _)| *held != lease) {
                    last_held = Some((lease.clone(), Instant::now()));
                }
                let expired = last_held
                    .as_ref()
                    .is_none_or(|(_, at)| at.elapsed() >= lease::DURATION.to_std().unwrap_or_default());
                // Our own name means our container has restarted. A deleted Lease may still have a leader.
                let free = lease.exists() && lease.holder().is_none_or(|holder| holder == self.identity);
                if free || expired {
                    lease.hold(Some(self.identity), Utc::now());
                    match self.swap(lease).await {
                        Ok(()) => return,
                        Err(error) => tracing::debug!(error = error.to_string(), "did not get the Lease"),
                    }
                }
            }
            let _ = timeout(RETRY, seen.changed()).await;
        }
    }

    /// Renews the Lease, and returns the reason once this replica must stop.
    pub async fn keep(&mut self, health: &Health<'_>) -> &'static str {
        let mut before = State::CatchingUp;
        loop {
            // The webhooks learn of a change without waiting for the next renewal.
            let _ = timeout(RENEW_EVERY, until(|| health.state() != before)).await;
            let state = health.state();
            match (std::mem::replace(&mut before, state) == State::Failing, state) {
                (_, State::Stalled) => return "its watches have stalled",
                (false, State::Failing) => {
                    tracing::warn!("calls on pods are not authorised, so protection is suspended")
                }
                (true, State::Working) => tracing::info!("calls on pods succeed again"),
                _ => {}
            }
            match timeout_at(self.renewed + RENEW_DEADLINE, self.renew(state)).await {
                Ok(true) => {}
                Ok(false) => return "another replica holds the Lease",
                Err(_) => return "the Lease could not be renewed in time",
            }
        }
    }

    /// Tries until it succeeds, or finds that the Lease has changed hands.
    async fn renew(&mut self, state: State) -> bool {
        loop {
            let (mut lease, now) = (self.lease.clone(), Utc::now());
            lease.hold(Some(self.identity), now);
            match state {
                State::Working => lease.set_heartbeat(Some(now)),
                State::Failing => lease.set_heartbeat(None),
                State::CatchingUp | State::Stalled => {}
            }
            let Err(error) = self.swap(lease).await else { return true };
            tracing::debug!(error = error.to_string(), "cannot renew the Lease");
            match self.cluster.lease(self.namespace).await {
                Ok(lease) if lease.holder().is_some_and(|holder| holder != self.identity) => return false,
                Ok(lease) if lease != self.lease => self.lease = lease,
                _ => sleep(RETRY).await,
            }
        }
    }

    /// Frees the Lease. The heartbeat stays, so the webhook keeps refusing through the handover.
    pub async fn resign(&mut self) {
        // A renewal that was cut short may have landed, so the Lease is read anew.
        if let Ok(mut lease) = self.cluster.lease(self.namespace).await
            && lease.holder() == Some(self.identity)
        {
            lease.hold(None, Utc::now());
            if let Err(error) = self.swap(lease).await {
                tracing::warn!(error = error.to_string(), "cannot free the Lease, so it will run out");
            }
        }
        self.not_before = Instant::now() + STAND_BACK;
    }

    async fn swap(&mut self, lease: Lease) -> Result<()> {
        let began = Instant::now();
        self.lease = self.cluster.swap_lease(self.namespace, lease).await?;
        self.renewed = began;
        Ok(())
    }
}
