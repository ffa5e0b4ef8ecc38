//! The Lease: who leads, and whether the leader is at work.

use chrono::{DateTime, TimeDelta};
use k8s_openapi::{api::coordination::v1, apimachinery::pkg::apis::meta::v1::MicroTime};
use kube::core::{Request, params::PostParams};

use super::{Cluster, NAME, Result, body, collection, to_jiff};
use crate::model::Time;

/// How long after the last renewal another replica may take over.
pub const DURATION: TimeDelta = TimeDelta::seconds(15);
/// How long a heartbeat keeps the Lease live. It spans a takeover, so that no delete slips through one.
pub const HEARTBEAT_TIMEOUT: TimeDelta = TimeDelta::seconds(25);
/// Holding the Lease is not enough: a leader that cannot work takes this annotation off.
const HEARTBEAT: &str = "gracedelete.io/working-at";

/// The default value is a Lease that does not exist yet.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Lease(v1::Lease);

impl Lease {
    pub fn exists(&self) -> bool {
        self.0.metadata.resource_version.is_some()
    }

    pub fn holder(&self) -> Option<&str> {
        self.0.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
    }

    /// Until when deletes may be refused, going by a reading made at `now`.
    pub fn live_until(&self, now: Time) -> Option<Time> {
        Some(self.heartbeat()?.min(now) + HEARTBEAT_TIMEOUT)
    }

    /// By the leader's clock.
    pub fn heartbeat(&self) -> Option<Time> {
        Some(DateTime::parse_from_rfc3339(self.annotation(HEARTBEAT)?).ok()?.to_utc())
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self.0.metadata.annotations.as_ref()?.get(key).map(String::as_str)
    }

    /// Takes or renews the Lease for `holder`, or with `None` gives it up.
    pub fn hold(&mut self, holder: Option<&str>, now: Time) {
        let changes_hands = holder.is_some() && self.holder() != holder;
        let (spec, now) = (self.0.spec.get_or_insert_default(), Some(MicroTime(to_jiff(now))));
        if changes_hands {
            spec.acquire_time.clone_from(&now);
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.holder_identity = holder.map(String::from);
        spec.lease_duration_seconds = Some(DURATION.num_seconds() as i32);
        spec.renew_time = now;
    }

    pub fn set_heartbeat(&mut self, beat: Option<Time>) {
        self.annotate(HEARTBEAT, beat.map(|beat| beat.to_rfc3339()));
    }

    fn annotate(&mut self, key: &str, value: Option<String>) {
        let annotations = self.0.metadata.annotations.get_or_insert_default();
        match value {
            Some(value) => annotations.insert(key.into(), value),
            None => annotations.remove(key),
        };
    }
}

fn leases(namespace: &str) -> Request {
    collection("apis/coordination.k8s.io/v1", Some(namespace), "leases")
}

impl Cluster {
    pub async fn lease(&self, namespace: &str) -> Result<Lease> {
        Ok(Lease(self.get(leases(namespace), NAME).await?.unwrap_or_default()))
    }

    pub async fn follow_lease(&self, namespace: &str, mut on: impl FnMut(Lease), on_connection: impl FnMut(bool)) {
        self.follow_one(leases(namespace), NAME, |lease| on(Lease(lease.unwrap_or_default())), on_connection).await;
    }

    /// Compare-and-swap. A PUT creates a Lease that is missing, and fails if it has appeared since.
    pub async fn swap_lease(&self, namespace: &str, Lease(mut lease): Lease) -> Result<Lease> {
        lease.metadata.name = Some(NAME.into());
        self.call(leases(namespace).replace(NAME, &PostParams::default(), body(&lease))).await.map(Lease)
    }
}
