//! Finds the selectors that match a label set without testing all of them.

use std::collections::HashMap;

use crate::model::labels::{Labels, Selector};

type Bucket<'a, T> = Vec<(&'a Selector, T)>;

pub struct SelectorIndex<'a, T> {
    /// Each item is stored under the rarest label that its selector requires, or under `None` if it requires none.
    buckets: HashMap<Option<(&'a str, &'a str)>, Bucket<'a, T>>,
}

impl<'a, T: Copy> SelectorIndex<'a, T> {
    /// An item without a selector matches nothing.
    pub fn new(items: impl Iterator<Item = (Option<&'a Selector>, T)>) -> Self {
        let items: Vec<_> = items.filter_map(|(selector, item)| Some((selector?, item))).collect();
        let mut label_counts = HashMap::<_, usize>::new();
        for label in items.iter().flat_map(|(selector, _)| selector.required()) {
            *label_counts.entry(label).or_default() += 1;
        }
        let mut buckets = HashMap::<_, Vec<_>>::new();
        for (selector, item) in items {
            let rarest_label = selector.required().min_by_key(|label| label_counts.get(label));
            buckets.entry(rarest_label).or_default().push((selector, item));
        }
        Self { buckets }
    }

    pub fn list_matches(&self, labels: &Labels) -> Vec<T> {
        let buckets: &HashMap<Option<(&str, &str)>, _> = &self.buckets;
        let candidates = labels.iter().map(Some).chain([None]).filter_map(|label| buckets.get(&label)).flatten();
        candidates.filter(|(selector, _)| selector.matches(labels)).map(|(_, item)| *item).collect()
    }
}
