//! Which rows `status --watch` prints, as pods change and time passes.

use std::collections::{BTreeMap, BTreeSet};

use super::row::Row;
use crate::{
    cluster::follow::Change,
    model::{Time, pod::Pod, snapshot::ClusterSnapshot},
};

/// A namespace and a name.
type PodKey = (String, String);

#[derive(Default)]
pub struct Watch {
    /// Each pod, as a drain of its node can give it a row, and its last printed row if it still has one.
    pods: BTreeMap<PodKey, (Pod, Option<Row>)>,
    /// The pods that the list in progress has not returned yet.
    unlisted: BTreeSet<PodKey>,
}

impl Watch {
    pub fn apply_change(&mut self, change: Change<Pod>, snapshot: &ClusterSnapshot, now: Time) -> Vec<Row> {
        let get_key = |pod: &Pod| (pod.namespace().to_owned(), pod.name.to_string());
        match change {
            Change::Seen(pod) => {
                let key = get_key(&pod);
                self.unlisted.remove(&key);
                let is_successor = self.pods.get(&key).is_some_and(|(known, _)| known.uid != pod.uid);
                let predecessor_row = is_successor.then(|| self.remove_pod(&key)).flatten();
                let mut printed = self.pods.remove(&key).and_then(|(_, printed)| printed);
                let row = update_row(&pod, &mut printed, snapshot, now);
                self.pods.insert(key, (pod, printed));
                predecessor_row.into_iter().chain(row).collect()
            }
            Change::Left(pod) => Vec::from_iter(self.remove_pod(&get_key(&pod))),
            Change::Listing => {
                self.unlisted = self.pods.keys().cloned().collect();
                Vec::new()
            }
            Change::Listed => {
                std::mem::take(&mut self.unlisted).iter().filter_map(|key| self.remove_pod(key)).collect()
            }
            Change::Current(_) => Vec::new(),
        }
    }

    /// The rows that the time, a node or a budget has changed.
    pub fn refresh_rows(&mut self, snapshot: &ClusterSnapshot, now: Time) -> Vec<Row> {
        self.pods.values_mut().filter_map(|(pod, printed)| update_row(pod, printed, snapshot, now)).collect()
    }

    fn remove_pod(&mut self, key: &PodKey) -> Option<Row> {
        Some(self.pods.remove(key)?.1?.into_final(true))
    }
}

/// Returns the row to print, if any.
fn update_row(pod: &Pod, printed: &mut Option<Row>, snapshot: &ClusterSnapshot, now: Time) -> Option<Row> {
    match Row::build(pod, snapshot, now) {
        Some(row) if printed.as_ref().is_none_or(|printed| row.differs_from(printed)) => {
            Some(printed.insert(row).clone())
        }
        Some(_) => None,
        None => printed.take().map(|row| row.into_final(pod.terminating.is_some())),
    }
}
