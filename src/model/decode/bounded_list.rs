//! A list whose decoded length is bounded.

use std::{fmt, marker::PhantomData};

use serde::{
    Deserialize, Deserializer,
    de::{IgnoredAny, SeqAccess, Visitor},
};

/// The first `MAX_LENGTH` entries of a list. A decoded entry takes many times its JSON's size, so the rest are
/// skipped: no pod is too large to review, and none can exhaust the webhook's memory.
pub struct BoundedList<T, const MAX_LENGTH: usize = 1024>(pub Vec<T>);

impl<T, const MAX_LENGTH: usize> Default for BoundedList<T, MAX_LENGTH> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de>, const MAX_LENGTH: usize> Deserialize<'de> for BoundedList<T, MAX_LENGTH> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(ListVisitor(PhantomData))
    }
}

struct ListVisitor<T, const MAX_LENGTH: usize>(PhantomData<T>);

impl<'de, T: Deserialize<'de>, const MAX_LENGTH: usize> Visitor<'de> for ListVisitor<T, MAX_LENGTH> {
    type Value = BoundedList<T, MAX_LENGTH>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let mut entries = Vec::new();
        while entries.len() < MAX_LENGTH {
            let Some(entry) = list.next_element()? else { return Ok(BoundedList(entries)) };
            entries.push(entry);
        }
        while list.next_element::<IgnoredAny>()?.is_some() {}
        Ok(BoundedList(entries))
    }
}
