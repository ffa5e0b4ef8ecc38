//! The throttle on writes of the timestamp annotation.

use chrono::TimeDelta;

use crate::model::{Time, keys, pod::Pod, record::DeletionRecord};

/// A timestamp further ahead than this is not a matter of clocks.
const FAR_FUTURE: TimeDelta = TimeDelta::minutes(1);

/// Whether the timestamp may be written now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimestampState {
    Due,
    Fresh,
}

impl TimestampState {
    /// A missing timestamp is due.
    pub fn new(written: Option<Time>, now: Time, interval: TimeDelta) -> Self {
        if written.is_some_and(|written| now < written + interval) { Self::Fresh } else { Self::Due }
    }
}

/// The annotation's value for a request made at `now`.
pub fn format_timestamp(now: Time) -> String {
    now.timestamp_nanos_opt().unwrap_or(i64::MAX).to_string()
}

/// Unreadable or far in the future counts as missing.
pub fn parse_timestamp(annotation: Option<&str>, now: Time) -> Option<Time> {
    let written = Time::from_timestamp_nanos(annotation?.trim().parse().ok()?);
    (written <= now + FAR_FUTURE).then_some(written)
}

/// The pod's timestamp, from its annotation or else from its record.
pub fn get_last_write_time(pod: &Pod, request: &DeletionRecord, now: Time) -> Option<Time> {
    parse_timestamp(pod.annotation(keys::DELETE_TIMESTAMP), now).max(request.last_requested)
}

/// The latest request that was written down.
pub fn get_last_request_time(pod: &Pod, request: &DeletionRecord, now: Time) -> Time {
    get_last_write_time(pod, request, now).map_or(request.since, |written| written.max(request.since))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_readable_recent_timestamp_is_fresh() {
        let (now, interval) = (Time::from_timestamp_nanos(1_800_000_000_000_000_000), TimeDelta::seconds(10));
        let of = |text: Option<&str>| TimestampState::new(parse_timestamp(text, now), now, interval);
        let at = |offset: TimeDelta| of(Some(&format_timestamp(now + offset)));
        assert_eq!(at(TimeDelta::nanoseconds(1) - interval), TimestampState::Fresh);
        assert_eq!(at(-interval), TimestampState::Due);
        assert_eq!(at(TimeDelta::seconds(3)), TimestampState::Fresh);
        assert_eq!(at(TimeDelta::hours(1)), TimestampState::Due);
        for text in [None, Some(""), Some("soon"), Some("-9223372036854775808"), Some("99999999999999999999")] {
            assert_eq!(of(text), TimestampState::Due, "{text:?}");
        }
    }
}
