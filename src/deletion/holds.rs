//! The holds that keep a pod.

use crate::model::{Time, pod::Pod, record::DeletionRecord};

/// Holds end at the record's deadline, and when no container is left to lift them.
pub fn list_active<'a>(pod: &'a Pod, record: Option<&DeletionRecord>, now: Time) -> &'a [String] {
    // By the leader's clock, which wrote the phase, the deadline may have passed already.
    let is_in_time = record.is_none_or(|it| now.max(it.phase.since().unwrap_or(now)) < it.compute_deadline(now));
    if is_in_time && pod.is_running() && !pod.crashed { &pod.spec.holds } else { &[] }
}

pub fn is_held(pod: &Pod, record: Option<&DeletionRecord>, now: Time) -> bool {
    !list_active(pod, record, now).is_empty()
}
