//! Label sets, and the selectors that match them.

use std::{borrow::Cow, fmt, sync::Arc};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::Expression;
use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};

/// No valid label contains it.
const END: char = '\0';

/// Keys and values in one string, so that a set takes no more room than its JSON and siblings can share it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Labels(Arc<str>);

impl Labels {
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        let mut words = self.0.split_terminator(END);
        std::iter::from_fn(move || words.next().zip(words.next()))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.iter().find_map(|(name, value)| (name == key).then_some(value))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

fn push(text: &mut String, key: &str, value: &str) {
    if !key.contains(END) && !value.contains(END) {
        for word in [key, value] {
            text.push_str(word);
            text.push(END);
        }
    }
}

impl<'a> FromIterator<(&'a str, &'a str)> for Labels {
    fn from_iter<I: IntoIterator<Item = (&'a str, &'a str)>>(pairs: I) -> Self {
        let mut text = String::new();
        pairs.into_iter().for_each(|(key, value)| push(&mut text, key, value));
        Self(text.into())
    }
}

/// A string that is borrowed from the JSON unless it has escapes.
#[derive(Default, Deserialize)]
#[serde(transparent)]
pub(super) struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

impl<'de> Deserialize<'de> for Labels {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Pairs;
        impl<'de> Visitor<'de> for Pairs {
            type Value = Labels;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a map of labels")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Labels, A::Error> {
                let mut text = String::with_capacity(256);
                while let Some((Text(key), Text(value))) = map.next_entry()? {
                    push(&mut text, &key, &value);
                }
                Ok(Labels(text.into()))
            }
        }
        deserializer.deserialize_map(Pairs)
    }
}

/// The empty selector matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selector(Vec<Expression>);

impl Selector {
    /// `None` for one that Kubernetes cannot read either.
    pub fn new(selector: LabelSelector) -> Option<Self> {
        Some(Self(kube::core::Selector::try_from(selector).ok()?.into_iter().collect()))
    }

    /// The keys and values that every match has.
    pub fn required(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().filter_map(|expression| match expression {
            Expression::Equal(key, value) => Some((&**key, &**value)),
            Expression::In(key, values) if values.len() == 1 => Some((&**key, &**values.first()?)),
            _ => None,
        })
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|expression| match expression {
            Expression::In(key, values) => labels.get(key).is_some_and(|value| values.contains(value)),
            Expression::NotIn(key, values) => labels.get(key).is_none_or(|value| !values.contains(value)),
            Expression::Equal(key, value) => labels.get(key) == Some(value),
            Expression::NotEqual(key, value) => labels.get(key) != Some(value),
            Expression::Exists(key) => labels.get(key).is_some(),
            Expression::DoesNotExist(key) => labels.get(key).is_none(),
        })
    }
}

impl From<&Labels> for Selector {
    fn from(labels: &Labels) -> Self {
        Self(labels.iter().map(|(key, value)| Expression::Equal(key.into(), value.into())).collect())
    }
}
