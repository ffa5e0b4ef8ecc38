//! On whose behalf a recorded request continues, and when it expires.

use chrono::TimeDelta;

use super::{context::ReconcileContext, karpenter, ownership::Ownership, throttle};
use crate::model::record::{Client, DeletionRecord, Phase, SkipCause};

/// Argo Rollouts retries every 30 s, and `kubectl drain` each of 200 pods every 40 s.
pub const CLIENT_IDLE_TIMEOUT: TimeDelta = TimeDelta::minutes(2);
/// The garbage collector backs off for up to 1,000 s.
const OWNER_IDLE_TIMEOUT: TimeDelta = TimeDelta::minutes(19);
/// Our cache of an owner lags its deletes. Restoring a pod also wakes its controller, so without this delay the two
/// would write in a tight loop.
const CONFIRMATION_TIMEOUT: TimeDelta = TimeDelta::seconds(4);
/// Allows for slow requests and clock skew.
const RETRY_TOLERANCE: TimeDelta = TimeDelta::seconds(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Requester {
    Owner,
    Client(Client),
    /// The pod's controller has sent a delete, and the cache does not show the pod as surplus yet.
    UnconfirmedOwner,
}

/// `None` if the request has expired.
pub fn find_requester(context: &ReconcileContext, record: &DeletionRecord, ownership: Ownership) -> Option<Requester> {
    let ReconcileContext { pod, timer, .. } = *context;
    let is_denied = record.skip_cause == Some(SkipCause::RemovalDenied);
    let owner = match ownership {
        Ownership::Surplus if !is_denied => return Some(Requester::Owner),
        _ if !record.by_owner => None,
        Ownership::Needed => (record.phase == Phase::Requested
            && !timer.has_reached(record.since + CONFIRMATION_TIMEOUT))
        .then_some(Requester::UnconfirmedOwner),
        _ => {
            let timeout = if is_denied { CLIENT_IDLE_TIMEOUT } else { OWNER_IDLE_TIMEOUT };
            is_requested_within(context, record, timeout).then_some(Requester::Owner)
        }
    };
    let is_active = || karpenter::is_hidden(pod) || is_requested_within(context, record, CLIENT_IDLE_TIMEOUT);
    let client = record.client.filter(|_| is_active()).map(Requester::Client);
    // A detached pod that is not surplus may be the last one that serves, so the client's rules come first.
    if ownership == Ownership::Needed || pod.is_detached() { client.or(owner) } else { owner.or(client) }
}

/// Whether the caller is still retrying. A drainer that has given up, or has evicted another pod instead, must not
/// cause a replacement to start.
pub fn is_being_retried(context: &ReconcileContext, record: &DeletionRecord) -> bool {
    is_requested_within(context, record, RETRY_TOLERANCE)
}

/// The throttle hides requests for one interval after each timestamp.
fn is_requested_within(context: &ReconcileContext, record: &DeletionRecord, timeout: TimeDelta) -> bool {
    let last_request = throttle::get_last_request_time(context.pod, record, context.timer.now());
    !context.timer.has_reached(last_request + context.settings.interval + timeout)
}
