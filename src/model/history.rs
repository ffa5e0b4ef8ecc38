//! The stored history of waits that have ended.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::Time;

/// A later release may add optional fields, outcomes and causes without changing it.
const FORMAT_VERSION: u32 = 1;
pub const MAX_ENTRY_COUNT: usize = 1000;
/// A quarter of the limit on a ConfigMap.
pub const MAX_BYTES: usize = 256 * 1024;
/// Room for the fields around the entries.
const HEADER_BYTES: usize = 128;

/// One wait that has ended. Its fields are also those of `history -o json`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    /// The same on each replica that observes the wait's end.
    pub id: String,
    /// When the wait ended.
    pub time: Time,
    pub namespace: String,
    /// As in `deployment/web`.
    pub workload: String,
    pub pod: String,
    /// `delete`, `eviction`, both, or none if the request was not recorded.
    pub request: Vec<String>,
    /// The user who made the first request, or empty if that was not recorded.
    pub by: String,
    pub seconds_waited: u64,
    pub outcome: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
    /// The holds, the replacement or the work that was still awaited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct History {
    version: u32,
    /// The last write, which a new leader's throttle counts from.
    pub written_at: Option<Time>,
    /// The time of the newest entry that the size limits have removed.
    pub truncated_at: Option<Time>,
    /// Oldest first.
    pub entries: Vec<Entry>,
}

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("it has format version {0}, and this release reads version {FORMAT_VERSION}")]
    UnknownVersion(u32),
    #[error("it is malformed: {0}")]
    Malformed(#[from] serde_json::Error),
}

impl Default for History {
    fn default() -> Self {
        Self { version: FORMAT_VERSION, written_at: None, truncated_at: None, entries: Vec::new() }
    }
}

impl History {
    /// An empty text is the history of a new install.
    pub fn decode(text: &str) -> Result<Self, DecodeError> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        match serde_json::from_str::<Header>(text)?.version {
            FORMAT_VERSION => Ok(serde_json::from_str(text)?),
            version => Err(DecodeError::UnknownVersion(version)),
        }
    }

    pub fn encode(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    /// Adds the entries that it lacks, removes the oldest ones past the size limits, and returns the IDs of those that
    /// it added. Merging the same entries again adds nothing.
    pub fn merge_entries<'a>(&mut self, entries: impl IntoIterator<Item = &'a Entry>) -> HashSet<String> {
        let mut known_ids: HashSet<_> = self.entries.iter().map(|entry| entry.id.clone()).collect();
        let mut added_ids = HashSet::new();
        for entry in entries.into_iter().filter(|entry| Some(entry.time) > self.truncated_at) {
            if known_ids.insert(entry.id.clone()) {
                added_ids.insert(entry.id.clone());
                self.entries.push(entry.clone());
            }
        }
        self.entries.sort_by_key(|entry| entry.time);
        let mut byte_count = HEADER_BYTES;
        let is_within_limit = |entry: &&Entry| {
            byte_count += serde_json::to_vec(entry).map_or(0, |json| json.len()) + 1;
            byte_count <= MAX_BYTES
        };
        let kept_count = self.entries.iter().rev().take(MAX_ENTRY_COUNT).take_while(is_within_limit).count();
        let newest_removed = self.entries.drain(..self.entries.len() - kept_count).next_back();
        self.truncated_at = self.truncated_at.max(newest_removed.map(|entry| entry.time));
        added_ids
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_entries(indices: std::ops::Range<i64>, name_length: usize) -> Vec<Entry> {
        let build_entry = |index: i64| Entry {
            id: index.to_string(),
            time: Time::from_timestamp(index, 0).unwrap(),
            pod: "\"".repeat(name_length),
            ..Entry::default()
        };
        indices.map(build_entry).collect()
    }

    #[test]
    fn merge_adds_each_entry_once_in_order_of_time() {
        let mut history = History::default();
        assert_eq!(history.merge_entries(&build_entries(2..5, 1)).len(), 3);
        assert_eq!(history.merge_entries(&build_entries(0..4, 1)), ["0".into(), "1".into()].into());
        assert_eq!((&history.entries, history.truncated_at), (&build_entries(0..5, 1), None));
    }

    #[test]
    fn merge_keeps_the_newest_entries_within_both_limits_and_does_not_add_removed_ones_again() {
        for name_length in [1, 253] {
            let (mut history, entries) = (History::default(), build_entries(0..1500, name_length));
            history.merge_entries(&entries);
            history.written_at = Some(Time::from_timestamp_nanos(i64::MAX));
            let (kept_count, byte_count) = (history.entries.len(), history.encode().len());
            assert!(byte_count <= MAX_BYTES && (kept_count == MAX_ENTRY_COUNT || byte_count > MAX_BYTES - 1024));
            assert_eq!(history.entries, entries[1500 - kept_count..]);
            assert_eq!(history.truncated_at, Some(entries[1499 - kept_count].time));
            assert!(history.merge_entries(&entries).is_empty());
        }
    }

    #[test]
    fn version_1_is_read_whole_and_another_version_is_named() {
        let text = r#"{"version":1,"writtenAt":"2027-01-08T02:14:20Z","truncatedAt":null,"entries":[{"id":"5d1c/deleted","time":"2027-01-08T02:14:11Z","namespace":"shop","workload":"deployment/web","pod":"web-1","request":["delete"],"by":"ann","secondsWaited":25,"outcome":"not_replaced","cause":"call_timeout","detail":"web-2 is starting"}]}"#;
        assert_eq!(History::decode(text).unwrap().encode(), text);
        assert_eq!(History::decode("\n").unwrap(), History::default());
        assert!(matches!(History::decode(r#"{"version":2,"entries":{}}"#), Err(DecodeError::UnknownVersion(2))));
        assert!(matches!(History::decode(&text[..100]), Err(DecodeError::Malformed(_))));
    }
}
