//! The stored form of a request: the reason, the time and the message of the `delete-requested` condition.

use chrono::TimeDelta;
use serde::{Deserialize, Serialize};

use super::{
    Time,
    record::{Client, DeletionRecord, Phase, Replacement, Startup},
};

const FORMAT: u32 = 2;
/// The longest `deadline` that any release accepts.
const MAX_DURATION: TimeDelta = TimeDelta::hours(720);

/// The message. Format 1 is read by the same fields.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Stored {
    v: u32,
    /// A record restored onto another pod does not match.
    uid: String,
    by: String,
    #[serde(default, skip_serializing_if = "is_false")]
    evict: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    delete_since: Option<Time>,
    #[serde(default, alias = "scaleDown", skip_serializing_if = "is_false")]
    owner: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    asked: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    denied: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    phase_since: Option<Time>,
    #[serde(default, skip_serializing_if = "is_false")]
    held: bool,
    #[serde(default, skip_serializing_if = "is_false")]
    queued: bool,
    #[serde(default, skip_serializing_if = "is_false")]
    call_limited: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    waiver: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    until: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    replacement: Option<StoredReplacement>,
    #[serde(skip_serializing_if = "Option::is_none")]
    blocked: Option<String>,
    deadline: Time,
    #[serde(skip_serializing_if = "Option::is_none")]
    timeout_ms: Option<u32>,
    /// Always 0. Replicas of 0.2.0, which run beside ours during an upgrade, discard a record without it.
    drain_delay_ms: u32,
    /// Format 1 only. It does not tell a person's delete from a controller's.
    #[serde(default, skip_serializing)]
    delete: bool,
}

#[derive(Default, Serialize, Deserialize)]
struct StoredReplacement {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    unschedulable: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    failing: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ready: Option<[Time; 2]>,
}

fn is_false(flag: &bool) -> bool {
    !flag
}

/// The condition's message.
pub fn encode(request: &DeletionRecord, uid: &str) -> String {
    let mut stored = Stored {
        v: FORMAT,
        uid: uid.into(),
        by: request.by.clone(),
        owner: request.by_owner,
        asked: request.last_requested,
        denied: request.skip_cause.map(|cause| <&str>::from(cause).into()),
        phase_since: request.phase.since(),
        held: request.was_held,
        queued: request.was_queued,
        call_limited: request.is_call_limited,
        waiver: request.waiver.map(|waiver| <&str>::from(waiver).into()),
        deadline: request.deadline,
        timeout_ms: request.timeout.map(|timeout| timeout.num_milliseconds().try_into().unwrap_or(u32::MAX)),
        ..Stored::default()
    };
    match request.client {
        Some(Client::Evict) => stored.evict = true,
        Some(Client::Delete { since }) => stored.delete_since = Some(since),
        None => {}
    }
    match &request.phase {
        Phase::AwaitingReplacement { until, replacement, .. } => {
            (stored.until, stored.replacement) = (*until, replacement.as_ref().map(StoredReplacement::of));
        }
        Phase::AwaitingBudget { why, .. } => stored.blocked = Some(why.clone()),
        _ => {}
    }
    serde_json::to_string(&stored).unwrap_or_default()
}

/// Anything that is not a whole record of the pod with this UID is no request.
pub fn read(uid: &str, since: Time, reason: &str, message: &str) -> Option<DeletionRecord> {
    let mut stored: Stored = serde_json::from_str(message).ok()?;
    match stored.v {
        1 => stored.migrate(since),
        FORMAT => {}
        _ => return None,
    }
    let began = stored.phase_since;
    let phase = match (reason, stored.blocked) {
        ("AwaitingBudget", Some(why)) => Phase::AwaitingBudget { since: began?, why },
        ("Requested" | "AwaitingBudget" | "AwaitingTurn", _) => Phase::Requested,
        ("AwaitingReplacement", _) => {
            let replacement = stored.replacement.map(StoredReplacement::read);
            Phase::AwaitingReplacement { since: began?, until: stored.until, replacement }
        }
        ("Draining", _) => Phase::Draining { since: began? },
        ("Released", _) => Phase::Released { since: began? },
        _ => return None,
    };
    let client = stored.delete_since.map(|since| Client::Delete { since }).or(stored.evict.then_some(Client::Evict));
    (stored.uid == uid && (client.is_some() || stored.owner)).then_some(DeletionRecord {
        phase,
        by: stored.by,
        since,
        last_requested: stored.asked,
        client,
        by_owner: stored.owner,
        skip_cause: stored.denied.and_then(|cause| cause.parse().ok()),
        was_held: stored.held,
        was_queued: stored.queued,
        is_call_limited: stored.call_limited,
        waiver: stored.waiver.and_then(|waiver| waiver.parse().ok()),
        deadline: stored.deadline,
        timeout: stored.timeout_ms.map(|timeout| TimeDelta::milliseconds(timeout.into())),
    })
}

/// A record whose times no clock could have written would never end.
pub fn is_plausible(request: &DeletionRecord, now: Time) -> bool {
    let (mut past, mut due) = ([Some(request.since), request.last_requested, request.phase.since(), None], [None; 3]);
    if let Some(Client::Delete { since }) = request.client {
        past[3] = Some(since);
    }
    if let Phase::AwaitingReplacement { until, replacement, .. } = &request.phase {
        due[0] = *until;
        if let Some(Replacement { startup: Startup::Ready { since, available }, .. }) = replacement {
            (due[1], due[2]) = (Some(*since), Some(*available));
        }
    }
    let by = |latest: Time| move |time: Time| (Time::UNIX_EPOCH..=latest).contains(&time);
    let soon = now + TimeDelta::hours(1);
    request.timeout.is_none_or(|timeout| timeout <= MAX_DURATION)
        && past.into_iter().flatten().all(by(soon))
        && due.into_iter().flatten().chain([request.deadline]).all(by(soon + MAX_DURATION))
}

impl Stored {
    /// Format 1 ended every wait for a replacement at the deadline.
    fn migrate(&mut self, since: Time) {
        self.owner |= self.delete;
        self.delete_since = self.delete.then_some(since);
        self.until = Some(self.deadline);
    }
}

impl StoredReplacement {
    fn of(Replacement { name, startup }: &Replacement) -> Self {
        let mut stored = Self { name: name.clone(), ..Self::default() };
        match startup {
            Startup::Unschedulable(why) => stored.unschedulable = Some(why.clone()),
            Startup::Failing(why) => stored.failing = Some(why.clone()),
            Startup::Ready { since, available } => stored.ready = Some([*since, *available]),
            Startup::Starting => {}
        }
        stored
    }

    fn read(self) -> Replacement {
        let ready = self.ready.map(|[since, available]| Startup::Ready { since, available });
        let startup = self.unschedulable.map(Startup::Unschedulable).or(self.failing.map(Startup::Failing)).or(ready);
        Replacement { name: self.name, startup: startup.unwrap_or(Startup::Starting) }
    }
}
